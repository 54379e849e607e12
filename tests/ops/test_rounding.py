"""A 16-bit result is rounded last: after its epilogue and alpha, and not at all into float32."""

import numpy as np
import pytest

import anydnn as dnn
from anydnn import nn
from anydnn.arrays.dtypes import BFLOAT16, FLOAT16
from tests import catalogue
from tests.catalogue.draw import Draw, arrays, mapped
from tests.samples import (
    assert_close,
    assert_equal,
    channels_last,
    on,
    random,
    row_major,
    values,
)

SUMS = {
    "one channel": ((1, 1, 400), (1, 1, 400), 1),
    "tensor cores": ((2, 80, 5, 7), (64, 80, 5, 1), 1),
    "one tap": ((2, 400, 3, 3), (72, 400, 1, 1), 1),
    "depthwise": ((2, 8, 21, 20), (8, 1, 20, 20), 8),
    "first layer": ((2, 4, 10, 12), (32, 4, 10, 10), 1),
}
"""The shapes of x and w, and the groups, of convolutions whose sums have 400 terms."""

every_sum = pytest.mark.parametrize("shapes", SUMS.values(), ids=SUMS)
both_orders = pytest.mark.parametrize("form", [row_major, channels_last])


def _full(device, shape, value, form=row_major, dtype=FLOAT16):
    return on(device, form(np.full(shape, value, dtype)))


def _assert_all(result, value):
    assert_close(result, np.full(result.shape, value))


@every_sum
@both_orders
@pytest.mark.parametrize(
    ("x", "keywords", "expected"),
    [
        (200, {"alpha": 1 / 400}, 200),
        (200, {"alpha": 1 / 400, "activation": "gelu"}, 200),
        (-200, {"activation": "leaky_relu"}, -800),
        (-200, {"activation": "leaky_relu", "coef": -0.25}, 20000),
    ],
    ids=str,
)
def test_a_sum_beyond_float16_comes_back_into_range(shapes, form, x, keywords, expected, device):
    x, w = _full(device, shapes[0], x, form), _full(device, shapes[1], 1, form)
    _assert_all(dnn.conv(x, w, groups=shapes[2], **keywords), expected)
    y, backward = dnn.vjp(dnn.conv, x, w, groups=shapes[2], wrt="w", **keywords)
    _assert_all(y, expected)
    slope, cells = expected / 400, np.prod(y.shape) / y.shape[1]
    _assert_all(backward(_full(device, y.shape, 1, form))["w"], slope * cells)


@every_sum
@both_orders
def test_a_bias_and_a_residual_bring_back_the_cells_that_overflow(shapes, form, device):
    x = form(np.abs(random(shapes[0], FLOAT16, 10)) + FLOAT16.type(156))
    w, bias = form(np.ones(shapes[1], FLOAT16)), np.full(shapes[1][0], -20000, FLOAT16)
    w[::2] /= 2
    exact = dnn.conv(x.astype(float), w.astype(float), groups=shapes[2])
    residual = form(np.full(exact.shape, -30000, FLOAT16))
    x, w, bias, residual = on(device, x, w, bias, residual)
    assert_close(dnn.conv(x, w, bias, groups=shapes[2]), exact - 20000)
    assert_close(dnn.conv(x, w, bias, residual=residual, groups=shapes[2]), exact - 50000)


@both_orders
@pytest.mark.parametrize(("stride", "dilation"), [(2, 1), (2, 3), (11, 1)])
def test_a_transposed_convolution_is_rounded_last(form, stride, dilation, device):
    x = form(-np.abs(random((2, 40, 4, 5), FLOAT16, 2000)))
    w = form(np.abs(random((40, 24, 3, 3), FLOAT16)))
    steps = {"stride": stride, "dilation": dilation, "padding": 1}
    assert dnn.conv_transpose(x.astype(float), w.astype(float), **steps).min() < -70000
    for keywords in {"activation": "leaky_relu"}, {"alpha": 0.125}:
        expected = dnn.conv_transpose(x.astype(float), w.astype(float), **steps, **keywords)
        assert_close(dnn.conv_transpose(*on(device, x, w), **steps, **keywords), expected)


def test_alpha_lifts_a_sum_that_is_too_small_for_float16(device):
    x, w = _full(device, (2, 64, 6, 6), 2**-20), _full(device, (64, 64, 2, 2), 2**-14)
    _assert_all(dnn.conv(x, w, alpha=2.0**26), 1)


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
@pytest.mark.parametrize("channels", [1, 64])
def test_alpha_applies_to_gradients_before_they_are_rounded(mode, channels, device):
    x, w = np.full((2, channels, 8, 8), 100, FLOAT16), np.full((64, channels, 3, 3), 100, FLOAT16)
    dy, keywords = np.full((2, 64, 8, 8), 1000, FLOAT16), {"padding": 1, "padding_mode": mode}
    _, exact = dnn.vjp(dnn.conv, x.astype(float), w.astype(float), **keywords)
    _, backward = dnn.vjp(dnn.conv, *on(device, x, w), **keywords)
    gradients = backward(on(device, dy), alpha=2.0**-13)
    for name, expected in exact(dy.astype(float), alpha=2.0**-13).items():
        assert_close(gradients[name], expected)


def test_bfloat16_gradients_add_up_in_float32(device):
    x, w, bias = (_full(device, shape, 1, dtype=BFLOAT16) for shape in [(3, 16), (8, 16), (8,)])
    y, backward = dnn.vjp(dnn.dense, x, w, bias, wrt=("w", "bias"))
    dy = _full(device, y.shape, 0.1, dtype=BFLOAT16)
    sums = {
        name: _full(device, a.shape, 0, dtype=np.float32) for name, a in backward.inputs.items()
    }
    for _ in range(512):
        backward(dy, out=sums, beta=1)
    for total in sums.values():
        _assert_all(total, 512 * 3 * float(BFLOAT16.type(0.1)))


def test_a_layers_gradients_add_up_in_float32(device):
    layer = nn.Dense(16, 8).to(device, dtype=BFLOAT16)
    y, backward = dnn.vjp(layer, _full(device, (1, 16), 1, dtype=BFLOAT16))
    dy, total = (
        _full(device, y.shape, 0.1, dtype=BFLOAT16),
        on(device, np.zeros((8, 16), np.float32)),
    )
    for _ in range(512):
        backward(dy, out={"weight": total}, beta=1)
    _assert_all(total, 512 * float(BFLOAT16.type(0.1)))


@both_orders
@pytest.mark.parametrize("channels", [3, 64])
def test_float32_holds_a_gradient_that_float16_cannot(form, channels, device):
    x, dy = _full(device, (4, channels, 9, 9), 64, form), _full(device, (4, 64, 8, 8), 512, form)
    dw = _full(device, (64, channels, 2, 2), np.nan, form, np.float32)
    _assert_all(dnn.conv_backward_filter(dy, x, dw.shape, out=dw), 2**23)
    dbias = _full(device, 64, np.nan, dtype=np.float32)
    _assert_all(dnn.conv_backward_bias(dy, out=dbias), 2**17)
    _, backward = dnn.vjp(dnn.batch_norm, dy, None, _full(device, 64, 0), training=True)
    _assert_all(backward(dy, out={"bias": dbias}, beta=1)["bias"], 2**18)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("name", [name for name in catalogue.OPS if catalogue.RECORDS[name].peer])
@pytest.mark.brief_without("float16")
def test_float32_takes_any_16_bit_gradient(name, dtype, device):
    for seed in range(6 if device == "cpu" else 1):
        hosts = catalogue.arguments(name, Draw(seed, 0, empty=0, dtypes=[dtype]))
        hosts.pop("out", None)
        arguments = mapped(lambda _, a: on(device, a), hosts)
        results, backward = dnn.vjp(getattr(dnn, name), **arguments)
        is_single = not isinstance(results, tuple)
        dys = [
            None if y is None else on(device, random(y.shape, y.dtype))
            for y in ([results] if is_single else results)
        ]
        dy = dys[0] if is_single else tuple(dys)
        plain = {key: values(a) for key, a in arrays(backward(dy)).items()}
        out = mapped(
            lambda _, a: on(device, np.ones(a.shape, np.result_type(a.dtype, np.float32))),
            backward.inputs,
        )
        backward(dy, out=out, alpha=2, beta=-0.5)
        for key, total in arrays(out).items():
            # The blend is undone, as it could cancel and so magnify the rounding in `plain`.
            assert_close(np.asarray((values(total) + 0.5) / 2), plain[key], dtype=dtype, name=key)


def test_a_result_that_is_no_gradient_keeps_its_dtype():
    x = np.ones((1, 1, 3), FLOAT16)
    with pytest.raises(dnn.DTypeError, match="out must have dtype float16, the result's; got"):
        dnn.conv(x, x, out=np.empty((1, 1, 1), np.float32))
    with pytest.raises(dnn.DTypeError, match="float16, the result's, or float32; got float64"):
        dnn.conv_backward_bias(x, out=np.empty(1))
    assert_equal(dnn.conv_backward_bias(x, out=np.empty(1, np.float32)), [3])
