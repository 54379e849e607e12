"""The spatial transformer. Tiles of points are worked on as (N, H, W, C), whatever the layout."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.view import Shape
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.numpy.host import Output, kernel, widen
from anydnn.engines.numpy.sums import sum_over
from anydnn.engines.numpy.tiles import Box, Grid, budget, cut, fit, sizes
from anydnn.problems.sampling import (
    AffineGrid,
    AffineGridBackward,
    GridSample,
    GridSampleBackwardData,
    GridSampleBackwardGrid,
    span,
)


def _coordinates(size: int, align_corners: bool, dtype: dtypes.DType) -> np.ndarray:
    steps = np.arange(1 - size, size, 2) / max(span(size, align_corners), 1)
    return steps.astype(dtypes.accumulator(dtype))


def _tiles(shape: Shape, depth: int, whole_rows: bool = False) -> Grid:
    """Over the (N, H, W) of a grid, for work on `depth` values at each point."""
    return Grid(shape[:3], fit(shape[:3], range(3 - whole_rows), max(budget() // depth, 1)))


@solves(AffineGrid, name="tiled")
def affine_grid(problem: AffineGrid, target: Target) -> Kernel:
    shape = problem.grid.shape
    ys, xs = (_coordinates(n, problem.align_corners, problem.theta.dtype) for n in shape[1:3])
    tiles = _tiles(shape, 1)

    def run(theta: np.ndarray, grid: Output) -> None:
        for n, h, w in tiles:
            for axis in range(2):
                a, b, c = widen(theta[n, axis]).T[..., None, None]
                grid[n, h, w, axis] = a * xs[w] + (b * ys[h, None] + c)

    return kernel(problem, run)


@solves(AffineGridBackward, name="tiled")
def affine_grid_backward(problem: AffineGridBackward, target: Target) -> Kernel:
    shape = problem.dgrid.shape
    ys, xs = (_coordinates(n, problem.align_corners, problem.dgrid.dtype) for n in shape[1:3])
    tiles = _tiles(shape, 2, whole_rows=True)

    def run(dgrid: np.ndarray, shares: Output) -> None:
        for n, h, _ in tiles:
            slopes = np.ascontiguousarray(dgrid[n, h].swapaxes(2, 3), xs.dtype)
            plain = slopes.sum(3)
            shares[n, h] = np.stack([(slopes * xs).sum(3), plain * ys[h, None], plain], 3)

    return kernel(problem, run)


class _Side(NamedTuple):
    """The cells on one side of some points, along one axis."""

    place: np.ndarray
    """Clipped to the image."""
    is_inside: np.ndarray
    weight: np.ndarray
    slope: float
    """Of the weight, with respect to the coordinate."""


def _corners(points: np.ndarray, image: Shape, aligned: bool) -> Iterator[tuple[_Side, _Side]]:
    """The row and the column of each of the four cells around `points`."""
    is_lost = np.isnan(points).any(-1)
    sides = []
    for axis, size in zip((1, 0), image, strict=True):
        scale = span(size, aligned) / 2
        at = np.clip(points[..., axis].astype(np.float64) * scale + (size - 1) / 2, -2, size)
        at[is_lost] = np.nan
        low = np.floor(np.fmax(at, -2))
        rest = (at - low).astype(dtypes.accumulator(points.dtype))
        pairs = (low.astype(np.intp), 1 - rest, -scale), (low.astype(np.intp) + 1, rest, scale)
        sides.append([_Side(i.clip(0, size - 1), (i >= 0) & (i < size), w, s) for i, w, s in pairs])
    return ((row, column) for row in sides[0] for column in sides[1])


def _gathered(x: np.ndarray, row: _Side, column: _Side) -> np.ndarray:
    values = widen(x[np.arange(len(x))[:, None, None], :, row.place, column.place])
    values[~(row.is_inside & column.is_inside)] = 0
    return values


def _at(image: np.ndarray, box: Box) -> np.ndarray:
    return widen(np.moveaxis(image, 1, -1)[box])


@solves(GridSample, name="tiled")
def grid_sample(problem: GridSample, target: Target) -> Kernel:
    tiles = _tiles(problem.grid.shape, problem.x.shape[1])

    def run(x: np.ndarray, grid: np.ndarray, y: Output) -> None:
        for n, h, w in tiles:
            terms = (
                _gathered(x[n], row, column) * (row.weight * column.weight)[..., None]
                for row, column in _corners(grid[n, h, w], x.shape[2:], problem.align_corners)
            )
            y[n, :, h, w] = np.moveaxis(sum(terms, next(terms)), -1, 1)

    return kernel(problem, run)


@solves(GridSampleBackwardGrid, name="tiled", blends=True)
def backward_grid(problem: GridSampleBackwardGrid, target: Target) -> Kernel:
    tiles = _tiles(problem.grid.shape, problem.x.shape[1])

    def run(dy: np.ndarray, x: np.ndarray, grid: np.ndarray, dgrid: Output) -> None:
        for box in tiles:
            slopes = _at(dy, box)
            sums = np.zeros((*sizes(box), 2), slopes.dtype)
            for row, column in _corners(grid[box], x.shape[2:], problem.align_corners):
                product = sum_over(_gathered(x[box[0]], row, column) * slopes, (3,))[..., 0]
                sums[..., 0] += product * row.weight * column.slope
                sums[..., 1] += product * column.weight * row.slope
            dgrid[box] = sums

    return kernel(problem, run)


@solves(GridSampleBackwardData, name="tiled", blends=True)
def backward_data(problem: GridSampleBackwardData, target: Target) -> Kernel:
    """Any point may add to any cell, so a tile of the gradient holds whole planes."""
    batch, channels, height, width = problem.dx.shape
    planes = max(budget(16) // (height * width), 1)
    depth = min(planes, channels)

    def run(dy: np.ndarray, grid: np.ndarray, dx: Output) -> None:
        for n, c in (
            (n, c) for n in cut(0, batch, planes // depth) for c in cut(0, channels, depth)
        ):
            count, deep = sizes((n, c))
            sums = np.zeros((count, height, width, deep))
            for box in _tiles(grid[n].shape, deep):
                slopes, images = _at(dy[n, c], box), np.arange(count)[box[0], None, None]
                for row, column in _corners(grid[n][box], (height, width), problem.align_corners):
                    inside = row.is_inside & column.is_inside
                    cells = ((images * height + row.place) * width + column.place)[inside]
                    terms = slopes[inside] * (row.weight * column.weight)[inside][:, None]
                    places = cells[:, None] * deep + np.arange(deep)
                    np.add.at(sums.reshape(-1), places.ravel(), terms.ravel().astype(np.float64))
            dx[n, c] = np.moveaxis(sums, -1, 1)

    return kernel(problem, run)
