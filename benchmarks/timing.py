"""Clocks. Each turns a piece of work into a sampler, which runs it and returns microseconds."""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.accuracy import SAME_FUNCTION, WrongResultError, check

Sampler = Callable[[], float | list[float]]
Step = Callable[[], Sequence[Tensor]]


def medians(samplers: Mapping[str, Sampler], rounds: int, warm_up: int) -> dict[str, Any]:
    """Return each sampler's median. They take turns, shuffled, so that drift hits all alike."""
    samples: dict[str, list[float | list[float]]] = {name: [] for name in samplers}
    order = random.Random(0)
    for _ in range(warm_up + rounds):
        for name in order.sample(list(samplers), len(samplers)):
            samples[name].append(samplers[name]())
    return {
        name: np.median(np.array(times[warm_up:]), axis=0).tolist()
        for name, times in samples.items()
    }


def wall_time(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e6


def queued(call: Callable[[], object], calls: int) -> Sampler:
    """Wall time per call, when `calls` of them are queued on the GPU with one wait at the end."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None

    def burst() -> None:
        for _ in range(calls):
            call()
        wait()

    def sample() -> float:
        wait()
        return wall_time(burst) / calls

    return sample


def after_flush(call: Callable[[], object], flushed: int = 1 << 30) -> Sampler:
    """Device time with a cold L2 cache, for a call on the default stream that no graph can hold.

    Writing the `flushed` bytes has to last until the host has queued the call.
    """
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def sample() -> float:
        torch.zeros(flushed // 4, dtype=torch.int32, device="cuda")
        start.record()
        call()
        end.record()
        torch.cuda.synchronize()
        return float(start.elapsed_time(end)) * 1e3

    return sample


def hand_graphed(step: Step) -> Callable[[], object]:
    """`step` in a CUDA graph, as a PyTorch user would make one. Its inputs stay in place."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        expected = step()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
            results = step()
    torch.cuda.synchronize()
    graph.replay()
    for result, direct in zip(results, expected, strict=True):
        check("the graph's result", result, direct, SAME_FUNCTION)
    return graph.replay


class Replayed:
    """Device time of `step`, replayed from a CUDA graph with a cold L2 cache.

    The graph holds the flush, an event, the step and another event. The launch is over by the time
    the flush is, so nothing that the host does falls between the events. A replay must give
    the results of a direct call if the step `repeats` them, and must write them in any case.
    """

    def __init__(self, step: Step, repeats: bool = True) -> None:
        self._step = step  # it owns the tensors that the graph reads
        l2_size = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
        self._flush = torch.empty(
            max(4 * l2_size, 256 << 20) // 4, dtype=torch.int32, device="cuda"
        )
        self._start = torch.cuda.Event(enable_timing=True, external=True)
        self._end = torch.cuda.Event(enable_timing=True, external=True)
        self._graph = torch.cuda.CUDAGraph()

        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            # Tuning, compiling and per-stream set-up cannot happen during capture.
            step()
            direct = step()
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="relaxed"):
                self._flush.zero_()
                self._start.record()
                self.results = step()
                self._end.record()
        torch.cuda.synchronize()

        # Work launched on some other stream would be missing from the graph, and look very fast.
        for result, earlier in zip(self.results, direct, strict=True):
            # A peer may hand back an operand, as PyTorch does `dy` for a residual's gradient.
            if repeats or result.data_ptr() != earlier.data_ptr():
                result.fill_(torch.nan if result.is_floating_point() else -1)
        self()
        for result, expected in zip(self.results, direct, strict=True):
            if repeats:
                check("the graph's result", result, expected, SAME_FUNCTION)
            elif (result.isnan() & ~expected.isnan()).any():
                raise WrongResultError("the graph left NaN where a direct call gives none")

    def __call__(self) -> float:
        self._graph.replay()
        torch.cuda.synchronize()
        return float(self._start.elapsed_time(self._end)) * 1e3
