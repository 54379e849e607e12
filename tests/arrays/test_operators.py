"""The operators and methods of `dnn.Array`. On the CPU the same code runs on NumPy's arrays."""

import operator

import numpy as np
import pytest

import anydnn as dnn
from anydnn.arrays.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from anydnn.arrays.operators import Operators
from tests.samples import assert_close, assert_equal, on, random, values


def _call(name, *arguments, **keywords):
    return getattr(Operators, name)(*arguments, **keywords)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow"])
def test_arithmetic_is_numpys(name, device):
    a, b = np.abs(random((3, 4))) + 1, np.abs(random(4)) + 1
    x, y, function = *on(device, a, b), getattr(operator, name)
    a, b = a.astype(float), b.astype(float)
    assert_close(_call(f"__{name}__", x, y), function(a, b))
    assert_close(_call(f"__r{name}__", x, 2), function(2, a))
    assert _call(f"__i{name}__", x, y) is x
    assert_close(x, function(a, b))


def test_one_element_is_read_and_formatted_as_numpys(device):
    loss, count = (dnn.to_device(np.array(a), device) for a in (np.float32(0.25), 2**60 + 1))
    assert (_call("item", loss), _call("item", count)) == (0.25, 2**60 + 1)
    assert (_call("__format__", loss, ".3f"), f"{count:d}") == ("0.250", str(2**60 + 1))
    with pytest.raises(dnn.ArgumentError, match=r"item\(\) takes an array of one element"):
        _call("item", on(device, [1, 2]))


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("name", ["lt", "le", "gt", "ge", "eq", "ne"])
def test_comparisons_are_numpys(name, dtype, device):
    a = np.resize(np.array([0.1, np.nan, -np.inf, 0, 2], dtype), (5, 16))
    for host, other in (a[0], on(device, a[0])), (0.1, 0.1):
        result = dnn.to_numpy(_call(f"__{name}__", on(device, a), other))
        np.testing.assert_array_equal(result, getattr(operator, name)(a, host), strict=True)


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        (FLOAT16, FLOAT32, FLOAT32),
        (FLOAT16, BFLOAT16, FLOAT32),
        (BFLOAT16, bool, BFLOAT16),
        (np.int64, FLOAT32, FLOAT32),
        (np.int32, bool, np.int32),
    ],
    ids=str,
)
def test_two_dtypes_meet_in_the_wider_float(first, second, result, device):
    product = _call("__mul__", *on(device, np.array([3, 5], first), np.array([1, 0], second)))
    assert product.dtype == result
    assert_equal(product, [3, 0])


def test_an_accuracy_from_large_labels(device):
    labels = np.array([1 << 40, (1 << 40) + 1, 7, 7])
    hits = _call("__eq__", *on(device, labels, labels[[0, 0, 2, 3]]))
    assert _call("__float__", _call("mean", hits)) == 0.75


def test_an_update_in_place_keeps_its_dtype(device):
    x = on(device, np.ones(4, FLOAT16))
    assert _call("__isub__", x, on(device, [0.25] * 4)) is x
    assert_equal(x, [0.75] * 4)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
def test_reductions_are_numpys(name, device):
    a = random((3, 4, 5))
    expected = getattr(a.astype(float), name)((0, -1), keepdims=True)
    assert_close(_call(name, on(device, a), (0, -1), keepdims=True), expected)


def test_assignment_to_a_slice(device):
    x = on(device, np.zeros((2, 3), FLOAT32))
    _call("__setitem__", x, 0, 7)
    _call("__setitem__", x, (1, slice(1, None)), on(device, np.array([1, 2], FLOAT16)))
    assert_equal(x, [[7, 7, 7], [0, 1, 2]])


def test_only_one_element_has_a_truth_value(device):
    assert [_call("__bool__", on(device, [value])) for value in (0, 2)] == [False, True]
    with pytest.raises(dnn.ArgumentError, match=r"bool\(\) takes an array of one element"):
        _call("__bool__", on(device, [1, 1]))


def test_what_is_no_array_or_number_is_left_to_python(device):
    assert _call("__eq__", on(device, [1]), None) is NotImplemented


def test_a_formula_on_arrays_of_the_gpu(gpu):
    def formula(x, w):
        y = abs(-(x @ w.T)) * (x[:, :3] > 0) + np.float32(2) * x.sum(1, keepdims=True) ** 2
        y[0] += 1
        return 1 / (y.astype("float64") + 1)

    x, w = random((5, 8)), random((3, 8))
    result = formula(*on(gpu, x, w))
    assert type(result) is dnn.Array
    assert_close(result, formula(values(x), values(w)), dtype=FLOAT32)
    assert result in {result}


@pytest.mark.parametrize("name", ["and", "or", "xor"])
def test_logic_is_numpys(name, device):
    a, b = np.array([[True, True], [False, False]]), np.array([True, False])
    x, y, function = *on(device, a.copy(), b), getattr(operator, f"__{name}__")
    for result, expected in [
        (_call(f"__{name}__", x, y), function(a, b)),
        (_call(f"__r{name}__", x, True), function(True, a)),
        (_call("__invert__", x), ~a),
    ]:
        np.testing.assert_array_equal(dnn.to_numpy(result), expected, strict=True)
    assert _call(f"__i{name}__", x, y) is x
    assert_equal(x, function(a, b))


def test_logic_takes_only_bool(device):
    with pytest.raises(dnn.DTypeError, match=r"& takes bool; got int64 .*test_operators.py"):
        _call("__and__", on(device, np.array([True])), 3)
    with pytest.raises(dnn.DTypeError, match="~ takes bool; got int32"):
        _call("__invert__", on(device, np.array([1], np.int32)))


@pytest.mark.parametrize("name", ["add", "sub", "mul"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.int64])
def test_arithmetic_on_integers_is_numpys(name, dtype, device):
    a, function = np.array([0, 3, 200], dtype), getattr(operator, name)
    for b in 100, 0.5, np.array([1, -2, 3], np.int16), np.array([True, False, True]):
        other = on(device, b) if isinstance(b, np.ndarray) else b
        result = dnn.to_numpy(_call(f"__{name}__", on(device, a), other))
        np.testing.assert_array_equal(result, function(a, b), strict=True)
    x = on(device, a.copy())
    assert _call(f"__i{name}__", x, 2) is x
    np.testing.assert_array_equal(dnn.to_numpy(x), function(a, 2), strict=True)
    np.testing.assert_array_equal(dnn.to_numpy(_call("__neg__", on(device, a))), -a, strict=True)


@pytest.mark.parametrize("source", [FLOAT16, FLOAT64, np.int64, bool], ids=str)
@pytest.mark.parametrize("target", [np.int8, np.int32, int, bool], ids=str)
def test_astype_gives_integers_and_bool(source, target, device):
    a = np.resize([-2.75, 0, 0.5, 7.5, 100], (32, 48)).astype(source)
    for array in a, a.T:
        result = dnn.to_numpy(_call("astype", on(device, array), target))
        np.testing.assert_array_equal(result, array.astype(target), strict=True)


def test_integers_take_no_fraction_in_place(device):
    x = on(device, np.arange(3))
    with pytest.raises(dnn.DTypeError, match=r"/= does not fit an array of int64 .*astype"):
        _call("__itruediv__", x, 2)
    assert_equal(x, [0, 1, 2])


def test_a_list_is_refused_rather_than_found_unequal(device):
    with pytest.raises(dnn.DTypeError, match="== takes arrays and numbers, not a list"):
        _call("__eq__", on(device, [1, 2]), [1, 2])


@pytest.mark.parametrize("dtype", ["int64", "uint64", "int32", "uint8"])
def test_integers_are_exact_and_wrap_around(dtype, device):
    top = np.iinfo(dtype).max
    a, b = np.array([top, top - 1, 3, 0], dtype), np.array([top - 1, top - 1, 5, 1], dtype)

    def f(a, b):
        return a * (top // 3) + b, a - b, -a, abs(a - b), a == b, a != top, a <= b, a > b

    for found, expected in zip(dnn.capture(f)(*on(device, a, b)), f(a, b), strict=True):
        np.testing.assert_array_equal(dnn.to_numpy(found), expected, strict=True)


def _anywhere(shape, dtype):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)


def _assert_as_in_numpy(f, device, *arrays):
    results = dnn.capture(f)(*(on(device, array) for array in arrays))
    for found, expected in zip(results, f(*arrays), strict=True):
        np.testing.assert_array_equal(dnn.to_numpy(found), expected, strict=True)


@pytest.mark.parametrize(
    ("dtype", "shape", "axis"),
    [
        ("int64", (300_001,), None),
        ("int64", (3000, 6), 0),
        ("uint64", (5, 3, 7), (0, 2)),
        ("int32", (9, 4), ()),
        ("int8", (700, 32), 0),
    ],
)
def test_reductions_of_integers_are_exact(dtype, shape, axis, device):
    def f(x):
        return x.sum(axis=axis), x.max(axis=axis), x.min(axis=axis, keepdims=True)

    x = _anywhere(shape, dtype)
    for array in x, *(np.full_like(x, end) for end in (np.iinfo(dtype).min, np.iinfo(dtype).max)):
        _assert_as_in_numpy(f, device, array)


def test_no_integers_have_a_sum_but_no_maximum(device):
    x = on(device, np.zeros((0, 3), np.int64))
    np.testing.assert_array_equal(dnn.to_numpy(_call("sum", x, axis=0)), [0, 0, 0], strict=True)
    with pytest.raises(dnn.ArgumentError, match="there is no max of no elements"):
        _call("max", x)


@pytest.mark.parametrize(
    ("left", "right", "dtypes"),
    [
        ((2, 1, 5, 40), (3, 40, 4), ("int64", "int64")),
        ((7,), (7,), ("uint64", "uint8")),
        ((3, 9), (9,), ("int32", "int32")),
        ((3, 9), (9, 2), ("int16", "int8")),
        ((3, 0), (0, 2), ("int64", "int64")),
    ],
)
def test_products_of_integer_matrices_are_exact(left, right, dtypes, device):
    _assert_as_in_numpy(lambda a, b: [a @ b], device, *map(_anywhere, (left, right), dtypes))


def test_integers_that_no_dtype_holds_together_compare_exactly(device):
    def f(a, b):
        mixed = a == b, a != b, a < b, a <= b, a > b, a >= b
        return *mixed, a < 2**63, b == -1, b > np.int64(-1), a == np.uint64(2**63 - 2)

    top = 2**63 - 1
    _assert_as_in_numpy(
        f, device, np.int64([top, top, -1, 5]), np.uint64([top + 1, top, 2**64 - 1, 4])
    )


def test_floats_reach_the_upper_half_of_uint64(device):
    _assert_as_in_numpy(lambda x: [x.astype(np.uint64)], device, np.array([1.5, 2.0**63, 1.8e19]))
