"""A call that ``torch.utils.checkpoint`` runs again gets the options and the mask of its first run.

PyTorch restores only its own state, so a `Generator` would have moved on. An ``options`` block may
have ended, and on a GPU the backward pass has its own thread. Under other options another engine
may run, which draws another mask for attention and saves other things for its backward pass.

PyTorch has no hook for this. So a call looks up the stack for the checkpoints that it is in, and
puts a `_Region`, which keeps a record of each call, around the function that they will run again.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from anydnn import settings
from anydnn.arrays.torch_private import checkpointed, is_forward_mode_enabled, saved_tensors_hooks
from anydnn.errors import ArgumentError
from anydnn.graph.op import Arguments, Op
from anydnn.ops.random import Generator, autograd_pass


@dataclass
class _Record:
    options: settings.Options
    key: NDArray[np.uint64] | None = None
    """What the call drew from its generator."""


class _Region:
    """A checkpointed function, with the records of its first run by kind of call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.records: dict[Hashable, list[_Record]] = defaultdict(list)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # `_surroundings` reads this from the frame, so each run has its own.
        pending = {kind: list(records) for kind, records in self.records.items()}  # noqa: F841
        return self._function(*args, **kwargs)


class _Repeating(Generator):
    """Stands in for the user's generator in one call."""

    def __init__(self, source: Generator, record: _Record) -> None:
        self._source, self._record = source, record

    def _draw(self) -> NDArray[np.uint64]:
        record = self._record
        if record.key is None:
            record.key = self._source._draw()
        elif np.array_equal(self._source.state, record.key):
            self._source._draw()  # the function itself has made it anew, or rewound it
        return record.key


_AGAIN = _Region.__call__.__code__


def may_be_checkpointed() -> bool:
    """A quick test, which spares every other call the walk up the stack."""
    # The reentrant kind runs in an autograd function, which turns forward mode off.
    in_function = not (is_forward_mode_enabled() or torch.is_inference_mode_enabled())
    return in_function or saved_tensors_hooks(True) is not None or autograd_pass() >= 0


@contextmanager
def repeatable(op: Op, keywords: Arguments) -> Iterator[Arguments]:
    """Gives the keywords for an eager call, and sets its options."""
    rng, now = keywords.get("rng"), settings.current()
    kind = op, isinstance(rng, Generator)
    regions, pending = _surroundings()
    record = pending[kind].pop(0) if pending.get(kind) else _Record(now)
    for region in regions:
        region.records[kind].append(record)
    if isinstance(rng, Generator):
        keywords = keywords | {"rng": _Repeating(rng, record)}
    if record.options == now:
        yield keywords
    else:
        with settings.under(record.options):
            yield keywords


def options_to_compile(op: Op) -> settings.Options:
    """The reentrant kind runs first without gradients, so its second run compiles another graph."""
    first, now = [record.options for record in _surroundings()[1].get(op, ())], settings.current()
    return first[0] if first and now not in first else now


def check_compiled(op: Op, options: settings.Options) -> None:
    """A graph's options are fixed, and its calls may come in another order than another graph's."""
    regions, pending = _surroundings()
    if op in pending and _Record(options) not in pending[op]:
        raise ArgumentError(
            "checkpoint computes it again with a graph that was compiled under other options than "
            "the first; set them once, with anydnn.configure, before anything is compiled"
        )
    for region in regions:
        region.records[op].append(_Record(options))


def _surroundings() -> tuple[list[_Region], dict[Hashable, list[_Record]]]:
    """The checkpoints that are in their first run, up to one that runs again, and its records."""
    regions: list[_Region] = []
    # The quick test cannot see a first run in this mode, so the second must not count either.
    frame = None if torch.is_inference_mode_enabled() else inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code is _AGAIN:
            return regions, frame.f_locals["pending"]
        if found := checkpointed(frame):
            regions.append(_region(*found))
    return regions, {}


def _region(owner: Any, name: str) -> _Region:
    region = getattr(owner, name)
    if not isinstance(region, _Region):
        setattr(owner, name, region := _Region(region))
    return region
