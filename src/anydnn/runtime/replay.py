"""A whole function's steps, run again and again on their own memory: on a GPU, as a CUDA graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np

from anydnn.arrays.host import HostData, LiveData
from anydnn.cuda import graphs, memory, streams, threads
from anydnn.cuda.device import Device
from anydnn.engines.engine import Call, LaunchFunction
from anydnn.errors import OutOfMemoryError
from anydnn.problems.elementwise import Upload
from anydnn.problems.problem import Storage
from anydnn.runtime import branch
from anydnn.runtime.arena import GRAIN
from anydnn.runtime.loans import WriteWatch
from anydnn.runtime.schedule import Schedule, Step
from anydnn.runtime.undo import Attempt


class Buffer:
    """Memory of the host or of a GPU. The caller makes `device` current."""

    def __init__(self, size: int, device: Device) -> None:
        self.size = size
        self._owner: Any
        if device.is_gpu:
            self._owner = memory.Reservation(size, device)
            self.pointer: int = self._owner.pointer
            return
        if not device.could_hold(size):
            raise OutOfMemoryError(size, str(device))
        self._owner = np.empty(size + GRAIN, np.uint8)
        self.pointer = -(-self._owner.ctypes.data // GRAIN) * GRAIN


class Scratch:
    """The temporaries of all the replays of one function, which take turns."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.buffer: Buffer | None = None
        self.allocations = 0
        """How many buffers it has had. A new one may have the address of the old one."""
        self.replays: WeakSet[Replay] = WeakSet()
        self._done = streams.Event() if device.is_gpu else None
        self._stream = 0

    def reserve(self, size: int) -> int:
        """The address of at least `size` bytes."""
        if self.buffer is None or self.buffer.size < size:
            self.buffer = None  # first, so that both are never held
            self.allocations += 1
            self.buffer = Buffer(size, self._device)
        return self.buffer.pointer

    def begin(self, stream: int) -> None:
        if self._done and (stream or self._stream):  # the last replay may have had another stream
            self._done.precede(stream)

    def wait(self) -> None:
        """Until the last replay has run."""
        if self._done:
            self._done.wait()

    def end(self, stream: int) -> None:
        if self._done:
            self._done.record(stream)
            self._stream = stream


@dataclass
class Stages:
    """The steps of a replay. Only `head` and `tail` may use the caller's arrays on a GPU."""

    setup: list[Step]
    """These read nothing but weights, and so are run only when those have changed."""
    head: list[Step]
    body: list[Step]
    tail: list[Step]


class Replay:
    """`launch` and `finish` take the addresses of `given`. The caller makes `device` current.

    Parameters
    ----------
    fixed : dict
        The address of each storage that is the same in every replay.
    hosts : dict
        The storage of each operand on the host.
    live : list
        Those that are drawn for each replay, in order.
    changing : list
        Those that the caller may write between replays.
    """

    def __init__(
        self,
        stages: Stages,
        given: Sequence[Storage],
        fixed: Mapping[Storage, int],
        hosts: Mapping[HostData, Storage],
        live: Sequence[LiveData],
        changing: Sequence[HostData],
        scratch: Scratch,
        device: Device,
    ) -> None:
        self._live, self._scratch, self._device = live, scratch, device
        self._hosts = list(hosts)
        """The steps have their addresses."""
        steps = [*stages.head, *stages.body, *stages.tail]
        addresses = {**fixed, **{s: data.values.ctypes.data for data, s in hosts.items()}}
        used = _storages(steps)
        varying = [data for data in (*live, *changing) if hosts.get(data) in used and device.is_gpu]
        direct = _storages([step for step in steps if not isinstance(step.problem, Upload)])
        self._recorded_with = [data for data in varying if hosts[data] in direct]
        """A kernel takes these with its launch, so a CUDA graph holds their values."""
        uploaded = _storages([step for step in steps if isinstance(step.problem, Upload)])
        self._read_late = {data for data in self._recorded_with if hosts[data] in uploaded}
        """The graph also copies these from the host, whenever it comes to run."""
        self._uploads = _Uploads([data for data in varying if hosts[data] not in direct], device)
        addresses |= {hosts[data]: pointer for data, pointer in self._uploads.pointers.items()}
        made = [t.storage for step in stages.setup for t in step.problem.written.values()]
        sizes = {
            storage: -(-storage.nbytes // GRAIN) * GRAIN for storage in made if storage in used
        }
        self.constants = Buffer(sum(sizes.values()), device) if sizes else None
        """The results of the setup."""
        pointer = self.constants.pointer if self.constants else 0
        for storage, size in sizes.items():
            addresses[storage], pointer = pointer, pointer + size
        head, end = len(stages.head), len(stages.head) + len(stages.body)
        ends = branch.joins([step.problem for step in steps], head, end) if device.is_gpu else {}
        self.schedule = Schedule(steps, [*given, *addresses], ends)
        self._setup = Schedule(stages.setup, [*given, *addresses])
        self._size = max(self.schedule.scratch_size, self._setup.scratch_size)
        self._head, self._tail = slice(head), slice(end, None)
        body = partial(self.schedule.launch_part, slice(head, end))
        branched = branch.queue(self.schedule, range(head, end), ends) if ends else body
        self._body = _Recorded(body, branched)
        self._prepare = _Recorded(self._setup.launch, self._setup.launch)
        self._given = len(given)
        self._pointers = [*[0] * len(given), *addresses.values(), 0]
        """The slots of the schedules: `given`, then these addresses, then the scratch."""
        self.watch: WriteWatch | None = None
        """Over what the setup reads."""
        self._is_setting_up = False
        """It stays true if the setup fails, or is interrupted."""
        scratch.reserve(self._size)

    def record(self) -> None:
        """Make the CUDA graph now, when no other thread is likely to be disturbed.

        If the scratch has had to grow, the other replays that share it get new graphs too.
        """
        scratch = self._scratch
        scratch.replays.add(self)
        for replay in list(scratch.replays) if self._device.is_gpu else ():
            if scratch.buffer and replay._size <= scratch.buffer.size:
                replay._pointers[-1] = scratch.buffer.pointer
                replay._body.record(replay._pointers, replay._baked())

    def update(self, data: HostData, values: np.ndarray) -> None:
        """Give new values to one of `changing`."""
        if data in self._read_late and not np.array_equal(data.values, values):
            self._scratch.wait()
        data.values[...] = values

    def launch(self, given: Sequence[int], call: Call) -> None:
        """All but the tail. It needs as many of the first addresses as those stages use."""
        self._pointers[: len(given)] = given
        self._pointers[-1] = self._scratch.reserve(self._size)
        if not self._live:
            self._launch(call)
            return
        with Attempt():
            for data in self._live:
                data.values[:] = data.draw()
            self._launch(call)

    def finish(self, results: Sequence[int], call: Call) -> None:
        """The tail, with the last of the addresses."""
        self._pointers[self._given - len(results) : self._given] = results
        self.schedule.launch_part(self._tail, self._pointers, call)
        self._scratch.end(call.stream)

    def _launch(self, call: Call) -> None:
        pointers = self._pointers
        if not self._device.is_gpu:
            self.schedule.launch(pointers, call)
            return
        self._scratch.begin(call.stream)
        try:
            self._uploads.send(call.stream)
            if self.watch:
                has_failed, self._is_setting_up = self._is_setting_up, True
                if self.watch.renew() or has_failed:
                    self._prepare.launch(pointers, self._scratch.allocations, call)
                self._is_setting_up = False
            self.schedule.launch_part(self._head, pointers, call)
            self._body.launch(pointers, self._baked(), call)
        finally:
            self._scratch.end(call.stream)

    def _baked(self) -> object:
        """What a CUDA graph of the body holds that may change."""
        if not self._recorded_with:
            return self._scratch.allocations
        return self._scratch.allocations, *[data.values.tobytes() for data in self._recorded_with]


class _Recorded:
    """Launches that are replayed from a CUDA graph, once the same key has come twice in a row.

    A launch makes no graph while other threads run, since the capture could make them fail.
    """

    def __init__(self, launch: LaunchFunction, recording: LaunchFunction) -> None:
        self._launch, self._recording = launch, recording
        self._graph: graphs.Graph | None = None
        self._key: object = None
        self._last: object = None

    def record(self, pointers: Sequence[int], key: object) -> None:
        if key != self._key:
            self._key = None
            self._graph = graphs.Graph(lambda on: self._recording(pointers, Call(on, 1.0, 0.0)))
            self._key = key

    def launch(self, pointers: Sequence[int], key: object, call: Call) -> None:
        if key != self._key and key == self._last and threads.is_alone():
            self.record(pointers, key)
        self._last = key
        if self._graph and key == self._key:
            self._graph.launch(call.stream)
        else:
            self._launch(pointers, call)


class _Uploads:
    """Host data that changes between replays. It goes to the device in one copy before each."""

    def __init__(self, items: Sequence[HostData], device: Device) -> None:
        offsets = np.cumsum([0, *(-(-data.values.nbytes // 16) * 16 for data in items)]).tolist()
        self._bytes = np.zeros(offsets[-1], np.uint8)
        self._buffer = Buffer(offsets[-1], device) if items else None
        self.pointers, self._parts = {}, []
        for data, offset in zip(items, offsets, strict=False):
            part = self._bytes[offset : offset + data.values.nbytes].view(data.values.dtype)
            self._parts.append((part.reshape(data.values.shape), data.values))
            self.pointers[data] = offset + (self._buffer.pointer if self._buffer else 0)

    def send(self, stream: int) -> None:
        if self._buffer:
            for part, values in self._parts:
                part[...] = values
            memory.copy(self._buffer.pointer, self._bytes.ctypes.data, self._bytes.size, stream)


def _storages(steps: Sequence[Step]) -> set[Storage]:
    return {tensor.storage for step in steps for tensor in step.problem.tensors.values()}
