"""Attention's two passes, as the graphs that cuDNN turns into its fused kernels.

Masks and dropout are left to our kernel, which is as fast with them. On 9.19, cuDNN's gradients are
wrong where a mask has one row for all queries, through NVIDIA's own front end too. Its results are
wrong where a row of a mask holds only huge numbers, such as -1e9, and its dropout masks for two
seeds correlate by up to 3.5%.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from anydnn.engines.cudnn import faults, graphs
from anydnn.engines.cudnn.attention_graph import AttentionGraph
from anydnn.engines.engine import Call, Candidate, Kernel, Rank, Target, offers, solves
from anydnn.engines.kernels.attention.flash import backward_afresh, has_rows
from anydnn.errors import UnsupportedError
from anydnn.problems.attention import Attention, AttentionBackward, AttentionPass

_GRID = 65535
_SHORTEST = 16
"""With one query, causal attention is among the known issues of 9.18, and the gradient is NaN on
9.19 and 9.26 where the scores are all below about -88. Such short ones gain nothing."""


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
    if not problem.is_plain:
        raise UnsupportedError(
            'is not used with a mask, dropout, lengths, a window or causal="end"'
        )
    widths = problem.q.shape[3], problem.v.shape[3]
    is_backward, capability = isinstance(problem, AttentionBackward), target.device.capability
    widest = 128 if is_backward and capability // 10 != 9 else 256
    if problem.q.dtype.itemsize != 2 or capability < 80:
        raise UnsupportedError("needs 16-bit data, and compute capability 8.0 or later")
    if any(width % 8 or width > widest for width in widths):
        raise UnsupportedError(f"needs head widths that are multiples of 8, up to {widest}")
    if max(problem.q.shape[:2]) > _GRID or any(t.span >> 31 for t in problem.tensors.values()):
        raise UnsupportedError(f"needs batch and heads up to {_GRID}, and under 2**31 elements")
    if min(problem.scores_shape[2:]) < _SHORTEST:
        raise UnsupportedError(f"needs {_SHORTEST} queries and keys, or more")
    if problem.scale <= 0:
        raise UnsupportedError("needs a positive scale")
    if is_backward and target.options.deterministic:
        raise UnsupportedError("sums the gradient of the queries in no fixed order")


def _refuse_strides(problem: AttentionPass) -> None:
    for name, tensor in problem.matrices.items():
        is_forwards = all(s > 0 for s, n in zip(tensor.strides, tensor.shape, strict=True) if n > 1)
        if not (has_rows(tensor) and is_forwards) or tensor.overlaps_itself:
            raise UnsupportedError(f"needs the rows of {name} packed, aligned and apart")


def _require_backward(problem: Attention, target: Target) -> None:
    """No other family could finish the job."""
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
