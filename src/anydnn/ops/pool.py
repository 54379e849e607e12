"""Pooling."""

import math
from operator import floordiv, mod
from typing import Any, Literal, overload

from anydnn.arrays import dtypes
from anydnn.arrays.view import Shape
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph.op import op
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.arguments import A, AdaptiveSize, Ints, LayoutName, Padding
from anydnn.ops.scalars import is_real
from anydnn.problems import checks, pool
from anydnn.problems.layout import Layout
from anydnn.problems.pool import (
    AdaptiveMaxPool,
    AdaptiveMaxPoolBackward,
    AvgPool,
    AvgPoolBackward,
    MaxPool,
    MaxPoolBackward,
)
from anydnn.problems.problem import Tensor
from anydnn.problems.resize import adaptive_size
from anydnn.problems.window import Window

_SMALL_WINDOW, _SHORT_SIDE = 64, 4


def _maxima(
    t: Trace, x: Tensor, shape: Shape, inner: Layout, return_indices: Any
) -> tuple[Tensor, Tensor | None]:
    """The results of a max pool, with the channels first."""
    if not is_real(x.dtype):
        checks.floats(x=x)
    has_indices = checks.flag("return_indices", return_indices)
    y = t.result(inner.outer(shape), x.dtype, x.order)
    if has_indices and (t.is_blended or "out" in t.operands):
        raise ArgumentError("out and alpha are for one result; omit them with return_indices=True")
    if t.is_blended and x.dtype not in dtypes.FLOATS:
        raise DTypeError(f"alpha and beta are for floating-point data; x has dtype {x.dtype}")
    indices = t.result(y.shape, dtypes.INT64, x.order, "indices") if has_indices else None
    return inner(y), indices and inner(indices)


def _slid(
    t: Trace, x: Tensor, y: Tensor, indices: Tensor | None, window: Window, inner: Layout
) -> Rule:
    taps = None
    if t.wants():
        taps = inner(t.saved(inner.outer(y.shape), pool.tap_dtype(window), x.order))
    t.emit(MaxPool(inner(x), y, taps, window, indices))

    def rule(t: Trace, dy: Tensor, *_: Tensor) -> None:
        assert taps
        t.emit(MaxPoolBackward(inner(dy), taps, inner(t.gradient("x")), window))

    return rule


@op()
def _max_pool(t: Trace, x: Tensor, *, return_indices: Any, layout: Any, **geometry: Any) -> Rule:
    inner = Layout.parse(layout)
    window, shape = pool.parse(inner.inner("x", x.shape), **geometry)
    return _slid(t, x, *_maxima(t, x, shape, inner, return_indices), window, inner)


@overload
def max_pool(
    x: A,
    window: Ints,
    *,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: Literal[False] = False,
    layout: LayoutName = "channels_first",
    out: A | None = None,
    alpha: float = 1,
    beta: float = 0,
) -> A: ...
@overload
def max_pool(
    x: A,
    window: Ints,
    *,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: Literal[True],
    layout: LayoutName = "channels_first",
) -> tuple[A, A]: ...
@_max_pool.public
def max_pool(
    x: A,
    window: Ints,
    *,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    layout: LayoutName = "channels_first",
    out: A | None = None,
    alpha: float = 1,
    beta: float = 0,
) -> A | tuple[A, A]:
    """The largest in each window: ``y[o] = max over r of x[o * stride + r * dilation - before]``.

    Padding never wins, and NaN always does. The winner, which gets the gradient, is the first of
    equal values, or the last of several NaNs.

    Parameters
    ----------
    x : array, shape (N, C, *spatial)
        Of floating-point numbers, integers or booleans.
    window, dilation : int, or one per spatial axis
    stride : int, or one per spatial axis
        By default the window.
    padding : int, one int or (before, after) pair per spatial axis, "same" or "valid"
        Smaller than the window.
    ceil_mode : bool
        Keep a last window that hangs over the end, provided that it starts before the input ends.
    return_indices : bool
        Return ``(y, indices)``. Each int64 index is the winner's place among the spatial cells of
        its channel, flattened in row-major order. It is -1 where dilation makes a window miss `x`.
    layout, out, alpha, beta
        As for `conv`. With `return_indices`, only `layout` may be given.

    Examples
    --------
    >>> dnn.max_pool(np.array([[[1.0, 2.0, 3.0, 4.0, 5.0]]]), 2, ceil_mode=True)
    array([[[2., 4., 5.]]])
    >>> dnn.max_pool(np.array([[[7, 7, 3, 4]]]), 2, return_indices=True)
    (array([[[7, 4]]]), array([[[0, 3]]]))
    """


def _is_faster_slid(t: Trace, sides: Shape, y: Tensor, indices: Tensor | None) -> bool:
    """Whether equal adaptive windows are better stated as one that slides."""
    if t.wants():
        return max(sides) <= _SHORT_SIDE
    is_reduction = max(y.shape[2:]) == 1 and not indices
    return math.prod(sides) <= ((1 << 31) - 1 if is_reduction else _SMALL_WINDOW)


@op()
def _adaptive_max_pool(t: Trace, x: Tensor, *, size: Any, return_indices: Any, layout: Any) -> Rule:
    inner = Layout.parse(layout)
    shape = inner.inner("x", x.shape)
    spatial, counts = shape[2:], adaptive_size(size, shape[2:])
    y, indices = _maxima(t, x, (*shape[:2], *counts), inner, return_indices)
    sides = tuple(map(floordiv, spatial, counts))
    if not any(map(mod, spatial, counts)) and _is_faster_slid(t, sides, y, indices):
        return _slid(t, x, y, indices, Window.parse(sides, spatial, sides, 1, 0), inner)
    if t.wants() and not indices:
        dtype = dtypes.INT32 if math.prod(spatial) < 1 << 31 else dtypes.INT64
        indices = inner(t.saved(inner.outer(y.shape), dtype, x.order))
    t.emit(AdaptiveMaxPool(inner(x), y, indices))

    def rule(t: Trace, dy: Tensor, *_: Tensor) -> None:
        assert indices
        t.emit(AdaptiveMaxPoolBackward(inner(dy), indices, inner(t.gradient("x"))))

    return rule


@overload
def adaptive_max_pool(
    x: A,
    size: AdaptiveSize,
    *,
    return_indices: Literal[False] = False,
    layout: LayoutName = "channels_first",
    out: A | None = None,
) -> A: ...
@overload
def adaptive_max_pool(
    x: A,
    size: AdaptiveSize,
    *,
    return_indices: Literal[True],
    layout: LayoutName = "channels_first",
) -> tuple[A, A]: ...
@_adaptive_max_pool.public
def adaptive_max_pool(
    x: A,
    size: AdaptiveSize,
    *,
    return_indices: bool = False,
    layout: LayoutName = "channels_first",
    out: A | None = None,
) -> A | tuple[A, A]:
    """Pool `x` down to a given spatial size, with the largest of each window.

    Along an axis that goes from n cells to m, output o is the largest of the inputs from
    ``floor(o * n / m)`` up to, but not including, ``ceil((o + 1) * n / m)``. Ties and NaN are
    settled as in `max_pool`.

    Parameters
    ----------
    x : array, shape (N, C, *spatial)
        Of floating-point numbers, integers or booleans.
    size : int, or one per spatial axis
        None keeps an axis as it is.
    return_indices, layout, out
        As for `max_pool`.

    Examples
    --------
    >>> dnn.adaptive_max_pool(np.array([[[1.0, 2.0, 5.0, 4.0, 3.0]]]), 2, return_indices=True)
    (array([[[5., 5.]]]), array([[[2, 2]]]))
    """


@op(linear=("x",))
def _avg_pool(t: Trace, x: Tensor, *, count_padding: Any, layout: Any, **geometry: Any) -> Rule:
    inner = Layout.parse(layout)
    window, shape = pool.parse(inner.inner("x", x.shape), dilation=1, **geometry)
    checks.floats(x=x)
    counted = checks.flag("count_padding", count_padding)
    t.emit(
        AvgPool(inner(x), inner(t.result(inner.outer(shape), x.dtype, x.order)), window, counted)
    )
    return lambda t, dy: t.emit(AvgPoolBackward(inner(dy), inner(t.gradient("x")), window, counted))


@_avg_pool.public
def avg_pool(
    x: A,
    window: Ints,
    *,
    stride: Ints | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    layout: LayoutName = "channels_first",
    out: A | None = None,
    alpha: float = 1,
    beta: float = 0,
) -> A:
    """The mean of each window: ``y[o] = mean over r of x[o * stride + r - before]``.

    Parameters
    ----------
    x : array, shape (N, C, *spatial)
    count_padding : bool
        Whether the zeros of the padding count towards the mean. Cells beyond the padding, which
        `ceil_mode` reaches, never do.
    window, stride, padding, ceil_mode, layout, out, alpha, beta
        As for `max_pool`.

    Examples
    --------
    >>> dnn.avg_pool(np.array([[[1.0, 2.0, 3.0, 4.0, 5.0]]]), 2, ceil_mode=True)
    array([[[1.5, 3.5, 5. ]]])
    """
