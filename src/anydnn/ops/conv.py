"""Convolution, and its three adjoints."""

from typing import Any

from anydnn.graph.op import op
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.arguments import A, ActivationName, Ints, LayoutName, Padding, PadMode, Sizes
from anydnn.ops.complex import conjugated
from anydnn.ops.conv_passes import Convolution, check_dy
from anydnn.ops.epilogue import Epilogue
from anydnn.problems import checks
from anydnn.problems.activation import Activation
from anydnn.problems.elementwise import Copy
from anydnn.problems.layout import Layout
from anydnn.problems.problem import Tensor
from anydnn.problems.reduce import Reduce


@op(linear=("x", "w"), convolves=True)
def _conv(
    t: Trace,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    *,
    activation: Any,
    coef: Any,
    **geometry: Any,
) -> Rule:
    passes, shape = Convolution.plain(x.shape, w.shape, **geometry)
    checks.floats_or_complex(x=x, w=w, bias=bias, residual=residual)
    checks.shaped("bias", bias, w.shape[:1], "one value for each filter")
    checks.shaped("residual", residual, shape, "the result's")
    fused = Activation.parse("activation", activation, coef)
    epilogue = Epilogue.start(t, t.result(shape, x.dtype, x.order), fused)
    t.emit(passes.forward(x, w, epilogue.output, bias, residual, epilogue.activation))
    epilogue.finish(t)

    def rule(t: Trace, dy: Tensor) -> None:
        dz = epilogue.backward(t, dy, passes.as_bias)
        if t.wants("w"):
            t.emit(passes.backward_filter(dz, conjugated(t, x), t.gradient("w")))
        if t.wants("x"):  # last, so that a capture can run the other beside it
            t.emit(passes.backward_data(dz, conjugated(t, w), t.gradient("x")))

    return rule


@_conv.public
def conv(
    x: A,
    w: object,
    bias: object = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    padding_mode: PadMode = "zeros",
    dilation: Ints = 1,
    groups: int = 1,
    flip: bool = False,
    residual: object = None,
    activation: ActivationName | None = None,
    coef: float | None = None,
    layout: LayoutName = "channels_first",
    out: A | None = None,
    alpha: float = 1,
    beta: float = 0,
) -> A:
    """Convolve over one to three spatial axes: ``activation(x * w + bias + residual)``.

    As in deep learning, ``*`` is cross-correlation unless `flip` is set::

        (x * w)[n, k, o] = sum over c, r of w[k, c, r] * padded_x[n, c, o * stride + r * dilation]

    Complex operands are not conjugated, and take no activation.

    Parameters
    ----------
    x : array, shape (N, C, *spatial)
    w : array, shape (K, C / groups, *kernel)
    bias : array, shape (K,), optional
    stride, dilation : int, or one per spatial axis
    padding : int, one int or (before, after) pair per spatial axis, "same", "valid" or "full"
        "same" gives ``ceil(size / stride)`` outputs, and puts the odd cell after.
    padding_mode : "zeros", "reflect", "symmetric", "replicate" or "circular"
        What the padding holds; see `pad`.
    groups : int
        The channels are cut into this many groups, each with its own ``K / groups`` filters.
    flip : bool
        Reverse the kernel, which gives the convolution of signal processing.
    residual : array, of the result's shape, optional
    activation : str, optional
        One of the kinds of `activation`.
    coef : float, optional
        The activation's coefficient.
    layout : "channels_first" or "channels_last"
        "channels_last" moves axis 1 of `x`, `w`, `residual` and the result to the end.
    out : array, optional
        Receives ``alpha * result + beta * out``. It is not read when `beta` is 0.
    alpha, beta : float

    Returns
    -------
    array, shape (N, K, *outputs)
        In the library and the memory order of `x`.

    Examples
    --------
    >>> x, w = np.array([[[1.0, 2.0, 3.0]]]), np.array([[[1.0, 10.0]]])
    >>> dnn.conv(x, w)
    array([[[21., 32.]]])
    >>> dnn.conv(x, w, padding="full", flip=True)
    array([[[ 1., 12., 23., 30.]]])
    """


@op(linear=("dy", "w"))
def _backward_data(t: Trace, dy: Tensor, w: Tensor, *, x_shape: Any, **geometry: Any) -> Rule:
    checks.floats_or_complex(dy=dy, w=w)
    x_shape = checks.sizes("x_shape", x_shape)
    passes, shape = Convolution.plain(x_shape, w.shape, names=("x_shape", "w"), **geometry)
    check_dy(dy, shape)
    t.emit(passes.backward_data(dy, conjugated(t, w), t.adjoint(x_shape, dy.dtype, dy.order)))

    def rule(t: Trace, slope: Tensor) -> None:
        if t.wants("dy"):
            t.emit(passes.forward(slope, w, t.gradient("dy")))
        if t.wants("w"):
            t.emit(passes.backward_filter(dy, conjugated(t, slope), t.gradient("w")))

    return rule


@_backward_data.public
def conv_backward_data(
    dy: A,
    w: object,
    x_shape: Sizes,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    padding_mode: PadMode = "zeros",
    dilation: Ints = 1,
    groups: int = 1,
    flip: bool = False,
    layout: LayoutName = "channels_first",
    out: A | None = None,
    alpha: float = 1,
    beta: float = 0,
) -> A:
    """The adjoint of `conv` in its input: ``<conv(x, w), dy> == <x, result>`` for every ``x``.

    `dy` has the shape of that convolution's result, and the result has `x_shape`. The keywords
    are those of `conv`. A complex `w` is conjugated.

    Examples
    --------
    >>> dnn.conv_backward_data(np.ones((1, 1, 2)), np.array([[[1.0, 10.0]]]), (1, 1, 3))
    array([[[ 1., 11., 10.]]])
    """


@op(linear=("dy", "x"))
def _backward_filter(t: Trace, dy: Tensor, x: Tensor, *, w_shape: Any, **geometry: Any) -> Rule:
    checks.floats_or_complex(dy=dy, x=x)
    w_shape = checks.sizes("w_shape", w_shape)
    passes, shape = Convolution.plain(x.shape, w_shape, names=("x", "w_shape"), **geometry)
    check_dy(dy, shape)
    t.emit(passes.backward_filter(dy, conjugated(t, x), t.adjoint(w_shape, dy.dtype, dy.order)))

    def rule(t: Trace, slope: Tensor) -> None:
        if t.wants("dy"):
            t.emit(passes.forward(x, slope, t.gradient("dy")))
        if t.wants("x"):
            t.emit(passes.backward_data(dy, conjugated(t, slope), t.gradient("x")))

    return rule


@_backward_filter.public
def conv_backward_filter(
    dy: A,
    x: object,
    w_shape: Sizes,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    padding_mode: PadMode = "zeros",
    dilation: Ints = 1,
    groups: int = 1,
    flip: bool = False,
    layout: LayoutName = "channels_first",
    out: A | None = None,
    alpha: float = 1,
    beta: float = 0,
) -> A:
    """The adjoint of `conv` in its filter: ``<conv(x, w), dy> == <w, result>`` for every ``w``.

    `dy` has the shape of that convolution's result, and the result has `w_shape`. The keywords
    are those of `conv`. A complex `x` is conjugated.

    Examples
    --------
    >>> dnn.conv_backward_filter(np.ones((1, 1, 2)), np.array([[[1.0, 2.0, 3.0]]]), (1, 1, 2))
    array([[[3., 5.]]])
    """


@op(linear=("dy",))
def _backward_bias(t: Trace, dy: Tensor, *, layout: Any) -> Rule:
    checks.floats_or_complex(dy=dy)
    axes = Layout.parse(layout)
    channels = axes.inner("dy", dy.shape)[1]
    t.emit(Reduce(dy, axes.per_channel(t.adjoint((channels,), dy.dtype, None), dy.ndim)))
    return lambda t, slope: t.emit(Copy(axes.per_channel(slope, dy.ndim), t.gradient("dy")))


@_backward_bias.public
def conv_backward_bias(
    dy: A,
    *,
    layout: LayoutName = "channels_first",
    out: A | None = None,
    alpha: float = 1,
    beta: float = 0,
) -> A:
    """The adjoint of adding a bias: `dy`, of shape (N, K, *spatial), summed to shape (K,).

    It serves `conv` and `conv_transpose` alike. The keywords are those of `conv`.

    Examples
    --------
    >>> dnn.conv_backward_bias(np.ones((4, 2, 3)))
    array([12., 12.])
    """
