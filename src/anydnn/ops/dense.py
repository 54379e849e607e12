"""The fully connected layer, which is a convolution with one tap."""

import math
from typing import Any

from anydnn.errors import ArgumentError
from anydnn.graph.op import op
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.arguments import A, ActivationName
from anydnn.ops.complex import conjugated
from anydnn.ops.conv_passes import Convolution
from anydnn.ops.epilogue import Epilogue
from anydnn.problems import checks
from anydnn.problems.activation import Activation
from anydnn.problems.conv import PRODUCT
from anydnn.problems.layout import Layout
from anydnn.problems.problem import Tensor

ONE_TAP = Convolution(PRODUCT, Layout(False), flip=False)


@op(linear=("x", "w"))
def _dense(
    t: Trace,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    *,
    activation: Any,
    coef: Any,
) -> Rule:
    checks.floats_or_complex(x=x, w=w, bias=bias, residual=residual)
    if not x.ndim or w.ndim != 2 or x.shape[-1] != w.shape[1]:
        raise ArgumentError(
            f"x must have shape (..., inputs) and w (outputs, inputs); got {x.shape} and {w.shape}"
        )
    checks.shaped("bias", bias, w.shape[:1], "one value for each row of w")
    shape = (*x.shape[:-1], w.shape[0])
    checks.shaped("residual", residual, shape, "the result's")
    fused = Activation.parse("activation", activation, coef)
    rows = math.prod(x.shape[:-1])
    narrow, wide, filters = (rows, w.shape[1], 1), (rows, w.shape[0], 1), w.unsqueeze(2)
    epilogue = Epilogue.start(t, t.result(shape, x.dtype, x.order), fused)
    y = t.writing(epilogue.output, wide)
    added = residual and t.reading(residual, wide)
    t.emit(ONE_TAP.forward(t.reading(x, narrow), filters, y, bias, added, epilogue.activation))
    epilogue.finish(t)

    def rule(t: Trace, dy: Tensor) -> None:
        dz = t.reading(epilogue.backward(t, dy, lambda db: db.unsqueeze(0, x.ndim - 1)), wide)
        if t.wants("x"):
            dx = t.writing(t.gradient("x"), narrow)
            t.emit(ONE_TAP.backward_data(dz, conjugated(t, filters), dx))
        if t.wants("w"):
            inputs = conjugated(t, t.reading(x, narrow))
            t.emit(ONE_TAP.backward_filter(dz, inputs, t.gradient("w").unsqueeze(2)))

    return rule


@_dense.public
def dense(
    x: A,
    w: object,
    bias: object = None,
    *,
    residual: object = None,
    activation: ActivationName | None = None,
    coef: float | None = None,
    out: A | None = None,
) -> A:
    """A fully connected layer: ``activation(x @ w.T + bias + residual)``.

    Parameters
    ----------
    x : array, shape (..., inputs)
    w : array, shape (outputs, inputs)
    bias : array, shape (outputs,), optional
    residual : array, shape (..., outputs), optional
    activation : str, optional
        One of the kinds of `activation`.
    coef : float, optional
        The activation's coefficient.
    out : array, shape (..., outputs), optional

    Examples
    --------
    >>> dnn.dense(np.array([1.0, 2.0]), np.array([[1.0, 10.0], [-1.0, 0.0]]), activation="relu")
    array([21.,  0.])
    """
