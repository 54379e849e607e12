"""Activation functions."""

from typing import Any

from anydnn.graph.op import op
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.arguments import A, ActivationName
from anydnn.problems import checks
from anydnn.problems.activation import Activation
from anydnn.problems.elementwise import Apply, Copy
from anydnn.problems.problem import Tensor


@op(in_place=("x",), pointwise=True)
def _activation(t: Trace, x: Tensor, *, kind: Any, coef: Any) -> Rule:
    checks.floats(x=x)
    function = Activation.parse("kind", kind, coef)
    y = t.result(x.shape, x.dtype, x.order)
    t.emit(Apply.activation(function, (x,), y))

    def rule(t: Trace, dy: Tensor) -> None:
        dx, z = t.gradient("x"), x if function.needs_input else y
        t.emit(Apply.slope(function, dy, z, dx) if function else Copy(dy, dx))

    return rule


@_activation.public
def activation(
    x: A,
    kind: ActivationName,
    *,
    coef: float | None = None,
    out: A | None = None,
    alpha: float = 1,
    beta: float = 0,
) -> A:
    """Apply an activation function to each element. NaN stays NaN, and infinities give the limit.

    ============  =====================================================  ==============
    kind          formula                                                default `coef`
    ============  =====================================================  ==============
    identity      ``x``
    relu          ``max(x, 0)``
    clipped_relu  ``min(max(x, 0), coef)``                               6
    leaky_relu    ``x if x > 0 else coef * x``                           0.01
    elu           ``x if x > 0 else coef * (exp(x) - 1)``                1
    sigmoid       ``1 / (1 + exp(-x))``
    tanh          ``tanh(x)``
    swish         ``x * sigmoid(coef * x)``                              1
    gelu          ``x * (1 + erf(x / sqrt(2))) / 2``
    gelu_tanh     ``x * (1 + tanh(sqrt(2/pi) * (x + 0.044715 x^3)))/2``
    softplus      ``log(1 + exp(coef * x)) / coef``                      1
    hardsigmoid   ``min(max(x + 3, 0), 6) / 6``
    hardswish     ``x * hardsigmoid(x)``
    mish          ``x * tanh(softplus(x))``
    silu          ``x * sigmoid(x)``
    relu6         ``min(max(x, 0), 6)``
    ============  =====================================================  ==============

    Parameters
    ----------
    x : array, of any shape
    kind : str
    coef : float, optional
    out, alpha, beta
        As for `conv`. `out` may be `x`.

    Examples
    --------
    >>> dnn.activation(np.array([np.nan, -1.0, 2.0]), "relu")
    array([nan,  0.,  2.])
    """
