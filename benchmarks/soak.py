"""Random calls of every op, from several processes, threads and streams, checked one by one.

    python -m benchmarks.soak --cases 20000 --processes 16

A case is a number, which settles the op, its arguments and their views, the options and the manner
of the call. ``--first N --cases 1``, with the same ``--ops``, repeats case N.

Four cases in a row differ only in their values and lengths. Each of three passes plans them anew.
The first runs one. The second runs the others side by side, so that threads share a plan. The third
repeats two of those. Only then has all their code been loaded, so that memory has no reason to
grow. The exit status is 0 if it did not, and all was right.
"""

import argparse
import ctypes
import faulthandler
import gc
import itertools
import math
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import psutil

import anydnn as dnn
from anydnn import engines
from anydnn.cuda import driver, memory, streams
from anydnn.cuda.device import Device, parse
from anydnn.planning import adapters
from anydnn.planning.routes import Search
from tests import catalogue
from tests.catalogue.draw import Draw, mapped
from tests.trials import MANNERS, Trial

_ROUND = 64
_WEIGHTS = {"conv": 5, "conv_transpose": 2, "batch_norm": 2}
_MOST_FAILURES = 50
"""In one process. After a fault on the device, every call fails."""
_MIB = 1 << 20
_PASSES = ((0,), (1, 2, 3), (2, 3))
"""Which of four like cases each one runs."""
_FIRST_PASS = 0.5
"""Its share of ``--seconds``. It has a quarter of the cases, but compiles."""
_GRACE = 10
"""Seconds for the cases that are under way when the time is up."""
LEVEL = 4096
"""The most bytes for each case by which memory may drift. One plan takes more on the host."""
_FEWEST = 2 * _MIB // LEVEL
"""Cases in each process, below which one step of an allocator would pass for a leak."""


class Memory(NamedTuple):
    """The bytes that a process uses."""

    host: int
    """Its resident memory."""
    pool: int
    """Its arrays and scratch on the device."""


def _routes(trial: Trial, device: Device) -> list[str]:
    """Like a plan's `candidates`, which can take a minute as it builds them all."""
    arguments = mapped(lambda _, a: dnn.to_device(a, device), trial.arguments)
    trace = dnn.plan(trial.op, **arguments)._program.trace
    problems = [p for p in trace.contested if adapters.without_empty(p) is None]
    with device.active():
        return [route.name for p in problems for route in Search(p, trace.target).routes()]


def _options(trial: Trial, device: Device) -> dict[str, Any]:
    draw, options = trial.draw, {}
    if draw.chance(0.25):
        options["engine"] = draw.one_of(*engines.families(device))
    if draw.chance(0.15):
        options["workspace_limit"] = draw.one_of(0, _MIB)
    for name, share in ("deterministic", 0.15), ("tf32", 0.05), ("tune", 0.005):
        if draw.chance(share):
            options[name] = True
    if draw.chance(0.02) and trial.manner != "vjp":
        with dnn.options(**options | {"engine": None, "tune": False}):
            names = _routes(trial, device)
        options["engine"] = names[draw.between(0, 999) % len(names)] if names else None
    return options


def run_case(number: int, ops: list[str], device: Device, queues: list[Any]) -> str:
    """The outcome. A failure is printed at once, in case a crash follows."""
    draw = Draw(*divmod(number, 4), large=0.3)
    name, options = draw.one_of(*(n for n in ops for _ in range(_WEIGHTS.get(n, 1)))), {}
    trial = Trial(name, draw, draw.one_of(*MANNERS, "vjp", "vjp", "vjp"), views=0.3, nans=0.1)
    own = number % len(queues)
    try:
        options = _options(trial, device)
        rounds_as = np.dtype(np.float16) if options.get("tf32") and trial.dtype == "f4" else None
        run = partial(trial.run, str(device), queues[own:] + queues[:own], rounds_as)
        try:
            with dnn.options(**options):
                run()
        except dnn.UnsupportedError:  # which only a forced engine may raise
            if not options.pop("engine", None):
                raise
            with dnn.options(**options):
                run()
    except Exception as error:
        is_wrong = type(error) is AssertionError and str(error)
        detail = error if is_wrong else "".join(traceback.format_exception(error, limit=-3))
        print(f"case {number}: {trial} with {options}\n    {detail}", flush=True)
        return "wrong" if is_wrong else "failed"
    return "right but ill-conditioned" if trial.needed_sensitivity else "right"


def memory_in_use(device: Device) -> Memory:
    """Once all that is no longer used has been given back."""
    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
    host = psutil.Process().memory_info().rss
    if not device.is_gpu:
        return Memory(host, 0)
    with device.active():
        streams.release_held(wait=True)
        driver.call("cuCtxSynchronize")
        pool, attributes = memory._pool(device), driver.api().CUmemPool_attribute
        driver.call("cuMemPoolTrimTo", pool, 0)
        used = driver.call(
            "cuMemPoolGetAttribute", pool, attributes.CU_MEMPOOL_ATTR_USED_MEM_CURRENT
        )
        return Memory(host, int(used))


def _card_in_use(name: str) -> int:
    """By all processes, so it means something only while they all rest."""
    device = parse(name)
    with device.active():
        return device.memory - driver.call("cuMemGetInfo") if device.is_gpu else 0


def _round(settings: argparse.Namespace, numbers: list[int]) -> tuple[Counter[str], Memory]:
    """On new threads and streams each time, since whatever they leave behind adds up."""
    device = parse(settings.device)

    def run(number: int) -> str | None:
        is_late = time.time() > settings.deadline
        return None if is_late else run_case(number, settings.ops, device, queues)

    with device.active():
        queues = [None, *(streams.private() for _ in range(2 * device.is_gpu))]
    with ThreadPoolExecutor(settings.threads) as pool:
        counts = Counter(filter(None, pool.map(run, numbers)))
    queues.clear()
    dnn.cache.clear()
    return counts, memory_in_use(device)


class Worker:
    """A process, and what it has done. That is kept here, so that a crash or a hang loses none."""

    def __init__(self, settings: argparse.Namespace) -> None:
        self.counts: Counter[str] = Counter()
        self.repeats = 0
        self.passes: list[dict[int, Memory]] = [{} for _ in _PASSES]
        """The memory after each round, by the number of cases so far."""
        self._settings = settings
        self._rounds: list[range] = []
        context = multiprocessing.get_context("spawn")
        self._process = ProcessPoolExecutor(1, context, faulthandler.enable)

    def first_pass(self, untaken: Iterable[range]) -> None:
        stop = self._settings.began + _FIRST_PASS * self._settings.seconds
        for numbers in untaken:
            self._rounds.append(numbers)
            if not self._run(numbers, 0) or time.time() > stop:
                break

    def later_pass(self, index: int) -> None:
        self.passes[index].update(list(self.passes[index - 1].items())[-1:])
        for numbers in self._rounds:
            if not self._run(numbers, index):
                break

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """In the process. None if it crashes, hangs or loses the device."""
        if self.counts["lost process"]:
            return None
        patience = max(self._settings.deadline - time.time(), 0) + _GRACE
        try:
            return self._process.submit(function, *arguments).result(min(patience, 3600))
        except Exception as error:
            print(f"{error!r} in {function.__name__}, given {arguments[-1]}", flush=True)
            self.counts["lost process"] += 1
            return None

    def _run(self, numbers: range, index: int) -> bool:
        """Whether to go on."""
        if time.time() > self._settings.deadline or _failures(self.counts) >= _MOST_FAILURES:
            return False
        if result := self.call(
            _round, self._settings, [n for n in numbers if n % 4 in _PASSES[index]]
        ):
            self.counts += result[0]
            self.repeats += result[0].total() if index == len(_PASSES) - 1 else 0
            self.passes[index][self.counts.total()] = result[1]
        return bool(result)


def _failures(counts: Counter[str]) -> int:
    return counts["wrong"] + counts["failed"] + counts["lost process"]


def is_level(histories: list[dict[int, Memory]], card_growth: int) -> bool:
    """Print the verdict on the last pass of each process. A short one shows only the pool."""
    pool = max((memory.pool for history in histories for memory in history.values()), default=0)
    spans = [max(history) - min(history) for history in histories]
    if sum(spans) < _FEWEST * max(len(spans), 1):
        print(f"{pool:,} bytes were left in the pool. The run was too short to judge other memory")
        return not pool
    slopes = [
        np.polyfit(list(history), [memory.host for memory in history.values()], 1)[0] if span else 0
        for history, span in zip(histories, spans, strict=True)
    ]
    host, card = np.average(slopes, weights=spans), card_growth / sum(spans)
    verdict = not pool and max(host, card) <= LEVEL
    print(
        f"Memory is {'level' if verdict else 'NOT level'}. The last pass left {pool:,} bytes in "
        f"the pool, and added {host:,.0f} bytes a case on the host and {card:,.0f} on the card"
    )
    return verdict


def _report(workers: list[Worker], cards: list[int], seconds: float) -> bool:
    """Print the totals, and the memory of the average process. True if all is well."""
    counts = sum((worker.counts for worker in workers), Counter())
    outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common())
    repeats = sum(worker.repeats for worker in workers)
    cases = counts.total() - counts["lost process"] - repeats
    print(f"{cases:,} cases in {seconds:.0f} s, {repeats:,} of them twice: {outcomes}")
    passes = [worker.passes for worker in workers if worker.passes[-1]]
    if not passes:
        return False
    print("Pass  Part   Host MiB   Pool MiB")
    for index, quarter in itertools.product(range(len(_PASSES)), range(5)):
        histories = [list(each[index].values()) for each in passes]
        sizes = np.mean([h[(len(h) - 1) * quarter // 4] for h in histories], axis=0) / _MIB
        print(f"{index + 1:4}{quarter / 4:6.0%}", *(f"{size:10.1f}" for size in sizes))
    if all(cards):
        print(f"The card held {', then '.join(f'{size / _MIB:,.0f}' for size in cards)} MiB")
    growth = cards[-1] - cards[-2]
    return is_level([each[-1] for each in passes], growth) and not _failures(counts)


def _settings() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.soak",
        description=__doc__.partition("\n")[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    option = parser.add_argument
    option("--device", default=dnn.devices()[:2][-1], help="where the calls run")
    option("--cases", type=int, default=20000, help="how many to run")
    option("--seconds", type=float, default=math.inf, help="stop after so long")
    option("--first", type=int, default=0, help="the number of the first case")
    option("--processes", type=int, default=2, help="each needs a core")
    option("--threads", type=int, default=2, help="in each process")
    option("--ops", nargs="+", choices=catalogue.OPS, default=catalogue.OPS, metavar="OP")
    settings = parser.parse_args()
    for name in "cases", "seconds", "processes", "threads":
        if not getattr(settings, name) > 0:
            parser.error(f"--{name} must be positive")
    if settings.first < 0:
        parser.error("--first must not be negative")
    try:
        parse(settings.device)
    except dnn.Error as error:
        parser.error(str(error))
    settings.began = time.time()
    settings.deadline = settings.began + settings.seconds
    return settings


def _soak(settings: argparse.Namespace) -> bool:
    numbers = range(settings.first, settings.first + settings.cases)
    untaken = iter([numbers[start : start + _ROUND] for start in range(0, len(numbers), _ROUND)])
    workers, cards = [Worker(settings) for _ in range(settings.processes)], []
    with ThreadPoolExecutor(len(workers)) as drivers:
        try:
            later = [partial(Worker.later_pass, index=index) for index in range(1, len(_PASSES))]
            for a_pass in partial(Worker.first_pass, untaken=untaken), *later:
                list(drivers.map(a_pass, workers))
                cards.append(workers[0].call(_card_in_use, settings.device) or 0)
            return _report(workers, cards, time.time() - settings.began)
        finally:
            sys.stdout.flush()
            for process in multiprocessing.active_children():  # one may hang
                process.kill()


def main() -> int:
    settings = _settings()
    # What a soak tunes must not steer the user's own programs.
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("ANYDNN_CACHE_DIR", folder)
        os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
        os.environ["MALLOC_ARENA_MAX"] = "1"  # the heaps of other threads cannot be trimmed
        return 0 if _soak(settings) else 1


if __name__ == "__main__":
    raise SystemExit(main())
