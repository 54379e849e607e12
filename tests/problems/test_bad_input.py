"""Bad input gets one clear error, in the same words on every device, and nothing is written."""

import re

import numpy as np
import pytest

import anydnn as dnn
from tests.samples import Placed, assert_equal, on, random

X, W, Y = (2, 4, 6, 6), (4, 4, 3, 3), (2, 4, 4, 4)


def _a(*shape, dtype=np.float32):
    return np.full(shape, 7, dtype)


GOOD = {
    "conv": {"x": _a(*X), "w": _a(*W), "out": _a(*Y)},
    "conv_transpose": {"x": _a(*Y), "w": _a(*W), "out": _a(*X)},
    "conv_backward_data": {"dy": _a(*Y), "w": _a(*W), "x_shape": X, "out": _a(*X)},
    "conv_backward_filter": {"dy": _a(*Y), "x": _a(*X), "w_shape": W, "out": _a(*W)},
    "conv_backward_bias": {"dy": _a(*Y), "out": _a(4)},
    "conv_transpose_backward_data": {"dy": _a(*X), "w": _a(*W), "x_shape": Y, "out": _a(*Y)},
    "conv_transpose_backward_filter": {"dy": _a(*X), "x": _a(*Y), "w_shape": W, "out": _a(*W)},
    "dense": {"x": _a(2, 4), "w": _a(3, 4), "out": _a(2, 3)},
    "max_pool": {"x": _a(*X), "window": 2, "out": _a(2, 4, 3, 3)},
    "avg_pool": {"x": _a(*X), "window": 2, "out": _a(2, 4, 3, 3)},
    "pad": {"x": _a(*Y), "padding": 1, "out": _a(*X)},
    "activation": {"x": _a(2, 3), "kind": "relu", "out": _a(2, 3)},
    "softmax": {"x": _a(2, 3), "out": _a(2, 3)},
    "log_softmax": {"x": _a(2, 3), "out": _a(2, 3)},
}

BAD_VALUES = [
    ("conv", "dilation", [0, -1, 1.5, (1, 1, 1)]),
    ("conv", "stride", [0, 1.0, True, "2", None, (1,), [1, [1]], 1 << 70, {1: 1}]),
    ("conv", "padding", [-1, 0.5, "Same", (1, 1, 1, 1), [(1, 2, 3), 0], [(1, -1), 0]]),
    ("conv", "padding_mode", ["wrap", None]),
    ("conv", "groups", [0, 3, 2, 1.0]),
    ("conv", "flip", ["yes", 2]),
    ("conv", "layout", ["NHWC", None]),
    ("conv", "activation", ["rellu", np.tanh]),
    ("conv", "coef", [0.5]),
    ("conv", "alpha", [np.nan, "1", None, 1j]),
    ("conv", "beta", [np.inf]),
    ("conv", "x", [_a(2, 4), _a(2, 3, 6, 6), _a(1, 4, 3, 3, 3, 3)]),
    ("conv", "w", [_a(4, 4, 3), _a(4, 4, 7, 3), _a(4, 4, 0, 3), _a(4, 2, 3, 3)]),
    ("conv", "bias", [_a(3), _a(1, 4, 1, 1), _a()]),
    ("conv", "residual", [_a(*X), _a(1, 4, 4, 4)]),
    ("conv_transpose", "output_padding", [1, -1, (0, 0, 0)]),
    ("conv_transpose", "padding", ["full", 3]),
    ("conv_transpose", "w", [_a(3, 4, 3, 3)]),
    ("conv_transpose", "bias", [_a(5)]),
    ("conv_backward_data", "x_shape", [6, (2, 4, 6), (2, 4, -6, 6), (2, 4, 6.0, 6), (2, 3, 6, 6)]),
    ("conv_backward_data", "dy", [_a(*X)]),
    ("conv_backward_filter", "w_shape", [None, (4, 3, 3, 3), (4, 4, 9, 9)]),
    ("conv_backward_filter", "dy", [_a(1, 4, 4, 4)]),
    ("conv_backward_bias", "dy", [_a(4)]),
    ("conv_transpose_backward_data", "dy", [_a(*Y)]),
    ("conv_transpose_backward_filter", "dy", [_a(*Y)]),
    ("dense", "x", [_a(), _a(2, 5)]),
    ("dense", "w", [_a(4), _a(4, 3)]),
    ("dense", "bias", [_a(4)]),
    ("max_pool", "window", [0, 8, (2, 2, 2), 2.0, None]),
    ("max_pool", "padding", [2, "full"]),
    ("max_pool", "dilation", [0]),
    ("max_pool", "ceil_mode", ["no"]),
    ("max_pool", "x", [_a(6, 6), _a(2, 4, 0, 6)]),
    ("avg_pool", "stride", [0]),
    ("avg_pool", "count_padding", [None]),
    ("pad", "padding", [-1, "same", [(1, 1)] * 4]),
    ("pad", "mode", ["edge"]),
    ("activation", "kind", ["ReLU", 3]),
    ("activation", "coef", [6]),
    ("softmax", "axis", [2, -3, (0, -2), (), 1.0, None]),
    ("log_softmax", "axis", [2]),
]
BAD_TYPES = [
    ("conv", "x", [_a(*X, dtype=t) for t in ("u1", "i8", "c8", "?", "f8")] + [None, [1.0], 3.0]),
    ("conv", "w", [_a(*W, dtype="f2"), None, "w.npy"]),
    ("conv", "bias", [_a(4, dtype="f8"), [0.0] * 4, 0.0]),
    ("conv", "residual", [_a(*Y, dtype="f2")]),
    ("conv_backward_filter", "x", [_a(*X, dtype="f8")]),
    ("dense", "w", [_a(3, 4, dtype="f8")]),
    ("max_pool", "x", [_a(*X, dtype="c8")]),
    ("pad", "value", ["0", 1j, [1.0]]),
]
for _op, _good in GOOD.items():
    (_first, _array), _out = next(iter(_good.items())), _good["out"]
    _repeated = np.broadcast_to(np.float32(7), _out.shape)
    BAD_VALUES.append((_op, "out", [_a(1, *_out.shape), _out[1:], _repeated]))
    BAD_TYPES.append((_op, "out", [_out.astype("f8"), []]))
    if _op not in ("max_pool", "pad"):
        BAD_TYPES.append((_op, _first, [_array.astype("i4")]))

CASES = [
    pytest.param(op, name, value, error, id=f"{op}-{name}-{error.__name__}-{index}")
    for error, table in [(dnn.ArgumentError, BAD_VALUES), (dnn.DTypeError, BAD_TYPES)]
    for op, name, values in table
    for index, value in enumerate(values)
]


def _placed(arguments, device):
    placed = {n: Placed(a, device) for n, a in arguments.items() if isinstance(a, np.ndarray)}
    return placed.values(), arguments | {name: p.array for name, p in placed.items()}


@pytest.mark.parametrize(("op", "name", "value", "error"), CASES)
def test_one_bad_argument(op, name, value, error):
    f, messages = getattr(dnn, op), set()
    for device in dnn.devices()[:2]:
        f(**_placed(GOOD[op], device)[1])  # a plan for the good call must not let this one pass
        placed, arguments = _placed(GOOD[op] | {name: value}, device)
        for call, leading in [(f, ()), (dnn.plan, (f,))]:
            with pytest.raises(error) as caught:
                call(*leading, **arguments)
            messages.add(str(caught.value))
        assert all(p.is_unchanged for p in placed)
    (message,) = messages
    assert re.match(rf"{op}: .*\b{name}\b", message)


@pytest.mark.parametrize("op", GOOD)
def test_a_read_only_out(op):
    getattr(dnn, op)(**GOOD[op] | {"out": GOOD[op]["out"].copy()})
    out = GOOD[op]["out"].copy()
    out.flags.writeable = False
    with pytest.raises(dnn.ArgumentError, match=f"{op}: out is read-only"):
        getattr(dnn, op)(**GOOD[op] | {"out": out})
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("x", lambda a, other: dnn.conv(a, other, padding=1, out=a)),
        ("w", lambda a, other: dnn.conv(other, a, padding=1, out=a)),
        ("dy", lambda a, other: dnn.conv_backward_data(a, other, a.shape, padding=1, out=a)),
        ("x", lambda a, other: dnn.dense(a, other[0, 0], out=a)),
        ("x", lambda a, other: dnn.max_pool(a, 3, stride=1, padding=1, out=a)),
        ("x", lambda a, other: dnn.pad(a[..., 1:2, 1:2], 1, out=a)),
        ("x", lambda a, other: dnn.activation(a[1:], "relu", out=a[:-1])),
        ("x", lambda a, other: dnn.activation(a[::-1], "relu", out=a)),
        ("x", lambda a, other: dnn.softmax(a.transpose(), out=a)),
        ("x", lambda a, other: dnn.vjp(dnn.activation, a, "gelu", out=a)),
    ],
)
def test_an_out_that_overlaps_an_input(name, call, device):
    placed = Placed(random((3, 3, 3, 3)), device)
    with pytest.raises(dnn.ArgumentError, match=f": out overlaps {name};"):
        call(placed.array, on(device, random((3, 3, 3, 3))))
    assert placed.is_unchanged


def test_overlap_is_checked_on_every_call(device):
    a = on(device, np.arange(16, dtype=np.float32))
    dnn.activation(a[:8], "relu", out=a[8:])
    with pytest.raises(dnn.ArgumentError, match="out overlaps x"):
        dnn.activation(a[:8], "relu", out=a[4:12])


def test_slices_that_interleave_do_not_overlap(device):
    a = on(device, [1, 0, -2, 0, 3, 0])
    dnn.activation(a[::2], "relu", out=a[1::2])
    assert_equal(a, [1, 1, -2, 0, 3, 3])


def test_beta_needs_an_out():
    with pytest.raises(dnn.ArgumentError, match=r"softmax: beta is 1.*pass out"):
        dnn.softmax(random(3), beta=1)


@pytest.mark.parametrize(("kind", "coef"), [("softplus", 0), ("clipped_relu", -1), ("elu", np.nan)])
def test_a_coefficient_out_of_range(kind, coef):
    with pytest.raises(dnn.ArgumentError, match="activation: coef must be"):
        dnn.activation(random(3), kind, coef=coef)


@pytest.mark.parametrize("name", ["w", "out"])
def test_arrays_on_different_devices(name, gpu):
    placed, arguments = _placed(GOOD["conv"], gpu)
    host = GOOD["conv"][name].copy()
    with pytest.raises(dnn.ArgumentError, match=f"conv: {name} is on cpu but x is on cuda:0"):
        dnn.conv(**arguments | {name: host})
    assert all(p.is_unchanged for p in placed)
    assert (host == 7).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("op", [dnn.conv, dnn.max_pool, dnn.avg_pool])
def test_a_plain_image_is_pointed_to_ndimage(op, dtype):
    with pytest.raises(dnn.ArgumentError, match=r"use anydnn\.ndimage"):
        op(np.ones((8, 8), dtype), np.ones((3, 3)) if op is dnn.conv else 3)
