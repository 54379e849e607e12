"""Matrix products. One whose batch shares a matrix is a convolution with one tap, as `dense` is."""

import math

import numpy as np

from anydnn.errors import ArgumentError
from anydnn.graph.op import op
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.arguments import A
from anydnn.ops.complex import conjugated
from anydnn.ops.dense import ONE_TAP
from anydnn.problems import checks
from anydnn.problems.expression import Input, X
from anydnn.problems.matmul import Matmul
from anydnn.problems.problem import Tensor
from anydnn.problems.reduce import Fold, Reduce


@op(linear=("a", "b"))
def _matmul(t: Trace, a: Tensor, b: Tensor) -> Rule:
    checks.floats_or_complex(a=a, b=b)
    return define(t, a, b)


def define(t: Trace, a: Tensor, b: Tensor) -> Rule:
    """The product of two tensors of one dtype."""
    shapes = f"a has shape {a.shape} and b has {b.shape}"
    if not a.ndim or not b.ndim:
        raise ArgumentError(f"{shapes}; each needs at least one axis. To scale, call multiply")
    if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        axis = "second to last" if b.ndim > 1 else "only"
        raise ArgumentError(f"{shapes}; the last axis of a must be as long as b's {axis} axis")
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ArgumentError(
            f"{shapes}, whose batch axes do not broadcast; before the last two axes, sizes must be "
            "equal or 1"
        ) from None
    has_rows, has_columns = a.ndim > 1, b.ndim > 1
    shape = (*batch, *a.shape[-2:-1], *b.shape[-1:] * has_columns)

    def matrices(x: Tensor, has_rows: bool = True, has_columns: bool = True) -> Tensor:
        """With the axes that a vector lacks, and with every batch axis."""
        x = x.unsqueeze(x.ndim, not has_columns)
        x = x.unsqueeze(x.ndim - 1, not has_rows)
        return x.unsqueeze(0, len(batch) + 2 - x.ndim)

    left, right = matrices(a, has_rows=has_rows), matrices(b, has_columns=has_columns)
    product = _whole_product if a.dtype.kind in "iu" else _product
    product(t, left, right, matrices(t.result(shape, a.dtype, None), has_rows, has_columns))

    def rule(t: Trace, dy: Tensor) -> None:
        dy = matrices(dy, has_rows, has_columns)
        if t.wants("a"):
            da = matrices(t.gradient("a"), has_rows=has_rows)
            _summed(t, dy, _transposed(conjugated(t, right)), da)
        if t.wants("b"):
            db = matrices(t.gradient("b"), has_columns=has_columns)
            _summed(t, _transposed(conjugated(t, left)), dy, db)

    return rule


def _whole_product(t: Trace, a: Tensor, b: Tensor, y: Tensor) -> None:
    """BLAS has no product of wide integers, so it is a sum over broadcast views."""
    a, b, y = a.unsqueeze(a.ndim), b.unsqueeze(b.ndim - 2), y.unsqueeze(y.ndim - 1)
    t.emit(
        Reduce(a.broadcast(np.broadcast_shapes(a.shape, b.shape)), y, Fold.SUM, X * Input(1), (b,))
    )


def _summed(t: Trace, a: Tensor, b: Tensor, y: Tensor) -> None:
    """``y = a @ b``, summed over the batch axes on which `y` has size 1.

    Those axes join the product's own sum, so it is rounded once and no batch of terms is stored.
    """
    batch = range(y.ndim - 2)
    summed = [axis for axis in batch if y.shape[axis] != a.shape[axis] and y.shape[axis] == 1]
    kept = [axis for axis in batch if axis not in summed]

    def joined(x: Tensor) -> Tensor:
        """With a row for each term."""
        sizes = (1 if axis in summed else x.shape[axis] for axis in batch)
        terms = math.prod(x.shape[axis] for axis in summed) * x.shape[-2]
        moved = x.permute([*kept, *summed, x.ndim - 2, x.ndim - 1])
        return t.reading(moved, (*sizes, terms, x.shape[-1]))

    _product(t, _transposed(joined(_transposed(a))), joined(b), y)


def _product(t: Trace, a: Tensor, b: Tensor, y: Tensor) -> None:
    *batch, rows, columns = y.shape
    count, terms = math.prod(batch), a.shape[-1]
    if _is_one_matrix(b):
        a, b = t.reading(a, (count * rows, terms)), t.reading(b, (terms, columns))
        _single(t, a, b, t.writing(y, (count * rows, columns)))
    elif not _is_one_matrix(a):
        t.emit(Matmul(a, b, y))
    elif columns == 1 or _lies_by_columns(b):
        _product(t, _transposed(b), _transposed(a), _transposed(y))
    else:  # each matrix of `b` is an image, whose rows are its channels
        x, w = t.reading(b, (count, terms, columns)), t.reading(a, (rows, terms, 1))
        t.emit(ONE_TAP.forward(x, w, t.writing(y, (count, rows, columns))))


def _single(t: Trace, a: Tensor, b: Tensor, y: Tensor) -> None:
    """The pass of a dense layer in which these matrices are row-major, so that none is copied."""
    if _lies_by_columns(y):
        a, b, y = _transposed(b), _transposed(a), _transposed(y)
    if _lies_by_columns(a) and not _lies_by_columns(b):
        t.emit(ONE_TAP.backward_filter(*(x.unsqueeze(2) for x in (_transposed(a), b, y))))
    elif _lies_by_columns(_transposed(b)):
        t.emit(ONE_TAP.backward_data(a.unsqueeze(2), b.unsqueeze(2), y.unsqueeze(2)))
    else:
        t.emit(ONE_TAP.forward(a.unsqueeze(2), _transposed(b).unsqueeze(2), y.unsqueeze(2)))


def _is_one_matrix(x: Tensor) -> bool:
    return math.prod(x.shape[:-2]) == 1


def _lies_by_columns(x: Tensor) -> bool:
    return min(x.shape[-2:]) > 1 and abs(x.strides[-2]) < abs(x.strides[-1])


def _transposed(x: Tensor) -> Tensor:
    return x.moveaxis(-1, -2)


@_matmul.public
def matmul(a: A, b: object, *, out: A | None = None) -> A:
    """The matrix product ``a @ b``, as in NumPy and the Array API standard.

    The last two axes hold the matrices, and the axes before them broadcast. 16-bit data is summed
    in float32.

    Parameters
    ----------
    a : array, shape (..., rows, terms) or (terms,)
        A vector is one row, and the result then has no axis for rows.
    b : array, shape (..., terms, columns) or (terms,)
        A vector is one column, and the result then has no axis for columns.
    out : array, shape (..., rows, columns), optional

    Examples
    --------
    >>> dnn.matmul(np.array([[[1.0, 2.0]], [[3.0, 4.0]]]), np.array([1.0, 10.0]))
    array([[21.],
           [43.]])
    """
