"""Our convolutions for few channels to a group, against PyTorch in float64."""

import numpy as np
import pytest

import anydnn as dnn
from anydnn.arrays.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from anydnn.engines.kernels.conv import few_channels, few_channels_tiling
from tests import formulas
from tests.cases import filters
from tests.reference import check
from tests.samples import (
    assert_close,
    assert_equal,
    channels_last,
    flipped,
    misaligned,
    on,
    random,
    row_major,
    sliced,
    values,
)
from tools.op_table import h100, placeholder

TILED = "kernels:tiled"

# The input's shape, the filter's, their dtype and form, and the keywords.
CASES = {
    "image": ((2, 1, 19, 24), (1, 1, 9, 9), FLOAT32, row_major, {"padding": 4}),
    "odd image": ((1, 1, 37, 131), (1, 1, 4, 3), FLOAT64, row_major, {"padding": "same"}),
    "signal": ((3, 1, 1000), (2, 1, 131), FLOAT32, row_major, {"padding": "full", "flip": True}),
    "volume": ((1, 2, 7, 9, 12), (3, 2, 3, 5, 3), FLOAT16, row_major, {"padding": [1, (0, 3), 2]}),
    "planes": ((3, 5, 7, 7), (5, 1, 3, 3), BFLOAT16, misaligned, {"groups": 5, "padding": 1}),
    "strides": ((2, 2, 17, 32), (2, 2, 5, 4), FLOAT32, row_major, {"stride": (3, 2), "padding": 5}),
    "dilation": ((1, 1, 30, 64), (1, 1, 3, 4), FLOAT32, flipped, {"dilation": (2, 9), "stride": 2}),
    "layer": ((2, 70, 9, 10), (70, 1, 7, 7), BFLOAT16, channels_last, {"groups": 70, "padding": 3}),
    "halving": ((2, 24, 13, 10), (24, 1, 3, 3), FLOAT16, channels_last,
                {"groups": 24, "stride": 2}),
    "groups": ((2, 12, 6, 7), (24, 2, 1, 3), FLOAT64, channels_last, {"groups": 6}),
    "first layer": ((2, 3, 14, 15), (20, 3, 3, 3), FLOAT32, channels_last, {"stride": 2}),
    "gaps": ((2, 3, 40), (3, 1, 5), FLOAT32, sliced, {"groups": 3, "dilation": 2}),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_values_and_both_gradients(case, gpu):
    x, w, dtype, form, keywords = CASES[case]
    arrays = {"x": form(random(x, dtype)), "w": form(filters(w, dtype))}
    check(dnn.conv, formulas.conv, arrays, on=[(gpu, TILED)], **keywords)


@pytest.mark.parametrize("case", ["signal", "planes", "halving"])
def test_fine_tiles(case, gpu):
    x, w, dtype, form, keywords = CASES[case]
    arrays = {"x": form(random(x, dtype)), "w": form(filters(w, dtype))}
    check(dnn.conv, formulas.conv, arrays, wrt=["x"], on=[(gpu, f"{TILED}_fine")], **keywords)


@pytest.mark.parametrize("case", ["halving", "groups", "strides"])
def test_a_filter_that_is_copied_into_packs(case, gpu, monkeypatch, cache_folder):
    monkeypatch.setattr(few_channels, "_ACCESSES_PER_LAUNCH", 0)
    x, w, dtype, form, keywords = CASES[case]
    arrays = {"x": form(random(x, dtype)), "w": form(filters(w, dtype))}
    with dnn.options(engine=TILED):
        assert dnn.plan(dnn.conv, *on(gpu, *arrays.values()), **keywords).workspace_size
    check(dnn.conv, formulas.conv, arrays, wrt=["x"], on=[(gpu, TILED)], **keywords)


def test_a_column_with_64_bit_indices(gpu, monkeypatch):
    monkeypatch.setattr(few_channels_tiling, "index_type", lambda *views, reach: "int64")
    arrays = {"x": random((2, 2, 77, 1)), "w": filters((2, 2, 5, 1), FLOAT32)}
    check(dnn.conv, formulas.conv, arrays, on=[(gpu, TILED)], padding=(2, 0))


@pytest.mark.parametrize("form", [row_major, channels_last])
def test_the_epilogue_and_blending_are_fused(form, gpu):
    shape = (2, 12, 6, 8)
    arrays = {"x": random(shape), "w": filters((12, 1, 3, 3), FLOAT32), "residual": random(shape)}
    arrays = {name: form(a) for name, a in arrays.items()} | {"bias": random(12)}
    keywords = {"groups": 12, "padding": 1, "activation": "gelu", "blend": (0.5, -2)}
    check(dnn.conv, formulas.conv, arrays, wrt=(), on=[(gpu, TILED)], **keywords)


def test_a_transposed_convolution_with_a_bias(gpu):
    arrays = {"x": random((2, 10, 5, 8)), "w": filters((10, 3, 4, 4), FLOAT32), "bias": random(3)}
    keywords = {"stride": 2, "padding": 1, "output_padding": 1, "activation": "relu"}
    check(dnn.conv_transpose, formulas.conv_transpose, arrays, on=[(gpu, TILED)], **keywords)


@pytest.mark.parametrize("case", ["image", "odd image", "halving"])
def test_an_infinite_input_reaches_only_the_sums_that_it_is_in(case, gpu):
    x, w, dtype, form, keywords = CASES[case]
    x, w = form(random(x, dtype)), form(filters(w, dtype))
    x[0, 0, -1, -2] = np.inf
    keywords = keywords | {"padding": 0}
    windows = dnn.conv(np.isinf(x).astype(FLOAT32), np.ones(w.shape, FLOAT32), **keywords) > 0
    dy = form(np.ones(windows.shape, dtype))
    taps = dnn.conv_backward_filter(dy, np.isinf(x).astype(dtype), w.shape, **keywords) > 0
    x, w, dy = on(gpu, x, w, dy)
    with dnn.options(engine=TILED):
        y = values(dnn.conv(x, w, **keywords))
        dw = values(dnn.conv_backward_filter(dy, x, w.shape, **keywords))
    for result, reached in ((y, windows), (dw, taps)):
        assert 0 < reached.sum() < reached.size
        assert np.array_equal(np.isinf(result), reached)
        assert not np.isnan(result).any()


def test_the_filter_gradient_of_a_large_image_is_accurate_and_repeats(gpu):
    x, dy = 1 + random((3, 1, 300, 500)), 1 + random((3, 1, 298, 498))
    expected = dnn.conv_backward_filter(values(dy), values(x), (1, 1, 3, 3))
    with dnn.options(engine=TILED):
        first, second = (dnn.conv_backward_filter(*on(gpu, dy, x), (1, 1, 3, 3)) for _ in range(2))
    assert_close(first, expected)
    assert_equal(second, values(first))


@pytest.mark.parametrize(
    ("x", "w", "dtype", "engine"),
    [
        ((4, 1, 700, 900), (1, 1, 3, 3), FLOAT32, TILED),
        ((1, 1, 64, 64), (1, 1, 3, 3), FLOAT32, f"{TILED}_fine"),
        ((8, 64, 56, 56), (64, 64, 3, 3), FLOAT16, "cudnn"),
        ((1, 256, 10, 10), (2, 256, 3, 3), FLOAT16, "cudnn"),
    ],
)
def test_untuned_they_take_few_channels_and_leave_many(x, w, dtype, engine, cudnn_library):
    chosen = dnn.plan(dnn.conv, placeholder(x, dtype, h100()), placeholder(w, dtype, h100())).engine
    assert engine in (chosen, chosen.partition(":")[0])
