"""Calling an op again and again with thousands of operands, of which few change.

A plain call reads, hashes and checks every operand, which for an optimizer's step takes the host
longer than the GPU takes to run it. Here that is done once for the arrays that stay.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from anydnn.arrays import dtypes, tracers
from anydnn.arrays.array import Array
from anydnn.arrays.host import LiveData
from anydnn.arrays.operands import Reading
from anydnn.arrays.view import View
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
_KEPT_SCRATCH = 1 << 20
"""The most bytes of scratch that are kept between calls, which saves allocating them."""


class Shortcuts:
    """For calls of ops that have no result."""

    def __init__(self) -> None:
        self._known: deque[tuple[object, _Bound | None]] = deque(maxlen=_MOST_KINDS)
        """Not a dict, as hashing a key would take longer than comparing it."""

    def call(
        self,
        function: Callable[..., None],
        kind: object,
        varying: list[Any],
        arguments: Callable[[], Arguments],
    ) -> None:
        """``function(**arguments())``. Calls of one `kind` differ only in the inputs `varying`.

        The `LiveData` of the first is drawn again for the others.
        """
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
        found = [bound for known, bound in self._known if known == key]
        if reading and found and found[0]:
            found[0].run(reading)
            return
        function(**(given := arguments()))
        if reading and not found and len(set(map(id, varying))) == len(varying):
            self._known.appendleft((key, _bind(function, given, varying)))


def _bind(function: object, arguments: Arguments, varying: list[Any]) -> "_Bound | None":
    """None unless the other operands keep their addresses and need no ordering of streams."""
    op = BY_FUNCTION[function]
    reading = op.read(arguments)
    arrays = [array for array in reading.arrays if array is not None]
    slots = {id(array): slot for slot, array in enumerate(arrays)}
    changing = [slots[id(array)] for array in varying]
    fixed = sorted(set(range(len(arrays))) - set(changing))
    if not all(_stays(arrays[slot], reading.holders[slot]) for slot in fixed):
        return None
    return _Bound(op.planned(arguments, reading, Blend.NONE).program, reading, changing, fixed)


def _stays(array: Any, holder: Any) -> bool:
    if type(array) is Array:
        return isinstance(array._owner, memory.Own) and not array.stream
    return array is holder and type(array) in (np.ndarray, LiveData)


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
        schedule, device = inner.schedule, inner.device
        named, libraries = list(inner.operands.tensors.items()), inner.operands.libraries
        holders = [reading.holders[slot] for slot in fixed]
        addresses = [reading.pointers[slot] for slot in fixed]
        live = [reading.holders[slot] for slot in inner.operands.live]
        slots = set(inner.guard.slots)
        written = [(i, *named[s], libraries[s]) for i, s in enumerate(fixed) if s in slots]
        writes, outer, size = Writes(written), [fixed[0], *changing], schedule.scratch_size
        order = [*fixed, *outer, len(named)]
        if size <= _KEPT_SCRATCH:
            with device.active():
                scratch, address = libraries[fixed[0]].allocator(_bytes(size), device)(0)
            holders, addresses = [*holders, scratch], [*addresses, address]
            order, size = [*fixed, len(named), *outer], 0
        sources = {slot: index for index, slot in enumerate(order)}
        arranged = itemgetter(*(sources[slot] for slot in range(len(sources))))

        def launch(pointers: Sequence[int], call: Call) -> None:
            """It does not refer to `self`, as a cycle would keep the arrays until a collection."""
            for data in live:
                data.values[:] = data.draw()
            writes.announce(holders, addresses)
            schedule.launch(arranged((*addresses, *pointers)), call)

        tensors = dict(named[slot] for slot in outer)
        operands = Operands(tensors, [libraries[slot] for slot in outer], device, 0, [])
        step = Step(_Inner(tuple(tensors.values())), Kernel(launch, size))
        self._outer = Program(Work(), operands, libraries[fixed[0]], lambda _: ("", [step]))
        self._lead = holders[0]
        self._guard, self._addresses, self._arranged = inner.guard, addresses, arranged
        spans = sorted(np.add(addresses[i], t.extent).tolist() for i, _, t, _ in written)
        starts, stops = np.transpose(spans)
        self._starts = np.append(starts, np.iinfo(np.int64).max)
        self._stops = np.maximum.accumulate(stops)
        self._extents = np.transpose([named[slot][1].extent for slot in changing])
        self._apart: list[int] = []
        """The varying addresses that last met nothing that is written."""

    def run(self, varying: Reading) -> None:
        pointers = [self._addresses[0], *varying.pointers]
        if varying.pointers != self._apart:
            lows, highs = self._extents + varying.pointers
            if np.count_nonzero(self._starts[self._stops.searchsorted(lows, "right")] < highs):
                self._guard.refuse_overlap(self._arranged((*self._addresses, *pointers, 0)))
            self._apart = varying.pointers
        self._outer.run([self._lead, *varying.holders], pointers, 1.0, 0.0)


def _bytes(count: int) -> View:
    return View((max(count, 1),), (1,), dtypes.UINT8)
