"""Max pooling over adaptive windows, on adaptive.cu."""

import math
from functools import partial

from anydnn.arrays import dtypes
from anydnn.engines.engine import Candidate, Kernel, Target, offers, solves
from anydnn.engines.kernels.images import Cells, is_channels_last
from anydnn.engines.kernels.indexing import divisor, index_type, width_along
from anydnn.engines.kernels.launches import BLOCK, WARP, Launch, assemble, blocks
from anydnn.engines.kernels.pointwise.elementwise import filling
from anydnn.engines.kernels.teams import power_of_two
from anydnn.problems.pool import AdaptiveMaxPool, AdaptiveMaxPoolBackward
from anydnn.problems.problem import Tensor
from anydnn.problems.resize import Stretch

_WIDEST = 8
"""Each channel of a pack has a value and an index in registers."""
_TAPS_PER_LANE = 4
_LINE = 128
"""The bytes of a cache line."""
_GATHERED = 1.5
"""Up to this many inputs for each output, a thread for each input is the faster gradient."""


def _sizes(x: Tensor, y: Tensor) -> list[list[bytes]]:
    return [list(map(divisor, tensor.shape[2:])) for tensor in (x, y)]


def _reach(x: Tensor, y: Tensor) -> int:
    """A bound on the products of a coordinate and a size, and on the indices."""
    products = (n * m for n, m in zip(x.shape[2:], y.shape[2:], strict=True))
    return max(*products, 2 ** (x.ndim - 2) * math.prod(x.shape[2:]))


def _width(p: AdaptiveMaxPool) -> int:
    width = min(width_along([p.x, p.y], 1), _WIDEST)
    if p.indices and width_along([p.indices], 1) < min(width, 16 // p.indices.dtype.itemsize):
        return 1
    return width


def _lanes(p: AdaptiveMaxPool, frame: list[int], items: int, across: bool, target: Target) -> int:
    """Enough to fill the GPU, and for a load to use whole sectors of a window's row."""
    lanes = 8 * BLOCK * target.device.multiprocessors // items
    if not across:
        lanes = max(lanes, min(frame[-1] // 2, _LINE // p.x.dtype.itemsize, WARP))
    most = BLOCK // 2 if across else BLOCK  # two neighbouring packs of channels are a sector
    return min(power_of_two(min(lanes, math.prod(frame) // _TAPS_PER_LANE)), most)


@solves(AdaptiveMaxPool, name="teams")
def _adaptive_max_pool(p: AdaptiveMaxPool, target: Target) -> Kernel:
    x, y, indices = p.x, p.y, p.indices
    axes = zip(x.shape[2:], y.shape[2:], strict=True)
    frame = [Stretch.of(n, m, "area").most_terms for n, m in axes]
    across, index = is_channels_last(x), index_type(x, y, indices, reach=_reach(x, y))
    cells = Cells.of(y.shape, across, _width(p) if across else 1, index)
    lanes = _lanes(p, frame, cells.size, across, target)
    items, taps = BLOCK // lanes, (list(map(divisor, frame)), math.prod(frame))
    launch = Launch(
        "pool/adaptive.adaptive_max_pool",
        (x.dtype, indices.dtype if indices else dtypes.INT32, bool(indices), across, cells.type),
        (x, y, indices),
        (cells.encoded, _sizes(x, y), *taps, x.strides, y.strides, (indices or y).strides),
        (blocks(cells.size, items),),
        (items, lanes) if across else (lanes, items),
    )
    return assemble(p, target, launch)


def _gradient(p: AdaptiveMaxPoolBackward, target: Target, way: str) -> Kernel:
    tensors = dy, indices, dx = p.dy, p.indices, p.dx
    cells = Cells.over(dx if way == "gather" else indices, tensors, _reach(dx, dy), packs=False)
    launch = Launch(
        f"pool/adaptive.{way}_gradient",
        (dx.dtype, indices.dtype, cells.type),
        tensors,
        (cells.encoded, _sizes(dx, dy), *(tensor.strides for tensor in tensors)),
        cells.grid,
    )
    clearing = [] if way == "gather" else [filling(dx, 0.0)]
    return assemble(p, target, *clearing, launch)


@offers(AdaptiveMaxPoolBackward)
def _adaptive_max_pool_backward(p: AdaptiveMaxPoolBackward, target: Target) -> list[Candidate]:
    ways = ("gather", "scatter")[:: 1 if p.dx.size < _GATHERED * p.dy.size else -1]
    return [Candidate(way, partial(_gradient, p, target, way)) for way in ways]
