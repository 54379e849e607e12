"""Finding where the largest element is."""

from typing import Any

from anydnn.arrays.dtypes import INT64
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph.op import op
from anydnn.graph.trace import Trace
from anydnn.ops.arguments import A
from anydnn.ops.scalars import is_real
from anydnn.problems import checks
from anydnn.problems.argmax import ArgMax
from anydnn.problems.problem import Tensor


@op(constants=("x",))
def _argmax(t: Trace, x: Tensor, *, axis: Any, keepdims: Any) -> None:
    if not is_real(x.dtype):
        raise DTypeError(f"x must hold real numbers; got {x.dtype}")
    kept = (1,) if checks.flag("keepdims", keepdims) else ()
    if axis is None:
        along, shape, lanes = 0, kept * x.ndim, t.reading(x, (x.size,))
    else:
        (along,) = checks.axes("axis", checks.integer("axis", axis), x.ndim)
        shape, lanes = (*x.shape[:along], *kept, *x.shape[along + 1 :]), x
    if not lanes.shape[along]:
        raise ArgumentError(
            f"there is no largest of no elements; x has shape {x.shape}, and axis is {axis}"
        )
    y = t.result(shape, INT64, None)
    t.emit(ArgMax(lanes, t.writing(y, lanes.slice(along, 0, 1).shape), along))


@_argmax.public
def argmax(x: A, *, axis: int | None = None, keepdims: bool = False, out: A | None = None) -> A:
    """The index of the largest element along `axis`, as int64.

    As in NumPy, the first of several equal elements wins, and a NaN is larger than any number.

    Parameters
    ----------
    x : array, of any shape
        Of floating-point numbers, integers or booleans.
    axis : int, optional
        By default the index is into all of `x`, flattened in row-major order.
    keepdims : bool
        Keep the searched axes, with size 1.
    out : array, optional
        Takes the result.

    Examples
    --------
    >>> dnn.argmax(np.array([[1.0, 3.0, 3.0], [np.nan, 5.0, 0.0]]), axis=1)
    array([1, 0])
    """
