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
WAYS = {
    "nearest": {"mode": "nearest"},
    "exact": {"mode": "nearest_exact"},
    "area": {"mode": "area"},
    "linear": {"mode": "linear"},
    "aligned": {"mode": "linear", "align_corners": True},
    "antialiased": {"mode": "linear", "antialias": True},
    "cubic": {"mode": "cubic"},
    "aligned-cubic": {"mode": "cubic", "align_corners": True},
    "antialiased-cubic": {"mode": "cubic", "antialias": True},
    "both-cubic": {"mode": "cubic", "align_corners": True, "antialias": True},
}


def nearest_cells(inputs, outputs):
    return torch.arange(outputs) * inputs // outputs


def _last_axis(x, size, scale, mode, **flags):
    if mode.startswith("nearest") and size:
        halves = 2 * torch.arange(size) + (mode == "nearest_exact")
        return x[..., halves * x.shape[-1] // (2 * size)]
    name = {"linear": "bilinear", "cubic": "bicubic", "nearest_exact": "nearest-exact"}
    rows = x.reshape(-1, 1, 1, x.shape[-1])
    y = F.interpolate(rows, size and (1, size), scale and (1, scale), name.get(mode, mode), **flags)
    return y.reshape(*x.shape[:-1], -1)


def resize(x, size=None, scale=None, layout="channels_first", **way):
    """PyTorch's on one axis after another, since it has cubics and antialiasing only for two."""
    first = 1 if layout == "channels_last" else 2
    for axis, n in enumerate(size or scale, first):
        x = _last_axis(x.movedim(axis, -1), size and n, scale and n, **way).movedim(-1, axis)
    return x


@examples(40)
@given(draw=draws())
def test_any_size_and_form(draw):
    dtype = draw.one_of(*DTYPES)
    ones = (1,) * draw.between(1, 3)
    shape = (draw.between(1, 2), draw.one_of(1, 3, 8, 10), *draw.spatial(ones))
    arrays, keywords = draw.placed({"x": random(shape, dtype)}, has_blend=False)
    way = draw.one_of(*WAYS.values())
    check(dnn.resize, resize, arrays, size=draw.spatial(ones), **way, **keywords)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("before", "after", "form"),
    [
        ((20, 24), (40, 48), row_major),
        ((20, 24), (13, 9), channels_last),
        ((1, 2), (33, 65), channels_last),
        ((65, 33), (2, 1), row_major),
    ],
    ids=["doubled", "shrunk", "from-few", "to-few"],
)
def test_usual_resizes_are_pytorchs(before, after, form, way):
    check(dnn.resize, resize, {"x": form(random((2, 8, *before)))}, size=after, **WAYS[way])


@pytest.mark.parametrize("way", ["nearest", "exact", "linear", "cubic", "antialiased-cubic"])
def test_a_scale_also_sets_the_coordinates(way):
    x = random((1, 2, 37, 11), np.float64)
    check(dnn.resize, resize, {"x": x}, scale=(16.1 / 37, 3**0.5), **WAYS[way])


@pytest.mark.parametrize("way", ["exact", "area", "linear", "cubic", "both-cubic"])
@pytest.mark.parametrize("scale", [1.2, 2.2])
def test_a_scale_that_keeps_or_doubles_the_size_gives_pytorchs_values(way, scale):
    x = random((1, 1, 4), np.float64)
    expected = resize(torch.tensor(x), scale=(scale,), **WAYS[way])
    assert_close(dnn.resize(x, scale=scale, **WAYS[way]), expected.numpy())


@pytest.mark.parametrize(
    ("spatial", "scale"),
    [((4,), 1.2), ((4,), 2.2), ((4, 7), 1.2), ((4, 70), (2.2, 2)), ((4, 3, 2), (1.2, 2.2, 1))],
    ids=str,
)
def test_nearest_is_pytorchs_where_a_scale_keeps_or_doubles_the_size(spatial, scale, device):
    """The gradient is counted here, since PyTorch's on the CPU ignores such a scale."""
    x = np.arange(np.prod(spatial), dtype=np.float32).reshape(1, 1, *spatial)
    cells = F.interpolate(torch.tensor(x), scale_factor=scale).numpy()
    y, backward = dnn.vjp(dnn.resize, on(device, x), scale=scale)
    assert_equal(y, cells)
    counts = np.bincount(cells.astype(int).ravel(), minlength=x.size)
    assert_equal(backward(dnn.ones_like(y))["x"], counts.reshape(x.shape))


def test_a_scale_is_read_as_a_fraction(device):
    y = dnn.resize(on(device, np.arange(1000.0)[None, None]), scale=0.6)
    assert_equal(y, [[np.arange(600) * 5 // 3]])


@pytest.mark.parametrize(("mode", "number"), [("linear", 2), ("cubic", 3)])
def test_antialiasing_is_pillows(mode, number, device):
    image, x = pytest.importorskip("PIL.Image"), random((1, 1, 211, 333))
    y = dnn.resize(on(device, x), (48, 75), mode=mode, antialias=True)
    assert_close(y[0, 0], np.asarray(image.fromarray(x[0, 0]).resize((75, 48), number)))


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint16, np.int32, np.int64])
def test_labels_keep_every_bit(dtype, device):
    bits = np.random.default_rng(0).integers(-(2**63), 2**63, (2, 1, 9, 14))
    x = bits > 0 if dtype is np.bool_ else bits.astype(dtype)
    y = dnn.to_numpy(dnn.resize(on(device, x), (20, 8)))
    expected = x[:, :, np.arange(20) * 9 // 20][..., np.arange(8) * 14 // 8]
    np.testing.assert_array_equal(y, expected, strict=True)


@pytest.mark.parametrize("engine", ["tables", "teams", "by_axis"])
@pytest.mark.parametrize(
    ("shape", "size", "form"),
    [((2, 3, 90, 41), (23, 100), row_major), ((2, 8, 9, 30, 21), (20, 11, 8), channels_last)],
    ids=["image", "volume"],
)
def test_every_way_of_a_gpu(shape, size, form, engine, gpu):
    arrays, way = {"x": form(random(shape, np.float16))}, WAYS["antialiased-cubic"]
    check(dnn.resize, resize, arrays, size=size, on=[(gpu, f"kernels:{engine}")], **way)


@pytest.mark.parametrize("way", ["nearest", "aligned-cubic"])
def test_a_gradient_that_is_mostly_zeros(way):
    check(
        dnn.resize,
        resize,
        {"x": random((1, 1, 1201, 1101), np.float16)},
        size=(31, 50),
        **WAYS[way],
    )


@pytest.mark.parametrize("form", [row_major, channels_last])
@pytest.mark.parametrize("way", ["nearest", "linear", "antialiased-cubic"])
def test_images_of_many_tiles(way, form):
    x = form(random((1, 6, 250, 130), np.float16))
    check(dnn.resize, resize, {"x": x}, size=(170, 300), **WAYS[way])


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


def test_windows_of_a_long_signal_are_found_in_64_bits():
    check(dnn.resize, resize, {"x": random((2, 1, 135_894))}, size=(95_880,), mode="area")


def test_long_float32_signals_keep_their_digits(device):
    x = random((1, 1, 300_007))
    places = (np.arange(400_009) + 0.5) * 300_007 / 400_009 - 0.5
    y = dnn.resize(on(device, x), 400_009, mode="linear")
    assert_close(y, [[np.interp(places, np.arange(300_007), x.ravel())]])


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_the_gradient_of_a_long_stretch_does_not_drift(mode, device):
    x, dy = on(device, [[[0, 1]]], np.full((1, 1, 200_000), 0.1, np.float32))
    assert_close(dnn.vjp(dnn.resize, x, 200_000, mode=mode)[1](dy)["x"], [[[1e4, 1e4]]])


@pytest.mark.parametrize("way", ["area", "antialiased", "antialiased-cubic"])
def test_the_mean_of_a_long_stretch_does_not_drift(way, device):
    x = on(device, np.full((1, 1, 600_001), 0.1, np.float32))
    assert_close(dnn.resize(x, 3, **WAYS[way]), [[[0.1] * 3]])


def test_a_cubic_keeps_the_cells_that_it_lands_on_beside_an_infinity(device):
    y = dnn.resize(on(device, [[[1, np.inf, 3]]]), 5, mode="cubic", align_corners=True)
    assert_equal(y, [[[1, np.inf, np.inf, np.inf, 3]]])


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
        ({"antialias": True, "mode": "area"}, "antialias is for mode='linear' or 'cubic'"),
        ({"antialias": None}, "antialias must be True or False"),
        ({"scale": 2}, "pass either size or scale"),
        ({"size": None}, "pass either size or scale"),
        ({"size": None, "scale": 0.2}, "scale must leave each axis at least 1 cell"),
        ({"size": None, "scale": 1e308}, "scale must leave each axis at least 1 cell"),
        ({"size": None, "scale": np.nan}, "scale must be a finite number"),
        ({"size": None, "scale": (1, 1, 2, 2)}, "scale must be a number, or one for each of the 2"),
        ({"x": random((4, 4))}, r"x must have shape \(N, C, \*spatial\)"),
        ({"x": random((1, 2, 0, 4))}, "x has spatial size"),
    ],
)
def test_bad_arguments_are_named(change, words):
    with pytest.raises(dnn.ArgumentError, match=f"resize: {words}"):
        dnn.resize(**{"x": random((1, 2, 4, 4)), "size": 8} | change)


def test_integers_are_not_blended():
    with pytest.raises(dnn.DTypeError, match="uint8, which mode='cubic' cannot blend"):
        dnn.resize(np.zeros((1, 1, 4), np.uint8), 8, mode="cubic")
