import numpy as np
import pytest
from hypothesis import given, settings

import anydnn as dnn
from tests import formulas
from tests.cases import MODES, draws
from tests.reference import check
from tests.samples import assert_equal, channels_last, on, random, row_major


@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=4)
@given(draw=draws())
def test_any_padding_and_form(mode, dtype, draw):
    rank = draw.between(1, 3)
    shape = (draw.between(1, 3), draw.one_of(1, 3, 8), *draw.spatial([1] * rank))
    arrays, keywords = draw.placed({"x": random(shape, dtype)}, has_blend=False)
    check(dnn.pad, formulas.pad, arrays, padding=draw.padding([4] * rank), mode=mode, **keywords)


@pytest.mark.parametrize("mode", MODES)
def test_padding_may_be_wider_than_the_input(mode):
    check(dnn.pad, formulas.pad, {"x": random((2, 3, 3, 1))}, padding=[(8, 11), (2, 3)], mode=mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("shape", "padding"),
    [((1, 1, 301), [(7, 2)]), ((1, 3, 37, 5), [(40, 1), (0, 2)]), ((5, 7, 32), [(8, 16)])],
    ids=["one axis", "a long padded axis", "whole packs"],
)
def test_threads_that_take_several_cells(shape, padding, mode):
    check(dnn.pad, formulas.pad, {"x": random(shape, np.float16)}, padding=padding, mode=mode)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("zeros", [0, 0, 1, 2, 3, 0]),
        ("reflect", [3, 2, 1, 2, 3, 2]),
        ("symmetric", [2, 1, 1, 2, 3, 3]),
        ("replicate", [1, 1, 1, 2, 3, 3]),
        ("circular", [2, 3, 1, 2, 3, 1]),
    ],
)
def test_the_documented_meaning_of_each_mode(mode, expected, device):
    assert_equal(dnn.pad(on(device, [[[1, 2, 3]]]), [(2, 1)], mode=mode), [[expected]])


@pytest.mark.parametrize("form", [row_major, channels_last])
@pytest.mark.parametrize("value", [0.1, -np.inf, np.nan])
def test_a_value_takes_the_place_of_the_zeros(value, form, dtype):
    arrays = {"x": form(random((2, 8, 5, 6), dtype))}
    check(dnn.pad, formulas.pad, arrays, padding=[(2, 1), (0, 3)], value=value)


@pytest.mark.parametrize("kind", [np.bool_, np.int8, np.uint16, np.int64, np.uint64])
def test_integers_and_their_values_are_exact(kind, device):
    low, high = (0, 1) if kind is np.bool_ else (np.iinfo(kind).min, np.iinfo(kind).max)
    x = np.random.default_rng(0).integers(low, high, (2, 3, 4, 5), kind, endpoint=True)
    widths = [(0, 0), (0, 0), (1, 1), (1, 1)]
    for part, value in [(x, low + 1), (x, high), (x, 1.0), (x[..., :0], high), (x[..., :0], low)]:
        y = dnn.to_numpy(dnn.pad(dnn.to_device(part, device), 1, mode="constant", value=value))
        expected = np.pad(part, widths, constant_values=kind(value))
        np.testing.assert_array_equal(y, expected, strict=True)
    y = dnn.to_numpy(dnn.pad(dnn.to_device(x, device), 1, mode="reflect"))
    np.testing.assert_array_equal(y, np.pad(x, widths, "reflect"), strict=True)


@pytest.mark.parametrize("size", [0, 2])
@pytest.mark.parametrize("value", [2.5, 1 - 3j])
def test_complex_numbers_take_a_real_or_a_complex_value(value, size, device):
    x = dnn.to_device(np.full((1, 1, size), 1j, np.complex64), device)
    assert dnn.to_numpy(dnn.pad(x, 1, value=value)).tolist() == [[[value, *[1j] * size, value]]]


def test_another_value_needs_no_new_plan(device):
    x = on(device, [[[1]]])
    dnn.pad(x, 1, value=0.0)
    plans = dnn.cache.info().size
    for value in -0.0, 7, float("nan"), np.float32(0.5):
        assert dnn.to_numpy(dnn.pad(x, 1, value=value))[0, 0, 0].tobytes() == (
            np.float32(value).tobytes()
        )
    assert dnn.cache.info().size == plans


@pytest.mark.parametrize(("kind", "value"), [(np.int64, -(2**63)), (np.float64, -(2**63) - 1)])
def test_int64_holds_its_least_value_and_floats_round_a_lower_one(kind, value, device):
    y = dnn.pad(dnn.to_device(np.ones((1, 1, 1), kind), device), 1, value=value)
    assert dnn.to_numpy(y).tolist() == [[[-(2**63), 1, -(2**63)]]]


def test_a_plan_keeps_its_value_or_takes_another(device):
    x, out = on(device, [[[1]]], [[[0, 0, 0]]])
    assert_equal(dnn.plan(dnn.pad, x, 1, value=5)(x, out=out), [[[5, 1, 5]]])
    assert_equal(dnn.plan(dnn.pad, x, 1, value=5)(x, value=6), [[[6, 1, 6]]])


def test_a_captured_function_may_compute_the_value(device):
    framed = dnn.capture(lambda x: dnn.pad(x, 1, value=x.min()) + dnn.pad(x, 1, value=10))
    assert_equal(framed(on(device, [[[3, 2]]])), [[[12, 6, 4, 12]]])
    assert_equal(framed(on(device, [[[1, 4]]])), [[[11, 2, 8, 11]]])


def test_the_value_has_no_part_in_a_second_derivative(device):
    slope = dnn.grad(lambda x: (dnn.pad(x, 1, value=3) ** 3).sum())
    assert_equal(dnn.grad(lambda x: slope(x).sum())(on(device, [[[1, 2]]])), [[[6, 12]]])
    pull = dnn.grad(lambda w, x: (dnn.pad(x, 1, value=3) * w).sum(), 1)
    w, x = on(device, [[[1, 1, 1]]], [[[2]]])
    assert_equal(dnn.grad(lambda w: pull(w, x).sum())(w), [[[0, 1, 0]]])


@pytest.mark.parametrize(
    ("kind", "keywords", "message"),
    [
        (np.uint8, {"value": -1}, "uint8 can hold; got -1"),
        (np.int32, {"value": -np.inf}, "int32 can hold; got -inf"),
        (np.int64, {"value": 2**63}, "int64 can hold"),
        (np.int64, {"value": -(2**63) - 1}, "int64 can hold; got -9223372036854775809"),
        (np.bool_, {"value": 0.5}, "bool can hold"),
        (np.float32, {"value": 1j}, "value must be a real number"),
        (np.float32, {"value": 1, "mode": "reflect"}, "value is for mode='constant'"),
    ],
)
def test_a_value_that_cannot_be_used_is_refused(kind, keywords, message, device):
    with pytest.raises(dnn.Error, match=message):
        dnn.pad(dnn.to_device(np.ones((1, 1, 2), kind), device), 1, **keywords)
