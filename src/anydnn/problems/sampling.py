"""The spatial transformer: a grid of points, and an image sampled at them.

A grid has shape (N, H, W, 2). Its last axis holds x, along the width, and then y, each from -1 to 1
across the image: between its outer edges, or with `align_corners` between its outer cells' centres.
"""

from dataclasses import dataclass, replace

from anydnn.arrays import dtypes
from anydnn.problems.elementwise import Copy
from anydnn.problems.problem import Problem, Tensor


def span(size: int, align_corners: bool) -> int:
    """The cells between coordinates -1 and 1."""
    return size - align_corners


@dataclass(frozen=True)
class AffineGrid(Problem):
    """``grid[n, h, w] = theta[n] @ (x of w, y of h, 1)``."""

    theta: Tensor
    grid: Tensor
    align_corners: bool

    outputs = ("grid",)


@dataclass(frozen=True)
class AffineGridBackward(Problem):
    """`shares`, of shape (N, H, 2, 3), is what each row of the grid adds to theta's gradient."""

    dgrid: Tensor
    shares: Tensor
    align_corners: bool

    outputs = ("shares",)


@dataclass(frozen=True)
class GridSample(Problem):
    """Bilinear, with zeros outside `x`. A point with a NaN coordinate gives NaN."""

    x: Tensor
    grid: Tensor
    y: Tensor
    align_corners: bool

    outputs = ("y",)


@dataclass(frozen=True)
class GridSampleBackwardData(Problem):
    """A point with a NaN coordinate adds nothing."""

    dy: Tensor
    grid: Tensor
    dx: Tensor
    align_corners: bool

    outputs = ("dx",)

    def unfused(self) -> list[Problem] | None:
        return _with_wide_sums(self)

    def when_empty(self) -> None:
        return None


@dataclass(frozen=True)
class GridSampleBackwardGrid(Problem):
    """A point with a NaN coordinate gives NaN for both."""

    dy: Tensor
    x: Tensor
    grid: Tensor
    dgrid: Tensor
    align_corners: bool

    outputs = ("dgrid",)


@dataclass(frozen=True)
class GridSampleBackward(Problem):
    """Both gradients in one pass. `x` and `dx` are packed in one order."""

    dy: Tensor
    x: Tensor
    grid: Tensor
    dx: Tensor
    dgrid: Tensor
    align_corners: bool

    outputs = ("dx", "dgrid")

    def unfused(self) -> list[Problem] | None:
        return _with_wide_sums(self)


def _with_wide_sums(problem: GridSampleBackwardData | GridSampleBackward) -> list[Problem] | None:
    """For an engine that adds up in `dx` itself, which 16 bits are too few for."""
    if problem.dx.dtype.itemsize > 2:
        return None
    wide = problem.dx.like(dtype=dtypes.FLOAT32)
    return [replace(problem, dx=wide), Copy(wide, problem.dx)]
