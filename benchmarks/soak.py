"""Random calls of every op, from several processes, threads and streams, checked one by one.

    python -m benchmarks.soak --cases 20000 --processes 16

A case is a number, which settles the op, its arguments and their views, the options and the manner
of the call. ``--first N --cases 1``, with the same ``--ops``, repeats case N.

Four cases in a row differ only in their values. The first pass runs one of them. The second pass
plans anew and runs the others side by side, so that threads share a plan. All code has been loaded
by then, so memory has no reason to grow. The exit status is 0 if it did not, and all was right.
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
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import psutil

import anydnn as dnn
from anydnn import engines
from anydnn.cuda import driver, memory, streams
from anydnn.cuda.device import Device, parse
from tests import catalogue
from tests.catalogue.draw import Draw, mapped
from tests.trials import MANNERS, Trial

_ROUND = 64
_WEIGHTS = {"conv": 5, "conv_transpose": 2, "batch_norm": 2}
_MOST_FAILURES = 50
"""In one process. After a fault on the device, every call fails."""
_MIB = 1 << 20


class Memory(NamedTuple):
    """Bytes in use."""

    host: float
    """This process's resident memory."""
    pool: float
    """Its arrays and scratch on the device."""
    card: float
    """All that is on the device, of all processes."""


LEVEL = Memory(host=4096, pool=0, card=4096)
"""The most bytes for each case by which memory may drift. One plan takes more on the host."""


@dataclass
class Record:
    """What one process did."""

    counts: Counter[str] = field(default_factory=Counter)
    passes: list[dict[int, Memory]] = field(default_factory=list)
    """The memory after each round, by the number of cases so far."""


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
        arguments = mapped(lambda _, a: dnn.to_device(a, device), trial.arguments)
        with dnn.options(**options | {"engine": None, "tune": False}):
            names = dnn.plan(trial.op, **arguments).candidates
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
        return Memory(host, 0, 0)
    with device.active():
        streams.release_held(wait=True)
        driver.call("cuCtxSynchronize")
        pool, attributes = memory._pool(device), driver.api().CUmemPool_attribute
        driver.call("cuMemPoolTrimTo", pool, 0)
        used = driver.call(
            "cuMemPoolGetAttribute", pool, attributes.CU_MEMPOOL_ATTR_USED_MEM_CURRENT
        )
        return Memory(host, int(used), device.memory - driver.call("cuMemGetInfo"))


_next: Any = None


def _start(counter: Any) -> None:
    global _next
    _next = counter
    faulthandler.enable()


def _untaken(stop: int, deadline: float) -> Iterator[range]:
    """The next cases that no process has taken, until they or the time run out."""
    while time.time() < deadline:
        with _next.get_lock():
            start, _next.value = _next.value, _next.value + _ROUND
        if start >= stop:
            return
        yield range(start, min(start + _ROUND, stop))


def _work(settings: argparse.Namespace, began: float) -> Record:
    device, record, rounds = parse(settings.device), Record(), []
    first_pass = _untaken(settings.first + settings.cases, began + 0.6 * settings.seconds)

    def run(number: int) -> str | None:
        failures = record.counts["wrong"] + record.counts["failed"]
        if time.time() > began + settings.seconds or failures >= _MOST_FAILURES:
            return None
        return run_case(number, settings.ops, device, queues)

    for index, source in enumerate([first_pass, rounds]):
        record.passes.append({})
        for numbers in source:
            if source is first_pass:
                rounds.append(numbers)
            # New threads and streams each time, since whatever they leave behind adds up.
            with device.active():
                queues = [None, *(streams.private() for _ in range(2 * device.is_gpu))]
            with ThreadPoolExecutor(settings.threads) as pool:
                outcomes = pool.map(run, [n for n in numbers if bool(n % 4) == index])
                record.counts.update(filter(None, outcomes))
            dnn.cache.clear()
            record.passes[-1][record.counts.total()] = memory_in_use(device)
    return record


def _slopes(history: dict[int, Memory]) -> np.ndarray:
    """Bytes for each case: the median over all pairs of readings, which ignores a stray one."""
    pairs = itertools.combinations(history.items(), 2)
    return np.median([np.subtract(b, a) / (n - m) for (m, a), (n, b) in pairs], axis=0)


def report(records: list[Record], seconds: float) -> bool:
    """Print the totals, and the memory of the average process. True if all is well."""
    counts = sum((record.counts for record in records), Counter())
    outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common())
    print(f"{counts.total():,} cases in {seconds:.0f} s: {outcomes}")
    is_right = counts.total() > 0 and not counts["wrong"] + counts["failed"]
    judged = [record.passes for record in records if len(record.passes[1]) >= 5]
    if not judged:
        print("The run was too short to judge memory")
        return is_right
    print("Pass  Part   Host MiB   Pool MiB   Card MiB")
    for index, quarter in itertools.product(range(2), range(5)):
        histories = [list(passes[index].values()) for passes in judged]
        sizes = np.mean([h[(len(h) - 1) * quarter // 4] for h in histories], axis=0) / _MIB
        print(f"{index + 1:4}{quarter / 4:6.0%}", *(f"{size:10.1f}" for size in sizes))
    host, pool, card = np.mean([_slopes(second) for _, second in judged], axis=0)
    drift = Memory(host, pool, card / len(records))
    is_level = all(np.less_equal(drift, LEVEL))
    figures = ", ".join(f"{name} {size:,.0f}" for name, size in drift._asdict().items())
    print(f"Memory is {'level' if is_level else 'NOT level'}. Bytes a case in pass 2: {figures}")
    return is_right and is_level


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
    return settings


def main() -> int:
    settings, began = _settings(), time.time()
    context = multiprocessing.get_context("spawn")
    counter = context.Value("q", settings.first)
    # What a soak tunes must not steer the user's own programs.
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("ANYDNN_CACHE_DIR", folder)
        os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
        os.environ["MALLOC_ARENA_MAX"] = "1"  # the heaps of other threads cannot be trimmed
        with ProcessPoolExecutor(settings.processes, context, _start, (counter,)) as pool:
            workers = [pool.submit(_work, settings, began) for _ in range(settings.processes)]
            records = [worker.result() for worker in workers]
    return 0 if report(records, time.time() - began) else 1


if __name__ == "__main__":
    raise SystemExit(main())
