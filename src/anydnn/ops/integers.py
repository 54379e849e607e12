"""Arithmetic, comparisons and reductions of integers. They are exact, and wrap as NumPy's do."""

from typing import Any

import numpy as np

from anydnn.arrays.dtypes import DType, wide_integer
from anydnn.arrays.host import HostData
from anydnn.graph.bundles import Bundle
from anydnn.graph.op import op
from anydnn.graph.pointwise import define
from anydnn.graph.trace import Trace
from anydnn.ops.matmul import define as define_matmul
from anydnn.ops.pointwise import broadcast_shape
from anydnn.ops.reduce import define as define_reduce
from anydnn.ops.scalars import is_number
from anydnn.problems.expression import equal, inputs, maximum
from anydnn.problems.problem import Tensor

_A, _B = inputs(2)
_FORMULAS = {
    "+": _A + _B,
    "-": _A - _B,
    "*": _A * _B,
    "<": _A < _B,
    "<=": _A <= _B,
    "==": equal(_A, _B),
    "!=": equal(equal(_A, _B), _A < _A),
    "negative": -_A,
    "abs": maximum(_A, -_A),
}


def exactly(symbol: str, operands: list[Any], dtype: DType) -> Any:
    """The operands are arrays of integers or bool, or numbers that `dtype` holds."""
    given = [HostData(x, wide_integer(dtype)) if is_number(x) else x for x in operands]
    is_test = symbol in ("<", "<=", "==", "!=")
    return integer_arithmetic(given, symbol, "bool" if is_test else dtype.name)


@op(bundles=("operands",))
def _arithmetic(t: Trace, operands: Bundle, *, symbol: str, dtype: str) -> None:
    shape = broadcast_shape(operands.tensors)
    define(t, _FORMULAS[symbol], operands.tensors, shape, np.dtype(dtype))


@_arithmetic.public
def integer_arithmetic(operands: list[Any], symbol: str, dtype: str) -> Any:
    """Its name is what the errors begin with."""


@op(constants=("x",))
def _reduce(t: Trace, x: Tensor, *, kind: str, axis: Any, keepdims: Any) -> None:
    define_reduce(t, x, kind, axis, keepdims, wide_integer(x.dtype) if kind == "sum" else x.dtype)


@_reduce.public
def integer_reduce(x: Any, kind: str, axis: Any, keepdims: bool) -> Any:
    """The sum, the minimum or the maximum."""


@op(constants=("a", "b"))
def _matmul(t: Trace, a: Tensor, b: Tensor) -> None:
    define_matmul(t, a, b)


@_matmul.public
def integer_matmul(a: Any, b: Any) -> Any:
    """Of two arrays of one dtype."""
