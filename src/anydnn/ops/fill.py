"""Filling an array."""

import math
import struct
from dataclasses import replace
from typing import Any

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.host import HostData
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph.op import Arguments, op
from anydnn.graph.trace import Trace
from anydnn.ops.arguments import A
from anydnn.ops.scalars import COMPLEX_NUMBERS, as_float, is_number, is_real
from anydnn.problems.elementwise import Fill
from anydnn.problems.problem import Tensor

_BOTH = struct.Struct("dQ")
"""A value as a float64, and as the low bits of an integer, which a float64 would round off."""


def _value(arguments: Arguments) -> Arguments:
    value = arguments["value"]
    if type(value) in COMPLEX_NUMBERS:
        return {"value": HostData(value, dtypes.COMPLEX128)}
    if not is_number(value):
        raise DTypeError(f"value must be a number; got {type(value).__name__}")
    real = as_float("value", value)
    whole = int(value) % (1 << 64) if math.isfinite(real) else 0
    return {"value": HostData(np.frombuffer(_BOTH.pack(real, whole), dtypes.INT64), dtypes.INT64)}


def _write(t: Trace, out: Tensor, value: Tensor) -> None:
    if not (is_real(out.dtype) or out.dtype in dtypes.COMPLEX):
        raise DTypeError(f"out must hold numbers; got {out.dtype}")
    if value.dtype.kind == "c" != out.dtype.kind:
        raise DTypeError(f"value must be a real number, since out has dtype {out.dtype}")

    def fits(both: np.ndarray) -> None:
        real, _ = _BOTH.unpack(both.tobytes())
        if float(both.astype(out.dtype)[1]) != real:
            raise ArgumentError(f"value must be one that {out.dtype} can hold; got {real:.17g}")

    if value.dtype.kind == "c":
        number = value
    elif dtypes.has_gradient(out.dtype):
        number = replace(value.select(0, 0), dtype=dtypes.FLOAT64)
    else:
        number = value.select(0, 1)
        t.check(value, fits)
    t.emit(Fill(t.result(out.shape, out.dtype, out.order), number))


@op(prepare=_value, constants=("x",))
def _fill_in_copy(t: Trace, x: Tensor, value: Tensor) -> None:
    _write(t, x, value)


@_fill_in_copy.public
def fill_in_copy(x: Any, value: complex) -> Any:
    """What `fill` would leave in `x`."""


@op(prepare=_value, anew=lambda arguments: fill_in_copy(arguments["out"], arguments["value"]))
def _fill(t: Trace, value: Tensor) -> None:
    _write(t, t.operands["out"], value)


@_fill.public
def fill(out: A, value: complex) -> A:
    """Set every element of `out` to `value`, and return `out`.

    Parameters
    ----------
    out : array, of any shape
        Of floating-point or complex numbers, integers or booleans.
    value : number
        It is rounded for a floating-point array, and may be NaN or infinite; any other array has
        to hold it exactly. It can change from call to call without a new plan.

    Examples
    --------
    >>> dnn.fill(np.empty(2), -np.inf)
    array([-inf, -inf])
    """
