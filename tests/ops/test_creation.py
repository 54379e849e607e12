"""broadcast_to, zeros_like and ones_like."""

import numpy as np
import pytest

import anydnn as dnn
from tests.reference import check, torch
from tests.samples import DTYPES, assert_equal, channels_last, flipped, on, random


def broadcast_to(x, shape):
    return torch.broadcast_to(x, shape)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("given", "shape"), [((), ()), ((), (5,)), ((3, 1), (2, 3, 8)), ((4, 3), (1, 4, 3))]
)
def test_broadcast_to_and_its_gradient(dtype, given, shape):
    check(dnn.broadcast_to, broadcast_to, {"x": flipped(random(given, dtype))}, shape=shape)


def test_broadcasting_to_nothing_has_a_gradient_of_zeros(device):
    y, backward = dnn.vjp(dnn.broadcast_to, on(device, [[1, 2]]), (0, 2))
    assert_equal(backward(y)["x"], [[0, 0]])


def test_broadcast_to_moves_integers_exactly(device):
    x = np.array([[(1 << 62) + 1], [-3]])
    y = dnn.to_numpy(dnn.broadcast_to(on(device, x), [2, 3]))
    np.testing.assert_array_equal(y, np.broadcast_to(x, (2, 3)), strict=True)


@pytest.mark.parametrize("dtype", [*DTYPES, *map(np.dtype, ("int64", "uint8", "bool"))], ids=str)
@pytest.mark.parametrize("name", ["zeros_like", "ones_like"])
def test_new_arrays_are_like_numpy_s(device, name, dtype):
    x = channels_last(random((2, 8, 3)))
    expected = getattr(np, name)(x, dtype)
    op = getattr(dnn, name)
    for y in op(on(device, x.astype(dtype))), op(on(device, x), dtype=dtype):
        np.testing.assert_array_equal(dnn.to_numpy(y), expected, strict=True)
        assert y.strides == expected.strides


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: dnn.broadcast_to(x, (2, 4)), dnn.ArgumentError, r"x must .*got \(2, 3\)"),
        (lambda x: dnn.broadcast_to(x, (3,)), dnn.ArgumentError, r"x must .*got \(2, 3\)"),
        (lambda x: dnn.broadcast_to(x, (-1, 3)), dnn.ArgumentError, "shape must be at least 0"),
        (lambda x: dnn.zeros_like(x, dtype="real"), dnn.DTypeError, "dtype must"),
        (lambda x: dnn.ones_like(x.view("V4")), dnn.DTypeError, "x must"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call(random((2, 3)))
