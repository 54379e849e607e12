"""An optimizer's step on update.cu, and averages on average.cu. A launch takes many tensors."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from anydnn.arrays import dtypes
from anydnn.arrays.operands import ALIGNMENT
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.kernels.inputs import sources, with_immediates
from anydnn.engines.kernels.launches import Launch, assemble, blocks
from anydnn.errors import UnsupportedError
from anydnn.problems.problem import Tensor
from anydnn.problems.update import (
    CHUNK,
    LEAST_SCALE,
    MOST_SCALE,
    PATIENCE,
    Average,
    SumGradients,
    Update,
)

_CAPACITIES = (16, 64, 256, 512)
"""Of a table. At 56 bytes an entry, 64 fit 4 KB of kernel parameters, and all fit 32 KB."""
_KINDS = ("float16", "bfloat16", "float32", "float64")
_ENTRY, _SETTING, _METHOD = map(struct.Struct, ("qiBBBx", "5d2i", "3d7i4x"))
_ROW_BYTES = 160
_NEVER = (1 << 31) - 1


class _Batch(NamedTuple):
    """The tensors of one launch."""

    part: slice
    capacity: int
    columns: list[Any]
    table: bytes
    blocks: int


def _batches(target: Target, *columns: Sequence[Tensor | None]) -> Iterator[_Batch]:
    most = 512 if target.device.cuda_version >= 12010 else 64  # 4 KB was the limit before
    rows = [[tensor for tensor in row if tensor] for row in zip(*columns, strict=True)]
    if not all(tensor.is_packed(row[0].order) for row in rows for tensor in row):
        raise UnsupportedError("needs each parameter's arrays packed, in one order")
    for start in range(0, len(rows), most):
        part, entries, count = slice(start, start + most), [], 0
        for row in rows[part]:
            is_aligned = all(t.alignment >= min(4 * t.dtype.itemsize, ALIGNMENT) for t in row)
            kind, is_mixed = _KINDS.index(row[0].dtype.name), len({t.dtype for t in row[:2]}) > 1
            entries.append(_ENTRY.pack(row[0].size, count, kind, is_aligned, is_mixed))
            count += blocks(row[0].size, CHUNK)
        capacity = next(size for size in _CAPACITIES if size >= len(entries))
        spare = capacity - len(entries)
        padded = [[*column[part], *[None] * spare] for column in columns]
        table = b"".join(entries) + _ENTRY.pack(0, _NEVER, 0, 0, 0) * spare
        yield _Batch(part, capacity, padded, table, count)


@solves(SumGradients, name="chunks")
def _sum_gradients(problem: SumGradients, target: Target) -> Kernel:
    p, launches, done = problem, [], 0
    for batch in _batches(target, p.gradients, p.sums):
        squares = [p.squares and p.squares.slice(1, done, None).select(0, row) for row in (0, 1)]
        places = b"".join(struct.pack("i", place) for place in p.places[batch.part])
        launches.append(
            Launch(
                "pointwise/update.sum_gradients",
                [batch.capacity],
                (*batch.columns, p.summed, *squares),
                (batch.table, places.ljust(4 * batch.capacity, b"\0")),
                (batch.blocks,),
            )
        )
        done += batch.blocks
    return assemble(problem, target, *launches)


@solves(Update, name="chunks")
def _update(problem: Update, target: Target) -> Kernel:
    p, m, launches = problem, problem.method, []
    if not all(t.is_packed() for t in (p.steps, p.summed, p.counts, p.squares) if t):
        raise UnsupportedError("needs packed counts")
    rates = Tensor.empty((min(len(p.places), _CAPACITIES[-1]), _ROW_BYTES), dtypes.UINT8)
    settings = [
        _SETTING.pack(*setting, place, is_given)
        for setting, place, is_given in zip(p.settings, p.places, p.are_given, strict=True)
    ]
    for batch in _batches(target, p.parameters, p.gradients, p.masters, p.first, p.second):
        own = settings[batch.part]
        method = _METHOD.pack(
            *(m.clip_norm or 0, LEAST_SCALE, MOST_SCALE, m.accumulate, PATIENCE),
            *(m.kind != "SGD", m.kind == "AdamW"),
            *(len(own), p.steps.size, batch.part.stop >= len(settings)),
        )
        launches += [
            Launch(
                "pointwise/update.advance",
                (batch.capacity, sources([p.lr], [0])),
                (p.lr, p.squares, p.steps, p.summed, p.counts, p.scale, rates),
                (method, b"".join(own).ljust(_SETTING.size * batch.capacity, b"\0")),
                (1,),
                (batch.capacity,),
            ),
            Launch(
                "pointwise/update.update",
                (batch.capacity, m.moments),
                (*batch.columns, rates),
                (int(m.nesterov), int(bool(p.summed or p.scale)), batch.table),
                (batch.blocks,),
            ),
        ]
    return with_immediates(problem, assemble(problem, target, *launches))


@solves(Average, name="chunks")
def _average(problem: Average, target: Target) -> Kernel:
    p = problem
    launches = [
        Launch(
            "pointwise/average.average",
            (batch.capacity, sources([p.decay], [0])),
            (*batch.columns, p.decay, p.gate),
            (batch.table,),
            (batch.blocks,),
        )
        for batch in _batches(target, p.values, p.masters, p.averages)
    ]
    return with_immediates(problem, assemble(problem, target, *launches))
