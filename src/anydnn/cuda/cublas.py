"""Matrix products, through cuBLASLt. The caller makes the device current."""

import ctypes
import threading
import weakref
from collections.abc import Sequence
from ctypes import byref, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any, NamedTuple

from anydnn.cuda.device import Device
from anydnn.errors import CudaError, UnsupportedError

_NOT_SUPPORTED = 15
_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
_ADDS_BIAS = 4
_MAX_WORKSPACE, _REDUCTION_SCHEMES, _ALIGNMENT_A = 1, 3, 5
_IN_COMPUTE_TYPE = 2
_BATCH_COUNT, _BATCH_STRIDE = 5, 6

MOST_ITEMS = 63 << 10
"""In one batch. cuBLASLt does not always take 2**16 or more."""


class Matrix(NamedTuple):
    """Its strides count elements, and one of them is 1."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int
    dtype: str
    step: int = 0
    """From one matrix of a batch to the next. `alignment` holds for each of them."""

    @property
    def transposed(self) -> "Matrix":
        return self._replace(shape=self.shape[::-1], strides=self.strides[::-1])

    @property
    def is_column_major(self) -> bool:
        (rows, columns), (down, across) = self.shape, self.strides
        return (rows == 1 or down == 1) and (columns == 1 or across >= rows)


class Epilogue(NamedTuple):
    """What is added to the product."""

    residual: Matrix | None = None
    """It is read in the place of the result's old values, and is column-major as that is."""
    bias_alignment: int = 0
    """If there is a bias: a packed column, in the result's dtype."""


class _Heuristic(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_size", c_size_t),
        ("status", c_int),
        ("waves", ctypes.c_float),
        ("reserved", c_int * 4),
    )


class Product:
    """``c = alpha * a @ b + beta * c + bias``, by cuBLAS's first choice within `workspace_limit`.

    `c` is column-major, and is not read if `beta` is 0. It may be float32 where the others have 16
    bits. Without an `epilogue` it is rounded only once.
    Each operand is a batch of `items` matrices.
    """

    def __init__(
        self,
        a: Matrix,
        b: Matrix,
        c: Matrix,
        epilogue: Epilogue,
        items: int,
        tf32: bool,
        device: Device,
        workspace_limit: int,
    ) -> None:
        is_double = a.dtype == "float64"
        compute = _COMPUTE_64F if is_double else _COMPUTE_TF32 if tf32 else _COMPUTE_32F
        self._handle = _handle(device)
        self._scalar = ctypes.c_double if is_double else ctypes.c_float
        self._operation = self._create(
            "MatmulDesc", compute, _TYPES["float64" if is_double else "float32"]
        )
        for attribute, matrix in ((_TRANSPOSE_A, a), (_TRANSPOSE_B, b)):
            _set("MatmulDesc", self._operation, attribute, c_int(not matrix.is_column_major))
        if epilogue.bias_alignment:
            _set("MatmulDesc", self._operation, _EPILOGUE, c_uint32(_ADDS_BIAS))
        self._bias, self._lock = 0, threading.Lock()
        self._point_to(epilogue.bias_alignment)  # the choice goes by this address's alignment
        self._layouts, matrices = [], (a, b, epilogue.residual or c, c)
        for matrix in matrices:
            stored = matrix if matrix.is_column_major else matrix.transposed
            (rows, columns), (_, across) = stored.shape, stored.strides
            sizes = c_uint64(rows), c_uint64(columns), c_int64(across if columns > 1 else rows)
            layout = self._create("MatrixLayout", _TYPES[matrix.dtype], *sizes)
            if items > 1:
                _set("MatrixLayout", layout, _BATCH_COUNT, c_int(items))
                _set("MatrixLayout", layout, _BATCH_STRIDE, c_int64(matrix.step))
            self._layouts.append(layout)
        preference = self._create("MatmulPreference")
        _set("MatmulPreference", preference, _MAX_WORKSPACE, c_uint64(workspace_limit))
        if c.dtype in ("float16", "bfloat16"):  # or else it may add up rounded parts of a sum
            _set("MatmulPreference", preference, _REDUCTION_SCHEMES, c_uint32(_IN_COMPUTE_TYPE))
        for index, matrix in enumerate(matrices):
            _set("MatmulPreference", preference, _ALIGNMENT_A + index, c_uint32(matrix.alignment))
        choice, count = _Heuristic(), c_int()
        problem = (self._handle, self._operation, *self._layouts)
        _call("MatmulAlgoGetHeuristic", *problem, preference, 1, byref(choice), byref(count))
        if not count.value:
            raise UnsupportedError("cuBLAS has no algorithm for this product")
        self._algorithm = byref(choice)
        self.workspace_size: int = choice.workspace_size

    def launch(
        self,
        pointers: Sequence[int],
        bias: int,
        workspace: int,
        stream: int,
        alpha: float,
        beta: float,
    ) -> None:
        """`pointers` are those of a, b, the residual or else c, and c."""
        a, b, old, c = zip(map(c_void_p, pointers), self._layouts, strict=True)
        scale, keep = byref(self._scalar(alpha)), byref(self._scalar(beta))
        operands = (self._handle, self._operation, scale, *a, *b, keep, *old, *c)
        scratch = (c_void_p(workspace), c_size_t(self.workspace_size), c_void_p(stream))
        with self._lock:  # the descriptor holds the bias's address
            if bias != self._bias:
                self._point_to(bias)
            _call("Matmul", *operands, self._algorithm, *scratch)

    def _point_to(self, bias: int) -> None:
        self._bias = -1  # in case this is interrupted
        _set("MatmulDesc", self._operation, _BIAS_POINTER, c_void_p(bias))
        self._bias = bias

    def _create(self, kind: str, *arguments: object) -> c_void_p:
        created = c_void_p()
        _call(f"{kind}Create", byref(created), *arguments)
        weakref.finalize(self, _call, f"{kind}Destroy", created)
        return created


def version() -> int:
    """As 130601 for 13.6.1."""
    return int(_library().cublasLtGetVersion())


@cache
def _library() -> ctypes.CDLL:
    """The one that cuDNN has loaded, if it has."""
    from cuda import pathfinder

    return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path)


@cache
def _handle(device: Device) -> c_void_p:
    """It holds no stream or workspace, so all threads share it."""
    handle = c_void_p()
    _call("Create", byref(handle))
    return handle


def _set(kind: str, descriptor: c_void_p, attribute: int, value: Any) -> None:
    size = c_size_t(ctypes.sizeof(value))
    _call(f"{kind}SetAttribute", descriptor, attribute, byref(value), size)


def _call(name: str, *arguments: object) -> None:
    status = getattr(_library(), f"cublasLt{name}")(*arguments)
    if status:
        error = UnsupportedError if status == _NOT_SUPPORTED else CudaError
        raise error(f"cublasLt{name} failed with status {status}")
