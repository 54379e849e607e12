"""The recurrent layers that cuDNN declines, on recurrence.cu."""

from dataclasses import fields

from anydnn.arrays.operands import ALIGNMENT
from anydnn.arrays.view import row_major
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.kernels.launches import Launch, assemble, blocks
from anydnn.errors import UnsupportedError
from anydnn.problems.problem import Problem
from anydnn.problems.recurrence import Recurrence, RecurrenceBackward, Trim

_PER_THREAD = 64
"""The weights that each thread should have in a step."""


@solves(Recurrence, RecurrenceBackward, name="sequences")
def _sequences(problem: Recurrence | RecurrenceBackward, target: Target) -> Kernel:
    _refuse_strided(problem)
    is_forward = isinstance(problem, Recurrence)
    z, y = (problem.z, problem.y) if isinstance(problem, Recurrence) else (problem.dz, problem.dy)
    directions, steps, batch, gates, hidden = z.shape
    state, width = y.shape[3], ALIGNMENT // z.dtype.itemsize
    warps = min(blocks(gates * hidden * state, 32 * _PER_THREAD), 32)
    launch = Launch(
        "recurrence.forward" if is_forward else "recurrence.backward",
        (
            f"Cell::{problem.cell}",
            z.dtype,
            problem.lengths.dtype if problem.lengths else "int64",
            1 if hidden % width or state % width else width,
        ),
        [problem.tensors.get(field.name) for field in fields(problem) if field.name != "cell"],
        ((directions, steps, batch, hidden, state),),
        (directions * batch,),
        (32 * warps,),
    )
    return assemble(problem, target, launch)


@solves(Trim, name="trim")
def _trim(problem: Trim, target: Target) -> Kernel:
    _refuse_strided(problem)
    x, lengths = problem.x, problem.lengths
    launch = Launch(
        "recurrence.trim",
        (x.dtype, lengths.dtype),
        (x, lengths, problem.y),
        (x.size, *x.shape[1:]),
        (blocks(x.size),),
    )
    return assemble(problem, target, launch)


def _refuse_strided(problem: Problem) -> None:
    for tensor in problem.tensors.values():
        if not tensor.is_packed(row_major(tensor.ndim)) or tensor.alignment != ALIGNMENT:
            raise UnsupportedError("needs packed, aligned and row-major operands")
