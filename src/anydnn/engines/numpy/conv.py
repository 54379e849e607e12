"""Convolution's three passes, as matrix products on tiles."""

import math
from functools import partial

import numpy as np

from anydnn.arrays.view import Shape
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.numpy import borders, sliding
from anydnn.engines.numpy.activations import finish
from anydnn.engines.numpy.host import kernel, widen
from anydnn.engines.numpy.sums import total
from anydnn.engines.numpy.tiles import Box, Grid, cut, sizes
from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter
from anydnn.problems.window import padded

_LIMIT = 64


def _split(shape: Shape, axis: int, groups: int) -> Shape:
    return (*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])


def _columns(seen: np.ndarray, rank: int) -> np.ndarray:
    seen = seen.transpose(rank + 1, rank + 2, *range(rank + 1), *range(rank + 3, seen.ndim))
    return np.ascontiguousarray(seen).reshape(len(seen), math.prod(seen.shape[1 : rank + 2]), -1)


def _rows(dy: np.ndarray) -> np.ndarray:
    return np.moveaxis(widen(dy), 0, 2).reshape(*dy.shape[1:3], -1)


def _tiles(problem, w, y):  # type: ignore[no-untyped-def]
    window, groups = problem.geometry.window, problem.geometry.groups
    k, c = min(w.shape[0] // groups, 1024), min(w.shape[1], 1024)
    shape = (y.shape[0], groups, *y.shape[2:])

    def cost(tile: Shape, taps: Shape) -> int:
        t = math.prod(taps)
        cells = sliding.spanned(window, tile[2:], taps)
        return math.prod(tile) * (c * t + k) + tile[1] * c * (k * t + tile[0] * cells)

    tile, taps = sliding.fit_window(shape, tuple(range(len(shape))), window, cost, _LIMIT, True)
    return Grid(shape, tile), taps, cut(0, w.shape[0] // groups, k), cut(0, w.shape[1], c)


@solves(Conv, name="gemm", blends=True)
def conv(problem: Conv, target: Target) -> Kernel:
    window, groups, mode = (
        getattr(problem.geometry, n) for n in ("window", "groups", "padding_mode")
    )
    grid, tap_grid, ks, cs = _tiles(problem, problem.w, problem.y)
    rank = len(window.size)

    def run(x, w, y, bias=None, residual=None):  # type: ignore[no-untyped-def]
        x, y = x.reshape(_split(x.shape, 1, groups)), y.reshape(_split(y.array.shape, 1, groups))
        w = w.reshape(_split(w.shape, 0, groups))
        addends = [a.reshape(_split(a.shape, 1, groups)) for a in (bias, residual) if a is not None]
        for n, g, *outs in grid:
            for k in ks:
                z = total(
                    widen(w[(g, k, c, *t)]).reshape(*sizes((g, k)), -1)
                    @ _columns(sliding.unfold(x[n, g, c], window, tuple(outs), t, mode), rank)
                    for c in cs
                    for t in tap_grid
                )
                z = np.moveaxis(z.reshape(sizes((g, k, n, *outs))), 2, 0)
                finish(z, addends, problem.activation, y, (n, g, k, *outs))

    return kernel(problem, run)


@solves(ConvBackwardFilter, name="gemm", blends=True)
def backward_filter(problem: ConvBackwardFilter, target: Target) -> Kernel:
    window, groups, mode = (
        getattr(problem.geometry, n) for n in ("window", "groups", "padding_mode")
    )
    grid, tap_grid, ks, cs = _tiles(problem, problem.dw, problem.dy)
    rank = len(window.size)
    from itertools import product

    def run(dy, x, dw):  # type: ignore[no-untyped-def]
        x, dy = x.reshape(_split(x.shape, 1, groups)), dy.reshape(_split(dy.shape, 1, groups))
        dw = dw.reshape(_split(dw.array.shape, 0, groups))
        for g, k, c, t in product(grid.cuts[1], ks, cs, tap_grid):
            dw[(g, k, c, *t)] = total(
                _rows(dy[(n, g, k, *outs)])
                @ _columns(sliding.unfold(x[n, g, c], window, tuple(outs), t, mode), rank).mT
                for n, *outs in product(grid.cuts[0], *grid.cuts[2:])
            ).reshape(sizes((g, k, c, *t)))

    return kernel(problem, run)


@solves(ConvBackwardData, name="gemm", blends=True)
def backward_data(problem: ConvBackwardData, target: Target) -> Kernel:
    window, groups, mode = (
        getattr(problem.geometry, n) for n in ("window", "groups", "padding_mode")
    )
    rank, spatial, counts = len(window.size), problem.dx.shape[2:], problem.dy.shape[2:]
    filters, channels = problem.w.shape[0] // groups, problem.w.shape[1]
    kt, ct = min(filters, 1024), min(channels, 1024)
    shape = (
        problem.dx.shape[0],
        groups,
        *(spatial if mode == "zeros" else padded(spatial, window.padding)),
    )

    def cost(tile: Shape, taps: Shape) -> int:
        t = math.prod(taps)
        outs = sliding.reaching(window, tile[2:], taps, counts)
        cells = max(sliding.spanned(window, outs, taps), math.prod(tile[2:]))
        return math.prod(tile[:2] + outs) * (ct * t + kt) + tile[1] * ct * (
            kt * t + tile[0] * cells
        )

    tile, tap_grid = sliding.fit_window(
        shape, tuple(range(len(shape))), window, cost, _LIMIT, False
    )
    grid = Grid((*shape[:2], *spatial), tile)

    def run(dy, w, dx, bias=None):  # type: ignore[no-untyped-def]
        dy, dx = (
            dy.reshape(_split(dy.shape, 1, groups)),
            dx.reshape(_split(dx.array.shape, 1, groups)),
        )
        w = w.reshape(_split(w.shape, 0, groups))
        addends = [a.reshape(_split(a.shape, 1, groups)) for a in (bias,) if a is not None]

        def seen(n: slice, g: slice, c: slice, outs: Box, t: Box) -> np.ndarray:
            z = total(
                widen(w[(g, k, c, *t)]).reshape(*sizes((g, k)), -1).mT @ _rows(dy[(n, g, k, *outs)])
                for k in cut(0, filters, kt)
            ).reshape(sizes((g, c, *t, n, *outs)))
            return z.transpose(*range(2, rank + 3), 0, 1, *range(rank + 3, z.ndim))

        for n, g, *cells in grid:
            for c in cut(0, channels, ct):
                values = partial(
                    sliding.fold,
                    partial(seen, n, g, c),
                    window,
                    outputs=counts,
                    taps=tap_grid,
                    like=dx.array[n, g, c],
                )
                z = borders.collect(values, tuple(cells), spatial, window.padding, mode, tile[2:])
                finish(z, addends, problem.activation, dx, (n, g, c, *cells))

    return kernel(problem, run)
