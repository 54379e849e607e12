import numpy as np
import pytest
from hypothesis import given

import anydnn as dnn
from tests.cases import draws, examples
from tests.reference import check, torch
from tests.samples import DTYPES, assert_close, channels_last, on, random, row_major, values


def reference(x, size, layout=None, **constants):
    axis = -1 if layout == "channels_last" else 1
    moved = x.movedim(axis, 1)
    flat = moved.reshape(*moved.shape[:2], -1)
    y = torch.nn.functional.local_response_norm(flat, size, **constants)
    return y.reshape(moved.shape).movedim(1, axis)


@examples(30)
@given(draw=draws())
def test_any_window_and_form(draw):
    dtype = draw.one_of(*DTYPES)
    shape = (draw.between(1, 3), draw.one_of(1, 3, 8, 20, 32), *draw.each(draw.between(0, 3), 3, 4))
    arrays, keywords = draw.placed({"x": random(shape, dtype)}, has_blend=False)
    constants = {"alpha": draw.one_of(0.5, 2), "beta": draw.one_of(0.75, 1.3), "k": 1.5}
    size = draw.one_of(1, 2, 5, 5, 9, 12, 100)
    check(dnn.local_response_norm, reference, arrays, size=size, **constants, **keywords)


@pytest.mark.parametrize("form", [row_major, channels_last])
def test_alexnets_is_pytorchs(form, dtype):
    x = form(random((2, 96, 26, 28), dtype, scale=50))
    check(dnn.local_response_norm, reference, {"x": x}, size=5, k=2)


@pytest.mark.parametrize("form", [row_major, channels_last])
def test_nan_and_large_values_stay_within_their_windows(form, device):
    x = random((1, 32, 8))
    x[0, 7], x[0, 20] = np.nan, 1e15
    expected = reference(torch.tensor(values(x)), 3, alpha=1).numpy()
    y = values(dnn.local_response_norm(on(device, form(x)), 3, alpha=1))
    np.testing.assert_allclose(y, expected, rtol=1e-4)
    assert np.flatnonzero(np.isnan(y[0, :, 0])).tolist() == [6, 7, 8]


def test_the_gradient_blends(device):
    x, dy, old = (random((2, 8, 4)) for _ in range(3))
    _, backward = dnn.vjp(dnn.local_response_norm, on(device, x), 3, alpha=1)
    dy, out = on(device, dy, old)
    backward(dy, out={"x": out}, alpha=2, beta=-1)
    assert_close(out, 2 * values(backward(dy)["x"]) - old)


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)], ids=str)
def test_empty(shape, device):
    y, backward = dnn.vjp(dnn.local_response_norm, on(device, random(shape)), 3)
    assert y.shape == backward(y)["x"].shape == shape


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"size": 0}, "size must be at least 1"),
        ({"size": 2.5}, "size must be an integer"),
        ({"alpha": -1}, "must not be negative"),
        ({"k": -1}, "must not be negative"),
        ({"beta": 0}, "beta must be positive"),
        ({"beta": np.nan}, "beta must be a finite number"),
        ({"x": np.ones(3)}, "0 to 3 spatial axes"),
    ],
)
def test_bad_input(keywords, message):
    with pytest.raises(dnn.ArgumentError, match=f"local_response_norm: .*{message}"):
        dnn.local_response_norm(**{"x": np.ones((2, 3)), "size": 3} | keywords)


def test_out_may_not_be_x(device):
    x = on(device, random((2, 3)))
    with pytest.raises(dnn.ArgumentError, match="out overlaps x"):
        dnn.local_response_norm(x, 3, out=x)
