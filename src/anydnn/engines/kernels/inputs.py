"""The host's side of inputs.cuh."""

import ctypes
from collections.abc import Sequence

from anydnn.engines.engine import Call, Kernel
from anydnn.engines.kernels.launches import instance
from anydnn.problems.problem import Problem, Tensor


def sources(inputs: Sequence[Tensor], strides: Sequence[int]) -> str:
    """The ``Inputs`` for tensors that have these strides along the axis of a pack."""
    return instance("Inputs", *map(source, inputs, strides))


def source(x: Tensor, stride: int) -> str:
    return instance("Immediate" if x.on_host else "Packed" if stride else "Repeated", x.dtype)


def with_immediates(problem: Problem, kernel: Kernel) -> Kernel:
    """Passes each number on the host in the place of its address, which saves an upload."""
    slots = [slot for slot, tensor in enumerate(problem.tensors.values()) if tensor.on_host]

    def launch(pointers: Sequence[int], call: Call) -> None:
        values = list(pointers)
        for slot in slots:
            values[slot] = ctypes.c_uint64.from_address(pointers[slot]).value
        kernel.launch(values, call)

    return Kernel(launch, kernel.workspace_size) if slots else kernel
