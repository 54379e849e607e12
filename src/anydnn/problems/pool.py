"""Pooling."""

import math
from dataclasses import dataclass
from typing import Any

from anydnn.arrays import dtypes
from anydnn.arrays.view import Shape
from anydnn.errors import ArgumentError
from anydnn.problems import checks
from anydnn.problems.problem import Problem, Tensor
from anydnn.problems.window import Window


def parse(
    x_shape: Shape, window: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any
) -> tuple[Window, Shape]:
    """The window and the shape of the result."""
    spatial = x_shape[2:]
    size = checks.integers("window", window, len(spatial), 1)
    parsed = Window.parse(size, spatial, size if stride is None else stride, dilation, padding)
    if 0 in spatial:
        raise ArgumentError(f"x has spatial size {spatial}, so a window would hold nothing")
    if any(max(pair) >= extent for pair, extent in zip(parsed.padding, parsed.extent, strict=True)):
        raise ArgumentError(
            f"padding must be less than the window, which covers {parsed.extent}; got {padding!r}"
        )
    if math.prod(size) >= 1 << 31:
        raise ArgumentError(f"window must have fewer than 2**31 cells; got {size}")
    counts = parsed.fitted("window", spatial, checks.flag("ceil_mode", ceil_mode))
    return parsed, (*x_shape[:2], *counts)


def tap_dtype(window: Window) -> dtypes.DType:
    """The smallest type that can number the taps of `window`."""
    return dtypes.UINT8 if math.prod(window.size) <= 256 else dtypes.INT32


@dataclass(frozen=True)
class MaxPool(Problem):
    """Padding takes no part. A window that dilation keeps off the input altogether gives -inf,
    or the least value if the data are integers or bool.

    `taps`, shaped as `y`, records which tap won, counted in row-major order: the last NaN, or
    else the first of the largest. For a window with no input it may be any tap. `indices` has the
    winner's row-major place among the spatial cells of `x`, or -1 for such a window.
    """

    x: Tensor
    y: Tensor
    taps: Tensor | None
    window: Window
    indices: Tensor | None = None

    outputs = ("y", "taps", "indices")


@dataclass(frozen=True)
class MaxPoolBackward(Problem):
    dy: Tensor
    taps: Tensor
    dx: Tensor
    window: Window

    outputs = ("dx",)


@dataclass(frozen=True)
class AdaptiveMaxPool(Problem):
    """Over the windows of ``Stretch.of(n, m, "area")``. The winner is as in `MaxPool`, and so are
    the `indices`, which may also be int32."""

    x: Tensor
    y: Tensor
    indices: Tensor | None

    outputs = ("y", "indices")


@dataclass(frozen=True)
class AdaptiveMaxPoolBackward(Problem):
    dy: Tensor
    indices: Tensor
    dx: Tensor

    outputs = ("dx",)


@dataclass(frozen=True)
class AvgPool(Problem):
    """The divisor counts the cells in the input, and with `count_padding` those in the padding.

    It never counts cells beyond the padding, which ceil mode reaches. There is no dilation.
    """

    x: Tensor
    y: Tensor
    window: Window
    count_padding: bool

    outputs = ("y",)


@dataclass(frozen=True)
class AvgPoolBackward(Problem):
    dy: Tensor
    dx: Tensor
    window: Window
    count_padding: bool

    outputs = ("dx",)


Pool = MaxPool | MaxPoolBackward | AvgPool | AvgPoolBackward


def ends(problem: Pool) -> tuple[Tensor, Tensor]:
    """The pool's input and output, or in a backward pass their gradients."""
    if isinstance(problem, MaxPool | AvgPool):
        return problem.x, problem.y
    return problem.dx, problem.dy
