"""take, put and argmax."""

import numpy as np
import pytest
from hypothesis import given

import anydnn as dnn
from tests.cases import draws, examples
from tests.reference import check
from tests.samples import DTYPES, FORMS, Placed, assert_equal, on, random

INTEGERS = tuple(map(np.dtype, ("int8", "uint16", "int32", "int64", "uint64")))


def take(x, indices, axis):
    return x[(*[slice(None)] * (axis % x.ndim), indices.long())]


def picks(shape, size, dtype=np.int64):
    least = -size if np.dtype(dtype).kind == "i" else 0
    return np.asarray(np.random.default_rng(0).integers(least, size, shape, dtype))


def data(shape, dtype):
    if dtype in DTYPES:
        return random(shape, dtype)
    limits = np.iinfo(dtype)
    return np.asarray(np.random.default_rng(1).integers(limits.min, limits.max, shape, dtype))


def assert_same(actual, expected):
    actual, expected = dnn.to_numpy(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


def put_in_turn(out, indices, values, axis):
    out = out.copy()
    values = np.broadcast_to(values, np.take(out, indices.astype(int), axis).shape)
    before = [slice(None)] * (axis % out.ndim)
    for place in np.ndindex(indices.shape):
        out[(*before, int(indices[place]))] = values[(*before, *place)]
    return out


@examples(30)
@given(draw=draws())
def test_take_and_its_gradient_in_any_shape_and_form(draw):
    x = random(draw.each(draw.between(1, 3), 1, 5, 8), draw.one_of(*DTYPES))
    axis = draw.between(-x.ndim, x.ndim - 1)
    kind = draw.one_of(np.int64, np.int32, np.uint8)
    indices = picks(draw.each(draw.one_of(1, 1, 0, 2), 1, 4, 13), x.shape[axis], kind)
    arrays, keywords = draw.placed({"x": x, "indices": indices}, False, False)
    check(dnn.take, take, arrays, axis=axis, **keywords)


@pytest.mark.parametrize(("size", "count"), [(40, 30), (5, 900), (4000, 900)])
def test_the_gradient_along_a_middle_axis(size, count):
    arrays = {"x": random((3, size, 20)), "indices": picks((count,), size, np.int64)}
    check(dnn.take, take, arrays, axis=1)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_take_moves_integers_exactly(device, dtype):
    x, indices = data((3, 5, 16), dtype), picks(7, 5)
    assert_same(dnn.take(*on(device, x, indices), axis=1), x[:, indices])


def test_indices_may_be_a_list(device):
    y, backward = dnn.vjp(dnn.take, on(device, [1, 2, 3]), [-1, 0, 2])
    assert_equal(y, [3, 1, 3])
    assert_equal(backward(on(device, [10, 20, 40]))["x"], [20, 0, 50])
    assert_equal(dnn.put(y, [[1], [-1]], on(device, [[7], [8]])), [3, 7, 8])


def test_no_indices_read_and_write_nothing(device):
    x, indices = on(device, [[1, 2]], picks(0, 1))
    y, backward = dnn.vjp(dnn.take, x, indices, axis=1)
    assert y.shape == (1, 0)
    assert_equal(backward(y)["x"], [[0, 0]])
    assert_equal(dnn.put(x, indices, y, axis=1), [[1, 2]])


@examples(30)
@given(draw=draws())
def test_put_writes_in_turn_in_any_shape_and_form(draw):
    dtype = draw.one_of(*DTYPES, *INTEGERS)
    old = data(draw.each(draw.between(1, 3), 1, 5, 8), dtype)
    axis = draw.between(-old.ndim, old.ndim - 1)
    kind = draw.one_of(np.int64, np.int8, np.uint64)
    indices = picks(draw.each(draw.one_of(1, 1, 0, 2), 1, 4, 21), old.shape[axis], kind)
    shape = np.shape(np.take(old, indices.astype(int), axis))
    values = data(draw.one_of(shape, shape, shape[1:], ()), dtype)
    arrays = [draw.one_of(*FORMS)(a) for a in (old, indices, values)]
    for device in dnn.devices()[:2]:
        out, *others = (Placed(a, device) for a in arrays)
        assert dnn.put(out.array, *(a.array for a in others), axis=axis) is out.array
        assert_same(out.read(), put_in_turn(old, indices, values, axis))


@pytest.mark.parametrize(("count", "limit"), [(70_000, None), (300, 0)])
def test_the_last_of_many_repeats_wins(device, count, limit):
    old, indices, values = random((900, 4)), picks(count, 900), random((count, 4))
    with dnn.options(workspace_limit=limit):
        out = dnn.put(*on(device, old, indices, values))
    assert_same(out, put_in_turn(old, indices, values, 0))


def test_a_capture_sees_new_indices(device):
    cache, first, second = on(device, [0, 0, 0], *np.array([[0], [2]]))
    source = on(device, [1, 2, 3])
    step = dnn.capture(lambda at: dnn.put(cache, at, dnn.take(source, at)), first)
    step(first)
    step(second)
    assert_equal(cache, [1, 0, 3])


@pytest.mark.parametrize("index", [3, -4, 1 << 32])
def test_an_index_out_of_range_is_refused_on_the_host(device, index):
    x, values = on(device, [1, 2, 3], [8, 9])
    indices = np.array([0, index]) if device == "cpu" else [0, index]
    words = rf"indices must lie in \[-3, 3\).*got {index} at \[1\]"
    with pytest.raises(dnn.ArgumentError, match=words):
        dnn.take(x, indices)
    with pytest.raises(dnn.ArgumentError, match=words):
        dnn.put(x, indices, values)
    assert_equal(x, [1, 2, 3])


def test_take_out_of_range_gives_nan_on_a_gpu_and_no_gradient(gpu):
    x, indices = on(gpu, [1, 2], np.array([-1, 2, -3, 1 << 32, -(1 << 63)]))
    y, backward = dnn.vjp(dnn.take, x, indices)
    assert_equal(y, [2, *[np.nan] * 4])
    assert_equal(backward(on(gpu, [1] * 5))["x"], [0, 1])
    assert_equal(dnn.take(on(gpu, np.int8([1, 2])), indices), [2, *[-128] * 4])
    assert_equal(dnn.take(x, on(gpu, np.array([(1 << 64) - 1], np.uint64))), [np.nan])


@pytest.mark.parametrize("repeats", [1, 100])
@pytest.mark.parametrize(("index", "expected"), [(3, [7, 2, np.nan]), (-4, [np.nan, 2, 7])])
def test_put_out_of_range_leaves_nan_on_a_gpu(gpu, repeats, index, expected):
    out = Placed(np.float32([1, 2, 3]), gpu)
    dnn.put(out.array, *on(gpu, np.tile([index, 0, 2], repeats), [7]))
    assert_equal(out.read(), expected)


@examples(30)
@given(draw=draws())
def test_argmax_has_numpy_s_ties_and_nan_in_any_shape_and_form(draw):
    dtype = draw.one_of(*DTYPES, np.dtype(np.int8), np.dtype(bool))
    x = np.asarray(random(draw.each(draw.between(0, 3), 1, 5, 40)).round())
    if dtype in DTYPES:
        x[random(x.shape) > 1.5] = draw.one_of(np.nan, np.inf, -np.inf)
    x = draw.one_of(*FORMS)(x.astype(dtype))
    keywords = {"axis": draw.one_of(None, *range(-x.ndim, x.ndim)), "keepdims": draw.one_of(0, 1)}
    expected = np.argmax(x.astype(np.float64), **keywords)
    for device in dnn.devices()[:2]:
        assert_same(dnn.argmax(on(device, x), **keywords), expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_argmax_finds_the_first_on_a_long_axis(device, axis):
    x = random((4, 300_001))
    x[0, [170_000, 290_000]], x[1, [5, 280_001, 299_000]], x[2] = 9, [9, np.nan, np.nan], -np.inf
    x[3, -1] = 9
    out = Placed(FORMS[3](np.full(4, -1)), device)
    dnn.argmax(on(device, x if axis else x.T.copy()), axis=axis, out=out.array)
    assert out.read().tolist() == [170_000, 280_001, 0, 300_000]


@pytest.mark.parametrize("shape", [(3, 37, 1000), (5, 20_000, 8), (700, 24), (2, 200_000)], ids=str)
def test_argmax_of_whole_packs(device, shape):
    x = random(shape, np.float16).round()
    x[random(shape) > 4] = np.nan
    assert_same(dnn.argmax(on(device, x), axis=1), x.argmax(1))


def test_argmax_tells_large_integers_apart(device):
    assert_equal(dnn.argmax(on(device, np.array([0, 1, 0]) + (1 << 62))), 1)


X = random((2, 3))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: dnn.take(X, [0]), dnn.ArgumentError, "take: axis must be given"),
        (lambda: dnn.take(X, [0], axis=2), dnn.ArgumentError, "take: axis must lie in"),
        (lambda: dnn.take(X, X, axis=0), dnn.DTypeError, "take: indices has dtype float32"),
        (lambda: dnn.take(X, [True], axis=0), dnn.DTypeError, "take: indices has dtype bool"),
        (lambda: dnn.take(X[0], [(1 << 64) - 1]), dnn.ArgumentError, "take: indices must be below"),
        (lambda: dnn.take(X > 0, [0], axis=0), dnn.DTypeError, "take: x must hold"),
        (lambda: dnn.take(X[:0], [0], axis=0), dnn.ArgumentError, "take: x has shape"),
        (lambda: dnn.put(X, [0], random(2)), dnn.ArgumentError, r"put: values .*got \(2,\)"),
        (lambda: dnn.put(X, [0], np.ones(3)), dnn.DTypeError, "put: values must have dtype"),
        (lambda: dnn.put(X, [0], 1.0), dnn.DTypeError, "put: values "),
        (lambda: dnn.put(X, [1, 0], X), dnn.ArgumentError, "put: out overlaps values"),
        (lambda: dnn.argmax(X[:0], axis=0), dnn.ArgumentError, "argmax: .* x has shape"),
        (lambda: dnn.argmax(X, axis=(0, 1)), dnn.ArgumentError, "argmax: axis must be an integer"),
        (lambda: dnn.argmax(X * 1j), dnn.DTypeError, "argmax: x must hold real"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
