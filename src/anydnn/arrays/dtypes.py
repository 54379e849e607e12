"""Element types. Inside anydnn they are NumPy's, whatever the array's library.

bfloat16 comes from ml_dtypes, whose import can take longer than all the rest of a first call. So
it waits until `BFLOAT16` is read or that name is parsed, and `is_bfloat16` does without it.
"""

import sys
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from anydnn.errors import DTypeError

DType = np.dtype[Any]

FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)

if TYPE_CHECKING:
    BFLOAT16: DType
else:

    def __getattr__(name):
        if name != "BFLOAT16":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return bfloat16()


class _Floats:
    def __contains__(self, dtype: Any) -> bool:
        return dtype in (FLOAT32, FLOAT16, FLOAT64) or is_bfloat16(dtype)

    def __iter__(self) -> Iterator[DType]:
        return iter((FLOAT16, bfloat16(), FLOAT32, FLOAT64))


FLOATS = _Floats()
COMPLEX = (COMPLEX64, COMPLEX128)


@cache
def bfloat16() -> DType:
    """From its first call on, NumPy also knows the name."""
    import ml_dtypes

    found: DType = np.dtype(ml_dtypes.bfloat16)
    return found


def is_bfloat16(dtype: Any) -> bool:
    return "ml_dtypes" in sys.modules and bool(dtype == bfloat16())


def parse(dtype: Any) -> DType:
    """A dtype from its name, or from any library's object for it."""
    name = str(dtype)
    if name in ("bfloat16", "torch.bfloat16"):
        return bfloat16()
    try:
        return np.dtype(name.removeprefix("torch.") if name.startswith("torch.") else dtype)
    except (TypeError, ValueError):
        raise DTypeError(f"has dtype {dtype!r}, which is not a known number type") from None


def accumulator(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done."""
    return dtype if dtype == FLOAT64 or dtype.kind == "c" else FLOAT32


def wide_integer(dtype: DType) -> DType:
    """The type in which arithmetic on integers of `dtype` is done."""
    return dtype if dtype == np.uint64 else INT64


def limits(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer type, or of bool."""
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def has_gradient(dtype: DType) -> bool:
    return dtype in FLOATS or dtype in COMPLEX


def real_of(dtype: DType) -> DType:
    """That of a complex number's parts. Any other stays."""
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def complex_of(dtype: DType) -> DType:
    """The complex type that holds a floating-point or complex one."""
    return COMPLEX128 if real_of(dtype) == FLOAT64 else COMPLEX64


def of_gradient(dtype: DType) -> list[DType]:
    """What may take the gradient of `dtype`. A sum of many would stall in 16 bits."""
    return [dtype, FLOAT32] if dtype.itemsize == 2 else [dtype]
