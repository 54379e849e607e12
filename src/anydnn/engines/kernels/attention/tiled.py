"""Attention, on tiled.cu. It uses no tensor cores, so it is for what flash.py cannot run."""

from dataclasses import replace
from typing import Any

import numpy as np

from anydnn.arrays import dtypes
from anydnn.engines.engine import Kernel, Rank, Target, solves
from anydnn.engines.kernels.attention import flash
from anydnn.engines.kernels.attention.sight import sight
from anydnn.engines.kernels.launches import BLOCK, Late, Launch, assemble, blocks, with_late_strides
from anydnn.engines.kernels.pointwise.dropout import encoded
from anydnn.errors import UnsupportedError
from anydnn.problems.attention import PER_QUERY, Attention, AttentionBackward, AttentionPass
from anydnn.problems.problem import Tensor

_TILE, _LANES = 64, 16


@solves(Attention, name="tiled", rank=Rank.LAST)
def _attention(problem: Attention, target: Target) -> Kernel:
    _refuse(problem, target)
    kernel = assemble(problem, target, _writing(problem, "attend", problem.y))
    return replace(kernel, takes_extents=True)


@solves(AttentionBackward, name="tiled", rank=Rank.LAST)
def _attention_backward(problem: AttentionBackward, target: Target) -> Kernel:
    _refuse(problem, target)
    return assemble(problem, target, *_gradients(problem))


def _refuse(problem: AttentionPass, target: Target) -> None:
    if flash.suits(problem, target):
        raise UnsupportedError("cannot share a call's passes with the kernel on tensor cores")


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
    names = ("q", "k", "v", "mask", "lengths", "key", "dy", "statistics", "sums")
    return [problem.tensors.get(name) for name in names]


def _geometry(problem: AttentionPass) -> list[object]:
    q, k, v, mask = problem.q, problem.k, problem.v, problem.mask
    late = with_late_strides(problem)
    batch, heads, queries, keys = problem.scores_shape
    sizes = (batch, heads, heads // k.shape[1], queries, Late(keys), q.shape[3], v.shape[3])
    mask_type = 1 + [np.bool_, q.dtype, dtypes.FLOAT32].index(mask.dtype) if mask else 0

    def matrices(of: AttentionPass) -> list[Tensor]:
        mask = of.mask.broadcast(of.scores_shape) if of.mask else q
        return [q, of.k, of.v, mask, of.tensors.get("dy", q)]

    strides = list(map(_strides, matrices(problem), matrices(late)))
    return [sizes, sight(problem), mask_type, problem.scale, encoded(problem.rate), strides]


def _strides(tensor: Tensor, late: Tensor | None = None) -> tuple[int, ...]:
    *outer, step = tensor.strides
    is_aligned = tensor.alignment >= min(4 * tensor.dtype.itemsize, 16)
    in_fours = all(n % 4 == 0 for n in (*outer, tensor.shape[3]))
    return (*(late or tensor).strides, step == 1 and is_aligned and in_fours)
