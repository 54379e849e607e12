import numpy as np
import pytest
from hypothesis import given

import anydnn as dnn
from tests.cases import draws, examples
from tests.reference import check, torch
from tests.samples import DTYPES, assert_close, channels_last, on, random, row_major


def adaptive_avg_pool(x, size, layout="channels_first"):
    if layout == "channels_last":
        return adaptive_avg_pool(x.movedim(-1, 1), size).movedim(1, -1)
    return getattr(torch.nn.functional, f"adaptive_avg_pool{x.ndim - 2}d")(x, size)


@examples(15)
@given(draw=draws())
def test_any_size_and_form(draw):
    ones = (1,) * draw.between(1, 3)
    shape = (draw.between(1, 2), draw.one_of(1, 3, 8), *draw.spatial(ones))
    arrays, keywords = draw.placed({"x": random(shape, draw.one_of(*DTYPES))}, has_blend=False)
    check(dnn.adaptive_avg_pool, adaptive_avg_pool, arrays, size=draw.spatial(ones), **keywords)


@pytest.mark.parametrize("form", [row_major, channels_last])
@pytest.mark.parametrize("size", [1, (None, 1), (None, None), (3, 5), (7, None), (20, 6)], ids=str)
def test_whole_equal_and_overlapping_windows(size, form):
    check(dnn.adaptive_avg_pool, adaptive_avg_pool, {"x": form(random((2, 8, 12, 15)))}, size=size)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_mean_of_large_halves_does_not_overflow(size, device):
    x = on(device, np.full((1, 2, 40, 40), 60_000, np.float16))
    assert_close(dnn.adaptive_avg_pool(x, size), np.full((1, 2, size, size), 60_000))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_an_empty_batch(size, device):
    y, backward = dnn.vjp(dnn.adaptive_avg_pool, on(device, random((0, 2, 4))), size)
    assert (y.shape, backward(y)["x"].shape) == ((0, 2, size), (0, 2, 4))


@pytest.mark.parametrize(
    ("shape", "size", "words"),
    [
        ((1, 2, 4, 4), 0, "size must be at least 1"),
        ((1, 2, 4, 4), (2, 2.0), "size must be an integer"),
        ((1, 2, 4, 4), (None, 2, 2), "size must be an integer, or one for each of the 2"),
        ((1, 2, 0, 4), (None, 2), "x has spatial size"),
    ],
)
def test_bad_arguments_are_named(shape, size, words):
    with pytest.raises(dnn.ArgumentError, match=f"adaptive_avg_pool: {words}"):
        dnn.adaptive_avg_pool(random(shape), size)
