"""Filters of plain arrays, a tile at a time.

A tile and its halo are one packed run, so each step is one loop over memory. What that computes
between the ends of two rows is dropped.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from anydnn.arrays import dtypes
from anydnn.arrays.dtypes import DType
from anydnn.arrays.view import Shape, packed_strides
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.numpy import borders
from anydnn.engines.numpy.host import Output, kernel, narrow
from anydnn.engines.numpy.sharing import each
from anydnn.engines.numpy.tiles import Box, Grid, budget, fit, sizes
from anydnn.problems.filter import NUDGES, ExtremeBackward, Filter, FilterRepair, Stage
from anydnn.problems.problem import Tensor

_COMBINE = {"mean": np.add, "max": np.maximum, "min": np.minimum}


class _TiledStage:
    """One stage, with all axes in the memory order of its result."""

    def __init__(self, stage: Stage, y: Tensor, cval: complex, arithmetic: DType) -> None:
        self.order, self.arithmetic = y.order, arithmetic
        shape, size, before = (tuple(v[a] for a in y.order) for v in (y.shape, *stage[1:3]))
        self.stage = stage._replace(size=size, before=before)
        with np.errstate(over="ignore"):
            self.cval: Any = np.array(cval).astype(arithmetic)[()]
        least = tuple(min(n, 3 * k - 2) for n, k in zip(shape, size, strict=True))
        least = (*least[:-1], max(least[-1], min(shape[-1], 64)))
        limit = max(budget(), self._cells(least))
        self.boxes = list(Grid(shape, fit(shape, range(y.ndim), limit, self._cells, least)))

    def run(self, work: Callable[..., None], *arrays: Any) -> None:
        """Call ``work(box, *arrays)`` for each tile, with the arrays in that order."""
        ordered = [a if a is None else a.transpose(self.order) for a in arrays]
        each(lambda box: work(box, *ordered), self.boxes)

    def patch(self, x: np.ndarray, box: Box) -> np.ndarray:
        """The cells under the windows of `box`."""
        pairs = zip(box, self.stage.padding, strict=True)
        under = tuple(slice(run.start - before, run.stop + after) for run, (before, after) in pairs)
        cells = borders.read(x, under, self.stage.mode, self.cval, self.arithmetic)
        return np.ascontiguousarray(cells)

    def reduced(self, x: np.ndarray, w: np.ndarray | None, box: Box) -> np.ndarray:
        patch, (kind, size, *_) = self.patch(x, box), self.stage
        cells, steps = patch.reshape(-1), packed_strides(patch.shape)
        count = cells.size - int(np.dot(steps, size)) + sum(steps)
        if w is None:
            result = _windows(_COMBINE[kind], cells, max(size), steps[size.index(max(size))])
        elif kind == "sum":
            result = _weighted(cells, count, *_runs(w.astype(self.arithmetic), steps))
        else:
            result = _footprint(_COMBINE[kind], cells, count, *_runs(w, steps))
        return as_strided(result, sizes(box), patch.strides)

    def write(self, y: np.ndarray, box: Box, values: np.ndarray) -> None:
        if self.stage.kind == "mean":
            values = values / self.stage.taps
        if y.dtype.kind in "biu" and values.dtype.kind == "f":
            if self.stage.kind == "sum":
                share, margin = NUDGES[values.dtype.name]
                values = values + (values * share + np.copysign(margin, values))
            whole = values.astype(np.int32 if values.itemsize == 4 else np.int64)
            if y.dtype == np.uint64:  # its upper half does not fit int64
                whole = np.where(values < 0, whole.astype(y.dtype), values.astype(y.dtype))
            values = whole
        y[box] = narrow(values, y.dtype) if dtypes.is_bfloat16(y.dtype) else values

    def filter(self, box: Box, x: np.ndarray, w: np.ndarray | None, y: np.ndarray) -> None:
        self.write(y, box, self.reduced(x, w, box))

    def _cells(self, tile: Shape) -> int:
        return math.prod(n + k - 1 for n, k in zip(tile, self.stage.size, strict=True))


def _runs(w: np.ndarray, steps: Shape) -> tuple[list[tuple[int, np.ndarray]], int]:
    """Each run of weights that are not 0 with its first cell, and the step from tap to tap."""
    axis = w.shape.index(max(w.shape))
    lines = w.swapaxes(axis, -1)
    swapped = list(steps)
    swapped[axis], swapped[-1] = steps[-1], steps[axis]
    bounds, weights = _bounds((lines != 0).tobytes(), lines.shape, tuple(swapped)), lines.ravel()
    return [(start, weights[taps]) for start, taps in bounds], steps[axis]


@lru_cache(64)
def _bounds(is_used: bytes, shape: Shape, steps: Shape) -> list[tuple[int, slice]]:
    """For runs along the last axis: the first cell, and the taps in row-major order."""
    length = shape[-1]
    changes = np.diff(np.frombuffer(is_used, bool).reshape(-1, length), prepend=False, append=False)
    rows, edges = np.nonzero(changes)
    firsts, stops = (rows * length + edges).reshape(-1, 2).T
    starts = np.dot(steps, np.unravel_index(firsts, shape))
    return list(zip(starts.tolist(), map(slice, firsts.tolist(), stops.tolist()), strict=True))


def _weighted(
    cells: np.ndarray, count: int, runs: list[tuple[int, np.ndarray]], step: int
) -> np.ndarray:
    total, term, size = np.zeros(count, cells.dtype), np.empty(count, cells.dtype), cells.itemsize
    for start, weights in runs:
        seen = as_strided(cells[start:], (count, len(weights)), (size, size * step))
        # Fortran's order names the loop over cells as the inner one.
        total += np.einsum("ck,k->c", seen, weights, out=term, order="F")
    return total


def _footprint(
    combine: np.ufunc, cells: np.ndarray, count: int, runs: list[tuple[int, np.ndarray]], step: int
) -> np.ndarray:
    """The windows of each length come from those of the one before."""
    result, length = None, 1
    for start, run in sorted(runs, key=lambda pair: len(pair[1])):
        while length < len(run):
            shift = min(length, len(run) - length)
            cells, length = combine(cells[: -shift * step], cells[shift * step :]), length + shift
        part = cells[start : start + count]
        result = part.copy() if result is None else combine(result, part, out=result)
    assert result is not None
    return result


def _windows(combine: np.ufunc, cells: np.ndarray, length: int, step: int) -> np.ndarray:
    """By doubling, with one or two steps for each bit of `length`. Nothing is subtracted."""
    if combine is not np.add:
        count = cells.size - (length - 1) * step
        return _footprint(combine, cells, count, [(0, np.broadcast_to(1, length))], step)
    result, covered = cells, 1
    for bit in bin(length)[3:]:
        result, covered = result[: -covered * step] + result[covered * step :], 2 * covered
        if bit == "1":
            result = result[:-step]
            result += cells[covered * step :]
            covered += 1
    return result


@solves(Filter, name="tiled")
def _filter(problem: Filter, target: Target) -> Kernel:
    stages = [_TiledStage(s, problem.y, problem.cval, problem.arithmetic) for s in problem.stages]

    def run(x: np.ndarray, *arrays: Any) -> None:
        *ws, (y, _, _) = arrays
        for tiled, w in zip(stages, ws or [None] * len(stages), strict=True):
            result = y if tiled is stages[-1] else np.empty_like(y, problem.between)
            tiled.run(tiled.filter, x, w, x := result)

    return kernel(problem, run, by_name=False)


@solves(FilterRepair, name="tiled")
def _repair(problem: FilterRepair, target: Target) -> Kernel:
    tiled = _TiledStage(problem.stage, problem.y, problem.cval, problem.estimate.dtype)

    def work(box: Box, x: np.ndarray, w: np.ndarray, estimate: np.ndarray, y: np.ndarray) -> None:
        values = estimate[box]
        if not ((is_finite := np.isfinite(values)).all() or w.all()):
            values = np.where(is_finite, values, tiled.reduced(x, w, box))
        tiled.write(y, box, values)

    def run(x: np.ndarray, w: np.ndarray, estimate: np.ndarray, y: Output) -> None:
        tiled.run(work, x, w, estimate, y.array)

    return kernel(problem, run)


@solves(ExtremeBackward, name="tiled")
def _extreme_backward(problem: ExtremeBackward, target: Target) -> Kernel:
    stage = problem.stage
    tiled = _TiledStage(stage, problem.dy, problem.cval, dtypes.accumulator(problem.x.dtype))

    def taps(w: np.ndarray | None) -> Iterator[Shape]:
        """In the row-major order of the caller's axes, which decides ties."""
        for tap in np.ndindex(stage.size):
            if w is None or w[tap]:
                yield tuple(tap[a] for a in tiled.order)

    def run(
        x: np.ndarray, dy: np.ndarray, dx: Output, winners: Output, w: np.ndarray | None = None
    ) -> None:
        dx.array.fill(0)
        x, dy, sums = (array.transpose(tiled.order) for array in (x, dy, dx.array))
        for box in tiled.boxes:  # in turn, since their halos overlap
            patch, shape = tiled.patch(x, box), sizes(box)
            best = tiled.reduced(x, None if w is None else w.transpose(tiled.order), box)
            is_open, under = np.ones(shape, bool), sums[tuple(slice(a.start, None) for a in box)]
            for tap in taps(w):
                place = tuple(slice(k, k + n) for k, n in zip(tap, shape, strict=True))
                wins = is_open & ((patch[place] == best) | np.isnan(patch[place]))
                under[place] += np.where(wins, dy[box], 0)
                is_open ^= wins

    return kernel(problem, run)
