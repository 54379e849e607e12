"""Small operands that come from the host whatever the device, such as lengths and seeds.

Their values stay out of the cache key. An op's definition passes them to `Trace.on_device`, or
hands them as they are to an engine that wants host memory.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from anydnn.arrays.dtypes import DType
from anydnn.arrays.numpy import NumPy


class HostData:
    """Values that are fixed when the call is made, and so are frozen by `capture`."""

    def __init__(self, values: object, dtype: DType) -> None:
        self.values = np.array(values, dtype, order="C")


class LiveData(HostData):
    """Values that `draw` gives when the call is sure to run, and again for each replay.

    Drawing may change state, as it advances a generator.
    """

    def __init__(self, draw: Callable[[], object], size: int, dtype: DType) -> None:
        super().__init__(np.zeros(size), dtype)
        self.draw = draw
        self._is_drawn = False

    def settle(self) -> None:
        """Draw, unless that is done: a backward pass sees what its forward pass saw."""
        if not self._is_drawn:
            self.values[:], self._is_drawn = self.draw(), True


class Host(NumPy):
    on_host = True

    def read(self, array: Any) -> tuple[Any, int, Any]:
        values = array.values
        return array, values.ctypes.data, (type(array), values.shape, values.dtype)

    def describe(self, holder: Any) -> Any:
        return super().describe(holder.values)


LIBRARY = Host()
