"""Small operands that come from the host whatever the device, such as lengths and seeds.

Their values stay out of the cache key. An op's definition passes them to `Trace.on_device`, or
hands them as they are to an engine that wants host memory.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from anydnn.arrays import dlpack
from anydnn.arrays.dtypes import INT64, DType
from anydnn.arrays.numpy import NumPy
from anydnn.arrays.placeholder import Placeholder
from anydnn.errors import ArgumentError, DTypeError


class HostData:
    """Values that are fixed when the call is made."""

    def __init__(self, values: object, dtype: DType) -> None:
        self.values = np.array(values, dtype, order="C")


class LiveData(HostData):
    """Values that `draw` gives when the call is sure to run, and again for each replay.

    Drawing may change state, as it advances a generator.
    """

    def __init__(self, draw: Callable[[], object], size: int, dtype: DType) -> None:
        self.values, self.draw = np.zeros(size, dtype), draw
        self._is_drawn = False

    def settle(self) -> None:
        """Draw, unless that is done: a backward pass sees what its forward pass saw."""
        if not self._is_drawn:
            self.values[:], self._is_drawn = self.draw(), True


def integers(name: str, value: Any) -> Any:
    """A list or a host array as `HostData` of int64. Anything else is left as it is."""
    if isinstance(value, Placeholder) and not value.device.is_gpu:
        value = np.zeros(value.shape, value.dtype)
    if not isinstance(value, list | tuple | range):
        where = getattr(value, "__dlpack_device__", None)
        if where is None or where()[0] not in dlpack.HOST:
            return value
    try:
        values = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"{name} must be an array or a list of integers: {error}") from None
    if values.size and values.dtype.kind not in "iu":
        raise DTypeError(f"{name} has dtype {values.dtype}; it must hold integers, such as int64")
    if values.dtype == np.uint64 and values.max(initial=0) >= 1 << 63:
        raise ArgumentError(f"{name} must be below 2**63; got {values.max()}")
    return HostData(values, INT64)


class Host(NumPy):
    on_host = True

    def read(self, array: Any) -> tuple[Any, int, Any]:
        values = array.values
        return array, values.ctypes.data, (type(array), values.shape, values.dtype)

    def describe(self, holder: Any) -> Any:
        return super().describe(holder.values)


LIBRARY = Host()
