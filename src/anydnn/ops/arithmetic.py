"""Arithmetic on two operands that broadcast."""

from typing import cast

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.host import HostData
from anydnn.errors import ArgumentError
from anydnn.ops.arguments import A
from anydnn.ops.scalars import as_float, is_number
from anydnn.planning.op import Arguments, Op, op
from anydnn.planning.trace import Rule, Trace
from anydnn.problems import checks
from anydnn.problems.elementwise import Apply, Formula
from anydnn.problems.problem import Tensor
from anydnn.problems.reduce import Reduce


def _numbers(arguments: Arguments) -> Arguments:
    return {
        name: HostData(as_float(name, arguments[name]), dtypes.FLOAT64)
        for name in ("a", "b")
        if is_number(arguments[name])
    }


def _binary(forward: Formula, backward: Formula) -> Op:
    """An op that commutes. `backward` gives an operand's gradient, before it is summed."""

    @op(in_place=("a", "b"), prepare=_numbers)
    def define(t: Trace, a: Tensor, b: Tensor) -> Rule:
        arrays = {name: x for name, x in (("a", a), ("b", b)) if not x.on_host}
        if not arrays:
            raise ArgumentError("a or b must be an array; got two numbers")
        checks.floats(**arrays)
        ndim = max(a.ndim, b.ndim)

        def ranked(x: Tensor) -> Tensor:
            return x.unsqueeze(0, ndim - x.ndim)

        try:
            shape = np.broadcast_shapes(a.shape, b.shape)
        except ValueError:
            raise ArgumentError(
                f"a has shape {a.shape} and b has {b.shape}, which do not broadcast; counting "
                "from the last axis, sizes must be equal or 1"
            ) from None
        lead = ranked(max(arrays.values(), key=lambda x: x.size))
        t.emit(Apply(forward, (ranked(a), ranked(b)), t.result(shape, lead.dtype, lead.order)))

        def rule(t: Trace, dy: Tensor) -> None:
            for name, own, other in (("a", a, b), ("b", b, a)):
                if t.wants(name):
                    needs = {Formula.IDENTITY: (), Formula.MULTIPLY: (other,)}
                    others = tuple(map(ranked, needs.get(backward, (own, other))))
                    gradient = ranked(t.gradient(name))
                    if gradient.shape == shape:
                        t.emit(Apply(backward, (dy, *others), gradient))
                    else:
                        t.emit(Reduce(dy, gradient, formula=backward, others=others))

        return rule

    return define


_add = _binary(Formula.ADD, Formula.IDENTITY)
_multiply = _binary(Formula.MULTIPLY, Formula.MULTIPLY)
_minimum = _binary(Formula.MINIMUM, Formula.MINIMUM_BACKWARD)
_maximum = _binary(Formula.MAXIMUM, Formula.MAXIMUM_BACKWARD)


@_add.public
def add(a: A | float, b: A | float, *, out: A | None = None) -> A:
    """``a + b``, with NumPy's broadcasting.

    Parameters
    ----------
    a, b : arrays of one dtype, or an array and a number
        A number is not rounded to 16 bits, has no gradient, and can change from call to call
        without a new plan. The result takes the memory order of the larger array.
    out : array, optional
        Takes the result. It may be `a` or `b`.

    Examples
    --------
    >>> dnn.add(np.array([[10.0], [20.0]]), np.array([1.0, 2.0]))
    array([[11., 12.],
           [21., 22.]])
    """
    return _add.call(cast(A, a), locals())


@_multiply.public
def multiply(a: A | float, b: A | float, *, out: A | None = None) -> A:
    """``a * b``. The arguments are those of `add`.

    Examples
    --------
    >>> dnn.multiply(np.array([1.0, 2.0]), 0.5)
    array([0.5, 1. ])
    """
    return _multiply.call(cast(A, a), locals())


@_minimum.public
def minimum(a: A | float, b: A | float, *, out: A | None = None) -> A:
    """The smaller of `a` and `b`, or NaN if either is. The arguments are those of `add`.

    Equal operands get half of the gradient each.

    Examples
    --------
    >>> dnn.minimum(np.array([1.0, 7.0, np.nan]), 6)
    array([ 1.,  6., nan])
    """
    return _minimum.call(cast(A, a), locals())


@_maximum.public
def maximum(a: A | float, b: A | float, *, out: A | None = None) -> A:
    """The larger of `a` and `b`, or NaN if either is. The arguments are those of `add`.

    Equal operands get half of the gradient each.

    Examples
    --------
    >>> _, backward = dnn.vjp(dnn.maximum, np.array([-1.0, 0.0, 1.0]), 0)
    >>> backward(np.ones(3))
    {'a': array([0. , 0.5, 1. ])}
    """
    return _maximum.call(cast(A, a), locals())
