"""Attention of one query, as in a step of decoding, on one_query.cu."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.operands import ALIGNMENT
from anydnn.engines.engine import ANY_LENGTH, Candidate, Kernel, Rank, Target, offers
from anydnn.engines.kernels.attention import flash
from anydnn.engines.kernels.attention.flash_launches import geometry
from anydnn.engines.kernels.indexing import divisor
from anydnn.engines.kernels.launches import WARP, Late, Launch, assemble, with_late_strides
from anydnn.engines.kernels.teams import power_of_two
from anydnn.problems.attention import Attention

_MOST_PARTS, _CLUSTERS = 8, 90


@offers(Attention, rank=Rank.FIRST, leads=True, sees_forms=False)
def _one_query(problem: Attention, target: Target) -> Iterator[Candidate]:
    """Nothing here depends on the number of keys, so one kernel serves them all."""
    q, k, mask, device = problem.q, problem.k, problem.mask, target.device
    if q.shape[2] > 1 or problem.statistics or problem.rate or q.dtype.itemsize > 4:
        return
    lanes = power_of_two(max(q.shape[3], problem.v.shape[3])) * q.dtype.itemsize // ALIGNMENT
    has_rows = all(map(flash.has_rows, problem.matrices.values()))
    has_rows &= not mask or mask.shape[3] == 1 or mask.strides[3] == 1
    if not has_rows or lanes > WARP or k.shape[2] >= ANY_LENGTH.stop:
        return
    heads, parts = q.shape[0] * q.shape[1], 1
    if device.capability >= _CLUSTERS:
        parts = min(max(power_of_two(2 * device.multiprocessors // heads + 1) // 2, 1), _MOST_PARTS)
    # Where heads share their keys, tensor cores read those once for all of them.
    is_fastest = q.shape[1] == k.shape[1] and 9 * heads * parts > 4 * device.multiprocessors
    rank = Rank.FIRST if is_fastest or not flash.suits(problem, target) else Rank.SECOND
    yield Candidate("one_query", partial(_build, problem, lanes, parts, target), rank)


def _build(problem: Attention, lanes: int, parts: int, target: Target) -> Kernel:
    (batch, heads, _, keys), mask = problem.scores_shape, problem.mask
    element = "NoMask" if not mask else dtypes.UINT8 if mask.dtype == np.bool_ else mask.dtype
    launch = Launch(
        "attention/one_query.one_query",
        (problem.q.dtype, element, int(bool(mask and mask.shape[3] > 1)), lanes, parts),
        (problem.q, problem.k, problem.v, mask, problem.lengths, problem.y),
        (geometry(with_late_strides(problem), Late(keys)), divisor(heads)),
        (batch * heads * parts,),
        starts_early=True,
        cluster=parts,
    )
    return replace(assemble(problem, target, launch), takes_extents=True)
