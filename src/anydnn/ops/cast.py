"""Casting to integers, which has no gradient."""

from typing import Any

import numpy as np

from anydnn.arrays import dtypes
from anydnn.errors import DTypeError
from anydnn.graph.op import op
from anydnn.graph.trace import Trace
from anydnn.ops.scalars import is_real
from anydnn.problems.elementwise import Apply, Copy
from anydnn.problems.expression import X, where
from anydnn.problems.problem import Tensor


@op(constants=("x",), is_assistant=True)
def _to_integers(t: Trace, x: Tensor, *, dtype: dtypes.DType) -> None:
    if not is_real(x.dtype):
        raise DTypeError(f"x must hold real numbers; got {x.dtype}")
    y = t.result(x.shape, dtype, x.order)
    if x.dtype in dtypes.FLOATS:
        # From int64 a narrower integer wraps around, on every device. From a float it need not.
        if x.dtype != dtypes.FLOAT64:
            t.assist(Copy(x, x := x.like(dtype=dtypes.FLOAT64)))
        if dtype == np.uint64:  # its upper half, by wrapping around
            t.assist(Apply.of(where(X >= 2.0**63, X - 2.0**64, X), (x,), x := x.like()))
        if dtype != dtypes.INT64:
            t.assist(Copy(x, x := x.like(dtype=dtypes.INT64)))
    t.assist(Copy(x, y))


@_to_integers.public
def to_integers(x: Any, dtype: dtypes.DType) -> Any:
    """A copy in an integer dtype, rounded towards zero."""
