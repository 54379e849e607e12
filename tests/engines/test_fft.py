"""Convolutions through an FFT give the results of direct sums, on both devices."""

import threading
from functools import partial

import numpy as np
import pytest

import anydnn as dnn
from anydnn.arrays.dtypes import BFLOAT16, FLOAT32, FLOAT64
from anydnn.engines.kernels.fft import costs
from anydnn.engines.numpy import fft
from tests import formulas
from tests.cases import IS_BRIEF, filters
from tests.reference import check
from tests.samples import (
    assert_close,
    assert_equal,
    channels_last,
    flipped,
    on,
    random,
    row_major,
    sliced,
    values,
)
from tests.select.absent_gpu import described, stand_in
from tools.op_table import placeholder

# The input's shape, the filter's, their dtype and form, and the keywords.
CASES = {
    "signal": ((2, 1, 3000), (2, 1, 131), FLOAT32, row_major, {"padding": "full", "flip": True}),
    "image": ((2, 2, 40, 300), (3, 2, 9, 12), FLOAT32, row_major, {"padding": "same"}),
    "volume": ((1, 1, 20, 17, 36), (1, 1, 11, 4, 7), FLOAT32, flipped, {}),
    "columns": ((1, 1, 90, 5), (1, 1, 33, 1), FLOAT32, sliced, {"padding": (40, 0)}),
    "wider than the input": ((1, 1, 5, 6), (1, 1, 14, 9), FLOAT32, row_major, {"padding": 7}),
    "groups": ((2, 4, 19, 35), (6, 2, 5, 6), FLOAT32, channels_last, {"groups": 2, "padding": 2}),
    "strides": ((2, 2, 23, 290), (2, 2, 5, 4), FLOAT32, row_major,
                {"stride": (3, 2), "dilation": (2, 3), "padding": [(1, 12), (11, 0)]}),
    "mirrored": ((1, 1, 9, 40), (1, 1, 24, 7), FLOAT64, row_major,
                 {"padding": "same", "padding_mode": "symmetric"}),
    "periodic": ((1, 2, 12, 32), (1, 2, 5, 8), FLOAT32, row_major,
                 {"padding": "same", "padding_mode": "circular"}),
    "16 bits": ((2, 1, 700), (1, 1, 90), BFLOAT16, row_major, {"padding": 9}),
}  # fmt: skip


@pytest.fixture
def transformed(device):
    """The device, on which every convolution goes through an FFT."""
    with dnn.options(fft=True):
        yield device


@pytest.fixture(params=(1, 2) if IS_BRIEF else range(4))
def any_blocks(request, monkeypatch, cache_folder):
    """Each test is repeated on ways to cut the work that would not be chosen at its size."""

    def one_of(listed, correlation):
        ways = list(listed(correlation))
        return [ways[(len(ways) - 1) * request.param // 3]]

    monkeypatch.setattr(fft, "_CACHED", 1)
    monkeypatch.setattr(fft, "_SHORTEST_BLOCK", 8)
    monkeypatch.setattr(fft, "budget", lambda scale: 1 << 8 * request.param)
    for module, name in (fft, "_tilings"), (costs, "blockings"):
        monkeypatch.setattr(module, name, partial(one_of, getattr(module, name)))


def directly(op, *arrays, **keywords):
    with dnn.options(fft=False):
        return op(*(values(a) if isinstance(a, np.ndarray) else a for a in arrays), **keywords)


def compare(device, op, *arrays, **keywords):
    placed = [on(device, a) if isinstance(a, np.ndarray) else a for a in arrays]
    assert ":fft" in dnn.plan(op, *placed, **keywords).engine
    actual, expected = op(*placed, **keywords), directly(op, *arrays, **keywords)
    assert_close(actual, expected)
    return values(actual), expected


@pytest.mark.parametrize("case", CASES)
def test_values_and_both_gradients(case, transformed, any_blocks):
    x, w, dtype, form, keywords = CASES[case]
    if IS_BRIEF and dtype == BFLOAT16:
        pytest.skip("each dtype compiles for seconds; set ANYDNN_FULL_TESTS")
    arrays = {"x": form(random(x, dtype)), "w": form(filters(w, dtype))}
    assert ":fft" in dnn.plan(dnn.conv, *on(transformed, *arrays.values()), **keywords).engine
    check(dnn.conv, formulas.conv, arrays, on=[(transformed, None)], **keywords)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_the_other_boundaries(mode, transformed):
    x, w = 3 + random((1, 1, 6, 50)), random((1, 1, 17, 9))
    compare(transformed, dnn.conv, x, w, padding="full", padding_mode=mode)


def test_the_epilogue_and_blending(transformed):
    shape = (2, 3, 6, 40)
    arrays = {"x": random(shape), "w": filters((3, 3, 5, 5), FLOAT32), "bias": random(3)}
    arrays["residual"] = channels_last(random(shape))
    keywords = {"padding": 2, "activation": "tanh", "blend": (0.5, -2)}
    check(dnn.conv, formulas.conv, arrays, wrt=(), on=[(transformed, None)], **keywords)


@pytest.mark.parametrize("case", ["signal", "image", "volume", "strides", "periodic"])
def test_nan_and_inf_reach_the_sums_that_they_are_in(case, transformed, any_blocks):
    x_shape, w_shape, dtype, _, keywords = CASES[case]
    x, w = random(x_shape, dtype), random(w_shape, dtype)
    dy = random(directly(dnn.conv, x, w, **keywords).shape, dtype)
    for a in x, dy:
        a.flat[[0, 2, -1]] = np.inf, -np.inf, np.inf
        a.flat[a.size // 7 :: a.size // 5] = np.nan, np.inf, np.nan, -np.inf, np.nan
    y, _ = compare(transformed, dnn.conv, x, w, **keywords)
    assert all(kind(y).any() for kind in (np.isfinite, np.isinf, np.isnan))
    if "padding_mode" not in keywords:
        compare(transformed, dnn.conv_backward_data, dy, w, x_shape, **keywords)


@pytest.mark.parametrize("spoilt", ["x", "dy", "x dy"])
def test_nan_and_inf_in_the_gradient_of_a_filter(spoilt, transformed, any_blocks):
    arrays = {"dy": random((2, 3, 10, 600)), "x": random((2, 3, 14, 640))}
    for name in spoilt.split():
        arrays[name][1, 0, 1, 3], arrays[name][0, 1, -1, -20] = np.inf, np.nan
    dw, _ = compare(transformed, dnn.conv_backward_filter, *arrays.values(), (3, 3, 5, 41))
    assert all(kind(dw).any() for kind in (np.isfinite, np.isinf, np.isnan))


def test_an_offset_does_not_drown_a_kernel_that_sums_to_zero(transformed):
    x, w = 30_000 + random((2, 1, 40, 90)), np.round(8 * random((1, 1, 10, 12)))
    x[1] -= 70_000
    compare(transformed, dnn.conv, x, w - np.flip(w), padding="same", padding_mode="reflect")


@pytest.mark.parametrize(("x_scale", "w_scale"), [(5e37, 1e-3), (1e-3, 5e37), (1e-30, 1e-6)])
def test_extreme_values_whose_sums_fit(x_scale, w_scale, transformed):
    x, w = abs(random((1, 1, 50, 70), scale=x_scale)), abs(random((1, 1, 9, 9), scale=w_scale))
    compare(transformed, dnn.conv, x, w, padding=4)


@pytest.mark.parametrize("padding", [0, 4])
def test_outliers_spoil_no_sum_that_they_are_not_in(padding, transformed):
    x, w = 5 + random((1, 1, 50, 300)), random((1, 1, 9, 9))
    x[0, 0, 20, 255], x[0, 0, 0, 0], x[0, 0, 40, 30] = 1e30, -3e7, np.nan
    y, expected = compare(transformed, dnn.conv, x, w, padding=padding)
    is_clean = directly(dnn.conv, abs(x) > 1e3, np.ones_like(w), padding=padding) == 0
    assert_close(y[is_clean], expected[is_clean], dtype=FLOAT32)


@pytest.mark.parametrize("fill", [9.96921e36, -9999])
@pytest.mark.parametrize("region", [np.s_[:, 17], np.s_[:20, :90], np.s_[:, 60:]], ids=str)
def test_a_fill_value_spoils_no_sum_that_it_is_not_in(region, fill, transformed, any_blocks):
    x, w = random((1, 1, 50, 300)), random((1, 1, 9, 11), scale=0.01)
    x[0, 0][region], x[0, 0, 45, 50] = fill, np.nan
    keywords = {"padding": "same", "padding_mode": "reflect"}
    y, expected = compare(transformed, dnn.conv, x, w, **keywords)
    is_clean = directly(dnn.conv, x == FLOAT32.type(fill), np.ones_like(w), **keywords) == 0
    assert_close(y[is_clean], expected[is_clean], dtype=FLOAT32)


@pytest.mark.parametrize("width", [8, 70])
def test_many_outliers_beyond_a_gap_spoil_no_sum_that_they_are_not_in(width, transformed):
    x, w = 280 + random((1, 1, 50, 300)), random((1, 1, 9, 11))
    x[..., :width] = 1e20 * (2 + np.sin(random((50, width))))
    y, expected = compare(transformed, dnn.conv, x, w, padding=4)
    assert_close(y[..., width + 4 :], expected[..., width + 4 :], dtype=FLOAT32)


STEPS = pytest.mark.parametrize(
    ("stride", "dilation"), [(1, 1), (2, 1), (1, 3), (4, 6), (9, 1), (1, 20)]
)


@STEPS
@pytest.mark.parametrize(("x", "w"), [((1500,), (70,)), ((12, 420), (5, 19))], ids=str)
def test_a_filled_region_with_strides_and_dilations(x, w, stride, dilation, transformed):
    x, w = random((1, 2, *x)), random((2, 2, *w))
    steps = {"stride": stride, "dilation": (1,) * (x.ndim - 3) + (dilation,), "padding": "full"}
    dy = random(directly(dnn.conv, x, w, **steps).shape)
    for op, a, more in (dnn.conv, x, ()), (dnn.conv_backward_data, dy, (x.shape,)):
        a[..., : a.shape[-1] // 3] = -9999
        y, expected = compare(transformed, op, a, w, *more, **steps)
        is_clean = directly(op, a == -9999, np.ones_like(w), *more, **steps) == 0
        assert_close(y[is_clean], expected[is_clean], dtype=FLOAT32)


@STEPS
@pytest.mark.parametrize("missing", [1e20, np.inf])
def test_the_gradient_of_a_filter_with_missing_data(missing, stride, dilation, transformed):
    """The loss leaves out what a fill value has reached. Infinities meet only the first taps."""
    x, w = random((2, 1, 12, 900)), random((2, 1, 3, 21))
    steps = {"stride": (1, stride), "dilation": (1, dilation)}
    dy = abs(random(directly(dnn.conv, x, w, **steps).shape))
    if np.isinf(missing):
        x[..., :3] = missing
    else:
        x[..., :200], dy[..., : 200 // stride + 1] = missing, 0
    dw, _ = compare(transformed, dnn.conv_backward_filter, dy, x, w.shape, **steps)
    assert np.isfinite(dw[..., 3:]).all()


def test_direct_sums_of_equal_terms_do_not_drift(transformed):
    x, dy = np.ones((32, 2, 600), FLOAT32), np.full((32, 1, 472), 0.1, FLOAT32)
    x[:, 1] = np.nan
    dw, _ = compare(transformed, dnn.conv_backward_filter, dy, x, (1, 2, 129))
    assert np.isfinite(dw[0, 0]).all()


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64])
@pytest.mark.parametrize("mode", ["zeros", "symmetric"])
@pytest.mark.parametrize("outside", [0, 1])
@pytest.mark.brief_without("float64")
def test_a_disk_over_zeros_gives_exactly_zero(outside, mode, dtype, transformed):
    """People threshold such a result, or divide by it."""
    mask = np.full((1, 1, 90, 300), outside, dtype)
    mask[..., 20:60, 100:170] = 1 - outside
    disk = (np.hypot(*np.ogrid[-7:8, -7:8]) <= 7).astype(dtype)[None, None]
    keywords = {"padding": "same", "padding_mode": mode}
    y = dnn.conv(on(transformed, mask), on(transformed, disk / disk.sum()), **keywords)
    with dnn.options(fft=False):
        counts = dnn.conv(mask, disk, **keywords)
    assert (counts == 0).any()
    assert_equal(values(y) == 0, counts == 0)


def test_a_faint_image_beside_a_mask_is_not_taken_for_zeros(transformed):
    x = np.stack([random((1, 40, 300)) > 0, abs(random((1, 40, 300))) * 1e-12]).astype(FLOAT32)
    w = np.ones((1, 1, 15, 15), FLOAT32)
    y = dnn.conv(on(transformed, x), on(transformed, w))
    assert_close(values(y)[1:].astype(FLOAT32), dnn.conv(x[1:].astype(FLOAT64), w.astype(FLOAT64)))


@pytest.mark.parametrize("signed", ["filter", "image"])
def test_terms_that_nearly_cancel_are_not_taken_for_zeros(signed, transformed):
    """An edge filter on a bright image gives results far below those at the padding."""
    x, w = 1000 + 0.01 * random((1, 1, 90, 300)), np.ones((1, 1, 15, 14), FLOAT32)
    if signed == "filter":
        w[..., :7] = -1
    else:
        x[..., np.arange(300) % 14 < 7] *= -1
    y, expected = compare(transformed, dnn.conv, x, w, padding="same")
    assert (abs(expected) < 0.15).mean() > 0.4
    assert (y == 0).mean() < 0.2


def test_large_values_that_meet_only_small_taps(transformed):
    """Most of the energy goes to results that are dropped."""
    x, w = random((1, 1, 400)), random((1, 1, 300))
    x[..., :100] *= 1e6
    w[..., :100] *= 1e-6
    compare(transformed, dnn.conv, x, w)


def test_the_option_rules_it_out(device):
    x, w = on(device, random((1, 1, 300, 300)), random((1, 1, 101, 101)))
    assert ":fft" in dnn.plan(dnn.conv, x, w).engine
    with dnn.options(fft=False):
        assert ":fft" not in dnn.plan(dnn.conv, x, w).engine


def test_it_gives_way_to_a_workspace_limit(gpu):
    x, w = on(gpu, random((1, 1, 300, 300)), random((1, 1, 101, 101)))
    size = dnn.plan(dnn.conv, x, w).workspace_size
    with dnn.options(workspace_limit=size - 1):
        assert dnn.plan(dnn.conv, x, w).workspace_size < size


@pytest.mark.parametrize("blocks", [False, True])
def test_a_first_call_inside_another_librarys_capture(blocks, gpu):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=not blocks) as stream:
        x, w = (cupy.asarray(random((1, 1, n))) for n in (70_000 + 9000 * blocks, 30_000))
        y = cupy.empty((1, 1, x.size - w.size + 1), FLOAT32)
        stream.begin_capture()
        dnn.conv(x, w, out=y)
        graph = stream.end_capture()
        dnn.cache.clear()
        graph.launch(stream)
        assert_close(y, dnn.conv(values(x), values(w)))


def test_threads_on_their_own_streams_and_a_capture_get_the_same_bits(gpu):
    torch = pytest.importorskip("torch")
    xs, w = torch.randn(4, 1, 1, 200_000, device=gpu), torch.randn(1, 1, 40_000, device=gpu)
    expected = [values(dnn.conv(x, w)) for x in xs]
    assert ":fft" in dnn.plan(dnn.conv, xs[0], w).engine
    results = {}

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            results[index] = [values(y) for y in [dnn.conv(xs[index], w) for _ in range(20)]]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(len(xs))]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    captured = dnn.capture(lambda x: dnn.conv(x, w))
    for index, x in enumerate(xs):
        for y in *results[index], captured(x):
            assert_equal(y, expected[index])


@pytest.mark.parametrize("card", ["t4", "a100", "l4", "h100"])
@pytest.mark.parametrize(
    ("x", "w", "is_taken"),
    [
        ((1, 1, 100, 200, 200), (1, 1, 21, 21, 21), True),
        ((1, 1, 1_000_000), (1, 1, 5000), True),
        ((1, 1, 2000, 2000), (1, 1, 9, 9), False),
        ((32, 64, 56, 56), (64, 64, 7, 7), False),
        ((64, 1, 16000), (80, 1, 251), False),
    ],
)
def test_untuned_it_takes_large_filters_on_every_card(x, w, is_taken, card, monkeypatch):
    stand_in(monkeypatch)
    device = described(card)
    operands = [placeholder(shape, FLOAT32, device) for shape in (x, w)]
    with dnn.options(engine="kernels"):
        assert (dnn.plan(dnn.conv, *operands).engine == "kernels:fft") == is_taken
