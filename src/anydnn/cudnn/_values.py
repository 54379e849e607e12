"""From Python values to C's, refusing what ctypes would wrap, truncate or misread."""

import array
import ctypes
import operator
from numbers import Integral, Real
from typing import Any

import numpy as np

from anydnn.errors import ArgumentError, DTypeError

_LOWEST_ADDRESS = 1 << 16
_POINTERS = (ctypes.c_void_p, ctypes.Array, ctypes._Pointer, type(ctypes.byref(ctypes.c_int())))


def plain(value: Any) -> Any:
    """The number in a ctypes scalar. Anything else is returned as it is."""
    return value.value if isinstance(value, ctypes._SimpleCData) else value


def number(what: str, stored: Any, value: Any) -> Any:
    """A number that the ctypes type `stored` can hold."""
    value = plain(value)
    if stored is ctypes.c_float or stored is ctypes.c_double:
        if not (isinstance(value, (int, float)) or _is_real(value)):
            raise DTypeError(f"{what} must be a real number, not {value!r}")
        return float(value)
    try:
        integer = operator.index(value)
    except TypeError:
        raise DTypeError(f"{what} must be an integer, not {value!r}") from None
    if stored(integer).value != integer:
        kind = f"{'signed' if stored(-1).value < 0 else 'unsigned'} {8 * ctypes.sizeof(stored)}"
        raise ArgumentError(f"{what} is {integer}, which does not fit cuDNN's {kind} bits")
    return integer


def _is_real(value: Any) -> bool:
    return hasattr(value, "__float__") and not (np.ndim(value) or np.iscomplexobj(value))


def host_array(what: str, stored: Any, values: Any, length: int | None) -> Any:
    """A C array. If cuDNN has been told a `length`, it reads that many whatever it is given."""
    if isinstance(values, ctypes.Structure):
        return ctypes.byref(values)
    is_sequence = isinstance(values, (list, tuple, range, ctypes.Array)) or np.ndim(values) == 1
    if not is_sequence:
        if is_pointer(values) and (values is not None or not length):
            return values
        if length is None and isinstance(values, Integral) and int(values) >= _LOWEST_ADDRESS:
            return pointer(what, values)
        # cuDNN would follow a null pointer, or take a lone size for an address.
        raise DTypeError(f"{what} must be a sequence or a ctypes pointer, not {values!r}")
    if length is not None and len(values) != length:
        raise ArgumentError(f"{what} must have {length} entries, not {list(values)}")
    if getattr(values, "_type_", None) is stored:
        return values
    try:
        packed = array.array(stored._type_, list(values))
    except (TypeError, OverflowError):
        packed = array.array(stored._type_, [number(f"each {what}", stored, v) for v in values])
    return (stored * len(packed)).from_buffer(packed)


def is_pointer(value: object) -> bool:
    """Whether it could not be taken for a number."""
    return value is None or isinstance(value, _POINTERS)


def pointer(what: str, value: Any) -> Any:
    """An address, from the ways in which Python, ctypes and CUDA's bindings hold one."""
    if is_pointer(value) or hasattr(value, "argtypes"):
        return value
    if not isinstance(value, int | Integral):
        # An array of one element has __int__ too, which gives the element.
        if isinstance(value, Real) or hasattr(value, "shape") or not hasattr(value, "__int__"):
            raise DTypeError(f"{what} must be an address, not a {type(value).__name__}")
        value = int(value)
    return number(what, ctypes.c_uint64, value)
