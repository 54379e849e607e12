"""Padding."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from anydnn.arrays import dtypes, tracers
from anydnn.arrays.host import HostData
from anydnn.arrays.operands import is_array
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph.op import Arguments, op
from anydnn.graph.trace import Rule, Trace
from anydnn.graph.traced import described
from anydnn.ops.arguments import A, Ints, LayoutName, PadMode
from anydnn.ops.scalars import COMPLEX_NUMBERS, as_float, is_number, is_real
from anydnn.problems import checks
from anydnn.problems.elementwise import Copy
from anydnn.problems.layout import Layout
from anydnn.problems.pad import MODES, Pad, PadBackward, parse_mode
from anydnn.problems.problem import Tensor
from anydnn.problems.window import padded, parse_padding

_UINT64 = np.dtype(np.uint64)


def _number(arguments: Arguments) -> Arguments:
    """A number travels as a float64, unless it is an integer that would be rounded off."""
    value = arguments["value"]
    if value is None:
        return {}
    if type(value) in COMPLEX_NUMBERS:
        return {"value": HostData(value, dtypes.COMPLEX128)}
    if not is_number(value):
        if is_array(value):
            return {}
        raise DTypeError(f"value must be a number; got {type(value).__name__}")
    real = as_float("value", value)
    if isinstance(value, int | np.integer) and real != int(value):
        if -(2**63) <= value < 2**64:
            return {"value": HostData(value, dtypes.INT64 if value < 2**63 else _UINT64)}
        # The definition would see it rounded, perhaps to the least int64.
        x, _ = described("x", *tracers.outlined([arguments["x"]]))
        if not dtypes.has_gradient(x.dtype):
            raise ArgumentError(f"value must be one that {x.dtype} can hold; got {value}")
    return {"value": HostData(real, dtypes.FLOAT64)}


def _tangent(arguments: Arguments, changes: Arguments) -> Any:
    mode, layout = arguments["mode"], arguments["layout"]
    return pad(changes["x"], arguments["padding"], mode=mode, layout=layout)


@op(prepare=_number, plain_without="value", constants=("value",), tangent=_tangent)
def _pad(
    t: Trace, x: Tensor, value: Tensor | None, *, padding: Any, mode: Any, layout: Any
) -> Rule:
    if not is_real(x.dtype):
        checks.floats_or_complex(x=x)
    inner = Layout.parse(layout)
    batch, channels, *rest = inner.inner("x", x.shape)
    spatial = tuple(rest)
    pairs = parse_padding(padding, len(spatial))
    mode = "zeros" if checks.choice("mode", mode, (*MODES, "constant")) == "constant" else mode
    if value:
        _check_value(t, value, x, mode)
    mode = parse_mode("mode", mode, spatial, pairs)
    y = t.result(inner.outer((batch, channels, *padded(spatial, pairs))), x.dtype, x.order)
    if value and not x.size:
        _spread(t, value, y)
    else:
        t.emit(Pad(inner(x), inner(y), pairs, mode, value))
    return lambda t, dy: t.emit(PadBackward(inner(dy), inner(t.gradient("x")), pairs, mode))


def _check_value(t: Trace, value: Tensor, x: Tensor, mode: str) -> None:
    if mode != "zeros":
        raise ArgumentError(f"value is for mode='constant'; got it with {mode!r}")
    checks.shaped("value", value, (), "that of a number")
    is_alike = value.dtype == x.dtype or (is_real(value.dtype) and dtypes.has_gradient(x.dtype))
    if not (is_alike or value.on_host):
        raise DTypeError(f"value has dtype {value.dtype} but x has {x.dtype}; convert it to that")
    if value.dtype.kind == "c" != x.dtype.kind:
        raise DTypeError(f"value must be a real number, since x has dtype {x.dtype}")

    def fits(given: np.ndarray) -> None:
        number = given.item()
        if not (low <= number <= high and number == int(number)):
            raise ArgumentError(f"value must be one that {x.dtype} can hold; got {number:.20g}")

    if not dtypes.has_gradient(x.dtype):
        low, high = dtypes.limits(x.dtype)
        t.check(value, fits)


def _spread(t: Trace, value: Tensor, y: Tensor) -> None:
    """Where there is nothing but padding."""
    value = t.on_device(value)
    if dtypes.has_gradient(value.dtype) and not dtypes.has_gradient(y.dtype):
        t.assist(Copy(value, value := value.like(dtype=dtypes.wide_integer(y.dtype))))
    t.emit(Copy(value.unsqueeze(0, y.ndim), y))


@_pad.public
def pad(
    x: A,
    padding: Ints | Sequence[Ints],
    *,
    mode: PadMode | Literal["constant"] = "zeros",
    value: complex | A | None = None,
    layout: LayoutName = "channels_first",
    out: A | None = None,
) -> A:
    """Pad the spatial axes.

    Parameters
    ----------
    x : array, shape (N, C, *spatial)
        Of floating-point or complex numbers, integers or booleans.
    padding : int, or one int or (before, after) pair per spatial axis
        In the order of the axes.
    mode : str
        Two cells before ``a b c`` are ``0 0`` for "zeros", ``c b`` for "reflect", ``b a`` for
        "symmetric", ``a a`` for "replicate" and ``b c`` for "circular". Padding that is wider
        than the input goes on in the same way. "constant" is another name for "zeros".
    value : number, or array with no axes, optional
        What to pad with in the place of zeros. It is rounded for a floating-point `x`, and may be
        NaN or infinite; any other `x` has to hold it exactly. It can change from call to call
        without a new plan, and has no gradient.
    layout : "channels_first" or "channels_last"
    out : array, optional

    Examples
    --------
    >>> dnn.pad(np.array([[[1.0, 2.0, 3.0]]]), [(2, 1)], mode="reflect")
    array([[[3., 2., 1., 2., 3., 2.]]])
    >>> dnn.pad(np.array([[[1, 2, 3]]]), 1, value=-100)
    array([[[-100,    1,    2,    3, -100]]])
    """
