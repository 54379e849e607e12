"""The indices of `max_pool`, its integers, and `adaptive_max_pool`."""

import numpy as np
import pytest
from hypothesis import given

import anydnn as dnn
from tests import formulas
from tests.cases import draws, examples
from tests.ops.test_pool_sizes import spoilt
from tests.reference import check, torch
from tests.samples import DTYPES, assert_equal, channels_last, on, random, row_major, values

F = torch.nn.functional

CALLS = {
    "small": ("max_pool", 3, {"stride": 2, "padding": 1, "ceil_mode": True}),
    "large": ("max_pool", (9, 8), {"stride": 2, "padding": 2, "dilation": (1, 2)}),
    "global": ("max_pool", (12, 18), {}),
    "even": ("adaptive_max_pool", (4, 9), {}),
    "uneven": ("adaptive_max_pool", (5, 4), {}),
    "growing": ("adaptive_max_pool", (29, 19), {}),
}
SHAPE = (2, 8, 12, 18)


def ours(case, x, **more):
    name, size, keywords = CALLS[case]
    return getattr(dnn, name)(x, size, **keywords, **more)


def pytorchs(case, x):
    name, size, keywords = CALLS[case]
    return getattr(F, f"{name}2d")(x, size, **keywords, return_indices=True)


@pytest.mark.parametrize("form", [row_major, channels_last])
@pytest.mark.parametrize("case", CALLS)
def test_indices_and_gradients_are_pytorchs_among_ties_and_nans(case, form, device):
    x = spoilt(SHAPE, DTYPES[0])
    x[1, :4] = random(x[1, :4].shape).round()
    leaf = torch.tensor(values(x), requires_grad=True)
    expected, places = pytorchs(case, leaf)
    dy = random(expected.shape).round().astype(x.dtype)
    expected.backward(torch.tensor(values(dy)))
    given = on(device, form(x))
    (y, indices), backward = dnn.vjp(lambda x: ours(case, x, return_indices=True), given)
    np.testing.assert_array_equal(dnn.to_numpy(indices), places.numpy(), strict=True)
    assert_equal(y, expected.detach().numpy())
    assert_equal(backward((on(device, form(dy)), None))["x"], leaf.grad.numpy())


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        (np.int64, row_major),
        (np.uint64, channels_last),
        (np.int8, channels_last),
        (bool, row_major),
    ],
)
@pytest.mark.parametrize("case", ["small", "large", "global", "uneven"])
def test_integers_are_exact_at_both_ends_of_their_range(case, kind, form, device):
    low, high = (0, 1) if kind is bool else (np.iinfo(kind).min, np.iinfo(kind).max)
    ladder = np.unique(np.array([low, low + 1, high - 1, high], kind))
    ranks = np.random.default_rng(0).integers(0, len(ladder), SHAPE)
    ranks[0, :2], ranks[0, 2:] = 0, ranks[0, 2:] // 2
    expected, places = pytorchs(case, torch.tensor(ranks, dtype=torch.float64))
    y, indices = ours(case, dnn.to_device(form(ladder[ranks]), device), return_indices=True)
    np.testing.assert_array_equal(dnn.to_numpy(y), ladder[expected.long()], strict=True)
    assert_equal(indices, places.numpy())


@pytest.mark.parametrize(
    ("op", "size", "expected"),
    [
        (dnn.max_pool, 2, [4, 3]),
        (dnn.adaptive_max_pool, 2, [4, 3]),
        (dnn.adaptive_max_pool, 3, [4, 4, 3]),
    ],
)
def test_vjp_of_integers_gives_the_result_and_no_gradients(op, size, expected, device):
    y, backward = dnn.vjp(op, dnn.to_device(np.int32([[[1, 4, 2, 3]]]), device), size)
    assert_equal(y, [[expected]])
    assert backward(y) == {}


def test_indices_count_spatial_cells_in_either_layout(device):
    x = random((2, 3, 4, 5, 6))
    _, expected = F.max_pool3d(torch.tensor(x), 2, 1, return_indices=True)
    given = on(device, np.moveaxis(x, 1, -1).copy())
    _, indices = dnn.max_pool(given, 2, stride=1, return_indices=True, layout="channels_last")
    assert_equal(indices, expected.movedim(1, -1).numpy())


def test_a_window_that_misses_the_input_has_no_index(device):
    x = dnn.to_device(np.array([[[5]]], np.int8), device)
    y, indices = dnn.max_pool(x, 2, padding=1, dilation=2, return_indices=True)
    assert_equal(y, [[[-128]]])
    assert_equal(indices, [[[-1]]])


def test_a_capture_differentiates_the_values_and_returns_the_indices(device):
    def loss(x):
        y, indices = dnn.adaptive_max_pool(x, 2, return_indices=True)
        return (y * y).sum(), indices

    gradient, indices = dnn.capture(dnn.grad(loss, has_aux=True))(on(device, [[[1, 3, 2]]]))
    assert_equal(gradient, [[[0, 12, 0]]])
    assert_equal(indices, [[[1, 1]]])


@pytest.mark.brief_without("float16", "bfloat16", "float64")
@examples(10)
@given(draw=draws())
def test_adaptive_windows_of_any_size_and_form(dtype, draw):
    spatial = draw.spatial((1,) * draw.one_of(1, 2, 2, 3))
    size = tuple(draw.one_of(None, 1, *[draw.between(1, 2 * n)] * 3) for n in spatial)
    x = random((draw.between(1, 3), draw.one_of(1, 3, 8, 20), *spatial), dtype)
    arrays, keywords = draw.placed({"x": x}, has_blend=False)
    check(dnn.adaptive_max_pool, formulas.adaptive_max_pool, arrays, size=size, **keywords)


@pytest.mark.parametrize(("size", "form"), [((2, 3), row_major), ((301, 250), channels_last)])
def test_adaptive_windows_on_planes_larger_than_a_tile(size, form):
    arrays = {"x": form(random((1, 2, 701, 802)).round(1))}
    check(dnn.adaptive_max_pool, formulas.adaptive_max_pool, arrays, size=size)


@pytest.mark.parametrize(
    ("kind", "keywords", "message"),
    [
        (float, {"return_indices": True, "out": np.ones((1, 1, 1))}, "omit them"),
        (float, {"return_indices": True, "alpha": 2}, "omit them"),
        (int, {"alpha": 2}, "alpha and beta are for floating-point data"),
        (complex, {}, "only real numbers"),
    ],
)
def test_what_cannot_be_done_is_refused(kind, keywords, message):
    with pytest.raises(dnn.Error, match=message):
        dnn.max_pool(np.ones((1, 1, 2), kind), 2, **keywords)
