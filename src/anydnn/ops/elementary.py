"""Elementary functions of one array."""

from anydnn.ops.arguments import A
from anydnn.ops.pointwise import pointwise
from anydnn.problems import expression

_negative = pointwise(lambda x: -x, of_complex=True)
_abs = pointwise(lambda x: expression.Primitive.ABS(x), of_complex=True, is_real=True)
_sqrt = pointwise(lambda x: expression.sqrt(x))
_exp = pointwise(lambda x: expression.exp(x), of_complex=True)
_log = pointwise(lambda x: expression.log(x))
_sin = pointwise(lambda x: expression.sin(x))
_cos = pointwise(lambda x: expression.cos(x))


@_negative.public
def negative(x: A, *, out: A | None = None) -> A:
    """``-x``.

    Parameters
    ----------
    x : array, of any shape
    out : array, optional
        Takes the result. It may be `x`.

    Examples
    --------
    >>> dnn.negative(np.array([1.0, -2.0]))
    array([-1.,  2.])
    """


@_abs.public
def abs(x: A, *, out: A | None = None) -> A:
    """``|x|``, whose gradient at 0 is 0. The arguments are those of `negative`.

    Examples
    --------
    >>> dnn.abs(np.array([1.0, -2.0]))
    array([1., 2.])
    """


@_sqrt.public
def sqrt(x: A, *, out: A | None = None) -> A:
    """The square root, or NaN below 0. The arguments are those of `negative`.

    Examples
    --------
    >>> dnn.sqrt(np.array([9.0, 0.0, -1.0]))
    array([ 3.,  0., nan])
    """


@_exp.public
def exp(x: A, *, out: A | None = None) -> A:
    """``e ** x``. The arguments are those of `negative`.

    Examples
    --------
    >>> dnn.exp(np.array([0.0, -np.inf]))
    array([1., 0.])
    """


@_log.public
def log(x: A, *, out: A | None = None) -> A:
    """The natural logarithm: -inf at 0, and NaN below. The arguments are those of `negative`.

    Examples
    --------
    >>> dnn.log(np.array([1.0, 0.0, -1.0]))
    array([  0., -inf,  nan])
    """


@_sin.public
def sin(x: A, *, out: A | None = None) -> A:
    """The sine of `x`, in radians. The arguments are those of `negative`.

    Examples
    --------
    >>> dnn.sin(np.array([0.0, np.pi / 2]))
    array([0., 1.])
    """


@_cos.public
def cos(x: A, *, out: A | None = None) -> A:
    """The cosine of `x`, in radians. The arguments are those of `negative`.

    Examples
    --------
    >>> dnn.cos(np.array([0.0, np.pi]))
    array([ 1., -1.])
    """
