"""Making sure that MPI ranks are about to do the same thing. Otherwise they would hang."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from anydnn.errors import ArgumentError, Error

_abandoned: list[object] = []
"""Requests that timed out. MPI cannot cancel them, and may still write into their buffers."""


@contextmanager
def agreed(comm: Any, timeout: float) -> Iterator[dict[str, object]]:
    """Leave the block only if it has ended well on every rank, with the same facts put in.

    An error on one rank, or a difference between two, is an error on all.
    """
    facts: dict[str, object] = {}
    try:
        yield facts
    except Exception as error:
        _compare(comm, timeout, {}, f"{type(error).__name__}: {error}")
        raise
    _compare(comm, timeout, {name: str(value) for name, value in facts.items()}, None)


def _compare(comm: Any, timeout: float, facts: dict[str, str], failure: str | None) -> None:
    digest = hashlib.blake2b(repr((sorted(facts.items()), failure)).encode(), digest_size=8)
    digests = np.empty(comm.size, np.uint64)
    _wait(comm.Iallgather(np.frombuffer(digest.digest(), np.uint64), digests), timeout)
    if (digests == digests[0]).all():
        return
    everyone, failures = zip(*comm.allgather((facts, failure)), strict=True)
    if failure:
        return
    for rank, reason in enumerate(failures):
        if reason:
            raise Error(f"DataParallel: rank {rank} failed with {reason}")
    first = everyone[0]
    rank, other = next(item for item in enumerate(everyone) if item[1] != first)
    lines = [
        f"{name}: {first.get(name, 'none')} on rank 0, {other.get(name, 'none')} on rank {rank}"
        for name in first | other
        if first.get(name) != other.get(name)
    ]
    raise ArgumentError("\n  ".join(["DataParallel: the ranks disagree:", *lines]))


def _wait(request: Any, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not request.Test():
        if time.monotonic() > deadline:
            _abandoned.append(request)
            raise Error(
                f"DataParallel: not every rank has come after {timeout} s, and the communicator "
                "cannot be used again. Give each rank the same number of steps, or raise timeout"
            )
        time.sleep(0)
