"""Runs rows one at a time in a worker process, so that a crash costs one row and no more."""

import gc
import importlib
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from tempfile import TemporaryDirectory

import torch

import anydnn as dnn
from benchmarks.row import Outcome, Row


def run(
    ids: Sequence[str], compiled: bool, catalogue: str = "benchmarks.rows"
) -> Iterator[tuple[str, Outcome]]:
    """Yield each row's outcome. Workers find the rows in the `ROWS` of the module `catalogue`."""
    rows = [_find(catalogue, name) for name in ids]
    if not torch.cuda.is_available():
        for row in rows:
            if row.needs_gpu:
                yield row.id, Outcome(skipped="PyTorch finds no GPU")
        rows = [row for row in rows if not row.needs_gpu]
    if not rows:
        return
    to_compile = [row.id for row in rows if compiled and row.precompile]

    worker = _processes(1, bool(to_compile))
    try:
        worker.submit(_probe)  # it starts up while the others compile
        if len(to_compile) > 1:
            _precompile_all(catalogue, to_compile)
        for row in rows:
            start, outcome = time.perf_counter(), Outcome()
            with outcome.attempt("ours"):
                outcome = worker.submit(_measure, catalogue, row.id, compiled).result()
            _progress(row.id, start, outcome)
            yield row.id, outcome
            if outcome.failures and not _healthy(worker):
                worker.shutdown()
                worker = _processes(1, bool(to_compile))
    finally:
        worker.shutdown()


def _find(catalogue: str, name: str) -> Row:
    row: Row = importlib.import_module(catalogue).ROWS[name]
    return row


def _processes(count: int, compiled: bool) -> ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(count, context, initializer=_set_up, initargs=(compiled,))


def _set_up(compiled: bool) -> None:
    torch.backends.cudnn.allow_tf32 = False  # as ours
    if compiled:
        # Each row has a process to compile in; a pool of compilers in each would only start slowly.
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        importlib.import_module("torch._inductor.compile_fx")
        # Launch sizes picked while other processes shared the GPU must not reach the timed run.
        torch._inductor.config.autotune_local_cache = False


def _precompile_all(catalogue: str, ids: Sequence[str]) -> None:
    start = time.perf_counter()
    with _processes(min(len(ids), os.cpu_count() or 1), compiled=True) as pool:
        jobs = {name: pool.submit(_precompile, catalogue, name) for name in ids}
    for name, job in jobs.items():
        if error := job.exception():  # the timed run compiles it again, and reports a failure
            print(f"{name} was not compiled ahead: {error!r}", file=sys.stderr)
    _progress("torch.compile", start, Outcome())


def _precompile(catalogue: str, name: str) -> None:
    if precompile := _find(catalogue, name).precompile:
        precompile()


def _measure(catalogue: str, name: str, compiled: bool) -> Outcome:
    gc.collect()  # the last row's graphs must not be destroyed in the middle of this row's capture
    torch.backends.cudnn.benchmark = True
    outcome = Outcome()
    with outcome.attempt("ours"), TemporaryDirectory() as folder, dnn.options(tune=False):
        # An untuned call would use any winner that another row's tuning has left in the caches.
        os.environ["ANYDNN_CACHE_DIR"] = folder
        dnn.cache.clear()
        outcome.timing = _find(catalogue, name).measure(outcome, compiled)
    return outcome


def _probe() -> None:
    """Fails after an illegal access or an abandoned capture, which spoil the whole process."""
    if torch.cuda.is_available():
        torch.randn(1, device="cuda").item()
        torch.cuda.empty_cache()


def _healthy(worker: ProcessPoolExecutor) -> bool:
    try:
        worker.submit(_probe).result()
    except Exception:
        return False
    return True


def _progress(name: str, start: float, outcome: Outcome) -> None:
    line = f"[{time.perf_counter() - start:5.1f} s] {name}"
    if timing := outcome.timing:
        times = {"ours": timing.ours, **timing.peers}
        line += ": " + ", ".join(f"{who} {us:.1f}" for who, us in times.items())
    if outcome.failures:
        line += f"  FAILED: {', '.join(outcome.failures)}"
    print(line, file=sys.stderr, flush=True)
