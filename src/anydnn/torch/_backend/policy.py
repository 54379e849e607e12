"""Which chains anydnn runs faster than Inductor would. In doubt, Inductor keeps them.

Inductor fuses pointwise work into its neighbours, but not into a convolution or into one of our
ops. So a faster kernel gains nothing if it makes Inductor store a tensor that it would not have.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor, fx

from anydnn.torch._backend.chains import Chain
from anydnn.torch._backend.effects import name_of
from anydnn.torch._order import view_of

_FEW_CHANNELS = 4
"""Up to this many, cuDNN cannot fill its tensor cores."""
_PACK = 8
"""The 16-bit channels that tensor cores load at once."""
_SMALL_NORM = 8 << 20
"""Under this many bytes in and out, copying the running statistics costs what the kernel gains."""
_HIDES_THE_HOST = 128 << 20
"""The bytes that a GPU moves while Python launches one of our ops. Training takes twice as long."""
_READ_MEMORY = ("conv", "linear", "matmul", "max_pool", "avg_pool", "output")


class Setup(NamedTuple):
    """What Inductor will do with the graph."""

    is_graphed: bool
    is_frozen: bool


def is_measured(device: torch.device) -> bool:
    return bool(device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0))


def objection(
    chain: Chain, setup: Setup, taken: Collection[fx.Node], residuals: Collection[fx.Node]
) -> str | None:
    """Why Inductor should keep the chain, if it should.

    `taken` has the ends of the earlier chains that we run, and `residuals` what any chain adds.
    """
    x, y, end = chain.x, chain.y, chain.members[-1]
    if not is_measured(y.device):
        return "anydnn is not known to be faster on this device"
    size = _bytes(x) + _bytes(y)
    is_filter = chain.op == "conv" and max(_shape(x)[1], _shape(y)[1]) <= _FEW_CHANNELS
    if is_filter and y.itemsize <= 4 and math.prod(_shape(chain.w)[2:]) > 1:
        size *= 8  # PyTorch takes that much longer for each byte
    elif y.itemsize != 2 or y.ndim != 4:
        return "only 16-bit images, and filters on few channels, are known to be faster"
    else:
        is_stored = end in residuals or any(name_of(u).startswith(_READ_MEMORY) for u in end.users)
        reason = _conv(chain, is_stored) if chain.convolves else _other(chain, is_stored, taken)
        if reason:
            return reason
    if chain.folded and _bytes(chain.w) > _bytes(y) and (y.requires_grad or not setup.is_frozen):
        return "without freezing, folding the norm into its filters costs more than it saves"
    if not setup.is_graphed and size < _HIDES_THE_HOST * (1 + y.requires_grad):
        return "it is too small to hide Python's time; mode='reduce-overhead' removes that"
    return None


def _conv(chain: Chain, is_stored: bool) -> str | None:
    (_, inputs, *_), (_, outputs, *cells) = _shape(chain.x), _shape(chain.y)
    groups, is_plain = chain.arguments["groups"], chain.op == "conv"
    if is_plain and inputs <= _FEW_CHANNELS and groups == 1 and outputs >= 2 * _PACK:
        return "its patches do not overlap" if _is_tiling(chain, _shape(chain.w)[2:]) else None
    if chain.y.requires_grad:
        return "in training, both would run cuDNN's kernels"
    if inputs % _PACK or outputs % _PACK or math.prod(cells) == 1:
        return "its channels are not a multiple of 8, or it is a small matrix product"
    if is_plain and max(inputs, outputs) <= _FEW_CHANNELS * groups:
        return None
    if not chain.steps and chain.arguments["bias"] is None:
        return "it has nothing to fuse, so both would run cuDNN's kernel"
    return None if is_stored else "Inductor fuses its last steps into what follows"


def _other(chain: Chain, is_stored: bool, taken: Collection[fx.Node]) -> str | None:
    if chain.op == "max_pool":
        if chain.y.requires_grad and not _is_tiling(chain, chain.arguments["window"]):
            return None
        return "Inductor is as fast, except in training with overlapping windows"
    is_layer_norm = chain.op == "layer_norm" or chain.arguments.get("groups") == 1
    if is_layer_norm or chain.op == "avg_pool" or chain.arguments.get("training") is False:
        return "Inductor is as fast, and fuses it with its neighbours"
    source = chain.arguments["x"]
    has_bias = any(source.args[2:3]) or source.kwargs.get("bias")
    is_bare = name_of(source).startswith("conv") and not has_bias
    if not (is_bare or source in taken or source.op == "placeholder"):
        return "Inductor fuses it with the work before it"
    if chain.op == "batch_norm" and _bytes(chain.x) + _bytes(chain.y) < _SMALL_NORM:
        return "it is too small to gain"
    return None if is_stored else "Inductor fuses it with the work after it"


def _is_tiling(chain: Chain, window: int | tuple[int, ...]) -> bool:
    stride = chain.arguments["stride"] or window
    sizes, steps = (v if isinstance(v, tuple) else (v, v) for v in (window, stride))
    return all(size <= step for size, step in zip(sizes, steps, strict=True))


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return view_of(tensor).shape


def _bytes(tensor: Tensor) -> int:
    return int(view_of(tensor).size * tensor.itemsize)
