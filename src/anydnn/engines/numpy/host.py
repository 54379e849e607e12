"""From addresses to NumPy arrays, and results back into them."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from anydnn.arrays import dtypes
from anydnn.engines.engine import Call, Kernel
from anydnn.engines.numpy.sharing import each
from anydnn.problems.problem import Blend, Problem, Tensor


class Output(NamedTuple):
    """A tensor to be written. Assign each element once: that blends it and rounds it."""

    array: np.ndarray
    blend: Blend
    call: Call

    def __setitem__(self, index: Any, value: Any) -> None:
        if self.blend:
            value = value * self.call.alpha
        if self.blend & Blend.ADD:
            value = value + self.array[index].astype(value.dtype) * self.call.beta
        if self.array.itemsize == 2 and getattr(value, "itemsize", 0) == 8:
            value = narrow(np.asarray(value), self.array.dtype)
        self.array[index] = value

    @property
    def is_direct(self) -> bool:
        """Whether arithmetic may be done in `array` itself, with nothing to blend or round."""
        return not self.blend and self.array.itemsize > 2

    def direct(self, index: Any) -> np.ndarray | None:
        """The elements at `index` as an ``out=``, if the tensor `is_direct`.

        Assign the result all the same: NumPy skips the copy of an array onto itself.
        """
        return self.array[index] if self.is_direct else None


def widen(array: np.ndarray) -> np.ndarray:
    """`array` in the dtype of its arithmetic: itself, or a float32 copy of 16-bit data."""
    return array if array.itemsize > 2 else array.astype(dtypes.FLOAT32)


def narrow(array: np.ndarray, dtype: dtypes.DType) -> np.ndarray:
    """`array` rounded once to `dtype`."""
    if array.dtype != dtypes.FLOAT64 or not dtypes.is_bfloat16(dtype):
        return array.astype(dtype)
    # ml_dtypes may go by way of float32. Rounding to odd on that step makes no false tie.
    single = array.astype(dtypes.FLOAT32)
    is_over, is_inexact = abs(single) > abs(array), single != array
    bits = single.view(np.uint32)
    bits -= is_over
    bits |= is_inexact
    return single.astype(dtype)


def kernel(problem: Problem, run: Callable[..., None], by_name: bool = True) -> Kernel:
    """Calls `run` with the problem's tensors, by name or in order: read-only arrays, and `Output`s.

    A tensor with no axes comes with one, since NumPy turns 0-d results into scalars.
    """
    written, tensors = problem.written, problem.tensors
    growing = {n: (tensors[n], axis) for n, axis in problem.growing.items() if n in tensors}
    operands = [
        (name, _viewer(t.at_least_1d()), name in written, t.blend) for name, t in tensors.items()
    ]

    @np.errstate(all="ignore")  # NaN and infinity pass in silence, as on a GPU
    def launch(pointers: Sequence[int], call: Call) -> None:
        arrays: dict[str, np.ndarray | Output] = {}
        for slot, (name, view, is_output, blend) in enumerate(operands):
            if call.extents and name in growing:
                view = _viewer(call.extents.of(name, *growing[name]))
            array = view(pointers[slot])
            array.setflags(write=is_output)
            arrays[name] = Output(array, blend, call) if is_output else array
        if by_name:
            run(**arrays)
        else:
            run(*arrays.values())

    return Kernel(launch)


def tiled(
    problem: Problem, tiles: Iterable[Any], run: Callable[..., None], by_name: bool = True
) -> Kernel:
    """As `kernel`, but `run` takes one of `tiles` first, and is called for `each` of them."""
    listed = list(tiles)

    def whole(*arrays: np.ndarray | Output, **named: np.ndarray | Output) -> None:
        each(lambda tile: run(tile, *arrays, **named), listed)

    return kernel(problem, whole, by_name)


def _viewer(tensor: Tensor) -> Callable[[int], np.ndarray]:
    """`tensor.at`, with all that does not depend on the address done once."""
    low, high = tensor.extent
    memory: Callable[[int], Any] = (ctypes.c_char * (high - low)).from_address
    shape, dtype, strides = tensor.shape, tensor.dtype, tensor.byte_strides
    return lambda pointer: np.ndarray(shape, dtype, memory(pointer + low), -low, strides)
