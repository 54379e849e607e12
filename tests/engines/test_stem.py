"""The tensor-core kernels for convolutions from a few channels to many."""

from dataclasses import replace

import numpy as np
import pytest

import anydnn as dnn
from anydnn.arrays.dtypes import BFLOAT16, FLOAT16
from tests import formulas
from tests.cases import filters
from tests.reference import check
from tests.samples import (
    assert_close,
    channels_last,
    flipped,
    misaligned,
    on,
    random,
    row_major,
    sliced,
    values,
)
from tools import op_table

RESNET = {"stride": 2, "padding": 3}


def engines(x, w, **keywords):
    """Those of the forward pass and of the filter's gradient."""
    forward = dnn.plan(dnn.conv, x, w, **keywords)
    keywords.pop("activation", None)
    backward = dnn.plan(dnn.conv_backward_filter, forward(x, w), x, w.shape, **keywords)
    return forward.engine, backward.engine


@pytest.mark.parametrize(
    ("x", "w", "dtype", "form", "keywords"),
    [
        ((2, 3, 45, 37), (64, 7, 7), BFLOAT16, channels_last, {**RESNET, "activation": "relu"}),
        ((2, 3, 21, 48), (64, 7, 7), BFLOAT16, row_major, {**RESNET, "activation": "relu"}),
        ((3, 3, 18, 21), (107, 5, 3), BFLOAT16, row_major, {"stride": 2, "activation": "relu"}),
        ((1, 3, 19, 23), (40, 15, 13), BFLOAT16, misaligned, {**RESNET, "activation": "relu"}),
        ((70, 1, 5, 4), (27, 3, 3), FLOAT16, channels_last, {"padding": 1, "activation": "gelu"}),
        ((2, 1, 17, 30), (17, 2, 4), FLOAT16, flipped, {"padding": ((0, 3), (2, 1)), "flip": True}),
        ((1, 1, 31, 40), (96, 3, 3), FLOAT16, sliced, {"stride": (3, 5), "dilation": (2, 3)}),
        ((3, 7, 700), (33, 9), FLOAT16, row_major, {"stride": 4, "padding": 9}),
        (
            (2, 2, 7, 9, 11),
            (16, 3, 2, 3),
            BFLOAT16,
            channels_last,
            {"stride": (2, 1, 1), "padding": 1},
        ),
    ],
)
def test_values_and_filter_gradients_match_pytorch(x, w, dtype, form, keywords, ampere):
    w = (w[0], x[1], *w[1:])
    arrays = {"x": form(random(x, dtype)), "w": form(filters(w, dtype))}
    assert engines(*on(ampere, *arrays.values()), **keywords) == ("kernels:stem",) * 2
    arrays["bias"] = form(random(w[:1], dtype))
    check(dnn.conv, formulas.conv, arrays, wrt=("w",), form=form, on=[(ampere, None)], **keywords)


def test_blending_and_a_residual_go_around_the_kernels(ampere):
    arrays = {"x": random((2, 3, 12, 14), BFLOAT16), "w": filters((64, 3, 7, 7), BFLOAT16)}
    arrays["residual"] = random((2, 64, 6, 7), BFLOAT16)
    check(dnn.conv, formulas.conv, arrays, wrt=("w",), blend=(2, 3), on=[(ampere, None)], **RESNET)


@pytest.mark.parametrize("stride", [2, 1])
@pytest.mark.parametrize("poison", [np.inf, np.nan])
def test_what_is_not_finite_reaches_only_the_windows_that_hold_it(poison, stride, ampere):
    x, w = random((1, 3, 20, 22), BFLOAT16), np.abs(filters((64, 3, 7, 7), BFLOAT16))
    x[0, 0, 0, 0] = x[0, 0, 11, 13] = poison
    expected = dnn.conv(values(x), values(w), stride=stride)
    assert 0 < np.isfinite(expected).mean() < 1
    assert_close(dnn.conv(*on(ampere, x, w), stride=stride), expected)


def test_a_cell_that_no_window_holds_stays_out_of_the_filter_gradient(ampere):
    x, dy = random((1, 3, 20, 16), BFLOAT16), random((1, 64, 7, 5), BFLOAT16)
    expected = dnn.conv_backward_filter(values(dy), values(x), (64, 3, 7, 7), stride=2)
    x[:, :, -1] = x[:, :, :, -1] = np.nan
    assert_close(dnn.conv_backward_filter(*on(ampere, dy, x), (64, 3, 7, 7), stride=2), expected)


def test_blocks_that_take_many_tiles_are_right_and_repeat_their_bits(ampere):
    x, w = channels_last(random((24, 3, 250, 190), BFLOAT16)), filters((64, 3, 3, 3), BFLOAT16)
    y, backward = dnn.vjp(dnn.conv, *on(ampere, x, w), wrt=("w",), stride=2)
    wide = [a.astype(np.float32) for a in (dnn.to_numpy(y), x, w)]
    assert_close(y, dnn.conv(*wide[1:], stride=2))
    first, second = (values(backward(y)["w"]) for _ in range(2))
    assert_close(first, dnn.conv_backward_filter(*wide[:2], w.shape, stride=2), dtype=BFLOAT16)
    assert np.array_equal(first, second)


def _planned(x, w):
    with dnn.options(engine="kernels"):
        return dnn.plan(dnn.conv, x, w, stride=2).engine


@pytest.mark.parametrize(
    ("capability", "size", "is_taken"), [(80, 7, True), (75, 7, False), (80, 41, False)]
)
@pytest.mark.usefixtures("nvrtc")
@pytest.mark.cpu
def test_it_declines_an_old_gpu_and_a_filter_that_does_not_fit(capability, size, is_taken):
    device = replace(op_table.h100(), capability=capability)
    x, w = (
        op_table.placeholder(s, BFLOAT16, device) for s in [(1, 3, 64, 64), (64, 3, size, size)]
    )
    assert (_planned(x, w) == "kernels:stem") == is_taken


@pytest.mark.usefixtures("nvrtc")
def test_a_crop_of_a_vast_volume_is_taken():
    """Its batch and channel keep strides that no 32 bits hold."""
    shapes = (1, 1, 8, 8, 8), (16, 1, 3, 3, 3)
    x, w = (op_table.placeholder(shape, FLOAT16, op_table.h100()) for shape in shapes)
    x.view = replace(x.view, strides=tuple(1300**power for power in (3, 3, 2, 1, 0)))
    assert _planned(x, w) == "kernels:stem"
