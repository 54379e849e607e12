"""The parts of complex numbers."""

from anydnn.graph.trace import Trace
from anydnn.ops.arguments import A
from anydnn.ops.pointwise import pointwise
from anydnn.problems import complex as expressions
from anydnn.problems.elementwise import Apply
from anydnn.problems.expression import Constant, X, where
from anydnn.problems.problem import Tensor

_conj = pointwise(lambda x: x, of_complex=expressions.conj)
_real = pointwise(lambda x: x, of_complex=expressions.real, is_real=True)
_imag = pointwise(lambda x: where(Constant(0), x, 0), of_complex=expressions.imag, is_real=True)


def conjugated(t: Trace, x: Tensor) -> Tensor:
    """For the adjoint of a product. A real tensor stays as it is."""
    if x.dtype.kind != "c":
        return x
    t.assist(Apply.of(expressions.conj(X), (x,), y := x.like()))
    return y


@_conj.public
def conj(x: A, *, out: A | None = None) -> A:
    """The complex conjugate, or a copy of a real array. The arguments are those of `negative`.

    Examples
    --------
    >>> dnn.conj(np.array([1 + 2j]))
    array([1.-2.j])
    """


@_real.public
def real(x: A, *, out: A | None = None) -> A:
    """A copy of the real part. The arguments are those of `negative`.

    Examples
    --------
    >>> dnn.real(np.array([1 + 2j]))
    array([1.])
    """


@_imag.public
def imag(x: A, *, out: A | None = None) -> A:
    """A copy of the imaginary part, or zeros for a real array. The arguments are those of `real`.

    Examples
    --------
    >>> dnn.imag(np.array([1 + 2j]))
    array([2.])
    """
