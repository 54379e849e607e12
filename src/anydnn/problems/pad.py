"""Padding of the spatial axes."""

from dataclasses import dataclass

import numpy as np

from anydnn.arrays.view import Shape
from anydnn.errors import ArgumentError
from anydnn.problems import checks
from anydnn.problems.problem import Problem, Tensor
from anydnn.problems.window import Padding

MODES = ("zeros", "reflect", "symmetric", "replicate", "circular")
"""For ``a b c``, two cells before are ``0 0``, ``c b``, ``b a``, ``a a`` and ``b c``. Padding that
is wider than the input goes on with the same period, as ``numpy.pad`` does."""


def period_of(n: int, mode: str) -> int:
    return {"circular": n, "symmetric": 2 * n, "reflect": max(2 * n - 2, 1)}[mode]


def sources_of(positions: range, n: int, mode: str) -> np.ndarray:
    """The cell, out of `n`, that each position is a copy of."""
    cells = np.arange(positions.start, positions.stop)
    if mode == "replicate":
        return cells.clip(0, n - 1)
    period = period_of(n, mode)
    cells %= period
    return np.where(cells < n, cells, period - cells - (mode == "symmetric"))


def parse_mode(name: str, mode: object, spatial: Shape, padding: Padding) -> str:
    """The mode, which is "zeros" where nothing is padded."""
    mode = checks.choice(name, mode, MODES)
    padded_sizes = [n for n, pair in zip(spatial, padding, strict=True) if any(pair)]
    if mode != "zeros" and 0 in padded_sizes:
        raise ArgumentError(f"{name} {mode!r} has nothing to copy from an empty axis; use 'zeros'")
    return mode if padded_sizes else "zeros"


@dataclass(frozen=True)
class Pad(Problem):
    """`value` is one number, on the host or the device, which takes the place of the zeros."""

    x: Tensor
    y: Tensor
    padding: Padding
    mode: str
    value: Tensor | None = None

    outputs = ("y",)


@dataclass(frozen=True)
class PadBackward(Problem):
    """Each element of `dx` is the sum of the elements of `dy` that were copied from it."""

    dy: Tensor
    dx: Tensor
    padding: Padding
    mode: str

    outputs = ("dx",)
