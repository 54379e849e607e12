import numpy as np
import pytest
from hypothesis import given

import anydnn as dnn
from tests import formulas
from tests.cases import draws, examples
from tests.reference import check
from tests.samples import FORMS, Placed, assert_close, assert_equal, on, random, values

both = pytest.mark.parametrize("name", ["softmax", "log_softmax"])


@both
@examples(12)
@given(draw=draws())
def test_any_axes_and_form(name, dtype, draw):
    rank = draw.between(1, 4)
    shape = draw.each(rank, 1, 2, 3, 8, (300, 70, 17, 5)[rank - 1])
    several = tuple({draw.between(0, rank - 1) for _ in range(3)})
    axis = draw.one_of(-1, draw.between(-rank, rank - 1), several)
    arrays, keywords = draw.placed({"x": random(shape, dtype)}, has_layout=False)
    check(getattr(dnn, name), getattr(formulas, name), arrays, axis=axis, **keywords)


@both
@pytest.mark.parametrize(
    ("shape", "axis"), [((37, 1000), 1), ((3, 50257), 1), ((2, 21, 16, 24), 1), ((3000, 5), 0)]
)
@pytest.mark.brief_without("bfloat16")
def test_rows_short_long_and_strided(name, shape, axis, dtype):
    check(getattr(dnn, name), getattr(formulas, name), {"x": random(shape, dtype, 2)}, axis=axis)


@pytest.mark.parametrize("length", [5, 3000])
def test_masked_and_spoilt_rows_are_as_in_pytorch(length, device):
    x = np.full((4, length), -np.inf, np.float32)
    x[0, -1], x[2], x[3] = -1e30, 1, 1
    x[2, 1], x[3, 1] = np.nan, np.inf
    expected = np.full(x.shape, np.nan)
    expected[0] = np.arange(length) == length - 1
    assert_equal(dnn.softmax(on(device, x)), expected)
    expected[0] = np.where(expected[0], 0, -np.inf)
    assert_equal(dnn.log_softmax(on(device, x)), expected)


@pytest.mark.parametrize("form", FORMS)
def test_in_place(form, device):
    x = random((3, 40, 6))
    placed = Placed(form(x), device)
    dnn.softmax(placed.array, 1, out=placed.array)
    assert_close(placed.read(), np.exp(values(x)) / np.exp(values(x)).sum(1, keepdims=True))
