"""Attention, one tile of the scores at a time.

Arrays have five axes here: (B, H / G, G, length, width), with G = 1 for the keys and values. The
statistics are each query's largest score, the inverse of its sum of ``exp(score - largest)``, and
the peak that was taken off its row of the mask.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import product
from typing import Any

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.view import Shape
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.numpy.host import Output, kernel, widen
from anydnn.engines.numpy.philox import kept
from anydnn.engines.numpy.products import matmul
from anydnn.engines.numpy.sharing import each
from anydnn.engines.numpy.sums import total
from anydnn.engines.numpy.tiles import Box, Grid, Lanes, budget, cut, fit, narrowed, part, sizes
from anydnn.problems.attention import (
    FAR,
    PER_QUERY,
    Attention,
    AttentionBackward,
    AttentionPass,
    Causal,
)

_LEAST = (1, 1, 1, 256, 1024)
"""A tile that is large enough for BLAS."""
_CAUSAL_ROWS = 128
"""A causal tile is this tall, or a 16th of the keys in sight: more would be work on hidden ones."""


class _Sight:
    """Which keys the queries of a box see: a range for each, whatever the mask says."""

    def __init__(
        self, problem: AttentionPass, keys: int, lengths: np.ndarray | None, rows: Box
    ) -> None:
        self.rows, self._problem = rows, problem
        self._valid: Any = keys
        self._fewest = most = self._valid
        if lengths is not None:
            self._valid = lengths[rows[0], None, None, None, None].astype(np.int64)
            self._fewest, most = int(self._valid.min()), int(self._valid.max())
        low = self._range(rows[3].start, self._fewest, min)
        high = self._range(rows[3].stop - 1, most, min)
        self._by_some, self._by_all = (max(low[0], 0), high[1]), (high[0], low[1])

    def _range(self, query: Any, valid: Any, minimum: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
        """For numbers or for arrays. Both ends grow with `query` and with `valid`."""
        causal, window = self._problem.causal, self._problem.window
        if not causal:
            return 0, valid
        after = query + (1 + valid - self._problem.q.shape[2] if causal is Causal.END else 1)
        return after - window if window else 0, minimum(after, valid)

    def boxes(self, step: int, among: slice | None = None) -> list[Box]:
        """They cover the keys that any query sees."""
        start, stop = self._by_some
        if among:
            start, stop = max(start, among.start), min(stop, among.stop)
        return [(*self.rows, columns) for columns in cut(start, stop, step)]

    def is_clear(self, box: Box) -> bool:
        return bool(self._by_all[0] <= box[4].start and box[4].stop <= self._by_all[1])

    def hide(self, tile: np.ndarray, box: Box, fill: float) -> None:
        """Overwrite what its query does not see. Only the edges are looked at."""
        if self.is_clear(box):
            return
        first, last = box[4].start, box[4].stop
        queries = np.arange(box[3].start, box[3].stop)[:, None]
        start, stop = self._range(queries, self._valid, np.minimum)
        if (edge := min(self._by_all[0], last)) > first:
            np.copyto(tile[..., : edge - first], fill, where=np.arange(first, edge) < start)
        if (edge := max(self._by_all[1], first)) < last:
            np.copyto(tile[..., edge - first :], fill, where=np.arange(edge, last) >= stop)

    def keys(self, array: np.ndarray, box: Box) -> np.ndarray:
        """Keys or values, with zeros past an item's length: a weight of 0 would not stop a NaN."""
        tile = array[*box[:2], :, box[4]]
        if box[4].stop > self._fewest:
            _clear_padding(tile := tile.copy(), self._valid.ravel() - box[4].start)
        return _for_blas(tile)


@dataclass(frozen=True)
class _Scores:
    """The operands of one call, from which any tile of its scores can be made."""

    problem: AttentionPass
    q: np.ndarray
    k: np.ndarray
    mask: np.ndarray | None
    lengths: np.ndarray | None
    key: np.ndarray | None
    peaks: np.ndarray | None

    def sight(self, box: Box) -> _Sight:
        return _Sight(self.problem, self.k.shape[3], self.lengths, box[:4])

    def tile(self, sight: _Sight, box: Box) -> np.ndarray:
        scores = _by_head(_queries(self.q, box), _transposed(sight.keys(self.k, box)))
        scores *= self.problem.scale
        if self.mask is not None:
            mask = part(self.mask, box)
            if mask.dtype == np.bool_:  # fmin ignores a NaN, so this hides even a score of NaN
                np.fmin(scores, np.where(mask, np.float32(np.nan), np.float32(-np.inf)), out=scores)
            elif self.peaks is not None and (peaks := part(self.peaks, box)).any():
                scores += widen(mask) - peaks
            else:
                scores += widen(mask)
        sight.hide(scores, box, -np.inf)
        return scores

    def dropout(self, box: Box) -> np.ndarray | None:
        """What dropout multiplies the weights by."""
        if self.key is None:
            return None
        rate, shape = self.problem.rate, (*self.q.shape[:4], self.k.shape[3])
        gain = np.array(rate.gain, dtypes.accumulator(self.q.dtype))
        factors: np.ndarray = kept(self.key, rate, shape, box) * gain
        return factors


def _peaks_shape(problem: AttentionPass) -> Shape | None:
    """Queries that see the same part of the same row of an additive mask share a peak."""
    if problem.mask is None or problem.mask.dtype == np.bool_:
        return None
    batch, *heads, rows, _ = _in_groups(problem.k.shape[1], problem.mask.shape)
    batch = problem.q.shape[0] if problem.lengths else batch
    return batch, *heads, problem.q.shape[2] if problem.causal else rows, 1


def _find_peaks(scores: _Scores, peaks: np.ndarray, step: int, rows: Box) -> None:
    assert scores.mask is not None
    sight, peak = scores.sight(rows), np.float32(-np.inf)
    for box in sight.boxes(step):
        tile = widen(part(scores.mask, box))
        if not sight.is_clear(box):
            tile = np.broadcast_to(tile, sizes(box)).copy()
            sight.hide(tile, box, -np.inf)
        peak = np.maximum(peak, tile.max(4, keepdims=True))
    peaks[rows] = np.where(np.isfinite(peak) & (abs(peak) > FAR), peak, 0)


@solves(Attention, name="tiled", blends=True)
def attention(problem: Attention, target: Target) -> Kernel:
    """It takes the number of keys from the arrays, so that one plan serves a growing cache."""
    dtype, shape = dtypes.accumulator(problem.q.dtype), _peaks_shape(problem)
    groups = partial(_in_groups, problem.k.shape[1])

    @lru_cache(1)
    def tiles(keys: int) -> tuple[int, list[Box], list[Box]]:
        grid = _grid(problem, keys)
        mask_rows = list(product(*Grid(shape, grid.tile).cuts[:4])) if shape else []
        return grid.tile[4], list(product(*grid.cuts[:4])), mask_rows

    def run(
        q: np.ndarray,
        k: np.ndarray,
        v: np.ndarray,
        y: Output,
        mask: np.ndarray | None = None,
        lengths: np.ndarray | None = None,
        key: np.ndarray | None = None,
        statistics: Output | None = None,
    ) -> None:
        step, queries, mask_rows = tiles(k.shape[2])
        q, k, v = (array.reshape(groups(array.shape)) for array in (q, k, v))
        y = y._replace(array=y.array.reshape(groups(y.array.shape)))
        mask = None if mask is None else mask.reshape(groups(mask.shape))
        scores = _Scores(
            problem, q, k, mask, lengths, key, np.empty(shape, dtype) if shape else None
        )
        notes = None if statistics is None else _per_query(statistics.array, q)
        if scores.peaks is not None:
            each(partial(_find_peaks, scores, scores.peaks, step), mask_rows)
        if notes is not None:
            notes[2:] = 0 if scores.peaks is None else scores.peaks
        each(partial(_attend, scores, v, y, notes, step), queries)

    return replace(kernel(problem, run), takes_extents=True)


def _attend(
    scores: _Scores, v: np.ndarray, y: Output, notes: np.ndarray | None, step: int, rows: Box
) -> None:
    sight, dtype = scores.sight(rows), dtypes.accumulator(v.dtype)
    # The lowest number stands for -inf, which could not be subtracted from itself.
    peak = np.full((*sizes(rows), 1), np.finfo(dtype).min, dtype)
    weight = result = np.zeros(peak.shape, dtype)
    for index, box in enumerate(sight.boxes(step)):
        weights = scores.tile(sight, box)
        old_peak, peak = peak, np.maximum(peak, weights.max(4, keepdims=True))
        np.exp(np.subtract(weights, peak, out=weights), out=weights)
        old, weight = (weight, result), weights.sum(4, keepdims=True)
        if (factors := scores.dropout(box)) is not None:
            weights *= factors
        result = _by_head(weights, sight.keys(v, box))
        if index:
            decay = np.exp(old_peak - peak)
            weight += old[0] * decay
            result += old[1] * decay
    inverse = np.where(weight == 0, 0, 1 / weight)
    y[rows] = result * inverse
    if notes is not None:
        notes[:2, *rows] = peak, inverse


@dataclass(frozen=True)
class _Slopes:
    """What the backward pass knows of any tile."""

    scores: _Scores
    v: np.ndarray
    dy: np.ndarray
    statistics: np.ndarray
    sums: np.ndarray

    def tile(self, sight: _Sight, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """The weights after dropout, and the gradient of the scores."""
        peak, inverse = self.statistics[:2, *box[:4]]
        weights = self.scores.tile(sight, box)
        np.exp(np.subtract(weights, peak, out=weights), out=weights)
        weights *= inverse
        slopes = _by_head(_queries(self.dy, box), _transposed(sight.keys(self.v, box)))
        factors = self.scores.dropout(box)
        if factors is not None:
            slopes *= factors
        slopes -= self.sums[box[:4]]
        slopes *= weights
        return weights if factors is None else weights * factors, slopes


@solves(AttentionBackward, name="tiled", blends=True)
def attention_backward(problem: AttentionBackward, target: Target) -> Kernel:
    grid, shape = _grid(problem, problem.k.shape[2]), _peaks_shape(problem)
    queries, heads = list(product(*grid.cuts[:4])), list(product(*grid.cuts[:2]))

    def run(
        q: np.ndarray,
        k: np.ndarray,
        v: np.ndarray,
        y: np.ndarray,
        dy: np.ndarray,
        statistics: np.ndarray,
        sums: Output,
        mask: np.ndarray | None = None,
        lengths: np.ndarray | None = None,
        key: np.ndarray | None = None,
        dmask: Output | None = None,
        **gradients: Output,
    ) -> None:
        notes, totals = _per_query(statistics, q), _per_query(sums.array, q)[0]
        peaks = notes[2][tuple(map(slice, shape))] if shape else None
        slopes = _Slopes(_Scores(problem, q, k, mask, lengths, key, peaks), v, dy, notes, totals)

        def add_up(rows: Box) -> None:
            totals[rows] = (_queries(dy, rows) * _queries(y, rows)).sum(4, keepdims=True)

        each(add_up, queries)
        if gradients:
            each(partial(_differentiate_heads, slopes, gradients, grid), heads)
        if dmask is not None:
            axes = tuple(axis for axis, n in enumerate(dmask.array.shape) if n == 1)
            each(partial(_differentiate_mask, slopes, dmask, axes), list(Lanes(grid, axes)))

    return kernel(_grouped(problem), run)


def _differentiate_mask(
    slopes: _Slopes, dmask: Output, axes: tuple[int, ...], boxes: list[Box]
) -> None:
    def term(whole: Box) -> np.ndarray:
        sight, columns = slopes.scores.sight(whole), whole[4]
        found = np.zeros(sizes(narrowed(whole, dmask.array.shape)), slopes.sums.dtype)
        for box in sight.boxes(columns.stop - columns.start, columns):
            _, slope = slopes.tile(sight, box)
            sight.hide(slope, box, 0)
            seen = slice(box[4].start - columns.start, box[4].stop - columns.start)
            found[..., slice(1) if 4 in axes else seen] = slope.sum(axes, keepdims=True)
        return found

    dmask[narrowed(boxes[0], dmask.array.shape)] = total(map(term, boxes))


def _differentiate_heads(
    slopes: _Slopes, gradients: dict[str, Output], grid: Grid, heads: Box
) -> None:
    """For a range of items and key heads."""
    scores = slopes.scores
    q, k, scale, dtype = scores.q, scores.k, scores.problem.scale, slopes.sums.dtype
    dk, dv = (np.zeros(array[heads].shape, dtype) for array in (k, slopes.v))
    for inner in product(*grid.cuts[2:4]):
        sight = scores.sight(rows := (*heads, *inner))
        dq = np.zeros(q[rows].shape, dtype)
        for box in sight.boxes(grid.tile[4]):
            weights, slope = slopes.tile(sight, box)
            if "dq" in gradients:
                dq += _by_head(slope, sight.keys(k, box))
            if "dk" in gradients:
                queries = _joined(_queries(q, box))
                dk[..., box[4], :] += matmul(_transposed(_joined(slope)), queries)
            if "dv" in gradients:
                dy = _joined(_queries(slopes.dy, box))
                dv[..., box[4], :] += matmul(_transposed(_joined(weights)), dy)
        if "dq" in gradients:
            gradients["dq"][rows] = dq * scale
    for name, gradient in {"dk": np.multiply(dk, scale, out=dk), "dv": dv}.items():
        if name in gradients:
            if scores.lengths is not None:  # a query's NaN would reach keys that it does not see
                _clear_padding(gradient, scores.lengths[heads[0]])
            gradients[name][heads] = gradient


def _clear_padding(keys: np.ndarray, lengths: np.ndarray) -> None:
    """Zero the keys or values of each item from its length on."""
    np.moveaxis(keys, 3, 1)[np.arange(keys.shape[3]) >= lengths[:, None]] = 0


def _per_query(flat: np.ndarray, q: np.ndarray) -> np.ndarray:
    return flat.reshape(PER_QUERY, *q.shape[:4], 1)


def _in_groups(key_heads: int, shape: Shape) -> Shape:
    """With the heads cut in two axes, which never takes a copy."""
    batch, heads, *rest = shape
    return batch, min(heads, key_heads), heads // min(heads, key_heads), *rest


def _grouped(problem: AttentionPass) -> AttentionPass:
    groups = partial(_in_groups, problem.k.shape[1])
    views = {n: t.reshape(groups(t.shape)) or t for n, t in problem.tensors.items() if t.ndim == 4}
    return problem.replacing(views)


def _grid(problem: AttentionPass, keys: int) -> Grid:
    shape = _in_groups(problem.k.shape[1], (*problem.q.shape[:3], keys))
    width = max(problem.q.shape[3], problem.v.shape[3])

    *outer, rows, columns = shape
    if problem.causal:
        tallest = max(_CAUSAL_ROWS, min(columns, problem.window or columns) // 16)
        rows = math.ceil(rows / math.ceil(rows / tallest))
    if problem.window:
        columns = min(columns, rows + problem.window - 1)

    def cost(tile: Shape) -> int:
        batch, heads, group, queries, keys = tile
        return batch * heads * (group * queries * (keys + width) + keys * width)

    batch, *inner = fit((*outer, rows, columns), range(5), budget(8), cost, _LEAST)
    if problem.lengths and cost((1, *inner)) * 4 > budget():
        batch = 1  # items that share a tile are all worked to the longest length
    return Grid(shape, (batch, *inner))


def _queries(array: np.ndarray, box: Box) -> np.ndarray:
    return _for_blas(array[box[:4]])


def _by_head(rows: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """The product with each key head's matrix, which is read once for all of its group."""
    return matmul(_joined(rows), matrices).reshape(*rows.shape[:4], -1)


def _for_blas(tile: np.ndarray) -> np.ndarray:
    """NumPy multiplies matrices with other strides by a plain loop."""
    has_rows = tile.strides[4] == tile.itemsize and tile.strides[3] >= tile[0, 0, 0, 0].nbytes
    return widen(tile if has_rows else np.ascontiguousarray(tile))


def _transposed(tile: np.ndarray) -> np.ndarray:
    return tile.swapaxes(3, 4)


def _joined(tile: np.ndarray) -> np.ndarray:
    """With the queries of a group as the rows of one matrix."""
    return tile.reshape(*tile.shape[:2], 1, -1, tile.shape[4])
