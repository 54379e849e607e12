"""Checks that many ops share. Each error names the argument; the caller adds the op."""

import math
import operator
import sys
from collections.abc import Collection
from numbers import Real
from typing import Any

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.view import Shape
from anydnn.errors import ArgumentError, DTypeError
from anydnn.problems.problem import Tensor

_LARGEST = (1 << 62) - 1


def floats(**tensors: Tensor | None) -> None:
    """All that are present have one floating-point dtype."""
    _alike(tensors, takes_complex=False)


def floats_or_complex(**tensors: Tensor | None) -> None:
    """All that are present have one floating-point or complex dtype."""
    _alike(tensors, takes_complex=True)


def _alike(tensors: dict[str, Tensor | None], takes_complex: bool) -> None:
    present = {name: tensor.dtype for name, tensor in tensors.items() if tensor is not None}
    first, lead = next(iter(present.items()))
    for name, dtype in present.items():
        if dtype not in dtypes.FLOATS and not (takes_complex and dtype in dtypes.COMPLEX):
            raise DTypeError(f"{name} has dtype {dtype}{_advice(dtype)}")
        if dtype != lead:
            common: object = "the same dtype"
            if "c" in (dtype.kind, lead.kind):
                common = np.result_type(*map(dtypes.complex_of, (dtype, lead)))
            raise DTypeError(
                f"{name} has dtype {dtype} but {first} has {lead}; convert them to {common}"
            )


def _advice(dtype: dtypes.DType) -> str:
    """For an array that is not floating-point. It names no cast that would lose data."""
    if dtype in dtypes.COMPLEX:
        return ", but this op takes only real numbers, as anydnn.real, imag and abs give"
    if dtype.itemsize == 1:
        return "; convert it to float16, bfloat16, float32 or float64"
    if dtype.kind in "iu" and dtype.itemsize < 8:
        return "; convert it to " + ("float32 or float64" if dtype.itemsize == 2 else "float64")
    taken = ", but this op takes floating-point numbers of up to 64 bits"
    return taken + "; float64 holds integers exactly up to 2**53" * (dtype.kind in "iu")


def shaped(name: str, tensor: Tensor | None, shape: Shape, meaning: str) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ArgumentError(f"{name} must have shape {shape}, {meaning}; got {tensor.shape}")


def broadcasts(name: str, tensor: Tensor, shape: Shape, meaning: str) -> None:
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.ndim > len(shape) or any(n not in (1, whole) for n, whole in sizes):
        raise ArgumentError(f"{name} must broadcast to {shape}, {meaning}; got {tensor.shape}")


def integer(name: str, value: Any, least: int = -_LARGEST) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise ArgumentError(f"{name} must be an integer; got {value!r}")
    if number < least:
        raise ArgumentError(f"{name} must be at least {least}; got {number}")
    if number > _LARGEST:
        raise ArgumentError(f"{name} must be below 2**62; got {number}")
    return number


def integers(name: str, value: Any, count: int, least: int) -> Shape:
    """An int for all `count` spatial axes, or one for each."""
    values = value if isinstance(value, tuple) else (value,) * count
    if len(values) != count:
        raise ArgumentError(
            f"{name} must be an integer, or one for each of the {count} spatial axes; got {value!r}"
        )
    return tuple(integer(name, item, least) for item in values)


def sizes(name: str, value: Any) -> Shape:
    """A shape."""
    if not isinstance(value, tuple):
        raise ArgumentError(f"{name} must be a sequence of sizes; got {value!r}")
    return integers(name, value, len(value), 0)


def number(name: str, value: Any) -> float:
    """A finite real number."""
    is_real = isinstance(value, Real) or (
        isinstance(value, np.generic) and value.dtype in dtypes.FLOATS
    )
    if not is_real or isinstance(value, bool) or not _is_finite(value):
        raise ArgumentError(f"{name} must be a finite number; got {value!r}")
    return float(value)


def fraction(name: str, value: Any) -> float:
    """A number from 0 to 1, both included."""
    if not 0 <= (found := number(name, value)) <= 1:
        raise ArgumentError(f"{name} must lie in [0, 1]; got {value!r}")
    return found


def _is_finite(value: Any) -> bool:
    return abs(value) <= sys.float_info.max if isinstance(value, int) else math.isfinite(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise ArgumentError(f"{name} must be True or False; got {value!r}")
    return bool(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return str(value)


def axes(name: str, value: Any, ndim: int) -> tuple[int, ...]:
    """One axis or several, which may count from the end. Returns them sorted."""
    given = [integer(name, item) for item in (value if isinstance(value, tuple) else (value,))]
    if not all(-ndim <= axis < ndim for axis in given):
        raise ArgumentError(f"{name} must lie in [{-ndim}, {ndim}) for {ndim} axes; got {value!r}")
    found = sorted({axis % ndim for axis in given})
    if len(found) != len(given) or not found:
        raise ArgumentError(f"{name} must name one axis or more, each once; got {value!r}")
    return tuple(found)
