"""Chosen kernels in a row, with every address worked out but for the base of each array."""

from collections.abc import Sequence
from typing import NamedTuple

from anydnn.engines.engine import Call, Kernel
from anydnn.planning.arena import Arena
from anydnn.problems.problem import Problem, Storage


class Step(NamedTuple):
    problem: Problem
    kernel: Kernel


class Schedule:
    """`launch` takes the address of each of `storages`, then that of the scratch if there is any.

    Every other storage that the steps use is a temporary. Temporaries and workspaces share the
    one block of scratch.
    """

    def __init__(self, steps: Sequence[Step], storages: Sequence[Storage]) -> None:
        self.steps = steps
        self.workspace_size = max((step.kernel.workspace_size for step in steps), default=0)
        uses = [[(t.storage, t.offset) for t in step.problem.tensors.values()] for step in steps]
        for step, used in zip(steps, uses, strict=True):
            if step.kernel.workspace_size:
                used.append((Storage(step.kernel.workspace_size), 0))
        places = {storage: (slot, 0) for slot, storage in enumerate(storages)}
        last_use = {s: index for index, used in enumerate(uses) for s, _ in used if s not in places}
        arena = Arena()
        self._launches = []
        for index, (step, used) in enumerate(zip(steps, uses, strict=True)):
            for storage, _ in used:
                if storage not in places:
                    places[storage] = (len(storages), arena.take(storage.nbytes) or 0)
            addresses = [(places[s][0], places[s][1] + offset) for s, offset in used]
            self._launches.append((step.kernel.launch, addresses))
            for storage in {s for s, _ in used if last_use.get(s) == index}:
                arena.give_back(places[storage][1], storage.nbytes)
        self.scratch_size = arena.peak

    def launch(self, pointers: Sequence[int], call: Call) -> None:
        for launch, addresses in self._launches:
            launch([pointers[slot] + offset for slot, offset in addresses], call)
