import operator

import numpy as np
import pytest
from hypothesis import given, settings

import anydnn as dnn
from tests.cases import draws
from tests.reference import check, torch
from tests.samples import (
    FORMS,
    Placed,
    assert_close,
    assert_equal,
    channels_last,
    on,
    random,
    values,
)

REFERENCES = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "minimum": torch.minimum,
    "maximum": torch.maximum,
}
each = pytest.mark.parametrize("name", REFERENCES)


def compare(name, arrays, **keywords):
    def reference(a, b):
        return REFERENCES[name](*(torch.as_tensor(x, dtype=torch.float64) for x in (a, b)))

    check(getattr(dnn, name), reference, arrays, **keywords)


@each
@settings(max_examples=2)
@given(draw=draws())
def test_any_shapes_and_form(name, dtype, draw):
    shape = draw.each(draw.between(0, 4), 1, 3, 8, 16)

    def operand():
        kept = shape[draw.one_of(0, 0, draw.between(0, len(shape))) :]
        return random(tuple(draw.one_of(n, n, 1) for n in kept), dtype)

    arrays = {"a": operand(), "b": operand()}
    arrays, keywords = draw.placed(arrays, has_layout=False, has_blend=False)
    compare(name, arrays, form=keywords.get("form"))


@pytest.mark.parametrize("shape", [(16, 1, 1), (3, 16, 1, 1), ()], ids=str)
@pytest.mark.parametrize("form", [np.asarray, channels_last])
def test_scaling_an_image(shape, form):
    compare("multiply", {"a": form(random((3, 16, 48, 40))), "b": random(shape)})


@pytest.mark.parametrize("name", ["minimum", "maximum"])
def test_nan_infinities_and_ties_are_as_in_pytorch(name):
    special = np.array([np.nan, -np.inf, -1, 0, 1, np.inf], np.float32)
    compare(name, {"a": special[:, None], "b": special})
    compare(name, {"a": np.repeat(special, 6), "b": np.tile(special, 6)})


@each
def test_either_operand_may_be_a_number(name, dtype):
    x = random((5, 8), dtype).round(0)
    compare(name, {"a": x}, b=0.3)
    compare(name, {"b": x}, a=1)


@pytest.mark.parametrize("number", [3, 3.0, np.float32(3), np.int64(3)], ids=repr)
def test_any_spelling_of_a_number(number, device):
    y = dnn.multiply(number, on(device, [1, 2], dtype=np.float16))
    assert_equal(y, [3, 6])
    assert y.dtype == np.float16


def test_a_number_is_not_rounded_to_the_arrays_dtype(device):
    assert_equal(dnn.multiply(on(device, [2**-10], dtype=np.float16), 2**20), [1024])
    assert_equal(dnn.add(on(device, [0], dtype=np.float64), 0.1), [0.1])


def test_a_new_number_needs_no_new_plan(device):
    x = on(device, [1, 2])
    run = dnn.plan(dnn.add, x, 1)
    dnn.add(x, 1)
    size = dnn.cache.info().size
    assert_equal(dnn.add(x, np.inf), [np.inf, np.inf])
    assert_equal(run(x, 0.5), [1.5, 2.5])
    assert_equal(run(x), [2, 3])
    assert dnn.cache.info().size == size


@pytest.mark.parametrize("form", FORMS)
def test_out_may_be_either_operand_or_both(form, device):
    x, row = random((3, 40, 6)), random(6)
    placed = Placed(form(x), device)
    y = placed.array
    dnn.add(y, on(device, row), out=y)
    dnn.multiply(2, y, out=y)
    dnn.multiply(y, y, out=y)
    assert_close(placed.read(), (2 * (values(x) + row)) ** 2)


def test_broadcast_gradients_blend_and_are_summed_before_they_are_rounded(device):
    a, b, dy, old = on(device, [300, -299], [1], [300, 300], [8], dtype=np.float16)
    _, backward = dnn.vjp(dnn.multiply, a, b, wrt="b")
    assert_equal(backward(dy, out={"b": old}, alpha=2, beta=0.5)["b"], [604])


@each
def test_an_empty_operand_leaves_the_other_a_zero_gradient(name):
    compare(name, {"a": random((0, 3)), "b": random(3)})


def test_the_result_lies_as_the_larger_operand_does():
    x = channels_last(random((2, 3, 4, 5)))
    assert dnn.add(random((3, 1, 1)), x).strides == x.strides


def test_capture(device):
    step = dnn.capture(lambda x: dnn.maximum(dnn.add(x, x), 3), on(device, [0, 0]))
    assert_equal(step(on(device, [1, 2])), [3, 4])


def test_bad_operands(device):
    x, short, square = on(device, [1, 2, 3], [1, 2], np.zeros((3, 3), np.float32))
    with pytest.raises(dnn.ArgumentError, match=r"add: a has shape \(3,\) and b has \(2,\)"):
        dnn.add(x, short)
    with pytest.raises(dnn.DTypeError, match="b has dtype float64 but a has float32"):
        dnn.add(x, on(device, [1], dtype=np.float64))
    with pytest.raises(dnn.DTypeError, match="b has dtype int32"):
        dnn.add(1, on(device, [1], dtype=np.int32))
    with pytest.raises(dnn.ArgumentError, match=r"out must have shape \(3, 3\)"):
        dnn.add(x, square, out=x)
    with pytest.raises(dnn.ArgumentError, match="out overlaps b"):
        dnn.add(square, square[0], out=square)
    with pytest.raises(dnn.ArgumentError, match="a or b must be an array"):
        dnn.add(1, 2, out=x)
    with pytest.raises(dnn.ArgumentError, match="b is too large"):
        dnn.add(x, 10**400)
    with pytest.raises(dnn.DTypeError, match="maximum: b "):
        dnn.maximum(x, 1j)
    assert_equal(x, [1, 2, 3])


@pytest.mark.parametrize(("dtype", "step"), [(np.float32, 4), (np.float64, 8)])
def test_negative_from_one_strided_array_to_another(dtype, step):
    x, out = np.arange(20 * step, dtype=dtype)[::step], np.empty(40, dtype)[::2]
    assert dnn.negative(x, out=out).tolist() == [-step * i for i in range(20)]
    assert np.signbit(out[0])
