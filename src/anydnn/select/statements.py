"""The choices that have to be made while an op is traced, because they change what it saves.

An op may have several statements, each a list of tasks. And what a forward pass leaves for its
backward pass, its *notes*, may be up to the engine, which then has to run both passes.
"""

from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from anydnn import engines
from anydnn.cuda.device import Device
from anydnn.engines.engine import NOTES, Rank, Target
from anydnn.problems.problem import Problem
from anydnn.runtime.work import Task
from anydnn.select import adapters, choice
from anydnn.select.routes import Search

P = TypeVar("P", bound=Problem)


class Paired(NamedTuple, Generic[P]):
    """A forward pass that a backward pass will follow."""

    problem: P
    """With the notes that its engine wants."""
    engine: str | None = None
    """The family or route that has to run it. That family also has to run the backward pass."""
    settled: choice.Settled | None = None


def order(statements: Sequence[Sequence[Task]], device: Device) -> list[int]:
    """The indices of the statements that are worth trying, best first. Nothing is built.

    One whose main tasks all have a route of the first rank goes before the others.
    """
    mains = [_mains(tasks, device) for tasks in statements]
    served = [
        index
        for index, stated in enumerate(mains)
        if all(engines.allowed(type(problem), target) for problem, target in stated)
    ]
    return sorted(served, key=lambda i: not all(_is_first(*main) for main in mains[i])) or [0]


def settle(tasks: Iterable[Task], device: Device) -> list[choice.Settled]:
    """Build the main tasks, or raise `UnsupportedError`."""
    return [choice.settle(problem, target) for problem, target in _mains(tasks, device)]


def pair(forward: P, both: Problem | None, target: Target) -> Paired[P]:
    """Find who runs `forward` and its backward pass, and what notes they want.

    `both` is the two passes as one problem. Without it, a kernel is built only where notes are
    private to a family, and that family is not forced.
    """
    if adapters.without_empty(forward) is not None:
        return Paired(forward)
    kind, forced = type(forward), target.options.engine
    if both:
        with target.device.active():
            family, _, route = choice.choose(both, target).name.partition(":")
            noted = NOTES[kind][family](forward, target, route.partition("+")[0])
        return Paired(noted, forced or family)
    for engine in engines.allowed(kind, target):
        if notes := NOTES[kind].get(engine.family):
            return Paired(notes(forward, target, None), forced or engine.family)
    if forced or not forward.among(forward.private):
        return Paired(forward, forced)
    settled = choice.settle(forward, target)
    return Paired(forward, settled.choice.name, settled)


def _mains(tasks: Iterable[Task], device: Device) -> list[tuple[Problem, Target]]:
    return [(task.problem, Target(device, task.options)) for task in tasks if task.is_main]


def _is_first(problem: Problem, target: Target) -> bool:
    if problem.is_complex:
        problem = choice.real_form(problem).main
    if all(engine.rank > Rank.FIRST for engine in engines.allowed(type(problem), target)):
        return False
    with target.device.active():
        return any(Search(problem, target).routes(Rank.FIRST))
