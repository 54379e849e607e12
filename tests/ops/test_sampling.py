import itertools

import numpy as np
import pytest
from hypothesis import given

import anydnn as dnn
from anydnn.arrays import dtypes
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
    "usual": {},
    "deterministic": {"deterministic": True},
    "deterministic-in-place": {"deterministic": True, "workspace_limit": 0},
}


MODES = {"linear": "bilinear", "nearest": "nearest", "cubic": "bicubic"}
PADDINGS = {"zeros": "zeros", "replicate": "border", "reflect": "reflection"}


def affine_grid(theta, shape, align_corners=False):
    return F.affine_grid(theta, shape, align_corners=align_corners)


def cubic(x, grid, padding_mode, align_corners):
    """For any rank, which PyTorch's is not. Each axis is a matrix from its cells to the points."""
    matrices = []
    for size, line in zip(x.shape[2:], grid.flatten(1, -2).flip(-1).unbind(-1), strict=True):
        at = (line * (size - align_corners) + size - 1) / 2
        cells = at.detach().floor().long()[..., None] + torch.arange(-1, 3)
        d, a = (at[..., None] - cells).abs(), -0.75
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        reach = int(cells.abs().max()) + 1
        how = {"replicate": "edge", "reflect": "reflect" if align_corners else "symmetric"}
        source = np.pad(np.arange(1, size + 1), reach, how.get(padding_mode, "constant"))
        hits = F.one_hot(torch.tensor(source)[cells + reach], size + 1)[..., 1:]
        matrices.append((torch.where(d <= 1, near, far)[..., None] * hits).sum(2))
    y = torch.einsum("nc...w,npw->nc...p", x, matrices.pop())
    while matrices:
        y = torch.einsum("nc...hp,nph->nc...p", y, matrices.pop())
    return y.reshape(*x.shape[:2], *grid.shape[1:-1])


def grid_sample(
    x, grid, mode="linear", padding_mode="zeros", align_corners=False, layout="channels_first"
):
    if layout == "channels_last":
        return grid_sample(x.movedim(-1, 1), grid, mode, padding_mode, align_corners).movedim(1, -1)
    if mode == "cubic" and x.ndim == 5:
        return cubic(x, grid, padding_mode, align_corners)
    return F.grid_sample(x, grid, MODES[mode], PADDINGS[padding_mode], align_corners)


def points(shape, dtype=np.float32, spread=0.7, steps=1024):
    """Some lie outside. Their few bits keep rounding from moving one into the next cell."""
    return (np.round(random((*shape, len(shape) - 1), scale=spread) * steps) / steps).astype(dtype)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("aligned", [False, True])
def test_the_cubic_reference_is_pytorchs_on_images(padding, aligned):
    x, grid = (torch.tensor(values(a)) for a in (random((2, 3, 5, 2)), points((2, 9, 9), spread=2)))
    expected = grid_sample(x, grid, "cubic", padding, aligned)
    torch.testing.assert_close(cubic(x, grid, padding, aligned), expected)


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@examples(30)
@given(draw=draws())
def test_affine_grid_of_any_size_and_form(draw):
    dtype = draw.one_of(*DTYPES)
    shape = (draw.between(1, 3), 5, *draw.one_of((), (1,), (3,)), *draw.each(2, 1, 2, 9, 70))
    theta = random((shape[0], len(shape) - 2, len(shape) - 1), dtype)
    arrays, keywords = draw.placed({"theta": theta}, False, False)
    aligned = draw.one_of(False, True)
    check(dnn.affine_grid, affine_grid, arrays, shape=shape, align_corners=aligned, **keywords)


@examples(30)
@given(draw=draws())
def test_grid_sample_of_any_size_and_form(draw):
    dtype = draw.one_of(*DTYPES)
    batch, ones = draw.between(1, 3), (1,) * draw.between(2, 3)
    x = random((batch, draw.one_of(1, 3, 8, 20), *draw.spatial(ones)), dtype)
    arrays, keywords = draw.placed({"x": x}, has_blend=False)
    grid = points((batch, *draw.spatial(ones)), draw.one_of(dtype, dtypes.accumulator(dtype)))
    arrays |= draw.placed({"grid": grid}, False, False)[0]
    keywords |= {"mode": draw.one_of(*MODES), "padding_mode": draw.one_of(*PADDINGS)}
    keywords |= {"align_corners": draw.one_of(False, True), "wrt": draw.one_of(None, None, ["x"])}
    with dnn.options(**draw.one_of(*WAYS.values())):
        check(dnn.grid_sample, grid_sample, arrays, **keywords)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("form", [row_major, channels_last])
def test_usual_samplings_are_pytorchs(form, way, dtype):
    arrays = {"x": form(random((2, 16, 18, 24), dtype)), "grid": points((2, 30, 20), dtype)}
    with dnn.options(**WAYS[way]):
        check(dnn.grid_sample, grid_sample, arrays)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("sides", [(5, 8), (4, 2, 7)], ids=str)
def test_every_mode_far_outside_and_on_the_cells(sides, mode, padding):
    """Eighths fall on the edges, on cells and halfway between them."""
    shape = (2, *[7] * len(sides))
    grid = np.concatenate([points(shape, spread=2.5, steps=8), points(shape)], 1)
    form = channels_last if padding == "replicate" else row_major
    arrays = {"x": form(random((2, 3, *sides))), "grid": grid}
    targets = [("cpu", None)] if len(sides) == 2 else None  # a GPU compiles each case
    for aligned, way in (False, "usual"), (True, "deterministic"), (False, "deterministic"):
        keywords = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
        with dnn.options(**WAYS[way]):
            check(dnn.grid_sample, grid_sample, arrays, **keywords, on=targets)


@pytest.mark.parametrize(
    ("dtype", "form", "mode"),
    [(DTYPES[0], channels_last, "linear"), (DTYPES[1], row_major, "cubic")],
)
def test_a_float32_grid_places_16_bit_data_finely(dtype, form, mode):
    """16 bits could not tell these 3,000 cells apart."""
    arrays = {
        "x": form(random((1, 8, 2, 3, 3000), dtype)),
        "grid": points((1, 4, 5, 6), steps=4096),
    }
    check(dnn.grid_sample, grid_sample, arrays, mode=mode)


def test_points_next_to_halfway_take_the_cell_that_float64_does(device):
    """Halving an image puts every point there, but for the rounding of the grid."""
    x, grid = (
        random((1, 1, 70, 90)),
        dnn.affine_grid(np.eye(2, 3, dtype=np.float32)[None], (1, 1, 35, 45)),
    )
    expected = grid_sample(*(torch.tensor(values(a)) for a in (x, grid)), "nearest")
    assert_equal(dnn.grid_sample(*on(device, x, grid), mode="nearest"), expected.numpy())


def test_a_large_volume_of_an_odd_size():
    check(
        dnn.grid_sample,
        grid_sample,
        {"x": random((1, 1, 101, 103, 105)), "grid": points((1, 3, 4, 5))},
    )


@pytest.mark.parametrize("wrt", [("x",), ("x", "grid")], ids=["data", "both"])
@pytest.mark.parametrize(
    ("shape", "form", "mode", "padding"),
    [
        ((2, 3, 61, 75), row_major, "linear", "zeros"),
        ((2, 8, 40, 50), channels_last, "cubic", "reflect"),
        ((1, 3, 15, 21, 33), channels_last, "linear", "replicate"),
    ],
    ids=["planes", "packs", "volume"],
)
def test_a_few_points_in_a_large_16_bit_image(shape, form, mode, padding, wrt):
    grid = points((shape[0], *[2] * (len(shape) - 3), 5))
    grid[..., 0, :] = grid[..., 1, :]  # two points on the same cells
    arrays = {"x": form(random(shape, np.float16)), "grid": grid}
    check(dnn.grid_sample, grid_sample, arrays, wrt=wrt, mode=mode, padding_mode=padding)


@pytest.mark.parametrize(
    ("shape", "sides"),
    [((2, 4, 601, 533), (65, 66)), ((2, 37, 9, 11), (4, 5))],
    ids=["points", "planes"],
)
def test_a_16_bit_gradient_in_many_tiles(shape, sides):
    grid = points((2, *sides))
    check(dnn.grid_sample, grid_sample, {"x": random(shape, np.float16), "grid": grid}, wrt=("x",))


def test_a_batch_of_65536():
    arrays = {"x": random((65_536, 1, 2, 1)), "grid": points((65_536, 1, 1))}
    check(dnn.grid_sample, grid_sample, arrays)


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_the_identity_map_gives_the_image_back(device, layout):
    x, theta = on(device, random((1, 3, 4, 5)), [[[1, 0, 0], [0, 1, 0]]])
    grid = dnn.affine_grid(theta, x.shape, layout=layout)
    assert_close(dnn.grid_sample(x, grid, layout=layout), values(x))


@pytest.mark.parametrize("way", WAYS)
def test_nan_and_huge_coordinates_reach_no_memory(device, way):
    far = [np.inf, -np.inf, 3e38, -3e38, 2.0**31, 2.0**32, -(2.0**63)]
    grid = [[0, 0], [np.nan, 0], [0, np.nan], *([v, 0] for v in far), *([0, v] for v in far)]
    x, grid, dy = on(device, [[[[1, 2], [3, 4]]]], [[grid]], np.ones((1, 1, 1, 17), np.float32))
    with dnn.options(**WAYS[way]):
        y, backward = dnn.vjp(dnn.grid_sample, x, grid)
    gradients = backward(dy)
    assert_equal(y, [[[[2.5, np.nan, np.nan, *[0] * 14]]]])
    assert_equal(gradients["x"], np.full((1, 1, 2, 2), 0.25))
    assert_equal(gradients["grid"], [[[[1, 2], *[[np.nan] * 2] * 2, *[[0, 0]] * 14]]])


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("mode", MODES)
def test_nan_and_huge_coordinates_in_every_mode(mode, padding, device):
    far = [np.nan, np.inf, -np.inf, 3e38, -(2.0**32)]
    grid = np.float32([np.roll([v, 0, 0], axis) for v, axis in itertools.product(far, range(3))])
    x, dy = np.ones((1, 3, 4, 4, 4), np.float32), np.ones((1, 3, 1, 5, 3), np.float32)
    x, dy = map(channels_last if padding == "replicate" else row_major, (x, dy))
    x, grid, dy = on(device, x, grid.reshape(1, 1, 5, 3, 3), dy)
    expected = np.full(dy.shape, float(padding != "zeros"))
    expected[..., : 3 if padding == "reflect" else 1, :] = np.nan
    for way in "usual", "deterministic":
        with dnn.options(**WAYS[way]):
            y, backward = dnn.vjp(dnn.grid_sample, x, grid, mode=mode, padding_mode=padding)
        dx, dgrid = map(values, backward(dy).values())
        assert_equal(y, expected)
        assert dx.sum() == pytest.approx(np.nansum(expected))
        assert_equal(
            dgrid,
            np.stack([0 * expected[:, 0]] * 3, -1) if mode != "nearest" else np.zeros(grid.shape),
        )


@pytest.mark.parametrize("way", WAYS)
def test_a_16_bit_gradient_does_not_stall_and_blends(device, way):
    shapes = (1, 1, 1, 1), (1, 64, 64, 2), (1, 1, 64, 64), (1, 1, 1, 1)
    x, grid, dy, total = on(device, *map(np.full, shapes, np.float16([0, 0, 1, 8])))
    with dnn.options(**WAYS[way]):
        dnn.vjp(dnn.grid_sample, x, grid)[1](dy, out={"x": total}, alpha=0.5, beta=1)
    assert_equal(total, [[[[2056]]]])


def test_a_deterministic_gradient_repeats_its_bits(device):
    x, grid, dy = on(device, random((2, 3, 4, 4)), points((2, 50, 50)), random((2, 3, 50, 50)))
    with dnn.options(deterministic=True):
        _, backward = dnn.vjp(dnn.grid_sample, x, grid)
    assert len({values(backward(dy)["x"]).tobytes() for _ in range(5)}) == 1


def test_an_empty_grid_gives_gradients_of_zeros(device):
    x, theta = on(device, random((2, 3, 4, 4), np.float16), random((2, 2, 3), np.float16))
    grid, grid_backward = dnn.vjp(dnn.affine_grid, theta, (2, 3, 0, 5))
    y, backward = dnn.vjp(dnn.grid_sample, x, grid)
    gradients = backward(y)
    assert_equal(gradients["x"], np.zeros(x.shape))
    assert_equal(grid_backward(gradients["grid"])["theta"], np.zeros(theta.shape))


def test_plans_and_graphs_see_new_maps(device):
    x, same, mirror = on(device, [[[[1, 2]]]], [[[1, 0, 0], [0, 1, 0]]], [[[-1, 0, 0], [0, 1, 0]]])
    grid = dnn.plan(dnn.affine_grid, same, x.shape)(mirror)
    assert_equal(dnn.plan(dnn.grid_sample, x, grid)(x, grid), [[[[2, 1]]]])
    warp = dnn.capture(lambda theta: dnn.grid_sample(x, dnn.affine_grid(theta, x.shape)), same)
    assert_equal(warp(mirror), [[[[2, 1]]]])


@pytest.mark.parametrize(
    ("op", "first", "second", "words"),
    [
        ("affine_grid", (2, 3), (1, 1, 4, 4), r"theta must have shape \(1, 2, 3\)"),
        ("affine_grid", (1, 2, 3), (4, 4), r"shape must be \(N, C, H, W\)"),
        ("grid_sample", (1, 1, 4), random((1, 4, 4, 2)), r"x's shape must be \(N, C, H, W\)"),
        ("grid_sample", (1, 1, 4, 4), random((1, 2, 4, 4)), r"grid must have shape \(1, H, W, 2\)"),
        ("grid_sample", (2, 1, 4, 4), random((1, 4, 4, 2)), r"grid must have shape \(2, H, W, 2\)"),
        ("affine_grid", (1, 2, 3), (1, 1, 4, 4, 4), r"theta must have shape \(1, 3, 4\)"),
        ("grid_sample", (1, 1, 4, 4, 4), random((1, 4, 4, 2)), r"grid must .* \(1, D, H, W, 3\)"),
        ("grid_sample", (1, 1, 0, 4), random((1, 4, 4, 2)), "x has spatial size"),
    ],
)
def test_bad_shapes_are_named(op, first, second, words):
    with pytest.raises(dnn.ArgumentError, match=f"{op}: {words}"):
        getattr(dnn, op)(random(first), second)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"mode": "bilinear"}, dnn.ArgumentError, "mode must be one of .*'linear'"),
        ({"padding_mode": "border"}, dnn.ArgumentError, "padding_mode must be .*'replicate'"),
        ({"x": np.ones((1, 1, 2, 2))}, dnn.DTypeError, "grid has dtype float32 but x has float64"),
        ({"x": np.ones((1, 1, 2, 2), np.uint8)}, dnn.DTypeError, "x has dtype uint8"),
    ],
)
def test_bad_modes_and_dtypes_are_named(change, error, words):
    with pytest.raises(error, match=f"grid_sample: {words}"):
        dnn.grid_sample(**{"x": random((1, 1, 2, 2)), "grid": points((1, 2, 2))} | change)
