"""Calling an op again and again with thousands of operands, of which few change.

A plain call reads, hashes and checks every operand, which for an optimizer's step takes the host
longer than the GPU takes to run it. Here that is done once for the arrays that stay.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from anydnn.arrays import tracers
from anydnn.arrays.array import Array
from anydnn.arrays.operands import Reading
from anydnn.cuda import memory
from anydnn.engines.engine import Call, Kernel
from anydnn.errors import ArgumentError
from anydnn.graph.op import BY_FUNCTION, Arguments, current
from anydnn.problems.problem import Blend, Problem, Tensor
from anydnn.runtime.loans import Writes
from anydnn.runtime.operands import Operands
from anydnn.runtime.program import Program
from anydnn.runtime.schedule import Step
from anydnn.runtime.work import Work

_MOST_KINDS = 8


class Shortcuts:
    """For calls of ops that have no result."""

    def __init__(self) -> None:
        self._known: dict[Hashable, _Bound | None] = {}

    def call(
        self,
        function: Callable[..., None],
        kind: Hashable,
        varying: list[Any],
        arguments: Callable[[], Arguments],
    ) -> None:
        """``function(**arguments())``. Calls of one `kind` differ only in the inputs `varying`."""
        if tracers.is_transforming():
            raise ArgumentError(
                "an optimizer or an EMA cannot write in place inside JAX's transformations. Pass "
                f"it as an argument, and return what anydnn.jax.{function.__name__} gives"
            )
        try:
            reading = None if current.get() else Reading(varying, [""] * len(varying))
        except Exception:  # the plain call has the message
            reading = None
        key = reading and (kind, reading.key)
        if reading and (bound := self._known.get(key)):
            bound.run(reading)
            return
        given = arguments()
        function(**given)
        if reading and key not in self._known and len(set(map(id, varying))) == len(varying):
            if len(self._known) == _MOST_KINDS:
                del self._known[next(iter(self._known))]
            self._known[key] = _bind(function, given, varying)


def _bind(function: object, arguments: Arguments, varying: list[Any]) -> "_Bound | None":
    """None unless the other operands keep their addresses and need no ordering of streams."""
    op = BY_FUNCTION[function]
    reading = op.read(arguments)
    slots = {id(a): slot for slot, a in enumerate(a for a in reading.arrays if a is not None)}
    changing = [slots[id(array)] for array in varying]
    fixed = sorted(set(range(len(reading.holders))) - set(changing))
    arrays = [reading.holders[slot] for slot in fixed]
    are_ours = all(type(a) is Array and isinstance(a._owner, memory.Own) for a in arrays)
    if (are_ours and len({a.stream for a in arrays}) == 1) or all(
        type(a) is np.ndarray and id(a) in slots for a in arrays
    ):
        return _Bound(op.planned(arguments, reading, Blend.NONE).program, reading, changing, fixed)
    return None


@dataclass(frozen=True)
class _Inner(Problem):
    read: tuple[Tensor, ...]

    outputs = ()


class _Bound:
    """A program as the one step of another, whose operands are only those that change.

    The first fixed operand is among them too, since its stream takes the launches.
    """

    def __init__(
        self, inner: Program, reading: Reading, changing: list[int], fixed: list[int]
    ) -> None:
        self._guard, schedule = inner.guard, inner.schedule
        self._holders = [reading.holders[slot] for slot in fixed]
        self._pointers = [reading.pointers[slot] for slot in fixed]
        named, libraries = list(inner.operands.tensors.items()), inner.operands.libraries
        outer = [fixed[0], *changing]
        has_scratch = bool(schedule.scratch_size)
        order = [*fixed, *outer, *[len(named)] * has_scratch]
        sources = {slot: index for index, slot in enumerate(order)}
        self._arranged = itemgetter(*(sources[slot] for slot in range(len(sources))))
        """From the fixed addresses, then the outer program's, to the inner one's."""

        slots = set(inner.guard.slots)
        written = [(i, *named[s], libraries[s]) for i, s in enumerate(fixed) if s in slots]
        writes = Writes(written)
        spans = sorted(np.add(self._pointers[i], t.extent).tolist() for i, _, t, _ in written)
        starts, stops = np.transpose(spans)
        self._starts = np.append(starts, np.iinfo(np.int64).max)
        self._stops = np.maximum.accumulate(stops)
        self._extents = np.transpose([named[slot][1].extent for slot in changing])

        tensors = dict(named[slot] for slot in outer)
        live = [index for index, slot in enumerate(outer) if slot in inner.operands.live]
        operands = Operands(tensors, [libraries[slot] for slot in outer], inner.device, 0, live)
        holders, addresses, arranged = self._holders, self._pointers, self._arranged

        def launch(pointers: Sequence[int], call: Call) -> None:
            """It does not refer to `self`, as a cycle would keep the arrays until a collection."""
            writes.announce(holders, addresses)
            schedule.launch(arranged((*addresses, *pointers)), call)

        kernel = Kernel(launch, schedule.scratch_size)
        step = Step(_Inner(tuple(tensors.values())), kernel)
        self._outer = Program(Work(), operands, libraries[fixed[0]], lambda _: ("", [step]))

    def run(self, varying: Reading) -> None:
        pointers = [self._pointers[0], *varying.pointers]
        lows, highs = self._extents + varying.pointers
        if (self._starts[self._stops.searchsorted(lows, "right")] < highs).any():
            self._guard.refuse_overlap(self._arranged((*self._pointers, *pointers, 0)))
        self._outer.run([self._holders[0], *varying.holders], pointers, 1.0, 0.0)
