"""Filters of plain arrays: a weighted sum, a mean or an extreme of the window around each cell."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from anydnn.arrays.dtypes import DType
from anydnn.arrays.view import Shape
from anydnn.problems.problem import Problem, Tensor
from anydnn.problems.window import Padding

EXTREMES = ("max", "min")
MOST_HOST_BYTES = 3072
"""Larger weights are on the device. These few can travel with a launch."""
NUDGES = {"float32": (2.0**-22, 0.0), "float64": (2.0**-50, 2.0**-24)}
"""A weighted sum that should be whole may fall just short of that. So before it is truncated to
an integer, it moves away from zero by this share of itself and by this much more."""


class Stage(NamedTuple):
    """Output ``o`` and tap ``k`` meet input ``o + k - before`` on each axis.

    Inputs beyond the ends follow one of `pad.MODES`, with the filter's `cval` for "zeros".
    """

    kind: str
    """"sum" has weights and "mean" has none. "max" and "min" may have a footprint for weights."""
    size: Shape
    before: Shape
    mode: str

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def padding(self) -> Padding:
        """That which makes the result as large as the input."""
        return tuple((b, k - 1 - b) for k, b in zip(self.size, self.before, strict=True))

    def axes(self, x: Tensor, y: Tensor) -> list[int]:
        """Those along which it does more than copy."""
        sizes = zip(self.size, self.before, x.shape, y.shape, strict=True)
        return [axis for axis, (k, before, n, m) in enumerate(sizes) if k > 1 or before or n != m]


@dataclass(frozen=True)
class Filter(Problem):
    """The `stages` in turn. Each works along at most three axes, and if it has no weights, one.

    A tap whose weight is 0 is left out, so it spreads no NaN. In an extreme, NaN always wins.
    `x` and `y` have any dtypes, but `y` is complex if `arithmetic` is, and only then.
    If `y` holds integers or bool, each stage's result is
    truncated and wraps around. Only a single stage may give `y` another shape than `x`.
    """

    x: Tensor
    ws: tuple[Tensor | None, ...]
    """For each stage, in the shape of its window."""
    y: Tensor
    stages: tuple[Stage, ...]
    cval: complex
    arithmetic: DType
    nonzeros: int | None = None
    """About how many of a single stage's weights are not 0, if that is known."""

    outputs = ("y",)
    is_complex = False
    """Its engines take complex numbers themselves."""

    @property
    def work(self) -> int:
        """The products for each cell."""
        sums = (stage.taps for stage in self.stages if stage.kind == "sum")
        return self.nonzeros or max(sums, default=0)

    @property
    def commutes(self) -> bool:
        """Whether the order of the stages changes nothing but the rounding of floats."""
        if self.stages[0].kind in EXTREMES and self.x.dtype == self.y.dtype:
            return True
        return self.y.dtype.kind not in "biu" and not self.cval

    @property
    def between(self) -> DType:
        """The dtype of the results between two stages."""
        return self.y.dtype if self.y.dtype.kind in "biu" else self.arithmetic

    def unfused(self) -> list[Problem] | None:
        """A filter for each stage."""
        between = [self.y.like(dtype=self.between) for _ in self.stages[1:]]
        links = zip([self.x, *between], self.ws, [*between, self.y], self.stages, strict=True)
        alone = (replace(self, x=x, ws=(w,), y=y, stages=(stage,)) for x, w, y, stage in links)
        return list(alone) if between else None


@dataclass(frozen=True)
class FilterRepair(Problem):
    """A `Filter` of one weighted sum, given an `estimate` that is right wherever it is finite.

    A convolution gives such an estimate: there a tap of 0 does spread NaN.
    """

    x: Tensor
    w: Tensor
    estimate: Tensor
    y: Tensor
    stage: Stage
    cval: complex

    outputs = ("y",)
    is_complex = False


@dataclass(frozen=True)
class ExtremeBackward(Problem):
    """Each element of `dy` goes to the first tap that holds the extreme of its window.

    `dx` is the gradient of the input with the stage's `padding`.
    """

    x: Tensor
    w: Tensor | None
    dy: Tensor
    dx: Tensor
    winners: Tensor
    """int32, in the shape of `dy`."""
    stage: Stage
    cval: complex

    outputs = ("dx", "winners")
    private = ("winners",)
