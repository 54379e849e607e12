"""Chosen kernels in a row, with every address worked out but for the base of each array."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from anydnn.cuda import streams
from anydnn.cuda.replays import Replays
from anydnn.engines.engine import Call, Kernel, LaunchFunction
from anydnn.problems.problem import Problem, Storage
from anydnn.runtime.arena import Block, arrange

PATIENCE = 8
"""The launches between two requests for a graph. The second one gets it."""
_WATCHED = 8


class Step(NamedTuple):
    problem: Problem
    kernel: Kernel
    scalars: tuple[float, float] | None = None
    """Its own alpha and beta, in the place of those that come with the launch."""

    @property
    def launch(self) -> LaunchFunction:
        launch, scalars = self.kernel.launch, self.scalars
        if scalars is None:
            return launch
        return lambda pointers, call: launch(pointers, Call(call.stream, *scalars, call.extents))


class Schedule:
    """`launch` takes the address of each of `storages`, then that of the scratch if there is any.

    Every other storage that the steps use is a temporary. Temporaries and workspaces share the
    one block of scratch. `ends` has the `branch.joins`, until which those steps keep their memory.
    """

    def __init__(
        self, steps: Sequence[Step], storages: Sequence[Storage], ends: Mapping[int, int] = {}
    ) -> None:
        self.steps = steps
        self.workspace_size = max((step.kernel.workspace_size for step in steps), default=0)
        uses = [[(t.storage, t.offset) for t in step.problem.tensors.values()] for step in steps]
        for step, used in zip(steps, uses, strict=True):
            if step.kernel.workspace_size:
                used.append((Storage(step.kernel.workspace_size), 0))
        places = {storage: (slot, 0) for slot, storage in enumerate(storages)}
        lives: dict[Storage, Block] = {}
        for index, used in enumerate(uses):
            for storage in (storage for storage, _ in used if storage not in places):
                size, first, last = lives.get(storage) or (storage.nbytes, index, index)
                lives[storage] = Block(size, first, max(last, ends.get(index, index + 1) - 1))
        offsets, self.scratch_size = arrange(list(lives.values()))
        places |= {s: (len(storages), offset) for s, offset in zip(lives, offsets, strict=True)}
        self._launches = [
            (step.launch, _locator([(places[s][0], places[s][1] + at) for s, at in used]))
            for step, used in zip(steps, uses, strict=True)
        ]
        self.replays = Replays(len(steps))
        self._sightings: dict[tuple[float, ...], int] = {}

    def launch(self, pointers: Sequence[int], call: Call) -> None:
        for launch, locate in self._launches:
            launch(locate(pointers), call)

    def launch_part(self, part: slice, pointers: Sequence[int], call: Call) -> None:
        for launch, locate in self._launches[part]:
            launch(locate(pointers), call)

    def repeat(self, pointers: Sequence[int], call: Call) -> None:
        """`launch` on a GPU, from a CUDA graph if these addresses keep coming.

        Launching a graph costs the host a third of what cuDNN takes to launch one kernel.
        """
        stream, alpha, beta, _ = call
        key = (*pointers, alpha, beta)
        if stream and streams.is_capturing(stream):
            self.launch(pointers, call)
        elif graph := self.replays.graphs.get(key):
            graph.launch(stream)
        elif self._is_due(key):
            self.replays.launch(key, partial(self._queue, pointers, call), stream)
        else:
            self.launch(pointers, call)

    def _is_due(self, key: tuple[float, ...]) -> bool:
        count = self._sightings.get(key, 0) + 1
        if count == 1 and len(self._sightings) >= _WATCHED:
            self._sightings.clear()
        self._sightings[key] = count
        return count % PATIENCE == 0

    def _queue(self, pointers: Sequence[int], call: Call, stream: int) -> None:
        self.launch(pointers, call._replace(stream=stream))


def _locator(addresses: list[tuple[int, int]]) -> Callable[[Sequence[int]], Sequence[int]]:
    """From the base of each slot to these (slot, offset) addresses."""
    if len(addresses) > 1 and not any(offset for _, offset in addresses):
        return itemgetter(*(slot for slot, _ in addresses))
    return lambda pointers: [pointers[slot] + offset for slot, offset in addresses]
