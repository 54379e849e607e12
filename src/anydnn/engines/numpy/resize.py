"""Resizing, one axis after another. In both passes each cell is a weighted sum of a few others."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.view import Shape
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.numpy.host import Output, tiled, widen
from anydnn.engines.numpy.sums import sum_over
from anydnn.engines.numpy.tiles import Box, Grid, budget, fit
from anydnn.problems.resize import Resize, ResizeBackward, Stretch, Weighting

_KEPT_TAPS = 8
_FEW_TAPS = 16
"""So many may be added one after another."""


class _Taps(NamedTuple):
    """For each cell, in a column, the places that it reads. No weights stands for all 1."""

    places: np.ndarray
    weights: np.ndarray | None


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


def _runs(s: Stretch, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each cell, in a column, the places that it reads, and which of them are not padding."""
    first, end = s.span(cells)
    places = first + np.arange(max((end - first).max(), 1))[:, None]
    return np.minimum(places, s.inputs - 1), places < end


def _weights(
    s: Stretch, weighting: Weighting, outputs: np.ndarray, inputs: np.ndarray
) -> np.ndarray:
    """Of each of `inputs` in the matching one of `outputs`."""

    def gaps(outputs: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        return np.asarray(outputs * s.step + s.start - inputs * s.unit)

    weights = _curve(s, weighting, gaps(outputs, inputs))
    if weighting is Weighting.CUBIC:
        for edge, beyond in (0, -1), (0, -2), (s.inputs - 1, 1), (s.inputs - 1, 2):
            weights += (inputs == edge) * _curve(s, weighting, gaps(outputs, inputs + beyond))
    elif weighting is not Weighting.ONE:
        # A tent that is one cell wide gives the same by this rule as by repeating the edge.
        every = np.arange(outputs.min(), outputs.max() + 1)
        places, is_real = _runs(s, every)
        totals = (is_real * _curve(s, weighting, gaps(every, places))).sum(0)
        weights /= totals[outputs - every[0]]
    return weights


def _taps(s: Stretch, weighting: Weighting, is_gradient: bool, cells: np.ndarray) -> _Taps:
    places, is_real = _runs(s.transposed() if is_gradient else s, cells)
    outputs, inputs = (places, cells) if is_gradient else (cells, places)
    weights = is_real * _weights(s, weighting, outputs, inputs)
    return _Taps(places, None if (weights == 1).all() else weights)


def _mixed(values: np.ndarray, axis: int, taps: _Taps, out: np.ndarray | None) -> np.ndarray:
    """Along `axis`. The result may be put in `out`."""
    terms = values.take(taps.places, axis)
    if taps.weights is not None:
        terms = widen(terms)
        weights = taps.weights.astype(terms.dtype)
        terms[(*[slice(None)] * axis, weights == 0)] = 0  # or an infinity there would give NaN
        if len(weights) <= _FEW_TAPS:
            every = list(range(terms.ndim))
            rest = every[:axis] + every[axis + 1 :]
            return np.asarray(np.einsum(terms, every, weights, [axis, axis + 1], rest, out=out))
        terms *= weights.reshape(weights.shape + (1,) * (values.ndim - axis - 1))
    return (sum_over(widen(terms), (axis,)) if len(taps.places) > 1 else terms).squeeze(axis)


@solves(Resize, ResizeBackward, name="separable", blends=True)
def resize(problem: Resize | ResizeBackward, target: Target) -> Kernel:
    read, written = problem.tensors.values()
    weighting, is_gradient = problem.weighting, isinstance(problem, ResizeBackward)
    order = written.order
    # Axes that shrink go first, and leave the others less to do.
    axes = sorted(range(2, read.ndim), key=lambda a: (written.shape[a] / read.shape[a], -a))
    axes = [axis for axis in axes if not problem.stretches[axis - 2].is_kept]

    def cost(tile: Shape) -> int:
        sizes = zip(tile, read.shape, written.shape, strict=True)
        return math.prod(max(n, -(-n * before // after)) for n, before, after in sizes)

    grid = Grid(written.shape, fit(written.shape, order, budget(4), cost))

    @lru_cache(_KEPT_TAPS)
    def reach(axis: int, start: int, stop: int) -> tuple[slice, _Taps]:
        """The cells that these read, and their taps within those."""
        cells = np.arange(start, stop)
        places, weights = _taps(problem.stretches[axis - 2], weighting, is_gradient, cells)
        return slice(places.min(), places.max() + 1), _Taps(places - places.min(), weights)

    def run(box: Box, source: np.ndarray, result: Output) -> None:
        window, taps = list(box), {}
        for axis in axes:
            window[axis], taps[axis] = reach(axis, box[axis].start, box[axis].stop)
        values, direct = source[tuple(window)].transpose(order), result.direct(box)
        if weighting is not Weighting.ONE or written.blend:
            values = values.astype(dtypes.accumulator(values.dtype), copy=False)
        for axis in axes:
            out = direct.transpose(order) if direct is not None and axis == axes[-1] else None
            values = _mixed(values, order.index(axis), taps[axis], out)
        result[box] = values.transpose(np.argsort(order))

    return tiled(problem, grid, run, by_name=False)
