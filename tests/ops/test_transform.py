import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings

import anydnn as dnn
from tests.cases import draws
from tests.reference import check, torch
from tests.samples import DTYPES, Placed, assert_equal, channels_last, on, random, values


@settings(max_examples=4)
@given(draw=draws())
def test_any_order_and_form(dtype, draw):
    shape = draw.each(draw.between(0, 4), 1, 3, 8, 20)
    arrays, keywords = draw.placed({"x": random(shape, dtype)})
    order = draw.one_of(None, "channels_first", "channels_last")
    check(dnn.transform, lambda x, **_: x.clone(), arrays, order=order, **keywords)


@pytest.mark.parametrize("target", DTYPES, ids=str)
def test_casts_round_to_nearest_and_their_gradients_cast_back(dtype, target, device):
    x = random((2, 24, 7, 10), np.float32).astype(dtype)
    x[0, 0, 0, :3] = np.nan, np.inf, -np.inf
    y, backward = dnn.vjp(dnn.transform, on(device, x), dtype=target, order="channels_last")
    dx = backward(y)["x"]
    assert (y.dtype, dx.dtype) == (target, dtype)
    assert_equal(y, values(values(x).astype(target)))
    assert_equal(dx, values(values(y).astype(dtype)))


@pytest.mark.parametrize("target", DTYPES[:2], ids=str)
def test_float64_is_rounded_to_16_bits_once(target, device):
    """Each value is so near the tie between two neighbours that float32 would make it that tie."""
    top = np.array(np.inf, target).view(np.uint16)
    low, high = ((np.arange(top, dtype=np.uint16) + i).view(target) for i in (0, 1))
    low, high = values(low), values(high)
    ties = low + np.minimum(high - low, low[-1] - low[-2]) / 2
    x = np.stack([ties * (1 - 2**-40), ties * (1 + 2**-40)]).reshape(1, 64, -1)
    expected = np.stack([low, high]).reshape(x.shape)
    x, expected = np.r_[x, -x], np.r_[expected, -expected]
    for order in None, "channels_last":
        assert_equal(dnn.transform(on(device, x), dtype=target, order=order), expected)
    assert_equal(dnn.transform(on(device, x / 2), dtype=target, alpha=2), expected)
    out = on(device, np.zeros(16, target))
    assert_equal(dnn.fill(out, x[0, 50, 0]), [expected[0, 50, 0]] * 16)


@pytest.mark.parametrize(
    ("layout", "order", "strides"),
    [
        ("channels_first", "channels_first", (60, 20, 5, 1)),
        ("channels_first", "channels_last", (60, 1, 15, 3)),
        ("channels_last", "channels_first", (60, 4, 1, 12)),
        ("channels_last", "channels_last", (60, 20, 5, 1)),
        ("channels_first", None, (1, 2, 6, 24)),
    ],
)
def test_memory_orders(layout, order, strides):
    y = dnn.transform(np.zeros((2, 3, 4, 5), np.uint8, "F"), order=order, layout=layout)
    assert y.strides == strides


@pytest.mark.parametrize(
    "spelling", ["bfloat16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16), torch.bfloat16]
)
def test_any_spelling_of_a_dtype(spelling):
    assert dnn.transform(random(3), dtype=spelling).dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize("source", [np.bool_, np.uint8, np.int8, np.int16, np.int32, np.int64])
def test_integer_images_become_floats(source, device):
    x = channels_last(random((2, 20, 4, 8), scale=50).astype(np.int64).astype(source))
    for order in (None, "channels_first"):
        y = dnn.transform(on(device, x), dtype="float32", order=order, alpha=0.25)
        assert_equal(y, x / 4)


def test_scaling_comes_before_rounding_and_out_gives_the_dtype(device):
    out = Placed(np.ones(1, np.float16), device)
    dnn.transform(on(device, [2**20]), out=out.array, alpha=2**-10, beta=1)
    assert_equal(out.read(), [1025])


@pytest.mark.parametrize("size", [17, 4099, (1 << 20) + 7])
def test_elements_after_the_last_whole_pack(size, device):
    x = random(size, np.float16)
    out = Placed(np.full(size, np.nan, np.float32), device)
    dnn.transform(on(device, x), out=out.array, alpha=2)
    assert_equal(out.read(), 2 * values(x))


def test_in_place_plan_and_capture(device):
    x = on(device, [1, 2])
    dnn.plan(dnn.transform, x)(x, out=x, alpha=3)
    assert_equal(dnn.capture(lambda x: dnn.transform(x, dtype="half"), x)(x), [3, 6])


def test_bad_arguments():
    x = random(3)
    for dtype in ("int32", "real"):
        with pytest.raises(dnn.DTypeError, match="dtype must be float16, bfloat16"):
            dnn.transform(x, dtype=dtype)
    with pytest.raises(dnn.DTypeError, match="to cast or scale; got uint8"):
        dnn.transform(np.ones(3, np.uint8), alpha=0.5)
    with pytest.raises(dnn.DTypeError, match="would lose its imaginary part"):
        dnn.transform(np.ones(3, np.complex64), dtype="float32")
    with pytest.raises(dnn.DTypeError, match="out must have dtype float16"):
        dnn.transform(x, dtype="float16", out=random(3))
    with pytest.raises(dnn.ArgumentError, match="order must be one of"):
        dnn.transform(x, order="NHWC")
