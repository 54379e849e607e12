import numpy as np
import pytest
from hypothesis import given

import anydnn as dnn
from tests.cases import draws, examples
from tests.reference import check, torch
from tests.samples import (
    DTYPES,
    assert_close,
    assert_equal,
    channels_last,
    on,
    random,
    row_major,
    values,
)

F = torch.nn.functional
WAYS = ({"mode": "nearest"}, {"mode": "linear"}, {"mode": "linear", "align_corners": True})


def nearest_cells(inputs, outputs):
    return torch.arange(outputs) * inputs // outputs


def resize(x, size, mode, align_corners=False, layout="channels_first"):
    if layout == "channels_last":
        return resize(x.movedim(-1, 1), size, mode, align_corners).movedim(1, -1)
    if mode == "linear":
        name = ("linear", "bilinear", "trilinear")[x.ndim - 3]
        return F.interpolate(x, size, mode=name, align_corners=align_corners)
    for axis, n in enumerate(size, 2):
        x = x.index_select(axis, nearest_cells(x.shape[axis], n))
    return x


@examples(30)
@given(draw=draws())
def test_any_size_and_form(draw):
    dtype = draw.one_of(*DTYPES)
    ones = (1,) * draw.between(1, 3)
    shape = (draw.between(1, 2), draw.one_of(1, 3, 8, 10), *draw.spatial(ones))
    arrays, keywords = draw.placed({"x": random(shape, dtype)}, has_blend=False)
    check(dnn.resize, resize, arrays, size=draw.spatial(ones), **draw.one_of(*WAYS), **keywords)


@pytest.mark.parametrize("form", [row_major, channels_last])
@pytest.mark.parametrize("way", WAYS, ids=["nearest", "linear", "aligned"])
@pytest.mark.parametrize(
    ("before", "after"), [((20, 24), (40, 48)), ((1, 2), (33, 65)), ((65, 33), (2, 1))], ids=str
)
def test_usual_resizes_are_pytorchs(before, after, way, form):
    check(dnn.resize, resize, {"x": form(random((2, 8, *before)))}, size=after, **way)


@pytest.mark.parametrize("form", [row_major, channels_last])
@pytest.mark.parametrize("way", WAYS[:2], ids=["nearest", "linear"])
def test_images_of_many_tiles(way, form):
    x = form(random((1, 6, 250, 130), np.float16))
    check(dnn.resize, resize, {"x": x}, size=(170, 300), **way)


@pytest.mark.parametrize("form", [row_major, channels_last])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_large_factors_on_volumes(mode, form):
    check(dnn.resize, resize, {"x": form(random((2, 5, 3, 1, 5)))}, size=(20, 9, 83), mode=mode)


@pytest.mark.parametrize(
    ("shape", "size", "mode"),
    [
        ((1, 1, 30, 70, 92), (41, 20, 31), "linear"),
        ((1, 5, 150, 257), (64, 200), "linear"),
        ((2, 2, 70_002), (32_769,), "nearest"),
        ((1, 2, 100, 7, 131), (11, 7, 9), "linear"),
    ],
    ids=str,
)
def test_large_images_whose_rows_shrink(shape, size, mode):
    check(dnn.resize, resize, {"x": random(shape)}, size=size, mode=mode)


@pytest.mark.parametrize(("inputs", "outputs"), [(26, 22), (14, 46), (2, 82), (30_011, 70_001)])
def test_nearest_finds_its_cell_in_integers(device, inputs, outputs):
    """At each of these sizes, float32 would put some output a cell off."""
    cells = nearest_cells(inputs, outputs).numpy()
    x, dy = on(device, np.arange(float(inputs))[None, None], np.ones((1, 1, outputs)))
    y, backward = dnn.vjp(dnn.resize, x, outputs)
    assert_equal(y, [[cells]])
    assert_equal(backward(dy)["x"], [[np.bincount(cells, minlength=inputs)]])


def test_long_signals_are_read_at_the_exact_places(device):
    """PyTorch is no reference here: it finds the cell in float32, even for float64."""
    x, dy = random((1, 1, 50_021), np.float64), random((1, 1, 70_001), np.float64)
    places = (np.arange(70_001) + 0.5) * 50_021 / 70_001 - 0.5
    y, backward = dnn.vjp(dnn.resize, on(device, x), 70_001, mode="linear")
    assert_close(y, [[np.interp(places, np.arange(50_021), x.ravel())]], dtype=np.float32)
    assert np.vdot(values(backward(on(device, dy))["x"]), x) == pytest.approx(
        np.vdot(values(y), dy)
    )


def test_long_float32_signals_keep_their_digits(device):
    x = random((1, 1, 300_007))
    places = (np.arange(400_009) + 0.5) * 300_007 / 400_009 - 0.5
    y = dnn.resize(on(device, x), 400_009, mode="linear")
    assert_close(y, [[np.interp(places, np.arange(300_007), x.ravel())]])


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_the_gradient_of_a_long_stretch_does_not_drift(mode, device):
    x, dy = on(device, [[[0, 1]]], np.full((1, 1, 200_000), 0.1, np.float32))
    assert_close(dnn.vjp(dnn.resize, x, 200_000, mode=mode)[1](dy)["x"], [[[1e4, 1e4]]])


def test_an_infinity_stays_where_it_has_weight(device):
    x, dy = on(device, [[[1, np.inf, 3]]], [[[1, 1, np.inf, 1, 1]]])
    y, backward = dnn.vjp(dnn.resize, x, 5, mode="linear", align_corners=True)
    assert_equal(y, [[[1, np.inf, np.inf, np.inf, 3]]])
    assert_equal(backward(dy)["x"], [[[1.5, np.inf, 1.5]]])


def test_an_empty_batch(device):
    y, backward = dnn.vjp(dnn.resize, on(device, random((0, 2, 3, 3))), 5)
    assert (y.shape, backward(y)["x"].shape) == ((0, 2, 5, 5), (0, 2, 3, 3))


def test_plans_graphs_and_blended_gradients(device):
    x, other, total = on(device, [[[0, 0]]], [[[0, 4]]], [[[1, 1]]])
    assert_close(dnn.plan(dnn.resize, x, 4, mode="linear")(other), [[[0, 1, 3, 4]]])
    assert_equal(dnn.capture(lambda x: dnn.resize(x, 3), x)(other), [[[0, 0, 4]]])
    dnn.vjp(dnn.resize, x, 3)[1](on(device, [[[1, 2, 3]]]), out={"x": total}, alpha=2, beta=1)
    assert_equal(total, [[[7, 7]]])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"size": 0}, "size must be at least 1"),
        ({"size": 2.0}, "size must be an integer"),
        ({"size": (1, 2, 8, 8)}, "size must be an integer, or one for each of the 2 spatial"),
        ({"mode": "bilinear"}, "mode must be one of 'nearest', 'nearest_exact', 'linear'"),
        ({"align_corners": True}, "align_corners is for mode='linear'"),
        ({"x": random((4, 4))}, r"x must have shape \(N, C, \*spatial\)"),
        ({"x": random((1, 2, 0, 4))}, "x has spatial size"),
    ],
)
def test_bad_arguments_are_named(change, words):
    with pytest.raises(dnn.ArgumentError, match=f"resize: {words}"):
        dnn.resize(**{"x": random((1, 2, 4, 4)), "size": 8} | change)
