"""Softmax and its logarithm."""

from typing import Any

from anydnn.graph.op import op
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.arguments import A, Ints
from anydnn.problems import checks
from anydnn.problems.problem import Tensor
from anydnn.problems.softmax import Softmax, SoftmaxBackward


def _define(t: Trace, x: Tensor, axis: Any, log: bool) -> Rule:
    checks.floats(x=x)
    axes = checks.axes("axis", axis, max(x.ndim, 1))
    y = t.result(x.shape, x.dtype, x.order).at_least_1d()
    t.emit(Softmax(x.at_least_1d(), y, axes, log))
    return lambda t, dy: t.emit(
        SoftmaxBackward(dy.at_least_1d(), y, t.gradient("x").at_least_1d(), axes, log)
    )


@op(in_place=("x",))
def _softmax(t: Trace, x: Tensor, *, axis: Any) -> Rule:
    return _define(t, x, axis, log=False)


@_softmax.public
def softmax(x: A, axis: Ints = -1, *, out: A | None = None, alpha: float = 1, beta: float = 0) -> A:
    """``exp(x) / sum(exp(x), axis)``, without overflow.

    Parameters
    ----------
    x : array, of any shape
    axis : int or ints
        The axes that are normalised together.
    out, alpha, beta
        As for `conv`. `out` may be `x`.

    Examples
    --------
    >>> dnn.softmax(np.array([[1000.0, 1000.0], [0.0, -np.inf]]))
    array([[0.5, 0.5],
           [1. , 0. ]])
    """


@op(in_place=("x",))
def _log_softmax(t: Trace, x: Tensor, *, axis: Any) -> Rule:
    return _define(t, x, axis, log=True)


@_log_softmax.public
def log_softmax(
    x: A, axis: Ints = -1, *, out: A | None = None, alpha: float = 1, beta: float = 0
) -> A:
    """``x - log(sum(exp(x), axis))``, without overflow. The arguments are those of `softmax`.

    Examples
    --------
    >>> dnn.log_softmax(np.array([0.0, -1000.0]))
    array([    0., -1000.])
    """
