"""The arrays that a captured function comes by itself, such as weights."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from anydnn.arrays.operands import Opened, is_array
from anydnn.graph.nodes import Value
from anydnn.problems.problem import Tensor
from anydnn.runtime.footprints import place, share_memory
from anydnn.runtime.loans import Writes, WriteWatch
from anydnn.runtime.work import Task


class Reached:
    """They are used in place. `keepers` has each, or what it is a view of, and so keeps it alive.

    `tensors` has those on the function's device; the others are lengths on the host.
    """

    def __init__(
        self, tensors: dict[Value, Tensor], keepers: dict[Value, Any], written: set[Value]
    ) -> None:
        self._tensors, self._keepers = tensors, keepers
        self.addresses = {tensor.storage: value.address for value, tensor in tensors.items()}
        self._values = [value for value in tensors if value.view.size]
        spans = [[value.address + end for end in value.view.extent] for value in self._values]
        self._starts, self._stops = np.array(spans, np.int64).reshape(-1, 2).T
        self._is_written = np.array([value in written for value in self._values], bool)
        self._has_writes = bool(self._is_written.any())
        changed = [value for value in self._values if value in written]
        self._writes = Writes((i, "out", v.view, v.library) for i, v in enumerate(changed))
        self._written = [keepers[value] for value in changed], [v.address for v in changed]
        self.guards: list[Callable[[], bool]] = []
        self.streams: list[Callable[[], int]] = []
        """Gives each stream on which they may be used."""
        self._holders = {v: Opened.of("", a).holder for v, a in keepers.items() if is_array(a)}
        for library in dict.fromkeys(value.library for value in keepers):
            own = [value for value in keepers if value.library is library]
            if guard := library.stays([keepers[value] for value in own]):
                self.guards.append(guard)
            kinds = {}
            for value in filter(tensors.__contains__, own):
                ask = partial(library.stream, self._holders.get(value), value.device)
                kinds[ask()] = ask
            self.streams += kinds.values()

    def announce(self) -> None:
        if self._has_writes:
            self._writes.announce(*self._written)

    def overlaps(self, value: Value, pointer: int, only_written: bool) -> bool:
        if (only_written and not self._has_writes) or not value.view.size:
            return False
        low, high = value.view.extent
        meets = (self._starts < pointer + high) & (self._stops > pointer + low)
        (found,) = (meets & self._is_written if only_written else meets).nonzero()
        others = (self._values[index] for index in found)
        return any(
            share_memory(place(value.view, pointer), place(v.view, v.address)) for v in others
        )

    def watch(self, tasks: Sequence[Task]) -> WriteWatch | None:
        """Over those that these tasks read."""
        read = {tensor.storage for task in tasks for tensor in task.problem.tensors.values()}
        values = [value for value, tensor in self._tensors.items() if tensor.storage in read]
        owners = [self._keepers[value]._owner for value in values]
        return WriteWatch([place(v.view, v.address) for v in values], owners) if tasks else None
