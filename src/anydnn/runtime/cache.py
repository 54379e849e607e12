"""The plans that are kept in memory. The least recently used one makes room for a new one."""

import os
import threading
from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Any, NamedTuple

from anydnn import disk as _disk
from anydnn.engines import precedents as _precedents

__all__ = ["CacheInfo", "clear", "info"]

_CAPACITY = 1024
_entries: dict[Hashable, list[Any]] = {}
"""Each plan with the time of its last use. An ordered dict would hash the key twice a call."""
_oldest: list[tuple[int, Hashable]] = []
_lock = threading.RLock()
_hits = _misses = 0


class CacheInfo(NamedTuple):
    """Calls that found their plan, calls that made one, plans held, and the most there can be."""

    hits: int
    misses: int
    size: int
    capacity: int


def info() -> CacheInfo:
    """The state of the plan cache.

    Examples
    --------
    >>> dnn.cache.clear()
    >>> for _ in range(3):
    ...     y = dnn.softmax(np.ones(4))
    >>> dnn.cache.info()
    CacheInfo(hits=2, misses=1, size=1, capacity=1024)
    """
    return CacheInfo(_hits, _misses, len(_entries), _CAPACITY)


def clear(*, disk: bool = False) -> None:
    """Forget the plans in memory, and with `disk` the tuning results and compiled kernels too.

    What `plan`, `vjp` and `capture` have returned keeps working.
    """
    global _hits, _misses
    with _lock:
        _entries.clear()
        _oldest.clear()
        _hits = _misses = 0
    _precedents.clear()
    if disk:
        _disk.clear()


def _find(key: Hashable) -> Any:
    """The plan, or None. A key that holds a list or the like finds nothing."""
    global _hits
    try:
        entry = _entries.get(key)
    except TypeError:
        return None
    if entry is None:
        return None
    _hits += 1
    entry[1] = _hits + _misses
    return entry[0]


def _keep(key: Hashable, plan: object, is_new: bool = True) -> None:
    """`is_new` is false for a plan that another key has brought already."""
    global _misses
    with _lock:
        _misses += is_new
        _entries[key] = [plan, _hits + _misses]
        if len(_entries) > _CAPACITY:
            _drop_oldest()


def _drop_oldest() -> None:
    """One search finds the next ones too. Any that is used meanwhile is then passed over."""
    while True:
        if not _oldest:
            ages = [(entry[1], key) for key, entry in _entries.items()]
            _oldest.extend(sorted(ages, key=itemgetter(0), reverse=True)[-_CAPACITY // 8 :])
        used, key = _oldest.pop()
        if key in _entries and _entries[key][1] == used:
            del _entries[key]
            return


def _forget(is_stale: Callable[[Any], bool]) -> None:
    """Drop the plans with such keys: untuned ones, once there is a new winner to be found."""
    with _lock:
        for key in [key for key in _entries if is_stale(key)]:
            del _entries[key]


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
