"""Resizing, one axis after another. In both passes each cell is a weighted sum of a few others."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.view import Shape
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.numpy.host import Output, tiled, widen
from anydnn.engines.numpy.sums import sum_over, total
from anydnn.engines.numpy.tiles import TILE, Box, Grid, budget, cut, fit
from anydnn.problems.resize import Resize, ResizeBackward, Stretch, Weighting

_KEPT_TAPS = 8
_FEW_TAPS = 16
"""So many may be added one after another."""


class _Taps(NamedTuple):
    """For each cell, in a column, the places that it reads and their weights."""

    places: np.ndarray | None
    """None for a single cell, which reads them all in order."""
    weights: np.ndarray | None
    """None if all are 1."""


def _curve(s: Stretch, weighting: Weighting, gaps: np.ndarray) -> np.ndarray:
    """The weights at these distances, before the edges are seen to."""
    if weighting in (Weighting.ONE, Weighting.MEAN):
        return np.asarray(abs(gaps) < s.radius, np.float64)
    t, u = abs(gaps) / s.width, (s.width - abs(gaps)) / s.width
    if weighting in (Weighting.TENT, Weighting.WIDE_TENT):
        return np.asarray(np.maximum(u, 0))
    a = -0.75 if weighting is Weighting.CUBIC else -0.5
    return np.asarray(
        np.where(u >= 0, u * (1 + t - (a + 2) * t * t), -a * u * np.maximum(2 - t, 0) ** 2)
    )


class _Runs(NamedTuple):
    """The cells that some others read: for each a run, from `first` up to `end`."""

    first: np.ndarray
    end: np.ndarray
    longest: int
    last: int
    """The last cell of the axis."""

    @classmethod
    def of(cls, s: Stretch, cells: np.ndarray) -> "_Runs":
        first, end = s.span(cells)
        return cls(first, end, max(int((end - first).max()), 1), s.inputs - 1)

    def places(self, taps: slice) -> tuple[np.ndarray, np.ndarray]:
        """For each run, in a column, the places of these taps, and which are not padding."""
        places = self.first + np.arange(taps.start, taps.stop)[:, None]
        return np.minimum(places, self.last), places < self.end

    @property
    def pieces(self) -> list[slice]:
        """Of the taps. A weight needs many temporaries, so a long run's are found in pieces."""
        return cut(0, self.longest, max(TILE // len(self.first), 1))


def _weights(
    s: Stretch, weighting: Weighting, outputs: np.ndarray, inputs: np.ndarray
) -> np.ndarray:
    """Of each of `inputs` in the matching one of `outputs`, before it is divided by a total."""

    def curve(inputs: np.ndarray) -> np.ndarray:
        return _curve(s, weighting, outputs * s.step + s.start - inputs * s.unit)

    weights = curve(inputs)
    if weighting is Weighting.CUBIC:
        for edge, beyond in (0, -1), (0, -2), (s.inputs - 1, 1), (s.inputs - 1, 2):
            weights += (inputs == edge) * curve(inputs + beyond)
    return weights


def _totals(s: Stretch, weighting: Weighting, outputs: np.ndarray) -> np.ndarray:
    """What the weights of each of `outputs` are divided by."""
    if weighting in (Weighting.ONE, Weighting.CUBIC):
        return np.ones(len(outputs))
    # A tent that is one cell wide gives the same by this rule as by repeating the edge.
    runs = _Runs.of(s, outputs)
    return total(
        (is_real * _weights(s, weighting, outputs, places)).sum(0)
        for places, is_real in map(runs.places, runs.pieces)
    )


def _taps(
    s: Stretch, weighting: Weighting, is_gradient: bool, cells: np.ndarray, dtype: dtypes.DType
) -> tuple[slice, _Taps]:
    """The cells that these read, and their taps within those."""
    runs = _Runs.of(s.transposed() if is_gradient else s, cells)
    start, stop = min(runs.first[0], runs.last), min(runs.first[-1] + runs.longest, runs.last + 1)
    every = np.arange(start, stop) if is_gradient else cells
    totals, weights = _totals(s, weighting, every), np.empty((runs.longest, len(cells)), dtype)
    for piece in runs.pieces:
        places, is_real = runs.places(piece)
        outputs, inputs = (places, cells) if is_gradient else (cells, places)
        own = _weights(s, weighting, outputs, inputs) / totals[outputs - every[0]]
        weights[piece] = is_real * own
    within = runs.places(slice(0, runs.longest))[0] - start if len(cells) > 1 else None
    return slice(start, stop), _Taps(within, None if (weights == 1).all() else weights)


def _mixed(values: np.ndarray, axis: int, taps: _Taps, out: np.ndarray | None) -> np.ndarray:
    """Along `axis`. The result may be put in `out`."""
    places, weights = taps
    terms = np.expand_dims(values, axis + 1).copy() if places is None else values.take(places, axis)
    if weights is not None:
        terms = widen(terms)
        terms[(*[slice(None)] * axis, weights == 0)] = 0  # or an infinity there would give NaN
        if len(weights) <= _FEW_TAPS:
            every = list(range(terms.ndim))
            rest = every[:axis] + every[axis + 1 :]
            return np.asarray(np.einsum(terms, every, weights, [axis, axis + 1], rest, out=out))
        terms *= weights.reshape(weights.shape + (1,) * (values.ndim - axis - 1))
    return (sum_over(widen(terms), (axis,)) if terms.shape[axis] > 1 else terms).squeeze(axis)


@solves(Resize, ResizeBackward, name="separable", blends=True)
def resize(problem: Resize | ResizeBackward, target: Target) -> Kernel:
    read, written = problem.tensors.values()
    weighting, is_gradient = problem.weighting, isinstance(problem, ResizeBackward)
    order, wide = written.order, dtypes.accumulator(read.dtype)
    # Axes that shrink go first, and leave the others less to do.
    axes = sorted(range(2, read.ndim), key=lambda a: (written.shape[a] / read.shape[a], -a))
    axes = [axis for axis in axes if not problem.stretches[axis - 2].is_kept]

    def cost(tile: Shape) -> int:
        sizes = zip(tile, read.shape, written.shape, strict=True)
        return math.prod(max(n, -(-n * before // after)) for n, before, after in sizes)

    grid = Grid(written.shape, fit(written.shape, order, budget(4), cost))

    @lru_cache(_KEPT_TAPS)
    def reach(axis: int, start: int, stop: int) -> tuple[slice, _Taps]:
        cells = np.arange(start, stop)
        return _taps(problem.stretches[axis - 2], weighting, is_gradient, cells, wide)

    def run(box: Box, source: np.ndarray, result: Output) -> None:
        window, taps = list(box), {}
        for axis in axes:
            window[axis], taps[axis] = reach(axis, box[axis].start, box[axis].stop)
        values, direct = source[tuple(window)].transpose(order), result.direct(box)
        if weighting is not Weighting.ONE or written.blend:
            values = values.astype(wide, copy=False)
        for axis in axes:
            out = direct.transpose(order) if direct is not None and axis == axes[-1] else None
            values = _mixed(values, order.index(axis), taps[axis], out)
        result[box] = values.transpose(np.argsort(order))

    return tiled(problem, grid, run, by_name=False)
