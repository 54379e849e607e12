"""Generators, and the key from which one call makes all its random numbers."""

import importlib
import os
import sys
import threading
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anydnn.arrays import tracers
from anydnn.arrays.host import HostData, LiveData
from anydnn.errors import ArgumentError
from anydnn.graph.scope import refuse_in_capture, symbolic_graph
from anydnn.runtime.undo import on_failure

_WORD = np.dtype(np.uint64)
_LIMIT = 1 << 64
_lock = threading.Lock()  # one for all generators, which leaves each of them plain data


def autograd_pass() -> int:
    """The number of the backward pass that PyTorch is running in this thread, or -1."""
    return int(_torch_private().backward_pass()) if "torch._C" in sys.modules else -1


@cache
def _torch_private() -> ModuleType:
    return importlib.import_module("anydnn.arrays.torch_private")


class Generator:
    """A source of random masks that gives a new one for each call that it is passed to.

    It is a seed and a count of calls, so it belongs to no device. Threads may share it. A copy,
    or a pickle, goes on from the same point by itself.

    Parameters
    ----------
    seed : int in [0, 2**64), optional
        By default, one from the operating system. The first call draws what ``rng=seed`` does.

    Examples
    --------
    >>> rng = dnn.Generator(7)
    >>> saved = rng.state
    >>> first = dnn.dropout(np.ones(100), 0.5, rng=rng)
    >>> rng.state
    array([7, 1], dtype=uint64)
    >>> rng.state = saved
    >>> np.array_equal(dnn.dropout(np.ones(100), 0.5, rng=rng), first)
    True
    """

    _set_in_pass = -1
    """The backward pass of PyTorch's during which it was made or rewound, if any."""

    def __init__(self, seed: int | np.integer[Any] | None = None) -> None:
        if seed is not None and not _is_word(seed):
            raise ArgumentError(f"Generator: seed must be an integer in [0, 2**64); got {seed!r}")
        self._state = (int.from_bytes(os.urandom(8)) if seed is None else int(seed), 0)
        self._set_in_pass = autograd_pass()
        if seed is not None and (graph := symbolic_graph()):  # each call would make it anew
            graph.live[LiveData(partial(self._rewind, self._state), 0, _WORD)] = None

    @property
    def state(self) -> NDArray[np.uint64]:
        """A copy of the seed and the count. Assign it to go back to that point."""
        return np.array(self._state, _WORD)

    @state.setter
    def state(self, value: ArrayLike) -> None:
        refuse_in_capture("Generator: state")
        words = np.array(value, object)  # NumPy would round a list with a large seed to floats
        if words.shape != (2,) or not all(map(_is_word, words)):
            raise ArgumentError(
                "Generator: state must be two integers in [0, 2**64), as it was read; "
                f"got {value!r}"
            )
        with _lock:
            self._state = (int(words[0]), int(words[1]))
        self._set_in_pass = autograd_pass()

    def __repr__(self) -> str:
        return "<Generator with seed {} after {} calls>".format(*self._state)

    def _draw(self) -> NDArray[np.uint64]:
        if autograd_pass() not in (-1, self._set_in_pass):
            raise ArgumentError(
                "a Generator cannot draw during PyTorch's backward pass, where a call that is "
                "being computed again would get another mask. Use anydnn.torch under "
                "torch.utils.checkpoint, or pass a seed"
            )
        tracers.refuse_to_freeze()
        with _lock:
            seed, count = before = self._state
            self._state = after = (seed, (count + 1) % _LIMIT)
        on_failure(partial(self._take_back, before, after))
        return np.array(before, _WORD)

    def _rewind(self, state: tuple[int, int]) -> tuple[()]:
        self._state = state
        return ()

    def _take_back(self, before: tuple[int, int], after: tuple[int, int]) -> None:
        """Not if another thread has drawn since, whose mask would then come twice."""
        with _lock:
            if self._state is after:
                self._state = before


Rng = int | np.integer[Any] | Generator | None

_default = Generator()


def key(rng: Rng | HostData) -> HostData:
    """The seed and the count for one call. A generator advances only when the call runs."""
    if isinstance(rng, HostData):  # a call that is stated again keeps its mask
        return rng
    if rng is None or isinstance(rng, Generator):
        return LiveData((rng or _default)._draw, 2, _WORD)
    seed = rng if _is_word(rng) else tracers.seed_of(rng)
    if seed is None:
        raise ArgumentError(
            "rng must be an anydnn.Generator or an integer in [0, 2**64), or a JAX key; "
            f"got {rng!r}"
        )
    return HostData((int(seed), 0), _WORD)


def _is_word(value: Any) -> bool:
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    return is_integer and 0 <= int(value) < _LIMIT


def _after_fork() -> None:
    """Workers must not all drop the same elements."""
    _lock.release()
    _default.state = Generator().state


if sys.platform != "win32":
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork
    )
