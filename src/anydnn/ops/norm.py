"""Batch, layer, RMS, group and instance normalisation."""

from dataclasses import replace
from functools import reduce
from numbers import Real
from typing import Any

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.host import HostData
from anydnn.arrays.operands import is_array
from anydnn.errors import ArgumentError
from anydnn.graph.op import Arguments, op
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.arguments import A, ActivationName, Ints, LayoutName
from anydnn.ops.norm_passes import Normalization, Running, check_parameters
from anydnn.problems import checks
from anydnn.problems.activation import Activation
from anydnn.problems.layout import Layout
from anydnn.problems.norm import Formula
from anydnn.problems.problem import Tensor

_PER_CHANNEL = "one value for each channel"


def _eps(value: Any) -> float:
    eps = checks.number("eps", value)
    if eps < 0:
        raise ArgumentError(f"eps must not be negative; got {value!r}")
    return eps


def _prepare(arguments: Arguments) -> Arguments:
    """Keeps the momentum out of the cache key. Layers may also give an array or `LiveData`."""
    value = arguments["momentum"]
    if isinstance(value, Real | np.generic) or not (isinstance(value, HostData) or is_array(value)):
        checks.fraction("momentum", value)
        value = HostData(value, dtypes.FLOAT64)
    # Where it is not used, `LiveData` must not be drawn.
    return {"momentum": value if checks.flag("training", arguments["training"]) else None}


def _momentum(t: Trace, momentum: Tensor) -> Tensor:
    checks.floats(momentum=momentum)
    if momentum.size != 1:
        raise ArgumentError(f"momentum must be one number; got shape {momentum.shape}")

    def in_range(value: np.ndarray) -> None:
        if not 0 <= value.item() <= 1:
            raise ArgumentError(f"momentum must lie in [0, 1]; got {value.item()!r}")

    if not momentum.on_host:
        t.check(momentum, in_range)
    # A number goes with the launch. `LiveData`, which has an axis, is read on every replay.
    return t.reading(t.on_device(momentum), ()) if momentum.ndim else momentum


@op(
    in_place=("x", "residual"),
    constants=("running_mean", "running_var", "momentum"),
    prepare=_prepare,
)
def _batch_norm(
    t: Trace,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    residual: Tensor | None,
    momentum: Tensor | None,
    *,
    training: Any,
    eps: Any,
    per_activation: Any,
    activation: Any,
    coef: Any,
    layout: Any,
) -> Rule:
    checks.floats(x=x, residual=residual)
    inner = Layout.parse(layout)
    channels = inner.inner("x", x.shape, fewest_spatial=0)[1]
    per_activation = checks.flag("per_activation", per_activation)
    shape = x.shape[1:] if per_activation else (channels,)
    meaning = "that of one item of x" if per_activation else _PER_CHANNEL
    check_parameters(x, shape, meaning, scale=scale, bias=bias)
    check_parameters(x, shape, meaning, running_mean=running_mean, running_var=running_var)
    checks.shaped("residual", residual, x.shape, "that of x")
    axes = (0,) if per_activation else (0, *range(2, x.ndim))
    formula = Formula(axes, _eps(eps), Activation.parse("activation", activation, coef))
    running = None
    if running_mean and running_var:
        running = Running(running_mean, running_var, momentum and _momentum(t, momentum))
    elif running_mean or running_var:
        raise ArgumentError("running_mean and running_var go together; got only one of them")
    elif not training:
        raise ArgumentError(
            "needs running_mean and running_var, or training=True for the batch's own statistics"
        )
    if training and x.size and formula.group_size(inner(x).shape) == 1:
        raise ArgumentError(
            f"training needs more than one value for each statistic; got x of shape {x.shape}"
        )

    def parameter(tensor: Tensor) -> Tensor:
        return inner(tensor.unsqueeze(0) if per_activation else inner.per_channel(tensor, x.ndim))

    return Normalization(formula, inner, parameter).define(t, x, scale, bias, residual, running)


@_batch_norm.public
def batch_norm(
    x: A,
    scale: object = None,
    bias: object = None,
    *,
    running_mean: object = None,
    running_var: object = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    per_activation: bool = False,
    residual: object = None,
    activation: ActivationName | None = None,
    coef: float | None = None,
    layout: LayoutName = "channels_first",
    out: A | None = None,
) -> A:
    """Batch normalisation: ``activation((x - mean) / sqrt(var + eps) * scale + bias + residual)``.

    Parameters
    ----------
    x : array, shape (N, C, *spatial), with up to three spatial axes
    scale, bias : array, shape (C,), optional
        With 16-bit data they may be float32, and so may the running statistics.
    running_mean, running_var : array, shape (C,), optional
        In inference they are ``mean`` and ``var``. Training updates them in place, if they are
        given, to ``(1 - momentum) * old + momentum * new``, with the unbiased variance.
    training : bool
        Use each channel's mean and biased variance over the batch and the spatial axes.
    momentum : float
        From 0 to 1. Changing it between calls costs nothing.
    eps : float
    per_activation : bool
        Take statistics over the batch alone. They and the parameters have shape ``x.shape[1:]``.
    residual : array, of the shape of `x`, optional
    activation, coef, layout
        As for `conv`.
    out : array, optional
        It may be `x` or `residual`, except under `vjp`.

    Examples
    --------
    >>> x, mean, var = np.array([[1.0], [3.0]]), np.zeros(1), np.ones(1)
    >>> dnn.batch_norm(x, running_mean=mean, running_var=var, training=True, eps=0)
    array([[-1.],
           [ 1.]])
    >>> mean, var
    (array([0.2]), array([1.1]))
    """


def _over_axes(
    t: Trace,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    axis: Any,
    eps: Any,
    centered: bool,
) -> Rule:
    checks.floats(x=x)
    axes = checks.axes("axis", axis, x.ndim)
    shape = tuple(x.shape[a] for a in axes)
    check_parameters(x, shape, "that of the normalised axes", scale=scale, bias=bias)
    others = [a for a in range(x.ndim) if a not in axes]
    formula = Formula(axes, _eps(eps), centered=centered)
    norm = Normalization(formula, lambda data: data, lambda p: reduce(Tensor.unsqueeze, others, p))
    return norm.define(t, x, scale, bias)


@op(in_place=("x",))
def _layer_norm(
    t: Trace, x: Tensor, scale: Tensor | None, bias: Tensor | None, *, axis: Any, eps: Any
) -> Rule:
    return _over_axes(t, x, scale, bias, axis, eps, centered=True)


@_layer_norm.public
def layer_norm(
    x: A,
    scale: object = None,
    bias: object = None,
    *,
    axis: Ints = -1,
    eps: float = 1e-5,
    out: A | None = None,
) -> A:
    """Layer normalisation: ``(x - mean(x, axis)) / sqrt(var(x, axis) + eps) * scale + bias``.

    Parameters
    ----------
    x : array, of any shape
    scale, bias : array, optional
        With the sizes of the normalised axes, in the order that those have in `x`. With 16-bit
        data they may be float32.
    axis : int or ints
        The axes that are normalised together. An int is that axis alone.
    eps : float
    out : array, optional
        It may be `x`, except under `vjp`.

    Examples
    --------
    >>> dnn.layer_norm(np.array([[1.0, 3.0], [20.0, 10.0]]), eps=0)
    array([[-1.,  1.],
           [ 1., -1.]])
    """


@op(in_place=("x",))
def _rms_norm(t: Trace, x: Tensor, scale: Tensor | None, *, axis: Any, eps: Any) -> Rule:
    return _over_axes(t, x, scale, None, axis, eps, centered=False)


@_rms_norm.public
def rms_norm(
    x: A, scale: object = None, *, axis: Ints = -1, eps: float = 1e-5, out: A | None = None
) -> A:
    """``x / sqrt(mean(x**2, axis) + eps) * scale``. The arguments are those of `layer_norm`.

    Examples
    --------
    >>> dnn.rms_norm(np.array([1.0, 7.0]), eps=0)
    array([0.2, 1.4])
    """


def _in_groups(
    t: Trace,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    groups: int | None,
    eps: Any,
    layout: Any,
    activation: Activation,
) -> Rule:
    """The problem's axes are (N, groups, C / groups, *spatial). None is a group per channel."""
    checks.floats(x=x)
    inner = Layout.parse(layout)
    channels = inner.inner("x", x.shape, fewest_spatial=0)[1]
    if groups and channels % groups:
        raise ArgumentError(f"groups must divide the {channels} channels of x; got {groups}")
    check_parameters(x, (channels,), _PER_CHANNEL, scale=scale, bias=bias)
    count, size = (groups, channels // groups) if groups else (channels, 1)

    def data(tensor: Tensor) -> Tensor:
        tensor = inner(tensor)
        (n, _, *spatial), (outer, step, *steps) = tensor.shape, tensor.strides
        strides = (outer, step * size, step, *steps)
        return replace(tensor, shape=(n, count, size, *spatial), strides=strides)

    formula = Formula(tuple(range(2, x.ndim + 1)), _eps(eps), activation)
    norm = Normalization(formula, data, lambda p: data(inner.per_channel(p, x.ndim)))
    return norm.define(t, x, scale, bias)


@op(in_place=("x",))
def _group_norm(
    t: Trace,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    *,
    groups: Any,
    eps: Any,
    activation: Any,
    coef: Any,
    layout: Any,
) -> Rule:
    fused = Activation.parse("activation", activation, coef)
    return _in_groups(t, x, scale, bias, checks.integer("groups", groups, 1), eps, layout, fused)


@_group_norm.public
def group_norm(
    x: A,
    scale: object = None,
    bias: object = None,
    *,
    groups: int,
    eps: float = 1e-5,
    activation: ActivationName | None = None,
    coef: float | None = None,
    layout: LayoutName = "channels_first",
    out: A | None = None,
) -> A:
    """Group normalisation: ``activation((x - mean) / sqrt(var + eps) * scale + bias)``.

    Each item has statistics for each group of neighbouring channels, over those channels and the
    spatial axes.

    Parameters
    ----------
    x : array, shape (N, C, *spatial), with up to three spatial axes
    scale, bias : array, shape (C,), optional
        With 16-bit data they may be float32.
    groups : int
        It divides C.
    eps : float
    activation, coef, layout
        As for `conv`.
    out : array, optional
        It may be `x`, except under `vjp`.

    Examples
    --------
    >>> dnn.group_norm(np.array([[1.0, 3.0, 20.0, 10.0]]), groups=2, eps=0)
    array([[-1.,  1.,  1., -1.]])
    """


@op(in_place=("x",))
def _instance_norm(
    t: Trace,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    *,
    eps: Any,
    activation: Any,
    coef: Any,
    layout: Any,
) -> Rule:
    fused = Activation.parse("activation", activation, coef)
    return _in_groups(t, x, scale, bias, None, eps, layout, fused)


@_instance_norm.public
def instance_norm(
    x: A,
    scale: object = None,
    bias: object = None,
    *,
    eps: float = 1e-5,
    activation: ActivationName | None = None,
    coef: float | None = None,
    layout: LayoutName = "channels_first",
    out: A | None = None,
) -> A:
    """Instance normalisation, which is `group_norm` with a group for each channel.

    Examples
    --------
    >>> dnn.instance_norm(np.array([[[1.0, 3.0], [20.0, 10.0]]]), eps=0)
    array([[[-1.,  1.],
            [ 1., -1.]]])
    """
