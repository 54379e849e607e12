"""Numbers that are given in the place of an array."""

from numbers import Real
from typing import Any

import numpy as np

from anydnn.arrays import dtypes
from anydnn.errors import ArgumentError

COMPLEX_NUMBERS = frozenset([complex, np.complex64, np.complex128])


def is_real(dtype: dtypes.DType) -> bool:
    return dtype in dtypes.FLOATS or dtype.kind in "biu"


def is_number(value: object) -> bool:
    """Whether it is a real number, Python's or NumPy's. NaN and the infinities count."""
    if isinstance(value, np.generic):
        return is_real(value.dtype)
    return isinstance(value, Real)


def as_float(name: str, number: Any) -> float:
    try:
        return float(number)
    except OverflowError:
        raise ArgumentError(f"{name} is too large even for float64") from None
