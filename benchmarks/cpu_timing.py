"""Wall times on the CPU, where the contenders take turns on the same cores."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean, median
from typing import Any

from benchmarks.row import Timing
from benchmarks.timing import medians, wall_time


@dataclass(frozen=True)
class Case:
    name: str
    ours: "partial[Any]"
    eager: Callable[[], object]
    error: float


def _turn(calls: Sequence[Callable[[], object]]) -> list[float]:
    # The other contender's threads spin for a while after its last call, and would take the cores.
    time.sleep(0.2)
    return [wall_time(call) for call in calls]


def mean_of(cases: Sequence[Case], engine: str, calls: int = 1, peer: str = "eager") -> Timing:
    """The geometric mean of their times. In each round, a case takes the median of its `calls`."""

    def sample(steps: Sequence[Callable[[], object]]) -> list[float]:
        times = _turn([step for step in steps for _ in range(calls)])
        return [median(times[at : at + calls]) for at in range(0, len(times), calls)]

    ours, eager = [case.ours for case in cases], [case.eager for case in cases]
    samplers = {"ours": partial(sample, ours), peer: partial(sample, eager)}
    times = medians(samplers, rounds=5, warm_up=1)
    return Timing(
        geometric_mean(times["ours"]),
        {peer: geometric_mean(times[peer])},
        max(case.error for case in cases),
        engine,
        cases={case.name: {who: times[who][i] for who in times} for i, case in enumerate(cases)},
    )


def race(
    ours: Callable[[], object], eager: Callable[[], object], error: float, calls: int
) -> Timing:
    """Each takes turns of several calls, as in a loop of its own."""
    samplers = {"ours": partial(_turn, [ours] * calls), "eager": partial(_turn, [eager] * calls)}
    times = {who: median(each) for who, each in medians(samplers, rounds=5, warm_up=0).items()}
    return Timing(times.pop("ours"), times, error, "untuned")
