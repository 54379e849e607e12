"""Max pooling, padding, and the activations."""

import math

import anydnn as dnn
from tests.conformance.op_db.entries import batched, entry


def _register_pools(rank):
    def max_pool(x, kernel_size, **keywords):
        return batched(dnn.max_pool, rank, x, kernel_size, **keywords)

    def adaptive_max_pool(x, size, return_indices):
        return batched(dnn.adaptive_max_pool, rank, x, size, return_indices=return_indices)

    for translate, step in (max_pool, 53), (adaptive_max_pool, 1):
        translate.__name__ += f"{rank}d"
        entry(f"nn.functional.{translate.__name__}", dtypes=["float32"], step=step)(translate)


def _register_activation(kind):
    def activation(x, inplace=False):
        return dnn.activation(x, kind)

    activation.__name__ = kind
    # In float64 too, PyTorch's hardsigmoid has a slope of float32's 1/6.
    dtypes = ["float32"] if kind == "hardsigmoid" else ["float32", "float64"]
    entry(f"nn.functional.{kind}", dtypes=dtypes)(activation)


for _rank in 1, 2, 3:
    _register_pools(_rank)
for _kind in "hardsigmoid", "hardswish", "mish", "relu6", "silu":
    _register_activation(_kind)

_MODES = ("constant", "reflect", "replicate", "replicate_negative", "circular")


@entry(*(f"nn.functional.pad.{mode}" for mode in _MODES), dtypes=("float32", "complex64", "int32"))
def pad(x, pad, mode="constant", value=None):
    """PyTorch counts axes from the last, and a negative padding cuts cells off."""
    pairs = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    lead, spatial = x.shape[: -len(pairs)], x.shape[-len(pairs) :]
    x = x.reshape(1, math.prod(lead), *spatial)
    widths = [[max(n, 0) for n in pair] for pair in pairs]
    kept = (..., *(slice(max(-a, 0), min(b, 0) or None) for a, b in pairs))
    if mode == "circular":
        y = dnn.pad(x[kept], widths, mode=mode)
    else:
        y = dnn.pad(x, widths, mode=mode, value=value)[kept]
    return y.reshape(*lead, *y.shape[2:])
