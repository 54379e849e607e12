"""Activations and their derivatives, on float32 or float64 tiles.

The last step of each may write `out`, if that is given. No other array is changed.
"""

from collections.abc import Callable, Sequence

import numpy as np

from anydnn.engines.numpy.gaussian import normal_cdf, normal_pdf
from anydnn.engines.numpy.host import Output, widen
from anydnn.engines.numpy.tiles import Box, budget, part
from anydnn.problems.activation import FLAT, GELU_CUBIC, GELU_LINEAR, Activation

_MISH_OPEN = 21
"""Beyond this, mish is x even in float64. Up to it, ``exp(2 * x)`` fits in float32."""

Out = np.ndarray | None


def keep(values: np.ndarray, mask: np.ndarray, out: Out = None) -> np.ndarray:
    """``where(mask, values, 0)``, done on the bits, which spares a branch for each element."""
    bits = f"i{values.itemsize}"
    kept: np.ndarray = np.multiply(values.view(bits), mask, None if out is None else out.view(bits))
    return kept.view(values.dtype) if out is None else out


def _positive(x: np.ndarray, out: Out = None) -> np.ndarray:
    """Against a scalar, `clip` is twice as fast as `maximum`; both keep NaN."""
    return x.clip(0, np.inf, out)


def _negative(x: np.ndarray) -> np.ndarray:
    return x.clip(-np.inf, 0)


def sigmoid(x: np.ndarray, out: Out = None) -> np.ndarray:
    """Where the power overflows, the quotient is the 0 that is wanted."""
    result: np.ndarray = np.negative(x)
    np.exp(result, out=result)
    result += 1
    out = result if out is None else out
    np.divide(1, result, out)
    return out


def _softplus(x: np.ndarray, coef: float, out: Out) -> np.ndarray:
    result: np.ndarray = np.add(_positive(x), np.log1p(np.exp(np.abs(x) * -coef)) / coef, out)
    return result


def _finite(x: np.ndarray, side: float) -> np.ndarray:
    """With the infinity of the sign of `side` made finite, so that a factor of 0 gives 0."""
    largest = np.finfo(x.dtype).max
    return x.clip(-largest, np.inf) if side < 0 else x.clip(-np.inf, largest)


def _leaky_relu(x: np.ndarray, coef: float, out: Out) -> np.ndarray:
    if not coef:
        return _positive(x, out)
    result: np.ndarray = np.add(_positive(x), coef * _negative(x), out)
    return result


def _gated(x: np.ndarray, gate: np.ndarray, out: Out, closed: float = -1) -> np.ndarray:
    """``x * gate``, for a gate that falls to 0 on the side `closed`. It may overwrite `gate`."""
    product: np.ndarray = np.multiply(gate, _finite(x, closed), gate if out is None else out)
    return product


def _swish(x: np.ndarray, coef: float, out: Out) -> np.ndarray:
    return _gated(x, sigmoid(x if coef == 1 else coef * x), out, -coef) if coef else x / 2


def _gated_slope(u: np.ndarray, gain: np.ndarray) -> np.ndarray:
    """The derivative of ``x * sigmoid(u)``, where `gain` is ``x * du/dx``."""
    slope: np.ndarray = sigmoid(u) * (1 + gain * sigmoid(-u))
    return slope


def _swish_slope(x: np.ndarray, coef: float) -> np.ndarray:
    u = (coef * x).clip(-FLAT, FLAT) if coef else x.clip(0, 0)
    return _gated_slope(u, u)


def _gelu_slope(x: np.ndarray) -> np.ndarray:
    slope: np.ndarray = normal_cdf(x) + x.clip(-FLAT, FLAT) * normal_pdf(x)
    return slope


def _gelu_tanh_slope(x: np.ndarray) -> np.ndarray:
    x = x.clip(-FLAT, FLAT)
    return _gated_slope(
        x * (GELU_LINEAR + GELU_CUBIC * x * x), x * (GELU_LINEAR + 3 * GELU_CUBIC * x * x)
    )


def _hardsigmoid(x: np.ndarray, out: Out = None) -> np.ndarray:
    gate: np.ndarray = x.clip(-3, 3)
    gate += 3
    out = gate if out is None else out
    np.multiply(gate, 1 / 6, out)
    return out


def _hardswish_backward(dy: np.ndarray, x: np.ndarray, out: Out) -> np.ndarray:
    slope = (x.clip(-3, 3) + 1.5) / 3
    slope -= (x >= 3) * slope.dtype.type(0.5)
    return keep(slope * dy, ~(x <= -3), out)


def _mish(x: np.ndarray, coef: float, out: Out) -> np.ndarray:
    """``tanh(softplus(x))`` is ``n / (n + 2)``, where ``n = exp(x) * (exp(x) + 2)``."""
    n = np.exp(x.clip(-np.inf, _MISH_OPEN))
    n *= n + 2
    return _gated(x, n / (n + 2), out)


def _mish_slope(x: np.ndarray) -> np.ndarray:
    x = x.clip(-FLAT, _MISH_OPEN)
    power = np.exp(x)
    total = power * (power + 2) + 2
    slope: np.ndarray = power * (power + 2 + 4 * x * (power + 1) / total) / total
    return slope


def _above_zero(x: np.ndarray, above: np.ndarray, otherwise: np.ndarray, out: Out) -> np.ndarray:
    positive = x > 0
    chosen: np.ndarray = np.add(keep(above, positive), keep(otherwise, ~positive), out)
    return chosen


_FORWARD: dict[str, Callable[[np.ndarray, float, Out], np.ndarray]] = {
    "identity": lambda x, coef, out: x,
    "relu": lambda x, coef, out: _positive(x, out),
    "clipped_relu": lambda x, coef, out: x.clip(0, coef, out),
    "leaky_relu": _leaky_relu,
    "elu": lambda x, coef, out: np.add(_positive(x), coef * np.expm1(_negative(x)), out),
    "sigmoid": lambda x, coef, out: sigmoid(x, out),
    "tanh": lambda x, coef, out: np.tanh(x, out),
    "swish": _swish,
    "gelu": lambda x, coef, out: _gated(x, normal_cdf(x), out),
    "gelu_tanh": lambda x, coef, out: _gated(
        x, sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x)), out
    ),
    "softplus": _softplus,
    "hardsigmoid": lambda x, coef, out: _hardsigmoid(x, out),
    "hardswish": lambda x, coef, out: _gated(x, _hardsigmoid(x), out),
    "mish": _mish,
}

_BACKWARD: dict[str, Callable[[np.ndarray, np.ndarray, float, Out], np.ndarray]] = {
    "identity": lambda dy, y, coef, out: dy,
    "relu": lambda dy, y, coef, out: keep(dy, ~(y <= 0), out),
    "clipped_relu": lambda dy, x, coef, out: keep(dy, ~((x <= 0) | (x >= coef)), out),
    "leaky_relu": lambda dy, x, coef, out: _above_zero(x, dy, coef * dy, out),
    "elu": lambda dy, x, coef, out: _above_zero(x, dy, coef * np.exp(x) * dy, out),
    "sigmoid": lambda dy, y, coef, out: (1 - y) * y * dy,
    "tanh": lambda dy, y, coef, out: (1 - y * y) * dy,
    "swish": lambda dy, x, coef, out: _swish_slope(x, coef) * dy,
    "gelu": lambda dy, x, coef, out: _gelu_slope(x) * dy,
    "gelu_tanh": lambda dy, x, coef, out: _gelu_tanh_slope(x) * dy,
    "softplus": lambda dy, x, coef, out: sigmoid(coef * x) * dy,
    "hardsigmoid": lambda dy, x, coef, out: keep(dy * (1 / 6), np.abs(x) < 3, out),
    "hardswish": lambda dy, x, coef, out: _hardswish_backward(dy, x, out),
    "mish": lambda dy, x, coef, out: _mish_slope(x) * dy,
}


def activate(activation: Activation, x: np.ndarray, out: Out = None) -> np.ndarray:
    return _FORWARD[activation.kind](x, activation.coef, out)


def activate_backward(
    activation: Activation, dy: np.ndarray, z: np.ndarray, out: Out = None
) -> np.ndarray:
    """`z` is the activation's input if it `needs_input`, else its result."""
    return _BACKWARD[activation.kind](dy, z, activation.coef, out)


def finish(
    z: np.ndarray,
    addends: Sequence[np.ndarray | None],
    activation: Activation,
    y: Output,
    box: Box,
    overwrite: bool = False,
) -> None:
    """``y[box] = activation(z + sum(addends))``. The addends are whole arrays, which broadcast.

    A large `z` is halved until its temporaries fit the cache. With `overwrite`, `z` is scratch.
    """
    if z.size > budget(2) and (addends or activation or y.blend):
        axis = max((a for a, n in enumerate(z.shape) if n > 1), key=lambda a: abs(z.strides[a]))
        start, stop = box[axis].start, box[axis].stop
        middle = (start + stop + 1) // 2
        runs = slice(start, middle), slice(middle, stop)
        for half, run in zip(np.array_split(z, 2, axis), runs, strict=True):
            finish(half, addends, activation, y, (*box[:axis], run, *box[axis + 1 :]), overwrite)
        return
    for addend in addends:
        if addend is not None:
            z = np.add(z, widen(part(addend, box)), out=z if overwrite else None)
    y[box] = activate(activation, z, y.direct(box))
