"""From addresses to NumPy arrays, and results back into them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anydnn.engines.engine import Call, Kernel
from anydnn.problems.problem import Blend, Problem


@dataclass(frozen=True)
class Output:
    """A tensor to be written. Assign each element once: that blends it and rounds it."""

    array: np.ndarray
    blend: Blend
    call: Call

    def __setitem__(self, index: Any, value: Any) -> None:
        if self.blend:
            value = value * self.call.alpha
        if self.blend is Blend.ACCUMULATE:
            value = value + self.array[index].astype(value.dtype) * self.call.beta
        self.array[index] = value


def kernel(problem: Problem, run: Callable[..., None]) -> Kernel:
    """Calls `run` with the problem's tensors by name: read-only arrays, and an `Output` each."""

    def launch(pointers: Sequence[int], call: Call) -> None:
        operands: dict[str, np.ndarray | Output] = {}
        for (name, tensor), pointer in zip(problem.tensors.items(), pointers, strict=True):
            is_output = name in problem.outputs
            array = tensor.at(pointer, writable=is_output)
            operands[name] = Output(array, tensor.blend, call) if is_output else array
        with np.errstate(all="ignore"):  # NaN and infinity pass in silence, as on a GPU
            run(**operands)

    return Kernel(launch)
