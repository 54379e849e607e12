"""Resizing an image. Along each axis, an output is a weighted sum of a run of inputs."""

import math
from dataclasses import dataclass
from enum import StrEnum, auto
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from anydnn.arrays.view import Shape
from anydnn.errors import ArgumentError
from anydnn.problems import checks
from anydnn.problems.problem import Problem, Tensor


class Weighting(StrEnum):
    """The weight of an input, by its distance from the output in widths."""

    ONE = auto()
    """The run has one cell."""
    MEAN = auto()
    """The cells of a run count alike."""
    TENT = auto()
    """``1 - distance``. The edge cells also stand for those beyond them."""
    CUBIC = auto()
    """Keys' cubic with a = -0.75, and edges as for `TENT`."""
    WIDE_TENT = auto()
    """``1 - distance``, scaled so that the weights of the cells that exist add up to 1."""
    WIDE_CUBIC = auto()
    """Keys' cubic with a = -0.5, scaled likewise."""


class Stretch(NamedTuple):
    """Along one axis, output o lies at ``o * step + start``, and input i at ``i * unit``.

    An output reads the inputs that are less than `radius` away. All are integers, so no rounding
    moves an output to another cell.
    """

    inputs: int
    outputs: int
    step: int
    start: int
    unit: int
    radius: int
    width: int
    """The length in which a `Weighting` measures distances."""

    @classmethod
    def of(
        cls,
        inputs: int,
        outputs: int,
        mode: str,
        scale: float | None = None,
        align_corners: bool = False,
        antialias: bool = False,
    ) -> "Stretch":
        """With the coordinates of PyTorch's ``interpolate``."""
        ratio = Fraction(inputs, outputs)
        if align_corners and inputs > 1:
            ratio = Fraction(inputs - 1, max(outputs - 1, 1))
        elif scale is not None and _heeds_scale(inputs, outputs, mode, antialias):
            ratio = 1 / _fraction(scale, max(inputs, outputs))
        if ratio == 1 and inputs == outputs:
            return cls.kept(inputs)
        n, m = ratio.as_integer_ratio()
        step, start, unit = 2 * n, n - m, 2 * m
        if mode == "area":
            return cls(inputs, outputs, step, start, unit, n + m, unit)
        if mode.startswith("nearest"):
            # Twice as fine again, so that no output lies halfway between two inputs.
            start = 1 - unit + step * (mode == "nearest_exact")
            return cls(inputs, outputs, 2 * step, start, 2 * unit, unit, unit)
        width = max(step, unit) if antialias else unit
        if align_corners and inputs > 1 and not antialias:
            start = 0
        elif align_corners and outputs == 1:
            start, width = -m, unit
        return cls(inputs, outputs, step, start, unit, width * (1 + (mode == "cubic")), width)

    @classmethod
    def kept(cls, size: int) -> "Stretch":
        return cls(size, size, 1, 0, 1, 1, 1)

    @property
    def is_kept(self) -> bool:
        return self == self.kept(self.inputs)

    def transposed(self) -> "Stretch":
        """With inputs and outputs exchanged, as a gradient has them."""
        inputs, outputs, step, start, unit, radius, width = self
        return Stretch(outputs, inputs, unit, -start, step, radius, width)

    def span(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first input that each of `outputs` reads, and one past the last."""
        at = outputs * self.step + self.start
        first, end = (at - self.radius) // self.unit + 1, -(-(at + self.radius) // self.unit)
        return np.clip(first, 0, self.inputs), np.clip(end, 0, self.inputs)

    @property
    def most_terms(self) -> int:
        """A bound on the length of a `span`."""
        grain, inside = math.gcd(self.step, self.unit), self.radius - 1
        extent = 2 * inside - (inside - self.start) % grain - (inside + self.start) % grain
        return min(max(extent // self.unit + 1, 1), self.inputs)

    @property
    def reach(self) -> int:
        """A bound on the integers that come up."""
        longest = max(self.inputs * self.unit, self.outputs * self.step)
        return longest + abs(self.start) + 2 * (self.step + self.unit + self.radius)


def _heeds_scale(inputs: int, outputs: int, mode: str, antialias: bool) -> bool:
    """Whether a given scale sets the coordinates, or else the sizes do."""
    if mode == "area" or inputs == 1:
        return False
    return inputs != outputs or mode.startswith("nearest") or (mode == "cubic" and not antialias)


def _fraction(scale: float, size: int) -> Fraction:
    """3/5 for 0.6. The terms are small enough that places on an axis of `size` fit 63 bits."""
    largest = min(1 << 31, max((1 << 57) // size, 1))
    return Fraction(scale).limit_denominator(max(int(largest / max(scale, 1)), int(1 / scale) + 1))


def adaptive_size(size: Any, spatial: Shape) -> Shape:
    """The spatial size of an adaptive pool's result. None keeps an axis."""
    if 0 in spatial:
        raise ArgumentError(f"x has spatial size {spatial}, so a window would hold nothing")
    given = size if isinstance(size, tuple) else (size,) * len(spatial)
    if len(given) == len(spatial):
        given = tuple(n if m is None else m for n, m in zip(spatial, given, strict=True))
    return checks.integers("size", given, len(spatial), 1)


@dataclass(frozen=True)
class Resize(Problem):
    """A weight of 0 does not meet its input, so an infinity there gives no NaN.

    Under `Weighting.ONE` the data may be integers or bool.
    """

    x: Tensor
    y: Tensor
    stretches: tuple[Stretch, ...]
    weighting: Weighting

    outputs = ("y",)


@dataclass(frozen=True)
class ResizeBackward(Problem):
    dy: Tensor
    dx: Tensor
    stretches: tuple[Stretch, ...]
    weighting: Weighting

    outputs = ("dx",)
