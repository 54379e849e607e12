"""Attention."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import anydnn as dnn
from benchmarks.op import Op


def _causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def _pytorch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.dtype == torch.float64:  # the reference holds all its scores, so it takes items singly
        items = zip(q, k, v, strict=True)
        return torch.stack([checkpoint(_causal, *item, use_reentrant=False) for item in items])
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return _causal(q, k, v)


class _Attention(Op):
    def floor(self) -> float:
        """Two products forward and four backward, each over half of the scores."""
        batch, heads, length, width = self.shapes["q"]
        return 6 * batch * heads * length**2 * width / self.rate


ROWS = [
    _Attention(
        dnn.attention,
        {"causal": True},
        dict.fromkeys("qkv", (4, 16, 4096, 128)),
        _pytorch,
        channels_last=False,
        train=True,
        compiled=False,
    ).row("attention-train", 0.97),
]
