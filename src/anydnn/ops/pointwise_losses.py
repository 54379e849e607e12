"""The losses that compare each element with its target."""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

from anydnn.arrays import dtypes
from anydnn.arrays.host import HostData
from anydnn.graph.op import Arguments, op
from anydnn.graph.pointwise import evaluate
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.arguments import A
from anydnn.ops.loss import Reduction, as_floats, listed_weights, result_dtype, times
from anydnn.ops.reduce import reduce
from anydnn.ops.transform import transform
from anydnn.problems import checks
from anydnn.problems.activation import Activation
from anydnn.problems.elementwise import Apply, Copy, Fill
from anydnn.problems.expression import Expression, Input, activated, inputs, sign, square, where
from anydnn.problems.loss import parse_reduction
from anydnn.problems.problem import Tensor
from anydnn.problems.reduce import Fold, Reduce

_SIGMOID, _SOFTPLUS = Activation("sigmoid"), Activation("softplus", 1.0)


class _Terms(NamedTuple):
    """The loss of one element, and the gradients of the prediction and the target by name."""

    loss: Expression
    gradients: dict[str, Expression]


Formula = Callable[..., _Terms]
"""Takes the gradient of the loss, and then the op's operands by name."""


def _squared(dy: Expression, x: Expression, target: Expression) -> _Terms:
    dx = (x - target) * (dy * 2)
    return _Terms(square(x - target), {"x": dx, "target": -dx})


def _absolute(dy: Expression, x: Expression, target: Expression) -> _Terms:
    dx = sign(x - target) * dy
    return _Terms(abs(x - target), {"x": dx, "target": -dx})


def _logistic(
    dy: Expression,
    logits: Expression,
    target: Expression,
    weight: Expression | None = None,
    pos_weight: Expression | None = None,
) -> _Terms:
    """Written so that neither tail loses its digits, and an infinite logit gives no NaN."""
    positive, negative, slope = target, 1 - target, -logits
    if pos_weight is not None:
        positive *= pos_weight
        slope = times(pos_weight, activated(_SOFTPLUS, -logits)) - activated(_SOFTPLUS, logits)
    if weight is not None:
        positive, negative, slope = positive * weight, negative * weight, times(weight, slope)
    wrong, size = where(logits > 0, negative, positive), abs(logits)
    loss = (positive + negative) * activated(_SOFTPLUS, -size) + times(wrong, size)
    dx = negative * activated(_SIGMOID, logits) - positive * activated(_SIGMOID, -logits)
    return _Terms(loss, {"logits": dx * dy, "target": slope * dy})


def _terms(formula: Formula, dy: Expression, names: Collection[str]) -> _Terms:
    """With the operands as the first inputs."""
    return formula(dy, **dict(zip(names, inputs(len(names)), strict=True)))


def _define(t: Trace, formula: Formula, reduction: Any, **operands: Tensor | None) -> Rule:
    """The `operands` are the prediction, the target and any weights."""
    given = {name: tensor for name, tensor in operands.items() if tensor}
    (first, x), (_, target), *weights = given.items()
    checks.floats(**{first: x})
    checks.shaped("target", target, x.shape, f"that of {first}")
    for name, weight in weights:
        checks.broadcasts(name, weight, x.shape, f"the shape of {first}")
    reduction, dtype = parse_reduction(reduction), result_dtype(x.dtype, target.dtype)
    converted = (as_floats(t, name, tensor, dtype) for name, tensor in given.items())
    tensors = tuple(tensor.unsqueeze(0, x.ndim - tensor.ndim) for tensor in converted)
    factor = 1 / max(x.size, 1) if reduction == "mean" else 1.0
    loss, gradients = _terms(formula, Input(len(given)) * factor, given)
    y = t.result((), dtype, None) if reduction != "none" else t.result(x.shape, dtype, x.order)
    if reduction == "none":
        t.emit(Apply.of(loss, tensors, y))
    elif reduction == "mean" and not x.size:
        t.assist(Fill(y, math.nan))
    else:
        t.emit(Reduce(x, y.unsqueeze(0, x.ndim), Fold.SUM, loss, tensors[1:], factor))

    def rule(t: Trace, dy: Tensor) -> None:
        wanted = [name for name in gradients if t.wants(name)]
        expressions, ys = tuple(map(gradients.__getitem__, wanted)), tuple(map(t.gradient, wanted))
        t.emit(Apply(expressions, (*tensors, dy.broadcast(x.shape)), ys))

    return rule


@op(constants=("x", "like"), is_assistant=True)
def _loss_operand(t: Trace, x: Tensor, like: Tensor, *, dtype: dtypes.DType) -> None:
    t.emit(Copy(t.on_device(x), t.result(x.shape, dtype, x.order)))


@_loss_operand.public
def loss_operand(x: Any, like: Any, dtype: dtypes.DType) -> Any:
    """Integers or host data in a floating-point `dtype`, on the device of `like`."""


def _tangent(formula: Formula, arguments: Arguments, changes: Arguments) -> Any:
    names = [n for n in ("x", "logits", "target", "weight", "pos_weight") if n in arguments]
    given = {name: arguments[name] for name in names if arguments[name] is not None}
    x, target, *_ = given.values()
    dtype = result_dtype(dtypes.parse(x.dtype), dtypes.parse(target.dtype))
    wide, reduction = dtypes.accumulator(dtype), arguments["reduction"]
    operands = [
        loss_operand(a, x, wide)
        if isinstance(a, HostData) or dtypes.parse(a.dtype).kind in "iu"
        else a
        for a in given.values()
    ]
    first, *rest = (
        _terms(formula, Input(index), given).gradients[name]
        for index, name in enumerate(changes, len(given))
    )
    terms = evaluate([*operands, *changes.values()], sum(rest, first), wide)
    return transform(terms if reduction == "none" else reduce(terms, reduction), dtype=dtype)


@op(tangent=partial(_tangent, _squared))
def _mse_loss(t: Trace, x: Tensor, target: Tensor, *, reduction: Any) -> Rule:
    return _define(t, _squared, reduction, x=x, target=target)


@_mse_loss.public
def mse_loss(x: A, target: Any, *, reduction: Reduction = "mean", out: A | None = None) -> A:
    """The mean of ``(x - target) ** 2``.

    Parameters
    ----------
    x : array
    target : array, shaped as `x`
        It does not broadcast: shapes (N, 1) and (N,) would silently compare every pair. It may have
        any real dtype. If that is floating-point, the result has the wider of the two dtypes.
    reduction : "mean", "sum" or "none"
        The last gives a result shaped as `x`. The mean of no elements is NaN.
    out : array, optional

    Examples
    --------
    >>> dnn.mse_loss(np.array([1.0, 2.0]), np.array([0.0, 5.0]))
    array(5.)
    """


@op(tangent=partial(_tangent, _absolute))
def _l1_loss(t: Trace, x: Tensor, target: Tensor, *, reduction: Any) -> Rule:
    return _define(t, _absolute, reduction, x=x, target=target)


@_l1_loss.public
def l1_loss(x: A, target: Any, *, reduction: Reduction = "mean", out: A | None = None) -> A:
    """The mean of ``abs(x - target)``. Where the two are equal, the gradient is 0.

    Parameters
    ----------
    x, target, reduction, out
        As for `mse_loss`.

    Examples
    --------
    >>> dnn.l1_loss(np.array([1.0, 2.0]), np.array([0.0, 5.0]))
    array(2.)
    """


@op(
    prepare=listed_weights, constants=("weight", "pos_weight"), tangent=partial(_tangent, _logistic)
)
def _binary_cross_entropy(
    t: Trace,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    *,
    reduction: Any,
) -> Rule:
    return _define(
        t, _logistic, reduction, logits=logits, target=target, weight=weight, pos_weight=pos_weight
    )


@_binary_cross_entropy.public
def binary_cross_entropy(
    logits: A,
    target: Any,
    *,
    weight: object = None,
    pos_weight: object = None,
    reduction: Reduction = "mean",
    out: A | None = None,
) -> A:
    """The mean cross-entropy of ``p = sigmoid(logits)`` and `target`, without overflow.

    It is PyTorch's ``binary_cross_entropy_with_logits``. The loss of an element is::

        -weight * (pos_weight * target * log(p) + (1 - target) * log(1 - p))

    A term whose factor is 0 adds nothing, even if the logit is infinite.

    Parameters
    ----------
    logits : array
        Scores before any sigmoid.
    target : array, shaped as `logits`
        Probabilities, or a mask of bool or integers that are 0 or 1. If it is floating-point, it
        has a gradient, and the result has the wider of the two dtypes.
    weight, pos_weight : array, list or number, optional
        They broadcast to `logits`, so weights for the channels of (N, C, H, W) have the shape
        (C, 1, 1). They may have any real dtype, and have no gradient.
    reduction : "mean", "sum" or "none"
        The last gives a result shaped as `logits`. The mean divides by the number of elements,
        whatever their weights, and that of no elements is NaN.
    out : array, optional

    Examples
    --------
    >>> logits, mask = np.array([0.0, 1000.0]), np.array([True, False])
    >>> dnn.binary_cross_entropy(logits, mask, pos_weight=2, reduction="none").round(3)
    array([   1.386, 1000.   ])
    """
