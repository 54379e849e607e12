"""Looking rows up in a table."""

from typing import Any

from anydnn.errors import ArgumentError
from anydnn.graph.op import op
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.arguments import A
from anydnn.problems import checks
from anydnn.problems.embedding import Embed, EmbedBackward
from anydnn.problems.indices import integral, within
from anydnn.problems.problem import Tensor


@op(linear=("w",))
def _embedding(t: Trace, indices: Tensor, w: Tensor) -> Rule:
    integral("indices", indices)
    checks.floats(w=w)
    if w.ndim != 2:
        raise ArgumentError(f"w must have shape (rows, features); got {w.shape}")
    rows, features = w.shape
    if indices.size and not rows:
        raise ArgumentError(f"w has shape {w.shape}, with no row that indices could pick")
    t.check(indices, lambda values: within("indices", values, rows, f"as w has {rows} rows"))
    t.emit(Embed(indices, w, t.result((*indices.shape, features), w.dtype, None)))

    def rule(t: Trace, dy: Tensor) -> None:
        flat, slopes = (
            t.reading(indices, (indices.size,)),
            t.reading(dy, (indices.size, 1, features)),
        )
        t.emit(EmbedBackward(flat, slopes, t.gradient("w").unsqueeze(1)))

    return rule


@_embedding.public
def embedding(indices: A, w: Any, *, out: A | None = None) -> A:
    """``w[indices]``: the row of `w` for each index.

    The gradient of `w` is dense, and has the same bits on every run.

    Parameters
    ----------
    indices : integer array, of any shape
        Each in [0, rows); none counts from the end. Any other is an error on the CPU. On a GPU,
        where a check would wait for the device, it gives a row of NaN and adds to no gradient.
    w : array, shape (rows, features)
    out : array, shape (*indices.shape, features), optional

    Examples
    --------
    >>> dnn.embedding(np.array([2, 0]), np.array([[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]]))
    array([[4., 5.],
           [0., 1.]])
    """
