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
    "usual": {},
    "deterministic": {"deterministic": True},
    "deterministic-in-place": {"deterministic": True, "workspace_limit": 0},
}


def affine_grid(theta, shape, align_corners=False):
    return F.affine_grid(theta, shape, align_corners=align_corners)


def grid_sample(x, grid, align_corners=False, layout="channels_first"):
    if layout == "channels_last":
        return grid_sample(x.movedim(-1, 1), grid, align_corners).movedim(1, -1)
    return F.grid_sample(x, grid, align_corners=align_corners)


def points(shape, dtype=np.float32):
    """Some lie outside. Their few bits keep rounding from moving one into the next cell."""
    return (np.round(random((*shape, 2), scale=0.7) * 1024) / 1024).astype(dtype)


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@examples(30)
@given(draw=draws())
def test_affine_grid_of_any_size_and_form(draw):
    dtype = draw.one_of(*DTYPES)
    shape = (draw.between(1, 3), 5, *draw.each(2, 1, 2, 9, 70))
    arrays, keywords = draw.placed({"theta": random((shape[0], 2, 3), dtype)}, False, False)
    aligned = draw.one_of(False, True)
    check(dnn.affine_grid, affine_grid, arrays, shape=shape, align_corners=aligned, **keywords)


@examples(30)
@given(draw=draws())
def test_grid_sample_of_any_size_and_form(draw):
    dtype = draw.one_of(*DTYPES)
    batch, ones = draw.between(1, 3), (1, 1)
    x = random((batch, draw.one_of(1, 3, 8, 20), *draw.spatial(ones)), dtype)
    arrays, keywords = draw.placed({"x": x}, has_blend=False)
    arrays |= draw.placed({"grid": points((batch, *draw.spatial(ones)), dtype)}, False, False)[0]
    keywords |= {"align_corners": draw.one_of(False, True), "wrt": draw.one_of(None, None, ["x"])}
    with dnn.options(**draw.one_of(*WAYS.values())):
        check(dnn.grid_sample, grid_sample, arrays, **keywords)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("form", [row_major, channels_last])
def test_usual_samplings_are_pytorchs(form, way, dtype):
    arrays = {"x": form(random((2, 16, 18, 24), dtype)), "grid": points((2, 30, 20), dtype)}
    with dnn.options(**WAYS[way]):
        check(dnn.grid_sample, grid_sample, arrays)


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
        ("grid_sample", (1, 1, 0, 4), random((1, 4, 4, 2)), "x has spatial size"),
    ],
)
def test_bad_shapes_are_named(op, first, second, words):
    with pytest.raises(dnn.ArgumentError, match=f"{op}: {words}"):
        getattr(dnn, op)(random(first), second)
