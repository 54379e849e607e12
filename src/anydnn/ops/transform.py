"""Scaling, casting and reordering an array."""

from typing import Any

from anydnn.arrays import dtypes
from anydnn.arrays.view import Order, channels_last, row_major
from anydnn.errors import DTypeError
from anydnn.graph.op import op
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.arguments import A, LayoutName
from anydnn.ops.scalars import is_real
from anydnn.problems import checks
from anydnn.problems.elementwise import Copy
from anydnn.problems.layout import Layout
from anydnn.problems.problem import Tensor

_FLOATS = "float16, bfloat16, float32, float64, complex64 or complex128"


def _order(x: Tensor, order: Any, layout: Layout) -> Order:
    if order is None:
        return x.order
    name = checks.choice("order", order, ("channels_first", "channels_last"))
    if x.ndim < 3 or (name == "channels_last") == layout.channels_last:
        return row_major(x.ndim)
    return (0, x.ndim - 1, *range(1, x.ndim - 1)) if layout.channels_last else channels_last(x.ndim)


@op(in_place=("x",), linear=("x",))
def _transform(t: Trace, x: Tensor, *, dtype: Any, order: Any, layout: Any) -> Rule:
    try:
        target = t.operands.get("out", x).dtype if dtype is None else dtypes.parse(dtype)
    except DTypeError:
        raise DTypeError(f"dtype must be {_FLOATS}; got {dtype!r}") from None
    y = t.result(x.shape, target, _order(x, order, Layout.parse(layout)))
    if target != x.dtype or y.blend:
        if x.dtype in dtypes.COMPLEX and target.kind != "c":
            raise DTypeError(
                f"x has dtype {x.dtype}, and {target} would lose its imaginary part; call "
                "anydnn.real, anydnn.imag or anydnn.abs"
            )
        if not (is_real(x.dtype) or x.dtype in dtypes.COMPLEX):
            raise DTypeError(f"x must hold numbers of up to 64 bits, to be cast; got {x.dtype}")
        if not dtypes.has_gradient(target):
            raise DTypeError(f"dtype must be {_FLOATS}, to cast or scale; got {target}")
    t.emit(Copy(x, y))
    return lambda t, dy: t.emit(Copy(dy, t.gradient("x")))


@_transform.public
def transform(
    x: A,
    *,
    dtype: object = None,
    order: LayoutName | None = None,
    layout: LayoutName = "channels_first",
    out: A | None = None,
    alpha: float = 1,
    beta: float = 0,
) -> A:
    """``alpha * x + beta * out``, in another dtype or memory order. The shape stays.

    The result is always a copy, and is rounded after it is scaled.

    Parameters
    ----------
    x : array, of any shape
        It may hold integers, as an image does.
    dtype : name, or any library's dtype, optional
        A floating-point or complex type. By default that of `out`, or else that of `x`.
    order : "channels_first" or "channels_last", optional
        Where the channels lie in a new result's memory; by default, as they do in `x`. A JAX
        array has no memory order to choose.
    layout, out, alpha, beta
        As for `conv`. `out` keeps its own memory order, and may be `x`.

    Examples
    --------
    >>> dnn.transform(np.array([0, 51, 255], np.uint8), dtype="float16", alpha=1 / 255)
    array([0. , 0.2, 1. ], dtype=float16)
    >>> dnn.transform(np.zeros((2, 3, 4, 5), np.float32), order="channels_last").strides
    (240, 4, 60, 12)
    """
