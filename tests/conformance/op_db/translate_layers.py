"""Convolutions, matrix products, attention and instance norm."""

import anydnn as dnn
from tests.conformance.op_db.entries import Skip, batched, entry

_WITH_COMPLEX = ("float32", "complex64", "complex128")


@entry(*(f"nn.functional.conv{n}d" for n in (1, 2, 3)), dtypes=_WITH_COMPLEX)
def conv(x, w, bias=None, **keywords):
    return batched(dnn.conv, w.ndim - 2, x, w, bias, **keywords)


@entry(*(f"nn.functional.conv_transpose{n}d" for n in (1, 2, 3)), dtypes=_WITH_COMPLEX)
def conv_transpose(x, w, bias=None, **keywords):
    return batched(dnn.conv_transpose, w.ndim - 2, x, w, bias, **keywords)


@entry("nn.functional.linear", dtypes=_WITH_COMPLEX)
def linear(x, w, bias=None):
    return dnn.dense(x, w, bias)


@entry("matmul", dtypes=_WITH_COMPLEX)
def matmul(a, b):
    return dnn.matmul(a, b)


@entry(
    "nn.functional.scaled_dot_product_attention",
    skips=[Skip("Dropout draws other masks", 12, lambda *_, dropout_p, **__: dropout_p > 0)],
)
def attention(q, k, v, attn_mask=None, *, is_causal, dropout_p, enable_gqa=False):
    rank = max(a.ndim for a in (q, k, v))
    batch = max(a.shape[0] if a.ndim == 4 else 1 for a in (q, k, v))
    q, k, v = (dnn.broadcast_to(a, (batch, *a.shape[-3:])) for a in (q, k, v))
    y = dnn.attention(q, k, v, mask=attn_mask, causal=is_causal)
    return y if rank == 4 else y[0]


@entry("nn.functional.instance_norm")
def instance_norm(x, *, weight=None, bias=None, eps=1e-5, **running_statistics):
    """The running statistics are only updated, and play no part in the result."""
    return dnn.instance_norm(x, weight, bias, eps=eps)
