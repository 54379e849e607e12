"""The spatial transformer: a grid of points, and an image sampled at them.

A grid has shape (N, H, W, 2) or (N, D, H, W, 3). Its last axis holds x, along the width, then y and
any z. Each runs from -1 to 1 across the image: between its outer edges, or with `align_corners`
between its outer cells' centres. The grid of a 16-bit image may be float32.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from anydnn.arrays import dtypes
from anydnn.problems.elementwise import Copy
from anydnn.problems.problem import Problem, Tensor

TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
"""The cells that each mode reads along an axis."""
PADDINGS = ("zeros", "replicate", "reflect")


class Sampling(NamedTuple):
    """How an image is read between its cells, and outside them.

    The nearest of two cells is the even one. A cubic is Keys's, with a = -0.75. "reflect" mirrors
    at coordinates -1 and 1, and takes an infinite one for NaN. Where "replicate" or "reflect" holds
    a linear point to an outer cell's centre, or it lies just there, its slope is 0.
    """

    taps: int
    padding: str
    align_corners: bool


def span(size: int, align_corners: bool) -> int:
    """The cells between coordinates -1 and 1."""
    return size - align_corners


@dataclass(frozen=True)
class AffineGrid(Problem):
    """``grid[n, h, w] = theta[n] @ (x of w, y of h, 1)``, and likewise with z."""

    theta: Tensor
    grid: Tensor
    align_corners: bool

    outputs = ("grid",)


@dataclass(frozen=True)
class AffineGridBackward(Problem):
    """What each row of the grid adds to theta's gradient: (N, H, 2, 3) or (N, D, H, 3, 4)."""

    dgrid: Tensor
    shares: Tensor
    align_corners: bool

    outputs = ("shares",)


@dataclass(frozen=True)
class GridSample(Problem):
    """A point with a NaN coordinate gives NaN."""

    x: Tensor
    grid: Tensor
    y: Tensor
    sampling: Sampling

    outputs = ("y",)


@dataclass(frozen=True)
class GridSampleBackwardData(Problem):
    """A point with a NaN coordinate adds nothing."""

    dy: Tensor
    grid: Tensor
    dx: Tensor
    sampling: Sampling

    outputs = ("dx",)

    def unfused(self) -> list[Problem] | None:
        return _with_wide_sums(self)

    def when_empty(self) -> None:
        return None


@dataclass(frozen=True)
class GridSampleBackwardGrid(Problem):
    """A point with a NaN coordinate gives NaN for all of them. There are two taps or more."""

    dy: Tensor
    x: Tensor
    grid: Tensor
    dgrid: Tensor
    sampling: Sampling

    outputs = ("dgrid",)


@dataclass(frozen=True)
class GridSampleBackward(Problem):
    """Both gradients in one pass. `x` and `dx` are packed in one order."""

    dy: Tensor
    x: Tensor
    grid: Tensor
    dx: Tensor
    dgrid: Tensor
    sampling: Sampling

    outputs = ("dx", "dgrid")

    def unfused(self) -> list[Problem] | None:
        return _with_wide_sums(self)


def _with_wide_sums(problem: GridSampleBackwardData | GridSampleBackward) -> list[Problem] | None:
    """For an engine that adds up in `dx` itself, which 16 bits are too few for."""
    if problem.dx.dtype.itemsize > 2:
        return None
    wide = problem.dx.like(dtype=dtypes.FLOAT32)
    return [replace(problem, dx=wide), Copy(wide, problem.dx)]
