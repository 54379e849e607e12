"""Launching resident.cu, which takes operands of any alignment and the weights where they lie."""

from typing import Any

from anydnn.arrays import dtypes
from anydnn.arrays.view import row_major
from anydnn.engines.engine import Kernel, Target
from anydnn.engines.kernels.launches import Launch, assemble, instance
from anydnn.engines.kernels.pointwise.elementwise import filling
from anydnn.engines.kernels.rnn.layer import Layer, Pass, sizes_of
from anydnn.engines.kernels.rnn.resident_tiling import Tiling
from anydnn.errors import UnsupportedError
from anydnn.problems.problem import Tensor
from anydnn.problems.recurrence import RecurrenceBackward

_WEIGHTS = ("weight_hh", "bias_ih", "bias_hh")
_FORWARD = ("z", *_WEIGHTS, "h0", "c0", "lengths", "y", "h", "c", "notes", "previous")
_BACKWARD = ("weight_hh", "lengths", "notes", "dy", "dh", "dc", "dz", "dh0", "dc0", "dr")


def refuse_strided(problem: Pass) -> None:
    own = {name: tensor.select(0, 0) for name, tensor in problem.among(_WEIGHTS).items()}
    for tensor in (problem.tensors | own | {"weight_hh": _matrix(problem)[0]}).values():
        if not tensor.is_packed(row_major(tensor.ndim)):
            raise UnsupportedError("needs packed and row-major operands")


def build(problem: Pass, target: Target, tiling: Tiling) -> Kernel:
    layer, tensors = Layer.of(problem), problem.tensors
    mail = None
    if tiling.link == "memory":
        boxes = layer.directions * tiling.teams * (tiling.size if layer.is_backward else 1)
        floats = tiling.size * tiling.sequences * tiling.units
        mail = Tensor.empty((boxes, 2, floats, 2), dtypes.FLOAT32)
    operands: Any = [*map(tensors.get, _BACKWARD if layer.is_backward else _FORWARD), mail]
    kind = instance(
        "Backward" if layer.is_backward else "Forward",
        f"Cell::{problem.cell}",
        problem.weight_hh.dtype,
        problem.lengths.dtype if problem.lengths else "int64",
        f"Layout::{_matrix(problem)[1]}",
        instance("Tiling", f"Link::{tiling.link}", *tiling.template),
    )
    apart = tuple(tensors[name].strides[0] if name in tensors else 0 for name in _WEIGHTS)
    launch = Launch(
        "rnn/resident.resident",
        (kind,),
        [operands],
        (sizes_of(problem), apart),
        (tiling.size * tiling.teams, layer.directions),
        (tiling.threads,),
        tiling.shared,
        is_cooperative=bool(mail),
    )
    return assemble(problem, target, *([filling(mail, 0.0)] if mail else []), launch)


def _matrix(problem: Pass) -> tuple[Tensor, str]:
    """One direction's, with its axes in the order of memory, and its ``Layout``."""
    weights = problem.weight_hh
    matrix = weights.select(0, 0)
    if isinstance(problem, RecurrenceBackward):
        if matrix.is_packed(row_major(2)):
            return matrix, "columns"
        matrix = matrix.moveaxis(0, 1)
    sizes = matrix.shape[1], weights.strides[0], weights.alignment // weights.dtype.itemsize
    return matrix, "rows" if any(size % 4 for size in sizes) else "aligned_rows"
