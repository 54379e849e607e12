"""Python's operators and NumPy's methods, for anydnn's own arrays."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib import import_module
from typing import Any, Self

from anydnn.arrays import indexing
from anydnn.arrays.dtypes import DType
from anydnn.arrays.view import View
from anydnn.errors import DTypeError


@cache
def operator_ops() -> Any:
    """They lie above the arrays, and a program that uses no operator does not wait for them."""
    return import_module("anydnn.ops.operators")


def _binary(name: str, is_reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        return operator_ops().binary(name, *((other, self) if is_reflected else (self, other)))

    return method


def _in_place(name: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: operator_ops().binary(name, self, other, out=self)


class Operators:
    """Each is a view or an op."""

    __slots__ = ()
    _view: View

    __array_priority__ = 50
    """So that a NumPy number on the left of an operator leaves it to us."""

    __add__, __radd__, __iadd__ = _binary("+"), _binary("+", True), _in_place("+")
    __sub__, __rsub__, __isub__ = _binary("-"), _binary("-", True), _in_place("-")
    __mul__, __rmul__, __imul__ = _binary("*"), _binary("*", True), _in_place("*")
    __truediv__, __rtruediv__, __itruediv__ = _binary("/"), _binary("/", True), _in_place("/")
    __pow__, __rpow__, __ipow__ = _binary("**"), _binary("**", True), _in_place("**")
    __matmul__, __rmatmul__, __imatmul__ = _binary("@"), _binary("@", True), _in_place("@")
    __and__, __rand__, __iand__ = _binary("&"), _binary("&", True), _in_place("&")
    __or__, __ror__, __ior__ = _binary("|"), _binary("|", True), _in_place("|")
    __xor__, __rxor__, __ixor__ = _binary("^"), _binary("^", True), _in_place("^")
    __lt__, __gt__ = _binary("<"), _binary("<", True)
    __le__, __ge__ = _binary("<="), _binary("<=", True)
    __eq__, __ne__ = _binary("=="), _binary("!=")
    __hash__ = object.__hash__

    def _stepped(self, steps: indexing.Steps) -> Self:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def dtype(self) -> DType:
        return self._view.dtype

    @property
    def ndim(self) -> int:
        return self._view.ndim

    @property
    def size(self) -> int:
        return self._view.size

    def __len__(self) -> int:
        if not self.ndim:
            raise DTypeError("a 0-d array has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Self:
        """A view, by integers, slices, ``...`` and ``None``."""
        return self._stepped(indexing.indexed(self.shape, key))

    def reshape(self, *shape: Any) -> Self:
        """A view with this shape, in which one size may be -1. An `Array` is never copied."""
        return self._stepped(indexing.reshaped(self.shape, shape))

    def transpose(self, *axes: Any) -> Self:
        """A view with the axes in this order; reversed if none are given."""
        return self._stepped(indexing.transposed(self.shape, axes))

    @property
    def T(self) -> Self:
        """A view with the axes reversed."""
        return self.transpose()

    def __neg__(self) -> Self:
        negated: Self = operator_ops().unary("-", self)
        return negated

    def __pos__(self) -> Self:
        return self.astype(self.dtype)

    def __invert__(self) -> Self:
        inverted: Self = operator_ops().invert(self)
        return inverted

    def __abs__(self) -> Self:
        magnitude: Self = operator_ops().unary("abs", self)
        return magnitude

    def __setitem__(self: Any, key: Any, value: Any) -> None:
        operator_ops().assign(self[key], value)

    def __bool__(self) -> bool:
        return bool(operator_ops().item(self, "bool"))

    def __float__(self) -> float:
        return float(operator_ops().item(self, "float"))

    def __complex__(self) -> complex:
        return complex(operator_ops().item(self, "complex"))

    def __int__(self) -> int:
        return int(operator_ops().item(self, "int"))

    def __format__(self, spec: str) -> str:
        return format(operator_ops().item(self, "format"), spec) if spec else repr(self)

    def item(self) -> Any:
        """The one element, as a Python number. It waits for the GPU, and has no gradient."""
        return operator_ops().item(self, "item")

    def astype(self, dtype: Any) -> Self:
        """A copy in another dtype. Integers are rounded towards zero, and have no gradient."""
        converted: Self = operator_ops().astype(self, dtype)
        return converted

    def conj(self) -> Self:
        """A copy that holds the complex conjugates."""
        conjugates: Self = operator_ops().unary("conj", self)
        return conjugates

    def sum(self, axis: int | Sequence[int] | None = None, *, keepdims: bool = False) -> Self:
        """Over these axes, or over all. That of integers or bool is int64."""
        total: Self = operator_ops().reduced(self, "sum", axis, keepdims)
        return total

    def mean(self, axis: int | Sequence[int] | None = None, *, keepdims: bool = False) -> Self:
        """As `sum`, divided by the number of terms. That of integers or bool is float64."""
        mean: Self = operator_ops().reduced(self, "mean", axis, keepdims)
        return mean

    def max(self, axis: int | Sequence[int] | None = None, *, keepdims: bool = False) -> Self:
        """As `sum`, for the largest element, in its own dtype. It is NaN if any is."""
        largest: Self = operator_ops().reduced(self, "max", axis, keepdims)
        return largest

    def min(self, axis: int | Sequence[int] | None = None, *, keepdims: bool = False) -> Self:
        """As `max`, for the smallest."""
        smallest: Self = operator_ops().reduced(self, "min", axis, keepdims)
        return smallest
