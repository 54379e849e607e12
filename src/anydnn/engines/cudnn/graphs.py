"""From a cuDNN graph to candidates, keeping only the engines whose arithmetic the options allow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Literal

from anydnn import cudnn
from anydnn.arrays import dtypes
from anydnn.engines.engine import Call, Candidate, Kernel, Rank, Target
from anydnn.errors import ArgumentError, UnsupportedError

_MODES: dict[Literal["a", "fallback"], int] = {"a": 32, "fallback": 4}
"""The heuristics to ask, and how many of their answers to take."""


def candidates(
    graph: cudnn.Graph,
    dtype: dtypes.DType,
    target: Target,
    without: frozenset[str] = frozenset(),
    wanted: frozenset[str] = frozenset(),
) -> Iterator[Candidate]:
    """The graph's real tensors are the problem's, in order.

    `without` and `wanted` name notes of engines. One that lacks a wanted note is not a usual one.
    """
    device = target.device
    banned = _banned_notes(dtype, target) | without
    names: set[str] = set()
    for mode, most in _MODES.items():
        configs = graph.configs(mode, device.index, device.profile)
        for config in islice((config for config in configs if not config.notes & banned), most):
            if config.name not in names:
                names.add(config.name)
                best = Rank.SECOND if wanted - config.notes else Rank.USUAL
                rank = max(_rank(config, mode), best)
                yield Candidate(config.name, partial(_build, config), rank)
    if not names:
        raise UnsupportedError(f"has no engine for this graph without {', '.join(sorted(banned))}")


def named(
    name: str, graph: cudnn.Graph, dtype: dtypes.DType, target: Target, without: frozenset[str]
) -> Candidate | None:
    """The one of that name, if cuDNN takes it and the notes allow it. No heuristics are asked."""
    try:
        config = graph.config(name, target.device.index, target.device.profile)
    except (ArgumentError, UnsupportedError):
        return None
    if config.notes & (_banned_notes(dtype, target) | without):
        return None
    return Candidate(name, partial(_build, config), _rank(config, "a"))


def has_tensor_cores(dtype: dtypes.DType, target: Target) -> bool:
    return dtype.itemsize == 2 or (dtype == dtypes.FLOAT32 and target.options.tf32)


def _banned_notes(dtype: dtypes.DType, target: Target) -> set[str]:
    """The kinds of engine that would be less accurate than the dtype, or that an option forbids."""
    banned = {"down_convert_inputs", "reduced_precision_reduction"}
    if dtype == dtypes.FLOAT32 and not target.options.tf32:
        banned.add("tensor_core")
    if dtype.itemsize == 2:
        banned.add("winograd")  # its transforms are rounded to 16 bits
    if target.options.fft is False:
        banned.add("fft")
    if target.options.deterministic:
        banned.add("nondeterministic")
    return banned


def _rank(config: cudnn.Config, mode: str) -> Rank:
    """Compiling would stall every new shape, and an FFT spreads one NaN over a whole image."""
    if mode == "fallback":
        return Rank.LAST
    return Rank.SECOND if config.notes & {"runtime_compilation", "fft"} else Rank.USUAL


def _build(config: cudnn.Config) -> Kernel:
    plan = config.build()
    execute = plan.execute

    def with_workspace(pointers: Sequence[int], call: Call) -> None:
        execute(pointers[:-1], pointers[-1], call.stream)

    def without_workspace(pointers: Sequence[int], call: Call) -> None:
        execute(pointers, 0, call.stream)

    return Kernel(with_workspace if plan.workspace_size else without_workspace, plan.workspace_size)
