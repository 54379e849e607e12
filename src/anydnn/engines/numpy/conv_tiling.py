"""Which arithmetic a pass of a convolution gets, and how it is cut into tiles."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from anydnn.arrays.view import Shape, View
from anydnn.engines.numpy import sliding
from anydnn.engines.numpy.depthwise import Depthwise
from anydnn.engines.numpy.gemm import Gemm
from anydnn.engines.numpy.tiles import Grid, budget, cut, fit
from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter
from anydnn.problems.window import Window, padded

_RUN = 16
"""The shortest run of memory that NumPy's inner loops handle well."""
_SIDE = 512
"""BLAS is near its best once every side of a product has this length."""
_SERIAL_TERMS = 1 << 12
"""The longest float32 sum, if its terms may be added one after another: it bounds the rounding."""
_SPREAD_TERMS = 1 << 16
"""The same for a dot product, which adds in vector lanes, or a matrix product, in short blocks."""


@dataclass(frozen=True)
class Tiling:
    method: Gemm
    grid: Grid
    """Over (N, groups, *spatial)."""
    taps: Grid
    filters: list[slice]
    channels: list[slice]
    """Like `filters`, within a group."""


def forward(problem: Conv) -> Tiling:
    w, shape = problem.w, _by_group(problem.y, problem.geometry.groups)
    return _cut(_gathering(problem.x, w, shape, problem.geometry.window), w.shape, shape)


def backward_filter(problem: ConvBackwardFilter) -> Tiling:
    dw, shape = problem.dw, _by_group(problem.dy, problem.geometry.groups)
    method = _gathering(problem.x, dw, shape, problem.geometry.window)
    if isinstance(method, Depthwise) and not method.interleaved:
        return _cut(method, dw.shape, shape, most=_SPREAD_TERMS)
    most = most_terms(dw.shape[0] // shape[1], dw.size // dw.shape[0])
    return _cut(method, dw.shape, shape, most=most)


def most_terms(rows: int, columns: int) -> int:
    """How long a sum one product may take, given the shape of its result."""
    return _SPREAD_TERMS if min(rows, columns) > 1 else _SERIAL_TERMS


def backward_data(problem: ConvBackwardData) -> tuple[Tiling, bool]:
    """Also whether the pass gathers: a forward pass over `dy`, with flipped, transposed filters."""
    dy, w, dx, geometry = problem.dy, problem.w, problem.dx, problem.geometry
    window, groups = geometry.window, geometry.groups
    k, c = w.shape[0] // groups, w.shape[1]
    shape = wide = _by_group(dx, groups)
    if geometry.padding_mode != "zeros":
        wide = shape[:2] + padded(shape[2:], window.padding)
    # For each tap, gathering copies k values to a cell and moves each weight, at the cost of a few
    # copies; scattering adds c values from an output, at the cost of two.
    cheaper = k * (dx.size // dx.shape[1] + 4 * c) <= 2 * c * (dy.size // dy.shape[1])
    gathers = max(window.stride) == 1 and (cheaper or math.prod(window.size) == 1)
    if gathers:
        axes = zip(window.extent, window.padding, strict=True)
        mirrored = replace(window, padding=tuple((e - 1 - a, e - 1 - b) for e, (a, b) in axes))
        transposed = replace(
            w.permute((1, 0, *range(2, w.ndim))), shape=(groups * c, k, *w.shape[2:])
        )
        tiling = _cut(_gathering(dy, transposed, wide, mirrored), transposed.shape, wide)
    else:
        if k == c == 1 and _run(dx) >= _RUN:
            method: Gemm = Depthwise(window, interleaved=True)
        else:
            method = Gemm(window, c >= _RUN and _interleaves(dx, w, _by_group(dy, groups), window))
        tiling = _cut(
            method, w.shape, wide, partial(sliding.reaching, window, outputs=dy.shape[2:])
        )
    return replace(tiling, grid=Grid(shape, tiling.grid.tile)), gathers


def _by_group(image: View, groups: int) -> Shape:
    return (image.shape[0], groups, *image.shape[2:])


def _run(view: View) -> int:
    """How many channels follow each other in memory."""
    return view.shape[1] if view.strides[1] == 1 else 1


def _gathering(x: View, w: View, shape: Shape, window: Window) -> Gemm:
    """The arithmetic for a window that slides over `x`, to make (N, groups, *outputs)."""
    if w.shape[:2] == (shape[1], 1):
        if _run(x) >= _RUN:
            return Depthwise(window, interleaved=True)
        plane = math.prod(shape[2:])
        few_gaps = sliding.spanned(window, shape[2:], window.size) <= 2 * plane
        if max(window.stride) == 1 and plane >= _RUN and few_gaps:
            return Depthwise(window, interleaved=False)
    return Gemm(window, _interleaves(x, w, shape, window))


def _interleaves(x: View, w: View, shape: Shape, window: Window) -> bool:
    """Whether to unfold with the channels innermost, which suits short rows and such images."""
    n, groups, *_, row = shape
    c = w.shape[1]
    if math.prod(window.size) > 1:
        if w.shape[0] // groups * row > 2 * n * math.prod(shape[2:]):
            return _run(w) > 1  # transposing the filters would cost more than any order saves
        if 2 * row <= _RUN <= c:
            return True
    joined = groups == 1 and window.dilation[-1] == 1
    return min(_run(x), c) > 1 and c * (window.size[-1] if joined else 1) >= min(_RUN, row)


def _cut(
    method: Gemm,
    w: Shape,
    shape: Shape,
    reaching: Callable[[Shape, Shape], Shape] | None = None,
    most: int | None = None,
) -> Tiling:
    """Tile `shape`, which counts outputs, or cells if `reaching` gives the outputs for them.

    No tile has more than `most` positions.
    """
    window, filters = method.window, w[0] // shape[1]
    side = min(max(shape[0] * math.prod(shape[2:]), 2 * _RUN), _SIDE)
    k, c = fit(
        (filters, w[1]),
        (0, 1),
        budget(48),
        lambda t: math.prod(t) + side * sum(t),
        (2 * _SIDE, 2 * _SIDE),
    )
    depthwise = isinstance(method, Depthwise)
    unfolds = reaching is not None or not depthwise

    def cost(tile: Shape, taps: Shape) -> int:
        outputs = reaching(tile[2:], taps) if reaching else tile[2:]
        positions, column = tile[0] * math.prod(outputs), c * math.prod(taps)
        cells = tile[0] * max(sliding.spanned(window, outputs, taps), math.prod(tile[2:]))
        columns = column * (positions if unfolds else outputs[-1] if method.interleaved else 1)
        return tile[1] * (c * cells + columns + k * positions + k * column)

    # Large filters take large tiles, since BLAS repacks them for each.
    column = min(c * math.prod(window.size), 16 * _SIDE)
    wanted = k * column + min(2 * k, _SIDE) * (k + column)
    scale = min(max(wanted // budget(), 32 if unfolds else 12), 80)
    spatial = tuple(range(2, len(shape)))
    order = (1, 0, *spatial)
    if depthwise:
        order = (0, *spatial, 1) if method.interleaved else (0, 1, *spatial)
    start = fit(shape, (0, *spatial), most, lambda t: math.prod(t) // t[1]) if most else shape
    tile, taps = sliding.fit_window(start, order, window, cost, budget(scale), reaching is None)
    one = (1, *tile[1:])
    is_large = math.prod(tile[2:]) >= _SIDE and cost(one, taps.tile) >= budget(2)
    if is_large and unfolds and not method.interleaved:
        tile = one  # a single planar image is a matrix as it lies
    return Tiling(method, Grid(shape, tile), taps, cut(0, filters, k), cut(0, w[1], c))
