"""From each function's arguments to the stages of its filter, and their weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermeval

from anydnn.arrays.dtypes import DType
from anydnn.arrays.view import Shape
from anydnn.errors import ArgumentError, DTypeError
from anydnn.ndimage import _arguments
from anydnn.ndimage._arguments import each
from anydnn.ops.filter import Terms
from anydnn.problems import checks

_DIFFERENCE, _SECOND_DIFFERENCE = (-1.0, 0.0, 1.0), (1.0, -2.0, 1.0)
_LEAST_SIGMA = 1e-15
_Line = tuple[int, Any, str]
"""An axis, the weights along it, and our name for its mode."""


class Given(NamedTuple):
    """What is known of a call's arrays."""

    ndim: int
    result: DType
    window: Shape | None
    """The shape of the weights or the footprint."""
    values: np.ndarray | None
    """Theirs, if they are on the host."""


class Design(NamedTuple):
    terms: Terms
    values: np.ndarray | None = None
    flip: bool = False
    may_transform: bool = False
    """A Gaussian may not: it would turn exact zeros into small numbers of either sign."""


def weighted(given: Given, axes: Any, origin: Any, mode: Any, flip: bool) -> Design:
    if given.window is None:
        raise DTypeError("weights must be an array or nested lists of numbers; got None")
    stage = _arguments.window("sum", "weights", given.window, given.ndim, axes, origin, mode, flip)
    return Design(((stage,),), given.values, flip, may_transform=True)


def weighted_line(given: Given, axis: Any, origin: Any, mode: Any, flip: bool) -> Design:
    return weighted(given, _arguments.axis(axis, given.ndim), origin, mode, flip)


def gaussian(given: Given, axes: Any, *arguments: Any) -> Design:
    return _separable(given, [_gaussians(_arguments.axes(axes, given.ndim), *arguments)])


def gaussian_line(
    given: Given, axis: Any, sigma: Any, order: Any, mode: Any, *reach: Any
) -> Design:
    if (width := checks.number("sigma", sigma)) <= 0:
        raise ArgumentError(f"sigma must be positive; got {sigma!r}")
    line = _arguments.axis(axis, given.ndim), _bell(width, order, *reach), _arguments.mode(mode)
    return _separable(given, [[line]])


def gaussian_laplace(given: Given, axes: Any, sigma: Any, mode: Any, *reach: Any) -> Design:
    every, along = range(given.ndim), _arguments.axes(axes, given.ndim)
    sigmas = each("sigma", sigma, len(along))
    if len(along) < given.ndim:
        sigmas = tuple(sigmas[along.index(a)] if a in along else 0 for a in every)
    terms = [
        _gaussians(every, sigmas, tuple(2 * (a == axis) for a in every), name, *reach)
        or [(axis, (1.0,), "zeros")]
        for axis, name in zip(along, each("mode", mode, len(along)), strict=True)
    ]
    return _separable(given, terms)


def laplace(given: Given, axes: Any, mode: Any) -> Design:
    """One star where that gives the same. With bool, a sum of the terms is their "or"."""
    along = _arguments.axes(axes, given.ndim)
    rank, modes = len(along), _arguments.modes(mode, len(along))
    if len(set(modes)) != 1 or rank > _arguments.MOST_AXES or given.result.kind == "b":
        lines = zip(along, [_SECOND_DIFFERENCE] * rank, modes, strict=True)
        return _separable(given, [[line] for line in lines])
    star = np.zeros((3,) * rank)
    for axis in range(rank):
        star[(1,) * axis + (slice(None),) + (1,) * (rank - axis - 1)] += _SECOND_DIFFERENCE
    stage = _arguments.stage("sum", given.ndim, along, star.shape, (0,) * rank, modes[0])
    return Design(((stage,),), star)


def edges(given: Given, axis: Any, mode: Any, middle: int) -> Design:
    along, modes = _arguments.axis(axis, given.ndim), _arguments.modes(mode, given.ndim)
    others = [(a, (1, middle, 1), modes[a]) for a in range(given.ndim) if a != along]
    return _separable(given, [[(along, _DIFFERENCE, modes[along]), *others]])


def box(given: Given, kind: str, axes: Any, size: Any, origin: Any, mode: Any) -> Design:
    """SciPy cuts a fraction off a size, and leaves an axis alone whose size is below 2."""
    along = _arguments.axes(axes, given.ndim)
    sizes = [int(checks.number("size", item)) for item in each("size", size, len(along))]
    origins, modes = each("origin", origin, len(along)), _arguments.modes(mode, len(along))
    stages = [
        _arguments.stage(kind, given.ndim, [axis], [taps], [shift], name)
        for axis, taps, shift, name in zip(along, sizes, origins, modes, strict=True)
        if taps > 1
    ]
    return Design((tuple(stages),))


def extreme(given: Given, kind: str, axes: Any, size: Any, origin: Any, mode: Any) -> Design:
    if given.result.kind == "c":
        raise DTypeError("input and output must be real, since complex numbers have no order")
    if given.values is None:
        if size is None:
            raise ArgumentError("needs size or footprint")
        return box(given, kind, axes, size, origin, mode)
    mask = given.values.astype(bool)
    if not mask.any():
        raise ArgumentError("footprint must have a true cell")
    if mask.all():
        return box(given, kind, axes, mask.shape, origin, mode)
    stage = _arguments.window(kind, "footprint", mask.shape, given.ndim, axes, origin, mode)
    return Design(((stage,),), mask)


def _gaussians(
    along: Sequence[int], sigma: Any, order: Any, mode: Any, truncate: Any, radius: Any
) -> list[_Line]:
    count = len(along)
    widths = [checks.number("sigma", item) for item in each("sigma", sigma, count)]
    orders, radii = each("order", order, count), each("radius", radius, count)
    axes = zip(along, widths, orders, radii, _arguments.modes(mode, count), strict=True)
    return [
        (axis, _bell(width, derivative, truncate, reach), name)
        for axis, width, derivative, reach, name in axes
        if width > _LEAST_SIGMA
    ]


def _bell(sigma: float, order: Any, truncate: Any, radius: Any) -> np.ndarray:
    """The weights of a correlation. They sum to 1 before they are differentiated."""
    if radius is None:
        radius = int(checks.number("truncate", truncate) * sigma + 0.5)
    order, radius = checks.integer("order", order, 0), checks.integer("radius", radius, 0)
    z = np.arange(-radius, radius + 1) / sigma
    weights: np.ndarray = np.exp(-0.5 * z * z)
    weights /= weights.sum()
    return weights * hermeval(z, [0] * order + [1]) / sigma**order if order else weights


def _separable(given: Given, terms: list[list[_Line]]) -> Design:
    rows = [weights for lines in terms for _, weights, _ in lines]
    stages = tuple(
        tuple(_arguments.stage("sum", given.ndim, [a], [len(w)], [0], name) for a, w, name in lines)
        for lines in terms
    )
    return Design(stages, np.concatenate(rows) if rows else None)
