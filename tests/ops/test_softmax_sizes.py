"""Sizes at which softmax on a GPU changes its kernel or the way that threads share a row."""

import numpy as np
import pytest

import anydnn as dnn
from tests import formulas
from tests.reference import check
from tests.samples import Placed, assert_close, channels_last, on, random, values


def _engines(op, x, **keywords):
    """The CPU, and each of our kernels: small arrays reach only one of them by themselves."""
    yield "cpu", None
    for gpu in dnn.devices()[1:2]:
        names = dnn.plan(op, on(gpu, x), **keywords).candidates
        yield from ((gpu, name) for name in names if name.startswith("kernels"))


def _check(name, x, **keywords):
    op, formula = getattr(dnn, name), getattr(formulas, name)
    check(op, formula, {"x": x}, axis=1, on=list(_engines(op, x, axis=1)), **keywords)


@pytest.mark.parametrize(
    "shape", [(5001, 3), (300, 31), (70, 63), (9, 479), (9, 481), (9, 20_003)], ids=str
)
def test_unaligned_rows(shape):
    _check("softmax", random(shape, np.float16, 2))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_classes_in_channels_last_order(name, dtype):
    _check(name, channels_last(random((3, 21, 11, 13), dtype, 2)))


@pytest.mark.parametrize(("shape", "axis"), [((2, 40_000), 1), ((20_000, 24), 0)], ids=str)
def test_long_rows_whose_peak_keeps_rising(shape, axis):
    rise = np.expand_dims(np.linspace(-30, 0, shape[axis], dtype=np.float32), 1 - axis)
    x = random(shape) + rise
    x[x < -15] = -np.inf
    check(dnn.softmax, formulas.softmax, {"x": x}, axis=axis)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_the_ends_of_unaligned_rows_count(name):
    x = random((5, 1001))
    x[:3, 0], x[2:, -1], x[1, 1:] = 200, 201, -1e4
    check(getattr(dnn, name), getattr(formulas, name), {"x": x}, axis=1, blend=(2, 1))


def test_the_largest_values_do_not_overflow(dtype, device):
    top = 60_000 if dtype == np.float16 else 3e38
    x = on(device, [[top, top, -top], [-top, -top, -np.inf]], dtype=dtype)
    assert_close(dnn.softmax(x), [[0.5, 0.5, 0]] * 2)


@pytest.mark.parametrize("shape", [(700, 21), (3, 40_001), (2, 40_000)], ids=str)
def test_in_place(shape, device):
    x = random(shape)
    placed = Placed(x, device)
    dnn.softmax(placed.array, out=placed.array)
    assert_close(placed.read(), np.exp(values(x)) / np.exp(values(x)).sum(1, keepdims=True))
