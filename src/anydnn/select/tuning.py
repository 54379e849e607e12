"""Timing the routes for a problem, to find the fastest one that is right."""

import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from anydnn.runtime import cache
from anydnn.runtime.schedule import Step
from anydnn.select import winners
from anydnn.select.bench import Bench
from anydnn.select.referee import Assist, Referee
from anydnn.select.routes import Search
from anydnn.settings import Options

_ROUNDS = ((1, 2.0), (2, 1.15), (8, 1.0))
"""Each stage's rounds, and how far behind the leader a route may be to go on."""


def run(
    search: Search,
    rivals: Mapping[str, Sequence[Step]],
    trusted: tuple[str, Sequence[Step]],
    assist: Assist,
) -> str | None:
    """The fastest rival whose results on made-up operands are those of `trusted`, or else that.

    None if the operands do not fit in memory, or give no finite results to compare.
    """
    problem, (device, options) = search.problem, search.target
    tensors = list(problem.tensors.values())
    runs: dict[str, Callable[[], float]] = {}
    try:
        bench = Bench(device, tensors)
        bench.fill(tensors, lambda rng, n: rng.uniform(-1, 1, n))  # a GPU runs faster on zeros
        for name, steps in rivals.items():
            with suppress(MemoryError):
                runs[name] = bench.prepare(steps)
        if not runs:
            return None
        is_complete = len(runs) == len(rivals)
        winner = _race(list(runs), lambda name: runs[name]())
        if winner != trusted[0]:
            referee = Referee(problem, options.tf32, bench, trusted[1], assist)
            if not referee.can_tell:
                return None
            while winner != trusted[0] and not referee.accepts(rivals[winner]):
                del runs[winner]
                winner = _race(list(runs), lambda name: runs[name]()) if runs else trusted[0]
    except MemoryError:
        return None
    if is_complete:  # a shortage of memory says nothing about the next process
        winners.remember(search, winner)
        cache._forget(lambda key: any(type(part) is Options and not part.tune for part in key))
    return winner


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
