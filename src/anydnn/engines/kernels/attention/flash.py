"""Flash attention on tensor cores, on the flash_*.cu files.

Lengths and strides reach the kernels at launch, so a few compiled kernels serve them all.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from anydnn.arrays import dtypes
from anydnn.arrays.operands import ALIGNMENT
from anydnn.engines.engine import ANY_LENGTH, Call, Candidate, Kernel, Rank, Target, offers
from anydnn.engines.kernels.attention import rivals
from anydnn.engines.kernels.attention.flash_launches import (
    WIDEST,
    geometry,
    launches,
)
from anydnn.engines.kernels.launches import Late, assemble, with_late_strides
from anydnn.errors import UnsupportedError
from anydnn.problems.attention import Attention, AttentionBackward, AttentionPass, Causal
from anydnn.problems.problem import Tensor

P = TypeVar("P", bound=AttentionPass)

_WIDEST_KEYS = 576
"""Of 16-bit keys in a forward pass alone. The least tiles then fit every card from 8.0 on."""
_FEW_QUERIES = 16
_LENGTHS = (128, 1024, 8192, ANY_LENGTH.stop)
"""The keys of a few queries are divided into the parts that would suit the next of these."""
_BY_QUERY = ("q", "y", "dy", "dq")


def suits(problem: AttentionPass, target: Target) -> bool:
    """Whether it runs both passes of the problem, if need be in an adapted form."""
    dtype, capability = problem.q.dtype, target.device.capability
    is_narrow = max(problem.q.shape[3], problem.v.shape[3]) <= WIDEST
    if dtype.itemsize == 2:
        may_be_wide = capability >= 80 and not problem.statistics
        fits = is_narrow or (may_be_wide and problem.q.shape[3] <= _WIDEST_KEYS)
    else:  # with one key the result is its value, of which a split would drop the last bit
        fits = is_narrow and dtype == dtypes.FLOAT32 and problem.k.shape[2] > 1
    oldest = 75 if dtype == dtypes.FLOAT16 else 80
    return fits and capability >= oldest and max(problem.scores_shape) < ANY_LENGTH.stop


@offers(Attention, AttentionBackward, rank=Rank.FIRST)
def _flash(problem: AttentionPass, target: Target) -> list[Candidate]:
    _refuse(problem, target)
    yields = isinstance(problem, Attention) and rivals.cudnn_goes_first(problem, target)
    rank = Rank.USUAL if yields else Rank.FIRST
    build = partial(_build, problem, target)
    ways = {"flash": True, "flash_undivided": False}  # the second needs no workspace
    return [Candidate(name, partial(build, divides), rank) for name, divides in ways.items()]


def backward_afresh(problem: AttentionBackward, target: Target) -> Kernel:
    """After another family's forward pass. It runs ours again, for statistics that it can read."""
    _refuse(problem, target)
    assert problem.statistics
    own = replace(problem, statistics=problem.statistics.like())
    passes = own.forward(problem.y.like()), own
    steps = [step for each in passes for step in launches(_packed(each), target, divides=False)]
    return assemble(problem, target, *steps)


def has_rows(tensor: Tensor) -> bool:
    """Whether each row is a run of whole, aligned packs of 16 bytes."""
    sizes = (*tensor.broadcast_strides[:3], tensor.shape[3])
    is_aligned = not any(n * tensor.dtype.itemsize % ALIGNMENT for n in sizes)
    return tensor.strides[3] == 1 and tensor.alignment == ALIGNMENT and is_aligned


def _refuse(problem: AttentionPass, target: Target) -> None:
    if not suits(problem, target):
        raise UnsupportedError(
            f"needs head widths up to {WIDEST}, and float16; or from compute capability 8.0 on, "
            "bfloat16, or float32 with several keys"
        )
    for name, tensor in problem.matrices.items():
        if not has_rows(tensor):
            raise UnsupportedError(f"needs the rows of {name} packed, in multiples of 16 bytes")
    if problem.mask and problem.mask.shape[3] > 1 and problem.mask.strides[3] != 1:
        raise UnsupportedError("needs the rows of the mask packed")


def _build(problem: AttentionPass, target: Target, divides: bool) -> Kernel:
    is_one_strip = problem.v.shape[3] <= WIDEST
    if problem.q.shape[2] <= _FEW_QUERIES and is_one_strip and not problem.statistics:
        return _for_any_length(problem, target, divides)
    return assemble(problem, target, *launches(_packed(problem), target, divides))


def _for_any_length(problem: AttentionPass, target: Target, divides: bool) -> Kernel:
    """The length and strides of the keys come with each launch, which also picks the parts."""
    packed, k = _packed(problem), problem.k
    late = geometry(_packed(with_late_strides(problem)), Late(k.shape[2]))
    if packed.mask and packed.mask.shape[3] > 1:  # no kernel may count on rows of whole packs
        packed = replace(packed, mask=replace(packed.mask, shape=(*packed.mask.shape[:3], 3)))
    by_grid: dict[tuple[int, ...], Kernel] = {}
    kernels = []
    for length in _LENGTHS:
        longest = replace(packed, k=replace(k, shape=(*k.shape[:2], length, k.shape[3])))
        first, *rest = launches(longest, target, divides)
        if first.grid not in by_grid:
            first = replace(first, constants=(late, *first.constants[1:]))
            by_grid[first.grid] = assemble(problem, target, first, *rest)
        kernels.append(by_grid[first.grid])

    def launch(pointers: Sequence[int], call: Call) -> None:
        length = call.extents.length if call.extents else k.shape[2]
        kernels[bisect_left(_LENGTHS, length)].launch(pointers, call)

    return Kernel(launch, max(kernel.workspace_size for kernel in kernels), takes_extents=True)


def _packed(problem: P) -> P:
    """With one query, the heads that share a key head become its queries: a tile holds them all."""
    _, heads, queries, _ = problem.scores_shape
    group = heads // problem.k.shape[1]
    if queries > 1 or group == 1:
        return problem

    def regrouped(tensor: Tensor) -> Tensor:
        (batch, own_heads, _, width), (outer, head, _, step) = tensor.shape, tensor.strides
        if own_heads == 1:
            return tensor
        shape, strides = (batch, heads // group, group, width), (outer, group * head, head, step)
        return replace(tensor, shape=shape, strides=strides)

    tensors = problem.among((*_BY_QUERY, "mask", "dmask"))
    packed = problem.replacing({name: regrouped(tensor) for name, tensor in tensors.items()})
    return replace(packed, causal=Causal.NONE)  # a window then counts from the last key
