"""New arrays of one value."""

from typing import Any

from anydnn.arrays import dtypes
from anydnn.errors import DTypeError
from anydnn.graph.op import Op, op
from anydnn.graph.trace import Trace
from anydnn.ops.arguments import A
from anydnn.ops.scalars import is_real
from anydnn.problems.elementwise import Fill
from anydnn.problems.problem import Tensor


def _full_like(value: float) -> Op:
    @op(constants=("x",), in_place=("x",))
    def define(t: Trace, x: Tensor, *, dtype: Any) -> None:
        try:
            chosen = x.dtype if dtype is None else dtypes.parse(dtype)
        except DTypeError:
            raise DTypeError(f"dtype must be a type of numbers; got {dtype!r}") from None
        if not ((is_real(chosen) or chosen in dtypes.COMPLEX) and chosen.isnative):
            subject = "x must have" if dtype is None else "dtype must be"
            raise DTypeError(f"{subject} a type of numbers; got {chosen}")
        t.emit(Fill(t.result(x.shape, chosen, x.order), value))

    return define


_zeros_like, _ones_like = _full_like(0.0), _full_like(1.0)


@_zeros_like.public
def zeros_like(x: A, *, dtype: object = None, out: A | None = None) -> A:
    """Zeros, with the shape, memory order, library and device of `x`.

    Parameters
    ----------
    x : array, of any shape
    dtype : name, or any library's dtype, optional
        Of floating-point or complex numbers, integers or booleans. By default that of `x`.
    out : array, optional
        Takes the result.

    Examples
    --------
    >>> dnn.zeros_like(np.array([1.0, np.nan]))
    array([0., 0.])
    """


@_ones_like.public
def ones_like(x: A, *, dtype: object = None, out: A | None = None) -> A:
    """Ones, with the shape, memory order, library and device of `x`.

    Parameters
    ----------
    x, dtype, out
        As for `zeros_like`.

    Examples
    --------
    >>> dnn.ones_like(np.array([3.0, 4.0]), dtype="int32")
    array([1, 1], dtype=int32)
    """
