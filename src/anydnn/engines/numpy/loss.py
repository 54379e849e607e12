"""Cross-entropy."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.numpy.host import Output, kernel, tiled, widen
from anydnn.engines.numpy.sums import sum_over, total
from anydnn.engines.numpy.tiles import Box, Grid, Lanes, narrowed
from anydnn.problems.loss import CrossEntropy, CrossEntropyBackward, CrossEntropyPass, WeightedMean

_FEW_CLASSES = 32
"""To compare a label with so many is faster than to index by it."""


@solves(WeightedMean, name="whole")
def weighted_mean(problem: WeightedMean, target: Target) -> Kernel:
    def run(terms: np.ndarray, y: Output, count: Output | None = None) -> None:
        losses, counts = sum_over(terms, (1,))
        y[...] = losses / counts
        if count:
            count[...] = counts

    return kernel(problem, run)


def _times(share: np.ndarray, loss: np.ndarray) -> np.ndarray:
    """Their product, in which no share of an infinite loss is 0."""
    return share * loss if share.all() else np.where(share == 0, 0, share * loss)


def _spread(
    p: CrossEntropyPass, box: Box, labels: np.ndarray, weight: np.ndarray | None, dtype: np.dtype
) -> np.ndarray:
    """The shares, but for what an integer label adds to its class. They broadcast to `box`."""
    classes, after = box[p.axis].stop - box[p.axis].start, len(box) - p.axis - 1
    along = (*[1] * p.axis, classes, *[1] * after)
    if p.has_probabilities:
        shares = labels[box].astype(dtype, copy=False)
        shares = shares * (1 - p.smoothing) + p.even_share if p.smoothing else shares
    else:
        shares = np.full(along, p.even_share, dtype)
    return shares if weight is None else shares * widen(weight[box[p.axis]]).reshape(along)


class _Classes(NamedTuple):
    """The integer labels of a tile."""

    places: np.ndarray
    skipped: np.ndarray | None
    """Which are ignored, if any are. Their place is 0."""
    share: np.ndarray | None
    """What each adds to the share of its class, unless that is 1."""

    @classmethod
    def of(
        cls, p: CrossEntropyPass, labels: np.ndarray, weight: np.ndarray | None, dtype: np.dtype
    ) -> "_Classes":
        places, skipped, share = labels.astype(np.intp), None, None
        if p.ignored is not None and (is_ignored := labels == p.ignored).any():
            places[is_ignored], skipped = 0, is_ignored
        if weight is not None:
            share = weight[places].astype(dtype) * (1 - p.smoothing)
        elif p.smoothing:
            share = np.full(places.shape, 1 - p.smoothing, dtype)
        return cls(places, skipped, share)

    def subtract(self, values: np.ndarray, axis: int, box: Box, amounts: np.ndarray | None) -> None:
        """From `values`, at the places that lie within `box`. Without `amounts`, subtract 1."""
        start, stop = box[axis].start, box[axis].stop
        if stop - start <= _FEW_CLASSES:
            classes = np.arange(start, stop).reshape(-1, *[1] * (values.ndim - axis - 1))
            is_place = classes == self.places
            values -= is_place if amounts is None else is_place * amounts
            return
        inside = np.nonzero((self.places >= start) & (self.places < stop))
        where = (*inside[:axis], self.places[inside] - start, *inside[axis + 1 :])
        values[where] -= 1 if amounts is None else amounts[inside]


@solves(CrossEntropy, name="tiled")
def cross_entropy(problem: CrossEntropy, target: Target) -> Kernel:
    axis, is_soft, spreads = problem.axis, problem.has_probabilities, problem.spreads
    lanes = Lanes.over(problem.logits, [axis])

    def run(
        boxes: list[Box],
        logits: np.ndarray,
        labels: np.ndarray,
        losses: Output,
        weight: np.ndarray | None = None,
        counts: Output | None = None,
        **saved: Output,
    ) -> None:
        items = narrowed(boxes[0], losses.array.shape)
        peak = reduce(np.maximum, (widen(logits[b]).max(axis, keepdims=True) for b in boxes))
        classes = None if is_soft else _Classes.of(problem, labels[items], weight, peak.dtype)
        # Half of each loss is summed, because the whole may overflow where its part of a mean fits.
        sums, masses, halves = [], [], []
        for box in boxes:
            values = widen(logits[box])
            powers = values - peak
            np.exp(powers, out=powers)
            if classes:  # the sum is then 1 short, so that a loss near 0 keeps its digits
                classes.subtract(powers, axis, box, None)
            sums.append(sum_over(powers, (axis,)))
            if spreads:
                shares = _spread(problem, box, labels, weight, peak.dtype)
                masses.append(sum_over(shares, (axis,)))
                halves.append(sum_over(_times(shares, peak / 2 - values / 2), (axis,)))
        log_sum = np.log1p(total(sums)) if classes else np.log(total(sums))
        mass: np.ndarray | int = total(masses) if spreads else 0
        half = total(halves) if spreads else np.zeros_like(peak)
        if classes:
            whole = logits[(*items[:axis], slice(None), *items[axis + 1 :])]
            picked = widen(np.take_along_axis(whole, classes.places, axis))
            distance, share = peak / 2 - picked / 2, classes.share
            half += distance if share is None else _times(share, distance)
            mass = mass + (1 if share is None else share)
        half += mass * log_sum / 2
        skipped = np.False_ if not classes or classes.skipped is None else classes.skipped
        losses[items] = np.where(skipped, 0, half) * (2 * problem.factor)
        if classes and counts:
            weights = 1 if weight is None else widen(weight[classes.places])
            counts[items] = np.where(skipped, 0, weights) * problem.factor
        for name, output in saved.items():
            output[items] = {"peak": peak, "log_sum": log_sum, "mass": mass}[name]

    return tiled(problem, lanes, run)


@solves(CrossEntropyBackward, name="tiled", blends=True)
def cross_entropy_backward(problem: CrossEntropyBackward, target: Target) -> Kernel:
    grid, axis, is_soft = Grid.over(problem.logits), problem.axis, problem.has_probabilities

    def run(
        box: Box,
        dy: np.ndarray,
        logits: np.ndarray,
        labels: np.ndarray,
        peak: np.ndarray,
        log_sum: np.ndarray,
        dx: Output,
        weight: np.ndarray | None = None,
        count: np.ndarray | None = None,
        mass: np.ndarray | None = None,
    ) -> None:
        items = narrowed(box, peak.shape)
        classes = None if is_soft else _Classes.of(problem, labels[items], weight, peak.dtype)
        scale = widen(dy[items]) * (problem.factor if count is None else problem.factor / count[0])
        slopes = widen(logits[box]) - peak[items]
        slopes -= log_sum[items]
        np.exp(slopes, out=slopes)
        if mass is not None:
            slopes *= mass[items]
            slopes -= _spread(problem, box, labels, weight, slopes.dtype)
        elif classes and classes.share is not None:
            scale = scale * classes.share
        if classes:
            classes.subtract(slopes, axis, box, None if mass is None else classes.share)
        slopes = np.multiply(slopes, scale, out=dx.direct(box))
        if classes and classes.skipped is not None:
            np.copyto(slopes, 0, where=classes.skipped)
        dx[box] = slopes

    return tiled(problem, grid, run)
