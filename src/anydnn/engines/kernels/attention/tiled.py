"""Attention, on tiled.cu. It uses no tensor cores, so it is for what cuDNN declines."""

from dataclasses import replace
from typing import Any

import numpy as np

from anydnn.arrays import dtypes
from anydnn.engines.engine import Kernel, Rank, Target, solves
from anydnn.engines.kernels.indexing import Walk, index_type, pack_width
from anydnn.engines.kernels.launches import BLOCK, Launch, assemble, blocks
from anydnn.engines.kernels.pointwise.dropout import encoded
from anydnn.errors import UnsupportedError
from anydnn.problems.attention import (
    FAR,
    PER_QUERY,
    AdditiveMask,
    Attention,
    AttentionBackward,
    AttentionPass,
    Causal,
    MaskPeaks,
)
from anydnn.problems.problem import Tensor

_TILE, _LANES = 64, 16


@solves(Attention, name="tiled", rank=Rank.LAST)
def _attention(problem: Attention, target: Target) -> Kernel:
    return assemble(problem, target, _writing(problem, "attend", problem.y))


@solves(AttentionBackward, name="tiled", rank=Rank.LAST)
def _attention_backward(problem: AttentionBackward, target: Target) -> Kernel:
    return assemble(problem, target, *_gradients(problem))


def backward_afresh(problem: AttentionBackward, target: Target) -> Kernel:
    """After another family's forward pass. It runs ours again, for statistics that it can read."""
    assert problem.statistics
    own = replace(problem, statistics=problem.statistics.like())
    return assemble(problem, target, _writing(own, "attend", problem.y.like()), *_gradients(own))


def refuse_ranges(problem: AttentionPass) -> None:
    if problem.lengths or problem.window or problem.causal is Causal.END:
        raise UnsupportedError('has no lengths, window or causal="end"')


def _gradients(problem: AttentionBackward) -> list[Launch]:
    height = BLOCK // _LANES
    launches = [
        Launch(
            "attention/tiled.sum_rows",
            (problem.q.dtype,),
            (_inputs(problem), problem.y),
            (_geometry(problem), _strides(problem.y)),
            (blocks(problem.sums.size // PER_QUERY, height),),
            (_LANES, height),
        )
    ]
    if problem.dq:
        launches.append(_writing(problem, "query_gradient", problem.dq))
    if problem.dk:
        launches.append(_writing(problem, "key_gradient", problem.dk, False))
    if problem.dv:
        launches.append(_writing(problem, "key_gradient", problem.dv, True))
    if problem.dmask:
        launches.append(_tiled(problem, "mask_gradient", problem.dmask, _TILE, problem.dmask.dtype))
    return launches


@solves(MaskPeaks, name="rows")
def _mask_peaks(problem: MaskPeaks, target: Target) -> Kernel:
    peaks, keys, height = problem.peaks, problem.mask.shape[3], BLOCK // _LANES
    mask = problem.mask.broadcast((*peaks.shape[:3], keys))
    rows = Walk(tuple((mask.shape[a], (mask.strides[a], peaks.strides[a])) for a in range(3)))
    launch = Launch(
        "attention/tiled.mask_peaks",
        (mask.dtype,),
        (mask, peaks),
        (rows.encoded(), keys, mask.strides[3], problem.causal, FAR),
        (blocks(rows.size, height),),
        (_LANES, height),
    )
    return assemble(problem, target, launch)


@solves(AdditiveMask, name="map")
def _additive_mask(problem: AdditiveMask, target: Target) -> Kernel:
    y = problem.y
    x, peaks = (t.broadcast(y.shape) for t in (problem.x, problem.peaks or y.slice(3, 0, 1)))
    walk = Walk.of([y, x, peaks], y.order)
    length, (*strides, peaks_vary) = walk.axes[-1]
    width = 1 if peaks_vary else pack_width([y, x], length, strides)
    walk = walk.in_packs(width)
    launch = Launch(
        "attention/tiled.additive_mask",
        (x.dtype if problem.peaks else dtypes.UINT8, y.dtype, width, walk.rank, index_type(x, y)),
        (x, problem.peaks, y),
        (walk.encoded(),),
        (blocks(walk.size),),
    )
    return assemble(problem, target, launch)


def _writing(problem: AttentionPass, name: str, out: Tensor, *template: object) -> Launch:
    """Each strip of columns computes the scores again, so strips are as wide as registers allow."""
    width = _TILE if out.shape[3] <= _TILE else 2 * _TILE
    return _tiled(problem, name, out, width, width, *template)


def _tiled(problem: AttentionPass, name: str, out: Tensor, width: int, *template: object) -> Launch:
    batch, heads, rows, columns = out.shape
    dtype = problem.q.dtype
    return Launch(
        f"attention/tiled.{name}",
        (dtype, *template),
        (_inputs(problem), out),
        (_geometry(problem), (out.shape, _strides(out))),
        (batch * heads * blocks(rows, _TILE) * blocks(columns, width),),
        (_LANES, 2 * dtypes.accumulator(dtype).itemsize),
    )


def _inputs(problem: AttentionPass) -> list[Any]:
    """An ``Inputs``, with null pointers for what is absent."""
    names = ("q", "k", "v", "mask", "peaks", "key", "dy", "statistics", "sums")
    return [problem.tensors.get(name) for name in names]


def _geometry(problem: AttentionPass) -> list[object]:
    refuse_ranges(problem)
    q, k, v, mask = problem.q, problem.k, problem.v, problem.mask
    batch, heads, queries, keys = problem.scores_shape
    sizes = (batch, heads, heads // k.shape[1], queries, keys, q.shape[3], v.shape[3])
    mask_type = 1 + [np.bool_, q.dtype, dtypes.FLOAT32].index(mask.dtype) if mask else 0
    masks = (t and t.broadcast(problem.scores_shape) for t in (mask, problem.peaks))
    strides = [_strides(tensor or q) for tensor in (q, k, v, *masks, problem.tensors.get("dy"))]
    return [sizes, bool(problem.causal), mask_type, problem.scale, encoded(problem.rate), strides]


def _strides(tensor: Tensor) -> tuple[int, ...]:
    *outer, step = tensor.strides
    is_aligned = tensor.alignment >= min(4 * tensor.dtype.itemsize, 16)
    in_fours = all(n % 4 == 0 for n in (*outer, tensor.shape[3]))
    return (*tensor.strides, step == 1 and is_aligned and in_fours)
