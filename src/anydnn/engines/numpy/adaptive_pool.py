"""Max pooling over adaptive windows."""

import math

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.view import Shape
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.numpy.host import Output, tiled, widen
from anydnn.engines.numpy.tiles import Box, Grid, budget, fit, sizes
from anydnn.problems.pool import AdaptiveMaxPool, AdaptiveMaxPoolBackward
from anydnn.problems.problem import Tensor
from anydnn.problems.resize import Stretch


def _stretches(x: Tensor, y: Tensor) -> list[Stretch]:
    return [Stretch.of(n, m, "area") for n, m in zip(x.shape[2:], y.shape[2:], strict=True)]


def _tiles(written: Tensor, stretches: list[Stretch]) -> Grid:
    def cost(tile: Shape) -> int:
        return math.prod(tile) * math.prod(stretch.most_terms for stretch in stretches)

    return Grid(written.shape, fit(written.shape, written.order, budget(8), cost))


def _windows(stretch: Stretch, outputs: slice) -> np.ndarray:
    """The inputs of each output, shaped (taps, outputs). A short window repeats its last."""
    first, end = stretch.span(np.arange(outputs.start, outputs.stop))
    cells: np.ndarray = np.minimum(first + np.arange(stretch.most_terms)[:, None], end - 1)
    return cells


def _winners(seen: np.ndarray, best: np.ndarray, axis: int) -> np.ndarray:
    """Along `axis`, which it keeps, the last NaN or else the first that equals `best`."""
    last = seen.shape[axis] - 1
    taps = np.arange(last + 1, dtype=np.min_scalar_type(last))
    taps = taps.reshape(-1, *[1] * (seen.ndim - axis - 1))
    found: np.ndarray = last - ((seen == best) * (last - taps)).max(axis, keepdims=True)
    if (is_nan := best != best).any():
        return np.where(is_nan, ((seen != seen) * taps).max(axis, keepdims=True), found)
    return found


@solves(AdaptiveMaxPool, name="tiled")
def adaptive_max_pool(problem: AdaptiveMaxPool, target: Target) -> Kernel:
    """An axis at a time. Indices start with the last, which settles ties in row-major order."""
    stretches = _stretches(problem.x, problem.y)
    axes = range(2, problem.x.ndim)[:: -1 if problem.indices else 1]

    def run(box: Box, x: np.ndarray, y: Output, indices: Output | None = None) -> None:
        windows = list(map(_windows, stretches, box[2:]))
        best = x[(*box[:2], *(slice(cells[0, 0], cells[-1, -1] + 1) for cells in windows))]
        best = widen(best) if best.dtype in dtypes.FLOATS else best
        places: np.ndarray | None = None
        for axis in axes:
            cells = windows[axis - 2]
            own = cells - cells[0, 0]
            seen = best.take(own, axis)
            best = seen.max(axis, keepdims=True)
            if indices is not None:
                first, last = own[[0, -1]].reshape(2, -1, *[1] * (x.ndim - axis - 1))
                won = np.minimum(first + _winners(seen, best, axis).squeeze(axis), last)
                inner = 0 if places is None else np.take_along_axis(places, won, axis)
                places = (won + cells[0, 0]) * math.prod(x.shape[axis + 1 :]) + inner
            best = best.squeeze(axis)
        y[box] = best
        if indices is not None:
            indices[box] = places

    return tiled(problem, _tiles(problem.y, stretches), run)


@solves(AdaptiveMaxPoolBackward, name="tiled", blends=True)
def adaptive_max_pool_backward(problem: AdaptiveMaxPoolBackward, target: Target) -> Kernel:
    stretches = [stretch.transposed() for stretch in _stretches(problem.dx, problem.dy)]

    def run(box: Box, dy: np.ndarray, indices: np.ndarray, dx: Output) -> None:
        covers = map(_windows, stretches, box[2:])
        outputs = (*box[:2], *(slice(cells[0, 0], cells[-1, -1] + 1) for cells in covers))
        shape, rest = sizes(box), indices[outputs]
        planes = np.arange(shape[0] * shape[1]).reshape(*shape[:2], *[1] * len(stretches))
        places, is_inside = planes * math.prod(shape[2:]), np.ones((), bool)
        if shape[2:] == dx.array.shape[2:]:
            places = places + rest
        else:
            for axis, at in enumerate(np.unravel_index(rest, dx.array.shape[2:]), 2):
                places = places + (at - box[axis].start) * math.prod(shape[axis + 1 :])
                is_inside = is_inside & (at >= box[axis].start) & (at < box[axis].stop)
        size = math.prod(shape)
        places = np.where(is_inside, places, size).ravel()
        dx[box] = np.bincount(places, widen(dy[outputs]).ravel(), size)[:size].reshape(shape)

    return tiled(problem, _tiles(problem.dx, stretches), run)
