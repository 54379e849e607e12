"""Padding of the spatial axes."""

from dataclasses import dataclass

from anydnn.arrays.view import Shape
from anydnn.errors import ArgumentError
from anydnn.problems import checks
from anydnn.problems.problem import Problem, Tensor
from anydnn.problems.window import Padding

MODES = ("zeros", "reflect", "symmetric", "replicate", "circular")
"""For ``a b c``, two cells before are ``0 0``, ``c b``, ``b a``, ``a a`` and ``b c``. Padding that
is wider than the input goes on with the same period, as ``numpy.pad`` does."""


def parse_mode(name: str, mode: object, spatial: Shape, padding: Padding) -> str:
    """The mode, which is "zeros" where nothing is padded."""
    mode = checks.choice(name, mode, MODES)
    padded_sizes = [n for n, pair in zip(spatial, padding, strict=True) if any(pair)]
    if mode != "zeros" and 0 in padded_sizes:
        raise ArgumentError(f"{name} {mode!r} has nothing to copy from an empty axis; use 'zeros'")
    return mode if padded_sizes else "zeros"


@dataclass(frozen=True)
class Pad(Problem):
    x: Tensor
    y: Tensor
    padding: Padding
    mode: str

    outputs = ("y",)


@dataclass(frozen=True)
class PadBackward(Problem):
    """Each element of `dx` is the sum of the elements of `dy` that were copied from it."""

    dy: Tensor
    dx: Tensor
    padding: Padding
    mode: str

    outputs = ("dx",)
