"""What the losses share: their reductions, their weights and the dtype of their results."""

import math
from typing import Any, Literal

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.host import HostData
from anydnn.errors import DTypeError
from anydnn.graph.op import Arguments
from anydnn.graph.trace import Trace
from anydnn.ops.scalars import as_float, is_number, is_real
from anydnn.problems.elementwise import Copy, Fill
from anydnn.problems.expression import Expression, equal, where
from anydnn.problems.problem import Tensor
from anydnn.problems.reduce import Reduce

Reduction = Literal["mean", "sum", "none"]


def total(t: Trace, terms: Tensor, y: Tensor, reduction: str) -> None:
    """Add up losses that are already weighted. As in PyTorch, the mean of none is NaN."""
    if reduction == "mean" and not terms.size:
        t.assist(Fill(y, math.nan))
    else:
        t.assist(Reduce(terms, y.unsqueeze(0, terms.ndim)))


def times(share: Expression, loss: Expression) -> Expression:
    """Their product, in which no share of an infinite loss is 0."""
    return where(equal(share, 0), 0, share * loss)


def result_dtype(x: dtypes.DType, target: dtypes.DType) -> dtypes.DType:
    """As in PyTorch, it holds the values of both if the target is floating-point."""
    if target == x or target not in dtypes.FLOATS:
        return x
    return dtypes.FLOAT64 if dtypes.FLOAT64 in (x, target) else dtypes.FLOAT32


def listed_weights(arguments: Arguments) -> Arguments:
    """Numbers and lists of them become host data. An array stays an operand."""
    found = {}
    for name in ("weight", "pos_weight"):
        if (value := arguments.get(name)) is None:
            continue
        if isinstance(value, list | tuple):
            found[name] = _listed(name, value)
        elif is_number(value):
            found[name] = HostData(as_float(name, value), dtypes.FLOAT64)
    return found


def _listed(name: str, items: Any) -> HostData:
    try:
        values = np.array(items)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DTypeError(f"{name} must be an array or a list of numbers: {error}") from None
    if not is_real(values.dtype):
        raise DTypeError(f"{name} must be an array or a list of real numbers; got {values.dtype}")
    return HostData(values, dtypes.FLOAT64)


def as_floats(t: Trace, name: str, operand: Tensor, dtype: dtypes.DType) -> Tensor:
    """A weight or a target as an expression reads it beside data of `dtype`.

    That is a number from the host, or an array on the device: of bool, or of floats that do not
    widen the arithmetic.
    """
    if not is_real(operand.dtype):
        raise DTypeError(f"{name} must hold real numbers; got {operand.dtype}")
    if operand.on_host and not operand.ndim:
        return operand
    wide = dtypes.accumulator(dtype)
    is_float = operand.dtype in dtypes.FLOATS and operand.dtype.itemsize <= wide.itemsize
    if not operand.on_host and (is_float or operand.dtype.kind == "b"):
        return operand
    copy = operand.like(dtype=dtype if operand.dtype.itemsize == 1 else wide)
    t.assist(Copy(t.on_device(operand), copy))
    return t.keep(copy) if t.wants() else copy
