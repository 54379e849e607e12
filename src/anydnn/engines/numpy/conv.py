"""Convolution's three passes: how each is cut into tiles, and which arithmetic the tiles get.

Arrays are viewed with an axis for the group, as `gemm` describes.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from anydnn.arrays.view import Shape, View
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.numpy import borders, sliding
from anydnn.engines.numpy.activations import finish
from anydnn.engines.numpy.depthwise import Depthwise
from anydnn.engines.numpy.gemm import Gemm
from anydnn.engines.numpy.host import Output, kernel, widen
from anydnn.engines.numpy.sums import total
from anydnn.engines.numpy.tiles import TILE, Box, Grid, cut, fit, sizes
from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter, Geometry
from anydnn.problems.window import Window, padded

_RUN = 16
"""The shortest run of memory that NumPy's inner loops handle well."""
_SIDE = 512
"""BLAS is near its best once every side of a product has this length."""
_TERMS = 1 << 14
"""The most positions that one product of the filter gradient sums, which bounds its rounding."""


@dataclass(frozen=True)
class _Tiles:
    method: Gemm
    shape: Shape
    """Of one tile of (N, groups, *spatial)."""
    taps: Grid
    filters: list[slice]
    channels: list[slice]


def _run_of_channels(image: View) -> int:
    """How many channels follow each other in memory."""
    return image.shape[1] if image.strides[1] == 1 else 1


def _unfolding(x: View, w: Shape, outputs: Shape, geometry: Geometry) -> Gemm:
    """The arithmetic for passes that slide the window over `x`."""
    window, run = geometry.window, _run_of_channels(x)
    if w[:2] == (geometry.groups, 1):
        if run >= _RUN:
            return Depthwise(window, interleaved=True)
        plane = math.prod(outputs)
        few_gaps = sliding.spanned(window, outputs, window.size) <= 2 * plane
        if max(window.stride) == 1 and plane >= _RUN and few_gaps:
            return Depthwise(window, interleaved=False)
    joined = geometry.groups == 1 and window.dilation[-1] == 1
    length = min(run, w[1]) * (window.size[-1] if joined else 1)
    return Gemm(window, interleaved=run > 1 and length >= min(_RUN, outputs[-1]))


def _tile(
    method: Gemm,
    w: Shape,
    shape: Shape,
    reaching: Callable[[Shape, Shape], Shape] | None = None,
    most_positions: int | None = None,
) -> _Tiles:
    """Cut `shape`, which is (N, groups, *outputs), or counts cells if `reaching` gives outputs."""
    window, filters, rank = method.window, w[0] // shape[1], len(shape) - 2
    side = min(max(shape[0] * math.prod(shape[2:]), 2 * _RUN), _SIDE)
    k, c = fit(
        (filters, w[1]), (0, 1), 48, lambda t: math.prod(t) + side * sum(t), (2 * _SIDE, 2 * _SIDE)
    )
    depthwise = isinstance(method, Depthwise)
    unfolds = bool(reaching) or not depthwise

    def cost(tile: Shape, taps: Shape) -> int:
        outputs = reaching(tile[2:], taps) if reaching else tile[2:]
        positions, column = tile[0] * math.prod(outputs), c * math.prod(taps)
        if most_positions and positions > most_positions:
            return 1 << 62
        cells = tile[0] * max(sliding.spanned(window, outputs, taps), math.prod(tile[2:]))
        columns = column * (positions if unfolds else outputs[-1] if method.interleaved else 1)
        return tile[1] * (c * cells + columns + k * positions + k * column)

    # Large filters take large tiles, since BLAS repacks them for each.
    column = c * math.prod(window.size)
    scale = min(max((k * column + _SIDE * (k + column)) // TILE, 12 if depthwise else 32), 80)
    spatial = range(2, 2 + rank)
    order = (
        (1, 0, *spatial)
        if not depthwise
        else (0, *spatial, 1)
        if method.interleaved
        else (0, 1, *spatial)
    )
    tile, taps = sliding.fit_window(shape, order, window, cost, scale, not reaching)
    one = (1, *tile[1:])
    if (
        unfolds
        and not method.interleaved
        and math.prod(tile[2:]) >= _SIDE
        and cost(one, taps.tile) >= 2 * TILE
    ):
        tile = one  # a single planar image is a matrix as it lies
    return _Tiles(method, tile, taps, cut(0, filters, k), cut(0, w[1], c))


def _grouped(array: np.ndarray, groups: int, axis: int = 1) -> np.ndarray:
    return array.reshape(*array.shape[:axis], groups, -1, *array.shape[axis + 1 :], copy=False)


def _correlator(
    tiles: _Tiles, x: np.ndarray, w: np.ndarray, mode: str
) -> Callable[[slice, Box, np.ndarray, bool], np.ndarray]:
    """Correlates `x` with one tile of filters, for some images and outputs, as `Gemm.forward`."""
    method, pieces = tiles.method, list(product(tiles.channels, tiles.taps))

    def arranged() -> Iterator[np.ndarray]:
        return (method.arrange(w[:, :, c, *taps]) for c, taps in pieces)

    shared = list(arranged()) if len(pieces) == 1 else None

    def correlate(n: slice, outputs: Box, y: np.ndarray, direct: bool) -> np.ndarray:
        def terms() -> Iterator[np.ndarray]:
            for i, ((c, taps), weights) in enumerate(
                zip(pieces, shared or arranged(), strict=True)
            ):
                patch = borders.read(x[n, :, c], sliding.under(method.window, outputs, taps), mode)
                yield method.forward(patch, weights, sizes(taps), y, direct and i == 0)

        return total(terms())

    return correlate


@solves(Conv, name="tiled", blends=True)
def conv(problem: Conv, target: Target) -> Kernel:
    geometry, groups = problem.geometry, problem.geometry.groups
    shape = (problem.y.shape[0], groups, *problem.y.shape[2:])
    tiles = _tile(
        _unfolding(problem.x, problem.w.shape, shape[2:], geometry), problem.w.shape, shape
    )
    batches, group_cuts, *spatial_cuts = Grid(shape, tiles.shape).cuts

    def run(
        x: np.ndarray,
        w: np.ndarray,
        y: Output,
        bias: np.ndarray | None = None,
        residual: np.ndarray | None = None,
    ) -> None:
        x, w = _grouped(x, groups), _grouped(w, groups, 0)
        y = y._replace(array=_grouped(y.array, groups))
        addends = [_addend(a, groups) for a in (bias, residual) if a is not None]
        for g, k in product(group_cuts, tiles.filters):
            correlate = _correlator(tiles, x[:, g], w[g, k], geometry.padding_mode)
            for n, *outputs in product(batches, *spatial_cuts):
                box = (n, g, k, *outputs)
                z = correlate(n, box[3:], y.array[box], y.is_direct)
                finish(z, addends, problem.activation, y, box, scratch=z)

    return kernel(problem, run)


def _addend(array: np.ndarray, groups: int) -> np.ndarray:
    return _grouped(array, groups if array.shape[1] > 1 else 1)


@solves(ConvBackwardFilter, name="tiled", blends=True)
def backward_filter(problem: ConvBackwardFilter, target: Target) -> Kernel:
    geometry, groups = problem.geometry, problem.geometry.groups
    shape = (problem.dy.shape[0], groups, *problem.dy.shape[2:])
    method = _unfolding(problem.x, problem.dw.shape, shape[2:], geometry)
    by_dots = isinstance(method, Depthwise) and not method.interleaved
    tiles = _tile(method, problem.dw.shape, shape, most_positions=_TERMS * (4 if by_dots else 1))
    batches, group_cuts, *spatial_cuts = Grid(shape, tiles.shape).cuts

    def run(dy: np.ndarray, x: np.ndarray, dw: Output) -> None:
        dy, x = _grouped(dy, groups), _grouped(x, groups)
        dw = dw._replace(array=_grouped(dw.array, groups, 0))

        def terms(g: slice, k: slice, c: slice, taps: Box) -> Iterator[np.ndarray]:
            for n, outputs in product(batches, product(*spatial_cuts)):
                cells = sliding.under(geometry.window, outputs, taps)
                patch = borders.read(x[n, g, c], cells, geometry.padding_mode)
                yield method.backward_filter(patch, widen(dy[n, g, k, *outputs]), sizes(taps))

        for g, k, c, taps in product(group_cuts, tiles.filters, tiles.channels, tiles.taps):
            dw[g, k, c, *taps] = total(terms(g, k, c, taps))

    return kernel(problem, run)


_Adjoint = Callable[[slice, Box, np.ndarray, bool], np.ndarray]


def _gathers(problem: ConvBackwardData) -> bool:
    """Whether to correlate `dy` with the flipped filters, which unfolds filters, not channels."""
    filters, channels = problem.w.shape[0] // problem.geometry.groups, problem.w.shape[1]
    if max(problem.geometry.window.stride) > 1:
        return False
    if math.prod(problem.w.shape[2:]) == 1:
        return True
    cells, outputs = (t.size // t.shape[1] for t in (problem.dx, problem.dy))
    # In copies per tap: flipping and transposing a weight, or adding a share, costs a few.
    return filters * (cells + 4 * channels) <= 2 * channels * outputs


def _mirrored(window: Window) -> Window:
    """With stride 1, the window that leads from outputs back to cells."""
    axes = zip(window.extent, window.padding, strict=True)
    return replace(window, padding=tuple((e - 1 - a, e - 1 - b) for e, (a, b) in axes))


def _spreader(tiles: _Tiles, dy: np.ndarray, w: np.ndarray) -> _Adjoint:
    """As `_correlator`, but adds each output's shares to the cells under its window."""
    method = tiles.method
    shared = method.arrange(w) if len(tiles.filters) == len(tiles.taps) == 1 else None

    def seen(n: slice, outputs: Box, taps: Box) -> np.ndarray:
        return total(
            method.backward_data(
                widen(dy[n, :, k, *outputs]),
                method.arrange(w[:, k, :, *taps]) if shared is None else shared,
                sizes(taps),
            )
            for k in tiles.filters
        )

    def spread(n: slice, cells: Box, dx: np.ndarray, direct: bool) -> np.ndarray:
        return sliding.fold(partial(seen, n), method.window, cells, dy.shape[3:], tiles.taps, dx)

    return spread


@solves(ConvBackwardData, name="tiled", blends=True)
def backward_data(problem: ConvBackwardData, target: Target) -> Kernel:
    geometry, groups, mode = (
        problem.geometry,
        problem.geometry.groups,
        problem.geometry.padding_mode,
    )
    window, spatial, w_shape = geometry.window, problem.dx.shape[2:], problem.w.shape
    lead = (problem.dx.shape[0], groups)
    shape = lead + (spatial if mode == "zeros" else padded(spatial, window.padding))
    gathers = _gathers(problem)
    if gathers:
        w_shape = (groups * w_shape[1], w_shape[0] // groups, *w_shape[2:])
        method = _unfolding(problem.dy, w_shape, shape[2:], Geometry(_mirrored(window), groups))
        tiles = _tile(method, w_shape, shape)
    else:
        run_length = _run_of_channels(problem.dx)
        if w_shape[:2] == (groups, 1) and run_length >= _RUN:
            method = Depthwise(window, interleaved=True)
        else:
            method = Gemm(window, interleaved=min(run_length, w_shape[1]) >= _RUN)
        reaching = partial(sliding.reaching, window, outputs=problem.dy.shape[2:])
        tiles = _tile(method, w_shape, shape, reaching)
    batches, group_cuts, *spatial_cuts = Grid(lead + spatial, tiles.shape).cuts
    flipped = (..., *[slice(None, None, -1)] * len(spatial))

    def run(dy: np.ndarray, w: np.ndarray, dx: Output, bias: np.ndarray | None = None) -> None:
        dy, w = _grouped(dy, groups), _grouped(w, groups, 0)
        dx = dx._replace(array=_grouped(dx.array, groups))
        addends = [] if bias is None else [_addend(bias, groups)]
        for g, c in product(group_cuts, tiles.filters if gathers else tiles.channels):
            if gathers:
                adjoint = _correlator(tiles, dy[:, g], w[g, :, c].swapaxes(1, 2)[flipped], "zeros")
            else:
                adjoint = _spreader(tiles, dy[:, g], w[g, :, c])
            for n, *cells in product(batches, *spatial_cuts):
                box = (n, g, c, *cells)
                if mode == "zeros":
                    z = adjoint(n, box[3:], dx.array[box], dx.is_direct)
                else:
                    values = partial(_in_padding, adjoint, n, dx.array[box])
                    z = borders.collect(
                        values, box[3:], spatial, window.padding, mode, tiles.shape[2:]
                    )
                finish(z, addends, problem.activation, dx, box, scratch=z)

    return kernel(problem, run)


def _in_padding(adjoint: _Adjoint, n: slice, dx: np.ndarray, cells: Box) -> np.ndarray:
    return adjoint(n, cells, np.empty_like(dx, shape=dx.shape[:3] + sizes(cells)), False)
