"""Reductions."""

import math
from typing import Any, Literal

from anydnn.arrays import dtypes
from anydnn.errors import ArgumentError
from anydnn.graph.op import op
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.arguments import A, Ints
from anydnn.problems import checks
from anydnn.problems.elementwise import Apply, Copy
from anydnn.problems.expression import Expression, Input, X, equal, inputs, sign, where
from anydnn.problems.problem import Tensor
from anydnn.problems.reduce import Fold, Reduce

ReductionName = Literal["sum", "mean", "min", "max", "prod", "max_abs", "norm1", "norm2"]

_KINDS: dict[str, tuple[Fold, Expression]] = {
    "sum": (Fold.SUM, X),
    "mean": (Fold.SUM, X),
    "min": (Fold.MIN, X),
    "max": (Fold.MAX, X),
    "prod": (Fold.PROD, X),
    "max_abs": (Fold.MAX, abs(X)),
    "norm1": (Fold.SUM, abs(X)),
    "norm2": (Fold.NORM2, X),
}


@op(linear=("x",), is_linear=lambda arguments: arguments["kind"] in ("sum", "mean"))
def _reduce(t: Trace, x: Tensor, *, kind: Any, axis: Any, keepdims: Any) -> Rule:
    checks.choice("kind", kind, _KINDS)
    (checks.floats_or_complex if kind in ("sum", "mean") else checks.floats)(x=x)
    return define(t, x, kind, axis, keepdims, x.dtype)


def define(t: Trace, x: Tensor, kind: str, axis: Any, keepdims: Any, dtype: dtypes.DType) -> Rule:
    """The reduction, with a result of `dtype`."""
    fold, term = _KINDS[kind]
    axes = tuple(range(x.ndim)) if axis is None else checks.axes("axis", axis, x.ndim)
    dropped = () if checks.flag("keepdims", keepdims) else axes
    count = math.prod(x.shape[a] for a in axes)
    if not count and fold in (Fold.MIN, Fold.MAX):
        raise ArgumentError(
            f"there is no {kind} of no elements; x has shape {x.shape}, and axis is {axis}"
        )
    factor = 1.0 if kind != "mean" else 1 / count if count else math.nan

    def ranked(tensor: Tensor) -> Tensor:
        for a in dropped:
            tensor = tensor.unsqueeze(a)
        return tensor

    left = [a for a in range(x.ndim) if a not in dropped]
    shape = tuple(1 if a in axes else x.shape[a] for a in left)
    y = ranked(t.result(shape, dtype, tuple(left.index(a) for a in x.order if a in left)))
    exact = y
    if fold is Fold.NORM2 and t.wants() and x.dtype.itemsize == 2:
        # The gradient divides by the norm, which may be too large for the result.
        exact = t.saved(y.shape, dtypes.FLOAT32, x.order)
    t.emit(Reduce(x, exact, fold, term, factor=factor))
    if exact is not y:
        t.assist(Copy(exact, y))
    return lambda t, dy: t.emit(_gradient(t, kind, ranked(dy), x, exact, factor))


def _gradient(t: Trace, kind: str, dy: Tensor, x: Tensor, y: Tensor, factor: float) -> Apply:
    dx, wide = t.gradient("x"), dtypes.accumulator(x.dtype)

    def reduced(fold: Fold, term: Expression, *others: Tensor) -> Tensor:
        result = x.like(y.shape, dtypes.FLOAT64 if fold is Fold.PROD else wide)
        t.assist(Reduce(x, result, fold, term, others))
        return result

    match kind:
        case "min" | "max":
            ties = reduced(Fold.SUM, equal(X, Input(1)), y)
            return Apply.of(_of_extreme(*inputs(4)), (dy, x, y, ties), dx)
        case "max_abs":
            ties = reduced(Fold.SUM, equal(abs(X), Input(1)), y)
            return Apply.of(_of_max_abs(*inputs(4)), (dy, x, y, ties), dx)
        case "prod":
            product = reduced(Fold.PROD, where(equal(X, 0), 1, X))
            zeros = reduced(Fold.SUM, equal(X, 0))
            return Apply.of(_of_prod(*inputs(4)), (dy, x, product, zeros), dx)
        case "norm1":
            return Apply.of(X * sign(Input(1)), (dy, x), dx)
        case "norm2":
            return Apply.of(_of_norm2(*inputs(3)), (dy, x, y), dx)
    return Apply.of(X * factor if kind == "mean" else X, (dy,), dx)


def _of_extreme(dy: Expression, x: Expression, y: Expression, ties: Expression) -> Expression:
    return dy / ties * equal(x, y)


def _of_max_abs(dy: Expression, x: Expression, y: Expression, ties: Expression) -> Expression:
    return _of_extreme(dy, abs(x), y, ties) * sign(x)


def _of_prod(dy: Expression, x: Expression, product: Expression, zeros: Expression) -> Expression:
    """`dy` times the other factors. `product` leaves out the zeros, which `zeros` counts."""
    is_zero = equal(x, 0)
    return dy * where(zeros > is_zero, 0, product / where(is_zero, 1, x))


def _of_norm2(dy: Expression, x: Expression, y: Expression) -> Expression:
    """If `y` has overflowed, 0 is near enough only for a small `x`, so the others get NaN."""
    norm = where(equal(y, math.inf), where(abs(x) > 2.0**64, math.nan, y), y)
    return where(equal(y, 0), 0, dy * (x / norm))


@_reduce.public
def reduce(
    x: A,
    kind: ReductionName,
    *,
    axis: Ints | None = None,
    keepdims: bool = False,
    out: A | None = None,
) -> A:
    """Reduce `x` over some axes. A NaN among the elements gives NaN.

    =======  =====================  ==============
    kind     formula                of no elements
    =======  =====================  ==============
    sum      ``sum(x)``             0
    mean     ``sum(x) / n``         NaN
    min      ``min(x)``             an error
    max      ``max(x)``             an error
    prod     ``prod(x)``            1
    max_abs  ``max(abs(x))``        an error
    norm1    ``sum(abs(x))``        0
    norm2    ``sqrt(sum(x ** 2))``  0
    =======  =====================  ==============

    "sum" and "mean" also take complex numbers.

    Elements that tie for a minimum or maximum share its gradient equally. At 0, the gradients of
    ``abs`` and of norm2 are 0. If a norm2 overflows float32 (for float64 data, float64), the
    gradient of its large elements is NaN.

    Parameters
    ----------
    x : array, of any shape
    kind : str
    axis : int or ints, optional
        By default all of them, which gives an array with no axes.
    keepdims : bool
        Keep the reduced axes, with size 1.
    out : array, optional
        Takes the result.

    Examples
    --------
    >>> dnn.reduce(np.array([[3.0, 4.0], [5.0, 12.0]]), "norm2", axis=1)
    array([ 5., 13.])
    """
