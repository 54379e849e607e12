"""What the choice of a kernel depends on: a recurrent layer's sizes, and a GPU's."""

from typing import NamedTuple, Self

from anydnn.arrays import dtypes
from anydnn.cuda.device import Device
from anydnn.engines.kernels.launches import blocks
from anydnn.problems.problem import Tensor
from anydnn.problems.recurrence import Recurrence, RecurrenceBackward

Pass = Recurrence | RecurrenceBackward


class Layer(NamedTuple):
    """One pass of a layer without a projection."""

    gates: int
    hidden: int
    directions: int
    batch: int
    itemsize: int
    is_backward: bool

    @classmethod
    def of(cls, problem: Pass) -> Self:
        z = gates_of(problem)
        directions, _, batch, gates, hidden = z.shape
        is_backward = isinstance(problem, RecurrenceBackward)
        return cls(gates, hidden, directions, batch, z.dtype.itemsize, is_backward)


def gates_of(problem: Pass) -> Tensor:
    """The tensor of shape (D, T, B, G, H) that the pass reads or writes."""
    return problem.z if isinstance(problem, Recurrence) else problem.dz


def sizes_of(problem: Pass) -> tuple[int, ...]:
    """``Sizes`` in cells.cuh."""
    directions, steps, batch, _, hidden = gates_of(problem).shape
    state = (problem.y if isinstance(problem, Recurrence) else problem.dy).shape[3]
    return directions, steps, batch, hidden, state


def largest_cluster(device: Device) -> int:
    """It must fit in one of up to 8 groups, among which multiprocessors are dealt in pairs."""
    if device.capability != 90 or device.multiprocessors < 64:  # a small partition may have no room
        return 0
    return min(2 * blocks(device.multiprocessors, 2 * 8), 16)


def clusters_at_once(device: Device, size: int) -> int:
    """With a multiprocessor for each block. Some groups are not whole."""
    processors, group = device.multiprocessors, largest_cluster(device)
    return processors // size if size <= 2 else 7 * processors // 8 // group * (group // size)


def lanes(device: Device) -> int:
    """The float32 multiply-adds of a multiprocessor in one cycle."""
    return 64 if device.capability <= 80 else 128


def may_persist(dtype: dtypes.DType, device: Device) -> bool:
    """Whether cuDNN's persistent algorithms are used, which is only ever in inference.

    In 9.19, on a GPU shared between processes, training on them now and then gave garbage. In
    float32 their tanh is good to only 1e-5, and in bfloat16 cuDNN runs the standard algorithm.
    """
    return dtype == dtypes.FLOAT16 and device.capability == 90


def persists_small(gates: int, hidden: int, batch: int) -> bool:
    """Whether cuDNN's algorithm for small states may beat our kernels in float16 inference."""
    return hidden % 8 == 0 and hidden <= (384 if gates == 1 else 128) and batch >= 256
