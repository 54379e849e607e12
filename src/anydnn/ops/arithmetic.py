"""Arithmetic and choices, on operands that broadcast."""

import math

from anydnn.ops.arguments import A
from anydnn.ops.pointwise import pointwise
from anydnn.problems import expression

_add = pointwise(lambda a, b: a + b, of_complex=True)
_subtract = pointwise(lambda a, b: a - b, of_complex=True)
_multiply = pointwise(lambda a, b: a * b, of_complex=True)
_divide = pointwise(lambda a, b: a / b, of_complex=True)
_pow = pointwise(lambda a, b: a**b)
_minimum = pointwise(lambda a, b: expression.minimum(a, b))
_maximum = pointwise(lambda a, b: expression.maximum(a, b))
_clip = pointwise(lambda x, min=-math.inf, max=math.inf: expression.clip(x, min, max))
_where = pointwise(
    lambda condition, a, b: expression.where(condition, a, b), ("condition",), of_complex=True
)


@_add.public
def add(a: A | complex, b: A | complex, *, out: A | None = None) -> A:
    """``a + b``, with NumPy's broadcasting.

    Parameters
    ----------
    a, b : arrays of one dtype, or an array and a number
        A number is not rounded to 16 bits, has no gradient, and can change from call to call
        without a new plan. The result takes the memory order of the larger array.
        One may be complex and the other real, with the same precision.
    out : array, optional
        Takes the result. It may be `a` or `b`.

    Examples
    --------
    >>> dnn.add(np.array([[10.0], [20.0]]), np.array([1.0, 2.0]))
    array([[11., 12.],
           [21., 22.]])
    """


@_subtract.public
def subtract(a: A | complex, b: A | complex, *, out: A | None = None) -> A:
    """``a - b``. The arguments are those of `add`.

    Examples
    --------
    >>> dnn.subtract(1, np.array([0.25, 2.0]))
    array([ 0.75, -1.  ])
    """


@_multiply.public
def multiply(a: A | complex, b: A | complex, *, out: A | None = None) -> A:
    """``a * b``. The arguments are those of `add`.

    Examples
    --------
    >>> dnn.multiply(np.array([1.0, 2.0]), 0.5)
    array([0.5, 1. ])
    """


@_divide.public
def divide(a: A | complex, b: A | complex, *, out: A | None = None) -> A:
    """``a / b``. The arguments are those of `add`. Division by 0 gives an infinity or NaN.

    Examples
    --------
    >>> dnn.divide(np.array([1.0, -1.0, 0.0]), np.array([4.0, 0.0, 0.0]))
    array([0.25, -inf,  nan])
    """


@_pow.public
def pow(a: A | float, b: A | float, *, out: A | None = None) -> A:
    """``a ** b``. The arguments are those of `add`.

    A negative number to a fractional power is NaN. The gradient of `a` is 0 where `b` is 0, and
    that of `b` is 0 where `a` is 0 and `b` is not negative.

    Examples
    --------
    >>> dnn.pow(np.array([-3.0, 0.5]), 2)
    array([9.  , 0.25])
    """


@_minimum.public
def minimum(a: A | float, b: A | float, *, out: A | None = None) -> A:
    """The smaller of `a` and `b`, or NaN if either is. The arguments are those of `add`.

    Equal operands get half of the gradient each.

    Examples
    --------
    >>> dnn.minimum(np.array([1.0, 7.0, np.nan]), 6)
    array([ 1.,  6., nan])
    """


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


@_clip.public
def clip(
    x: A, min: A | float | None = None, max: A | float | None = None, *, out: A | None = None
) -> A:
    """``minimum(maximum(x, min), max)``, or NaN if any of the three is.

    An element that lies on a bound keeps its whole gradient.

    Parameters
    ----------
    x : array
    min, max : arrays or numbers, optional
        They broadcast with `x`, as the operands of `add` do.
    out : array, optional
        Takes the result. It may be one of the operands.

    Examples
    --------
    >>> dnn.clip(np.array([-1.0, 0.5, 7.0]), 0, 6)
    array([0. , 0.5, 6. ])
    """


@_where.public
def where(condition: A, a: A | complex, b: A | complex, *, out: A | None = None) -> A:
    """`a` where `condition` is true, and `b` elsewhere. All three broadcast.

    An element that is not chosen never reaches the result, even as NaN, and its gradient is 0.

    Parameters
    ----------
    condition : bool array
    a, b : arrays of one dtype, or an array and a number
    out : array, optional
        Takes the result. It may be `a` or `b`.

    Examples
    --------
    >>> x = np.array([1.0, np.nan, 3.0])
    >>> dnn.where(np.isnan(x), 0, x)
    array([1., 0., 3.])
    """
