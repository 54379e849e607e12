"""Resizing an image."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from anydnn.arrays.view import Shape
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph.op import op
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.arguments import A, AdaptiveSize, Ints, LayoutName
from anydnn.problems import checks
from anydnn.problems.elementwise import Apply
from anydnn.problems.expression import X
from anydnn.problems.layout import Layout
from anydnn.problems.pool import AvgPool, AvgPoolBackward
from anydnn.problems.problem import Tensor
from anydnn.problems.reduce import Fold, Reduce
from anydnn.problems.resize import Resize, ResizeBackward, Stretch, Weighting, adaptive_size
from anydnn.problems.window import Window

ResizeMode = Literal["nearest", "nearest_exact", "linear", "cubic", "area"]

_WEIGHTINGS = {
    "nearest": Weighting.ONE,
    "nearest_exact": Weighting.ONE,
    "linear": Weighting.TENT,
    "cubic": Weighting.CUBIC,
    "area": Weighting.MEAN,
}
_ANTIALIASED = {"linear": Weighting.WIDE_TENT, "cubic": Weighting.WIDE_CUBIC}


@op(linear=("x",))
def _resize(
    t: Trace,
    x: Tensor,
    *,
    size: Any,
    scale: Any,
    mode: Any,
    align_corners: Any,
    antialias: Any,
    layout: Any,
) -> Rule:
    weighting = _WEIGHTINGS[checks.choice("mode", mode, _WEIGHTINGS)]
    if x.dtype.kind not in "biu":
        checks.floats(x=x)
    elif weighting is not Weighting.ONE:
        raise DTypeError(
            f"x has dtype {x.dtype}, which mode={mode!r} cannot blend; "
            "convert it to floating point, or use mode='nearest'"
        )
    flags = {"align_corners": align_corners, "antialias": antialias}
    for name, value in flags.items():
        if checks.flag(name, value) and mode not in _ANTIALIASED:
            raise ArgumentError(f"{name} is for mode='linear' or 'cubic'; got it with {mode!r}")
    inner = Layout.parse(layout)
    spatial = inner.inner("x", x.shape)[2:]
    if 0 in spatial:
        raise ArgumentError(f"x has spatial size {spatial}, so there is nothing to resize")
    if (size is None) == (scale is None):
        raise ArgumentError(f"pass either size or scale; got size={size!r} and scale={scale!r}")
    if scale is None:
        size, scales = checks.integers("size", size, len(spatial), 1), (None,) * len(spatial)
    else:
        size, scales = _scaled(scale, spatial)
    if mode == "area":
        return _averaged(t, x, size, inner)
    if mode == "nearest" and len(size) == 2:
        # PyTorch copies an axis that keeps its size in an image, but not in a signal or a volume.
        scales = tuple(None if n == m else s for n, m, s in zip(spatial, size, scales, strict=True))
    axes = zip(spatial, size, scales, strict=True)
    stretches = [Stretch.of(n, m, mode, factor, **flags) for n, m, factor in axes]
    return _stretched(t, x, stretches, _ANTIALIASED[mode] if antialias else weighting, inner)


def _scaled(scale: Any, spatial: Shape) -> tuple[Shape, tuple[Any, ...]]:
    """The result's spatial size, and the scale of each axis."""
    given = scale if isinstance(scale, tuple) else (scale,) * len(spatial)
    if len(given) != len(spatial):
        raise ArgumentError(
            f"scale must be a number, or one for each of the {len(spatial)} spatial axes; "
            f"got {scale!r}"
        )
    scales = tuple(checks.number("scale", factor) for factor in given)
    lengths = [n * factor for n, factor in zip(spatial, scales, strict=True)]
    if not all(1 <= length < 2**62 for length in lengths):
        raise ArgumentError(
            f"scale must leave each axis at least 1 cell, and fewer than 2**62; "
            f"got {scale!r} for the spatial size {spatial}"
        )
    return tuple(map(int, lengths)), scales


def _result(t: Trace, x: Tensor, size: Shape, inner: Layout) -> Tensor:
    return inner(t.result(inner.outer((*inner(x).shape[:2], *size)), x.dtype, x.order))


def _stretched(
    t: Trace, x: Tensor, stretches: Sequence[Stretch], weighting: Weighting, inner: Layout
) -> Rule:
    size, how = tuple(s.outputs for s in stretches), (tuple(stretches), weighting)
    if any(s.reach >= 1 << 63 for s in stretches):
        raise ArgumentError(f"size {size} times that of x must be below 2**60 on each axis")
    t.emit(Resize(inner(x), _result(t, x, size, inner), *how))
    return lambda t, dy: t.emit(ResizeBackward(inner(dy), inner(t.gradient("x")), *how))


def _averaged(t: Trace, x: Tensor, size: Shape, inner: Layout) -> Rule:
    """Whole axes are a reduction, and equal windows a pool: both have engines of their own."""
    spatial = inner(x).shape[2:]
    axes = list(zip(spatial, size, strict=True))
    sides = tuple(n // m for n, m in axes)
    if all(m in (1, n) for n, m in axes):
        factor = 1 / math.prod(sides)
        t.emit(Reduce(inner(x), _result(t, x, size, inner), Fold.SUM, X, factor=factor))
        return lambda t, dy: t.emit(Apply.of(X * factor, (inner(dy),), inner(t.gradient("x"))))
    if any(n % m for n, m in axes) or math.prod(sides) >= 1 << 31:
        return _stretched(t, x, [Stretch.of(n, m, "area") for n, m in axes], Weighting.MEAN, inner)
    window = Window.parse(sides, spatial, sides, 1, 0)
    t.emit(AvgPool(inner(x), _result(t, x, size, inner), window, True))
    return lambda t, dy: t.emit(AvgPoolBackward(inner(dy), inner(t.gradient("x")), window, True))


@_resize.public
def resize(
    x: A,
    size: Ints | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    mode: ResizeMode = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
    layout: LayoutName = "channels_first",
    out: A | None = None,
) -> A:
    """`x` at another spatial size, like PyTorch's ``interpolate``.

    Along an axis that goes from n cells to m, let r be ``n / m``, or ``1 / scale`` if a scale is
    given. Output o is then:

    =============  ============================================================================
    nearest        the input ``floor(o * r)``
    nearest_exact  the input ``floor((o + 0.5) * r)``, which lines up with the modes below
    linear         interpolated at ``(o + 0.5) * r - 0.5`` from two inputs
    cubic          interpolated there from four inputs. It can overshoot their range
    area           the mean of a window, as in `adaptive_avg_pool`
    =============  ============================================================================

    Every mode works on one, two or three axes. PyTorch's "bilinear" and "trilinear" are "linear"
    here, and its "bicubic" is "cubic".

    Parameters
    ----------
    x : array, shape (N, C, *spatial)
        The two nearest modes also take integers and bool, such as a map of labels.
    size : int, or one per spatial axis
    scale : float, or one per spatial axis
        In place of `size`, which is then ``floor(n * scale)``. It is PyTorch's ``scale_factor``.
    mode : str
    align_corners : bool
        For "linear" and "cubic": read at ``o * (n - 1) / (m - 1)``, so that the corner cells are
        kept. With `antialias` it only makes r that ratio, as in PyTorch.
    antialias : bool
        For "linear" and "cubic": where an axis shrinks, widen the filter r times, so that every
        input counts. This is how Pillow resizes photos. The cubic is then Pillow's too, with
        a = -0.5 in place of -0.75.
    layout, out
        As for `conv`.

    Examples
    --------
    >>> dnn.resize(np.array([[[0, 4]]]), 4)
    array([[[0, 0, 4, 4]]])
    >>> dnn.resize(np.array([[[0.0, 4.0]]]), scale=2, mode="linear")
    array([[[0., 1., 3., 4.]]])
    >>> dnn.resize(np.array([[[0.0, 0.0, 7.0, 0.0]]]), 2, mode="linear", antialias=True)
    array([[[1., 3.]]])
    """


@op(linear=("x",))
def _adaptive_avg_pool(t: Trace, x: Tensor, *, size: Any, layout: Any) -> Rule:
    checks.floats(x=x)
    inner = Layout.parse(layout)
    return _averaged(t, x, adaptive_size(size, inner.inner("x", x.shape)[2:]), inner)


@_adaptive_avg_pool.public
def adaptive_avg_pool(
    x: A, size: AdaptiveSize, *, layout: LayoutName = "channels_first", out: A | None = None
) -> A:
    """Average `x` down to a given spatial size, whatever size it has.

    Along an axis that goes from n cells to m, output o is the mean of the inputs from
    ``floor(o * n / m)`` up to, but not including, ``ceil((o + 1) * n / m)``. Neighbouring windows
    share a cell unless their border falls between two.

    Parameters
    ----------
    x : array, shape (N, C, *spatial)
    size : int, or one per spatial axis
        None keeps an axis as it is.
    layout, out
        As for `conv`.

    Examples
    --------
    >>> dnn.adaptive_avg_pool(np.array([[[1.0, 2.0, 4.0]]]), 2)
    array([[[1.5, 3. ]]])
    """
