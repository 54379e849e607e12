"""Attention's two passes, as the graphs that cuDNN turns into its fused kernels."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from anydnn.arrays.operands import ALIGNMENT
from anydnn.engines.cudnn import faults, graphs
from anydnn.engines.cudnn.attention_graph import AttentionGraph
from anydnn.engines.engine import Call, Candidate, Kernel, Rank, Target, offers, solves
from anydnn.engines.kernels.attention.tiled import backward_afresh, refuse_ranges
from anydnn.errors import UnsupportedError
from anydnn.problems.attention import Attention, AttentionBackward, AttentionPass
from anydnn.problems.problem import Tensor

_GRID = 65535
_FEWEST_KEYS = 16
"""cuDNN rounds the weights to 16 bits. With fewer keys that shows, and there is little to gain."""


@offers(Attention, AttentionBackward)
def _attention(problem: AttentionPass, target: Target) -> Iterator[Candidate]:
    faults.refuse_known(problem)
    _refuse_sizes(problem, target)
    _refuse_strides(problem)
    if isinstance(problem, Attention) and problem.statistics:
        _require_backward(problem, target)
    graph = AttentionGraph(problem)
    for candidate in graphs.candidates(graph.graph, problem.q.dtype, target):
        # All are compiled at run time, and still far ahead of anything else.
        yield Candidate(candidate.name, partial(_build, problem, graph, candidate), Rank.USUAL)


@solves(AttentionBackward, name="afresh", rank=Rank.LAST)
def _last_resort(problem: AttentionBackward, target: Target) -> Kernel:
    """cuDNN may fail to compile the backward pass of a forward pass that it has already run."""
    _refuse_sizes(problem, target)
    return backward_afresh(problem, target)


def _refuse_sizes(problem: AttentionPass, target: Target) -> None:
    refuse_ranges(problem)
    widths = problem.q.shape[3], problem.v.shape[3]
    is_backward, capability = isinstance(problem, AttentionBackward), target.device.capability
    widest = 128 if is_backward and capability // 10 != 9 else 256
    if problem.q.dtype.itemsize != 2 or capability < 80:
        raise UnsupportedError("needs 16-bit data, and compute capability 8.0 or later")
    if any(width % 8 or width > widest for width in widths):
        raise UnsupportedError(f"needs head widths that are multiples of 8, up to {widest}")
    if max(problem.q.shape[:2]) > _GRID or any(t.span >> 31 for t in problem.tensors.values()):
        raise UnsupportedError(f"needs batch and heads up to {_GRID}, and under 2**31 elements")
    if problem.k.shape[2] < _FEWEST_KEYS:
        raise UnsupportedError(f"needs {_FEWEST_KEYS} keys or more")
    if problem.scale <= 0:
        raise UnsupportedError("needs a positive scale")
    if is_backward and target.options.deterministic:
        raise UnsupportedError("sums the gradient of the queries in no fixed order")


def _refuse_strides(problem: AttentionPass) -> None:
    mask = problem.mask
    if mask and (mask.dtype == np.bool_ or mask.shape[3] == 1):
        raise UnsupportedError("needs an additive mask with a value for each key")
    if problem.peaks:
        raise UnsupportedError("needs the peaks taken off the mask beforehand")
    if mask and not (mask.is_packed((0, 1, 2, 3)) and mask.alignment == ALIGNMENT):
        raise UnsupportedError("needs a packed and aligned mask")
    for name, tensor in problem.tensors.items():
        if tensor.ndim == 4 and tensor is not mask and not _has_rows(tensor):
            raise UnsupportedError(f"needs the rows of {name} packed, aligned and apart")


def _has_rows(tensor: Tensor) -> bool:
    *outer, step = (s for s, n in zip(tensor.strides, tensor.shape, strict=True) if n > 1)
    is_aligned = tensor.alignment == ALIGNMENT and all(s > 0 and s % 8 == 0 for s in outer)
    return step == 1 and is_aligned and not tensor.overlaps_itself


def _require_backward(problem: Attention, target: Target) -> None:
    """No other family could finish the job."""
    if problem.learns_mask:
        raise UnsupportedError("has no gradient for the mask")
    limit = target.options.workspace_limit
    candidates = _attention(problem.backward(problem.y, None, problem.key, {}), target)
    if not any(limit is None or c.build().workspace_size <= limit for c in candidates):
        raise UnsupportedError(f"needs a workspace over {limit} bytes for the backward pass")


def _build(problem: AttentionPass, graph: AttentionGraph, candidate: Candidate) -> Kernel:
    """With the graph's scratch tensors after cuDNN's own workspace, and its scalars on the host."""
    inner = candidate.build()
    places = {tensor.storage: (slot, 0) for slot, tensor in enumerate(problem.tensors.values())}
    workspace, host, size = len(places), len(places) + 1, inner.workspace_size
    addresses = []
    for operand in graph.operands:
        if isinstance(operand, np.ndarray):
            addresses.append((host, operand.ctypes.data))
            continue
        if operand.storage not in places:
            start = -(-size // 256) * 256
            places[operand.storage], size = (workspace, start), start + operand.storage.nbytes
        slot, start = places[operand.storage]
        addresses.append((slot, start + operand.offset))
    addresses += [(workspace, 0)] if inner.workspace_size else []
    spare = (0,) if size else (0, 0)

    def launch(pointers: Sequence[int], call: Call, scalars: object = graph.operands) -> None:
        bases = (*pointers, *spare)
        inner.launch([bases[slot] + offset for slot, offset in addresses], call)

    return Kernel(launch, size)
