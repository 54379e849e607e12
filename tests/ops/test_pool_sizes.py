"""Windows and sizes at which pooling on a GPU changes its kernel or the width of its loads."""

import numpy as np
import pytest

import anydnn as dnn
from tests import formulas
from tests.reference import check, torch
from tests.samples import DTYPES, channels_last, fortran, on, random, row_major


def largest(x, window, **keywords):
    return torch.nn.functional.max_pool2d(x, window, **keywords)


def spoilt(shape, dtype):
    """With many ties, NaN, infinities, and an image in which nothing beats the padding."""
    x = random(shape).round()
    x[x > 2], x[x < -2], x[x == -2] = np.nan, np.inf, -np.inf
    x[0] = -np.inf
    return x.astype(dtype)


@pytest.mark.parametrize("form", [row_major, channels_last])
@pytest.mark.parametrize("geometry", [{"stride": 2}, {"stride": 1, "dilation": 2}], ids=str)
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_special_values_in_small_windows(dtype, geometry, form):
    x = form(spoilt((2, 8, 7, 16), dtype))
    check(dnn.max_pool, largest, {"x": x}, window=3, padding=1, **geometry)


@pytest.mark.parametrize("form", [row_major, channels_last, fortran])
@pytest.mark.parametrize("size", [(7, 7), (24, 32)], ids=str)
def test_special_values_in_global_windows(size, form):
    x = spoilt((3, 8, *size), np.float16)
    x[1] = random(x.shape[1:]).round()
    check(dnn.max_pool, formulas.max_pool, {"x": form(x)}, window=size, blend=(2, 0))


@pytest.mark.parametrize("width", [13, 14, 20, 24])
def test_rows_of_any_alignment(width):
    arrays = {"x": random((2, 3, 5, width), np.float16)}
    check(dnn.max_pool, formulas.max_pool, arrays, window=2, ceil_mode=True)
    check(dnn.avg_pool, formulas.avg_pool, arrays, window=5, stride=1, padding=2)


@pytest.mark.parametrize("form", [row_major, channels_last])
def test_large_windows(form):
    arrays = {"x": form(random((2, 8, 15, 16)))}
    check(
        dnn.max_pool, formulas.max_pool, arrays, window=(9, 8), stride=2, padding=2, dilation=(1, 2)
    )
    check(dnn.max_pool, formulas.max_pool, arrays, window=(13, 9), stride=(1, 3), padding=(6, 2))
    keywords = {"window": 9, "stride": 4, "padding": 2, "ceil_mode": True, "count_padding": False}
    check(dnn.avg_pool, formulas.avg_pool, arrays, **keywords)


@pytest.mark.parametrize("form", [row_major, channels_last])
def test_a_mean_that_leaves_the_padding_out(form):
    arrays = {"x": form(random((2, 16, 9, 11), DTYPES[1]))}
    keywords = {"window": 3, "stride": 1, "padding": 1, "count_padding": False}
    check(dnn.avg_pool, formulas.avg_pool, arrays, **keywords)


def test_small_windows_are_unrolled(gpu):
    assert dnn.plan(dnn.max_pool, on(gpu, random((1, 1, 9, 9))), 3).engine == "kernels:tiles"
