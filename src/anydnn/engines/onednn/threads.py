"""How many OpenMP threads oneDNN may use. PyTorch and threadpoolctl set the same count."""

import atexit
import ctypes
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar
from weakref import WeakSet

from anydnn.engines.onednn.library import load
from anydnn.errors import UnsupportedError

T = TypeVar("T")

_has_started_threads = _has_lost_threads = False
_locks: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)
_busy: "WeakSet[threading.RLock]" = WeakSet()
"""A lock for each thread, held while it is inside oneDNN."""
_joining = threading.RLock()
_paused: "list[threading.RLock]" = []


class _Own(threading.local):
    def __init__(self) -> None:
        self.busy = threading.RLock()
        with _joining:
            _busy.add(self.busy)


_own = _Own()


def allowed() -> int:
    """For the calling thread, now."""
    openmp = load().file
    if _has_lost_threads or not openmp.omp_get_max_active_levels():
        return 1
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
        with _own.busy:
            yield
    finally:
        openmp.omp_set_num_threads(before)
        openmp.omp_set_dynamic(was_dynamic)


def apart(function: Callable[[], T]) -> T:
    """Call it in a new thread that has this one's count. The caller is inside `exactly`."""
    from concurrent.futures import Future  # it brings `logging`, and this file is always imported

    openmp, outcome = load().file, Future[T]()
    count = openmp.omp_get_max_threads()

    def work() -> None:
        try:
            openmp.omp_set_num_threads(count)
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=work, name="anydnn-onednn", daemon=False)
    try:
        thread.start()
    except RuntimeError as error:
        raise UnsupportedError(f"needs a thread to compile in: {error}") from None
    thread.join()
    return outcome.result()


def lock(address: int) -> threading.Lock:
    """For the memory that starts there."""
    return _locks[address % 251]


def _pause() -> None:
    """Wait for other threads to leave oneDNN, and keep them out.

    A forked child would inherit the locks that they hold, and at exit it unmaps the code they run.
    """
    _joining.acquire()
    for busy in list(_busy):
        busy.acquire()
        _paused.append(busy)


def _resume() -> None:
    while _paused:
        _paused.pop().release()
    _joining.release()


def _after_fork() -> None:
    """GNU OpenMP would wait for ever on threads that any library started in the parent."""
    global _has_lost_threads
    _resume()
    _locks.clear()
    try:
        openmp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:
        return
    _has_lost_threads = True
    if _has_started_threads:  # or PyTorch would hang, because of us
        openmp.omp_set_num_threads(1)


class _Exit:
    """Pauses when `atexit` drops it, after all handlers: one of those may wait for a thread."""

    is_due = False  # `multiprocessing` drops the handlers at the start of a child, uncalled

    def __call__(self) -> None:
        self.is_due = True

    def __del__(self) -> None:
        if self.is_due:
            _pause()


atexit.register(_Exit())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_after_fork)
