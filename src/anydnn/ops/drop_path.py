"""Dropout of whole samples: the op behind `anydnn.nn.DropPath`."""

from typing import Any

from anydnn.arrays import dtypes
from anydnn.errors import ArgumentError
from anydnn.graph.op import op
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.arguments import A
from anydnn.ops.random import Rng, key
from anydnn.problems import checks
from anydnn.problems.dropout import Dropout, Rate
from anydnn.problems.elementwise import Apply, Fill
from anydnn.problems.expression import Input
from anydnn.problems.problem import Tensor


@op(linear=("x",), prepare=lambda arguments: {"rng": key(arguments["rng"])})
def _drop_path(t: Trace, x: Tensor, rng: Tensor, *, p: Any) -> Rule:
    checks.floats(x=x)
    if not x.ndim:
        raise ArgumentError("x must have an axis of samples; got shape ()")
    rate = Rate.parse("p", p)

    def drop(t: Trace, x: Tensor, y: Tensor) -> None:
        ones = Tensor.empty(x.shape[:1], dtypes.accumulator(x.dtype))
        t.assist(Fill(ones, 1.0))
        t.assist(Dropout(ones, t.on_device(rng), factors := ones.like(), rate))
        t.emit(Apply.of(Input(0) * Input(1), (x, factors.unsqueeze(1, x.ndim - 1)), y))

    drop(t, x, t.result(x.shape, x.dtype, x.order))
    return lambda t, dy: drop(t, dy, t.gradient("x"))


@_drop_path.public
def drop_path(x: A, p: float, *, rng: Rng = None) -> A:
    """``y[n] = x[n] * dropout(ones(len(x)), p, rng=rng)[n]``, in one call."""
