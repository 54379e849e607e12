"""The ops behind an array's operators. Unlike the functions, they take arrays of mixed dtypes."""

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.operands import is_array
from anydnn.arrays.transfer import to_numpy
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph.lines import users_line
from anydnn.graph.op import current
from anydnn.graph.traced import Traced, described, view_of
from anydnn.ops import arithmetic, integers
from anydnn.ops.broadcast import broadcast_to
from anydnn.ops.cast import to_integers
from anydnn.ops.complex import conj
from anydnn.ops.creation import ones_like
from anydnn.ops.elementary import abs, negative
from anydnn.ops.fill import fill
from anydnn.ops.matmul import matmul
from anydnn.ops.pointwise import pointwise
from anydnn.ops.reduce import reduce
from anydnn.ops.scalars import COMPLEX_NUMBERS, as_float, is_number, is_real
from anydnn.ops.transform import transform
from anydnn.problems.expression import Expression, equal

__all__ = ["assign", "astype", "binary", "invert", "item", "reduced", "unary"]


def _comparison(name: str, formula: Callable[..., Expression]) -> Callable[..., Any]:
    definition = pointwise(
        formula, result=np.dtype(bool), of_complex=name in ("equal", "not_equal")
    )

    def compare(a: Any, b: Any) -> Any:
        """Its name is what the errors begin with."""

    compare.__name__ = name
    return definition.public(compare)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": arithmetic.add,
    "-": arithmetic.subtract,
    "*": arithmetic.multiply,
    "/": arithmetic.divide,
    "**": arithmetic.pow,
    "@": matmul,
}
_COMPARISONS = {
    "<": _comparison("less", lambda a, b: a < b),
    "<=": _comparison("less_equal", lambda a, b: a <= b),
    "==": _comparison("equal", lambda a, b: equal(a, b)),
    "!=": _comparison("not_equal", lambda a, b: 1 - equal(a, b)),
}
_LOGIC = {
    "&": _comparison("logical_and", lambda a, b: a * b),
    "|": _comparison("logical_or", lambda a, b: a + b - a * b),
    "^": _COMPARISONS["!="],
}


def binary(symbol: str, a: Any, b: Any, out: Any = None) -> Any:
    """Two arrays meet in the wider of their floating-point dtypes, or else in float64.

    Where NumPy's result holds integers or bool, so does this one.
    """
    if any(isinstance(x, list | tuple) for x in (a, b)):
        raise DTypeError(
            f"{symbol} takes arrays and numbers, not a list or a tuple ({users_line()}). Make an "
            "array of it, outside any function that is captured"
        )
    if not all(_is_scalar(x) or is_array(x) for x in (a, b)):
        return NotImplemented
    if symbol not in _LOGIC and any(map(_is_complex, (a, b))):
        return _complex_binary(symbol, a, b, out)
    if symbol in _LOGIC:
        mask = _LOGIC[symbol](_truth(symbol, a), _truth(symbol, b))
        return mask if out is None else transform(mask, out=out)
    floats = {kind for x in (a, b) if not is_number(x) and (kind := _dtype(x)) in dtypes.FLOATS}
    if symbol in _COMPARISONS and not floats and all(map(_is_whole, (a, b))):
        return _whole_comparison(symbol, a, b)
    dtype = max(floats, key=lambda kind: kind.itemsize, default=dtypes.FLOAT64)
    if len(floats) > 1 and dtype.itemsize == 2:  # float16 and bfloat16
        dtype = dtypes.FLOAT32
    whole = None if floats or symbol in ("/", "**") else _whole_dtype(symbol, a, b)
    if symbol in _COMPARISONS:
        return _COMPARISONS[symbol](*(_rounded(_cast(x, dtype), dtype) for x in (a, b)))
    if whole is None:
        operands = _cast(a, dtype), _cast(b, dtype)
        if out is None or (_dtype(out) == dtype and symbol != "@"):
            return _ARITHMETIC[symbol](*operands, out=out)
    is_whole_out = out is not None and _dtype(out).kind in "biu"
    if is_whole_out and (whole is None or (_dtype(out).kind == "b" and whole.kind != "b")):
        raise DTypeError(
            f"the result of {symbol}= does not fit an array of {_dtype(out)} ({users_line()}). "
            f"Write a = a {symbol} b, or convert the array with astype first"
        )
    y = _ARITHMETIC[symbol](*operands) if whole is None else _whole_arithmetic(symbol, a, b, whole)
    if out is None:
        return y
    return transform(
        astype(y, _dtype(out)) if _dtype(y) != _dtype(out) and is_whole_out else y, out=out
    )


def _whole_arithmetic(symbol: str, a: Any, b: Any, dtype: dtypes.DType) -> Any:
    if dtype.kind != "b" and symbol != "@":
        return integers.exactly(symbol, [a, b], dtype)
    if dtype.kind != "b" and not (is_number(a) or is_number(b)):
        terms = a.shape[-1] if a.shape else 1
        if terms << 16 * dtype.itemsize > 2**53:  # or else float64 is exact too, and much faster
            a, b = (x if _dtype(x) == dtype else astype(x, dtype) for x in (a, b))
            return integers.integer_matmul(a, b)
    return astype(_ARITHMETIC[symbol](*(_cast(x, dtypes.FLOAT64) for x in (a, b))), dtype)


def _whole_comparison(symbol: str, a: Any, b: Any) -> Any:
    """Of the values themselves, even if no dtype holds both."""
    a, b = (x.item() if isinstance(x, np.generic) else x for x in (a, b))
    dtype = _whole_dtype(symbol, a, b)
    if dtype is not None and dtype.kind != "b":
        return integers.exactly(symbol, [a, b], dtype)
    if dtype is None:  # a number is then beyond every element
        a, b = ((math.inf if x > 0 else -math.inf) if is_number(x) else x for x in (a, b))
    if dtype is not None or is_number(a) or is_number(b):
        return _COMPARISONS[symbol](*(_cast(x, dtypes.FLOAT32) for x in (a, b)))
    is_first_signed = _dtype(a).kind == "i"  # and the other is uint64
    found = integers.exactly(symbol, [a, b], np.dtype(np.uint64))
    signed = a if is_first_signed else b
    if symbol == "!=" or (symbol != "==" and is_first_signed):
        return binary("|", found, binary("<", signed, 0))
    return binary("&", found, binary("<=", 0, signed))


def _complex_binary(symbol: str, a: Any, b: Any, out: Any) -> Any:
    """They meet in complex128 if an array has its precision or all hold integers."""
    kinds = [dtypes.real_of(_dtype(x)) for x in (a, b) if not _is_scalar(x)]
    is_single = dtypes.FLOAT64 not in kinds and any(kind in dtypes.FLOATS for kind in kinds)
    dtype = dtypes.COMPLEX64 if is_single else dtypes.COMPLEX128
    real = dtype if symbol == "@" else dtypes.real_of(dtype)
    a, b = (_cast(x, dtype if _is_complex(x) else real) for x in (a, b))
    if symbol in _COMPARISONS:
        return _COMPARISONS[symbol](a, b)
    if symbol == "**" and is_number(b) and float(b).is_integer():
        y = _power(a, int(b))
    else:
        y = _ARITHMETIC[symbol](a, b)
    return y if out is None else transform(y, out=out)


def _power(x: Any, exponent: int) -> Any:
    """By squaring."""
    if exponent < 0:
        return arithmetic.divide(1, _power(x, -exponent))
    if exponent < 2:
        return transform(x) if exponent else ones_like(x)
    half = x if exponent < 4 else _power(x, exponent // 2)
    y = arithmetic.multiply(half, half)
    return arithmetic.multiply(y, x) if exponent % 2 else y


def unary(symbol: str, x: Any) -> Any:
    if symbol == "conj":
        return conj(x) if _is_complex(x) else transform(x)
    if _dtype(x).kind not in "iu":
        return negative(x) if symbol == "-" else abs(x)
    if symbol != "-" and _dtype(x).kind == "u":
        return transform(x)
    return integers.exactly("negative" if symbol == "-" else "abs", [x], _dtype(x))


def astype(x: Any, dtype: Any) -> Any:
    target = dtypes.parse(dtype)
    if target == _dtype(x) or target.kind not in "biu":
        return transform(x, dtype=target)
    return binary("!=", x, 0) if target.kind == "b" else to_integers(x, target)


def invert(x: Any) -> Any:
    return _COMPARISONS["=="](_truth("~", x), 0)


def reduced(x: Any, kind: Any, axis: Any, keepdims: bool) -> Any:
    dtype = _dtype(x)
    is_over_none = isinstance(axis, tuple) and not axis
    if dtype.kind in "iu" and kind != "mean":
        if is_over_none:
            return astype(x, dtypes.wide_integer(dtype) if kind == "sum" else dtype)
        return integers.integer_reduce(x, kind, axis, keepdims)
    x = x if dtypes.has_gradient(dtype) else _cast(x, dtypes.FLOAT64)
    y = transform(x) if is_over_none else reduce(x, kind, axis=axis, keepdims=keepdims)
    if dtypes.has_gradient(dtype) or kind == "mean":
        return y
    return astype(y, np.int64 if kind == "sum" else dtype)


def assign(view: Any, value: Any) -> None:
    if _is_scalar(value):
        fill(view, value)
    elif not is_array(value):
        raise DTypeError(
            f"an assignment takes an array or a number; got {type(value).__name__} ({users_line()})"
        )
    elif not (isinstance(value, Traced) and value._is(view)):  # as ``x[i] += 1`` has it
        if _dtype(view).kind in "biu" and _dtype(value) != _dtype(view):
            value = astype(value, _dtype(view))
        while len(value.shape) > len(view.shape) and value.shape[0] == 1:
            value = view_of(value, (("select", 0, 0),))
        is_short = tuple(value.shape) != tuple(view.shape)
        transform(broadcast_to(value, view.shape) if is_short else value, out=view)


def item(x: Any, wanted: str) -> Any:
    """The one element, for which the host waits."""
    if math.prod(x.shape) != 1:
        raise ArgumentError(f"{wanted}() takes an array of one element; got shape {x.shape}")
    scope = current.get()
    traced = scope.lift("x", x) if scope else x
    use = "A test such as `if`" if wanted == "bool" else f"{wanted}()"
    return to_numpy(traced._concrete(use) if isinstance(traced, Traced) else x).item()


def _dtype(array: Any) -> dtypes.DType:
    return described("an operand", array)[0].dtype


def _cast(x: Any, dtype: dtypes.DType) -> Any:
    """What cannot be cast is left for the op to refuse."""
    if _is_scalar(x) or _dtype(x) == dtype or not (is_real(_dtype(x)) or dtype.kind == "c"):
        return x
    return transform(x, dtype=dtype)


def _is_scalar(x: Any) -> bool:
    return is_number(x) or type(x) in COMPLEX_NUMBERS


def _is_whole(x: Any) -> bool:
    return isinstance(x, Integral | np.bool_) if is_number(x) else _dtype(x).kind in "biu"


def _is_complex(x: Any) -> bool:
    return type(x) in COMPLEX_NUMBERS or (not is_number(x) and _dtype(x).kind == "c")


def _whole_dtype(symbol: str, a: Any, b: Any) -> dtypes.DType | None:
    """NumPy's dtype for the result, if that holds integers or bool, and any number fits it."""
    numbers = [x for x in (a, b) if is_number(x) and not isinstance(x, np.generic | bool)]
    others = [x for x in (a, b) if not any(x is number for number in numbers)]
    kinds = [np.asarray(x).dtype if is_number(x) else _dtype(x) for x in others]
    if any(kind.kind not in "biu" for kind in kinds) or any(type(n) is not int for n in numbers):
        return None
    dtype = np.result_type(*kinds)
    if dtype.kind == "b" and (numbers or symbol == "-"):
        dtype = dtypes.INT64
    fits = all(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max for number in numbers)
    return dtype if fits and dtype.kind in "biu" else None


def _truth(symbol: str, x: Any) -> Any:
    """A bool operand as zeros and ones."""
    dtype = np.asarray(x).dtype if _is_scalar(x) else _dtype(x)
    if dtype.kind != "b":
        raise DTypeError(
            f"{symbol} takes bool; got {dtype} ({users_line()}). Compare first, in parentheses, "
            "as in (x > 0) & (x < 1)"
        )
    return _cast(x, dtypes.FLOAT32)


def _rounded(x: Any, dtype: dtypes.DType) -> Any:
    """A number as an element would hold it, so that 0.1 equals a float16 0.1."""
    with np.errstate(over="ignore"):
        return float(dtype.type(as_float("a number", x))) if is_number(x) else x
