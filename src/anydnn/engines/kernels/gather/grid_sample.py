"""Sampling images at the points of a grid, on grid_sample.cu and grid_sample_tiles.cu."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from anydnn.arrays.view import channels_last, merge_axes, row_major
from anydnn.engines.engine import Candidate, Kernel, Rank, Target, offers, solves
from anydnn.engines.kernels.gather.grouping import Grouping, place_dtype
from anydnn.engines.kernels.gather.planes import stacked
from anydnn.engines.kernels.indexing import Walk, divisor, index_type, width_along
from anydnn.engines.kernels.launches import BLOCK, Launch, assemble, blocks, instance
from anydnn.engines.kernels.pointwise.elementwise import applying, filling
from anydnn.engines.kernels.teams import Teams, power_of_two
from anydnn.errors import UnsupportedError
from anydnn.problems.elementwise import Apply
from anydnn.problems.expression import Constant
from anydnn.problems.problem import Blend, Tensor
from anydnn.problems.sampling import (
    GridSample,
    GridSampleBackward,
    GridSampleBackwardData,
    GridSampleBackwardGrid,
    Sampling,
    span,
)

Backward = GridSampleBackward | GridSampleBackwardData | GridSampleBackwardGrid

_BLOCKS_PER_MULTIPROCESSOR = 16
_LEAST_TILE, _MOST_TILE = 2 << 10, 13 << 10
"""Elements. With the list of points, the most fit the 64 KiB of compute capability 7.5."""
_TILES_PER_MULTIPROCESSOR = 4
_TILE_THREADS, _LIST_BYTES = 512, 16 + 2 * 4096
"""``kThreads`` and the size of a ``List``."""
_FEW = 4
"""So many channels are left to one lane, since finding the cells is most of the work."""
_REGROUPED = 16
"""So are this many that lie together but form no packs, if the block regroups to add them."""


def _sampler(x: Tensor, grid: Tensor, sampling: Sampling) -> tuple[str, object]:
    """A ``Sampler``: its type and its value."""
    taps, padding, aligned = sampling
    axes = zip(x.shape[:1:-1], x.strides[:1:-1], strict=True)
    sides = [(n, stride, span(n, aligned) / 2, (n - 1) / 2) for n, stride in axes]
    kind = instance("Sampler", grid.dtype, len(sides), taps, f"Edge::{padding}")
    return kind, (sides, grid.strides[-1], aligned)


def _teams(
    images: Sequence[Tensor],
    grid: Tensor,
    dgrid: Tensor,
    target: Target,
    widest: int = 16,
    is_added: bool = False,
) -> Teams:
    """`images` are the result and then the input, or their gradients."""
    y, x, *_ = images
    by_image = (x.strides[0], *[0] * grid.shape[-1])
    strides = y.select(1, 0).strides, by_image, grid.strides[:-1], dgrid.strides[:-1]
    axes = merge_axes(grid.shape[:-1], strides)
    # With two axes or more, one image gets the same kernel as a batch.
    points = Walk((*[(1, (0,) * 4)] * (2 - len(axes)), *axes))
    channels = Walk(((x.shape[1], (y.strides[1], x.strides[1])),))
    across = x.shape[1] == 1 or x.order[-1] != 1
    width = 1 if across else min(width_along(images, 1), widest)
    channels = channels.in_packs(width)
    if x.shape[1] <= (_REGROUPED if is_added and width == 1 and not across else _FEW):
        across, lanes = across or width == 1, 1
    elif across:  # more lanes only to fill the GPU
        room = _BLOCKS_PER_MULTIPROCESSOR * BLOCK * target.device.multiprocessors
        lanes = power_of_two(min(room // points.size, channels.size, 8) + 1) // 2
    else:
        lanes = min(power_of_two(channels.size * 2 // 3 + 1), 32)
    index = index_type(*images, grid, dgrid, reach=2 * max(x.shape[2:]) + 8)
    return Teams(points, channels, across, width, max(lanes, 1), index)


def _template(teams: Teams, sampling: Sampling) -> tuple[object, ...]:
    """``Across, V, Count, Rank, Index``."""
    packs = teams.reduced.size
    most = _FEW if sampling.taps < 4 else teams.width  # a cubic has loads enough in one pack
    count = packs if teams.lanes == 1 and packs * teams.width <= most else 0
    return teams.across, teams.width, count, teams.kept.rank, teams.index


@solves(GridSample, name="teams")
def _forward(p: GridSample, target: Target) -> Kernel:
    teams = _teams([p.y, p.x], p.grid, p.grid, target)
    kind, sampler = _sampler(p.x, p.grid, p.sampling)
    launch = Launch(
        "gather/grid_sample.forward",
        (p.x.dtype, kind, *_template(teams, p.sampling)),
        (p.x, p.grid, p.y),
        (sampler, *teams.walks),
        (teams.blocks,),
        teams.block,
    )
    return assemble(p, target, launch)


def _tile_size(dx: Tensor, target: Target) -> int:
    size = blocks(dx.size, _TILES_PER_MULTIPROCESSOR * target.device.multiprocessors)
    return min(max(size, _LEAST_TILE), _MOST_TILE)


def _has_few_points(p: GridSampleBackward | GridSampleBackwardData, target: Target) -> bool:
    """Whether a 16-bit `dx` is better summed in tiles than in a float32 copy of it all.

    Each tile goes through all the points of its image, and in a volume it lists more of them.
    """
    dx, points, room = p.dx, math.prod(p.grid.shape[1:-1]), _tile_size(p.dx, target)
    has_cells = dx.is_packed(channels_last(dx.ndim)) and dx.shape[1] <= room
    is_few = points * (dx.ndim - 3) <= room and 2 * points <= math.prod(dx.shape[2:])
    return dx.dtype.itemsize == 2 and is_few and (has_cells or dx.is_packed(row_major(dx.ndim)))


def _by_tiles(p: GridSampleBackward | GridSampleBackwardData, target: Target) -> Launch:
    dy, grid, dx = operands = p.dy, p.grid, p.dx
    batch, channels, *spatial = dx.shape
    cells, is_planar = math.prod(spatial), dx.is_packed(row_major(dx.ndim))
    room = _tile_size(dx, target)
    tile_channels = min(max(room // cells, 1), channels) if is_planar else channels
    along_cells = blocks(cells, room // tile_channels)
    tile_cells, along_channels = blocks(cells, along_cells), blocks(channels, tile_channels)
    strides = dy.strides[1], *((cells, 1) if is_planar else (1, channels))
    divisors = map(divisor, (tile_channels, along_cells, along_channels))
    tiles = math.prod(grid.shape[1:-1]), channels, cells, strides, tile_cells, *divisors
    teams, width = _teams([dy, dx], grid, grid, target), min(dx.alignment, 16) // 2
    kind, sampler = _sampler(dx, grid, p.sampling)
    overlaps = isinstance(p, GridSampleBackward)  # the kernel for the grid's gradient
    return Launch(
        "gather/grid_sample_tiles.by_tiles",
        (dx.dtype, kind, dx.blend, width, teams.kept.rank, teams.index, overlaps),
        operands,
        (sampler, teams.kept.encoded(), tiles),
        (batch * along_channels * along_cells,),
        (_TILE_THREADS,),
        _LIST_BYTES + 4 * (tile_channels * tile_cells + 2 * width),
        starts_early=True,
    )


def _by_teams(p: Backward, target: Target) -> Iterator[Launch]:
    dy, x, grid, dx, dgrid = p.dy, p.tensors.get("x"), p.grid, *map(p.tensors.get, ("dx", "dgrid"))
    images, widest = [dy, *filter(None, (x, dx))], 16
    if dx:
        yield applying(Apply.of(Constant(0.0), (), dx))
        widest = 4 if dx.dtype.itemsize == 4 and target.device.capability >= 90 else 1
    teams = _teams(images, grid, dgrid or grid, target, widest, dx is not None)
    kind, sampler = _sampler(images[1], grid, p.sampling)
    regroups = dx is not None and dx.order[-1] == 1 and teams.lanes == 1 < teams.reduced.size
    wants = dx is not None, regroups, dgrid is not None, dgrid.blend if dgrid else Blend.NONE
    yield Launch(
        "gather/grid_sample.backward",
        (dy.dtype, kind, *_template(teams, p.sampling), *wants),
        (dy, x, grid, dx, dgrid),
        (sampler, *teams.walks, (dgrid or grid).strides[-1]),
        (teams.blocks,),
        teams.block,
        starts_early=True,
    )


@solves(GridSampleBackwardGrid, name="teams", blends=True)
def _backward_grid(p: GridSampleBackwardGrid, target: Target) -> Kernel:
    return assemble(p, target, *_by_teams(p, target))


@solves(GridSampleBackward, name="atomic")
def _backward(p: GridSampleBackward, target: Target) -> Kernel:
    if _has_few_points(p, target):
        slopes = GridSampleBackwardGrid(p.dy, p.x, p.grid, p.dgrid, p.sampling)
        return assemble(p, target, *_by_teams(slopes, target), _by_tiles(p, target))
    if p.dx.dtype.itemsize == 2:
        raise UnsupportedError("needs more than 16 bits for its sums")
    return assemble(p, target, *_by_teams(p, target))


@offers(GridSampleBackwardData, blends=True)
def _backward_data(p: GridSampleBackwardData, target: Target) -> Iterator[Candidate]:
    dy, grid, dx = operands = [p.dy, p.grid, p.dx]
    batch, channels, *spatial = dx.shape
    teams = _teams([dy, dx], grid, grid, target, widest=1)
    (kind, sampler), (points, _) = _sampler(dx, grid, p.sampling), teams.walks
    per_image = math.prod(grid.shape[1:-1])
    groups = batch * math.prod(n + p.sampling.taps - 1 for n in spatial)

    def atomic() -> Iterator[Launch]:
        return _by_teams(p, target)

    def tiles() -> Iterator[Launch]:
        yield _by_tiles(p, target)

    def in_order() -> Iterator[Launch]:
        yield filling(dx, 0.0)
        constants, threads = (sampler, *teams.walks, per_image), (blocks(batch * channels, 32),)
        yield Launch(
            "gather/grid_sample.scatter_in_order",
            [dy.dtype, kind, teams.kept.rank],
            operands,
            constants,
            threads,
            (32,),
        )

    def grouped() -> Iterator[Launch]:
        keys = Tensor.empty((teams.kept.size,), place_dtype(teams.kept.size, groups))
        reach = max(groups, grid.span, 2 * max(spatial) + 8)
        yield Launch(
            "gather/grid_sample.find_groups",
            (kind, keys.dtype, teams.kept.rank, index_type(dy, dx, reach=reach)),
            (grid, keys),
            (sampler, points, divisor(per_image)),
            (blocks(keys.size),),
        )
        launches, _, order, starts = Grouping.of(keys, groups)
        yield from launches
        planes, cells = stacked(dx, [dy, dx], reach)
        yield Launch(
            "gather/grid_sample.gather",
            (dy.dtype, kind, keys.dtype, dx.blend, planes, teams.kept.rank, cells.type),
            (dy, grid, starts, order, dx),
            (sampler, points, cells.encoded, channels, dy.strides[1], dx.strides),
            cells.grid,
        )

    ways = {grouped: Rank.SECOND}
    if dx.dtype.itemsize > 2 and not dx.blend:
        ways |= {in_order: Rank.LAST} if target.options.deterministic else {atomic: Rank.USUAL}
    if _has_few_points(p, target) and not target.options.deterministic:
        ways[tiles] = Rank.USUAL
    for way, rank in ways.items():
        yield Candidate(way.__name__, partial(assemble, p, target, *way()), rank)
