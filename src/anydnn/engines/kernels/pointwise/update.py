"""An optimizer's step, on update.cu: one launch for every `_MOST` parameters."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from anydnn.arrays.operands import ALIGNMENT
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.kernels.launches import Launch, assemble, blocks
from anydnn.errors import UnsupportedError
from anydnn.problems.problem import Tensor
from anydnn.problems.update import CHUNK, SumSquares, Update

_FEW, _MOST = 64, 512
"""The sizes of a table. At 56 bytes an entry, they fit 4 KB and 32 KB of kernel parameters."""
_KINDS = ("float16", "bfloat16", "float32", "float64")
_ENTRY = struct.Struct("qihh")
_NEVER = (1 << 31) - 1


class _Batch(NamedTuple):
    """The tensors of one launch."""

    start: int
    capacity: int
    columns: list[Any]
    table: bytes
    blocks: int


def _batches(target: Target, *columns: Sequence[Tensor | None]) -> Iterator[_Batch]:
    most = _MOST if target.device.cuda_version >= 12010 else _FEW  # 4 KB was the limit before
    rows = [[tensor for tensor in row if tensor] for row in zip(*columns, strict=True)]
    if not all(tensor.is_packed(row[0].order) for row in rows for tensor in row):
        raise UnsupportedError("needs each parameter's arrays packed, in one order")
    for start in range(0, len(rows), most):
        own, entries, count = rows[start : start + most], [], 0
        for row in own:
            is_aligned = all(t.alignment >= min(4 * t.dtype.itemsize, ALIGNMENT) for t in row)
            kind = _KINDS.index(row[0].dtype.name)
            entries.append(_ENTRY.pack(row[0].size, count, kind, is_aligned))
            count += blocks(row[0].size, CHUNK)
        capacity = _FEW if len(own) <= _FEW else _MOST
        spare = capacity - len(own)
        padded = [[*column[start : start + most], *[None] * spare] for column in columns]
        table = b"".join(entries) + _ENTRY.pack(0, _NEVER, 0, 0) * spare
        yield _Batch(start, capacity, padded, table, count)


@solves(SumSquares, name="chunks")
def _sum_squares(problem: SumSquares, target: Target) -> Kernel:
    launches, done = [], 0
    for batch in _batches(target, problem.gradients):
        rest = problem.sums.slice(1, done, None)
        operands = (*batch.columns, rest.select(0, 0), rest.select(0, 1))
        launches.append(
            Launch(
                "pointwise/update.sum_squares",
                [batch.capacity],
                operands,
                [batch.table],
                (batch.blocks,),
            )
        )
        done += batch.blocks
    return assemble(problem, target, *launches)


@solves(Update, name="chunks")
def _update(problem: Update, target: Target) -> Kernel:
    p, m = problem, problem.method
    reals = (m.weight_decay, m.momentum, 1 - m.momentum, m.beta2, 1 - m.beta2, m.eps)
    method = (*reals, m.clip_norm or 0.0, int(m.kind == "AdamW"), int(m.nesterov))
    launches = [
        Launch(
            "pointwise/update.update",
            (batch.capacity, m.moments),
            (*batch.columns, p.rates.slice(0, batch.start, None), p.squares),
            (method, batch.table),
            (batch.blocks,),
        )
        for batch in _batches(target, p.parameters, p.gradients, p.masters, p.first, p.second)
    ]
    return assemble(problem, target, *launches)
