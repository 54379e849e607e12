"""What an engine gives the planner, and how it signs up for a kind of problem."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple, TypeVar

from anydnn.arrays.view import Shape
from anydnn.cuda.device import Device
from anydnn.problems.problem import Problem, Tensor
from anydnn.settings import Options


class Target(NamedTuple):
    """Where, and under which options, a problem is to run."""

    device: Device
    options: Options


ANY_LENGTH = range(2, 1 << 28)
"""Those of `Extents`. A length of 1 would broadcast."""


class Extents(NamedTuple):
    """The true length and strides of a problem's `growing` tensors, whatever was planned."""

    length: int
    strides: Mapping[str, Shape]
    """A tensor may have more leading axes, and on an axis of size 1 any stride may be given."""

    def of(self, name: str, planned: Tensor, axis: int) -> Tensor:
        shape, given = list(planned.shape), self.strides[name]
        shape[axis] = self.length if shape[axis] > 1 else 1
        strides = tuple(given[a] if n > 1 else 0 for a, n in enumerate(shape, -len(shape)))
        return replace(planned, shape=tuple(shape), strides=strides)


class Call(NamedTuple):
    """What changes from one launch to the next, apart from addresses."""

    stream: int
    alpha: float
    beta: float
    extents: Extents | None = None


LaunchFunction = Callable[[Sequence[int], Call], None]
"""Takes the addresses of the problem's tensors, then of the workspace if it asked for one."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """A way to solve one problem, ready to launch from any thread. It allocates no GPU memory."""

    launch: LaunchFunction
    workspace_size: int = 0
    takes_extents: bool = False
    """Whether it honours `Call.extents`, whose strides are aligned as the planned ones, and are 0
    or 1 where those are."""


class Rank(IntEnum):
    """When a candidate is taken without tuning. Tuning times all but the last rank."""

    FIRST = 0
    """Known to beat the vendor's library on this problem."""
    USUAL = 1
    SECOND = 2
    """Only if no adapted form of the problem has a usual one: it is slow to build, for example."""
    LAST = 3
    """General and slow, for what nothing else runs."""


@dataclass(frozen=True)
class Candidate:
    name: str
    """Unique for the problem within its family, and the same in every process."""
    build: Callable[[], Kernel]
    """May still decline, by raising `UnsupportedError`."""
    rank: Rank = Rank.USUAL


@dataclass(frozen=True)
class Engine:
    """One family's candidates for one kind of problem."""

    family: str
    offer: Callable[[Any, Target], Iterable[Candidate]]
    """Gives them best first, or declines with a reason by raising `UnsupportedError`."""
    rank: Rank
    """The best rank that it gives, so that it need not be asked until that rank's turn."""
    blends: bool
    """Whether it honours `Tensor.blend` on outputs. The others are not shown such problems."""
    mixes: bool
    """Whether it takes tensors that have `Tensor.widens`, which the others are not shown."""
    tries_forms: bool
    """Whether an adapted form may beat one that it has taken, and so is worth timing."""
    leads: bool = False
    """Whether it is asked before all others, whatever their family and the form that they get."""
    sees_forms: bool = True
    """Whether it is shown adapted forms. It is not if a copy would take more than it saves."""


ENGINES: defaultdict[type[Problem], list[Engine]] = defaultdict(list)
NOTES: defaultdict[type[Problem], dict[str, Callable[..., Any]]] = defaultdict(dict)
"""By family, the functions that `notes` has registered."""

Offer = TypeVar("Offer", bound=Callable[[Any, Target], Iterable[Candidate]])
Build = TypeVar("Build", bound=Callable[[Any, Target], Kernel])
Notes = TypeVar("Notes", bound=Callable[[Any, Target, Any], Problem])


def offers(
    *kinds: type[Problem],
    rank: Rank = Rank.USUAL,
    blends: bool = False,
    mixes: bool = False,
    tries_forms: bool = False,
    leads: bool = False,
    sees_forms: bool = True,
) -> Callable[[Offer], Offer]:
    """Register a function that lists candidates. Its family is the folder that it is in.

    An engine never sees an empty tensor.
    """

    def register(offer: Offer) -> Offer:
        family = _family(offer)
        for kind in kinds:
            traits = blends, mixes, tries_forms, leads, sees_forms
            ENGINES[kind].append(Engine(family, offer, rank, *traits))
        return offer

    return register


def solves(
    *kinds: type[Problem],
    name: str,
    rank: Rank = Rank.USUAL,
    blends: bool = False,
    mixes: bool = False,
) -> Callable[[Build], Build]:
    """Register a function that builds the kernel of a single candidate, or declines."""

    def register(build: Build) -> Build:
        def offer(problem: Problem, target: Target) -> list[Candidate]:
            return [Candidate(name, partial(build, problem, target), rank)]

        offer.__module__ = build.__module__
        offers(*kinds, rank=rank, blends=blends, mixes=mixes)(offer)
        return build

    return register


def notes(*kinds: type[Problem]) -> Callable[[Notes], Notes]:
    """Register a function that gives a forward pass the notes that its family wants saved.

    It returns the problem with other fields, and any new tensor lasts until the backward pass.
    Its third argument is the candidate that won both passes as one problem, if the op states that.
    The problem is the op's own, before any adapter.
    """

    def register(function: Notes) -> Notes:
        for kind in kinds:
            NOTES[kind][_family(function)] = function
        return function

    return register


def _family(function: Callable[..., Any]) -> str:
    return function.__module__.split(".")[2]
