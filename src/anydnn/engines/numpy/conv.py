"""Convolution's three passes, as loops over the tiles that `conv_tiling` chooses.

Arrays are viewed with an axis for the group, as `gemm` describes.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import numpy as np

from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.numpy import borders, conv_tiling, sliding
from anydnn.engines.numpy.activations import finish
from anydnn.engines.numpy.conv_tiling import Tiling
from anydnn.engines.numpy.host import Output, kernel, widen
from anydnn.engines.numpy.one_tap import as_product
from anydnn.engines.numpy.sums import total
from anydnn.engines.numpy.tiles import Box, last, sizes
from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter

_Pass = Callable[[slice, Box, np.ndarray, bool], np.ndarray]
"""Computes some images and positions of a pass; the other arguments are `Gemm.forward`'s last."""


def _grouped(array: np.ndarray, groups: int, axis: int = 1) -> np.ndarray:
    shape = array.shape
    return array.reshape(*shape[:axis], min(groups, shape[axis]), -1, *shape[axis + 1 :])


def _gatherer(tiling: Tiling, x: np.ndarray, w: np.ndarray, mode: str) -> _Pass:
    """Correlates `x` with one tile of filters."""
    method = tiling.method
    pieces = list(product(tiling.channels, tiling.taps))
    shared = method.arrange(w) if len(pieces) == 1 else None

    def gather(n: slice, outputs: Box, y: np.ndarray, direct: bool) -> np.ndarray:
        return total(
            method.forward(
                borders.read(x[n, :, c], sliding.under(method.window, outputs, taps), mode),
                method.arrange(w[:, :, c, *taps]) if shared is None else shared,
                sizes(taps),
                y,
                direct and i == 0,
            )
            for i, (c, taps) in enumerate(pieces)
        )

    return gather


def _scatterer(tiling: Tiling, dy: np.ndarray, w: np.ndarray) -> _Pass:
    """For one tile of channels, adds each output's shares to the cells under its window."""
    method = tiling.method
    shared = method.arrange(w) if len(tiling.filters) == len(tiling.taps) == 1 else None

    def seen(n: slice, outputs: Box, taps: Box) -> np.ndarray:
        return total(
            method.backward_data(
                widen(dy[n, :, k, *outputs]),
                method.arrange(w[:, k, :, *taps]) if shared is None else shared,
                sizes(taps),
            )
            for k in tiling.filters
        )

    def scatter(n: slice, cells: Box, dx: np.ndarray, direct: bool) -> np.ndarray:
        return sliding.fold(partial(seen, n), method.window, cells, dy.shape[3:], tiling.taps, dx)

    return scatter


@solves(Conv, name="gemm", blends=True, mixes=True)
def conv(problem: Conv, target: Target) -> Kernel:
    if plain := as_product(problem):
        return plain
    geometry, groups = problem.geometry, problem.geometry.groups
    tiling = conv_tiling.forward(problem)
    batches, group_cuts, *spatial_cuts = tiling.grid.cuts

    def run(
        x: np.ndarray,
        w: np.ndarray,
        y: Output,
        bias: np.ndarray | None = None,
        residual: np.ndarray | None = None,
    ) -> None:
        x, w = _grouped(x, groups), _grouped(w, groups, 0)
        y = Output(_grouped(y.array, groups), y.blend, y.call)
        addends = [_grouped(array, groups) for array in (bias, residual) if array is not None]
        for g, k in product(group_cuts, tiling.filters):
            gather = _gatherer(tiling, x[:, g], w[g, k], geometry.padding_mode)
            for n, *outputs in product(batches, *spatial_cuts):
                box = (n, g, k, *outputs)
                z = gather(n, box[3:], y.array[box], y.is_direct)
                finish(z, addends, problem.activation, y, box, overwrite=True)

    return kernel(problem, run)


@solves(ConvBackwardData, name="gemm", blends=True, mixes=True)
def backward_data(problem: ConvBackwardData, target: Target) -> Kernel:
    if plain := as_product(problem):
        return plain
    geometry, groups = problem.geometry, problem.geometry.groups
    spatial, mode = problem.dx.shape[2:], geometry.padding_mode
    tiling, gathers = conv_tiling.backward_data(problem)
    batches, group_cuts, *spatial_cuts = tiling.grid.cuts
    flipped = last([slice(None, None, -1)] * len(spatial))

    def collected(adjoint: _Pass, n: slice, cells: Box, dx: np.ndarray) -> np.ndarray:
        def values(piece: Box) -> np.ndarray:
            return adjoint(n, piece, np.empty_like(dx, shape=dx.shape[:3] + sizes(piece)), False)

        padding, tile = geometry.window.padding, tiling.grid.tile[2:]
        return borders.collect(values, cells, spatial, padding, mode, tile)

    def run(dy: np.ndarray, w: np.ndarray, dx: Output, bias: np.ndarray | None = None) -> None:
        dy, w = _grouped(dy, groups), _grouped(w, groups, 0)
        dx = Output(_grouped(dx.array, groups), dx.blend, dx.call)
        addends = [] if bias is None else [_grouped(bias, groups)]
        for g, c in product(group_cuts, tiling.filters if gathers else tiling.channels):
            if gathers:
                adjoint = _gatherer(tiling, dy[:, g], w[g, :, c].swapaxes(1, 2)[flipped], "zeros")
            else:
                adjoint = _scatterer(tiling, dy[:, g], w[g, :, c])
            for n, *cells in product(batches, *spatial_cuts):
                box = (n, g, c, *cells)
                if mode == "zeros":
                    z = adjoint(n, box[3:], dx.array[box], dx.is_direct)
                else:
                    z = collected(adjoint, n, box[3:], dx.array[box])
                finish(z, addends, problem.activation, dx, box, overwrite=True)

    return kernel(problem, run)


@solves(ConvBackwardFilter, name="gemm", blends=True, mixes=True)
def backward_filter(problem: ConvBackwardFilter, target: Target) -> Kernel:
    if plain := as_product(problem):
        return plain
    geometry, groups = problem.geometry, problem.geometry.groups
    tiling = conv_tiling.backward_filter(problem)
    batches, group_cuts, *spatial_cuts = tiling.grid.cuts

    def run(dy: np.ndarray, x: np.ndarray, dw: Output) -> None:
        dy, x = _grouped(dy, groups), _grouped(x, groups)
        dw = Output(_grouped(dw.array, groups, 0), dw.blend, dw.call)

        def terms(g: slice, k: slice, c: slice, taps: Box) -> Iterator[np.ndarray]:
            for n, outputs in product(batches, product(*spatial_cuts)):
                cells = sliding.under(geometry.window, outputs, taps)
                patch = borders.read(x[n, g, c], cells, geometry.padding_mode)
                slopes = widen(dy[n, g, k, *outputs])
                yield tiling.method.backward_filter(patch, slopes, sizes(taps))

        for g, k, c, taps in product(group_cuts, tiling.filters, tiling.channels, tiling.taps):
            dw[g, k, c, *taps] = total(terms(g, k, c, taps))

    return kernel(problem, run)
