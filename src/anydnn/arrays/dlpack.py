"""Reading and making DLPack capsules."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.view import View, packed_strides
from anydnn.cuda import streams
from anydnn.cuda.device import CPU, Device, gpu
from anydnn.errors import ArgumentError, DTypeError

CUDA = 2
HOST = (1, 3)  # plain and pinned
_DEVICE = (CUDA, 13)  # plain and managed
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}
_READ_ONLY, _COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Borrowed(NamedTuple):
    """Another library's memory, which stays valid while `capsule` lives."""

    capsule: object
    pointer: int
    view: View
    device: Device
    writable: bool


def borrow(array: Any) -> Borrowed:
    """Describe `array`. On a GPU its data is ready in the order of the default stream."""
    kind, index = array.__dlpack_device__()
    if kind not in HOST + _DEVICE:
        raise ArgumentError(f"is on DLPack device type {kind}; use the CPU or a CUDA GPU")
    stream = streams.LEGACY if kind in _DEVICE else None
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # the protocol's own way to find an exporter from before version 1
        capsule = array.__dlpack__(stream=stream)
    tensor, flags = _open(capsule)
    dtype = _dtype(tensor)
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = packed_strides(shape)
    if tensor.strides:
        # CuPy has exported negative strides as unsigned byte counts over the item size.
        wrapped = (ctypes.c_int64(s * dtype.itemsize).value for s in tensor.strides[: tensor.ndim])
        strides = tuple(stride // dtype.itemsize for stride in wrapped)
    return Borrowed(
        capsule,
        tensor.data + tensor.byte_offset,
        View(shape, strides, dtype),
        gpu(index) if kind in _DEVICE else CPU,
        not flags & (_READ_ONLY | _COPIED),
    )


def export(
    pointer: int, view: View, device: Device, owner: object, max_version: tuple[int, int] | None
) -> object:
    """A capsule for this memory, which keeps `owner` alive.

    NumPy makes the capsule, because a deleter written in Python would crash when it is called
    during shutdown. It never reads the memory; the dtype and the device are then corrected.
    """
    bits = np.dtype(f"u{view.dtype.itemsize}") if dtypes.is_bfloat16(view.dtype) else view.dtype
    stand_in = View(view.shape, view.strides, bits).at(pointer, owner)
    capsule = stand_in.__dlpack__(max_version=max_version)
    tensor, _ = _open(capsule)
    if dtypes.is_bfloat16(view.dtype):
        tensor.code = _CODES["bfloat"]
    if device.is_gpu:
        tensor.data, tensor.device_type, tensor.device_id = pointer, CUDA, device.index
    return capsule


def _open(capsule: object) -> tuple[_Tensor, int]:
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        versioned = _Versioned.from_address(address)
        return versioned.tensor, versioned.flags
    return _Tensor.from_address(address), 0


def _dtype(tensor: _Tensor) -> dtypes.DType:
    for kind, code in _CODES.items():
        if (code, 1) == (tensor.code, tensor.lanes):
            return dtypes.parse(kind if kind == "bool" else f"{kind}{tensor.bits}")
    raise DTypeError(f"has DLPack type code {tensor.code}, which is not a known number type")
