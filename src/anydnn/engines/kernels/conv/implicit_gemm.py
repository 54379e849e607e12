"""16-bit convolutions with many channels, `dense` among them, on implicit_gemm.cu."""

import math
import operator
from collections.abc import Iterator
from functools import partial

import numpy as np

from anydnn.cuda.device import Device
from anydnn.engines import limits
from anydnn.engines.engine import Candidate, Kernel, Rank, Target, offers
from anydnn.engines.kernels.conv.implicit_gemm_products import DEPTH, Product, products
from anydnn.engines.kernels.conv.implicit_gemm_tiling import Tiling, tilings
from anydnn.engines.kernels.expression import kind
from anydnn.engines.kernels.indexing import divisor
from anydnn.engines.kernels.launches import Launch, TmaDescriptor, assemble, blocks, instance, ints
from anydnn.errors import UnsupportedError
from anydnn.problems.conv import Conv, ConvBackwardData
from anydnn.problems.problem import Tensor

Pass = Conv | ConvBackwardData

_SHORT, _SHORT_POINTWISE = 8, 4
"""The `Tiling.time` below which latency counts for more than cuDNN's better use of the cache."""
_TINY = 1.5
"""Below this the host's launch takes longer than the work, and ours is the cheaper one."""
_SLOW_TO_FUSE = ("elu", "softplus")
"""These take too many instructions for the few warps that apply an epilogue."""
_LONG_SUM, _FEW_ROWS = 1000, 16
_FEW_STEPS, _NARROW_STEPS, _MANY_STEPS = 4, 9, 8
_HALF_USED, _WELL_USED = 0.77, 0.85
"""Below the first `Tiling.use`, a pass for the epilogue costs less than the idle tiles do. Above
the second, other engines' tiles fit no better."""
_WIDEST_BAND = 16
_HEADER_BYTES, _MOST_STAGES = 2048, 16
_ALL_SHARED, _HALF_SHARED = 227 << 10, 113 << 10


@offers(Conv, ConvBackwardData, rank=Rank.FIRST)
def _implicit_gemm(problem: Pass, target: Target) -> Iterator[Candidate]:
    found = _products(problem, target.device)
    rank = _rank(problem, found, target.device)
    for tiling in tilings(found[0], target.device):
        name = f"implicit_gemm_{tiling.rows}x{tiling.columns}"
        yield Candidate(name, partial(_build, problem, found, tiling, target), rank)
        rank = max(rank, Rank.SECOND)


def with_moments(problem: Conv, device: Device) -> tuple[Tensor, Launch]:
    """A launch that also leaves partial ``Moments`` of the result, in a row for each channel."""
    (product,) = _products(problem, device)
    tiling = next(t for t in tilings(product, device) if not t.has_one_tile)
    if problem.residual or not _is_level(product, tiling, device):
        raise UnsupportedError("is slower than another engine and a pass for the moments")
    # A warpgroup keeps to the same channels if all together take whole bands of tiles.
    across = blocks(product.y.shape[0], tiling.columns)
    count = min(tiling.tiles(product), device.multiprocessors)
    count -= count % (across // math.gcd(across, 2))
    if not count:
        raise UnsupportedError("has too many channels")
    parts = 2 * count // across * 4 * DEPTH // tiling.columns
    partials = Tensor.empty((product.y.shape[0], parts), np.dtype((np.void, 16)))
    return partials, _launch(problem, product, tiling, device, count, partials)


def _is_level(product: Product, tiling: Tiling, device: Device) -> bool:
    """With other engines, whose taller tiles count where ours are narrow and sums are long."""
    inputs, *_, outputs = product.w.shape
    is_narrow = tiling.columns <= DEPTH and product.steps > _NARROW_STEPS
    is_large = tiling.tiles(product) >= device.multiprocessors
    return min(inputs, outputs) >= DEPTH and is_large and not is_narrow


def _products(problem: Pass, device: Device) -> list[Product]:
    if device.capability != 90 or problem.w.dtype.itemsize != 2:
        raise UnsupportedError("needs 16-bit data and compute capability 9.0")
    if problem.bias and problem.bias.strides[1] != 1:
        raise UnsupportedError("needs a packed bias")
    return products(problem)


def _rank(problem: Pass, found: list[Product], device: Device) -> Rank:
    """First where cuDNN is bound by latency, takes a second pass, is slow over a short sum, to add
    a residual or to take patches that do not overlap, or would need the problem restated.

    On other large problems the two are level, and cuDNN compiles nothing.
    """
    product = found[0]
    inputs, *taps, outputs = product.w.shape
    best = tilings(product, device)[0]
    is_pointwise = max(taps) == 1 and len(found) == 1
    # For a `dense` layer's relu, cuDNN has only kernels of an earlier generation.
    fused = ("identity", "relu") if math.prod(problem.roles[2].shape[2:]) > 1 else ("identity",)
    is_unfused = problem.activation.kind not in (*fused, *_SLOW_TO_FUSE)
    # cuBLAS is quicker over a long sum for many rows, and fuses a bias and a residual too.
    rows = math.prod(product.y.shape[1:])
    is_long = is_pointwise and inputs >= _LONG_SUM and rows > _FEW_ROWS
    # TMA is slow over short rows that are no whole sectors.
    if is_pointwise and is_unfused and outputs >= DEPTH and (inputs >= DEPTH or inputs % 16 == 0):
        is_pass_short = is_long and 2 * rows < inputs  # beside reading the filters
        is_uneven = (
            product.steps >= _MANY_STEPS
            and not best.has_one_tile
            and best.use(product, device) < _HALF_USED
        )
        return Rank.SECOND if is_pass_short or is_uneven else Rank.FIRST
    if min(inputs, outputs) <= DEPTH // 2:
        is_tiny = len(found) == 1 and best.time(product, device) < _TINY
        return Rank.FIRST if is_tiny and min(inputs, outputs) >= DEPTH // 4 else Rank.LAST
    if limits.CUDNN.breach(problem.geometry.window, problem.roles[0].shape[2:]):
        return Rank.FIRST
    is_short = best.time(product, device) < (_SHORT_POINTWISE if is_pointwise else _SHORT)
    has_whole_steps = inputs % DEPTH == 0
    is_tiling = max(product.stride) > 1 and all(map(operator.le, taps, product.stride))
    if problem.activation.kind in _SLOW_TO_FUSE:
        wins = False
    elif is_tiling:
        wins = True
    elif is_long and not problem.activation:
        wins = False
    elif is_short and Tiling(64, 64, True).tiles(product) <= device.multiprocessors:
        wins = len(found) == 1 and (has_whole_steps or is_pointwise)
    elif not has_whole_steps or outputs % DEPTH:
        wins = False
    elif isinstance(problem, ConvBackwardData):
        # It is level with cuDNN's best, but cuDNN's first choice is often a fifth slower than that.
        is_even = len(found) == 1 and not is_pointwise and _is_level(product, best, device)
        wins = problem.has_epilogue or (is_even and best.use(product, device) > _WELL_USED)
    else:
        is_quick = bool(problem.residual) or (is_short and best.has_one_tile)
        is_quick |= problem.has_epilogue and product.steps <= _FEW_STEPS
        wins = is_unfused or (is_pointwise and is_quick)
    return Rank.FIRST if wins else Rank.SECOND


def _build(problem: Pass, found: list[Product], tiling: Tiling, target: Target) -> Kernel:
    device = target.device
    launches = (_launch(problem, p, tiling, device, device.multiprocessors) for p in found)
    return assemble(problem, target, *launches)


def _launch(
    problem: Pass,
    product: Product,
    tiling: Tiling,
    device: Device,
    most_blocks: int,
    partials: Tensor | None = None,
) -> Launch:
    rows, columns, y = tiling.rows, tiling.columns, product.y
    box, tiles = tiling.box(product), tiling.tiles(product)
    if tiling.has_one_tile:
        parts = tiling.parts(product, device)
        grid, groups, room = (parts, tiles), 1, _HALF_SHARED
    else:
        parts = 1
        grid, groups, room = (1, min(tiles, most_blocks)), 2, _ALL_SHARED
    stage = (rows + columns) * DEPTH * 2
    rest = _HEADER_BYTES + rows * columns * (2 * groups + 4 * (parts - 1))
    steps = blocks(tiles, grid[1]) * blocks(product.steps, parts)
    stages = min((room - rest) // stage, steps, _MOST_STAGES)

    band = across = blocks(y.shape[0], columns)
    if product.w.nbytes > device.l2_size // 4 and not partials:
        band = max(n for n in range(1, _WIDEST_BAND + 1) if across % n == 0)
    divisors = [divisor(n) for n in (band, *map(blocks, y.shape[1:], box))]
    numbers = (*box, *y.shape[1:], *product.stride, *product.dilation, *product.origin)
    numbers += product.w.shape[1:4]
    numbers += (product.chunks, product.steps, tiles, stages, math.prod(box), y.shape[0])

    epilogue = bool(product.residual), kind(problem.activation)
    moments = instance("TileMoments", y.dtype, rows, columns) if partials else "NoMoments"
    panel = (min(columns, DEPTH), *box)
    filters = (DEPTH, 1, 1, 1, DEPTH if product.is_transposed else columns)
    return Launch(
        "conv/implicit_gemm.implicit_gemm",
        (y.dtype, rows, columns, product.is_transposed, *epilogue, moments),
        [problem.bias, partials],
        [problem.activation.coef, [divisors, ints(*numbers)]],
        grid,
        block=(128 * groups + 64,),
        shared=rest + stages * stage,
        maps=[
            TmaDescriptor(product.x, (DEPTH, *box), (1, *product.stride, 1)),
            TmaDescriptor(product.stored_filters, filters),
            TmaDescriptor(product.residual or y, panel),
            TmaDescriptor(y, panel),
        ],
        starts_early=True,
        cluster=parts,
    )
