"""The spatial transformer, on tiles of points."""

import math
from functools import reduce
from typing import Any

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.view import Shape, packed_strides
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.numpy.host import Output, kernel, tiled, widen
from anydnn.engines.numpy.sums import sum_over
from anydnn.engines.numpy.tiles import Box, Grid, budget, cut, fit, part, sizes
from anydnn.problems.problem import Tensor
from anydnn.problems.sampling import (
    AffineGrid,
    AffineGridBackward,
    GridSample,
    GridSampleBackwardData,
    GridSampleBackwardGrid,
    Sampling,
    span,
)

_CUBIC = -0.75
_FEWEST_VALUES = 6
"""The numbers that are kept for a point take the room of so many channels."""
_FEWEST_TAKEN = 128
"""With fewer values from each image, it is faster to index all the images at once."""


def _coordinates(size: int, align_corners: bool, dtype: dtypes.DType) -> np.ndarray:
    steps = np.arange(1 - size, size, 2) / max(span(size, align_corners), 1)
    return steps.astype(dtypes.accumulator(dtype))


def _tiles(shape: Shape, depth: int, whole_rows: bool = False) -> Grid:
    """Over the points of a grid, for work on `depth` values at each."""
    axes = range(len(shape) - 1 - whole_rows)
    return Grid(shape[:-1], fit(shape[:-1], axes, max(budget() // depth, 1)))


def _lines(grid: Tensor, align_corners: bool) -> list[np.ndarray]:
    """x, y and any z of the cells, each shaped to broadcast against the grid's points."""
    lines = [_coordinates(n, align_corners, grid.dtype) for n in grid.shape[1:-1]]
    return [line[None] for line in np.ix_(*lines)][::-1]


@solves(AffineGrid, name="tiled")
def affine_grid(problem: AffineGrid, target: Target) -> Kernel:
    lines, tiles = _lines(problem.grid, problem.align_corners), _tiles(problem.grid.shape, 1)

    def run(theta: np.ndarray, grid: Output) -> None:
        for box in tiles:
            for axis in range(len(lines)):
                *slopes, total = widen(theta[box[0], axis]).T[..., *[None] * len(lines)]
                for slope, line in zip(slopes[::-1], lines[::-1], strict=True):
                    total = total + slope * part(line, box)
                grid[*box, axis] = total

    return kernel(problem, run)


@solves(AffineGridBackward, name="tiled")
def affine_grid_backward(problem: AffineGridBackward, target: Target) -> Kernel:
    xs, *others = _lines(problem.dgrid, problem.align_corners)
    tiles = _tiles(problem.dgrid.shape, 1 + len(others), whole_rows=True)

    def run(dgrid: np.ndarray, shares: Output) -> None:
        for box in tiles:
            slopes = np.ascontiguousarray(dgrid[box].mT, xs.dtype)
            plain = slopes.sum(-1)
            tilted = (plain * part(line, box) for line in others)
            shares[box[:-1]] = np.stack([(slopes * xs.ravel()).sum(-1), *tilted, plain], -1)

    return kernel(problem, run)


class _Taps:
    """Along one axis, the cells that bear on each of some points. Arrays are (N, tap, point)."""

    def __init__(self, given: np.ndarray, size: int, sampling: Sampling) -> None:
        (self._taps, padding, aligned), dtype = sampling, given.dtype
        at, scale = given.astype(np.float64).reshape(len(given), 1, -1), span(size, aligned) / 2
        self._gain: Any = dtype.type(scale)
        if padding == "reflect":
            at -= 4 * np.rint(at / 4)
            is_mirrored = abs(at) > 1
            at = np.where(is_mirrored, np.copysign(2, at) - at, at)
            self._gain = np.where(is_mirrored, -self._gain, self._gain)
        at += 1
        at *= scale
        at -= 0 if aligned else 0.5
        # Past an edge, a cubic's taps are moved into the image one by one. Other points move whole.
        moves_taps = padding != "zeros" and self._taps == 4
        least, most = (-3, size + 2) if padding == "zeros" or moves_taps else (0, size - 1)
        if padding != "zeros":
            self._gain = self._gain * ((at > least) & (at < most))
        low = (np.rint if self._taps == 1 else np.floor)(at.clip(least, most, out=at))
        self._rest = np.subtract(at, low, out=at).astype(dtype)
        steps = np.arange(self._taps)[:, None] - (self._taps == 4)
        self.places = np.fmax(low, -3, out=low).astype(np.intp) + steps  # NaN lies outside
        if moves_taps:
            moved = _mirrored(self.places, size, aligned) if padding == "reflect" else self.places
            self.places = np.where(np.isnan(at), -1, moved.clip(0, size - 1))
        self.inside = self.places.view(np.uintp) < size

    def weights(self) -> np.ndarray:
        t = self._rest
        if self._taps < 4:
            return np.concatenate([1 - t, t], 1) if self._taps == 2 else 1 + 0 * t
        t = np.concatenate([t, 1 - t], 1)
        near, far = (1 - t) * (1 + t - (_CUBIC + 2) * t * t), _CUBIC * t * (1 - t) ** 2
        return np.concatenate([far[:, :1], near, far[:, 1:]], 1)

    def slope(self, values: np.ndarray) -> np.ndarray:
        """In the coordinate, of `values` interpolated along their innermost taps."""
        t = self._rest
        if self._taps == 2:
            rise: np.ndarray = values[:, 1::2] - values[:, ::2]
            rise *= self._gain + 0 * t  # which keeps a NaN
            return rise
        t = np.concatenate([t, 1 - t], 1)
        near, far = t * (3 * (_CUBIC + 2) * t - 2 * (_CUBIC + 3)), _CUBIC * (1 - t) * (1 - 3 * t)
        slopes = np.concatenate([far[:, :1], near[:, :1], -near[:, 1:], -far[:, 1:]], 1)
        return _mixed(values, slopes * self._gain)


def _mirrored(places: np.ndarray, size: int, aligned: bool) -> np.ndarray:
    """Those that lie just outside."""
    gap, last = not aligned, size - 1
    below_the_end: np.ndarray = np.minimum(places, 2 * last + gap - places)
    return np.where(places < 0, -places - gap, below_the_end)


class _Stencils:
    """The cells that bear on each of some points, which come as (N, *spatial, coordinate).

    Its arrays are (N, cell, point), with the cells in row-major order.
    """

    def __init__(self, points: np.ndarray, image: Shape, sampling: Sampling) -> None:
        self.axes = [
            _Taps(widen(points[..., -1 - axis]), size, sampling) for axis, size in enumerate(image)
        ]
        steps = zip(self.axes[:-1], packed_strides(image), strict=False)
        self.cells = _crossed(
            np.add, [*(a.places * step for a, step in steps), self.axes[-1].places]
        )
        self.outside = np.flatnonzero(~_crossed(np.logical_and, [a.inside for a in self.axes]))

    def weights(self) -> np.ndarray:
        return _crossed(np.multiply, [axis.weights() for axis in self.axes])

    def values(self, x: np.ndarray) -> np.ndarray:
        """What they hold in `x`, or 0 outside it, as (N, C, cell, point)."""
        count, channels, *image = x.shape
        cells = self.cells.reshape(count, -1)
        pixels = np.moveaxis(x, 1, -1)
        is_worth_a_call = channels * cells.shape[1] >= _FEWEST_TAKEN
        if is_worth_a_call and _can_take(x[0]):
            values = np.empty((count, channels, cells.shape[1]), x.dtype)
            for one, own, out in zip(x, cells, values, strict=True):
                one.reshape(channels, -1).take(own, 1, out, "clip")
        elif is_worth_a_call and _can_take(pixels[0]):
            values = np.empty((*cells.shape, channels), x.dtype).mT
            for one, own, out in zip(pixels, cells, values.mT, strict=True):
                one.reshape(-1, channels).take(own, 0, out, "clip")
        else:
            places = np.unravel_index(cells.clip(0, math.prod(image) - 1), image)
            values = pixels[np.arange(count)[:, None], *places].mT
        images, outside = np.divmod(self.outside, cells.shape[1])
        values[images, :, outside] = 0
        return widen(values).reshape(count, channels, *self.cells.shape[1:])


def _crossed(ufunc: np.ufunc, axes: list[np.ndarray]) -> np.ndarray:
    """For each cell, of the values of its tap on each axis."""

    def cross(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
        both: np.ndarray = ufunc(outer[:, :, None], inner[:, None])
        return both.reshape(len(both), -1, both.shape[3])

    return reduce(cross, axes)


def _can_take(image: np.ndarray) -> bool:
    """`take` would first copy the whole of any other."""
    return image.flags.c_contiguous and image.flags.aligned


def _at(image: np.ndarray, box: Box) -> np.ndarray:
    """As (N, C, point)."""
    tile = widen(image[box[0], :, *box[1:]])
    return tile.reshape(*tile.shape[:2], -1)


def _points(shape: Shape, channels: int, sampling: Sampling) -> Grid:
    cells = sampling.taps ** shape[-1]
    return _tiles(shape, max(channels, _FEWEST_VALUES) * max(cells // 4, 1))


@solves(GridSample, name="tiled")
def grid_sample(problem: GridSample, target: Target) -> Kernel:
    def run(box: Box, x: np.ndarray, grid: np.ndarray, y: Output) -> None:
        stencils = _Stencils(grid[box], x.shape[2:], problem.sampling)
        mixed = np.einsum("nckp,nkp->ncp", stencils.values(x[box[0]]), stencils.weights())
        y[box[0], :, *box[1:]] = mixed.reshape(*mixed.shape[:2], *sizes(box[1:]))

    return tiled(problem, _points(problem.grid.shape, problem.x.shape[1], problem.sampling), run)


@solves(GridSampleBackwardGrid, name="tiled", blends=True)
def backward_grid(problem: GridSampleBackwardGrid, target: Target) -> Kernel:
    def run(box: Box, dy: np.ndarray, x: np.ndarray, grid: np.ndarray, dgrid: Output) -> None:
        stencils = _Stencils(grid[box], x.shape[2:], problem.sampling)
        terms = stencils.values(x[box[0]])
        terms *= _at(dy, box)[:, :, None]
        # The value and then its slopes, as one axis after another is interpolated.
        found = [sum_over(terms, (1,))[:, 0]]
        for axis in reversed(stencils.axes):
            weights, slope = axis.weights(), axis.slope(found[0])
            found = [*(_mixed(values, weights) for values in found), slope]
        for coordinate, slope in enumerate(found[1:]):
            dgrid[*box, coordinate] = slope.reshape(sizes(box))

    return tiled(problem, _points(problem.grid.shape, problem.x.shape[1], problem.sampling), run)


def _mixed(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Over the innermost axis of the cells."""
    count, taps, points = weights.shape
    mixed: np.ndarray = np.einsum("nokp,nkp->nop", values.reshape(count, -1, taps, points), weights)
    return mixed


@solves(GridSampleBackwardData, name="tiled", blends=True)
def backward_data(problem: GridSampleBackwardData, target: Target) -> Kernel:
    """Any point may add to any cell, so a tile of the gradient holds whole planes."""
    batch, channels, *image = problem.dx.shape
    area = math.prod(image)
    depth = min(max(budget(16) // area, 1), channels)
    planes = Grid((batch, channels), (max(budget(2) // (area * depth), 1), depth))

    def run(some: Box, dy: np.ndarray, grid: np.ndarray, dx: Output) -> None:
        count, deep = sizes(some)
        sums = np.zeros((deep, count * area + 1))  # the last cell takes what falls outside
        for box in _points(grid[some[0]].shape, 1, problem.sampling):
            stencils = _Stencils(grid[some[0]][box], tuple(image), problem.sampling)
            cells = stencils.cells + np.arange(count)[box[0], None, None] * area
            cells.put(stencils.outside, count * area)
            weights, slopes = stencils.weights(), _at(dy[some], box).swapaxes(0, 1)
            for c in cut(0, deep, max(budget() // cells.size, 1)):
                places = np.add.outer(np.arange(c.stop - c.start) * sums.shape[1], cells)
                terms = (slopes[c, :, None] * weights).astype(np.float64, "C", copy=False)
                np.add.at(sums[c].reshape(-1), places.ravel(), terms.ravel())
        dx[some] = sums[:, :-1].reshape(deep, count, *image).swapaxes(0, 1)

    return tiled(problem, planes, run)
