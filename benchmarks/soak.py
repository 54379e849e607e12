"""Random calls of every op, from several processes, threads and streams, checked one by one.

    python -m benchmarks.soak --cases 20000 --processes 16

A case is a number, which settles the op, its arguments and their views, the options and the manner
of the call. ``--first N --cases 1`` repeats case N. The exit status is 0 if every result was right
and memory was level. docs/reliability.md says how both are judged.
"""

import argparse
import gc
import itertools
import multiprocessing
import os
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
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

TWINS = 2
"""So many cases in a row differ only in their values, so that threads share a plan."""
_ROUND = 32
_WEIGHTS = {"conv": 5, "conv_transpose": 2, "batch_norm": 2}
_MIB = 1 << 20
HOST_DRIFT, DEVICE_DRIFT = 16 << 10, 256
"""The bytes for each case by which memory may still grow in the last third of a run. New kernels
and cuDNN's own code keep being loaded, which takes host memory."""


class Memory(NamedTuple):
    """Of one process, between rounds, when no case holds an array."""

    cases: int
    host: int
    device: int


@dataclass
class Record:
    """What one process did."""

    counts: Counter[str] = field(default_factory=Counter)
    seconds: Counter[str] = field(default_factory=Counter)
    memory: list[Memory] = field(default_factory=list)


def _options(trial: Trial, device: Device) -> dict[str, Any]:
    draw, options = trial.draw, dict[str, Any]()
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


def run_case(number: int, ops: list[str], device: Device, queues: list[Any]) -> tuple[str, str]:
    """The op's name and the outcome. A failure is printed at once, in case a crash follows."""
    draw = Draw(*divmod(number, TWINS), large=0.3)
    name, options = draw.one_of(*ops), dict[str, Any]()
    trial = Trial(name, draw, draw.one_of(*MANNERS, "vjp", "vjp", "vjp"), views=0.3, nans=0.1)
    try:
        options = _options(trial, device)
        rounds_as = np.dtype(np.float16) if options.get("tf32") and trial.dtype == "f4" else None
        with dnn.options(**options):
            trial.run(str(device), queues[number % len(queues) :] + queues, rounds_as)
    except Exception as error:
        if isinstance(error, dnn.UnsupportedError) and options.get("engine"):
            return name, "declined"
        is_wrong = type(error) is AssertionError and str(error)
        detail = error if is_wrong else "".join(traceback.format_exception(error, limit=-3))
        print(f"case {number}: {trial} with {options}\n    {detail}", flush=True)
        return name, "wrong" if is_wrong else "failed"
    return name, "ill-conditioned" if trial.needed_sensitivity else "right"


def memory_in_use(device: Device) -> tuple[int, int]:
    """The bytes of this process on the host, and those taken from its pool on the device."""
    gc.collect()
    used = 0
    if device.is_gpu:
        with device.active():
            streams.release_held(wait=True)
            key = driver.api().CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT
            used = int(driver.call("cuMemPoolGetAttribute", memory._pool(device), key))
    return psutil.Process().memory_info().rss, used


def _rounds(settings: argparse.Namespace) -> Iterator[range]:
    """The next cases that no process has taken, until they or the time run out."""
    stop = settings.first + settings.cases
    while time.time() < settings.deadline:
        with _next.get_lock():
            start, _next.value = _next.value, _next.value + _ROUND
        if start >= stop:
            return
        yield range(start, min(start + _ROUND, stop))


_next: Any = None


def _share(counter: Any) -> None:
    global _next
    _next = counter


def _work(settings: argparse.Namespace) -> Record:
    device, record, done = parse(settings.device), Record(), 0
    ops = [name for name in settings.ops for _ in range(_WEIGHTS.get(name, 1))]

    def timed(number: int) -> tuple[str, str, float]:
        start = time.perf_counter()
        return *run_case(number, ops, device, queues), time.perf_counter() - start

    for numbers in _rounds(settings):
        # New threads and streams each time, since whatever they leave behind adds up.
        with device.active():
            queues = [None, *(streams.private() for _ in range(3 * device.is_gpu))]
        with ThreadPoolExecutor(settings.threads) as pool:
            for name, outcome, seconds in pool.map(timed, numbers):
                record.counts[outcome] += 1
                record.seconds[name] += seconds
        done += len(numbers)
        record.memory.append(Memory(done, *memory_in_use(device)))
    return record


def drift(history: list[Memory]) -> tuple[float, float] | None:
    """Bytes of host and device memory for each case, over the last third. None if it is short."""
    late = np.array(history[len(history) * 2 // 3 :], float)
    if len(late) < 6:
        return None
    slopes = [(b[1:] - a[1:]) / (b[0] - a[0]) for a, b in itertools.combinations(late, 2)]
    host, device = np.median(slopes, axis=0)
    return host, device


def report(records: list[Record], seconds: float) -> bool:
    """Print the totals and the memory of the average process. True if all is well."""
    counts = sum((record.counts for record in records), Counter[str]())
    print(f"{counts.total():,} cases in {seconds:.0f} s: {dict(counts.most_common())}")
    busy = sum((record.seconds for record in records), Counter[str]())
    print("Most time:", ", ".join(f"{n} {t / busy.total():.0%}" for n, t in busy.most_common(5)))
    histories = [record.memory for record in records if record.memory]
    print("Part of the run   Host MiB   Device MiB in use")
    for tenth in range(1, 11):
        _, host, device = np.mean([h[(len(h) - 1) * tenth // 10] for h in histories], axis=0)
        print(f"{tenth / 10:15.0%}{host / _MIB:11.1f}{device / _MIB:20.2f}")
    drifts = [found for found in map(drift, histories) if found]
    is_level = True
    if drifts:
        host, device = np.mean(drifts, axis=0)
        is_level = host <= HOST_DRIFT and device <= DEVICE_DRIFT
        print(f"Memory is {'level' if is_level else 'NOT level'}: ", end="")
        print(f"{host:,.0f} bytes a case on the host and {device:,.0f} on the device, at the end")
    else:
        print("The run was too short to judge memory")
    return is_level and not counts["wrong"] and not counts["failed"]


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.soak", description=__doc__.split("\n")[0]
    )
    parser.add_argument("--device", default=dnn.devices()[:2][-1], help="default: %(default)s")
    parser.add_argument("--cases", type=int, default=20000, help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after so long")
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--processes", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--threads", type=int, default=2, help="in each; default: %(default)s")
    parser.add_argument(
        "--ops", nargs="+", choices=catalogue.OPS, default=catalogue.OPS, metavar="OP"
    )
    settings = parser.parse_args()
    if min(settings.cases, settings.seconds, settings.processes, settings.threads) <= 0:
        parser.error("cases, seconds, processes and threads must be positive")
    start = time.time()
    settings.deadline = start + settings.seconds
    context = multiprocessing.get_context("spawn")
    counter = context.Value("q", settings.first)
    # What a soak tunes must not steer the user's own programs.
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("ANYDNN_CACHE_DIR", folder)
        os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
        with ProcessPoolExecutor(settings.processes, context, _share, (counter,)) as pool:
            records = list(pool.map(_work, [settings] * settings.processes))
    return 0 if report(records, time.time() - start) else 1


if __name__ == "__main__":
    raise SystemExit(main())
