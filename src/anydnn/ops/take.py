"""Reading and writing slices at indices."""

import math
from typing import Any

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.host import HostData, integers
from anydnn.arrays.view import Shape
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph.bundles import Bundle
from anydnn.graph.op import Arguments, op
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.arguments import A
from anydnn.problems import checks
from anydnn.problems.elementwise import Apply, Copy, Fill
from anydnn.problems.embedding import EmbedBackward
from anydnn.problems.expression import Input, X, equal, where
from anydnn.problems.indices import integral, within
from anydnn.problems.problem import Tensor
from anydnn.problems.reduce import Reduce
from anydnn.problems.take import Put, Take, WrapIndices

_LONG_RUN = 16
"""With so many neighbours after the axis, the gradient is summed where it lies, without a copy."""


def _listed(arguments: Arguments) -> Arguments:
    """An array stays an operand, so that a capture reads it again in each replay."""
    indices = arguments["indices"]
    is_list = isinstance(indices, list | tuple | range)
    return {"indices": integers("indices", indices)} if is_list else {}


def _checked_axis(t: Trace, name: str, x: Tensor, indices: Tensor, axis: Any) -> int:
    if x.dtype not in dtypes.FLOATS and x.dtype.kind not in "iu":
        raise DTypeError(f"{name} must hold floating-point numbers or integers; got {x.dtype}")
    integral("indices", indices)
    (along,) = checks.axes("axis", checks.integer("axis", axis), x.ndim)
    size = x.shape[along]
    if indices.size and not size:
        raise ArgumentError(f"{name} has shape {x.shape}, with nothing on axis {axis} for indices")
    meaning = f"as axis {axis} of {name} has size {size}"
    t.check(indices, lambda values: within("indices", values, size, meaning, start=-size))
    return along


def _flat(t: Trace, indices: Tensor) -> Tensor:
    return t.reading(t.on_device(indices), (indices.size,))


def _shape(x: Tensor, axis: int, *sizes: int) -> Shape:
    """That of `x`, with `sizes` in the place of `axis`."""
    return (*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


@op(prepare=_listed, linear=("x",))
def _take(t: Trace, x: Tensor, indices: Tensor, *, axis: Any) -> Rule:
    if axis is None and x.ndim != 1:
        raise ArgumentError(f"axis must be given unless x has one axis; x has shape {x.shape}")
    along = _checked_axis(t, "x", x, indices, 0 if axis is None else axis)
    y = t.result(_shape(x, along, *indices.shape), x.dtype, x.order if indices.ndim == 1 else None)
    t.emit(Take(x, _flat(t, indices), t.writing(y, _shape(x, along, indices.size)), along))

    def rule(t: Trace, dy: Tensor) -> None:
        size, features = x.shape[along], math.prod(_shape(x, along))
        inner = math.prod(x.shape[along + 1 :])
        row = (features // inner, inner) if inner >= _LONG_RUN else (1, features)
        rows = Tensor.empty((indices.size,), dtypes.INT64)
        t.assist(WrapIndices(_flat(t, indices), rows, size))
        picked = range(along, along + indices.ndim)
        dy = dy.permute([*picked, *(a for a in range(dy.ndim) if a not in picked)])
        dx = t.writing(t.gradient("x").moveaxis(along, 0), (size, *row))
        t.emit(EmbedBackward(rows, t.reading(dy, (indices.size, *row)), dx))

    return rule


@_take.public
def take(x: A, indices: Any, *, axis: int | None = None, out: A | None = None) -> A:
    """The slices of `x` at `indices` along `axis`: for axis 1, ``x[:, indices]``.

    The gradient of `x` sums over repeated indices, and has the same bits on every run.

    Parameters
    ----------
    x : array, with one axis or more
        Of floating-point numbers or integers.
    indices : integer array on the device of `x`, or list
        Its axes take the place of `axis`. A negative index counts from the end. One that is out
        of range is an error on the host. On a GPU it adds to no gradient, and gives a slice of
        NaN, or of the dtype's integer that is furthest from 0.
    axis : int
        It may be left out if `x` has one axis.
    out : array, optional
        Takes the result.

    Examples
    --------
    >>> dnn.take(np.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]), [-1, 0], axis=1)
    array([[3., 1.],
           [6., 4.]])
    """


def _write(t: Trace, out: Tensor, indices: Tensor, values: Tensor, axis: Any) -> int:
    along = _checked_axis(t, "out", out, indices, axis)
    if values.dtype != out.dtype:
        raise DTypeError(f"values must have dtype {out.dtype}, as out has; got {values.dtype}")
    shape = _shape(out, along, *indices.shape)
    checks.broadcasts("values", values, shape, "the shape of the slices that indices picks")
    slices = t.reading(values.broadcast(shape), _shape(out, along, indices.size))
    t.emit(Put(slices, _flat(t, indices), out, along))
    return along


def _numbered(arguments: Arguments) -> Arguments:
    indices = (arguments | _listed(arguments))["indices"]
    count = indices.values.size if isinstance(indices, HostData) else math.prod(indices.shape)
    return {"indices": indices, "order": HostData(np.arange(count), dtypes.FLOAT64)}


@op(prepare=_numbered, linear=("arrays",), bundles=("arrays",))
def _put_in_copy(t: Trace, arrays: Bundle, indices: Tensor, order: Tensor, *, axis: Any) -> Rule:
    (old_name, old), (name, values) = arrays.tensors.items()
    t.assist(Copy(old, y := t.result(old.shape, old.dtype, old.order)))
    along = _write(t, y, indices, values, axis)

    def rule(t: Trace, dy: Tensor) -> None:
        flat, rows = _flat(t, indices), _shape(old, along, indices.size)
        if t.wants(old_name):
            t.assist(Copy(dy, rest := t.gradient(old_name)))
            t.assist(Fill(zero := Tensor.empty((), old.dtype)))
            t.emit(Put(zero.broadcast(rows), flat, rest, along))
        if t.wants(name):
            # Of the values at one index, only the last was written.
            numbers, table = t.on_device(order), Tensor.empty((old.shape[along],), order.dtype)
            t.assist(Fill(table))
            t.assist(Put(numbers, flat, table, 0))
            t.assist(Take(table, flat, winners := numbers.like(), 0))
            t.emit(Take(dy, flat, picked := Tensor.empty(rows, old.dtype), along))
            pair = [
                x.unsqueeze(1, old.ndim - along - 1).unsqueeze(0, along) for x in (numbers, winners)
            ]
            t.assist(Apply.of(where(equal(Input(1), Input(2)), X, 0), (picked, *pair), picked))
            picked = t.reading(picked, _shape(old, along, *indices.shape))
            t.assist(Reduce(picked, t.gradient(name).unsqueeze(0, picked.ndim - values.ndim)))

    return rule


@_put_in_copy.public
def put_in_copy(arrays: list[Any], indices: Any, axis: int, order: Any = None) -> Any:
    """What `put` would leave in the first of `arrays`, given the second as its values."""


def _anew(arguments: Arguments) -> Any:
    pair = [arguments["out"], arguments["values"]]
    return put_in_copy(pair, arguments["indices"], arguments["axis"])


@op(prepare=_listed, anew=_anew)
def _put(t: Trace, indices: Tensor, values: Tensor, *, axis: Any) -> None:
    out = t.operands["out"]
    _write(t, t.result(out.shape, out.dtype, None), indices, values, axis)


@_put.public
def put(out: A, indices: Any, values: Any, *, axis: int = 0) -> A:
    """Write `values` at `indices` along `axis`, and return `out`: ``out[indices] = values``.

    Where an index is repeated, the last one wins, on every device. Inside a function that is
    differentiated, the gradient passes through the write.

    Parameters
    ----------
    out : array, with one axis or more
        Of floating-point numbers or integers. Its other slices stay as they are.
    indices : integer array on the device of `out`, or list
        A negative index counts from the end. One that is out of range is an error on the host.
        On a GPU it fills the first or last slice, whichever is nearer, with NaN, or with the
        dtype's integer that is furthest from 0.
    values : array, of the dtype of `out`
        It broadcasts to the shape of ``take(out, indices, axis=axis)``.
    axis : int

    Examples
    --------
    >>> dnn.put(np.zeros(4), [1, -1, 1], np.array([5.0, 6.0, 7.0]))
    array([0., 7., 0., 6.])
    """
