"""Timing the routes for a problem, and remembering the winner on disk."""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from anydnn import disk, engines
from anydnn.arrays import dtypes
from anydnn.arrays.operands import ALIGNMENT
from anydnn.cuda import driver, memory, streams
from anydnn.cuda.device import Device
from anydnn.engines.engine import Call
from anydnn.planning import cache
from anydnn.planning.routes import Search
from anydnn.planning.schedule import Schedule, Step
from anydnn.problems.problem import Storage, Tensor
from anydnn.settings import Options

_ROUNDS = ((1, 2.0), (2, 1.15), (8, 1.0))
"""Each stage's rounds, and how far behind the leader a route may be to go on."""
_SAMPLE = 1 << 18


def recall(search: Search) -> str | None:
    """The name of the route that won when this problem was tuned."""
    entry = disk.load(_key(search))
    return entry.decode() if entry else None


def run(search: Search, rivals: Mapping[str, Sequence[Step]]) -> str | None:
    """Time the rivals on made-up operands. Returns the winner, or None if they do not fit."""
    device = search.target.device
    if device.profile:
        return None
    tensors = list(search.problem.tensors.values())
    storages = list(dict.fromkeys(tensor.storage for tensor in tensors))
    schedules = {name: Schedule(steps, storages) for name, steps in rivals.items()}
    try:
        bench = _GpuBench(device) if device.is_gpu else _CpuBench()
        pointers = [_stand_in(bench, storage, tensors) for storage in storages]
    except MemoryError:
        return None
    for size in sorted({schedule.scratch_size for schedule in schedules.values()}, reverse=True):
        try:
            pointers.append(bench.allocate(size))
            break
        except MemoryError:
            schedules = {name: s for name, s in schedules.items() if s.scratch_size < size}
    if not schedules:
        return None
    call = Call(bench.stream, 1.0, 0.0)
    winner = _race(list(schedules), lambda name: bench.time(schedules[name], pointers, call))
    if len(schedules) == len(rivals):  # a shortage of memory says nothing about the next process
        disk.store(_key(search), winner.encode())
        cache._forget(lambda key: any(type(part) is Options and not part.tune for part in key))
    return winner


def _key(search: Search) -> str:
    device, options = search.target
    families = dict.fromkeys(engine.family for engine in search.engines)
    versions = [(family, engines.load(family).version()) for family in families]
    conditions = (device.model, device.multiprocessors, options.tf32, options.workspace_limit)
    return repr(("tuning", search.problem, conditions, versions))


def _race(names: list[str], measure: Callable[[str], float]) -> str:
    """Shuffled rounds spread clock drift evenly, and the median ignores a disturbed one."""
    for name in names * 2:
        measure(name)  # the first run loads code, and the second may record a graph
    times: dict[str, list[float]] = {name: [] for name in names}
    for rounds, margin in _ROUNDS:
        for _ in range(rounds if len(names) > 1 else 0):
            for name in random.Random().sample(names, len(names)):
                times[name].append(measure(name))
        if len(names) > 1:
            medians = {name: statistics.median(times[name]) for name in names}
            names = [name for name in names if medians[name] <= margin * min(medians.values())]
    return names[0]


def _stand_in(bench: "_CpuBench | _GpuBench", storage: Storage, tensors: list[Tensor]) -> int:
    """Memory for the tensors in `storage`. Not zeros, on which a GPU runs cooler and faster."""
    views = [tensor for tensor in tensors if tensor.storage is storage]
    bench = bench.host if views[0].on_host else bench
    low = min(view.offset + view.extent[0] for view in views) // 256 * 256
    size = max(view.offset + view.extent[1] for view in views) - low + storage.alignment
    dtype = views[0].dtype
    sample = np.zeros(_SAMPLE, dtype)  # an integer is an index, and 0 is always in range
    if dtype in dtypes.FLOATS:
        sample[:] = np.random.default_rng(0).uniform(-1, 1, _SAMPLE)
    pointer = bench.allocate(size)
    bench.fill(pointer, size, sample.view(np.uint8))
    # As aligned as a new array, unless the real one is not: 16 bytes off would slow some engines.
    return pointer + storage.alignment % ALIGNMENT - low


class _CpuBench:
    stream = 0

    def __init__(self) -> None:
        self._blocks: dict[int, np.ndarray] = {}

    @property
    def host(self) -> "_CpuBench":
        return self

    def allocate(self, size: int) -> int:
        block = np.empty(size, np.uint8)
        self._blocks[block.ctypes.data] = block
        return block.ctypes.data

    def fill(self, pointer: int, size: int, sample: np.ndarray) -> None:
        self._blocks[pointer][:] = np.resize(sample, size)

    def time(self, schedule: Schedule, pointers: list[int], call: Call) -> float:
        start = time.perf_counter()
        schedule.launch(pointers, call)
        return time.perf_counter() - start


class _GpuBench:
    def __init__(self, device: Device) -> None:
        self.stream = streams.private()
        self.host = _CpuBench()
        self._device = device
        self._blocks: list[memory.Allocation] = []
        self._flush_size = 3 * device.l2_size
        self._flush = self.allocate(self._flush_size)
        self._events = streams.Event(timed=True), streams.Event(timed=True)

    def allocate(self, size: int) -> int:
        self._blocks.append(memory.Allocation(size, self._device, self.stream))
        return self._blocks[-1].pointer

    def fill(self, pointer: int, size: int, sample: np.ndarray) -> None:
        done = min(size, sample.size)
        memory.copy(pointer, sample.ctypes.data, done, self.stream)
        while done < size:
            memory.copy(pointer + done, pointer, min(done, size - done), self.stream)
            done *= 2

    def time(self, schedule: Schedule, pointers: list[int], call: Call) -> float:
        # This empties the L2 cache, and keeps the GPU busy while the host queues the launches.
        driver.call("cuMemsetD8Async", self._flush, 0, self._flush_size, self.stream)
        start, end = self._events
        start.record(self.stream)
        schedule.launch(pointers, call)
        return end.record(self.stream).seconds_since(start)
