"""NumPy arrays."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from anydnn.arrays.library import Allocator, Library
from anydnn.arrays.view import View
from anydnn.cuda.device import CPU, Device
from anydnn.errors import ArgumentError, DTypeError


class _Repaired(np.ndarray):
    """The copy that stands in for an array that no engine can address."""


class NumPy(Library):
    memory_errors = (MemoryError, ValueError)

    def read(self, array: Any) -> tuple[Any, int, Hashable]:
        if type(array) is not np.ndarray:
            if isinstance(array, np.ma.MaskedArray):
                raise DTypeError("is a masked array, and masks are not read; use its filled()")
            is_scalar, array = isinstance(array, np.generic), np.asarray(array)
            if is_scalar:  # this is a copy, so a write would be lost
                array.flags.writeable = False
        is_spaced = array.dtype.kind == "c" and any(s % array.itemsize for s in array.strides)
        if is_spaced or not (array.dtype.isnative and array.flags.aligned):
            # As read from a FITS file, a packed record or an odd place in a buffer.
            array = array.astype(array.dtype.newbyteorder("=")).view(_Repaired)
        return array, array.ctypes.data, (self, array.shape, array.strides, array.dtype)

    def describe(self, holder: Any) -> tuple[View, Device]:
        if holder.dtype.kind in "OSUMmT" or not holder.itemsize:
            raise DTypeError(f"has dtype {holder.dtype}, which is not a number type")
        strides = tuple([stride // holder.itemsize for stride in holder.strides])
        return View(holder.shape, strides, holder.dtype), CPU

    def allocator(self, view: View, device: Device) -> Allocator:
        shape, dtype, strides = view.shape, view.dtype, view.byte_strides

        def allocate(stream: int) -> tuple[Any, int]:
            array = np.ndarray(shape, dtype, strides=strides if view.size else None)
            return array, array.ctypes.data

        return allocate

    def viewed(self, holder: Any, view: View) -> Any:
        is_writable = holder.flags.writeable and not isinstance(holder, _Repaired)
        return view.at(holder.ctypes.data + view.offset, holder, is_writable)

    def will_write(self, holder: Any) -> None:
        if isinstance(holder, _Repaired):
            raise ArgumentError("must have the machine's byte order and aligned elements")
        if not holder.flags.writeable:
            raise ArgumentError("is read-only; pass an array that can be written")


LIBRARY = NumPy()
