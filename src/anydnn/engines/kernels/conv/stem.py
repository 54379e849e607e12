"""Convolutions from a few 16-bit channels to many, as in a network's first layer, on stem.cu."""

from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import partial

from anydnn.arrays import dtypes
from anydnn.arrays.view import channels_last, stacked
from anydnn.engines import limits
from anydnn.engines.engine import Candidate, Kernel, Rank, Target, offers
from anydnn.engines.kernels.conv.stem_tiling import PIXEL_PACK, Tiling
from anydnn.engines.kernels.expression import kind
from anydnn.engines.kernels.indexing import index_type
from anydnn.engines.kernels.launches import BLOCK, WARP, WARPS, Launch, assemble, blocks
from anydnn.engines.kernels.reduction.reduce import adding_parts
from anydnn.errors import UnsupportedError
from anydnn.problems.conv import Conv, ConvBackwardFilter
from anydnn.problems.problem import Tensor

_MOST_CHANNELS = 7
_FILTERS = range(9, 1 << 20)
_SHARED = 99 << 10
"""What a block can have on every GPU that has these instructions."""
_FILTER_PACK = 8
_RESIDENT = 2
"""The blocks that share a multiprocessor, so that one multiplies while the other loads."""


class _Order(IntEnum):
    """As ``Order``."""

    FILTER_PACKS = 0
    PIXEL_PACKS = 1
    FILTERS = 2
    ANY = 3


@offers(Conv, rank=Rank.FIRST)
def _convolution(problem: Conv, target: Target) -> Iterator[Candidate]:
    if _is_stem(problem, target) and not problem.residual:
        yield Candidate("stem", partial(_forward, problem, target), _rank(problem))


@offers(ConvBackwardFilter, rank=Rank.FIRST, blends=True, mixes=True)
def _gradient(problem: ConvBackwardFilter, target: Target) -> Iterator[Candidate]:
    if _is_stem(problem, target):
        yield Candidate("stem", partial(_backward_filter, problem, target), _rank(problem))


def _rank(problem: Conv | ConvBackwardFilter) -> Rank:
    """With long strides, a product over the patches is several times faster."""
    return Rank.SECOND if max(problem.geometry.window.stride) > limits.CUDNN.stride else Rank.FIRST


def _is_stem(problem: Conv | ConvBackwardFilter, target: Target) -> bool:
    """Whether a pixel is under 16 bytes, which cuDNN cannot load in packs, and there are filters
    enough for a matrix product. Of such layers on an H200, the worst was level with cuDNN."""
    (x, w, _), geometry = problem.roles, problem.geometry
    if x.shape[1] > _MOST_CHANNELS or w.shape[0] not in _FILTERS or x.dtype.itemsize > 2:
        return False
    return (
        target.device.capability >= 80 and geometry.groups == 1 and geometry.padding_mode == "zeros"
    )


def _forward(problem: Conv, target: Target) -> Kernel:
    x, w, y = problem.roles
    filters, columns = _columns(w)

    def shared(tiling: Tiling) -> int:
        taps = blocks(tiling.taps, 16) * 16
        return 4 * (filters + taps) + 2 * filters * (taps + 8) + tiling.patch_bytes

    tiling = _tiling(problem, target, 4 * BLOCK, shared)
    resident = blocks(_RESIDENT * target.device.multiprocessors, columns)
    bias, activation = problem.bias, problem.activation
    launch = Launch(
        "conv/stem.stem",
        (x.dtype, *tiling.template, filters, blocks(tiling.taps, 16), kind(activation)),
        (x, w, bias, y),
        (tiling.encoded(w), activation.coef, bias.strides[1] if bias else 0, _order(y)),
        (min(tiling.tiles, resident), columns),
        shared=shared(tiling),
    )
    return assemble(problem, target, launch)


def _backward_filter(problem: ConvBackwardFilter, target: Target) -> Kernel:
    x, dw, dy = problem.roles
    filters, columns = _columns(dw)

    def shared(tiling: Tiling) -> int:
        return blocks(tiling.pixels, 16) * 16 * (4 + 2 * (filters + 8)) + tiling.patch_bytes

    tiling = _tiling(problem, target, BLOCK, shared)
    layers = blocks(tiling.taps, WARP * WARPS)
    team = blocks(tiling.taps, 32 * layers)
    warps = WARPS // team * team
    resident = _RESIDENT * WARPS // warps * target.device.multiprocessors
    count = min(tiling.tiles, blocks(resident, columns * layers))
    order = stacked(channels_last(dw.ndim))
    parts = Tensor.empty((count, *dw.shape), dtypes.FLOAT32, order)
    launch = Launch(
        "conv/stem.stem_backward_filter",
        (x.dtype, *tiling.template, filters),
        (dy, x, parts),
        (tiling.encoded(parts.select(0, 0)), parts.strides[0], team, _order(dy)),
        (count, columns, layers),
        (32 * warps,),
        max(shared(tiling), 4 * team * 32 * filters * (warps > team)),
    )
    return assemble(problem, target, launch, adding_parts(parts, dw, target.device))


def _columns(w: Tensor) -> tuple[int, int]:
    """The filters that a block takes, and how many blocks cover them all."""
    filters = 32 if blocks(w.shape[0], 32) in (1, 3) else 64
    return filters, blocks(w.shape[0], filters)


def _tiling(
    problem: Conv | ConvBackwardFilter, target: Target, pixels: int, shared: Callable[[Tiling], int]
) -> Tiling:
    """The cheapest with up to `pixels` in a tile: fewer, to fill the GPU or to fit in it."""
    (x, w, y), window = problem.roles, problem.geometry.window
    if index_type(x, w, y, reach=2 * max(problem.geometry.padded_like(x).shape)) != "int":
        raise UnsupportedError("has only 32-bit indices")
    share = blocks(y.size // y.shape[1] * _columns(w)[1], target.device.multiprocessors)
    # Blocks end together if each has several tiles, but a tile should keep all its warps busy.
    while pixels >= 2 * max(share, 32) or pixels > max(share // (4 * _RESIDENT), BLOCK):
        pixels //= 2
    while pixels >= 32:
        fitting = [t for t in Tiling.options(x, y, window, pixels) if shared(t) <= _SHARED]
        if fitting:
            return min(fitting, key=lambda tiling: tiling.cost)
        pixels //= 2
    raise UnsupportedError("has no room in shared memory for this window")


def _order(y: Tensor) -> _Order:
    def has_packs(axis: int, width: int) -> bool:
        others = [s for a, s in enumerate(y.strides) if a != axis and y.shape[a] > 1]
        starts = (y.shape[axis], y.alignment // y.dtype.itemsize, *others)
        return y.strides[axis] == 1 and all(n % width == 0 for n in starts)

    if y.strides[1] == 1:
        return _Order.FILTER_PACKS if has_packs(1, _FILTER_PACK) else _Order.FILTERS
    return _Order.PIXEL_PACKS if has_packs(y.ndim - 1, PIXEL_PACK) else _Order.ANY
