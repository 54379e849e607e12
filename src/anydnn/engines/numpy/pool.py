"""Pooling."""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import product
from typing import Any

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.view import Shape
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.numpy import sliding
from anydnn.engines.numpy.activations import keep
from anydnn.engines.numpy.host import Output, tiled, widen
from anydnn.engines.numpy.sums import sum_over, total
from anydnn.engines.numpy.tiles import Box, Grid, budget, sizes
from anydnn.problems.pool import AvgPool, AvgPoolBackward, MaxPool, MaxPoolBackward, tap_dtype
from anydnn.problems.problem import Tensor
from anydnn.problems.window import Window


def _forward_tiles(x: Tensor, y: Tensor, window: Window) -> tuple[Grid, Grid]:
    def cost(tile: Shape, taps: Shape) -> int:
        cells = sliding.spanned(window, tile[2:], taps)
        return tile[0] * tile[1] * cells + math.prod(tile + taps) // 4

    tile, taps = sliding.fit_window(y.shape, x.order, window, cost, budget(8), of_outputs=True)
    return Grid(y.shape, tile), taps


def _backward_tiles(dx: Tensor, dy: Tensor, window: Window) -> tuple[Grid, Grid]:
    def cost(tile: Shape, taps: Shape) -> int:
        outputs = sliding.reaching(window, tile[2:], taps, dy.shape[2:])
        cells = max(sliding.spanned(window, outputs, taps), math.prod(tile[2:]))
        return tile[0] * tile[1] * (cells + math.prod(outputs + taps))

    tile, taps = sliding.fit_window(dx.shape, dx.order, window, cost, budget(8), of_outputs=False)
    return Grid(dx.shape, tile), taps


def _over_taps(
    ufunc: np.ufunc,
    seen: np.ndarray,
    score: Callable[[np.ndarray, Any], np.ndarray] = lambda values, taps: values,
) -> np.ndarray:
    """Reduce, into a new array, the `score` of what a window sees, given with its taps' index."""
    rank = seen.ndim // 2 - 1
    taps, axes, first = seen.shape[:rank], tuple(range(rank)), (0,) * rank
    # NumPy's own reduction would run its inner loop along the taps, which is slow if they are few.
    if math.prod(taps) <= (36 if seen[first].size >= sliding.FEW else 4):
        each = (score(seen[tap], tap) for tap in product(*map(range, taps)))
        result = next(each).copy("K")
        for values in each:
            ufunc(result, values, out=result)
        return result
    values = score(seen, ...)
    found = sum_over(values, axes) if ufunc is np.add else ufunc.reduce(values, axes, keepdims=True)
    return np.asarray(found[first])


def _marked(test: Callable[[np.ndarray], Any], marks: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """The largest of the `marks` of the taps whose values pass `test`, or 0."""
    return _over_taps(np.maximum, seen, lambda values, taps: test(values) * marks[taps])


def _starts(window: Window, outputs: Box) -> Iterator[np.ndarray]:
    """For each axis, the position of every output's first tap, shaped to broadcast."""
    axes = zip(outputs, window.stride, window.before, strict=True)
    return iter(np.ix_(*[np.arange(o.start, o.stop) * s - before for o, s, before in axes]))


def _numbers(window: Window, taps: Box, dtype: dtypes.DType) -> np.ndarray:
    """The number of each tap, shaped to broadcast against what the window sees."""
    numbers = np.ravel_multi_index(np.ix_(*[range(t.start, t.stop) for t in taps]), window.size)
    return np.asarray(numbers, dtype).reshape(sizes(taps) + (1,) * (2 + len(taps)))


def _first_inside(window: Window, outputs: Box, spatial: Shape) -> np.ndarray:
    """The number of each output's first tap that is not padding, or 0."""
    number, found = np.zeros((), np.int64), np.ones((), bool)
    axes = zip(_starts(window, outputs), window.size, window.dilation, spatial, strict=True)
    for start, size, dilation, n in axes:
        tap = np.maximum(-(start // dilation), 0)
        number, found = number * size + tap, found & (tap < size) & (start + tap * dilation < n)
    return np.where(found, number, 0)


def _places(window: Window, outputs: Box, taps: np.ndarray, spatial: Shape) -> np.ndarray:
    """The flat index of the input at one tap of each output, or -1 if that is padding."""
    places, is_inside = np.zeros((), np.int64), np.ones((), bool)
    each = np.unravel_index(taps, window.size)
    axes = zip(_starts(window, outputs), each, window.dilation, spatial, strict=True)
    for start, tap, dilation, n in axes:
        at = start + tap * dilation
        places = places * n + at
        if dilation > 1:  # any other window has a cell of the input
            is_inside = is_inside & (at >= 0) & (at < n)
    return np.where(is_inside, places, -1)


@solves(MaxPool, name="tiled", blends=True)
def max_pool(problem: MaxPool, target: Target) -> Kernel:
    window = problem.window
    grid, tap_grid = _forward_tiles(problem.x, problem.y, window)
    largest = partial(_over_taps, np.maximum)
    last, dtype = math.prod(window.size) - 1, tap_dtype(window)
    least = -np.inf if problem.x.dtype in dtypes.FLOATS else dtypes.limits(problem.x.dtype)[0]

    def run(
        box: Box,
        x: np.ndarray,
        y: Output,
        taps: Output | None = None,
        indices: Output | None = None,
    ) -> None:
        see = partial(sliding.unfold, x[box[:2]], window, box[2:], fill=least)
        views = [see(*tap_grid)] if len(tap_grid) == 1 else None
        y[box] = best = reduce(np.maximum, map(largest, views or map(see, tap_grid)))
        if taps is None and indices is None:
            return
        from_end = last_nan = np.zeros((), dtype)
        lowest, is_best = best.min(), partial(np.equal, best)
        for some, seen in zip(tap_grid, views or map(see, tap_grid), strict=True):
            numbers = _numbers(window, some, dtype)
            from_end = np.maximum(from_end, _marked(is_best, last - numbers, seen))
            if np.isnan(lowest):
                last_nan = np.maximum(last_nan, _marked(np.isnan, numbers, seen))
        winners = last - from_end
        if not lowest > least:  # a NaN equals nothing, and padding ties with the least value
            inside = _first_inside(window, box[2:], x.shape[2:])
            winners = np.select([np.isnan(best), best == least], [last_nan, inside], winners)
        if taps is not None:
            taps[box] = winners
        if indices is not None:
            indices[box] = _places(window, box[2:], winners, x.shape[2:])

    return tiled(problem, grid, run)


@solves(MaxPoolBackward, name="tiled", blends=True)
def max_pool_backward(problem: MaxPoolBackward, target: Target) -> Kernel:
    window, counts = problem.window, problem.dy.shape[2:]
    grid, tap_grid = _backward_tiles(problem.dx, problem.dy, window)

    def run(box: Box, dy: np.ndarray, taps: np.ndarray, dx: Output) -> None:
        def seen(planes: Box, outputs: Box, some: Box) -> np.ndarray:
            won = taps[planes + outputs] == _numbers(window, some, taps.dtype)
            return keep(widen(dy[planes + outputs]), won)

        shares = partial(seen, box[:2])
        dx[box] = sliding.fold(shares, window, box[2:], counts, tap_grid, dx.array[box])

    return tiled(problem, grid, run)


def _divisors(window: Window, outputs: Box, x: Tensor, count_padding: bool) -> np.ndarray:
    cells = np.ones((), dtypes.accumulator(x.dtype))
    axes = zip(_starts(window, outputs), window.size, window.padding, x.shape[2:], strict=True)
    for start, size, (before, after), n in axes:
        low, high = (-before, n + after) if count_padding else (0, n)
        cells = cells * (np.minimum(start + size, high) - np.maximum(start, low)).astype(
            cells.dtype
        )
    return cells


@solves(AvgPool, name="tiled", blends=True)
def avg_pool(problem: AvgPool, target: Target) -> Kernel:
    window = problem.window
    grid, tap_grid = _forward_tiles(problem.x, problem.y, window)

    def run(box: Box, x: np.ndarray, y: Output) -> None:
        views = (sliding.unfold(x[box[:2]], window, box[2:], some) for some in tap_grid)
        sums = total(_over_taps(np.add, seen) for seen in views)
        divisors = _divisors(window, box[2:], problem.x, problem.count_padding)
        y[box] = np.divide(sums, divisors, out=y.direct(box))

    return tiled(problem, grid, run)


@solves(AvgPoolBackward, name="tiled", blends=True)
def avg_pool_backward(problem: AvgPoolBackward, target: Target) -> Kernel:
    window, counts = problem.window, problem.dy.shape[2:]
    grid, tap_grid = _backward_tiles(problem.dx, problem.dy, window)

    def run(box: Box, dy: np.ndarray, dx: Output) -> None:
        def seen(planes: Box, outputs: Box, some: Box) -> np.ndarray:
            divisors = _divisors(window, outputs, problem.dx, problem.count_padding)
            share = widen(dy[planes + outputs]) / divisors
            return np.broadcast_to(share, sizes(some) + share.shape)

        shares = partial(seen, box[:2])
        dx[box] = sliding.fold(shares, window, box[2:], counts, tap_grid, dx.array[box])

    return tiled(problem, grid, run)
