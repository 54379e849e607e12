"""Pooling."""

from typing import Any

from anydnn.graph.op import op
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.arguments import A, Ints, LayoutName, Padding
from anydnn.problems import checks, pool
from anydnn.problems.layout import Layout
from anydnn.problems.pool import AvgPool, AvgPoolBackward, MaxPool, MaxPoolBackward
from anydnn.problems.problem import Tensor


@op()
def _max_pool(t: Trace, x: Tensor, *, layout: Any, **geometry: Any) -> Rule | None:
    inner = Layout.parse(layout)
    window, shape = pool.parse(inner.inner("x", x.shape), **geometry)
    checks.floats(x=x)
    y = t.result(inner.outer(shape), x.dtype, x.order)
    if not t.wants():
        t.emit(MaxPool(inner(x), inner(y), None, window))
        return None
    taps = inner(t.saved(y.shape, pool.tap_dtype(window), x.order))
    t.emit(MaxPool(inner(x), inner(y), taps, window))
    return lambda t, dy: t.emit(MaxPoolBackward(inner(dy), taps, inner(t.gradient("x")), window))


@_max_pool.public
def max_pool(
    x: A,
    window: Ints,
    *,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    layout: LayoutName = "channels_first",
    out: A | None = None,
    alpha: float = 1,
    beta: float = 0,
) -> A:
    """The largest in each window: ``y[o] = max over r of x[o * stride + r * dilation - before]``.

    Padding never wins, and NaN always does. The gradient goes to the first of equal values.

    Parameters
    ----------
    x : array, shape (N, C, *spatial)
    window, dilation : int, or one per spatial axis
    stride : int, or one per spatial axis
        By default the window.
    padding : int, one int or (before, after) pair per spatial axis, "same" or "valid"
        Smaller than the window.
    ceil_mode : bool
        Keep a last window that hangs over the end, provided that it starts before the input ends.
    layout, out, alpha, beta
        As for `conv`.

    Examples
    --------
    >>> dnn.max_pool(np.array([[[1.0, 2.0, 3.0, 4.0, 5.0]]]), 2, ceil_mode=True)
    array([[[2., 4., 5.]]])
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
