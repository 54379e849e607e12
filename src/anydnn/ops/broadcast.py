"""Repeating an array along new axes, and along those of size 1."""

from typing import Any

from anydnn.graph.op import op
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.arguments import A, Sizes
from anydnn.problems import checks
from anydnn.problems.elementwise import Copy
from anydnn.problems.problem import Tensor
from anydnn.problems.reduce import Reduce


@op(linear=("x",))
def _broadcast_to(t: Trace, x: Tensor, *, shape: Any) -> Rule:
    shape = checks.sizes("shape", shape)
    checks.broadcasts("x", x, shape, "the given shape")
    view = x.broadcast(shape)
    t.emit(Copy(view, t.result(view.shape, x.dtype, view.order)))

    def rule(t: Trace, dy: Tensor) -> None:
        dx = t.gradient("x").unsqueeze(0, dy.ndim - x.ndim)
        t.emit(Copy(dy, dx) if dx.shape == dy.shape else Reduce(dy, dx))

    return rule


@_broadcast_to.public
def broadcast_to(x: A, shape: Sizes, *, out: A | None = None) -> A:
    """`x` repeated to `shape`, by NumPy's rules. The result is a copy, and can be written.

    Parameters
    ----------
    x : array, of any shape and dtype
    shape : ints
    out : array, optional
        Takes the result.

    Examples
    --------
    >>> dnn.broadcast_to(np.array([1.0, 2.0]), (2, 2))
    array([[1., 2.],
           [1., 2.]])
    """
