"""The steps that a CUDA graph runs on a second branch, beside those that follow them.

Nothing but the optimizer waits for the gradient of a filter. On a branch of its own it takes the
multiprocessors that other kernels leave idle as they start and end.
"""

from collections.abc import Mapping, Sequence

from anydnn.cuda import streams
from anydnn.engines.engine import Call, LaunchFunction
from anydnn.problems.conv import ConvBackwardFilter
from anydnn.problems.problem import Problem
from anydnn.runtime.schedule import Schedule


def joins(problems: Sequence[Problem], start: int, stop: int) -> dict[int, int]:
    """For each one of this range that goes on the branch, the first that has to wait for it.

    One ends before the next starts, so that few operands and workspaces are held for longer.
    """
    aside = [i for i in range(start, stop) if isinstance(problems[i], ConvBackwardFilter)]
    found = {}
    for index, limit in zip(aside, [*aside[1:], stop], strict=False):
        later = range(index + 1, limit)
        end = next((i for i in later if _conflict(problems[index], problems[i])), limit)
        if end > index + 1:
            found[index] = end
    return found


def _conflict(one: Problem, other: Problem) -> bool:
    return any(
        written.storage is used.storage or (written.storage.is_aliased and used.storage.is_aliased)
        for writer, user in ((one, other), (other, one))
        for written in writer.written.values()
        for used in user.tensors.values()
    )


def queue(schedule: Schedule, indices: range, ends: Mapping[int, int]) -> LaunchFunction:
    """What launches those steps on a stream that is under capture. `ends` are their `joins`."""
    branch = streams.private()  # it has to outlast the capture

    def launch(pointers: Sequence[int], call: Call) -> None:
        awaited: dict[int, streams.Event] = {}
        for index in indices:
            step = slice(index, index + 1)
            if index in ends:
                streams.Event().record(call.stream).precede(branch)
                schedule.launch_part(step, pointers, call._replace(stream=branch))
                awaited[ends[index]] = streams.Event().record(branch)
            else:
                schedule.launch_part(step, pointers, call)
            if event := awaited.pop(index + 1, None):
                event.precede(call.stream)

    return launch
