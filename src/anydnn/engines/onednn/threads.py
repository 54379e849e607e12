"""How many OpenMP threads oneDNN may use. PyTorch and threadpoolctl set the same count."""

import ctypes
import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from anydnn.engines.onednn.library import load

_has_started_threads = _has_lost_threads = False
_locks: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)


def allowed() -> int:
    """For the calling thread, now."""
    if _has_lost_threads:
        return 1
    openmp = load().file
    return int(min(openmp.omp_get_max_threads(), openmp.omp_get_thread_limit()))


@contextmanager
def exactly(count: int) -> Iterator[None]:
    """A primitive divides its work and its scratch by the count at which it was described.

    Given fewer threads, as under ``OMP_DYNAMIC``, it leaves part of the work undone.
    """
    global _has_started_threads
    _has_started_threads |= count > 1
    openmp = load().file
    before, was_dynamic = openmp.omp_get_max_threads(), openmp.omp_get_dynamic()
    try:
        openmp.omp_set_num_threads(count)
        openmp.omp_set_dynamic(False)
        yield
    finally:
        openmp.omp_set_num_threads(before)
        openmp.omp_set_dynamic(was_dynamic)


def lock(address: int) -> threading.Lock:
    """For the memory that starts there."""
    return _locks[address % 251]


def _after_fork() -> None:
    """GNU OpenMP would wait for ever on threads that any library started in the parent."""
    global _has_lost_threads
    _locks.clear()
    try:
        openmp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:
        return
    _has_lost_threads = True
    if _has_started_threads:  # or PyTorch would hang, because of us
        openmp.omp_set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
