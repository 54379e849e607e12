"""Transposed convolution and its adjoints: convolution's passes, exchanged."""

from typing import Any

from anydnn.graph.op import op
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.arguments import A, ActivationName, Ints, LayoutName, Padding, Sizes
from anydnn.ops.complex import conjugated
from anydnn.ops.conv_passes import Convolution, check_dy
from anydnn.ops.epilogue import Epilogue
from anydnn.problems import checks
from anydnn.problems.activation import Activation
from anydnn.problems.problem import Tensor


@op(linear=("x", "w"), convolves=True)
def _transpose(
    t: Trace,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    *,
    activation: Any,
    coef: Any,
    **geometry: Any,
) -> Rule:
    checks.floats_or_complex(x=x, w=w, bias=bias)
    passes, shape = Convolution.transposed(x.shape, w.shape, **geometry)
    channels = passes.layout.inner("x", shape)[1]
    checks.shaped("bias", bias, (channels,), "one value for each channel of the result")
    fused = Activation.parse("activation", activation, coef)
    epilogue = Epilogue.start(t, t.result(shape, x.dtype, x.order), fused)
    t.emit(passes.backward_data(x, w, epilogue.output, bias, epilogue.activation))
    epilogue.finish(t)

    def rule(t: Trace, dy: Tensor) -> None:
        dz = epilogue.backward(t, dy, passes.as_bias)
        if t.wants("w"):
            t.emit(passes.backward_filter(conjugated(t, x), dz, t.gradient("w")))
        if t.wants("x"):  # last, so that a capture can run the other beside it
            t.emit(passes.forward(dz, conjugated(t, w), t.gradient("x")))

    return rule


@_transpose.public
def conv_transpose(
    x: A,
    w: object,
    bias: object = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    flip: bool = False,
    activation: ActivationName | None = None,
    coef: float | None = None,
    layout: LayoutName = "channels_first",
    out: A | None = None,
    alpha: float = 1,
    beta: float = 0,
) -> A:
    """Transposed convolution: ``activation(z + bias)``, where each input spreads over ``z``.

    ::

        z[n, k, i * stride + r * dilation - before] += x[n, c, i] * w[c, k, r]

    Parameters
    ----------
    x : array, shape (N, C, *spatial)
    w : array, shape (C, K / groups, *kernel)
    bias : array, shape (K,), optional
    padding : int, one int or (before, after) pair per spatial axis, "same" or "valid"
        Cells cut from each end of the result. "same" leaves ``size * stride``.
    output_padding : int, or one per spatial axis
        Cells added to the end of the result; below the stride or the dilation.
    stride, dilation, groups, flip, activation, coef, layout, out, alpha, beta
        As for `conv`.

    Returns
    -------
    array, shape (N, K, *outputs)
        With ``(size - 1) * stride + (kernel - 1) * dilation + 1 - before - after +
        output_padding`` outputs on each axis.

    Examples
    --------
    >>> x, w = np.array([[[1.0, 2.0, 3.0]]]), np.array([[[1.0, 10.0, 100.0]]])
    >>> dnn.conv_transpose(x, w, stride=2, padding=1, output_padding=1)
    array([[[ 10., 102.,  20., 203.,  30., 300.]]])
    """


@op(linear=("dy", "w"))
def _backward_data(t: Trace, dy: Tensor, w: Tensor, *, x_shape: Any, **geometry: Any) -> Rule:
    checks.floats_or_complex(dy=dy, w=w)
    x_shape = checks.sizes("x_shape", x_shape)
    passes, shape = Convolution.transposed(x_shape, w.shape, names=("x_shape", "w"), **geometry)
    check_dy(dy, shape)
    t.emit(passes.forward(dy, conjugated(t, w), t.adjoint(x_shape, dy.dtype, dy.order)))

    def rule(t: Trace, slope: Tensor) -> None:
        if t.wants("dy"):
            t.emit(passes.backward_data(slope, w, t.gradient("dy")))
        if t.wants("w"):
            t.emit(passes.backward_filter(conjugated(t, slope), dy, t.gradient("w")))

    return rule


@_backward_data.public
def conv_transpose_backward_data(
    dy: A,
    w: object,
    x_shape: Sizes,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    flip: bool = False,
    layout: LayoutName = "channels_first",
    out: A | None = None,
    alpha: float = 1,
    beta: float = 0,
) -> A:
    """The adjoint of `conv_transpose` in its input: ``<conv_transpose(x, w), dy> == <x, result>``.

    `dy` has the shape of that op's result, and the result has `x_shape`. The keywords are those
    of `conv_transpose`.

    Examples
    --------
    >>> dnn.conv_transpose_backward_data(np.ones((1, 1, 3)), np.array([[[1.0, 10.0]]]), (1, 1, 2))
    array([[[11., 11.]]])
    """


@op(linear=("dy", "x"))
def _backward_filter(t: Trace, dy: Tensor, x: Tensor, *, w_shape: Any, **geometry: Any) -> Rule:
    checks.floats_or_complex(dy=dy, x=x)
    w_shape = checks.sizes("w_shape", w_shape)
    passes, shape = Convolution.transposed(x.shape, w_shape, names=("x", "w_shape"), **geometry)
    check_dy(dy, shape)
    t.emit(passes.backward_filter(conjugated(t, x), dy, t.adjoint(w_shape, dy.dtype, dy.order)))

    def rule(t: Trace, slope: Tensor) -> None:
        if t.wants("dy"):
            t.emit(passes.backward_data(x, slope, t.gradient("dy")))
        if t.wants("x"):
            t.emit(passes.forward(dy, conjugated(t, slope), t.gradient("x")))

    return rule


@_backward_filter.public
def conv_transpose_backward_filter(
    dy: A,
    x: object,
    w_shape: Sizes,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    flip: bool = False,
    layout: LayoutName = "channels_first",
    out: A | None = None,
    alpha: float = 1,
    beta: float = 0,
) -> A:
    """The adjoint of `conv_transpose` in its filter: ``<conv_transpose(x, w), dy> == <w, result>``.

    `dy` has the shape of that op's result, and the result has `w_shape`. The keywords are those
    of `conv_transpose`.

    Examples
    --------
    >>> dnn.conv_transpose_backward_filter(np.ones((1, 1, 3)), np.array([[[1.0, 2.0]]]), (1, 1, 2))
    array([[[3., 3.]]])
    """
