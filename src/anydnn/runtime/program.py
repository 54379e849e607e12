"""A planned call: what it allocates, which streams it orders, and what it launches."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from anydnn.arrays import dtypes
from anydnn.arrays.array import Array
from anydnn.arrays.host import HostData
from anydnn.arrays.library import Allocator, Library
from anydnn.arrays.numpy import LIBRARY as NUMPY
from anydnn.arrays.view import View
from anydnn.cuda import streams
from anydnn.engines.engine import Call, Extents, LaunchFunction
from anydnn.errors import ArgumentError, DTypeError, OutOfMemoryError, UnsupportedError
from anydnn.runtime.loans import Writes
from anydnn.runtime.operands import Operands, WriteGuard
from anydnn.runtime.schedule import Schedule, Step
from anydnn.runtime.undo import Attempt
from anydnn.runtime.work import Work

Chooser = Callable[[int | None], tuple[str, list[Step]]]
"""From the most workspace that there is memory for, or None, to the engines' names and steps."""

_in_foreign_graphs: set[Schedule | HostData] = set()
"""Launched under the caller's own stream capture. That graph's end cannot be seen from here."""
_new_tuple = tuple.__new__
"""Half the cost of calling a named tuple's class."""


class Program:
    """Runs some work on any arrays with the cache key of those that it was made for.

    Arrays are numbered in slots: the operands, then what the work makes. `library` allocates
    those, and its stream takes the launches.
    """

    def __init__(
        self,
        work: Work,
        operands: Operands,
        library: Library,
        choose: Chooser,
        in_place: Collection[str] = (),
    ) -> None:
        self.work, self.operands, self.library, self._choose = work, operands, library, choose
        self.device = device = operands.device
        self.storages = [t.storage for t in (*operands.tensors.values(), *work.made)]
        self.result_slots = [self.storages.index(t.storage) for t in work.results.values()]
        self.made = [View(t.shape, t.strides, t.dtype) for t in work.made]
        written = work.written
        self.guard = WriteGuard(operands, written, in_place)
        named = list(operands.tensors.items())
        writes = [(slot, *named[slot], operands.libraries[slot]) for slot in self.guard.slots]
        self._writes = Writes(writes) if writes else None
        self.allocators = [(library.allocator(view, device), view.nbytes) for view in self.made]
        self._on_other_streams = [
            (slot, other)
            for slot, other in enumerate(operands.libraries)
            if device.is_gpu
            and not other.on_host
            and (other is not library or library.stream_per_array)
        ]
        self._members = {
            member: [slot for slot, other in enumerate(operands.libraries) if other is member]
            for member in operands.libraries
            if not member.on_host
        }
        self._checks = [
            ([(self.storages.index(t.storage), t) for t in seen], check)
            for seen, check in work.checks
        ]
        self._lead = operands.lead
        self._gpu_slots = slice(len(operands.libraries) if device.is_gpu else 0)
        self._may_replay = device.is_gpu and not any(own.on_host for own in operands.libraries)
        new = written.difference(tensor.storage for tensor in operands.tensors.values())
        largest = max((storage.nbytes for storage in new), default=0)
        if not device.could_hold(largest):
            raise OutOfMemoryError(largest, str(device))
        self._adopt(*choose(None))

    def __reduce__(self) -> NoReturn:
        raise DTypeError(
            "what plan, vjp and capture return cannot be pickled or copied; call them again where "
            "it is needed"
        )

    def _adopt(self, engine: str, steps: list[Step]) -> None:
        schedule = Schedule(steps, self.storages)
        scratch = View((schedule.scratch_size,), (1,), dtypes.UINT8)
        self.engine = engine
        # NumPy asks for huge pages, which spares thousands of page faults in every call.
        owner = self.library if self.device.is_gpu else NUMPY
        self._chosen = schedule, scratch.size and owner.allocator(scratch, self.device)

    @property
    def schedule(self) -> Schedule:
        return self._chosen[0]

    def run(
        self,
        holders: list[Any],
        pointers: list[int],
        alpha: float,
        beta: float,
        stream: int | None = None,
        repeats: bool = False,
        allocators: Sequence[tuple[Allocator, int]] = (),
        extents: Extents | None = None,
    ) -> int:
        """Launch, and add what is made to `holders`. `stream` defaults to the first array's.

        `repeats` says that the same addresses are likely to come again. `allocators` stand in for
        the program's own. `extents` are for kernels that take them, and exclude `repeats`.
        """
        if self._checks or self.operands.live:
            self._admit(holders, pointers, extents)
        elif self._writes:
            self.guard.check(holders, pointers)
        device = self.device
        if stream is None:
            stream = self.library.stream(holders[self._lead], device)
        entered, draws = device.enter(), None
        try:
            for allocate, size in allocators or self.allocators:
                try:
                    holder, pointer = allocate(stream)
                except self.library.memory_errors:
                    holder, pointer = self._allocate_again(allocate, size, stream)
                holders.append(holder)
                pointers.append(pointer)
            schedule, allocate_scratch = self._chosen
            if allocate_scratch:
                schedule, _scratch = self._with_scratch(pointers, stream)
            # State changes only from here on, when all the memory is there.
            if self.operands.live:
                with Attempt() as draws:
                    for slot in self.operands.live:
                        holders[slot].settle()
            if self._writes:
                self._writes.announce(holders, pointers)
            launch = schedule.repeat if repeats and self._may_replay else schedule.launch
            call = _new_tuple(Call, (stream, alpha, beta, extents))
            if stream or self._on_other_streams:
                self._launch_in_order(schedule, launch, holders, pointers, call)
            else:
                launch(pointers, call)
                if not self.library.protected.issuperset(pointers[self._gpu_slots]):
                    members = [holders[slot] for slot in self._members[self.library]]
                    self.library.protect(members, device, stream)
        except Exception:
            if draws:
                draws.undo()
            raise
        finally:
            if entered:
                device.leave()
        return stream

    def repeater(self, pointers: list[int]) -> Callable[[list[Any]], bool] | None:
        """A shorter `run` for the addresses of an unblended call that now has a CUDA graph.

        It is for the default stream, and does nothing but return False where `run` is needed.
        """
        graph = self.schedule.replays.graphs.get((*pointers, 1.0, 0.0))
        if not (graph and self._writes):
            return None
        if self._checks or self._on_other_streams or self.guard.asks_libraries:
            return None
        device, lead = self.device, self._lead
        stream_of, is_current = self.library.stream, device.is_current
        are_protected, announce = self.library.protected.issuperset, self._writes.announce

        def repeat(holders: list[Any]) -> bool:
            if stream_of(holders[lead], device) or not (are_protected(pointers) and is_current()):
                return False
            announce(holders, pointers)
            graph.launch(0)
            return True

        return repeat

    def results(self, holders: list[Any], out: Any) -> Any:
        """What the user gets, once `run` has returned."""
        if out is not None:
            return out
        deliver, slots = self.library.deliver, self.result_slots
        if len(slots) == 1:
            return deliver(holders[slots[0]])
        return self.work.packed([deliver(holders[slot]) for slot in slots])

    def _admit(self, holders: list[Any], pointers: list[int], extents: Extents | None) -> None:
        """The checks that need more than addresses."""
        length = extents[:1] if extents else ()
        for seen, check in self._checks:
            check(*(t.at(pointers[slot] + t.offset, writable=False) for slot, t in seen), *length)
        self.guard.check(holders, pointers)
        lead = holders[self._lead]
        if self.operands.live and streams.is_capturing(self.library.stream(lead, self.device)):
            raise ArgumentError(
                "this stream is being captured by another library, whose replays would not "
                "advance anydnn's generators and optimizers; use anydnn.capture"
            )

    def _launch_in_order(
        self,
        schedule: Schedule,
        launch: LaunchFunction,
        holders: list[Any],
        pointers: list[int],
        call: Call,
    ) -> None:
        """With the other streams that the operands have, before the launch and after it."""
        device, stream = self.device, call.stream
        others = {library.stream(holders[slot], device) for slot, library in self._on_other_streams}
        for other in others:
            streams.order(other, stream)
        launch(pointers, call)
        for other in others:
            streams.order(stream, other)
        if streams.is_capturing(stream):
            _in_foreign_graphs.update([schedule, *(h for h in holders if isinstance(h, HostData))])
            for slot in self.guard.slots:  # that graph's writes cannot be seen from here either
                if type(holders[slot]) is Array:
                    holders[slot]._lend()
            return
        for library, slots in self._members.items():
            members = [holders[slot] for slot in slots]
            own = stream if library.stream_per_array else library.stream(members[0], device)
            library.protect(members, device, own)

    def _allocate_again(self, allocate: Any, size: int, stream: int) -> Any:
        """After a failure, once the operands that are held for earlier calls have been let go."""
        try:
            if self.device.is_gpu and streams.release_held(wait=True):
                return allocate(stream)
        except self.library.memory_errors:
            pass
        raise OutOfMemoryError(size, str(self.device)) from None

    def _with_scratch(self, pointers: list[int], stream: int) -> tuple[Schedule, object]:
        """Allocate the scratch, moving on to smaller workspaces while that fails."""
        while True:
            schedule, allocate = self._chosen
            if not allocate:
                return schedule, None
            try:
                scratch, pointer = allocate(stream)
            except self.library.memory_errors:
                self._economize(schedule)
            else:
                pointers.append(pointer)
                return schedule, scratch

    def _economize(self, schedule: Schedule) -> None:
        """Choose again with a smaller workspace, because the scratch of `schedule` did not fit."""
        limit = schedule.workspace_size // 2
        with suppress(UnsupportedError):
            if schedule.workspace_size:
                engine, steps = self._choose(limit)
                if all(step.kernel.workspace_size <= limit for step in steps):
                    return self._adopt(engine, steps)
        raise OutOfMemoryError(schedule.scratch_size, str(self.device)) from None
