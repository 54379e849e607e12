"""Cross-entropy of logits and classes, or of logits and probabilities."""

from dataclasses import replace
from typing import Any, SupportsIndex

from anydnn.arrays import dtypes
from anydnn.arrays.view import stacked
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph.op import op
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.arguments import A
from anydnn.ops.loss import Reduction, as_floats, listed_weights, result_dtype, times, total
from anydnn.ops.scalars import is_real
from anydnn.problems import checks, indices
from anydnn.problems.elementwise import Apply
from anydnn.problems.expression import inputs
from anydnn.problems.loss import CrossEntropy, WeightedMean, parse_reduction
from anydnn.problems.problem import Tensor
from anydnn.problems.reduce import Reduce

_FEW_ITEMS = 4096
"""A `WeightedMean` takes up to so many terms as they are."""


def _check_labels(t: Trace, logits: Tensor, labels: Tensor, axis: int, ignored: int | None) -> None:
    classes, items = logits.shape[axis], logits.select(axis, 0).shape
    if not is_real(labels.dtype):
        raise DTypeError(f"labels must hold integers or probabilities; got {labels.dtype}")
    if labels.dtype.kind in "iu":
        meaning = f"that of logits without axis {axis}"
        if labels.shape == logits.shape:
            meaning += ", or be floating-point if they are probabilities"
        checks.shaped("labels", labels, items, meaning)
        reason = f"as logits has {classes} classes along axis {axis}, or equal ignore_index"
        t.check(labels, lambda values: indices.within("labels", values, classes, reason, ignored))
        return
    if labels.shape == items:
        indices.integral("labels", labels)
    checks.shaped("labels", labels, logits.shape, "that of logits, as they are probabilities")
    if ignored is not None and ignored >= 0:
        raise ArgumentError(
            f"ignore_index needs integer labels; got probabilities of {labels.dtype}. An item "
            "whose probabilities are all 0 has no loss"
        )


def _weighted_mean(t: Trace, terms: Tensor, y: Tensor) -> Tensor | None:
    """`terms` has the losses, and then what each counts for. It gives the sum of the second."""
    rows = replace(terms, shape=(2, terms.size // 2), strides=(terms.size // 2, 1))
    if rows.shape[1] > _FEW_ITEMS:
        t.assist(Reduce(rows, rows := Tensor.empty((2, 1), terms.dtype)))
    count = t.saved((1,), terms.dtype) if t.wants() else None
    t.assist(WeightedMean(rows, y, count))
    return count


def _probabilities_gradient(p: CrossEntropy, dy: Tensor, gradient: Tensor) -> Apply:
    assert p.peak
    assert p.log_sum
    operands = [dy, p.logits, p.peak, p.log_sum]
    slope, logit, peak, log_sum, weight = inputs(5)
    share = slope * (p.factor * (1 - p.smoothing))
    if p.weight:
        operands.append(p.weight.unsqueeze(1, dy.ndim - p.axis - 1).unsqueeze(0, p.axis))
        share *= weight
    return Apply.of(times(share, log_sum + (peak - logit)), tuple(operands), gradient)


@op(prepare=listed_weights, constants=("weight",))
def _cross_entropy(
    t: Trace,
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    *,
    axis: Any,
    ignore_index: Any,
    label_smoothing: Any,
    reduction: Any,
) -> Rule:
    checks.floats(logits=logits)
    (axis,) = checks.axes("axis", checks.integer("axis", axis), logits.ndim)
    ignored = None if ignore_index is None else checks.integer("ignore_index", ignore_index)
    smoothing = checks.fraction("label_smoothing", label_smoothing)
    reduction = parse_reduction(reduction)
    classes = logits.shape[axis]
    if not classes:
        raise ArgumentError(f"logits has no classes along axis {axis}; got shape {logits.shape}")
    _check_labels(t, logits, labels, axis, ignored)
    checks.shaped("weight", weight, (classes,), f"one for each class along axis {axis} of logits")
    weight = weight and as_floats(t, "weight", weight, logits.dtype)

    items, wide = logits.select(axis, 0), dtypes.accumulator(logits.dtype)
    is_soft, is_reduced = labels.dtype.kind not in "iu", reduction != "none"
    labels, ignored = (labels, None) if is_soft else (labels.unsqueeze(axis), ignored)
    is_uneven = not is_soft and (weight is not None or ignored is not None)
    is_counted = is_uneven and reduction == "mean" and items.size > 0
    # A weighted mean only has to stay in range, and a power of two rounds nothing.
    divisor = 1 << items.size.bit_length() if is_counted else max(items.size, 1)
    factor = 1 / divisor if reduction == "mean" else 1.0
    dtype = result_dtype(logits.dtype, labels.dtype)
    y = t.result((), dtype, None) if is_reduced else t.result(items.shape, dtype, items.order)
    terms = Tensor.empty((1 + is_counted, *items.shape), wide, stacked(items.order))
    losses = (terms.select(0, 0) if is_reduced else y).unsqueeze(axis)
    counts = terms.select(0, 1).unsqueeze(axis) if is_counted else None
    forward = CrossEntropy(
        logits, labels, weight, None, None, None, axis, ignored, smoothing, factor, losses, counts
    )
    if t.wants():
        names = ("peak", "log_sum", "mass")[: 2 + forward.spreads]
        kept = t.saved((len(names), *items.shape), wide, stacked(items.order))
        saved: Any = {name: kept.select(0, i).unsqueeze(axis) for i, name in enumerate(names)}
        forward = replace(forward, **saved)
    t.emit(forward)
    count = _weighted_mean(t, terms, y) if is_counted else None
    if is_reduced and not is_counted:
        total(t, losses, y, reduction)

    def rule(t: Trace, dy: Tensor) -> None:
        dy = dy.broadcast(items.shape).unsqueeze(axis)
        if t.wants("logits"):
            t.emit(forward.backward(dy, count, t.gradient("logits")))
        if t.wants("labels"):
            t.emit(_probabilities_gradient(forward, dy, t.gradient("labels")))

    return rule


@_cross_entropy.public
def cross_entropy(
    logits: A,
    labels: Any,
    *,
    weight: object = None,
    axis: SupportsIndex = 1,
    ignore_index: SupportsIndex | None = None,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    out: A | None = None,
) -> A:
    """``-log_softmax(logits, axis)[label]`` for each item, in one pass and without overflow.

    In general an item's loss is ``-sum(weight * p * log_softmax(logits))`` over the classes, where
    p holds the item's probabilities, or is 1 at its label. A class whose ``weight * p`` is 0 adds
    nothing, even if its logit is -inf.

    Parameters
    ----------
    logits : array, with C classes along `axis`
        Scores before any softmax.
    labels : integer array shaped as `logits` without `axis`, or probabilities shaped as `logits`
        Each integer lies in [0, C). Any other is an error on the CPU. On a GPU, where a check would
        wait for the device, its loss and its gradient are NaN.

        Probabilities have any floating-point dtype, or are bool. They need not add up to 1, and
        they have a gradient. The result has the wider of their dtype and that of `logits`.
    weight : array or list, shape (C,), optional
        Of each class, in any real dtype. It has no gradient.
    axis : int
    ignore_index : int, optional
        An integer label whose items have no loss and no gradient, and do not count towards the
        mean.
    label_smoothing : float, from 0 to 1
        Replaces p by ``(1 - label_smoothing) * p + label_smoothing / C``.
    reduction : "mean", "sum" or "none"
        The last gives a result shaped as `logits` without `axis`. As in PyTorch, the mean divides
        by the total weight of integer labels, but by the number of items for probabilities. The
        mean of no items is NaN.
    out : array, optional

    Examples
    --------
    >>> logits = np.log(np.array([[0.5, 0.25, 0.25], [0.1, 0.1, 0.8]]))
    >>> np.exp(-dnn.cross_entropy(logits, np.array([1, 2]), reduction="none"))
    array([0.25, 0.8 ])
    >>> np.exp(-dnn.cross_entropy(logits, np.array([1, 2]), weight=[1, 1, 0]))
    np.float64(0.25)
    >>> dnn.cross_entropy(logits[:1], np.array([[0.5, 0.5, 0.0]])) / np.log(2)
    np.float64(1.5)
    """
