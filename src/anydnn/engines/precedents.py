"""What a vendor's heuristics chose for convolutions, to be tried first on those of a like size.

Asking them takes longer than all the rest of planning, and a program whose images vary in size
would ask in every call. An answer for another size is now and then much slower, so a layer gets
one only after it has met many sizes. Only the heuristics' own answers are kept, so choices do not
drift, and the earliest that fits is taken, so a problem gets the same one each time.

Over 2,000 random pairs of like sizes on an H200, that changed the GPU's time by under 1% in the
geometric mean. One pair in 25 was over a tenth slower, the worst ten times slower, and as many were
faster.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from anydnn.arrays.view import Shape
from anydnn.engines.engine import Target
from anydnn.problems.conv import ConvPass

_CELLS, _SIDES = 1.2, 2
"""The factors by which like images may differ: in all their cells, and along each axis."""
_FEW_SIZES = 8
"""A layer with no more than these gets the heuristics' own answer for each."""
_MOST_LAYERS = 4096

_known: dict[object, dict[Shape, str]] = {}
are_ignored = ContextVar("anydnn.precedents.ignored", default=False)


@contextmanager
def ignored() -> Iterator[None]:
    """For a plan that is made to be run often, or that another process has to make again."""
    token = are_ignored.set(True)
    try:
        yield
    finally:
        are_ignored.reset(token)


def find(problem: ConvPass, target: Target) -> str | None:
    """None under `deterministic`, where nothing may depend on earlier calls, and under `tune`."""
    if target.options.deterministic or target.options.tune or are_ignored.get():
        return None
    sizes = _sizes(problem)
    known = _known.get(_layer(problem, target), {}).copy()
    if sizes in known or len(known) < _FEW_SIZES:
        return known.get(sizes)
    return next((name for other, name in known.items() if _are_alike(sizes, other)), None)


def offer(problem: ConvPass, target: Target, name: str) -> None:
    """Keep one of the heuristics' answers, unless the problem has a precedent already."""
    if len(_known) >= _MOST_LAYERS:
        clear()
    known, sizes = _known.setdefault(_layer(problem, target), {}), _sizes(problem)
    if len(known) < _FEW_SIZES or not any(_are_alike(sizes, other) for other in known.copy()):
        known.setdefault(sizes, name)


def clear() -> None:
    _known.clear()


def _layer(problem: ConvPass, target: Target) -> object:
    """All that counts but the batch and the size of the image."""
    x, w, _ = problem.roles
    epilogue = tuple(problem.tensors), getattr(problem, "activation", None)
    arithmetic = target.device, target.options.tf32, target.options.deterministic
    return type(problem), problem.geometry, w, x.order, epilogue, arithmetic


def _sizes(problem: ConvPass) -> Shape:
    batch, _, *sides = problem.roles[2].shape
    return batch, *sides


def _are_alike(one: Shape, other: Shape) -> bool:
    return _is_within(_CELLS, math.prod(one), math.prod(other)) and all(
        _is_within(_SIDES, a, b) for a, b in zip(one, other, strict=True)
    )


def _is_within(factor: float, a: int, b: int) -> bool:
    return a <= factor * b and b <= factor * a
