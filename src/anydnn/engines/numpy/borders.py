"""Reading past the ends of an array's last axes, in every padding mode, and the adjoint of that.

Positions count from the array's first cell, so those in the padding before it are negative.
"""

from collections.abc import Callable
from itertools import product

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.view import Shape
from anydnn.engines.numpy.sums import total
from anydnn.engines.numpy.tiles import Box, cut, last, sizes
from anydnn.problems.pad import period_of, sources_of
from anydnn.problems.window import Padding

_ALL = slice(None)


def overlap(box: Box, other: Box) -> tuple[Box, Box]:
    """The cells that two boxes share, counted from the start of each."""
    first, second = [], []
    for a, b in zip(box, other, strict=True):
        start = min(max(a.start, b.start), a.stop)
        count = max(min(a.stop, b.stop) - start, 0)
        first.append(slice(start - a.start, start - a.start + count))
        second.append(slice(start - b.start, start - b.start + count))
    return tuple(first), tuple(second)


def read(
    x: np.ndarray, box: Box, mode: str = "zeros", fill: float = 0, dtype: np.dtype | None = None
) -> np.ndarray:
    """`box` of the last axes of the padded `x`, widened. It is a view where that will do."""
    dtype = dtype or dtypes.accumulator(x.dtype)
    lead, spatial = x.shape[: -len(box)], x.shape[-len(box) :]
    inner, source = overlap(box, tuple([slice(0, n) for n in spatial]))
    inside: np.ndarray = x[last(source)]
    shape = lead + sizes(box)
    if inside.shape == shape:
        return inside.astype(dtype, copy=False)
    patch = np.empty_like(x, dtype, shape=shape)
    if mode == "zeros":
        patch.fill(fill)
    else:
        _copy_margins(x, box, mode, patch, inner)
    patch[last(inner)] = inside
    return patch


def _copy_margins(x: np.ndarray, box: Box, mode: str, patch: np.ndarray, inner: Box) -> None:
    axes = zip(box, x.shape[-len(box) :], strict=True)
    sources = [sources_of(range(run.start, run.stop), n, mode) for run, n in axes]
    for axis, kept in enumerate(inner):
        for edge in (slice(0, kept.start), slice(kept.stop, None)):
            slab = (*[_ALL] * axis, edge, *[_ALL] * (len(box) - axis - 1))
            cells = [some[part] for some, part in zip(sources, slab, strict=True)]
            patch[last(slab)] = x[last(np.ix_(*cells))]


def collect(
    values: Callable[[Box], np.ndarray],
    box: Box,
    spatial: Shape,
    padding: Padding,
    mode: str,
    tile: Shape,
) -> np.ndarray:
    """For each cell in `box`, the sum of `values` over the positions that are copies of it.

    `values` is asked for boxes no larger than `tile`.
    """
    if mode == "zeros":
        return values(box)

    def folded(piece: Box) -> np.ndarray:
        result = values(piece)
        for axis in range(-len(box), 0):
            result = _fold(result, axis, piece[axis], box[axis], spatial[axis], mode)
        return result

    pieces = [
        [piece for run in _copies(cells, n, pair, mode) for piece in cut(*run, step)]
        for cells, n, pair, step in zip(box, spatial, padding, tile, strict=True)
    ]
    return total(map(folded, product(*pieces)))


def _copies(cells: slice, n: int, pair: tuple[int, int], mode: str) -> list[tuple[int, int]]:
    """The runs of positions whose source lies in `cells`."""
    first, last, start, stop = -pair[0], n + pair[1], cells.start, cells.stop
    if mode == "replicate" or stop - start == n:
        return [(start or first, stop if stop < n else last)]
    period = period_of(n, mode)
    mirror = period + (mode == "reflect")
    runs = [(start, stop), (max(mirror - stop, n), min(mirror - start, period))]
    shifts = range(first // period * period, last, period)
    return [(max(a + shift, first), min(b + shift, last)) for shift in shifts for a, b in runs]


def _fold(values: np.ndarray, axis: int, run: slice, cells: slice, n: int, mode: str) -> np.ndarray:
    """Add `values`, which lie at the positions `run` of `axis`, onto their source `cells`."""
    values = values.swapaxes(axis, 0)
    result = np.zeros_like(values, shape=(cells.stop - cells.start, *values.shape[1:]))
    (inner,), (own,) = overlap((run,), (cells,))
    result[own] = values[inner]
    for edge in (slice(0, inner.start), slice(inner.stop, len(values))):
        if edge.start < edge.stop:
            sources = sources_of(range(run.start, run.stop)[edge], n, mode) - cells.start
            order = sources.argsort(kind="stable")
            targets, starts = np.unique(sources[order], return_index=True)
            result[targets] += np.add.reduceat(values[edge][order], starts, dtype=np.float64)
    return result.swapaxes(axis, 0)
