"""Padding."""

from collections.abc import Sequence
from typing import Any

from anydnn.graph.op import op
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.arguments import A, Ints, LayoutName, PadMode
from anydnn.problems import checks
from anydnn.problems.layout import Layout
from anydnn.problems.pad import Pad, PadBackward, parse_mode
from anydnn.problems.problem import Tensor
from anydnn.problems.window import padded, parse_padding


@op(linear=("x",))
def _pad(t: Trace, x: Tensor, *, padding: Any, mode: Any, layout: Any) -> Rule:
    checks.floats_or_complex(x=x)
    inner = Layout.parse(layout)
    batch, channels, *rest = inner.inner("x", x.shape)
    spatial = tuple(rest)
    pairs = parse_padding(padding, len(spatial))
    mode = parse_mode("mode", mode, spatial, pairs)
    y = t.result(inner.outer((batch, channels, *padded(spatial, pairs))), x.dtype, x.order)
    t.emit(Pad(inner(x), inner(y), pairs, mode))
    return lambda t, dy: t.emit(PadBackward(inner(dy), inner(t.gradient("x")), pairs, mode))


@_pad.public
def pad(
    x: A,
    padding: Ints | Sequence[Ints],
    *,
    mode: PadMode = "zeros",
    layout: LayoutName = "channels_first",
    out: A | None = None,
) -> A:
    """Pad the spatial axes.

    Parameters
    ----------
    x : array, shape (N, C, *spatial)
    padding : int, or one int or (before, after) pair per spatial axis
        In the order of the axes.
    mode : str
        Two cells before ``a b c`` are ``0 0`` for "zeros", ``c b`` for "reflect", ``b a`` for
        "symmetric", ``a a`` for "replicate" and ``b c`` for "circular". Padding that is wider
        than the input goes on in the same way.
    layout : "channels_first" or "channels_last"
    out : array, optional

    Examples
    --------
    >>> dnn.pad(np.array([[[1.0, 2.0, 3.0]]]), [(2, 1)], mode="reflect")
    array([[[3., 2., 1., 2., 3., 2.]]])
    """
