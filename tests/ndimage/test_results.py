"""Each function gives what SciPy's does."""

import inspect

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

import anydnn as dnn
from anydnn import ndimage, signal
from tests import cases, samples
from tests.ndimage.drawn import EXTREMES, FLOATS, INTEGERS, MODES, Case
from tests.samples import assert_close, assert_equal, on, random

_ALIKE = ("convolve1d", "gaussian_filter1d", "minimum_filter", "prewitt")
"""They reach no kernel that the others do not."""


@pytest.mark.parametrize("name", ndimage.__all__)
def test_signatures_and_defaults_are_scipys(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in found if p.kind is not p.VAR_KEYWORD]

    theirs = parameters(scipy.ndimage)
    assert parameters(ndimage)[: len(theirs)] == theirs


@pytest.mark.parametrize("name", ndimage.__all__)
def test_random_calls_on_floats_match_scipy(name, device):
    is_brief = device != "cpu" and cases.IS_BRIEF
    for seed in range(2 if is_brief else 30):
        Case(name, seed, FLOATS[:1] if is_brief else FLOATS).check(device)


@pytest.mark.parametrize("name", [name for name in ndimage.__all__ if name not in _ALIKE])
def test_random_calls_on_integers_are_within_one_unit_for_each_pass(name, compiling):
    for seed in range(100, 130):
        Case(name, seed, INTEGERS).check(compiling)


@pytest.mark.parametrize("name", sorted({*ndimage.__all__} - {*EXTREMES, *_ALIKE}))
def test_random_calls_on_complex_numbers_match_scipy(name, compiling):
    for seed in range(200, 210):
        Case(name, seed, ["complex64", "complex128"]).check(compiling)


@pytest.mark.parametrize("mode", MODES)
def test_images_of_many_tiles_match_scipy(mode, device):
    x, w = random((301, 530)), random((6, 5))
    for name, argument in ("convolve", w), ("gaussian_filter", 2), ("maximum_filter", (20, 9)):
        expected = getattr(scipy.ndimage, name)(x, argument, mode=mode)
        assert_close(getattr(ndimage, name)(on(device, x), argument, mode=mode), expected)


@pytest.mark.parametrize("size", [400, 1537, 11000])
def test_long_windows_match_scipy(size, device):
    x = random((2, 12000))
    found = ndimage.uniform_filter(on(device, x), (1, size), mode="wrap", origin=(0, -40))
    assert_close(found, scipy.ndimage.uniform_filter(x, (1, size), mode="wrap", origin=(0, -40)))


@pytest.mark.parametrize(("dtype", "cval"), [("float32", 0), ("float32", 2), ("uint8", 0)])
def test_large_kernels_match_scipy(dtype, cval, compiling):
    x, w = (abs(random((2, 50, 60))) * 40).astype(dtype), abs(random((31, 30), np.float64))
    w /= w.sum()
    keywords = {"mode": "constant" if cval else "reflect", "cval": cval, "axes": (1, 2)}
    found, expected = (
        f.convolve(a, w, **keywords) for f, a in [(ndimage, on(compiling, x)), (scipy.ndimage, x)]
    )
    assert abs(samples.values(found) - expected).max() <= (1 if dtype == "uint8" else 1e-3)


@pytest.mark.parametrize("size", [5, 33])
@pytest.mark.parametrize("where", ["host", "device"])
@pytest.mark.parametrize("zeros", [np.s_[::4, 1::3], np.s_[-1, -1], np.s_[:0]], ids=str)
def test_a_zero_tap_spreads_no_nan(size, where, zeros, device):
    x, w = random((70, 80)), random((size, size))
    w[zeros] = 0
    x[20, 30], x[60, 3] = np.nan, np.inf
    found = ndimage.correlate(on(device, x), w if where == "host" else on(device, w), mode="wrap")
    assert_close(found, scipy.ndimage.correlate(x, w, mode="wrap"))


@pytest.mark.parametrize("size", [(10, 11), (31, 33)], ids=str)
def test_many_complex_weights_match_scipy(size, compiling):
    x, w = (random((*shape, 2)).view(np.complex64)[..., 0] for shape in [(90, 80), size])
    for weights in w, on(compiling, w):
        found = dnn.to_numpy(ndimage.correlate(on(compiling, x), weights))
        np.testing.assert_allclose(found, scipy.ndimage.correlate(x, w), atol=2e-3)


def test_a_long_window_on_short_rows_matches_scipy(device):
    x = random((2000, 3))
    found = ndimage.uniform_filter(on(device, x), (1, 235))
    assert_close(found, scipy.ndimage.uniform_filter(x, (1, 235)))


def test_no_workspace_is_needed(compiling):
    x, size = random((600, 6, 5)), (550, 3, 2)
    with dnn.options(workspace_limit=0):
        found = ndimage.uniform_filter(on(compiling, x), size)
    assert_close(found, scipy.ndimage.uniform_filter(x, size), least_scale=1)


def test_the_zero_in_a_difference_spreads_no_nan(device):
    assert_equal(ndimage.sobel(on(device, [1, 2, np.nan, 8, 16])), [1, np.nan, 6, np.nan, 8])


@pytest.mark.parametrize("size", [3, 31, 1600])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_an_outlier_stays_in_its_own_windows(size, value, compiling):
    x = random(4000)
    clean = scipy.ndimage.uniform_filter(x, size)
    x[2000] = value
    is_reached = scipy.ndimage.maximum_filter(np.arange(4000) == 2000, size)
    mean = samples.values(ndimage.uniform_filter(on(compiling, x), size))
    np.testing.assert_allclose(mean[~is_reached], clean[~is_reached], atol=1e-6)
    np.testing.assert_allclose(mean[is_reached], value / size, 1e-6)


@pytest.mark.parametrize("window", [{"size": 3}, {"size": 31}, {"footprint": [1, 0, 1]}], ids=str)
def test_nan_wins_an_extreme(window, device):
    x = random(100)
    x[40] = np.nan
    is_reached = scipy.ndimage.maximum_filter(np.isnan(x), **window)
    expected = scipy.ndimage.maximum_filter(np.nan_to_num(x), **window)
    assert_equal(
        ndimage.maximum_filter(on(device, x), **window), np.where(is_reached, np.nan, expected)
    )


def test_whole_results_are_not_truncated_to_the_number_below(device):
    flat = on(device, np.full((40, 40), 255, np.uint8))
    assert_equal(ndimage.gaussian_filter(flat, 1.3), np.full((40, 40), 255))
    assert_equal(ndimage.uniform_filter(flat, 7), np.full((40, 40), 255))
    x = (random((40, 40)) > 0).astype(np.int32)
    counts = ndimage.convolve(on(device, x), np.ones((31, 31)))
    assert_equal(counts, scipy.ndimage.convolve(x, np.ones((31, 31))))


@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_sparse_counts_under_a_large_disk_are_exact(dtype, compiling):
    x, disk = (random((200, 200)) > 2.8).astype(dtype), np.hypot(*np.mgrid[-15:16, -15:16]) <= 15
    assert_equal(ndimage.convolve(on(compiling, x), disk), scipy.ndimage.convolve(x, disk))


def test_a_wide_gaussian_keeps_zeros_and_signs(device):
    x = np.zeros((400, 400), np.float32)
    x[200, 200] = 1
    assert_equal(
        samples.values(ndimage.gaussian_filter(on(device, x), 20)) != 0,
        scipy.ndimage.gaussian_filter(x, 20) > 0,
    )


def test_a_footprint_casts_cval_to_the_inputs_integers():
    x, keywords = (
        np.arange(6, dtype=np.uint8),
        {"footprint": [1, 0, 1], "mode": "constant", "cval": -1},
    )
    assert_equal(ndimage.minimum_filter(x, **keywords), scipy.ndimage.minimum_filter(x, **keywords))


def test_a_big_endian_image_is_filtered_in_place():
    x = random((5, 6)).astype(">f4")
    expected = scipy.ndimage.laplace(x)
    assert ndimage.laplace(x, x) is x
    assert_close(x.astype(np.float32), expected)


def test_a_field_of_a_packed_record_is_filtered_in_place():
    table = np.ones((5, 6), [("flag", "u1"), ("flux", "f4")])
    table["flux"] = random((5, 6))
    expected = scipy.ndimage.laplace(table["flux"])
    ndimage.laplace(table["flux"], table["flux"])
    assert_close(table["flux"].copy(), expected)
    assert (table["flag"] == 1).all()


def test_opposite_slopes_of_a_mask_cancel(device):
    mask = np.random.default_rng(0).random((20, 30)) < 0.5
    expected, placed = scipy.ndimage.sobel(mask, output=float) != 0, on(device, mask)
    assert_equal(ndimage.sobel(placed), expected)
    assert ndimage.sobel(placed, output=placed) is placed
    assert_equal(placed, expected)


class _Labelled:
    """As xarray's and pandas' arrays, which look like NumPy's but have no DLPack."""

    def __init__(self, values):
        self.values = np.asanyarray(values)
        self.shape, self.ndim, self.dtype = self.values.shape, self.values.ndim, self.values.dtype

    def __array__(self, dtype=None, copy=None):
        return self.values.copy() if copy else self.values


def test_labelled_arrays_are_read_as_scipy_reads_them():
    x, w = random((8, 9)), random((2, 3))
    sigma, cval = [_Labelled(1.5), 1], _Labelled(2.0)
    found = ndimage.gaussian_filter(_Labelled(x), sigma, mode="constant", cval=cval)
    assert_close(found, scipy.ndimage.gaussian_filter(x, (1.5, 1), mode="constant", cval=2))
    assert_close(signal.convolve(_Labelled(x), _Labelled(w)), scipy.signal.convolve(x, w))


@pytest.mark.parametrize("convolve", [ndimage.convolve, signal.convolve])
def test_the_mask_of_a_labelled_array_is_not_dropped(convolve):
    x = random((8, 9))
    masked = _Labelled(np.ma.masked_greater(x, 0))
    for arguments in (masked, x), (x, masked):
        with pytest.raises(dnn.DTypeError, match="is a masked array"):
            convolve(*arguments)


@pytest.mark.parametrize("convolve", [ndimage.convolve, signal.convolve])
def test_a_capture_sees_a_labelled_array_get_new_values(convolve):
    first, w = random((8, 9)), random((2, 3))
    x = _Labelled(first)
    captured = dnn.capture(lambda w: convolve(x, w))
    with pytest.warns(UserWarning, match="call by call"):
        before = captured(w)
    x.values = -first
    assert_close(captured(w), -before)


def test_extremes_of_large_integers_are_exact(compiling):
    x = np.array([2**63 - 1, 2**62 + 1, 2**62, -(2**63), 2**62 + 3])
    found = dnn.to_numpy(ndimage.maximum_filter(on(compiling, x), 2))
    assert found.tolist() == [2**63 - 1, 2**63 - 1, 2**62 + 1, 2**62, 2**62 + 3]


@pytest.mark.parametrize("dtype", samples.DTYPES[:2], ids=str)
def test_16_bit_floats_are_filtered_in_float32(dtype, compiling):
    x = random((30, 40), dtype)
    found = ndimage.gaussian_filter(on(compiling, x), 2)
    assert found.dtype == dtype
    assert_close(found, scipy.ndimage.gaussian_filter(x.astype(float), 2))


@pytest.mark.parametrize("view", [np.s_[:-1], np.s_[1:], np.s_[:0:-1]], ids=str)
def test_the_output_may_overlap_the_input(view, device):
    x = random((41, 50))
    expected, placed = scipy.ndimage.gaussian_filter(x[:-1], 1), on(device, x)
    out = placed[view]
    assert ndimage.gaussian_filter(placed[:-1], 1, output=out) is out
    assert_close(out, expected)


def test_repeated_calls_follow_their_arrays_and_arguments(device):
    x, w = random((21, 30)), random((3, 4))
    placed, weights, out = (dnn.to_device(a.copy(), device) for a in (x, w, x[1:]))
    for mode in "wrap", "wrap", "mirror", "wrap":
        expected = scipy.ndimage.convolve(x[:-1], w, mode=mode)
        assert_close(ndimage.convolve(placed[:-1], weights, mode=mode), expected)
        assert_close(ndimage.convolve(placed[:-1], weights, out, mode), expected)
        assert_close(ndimage.convolve(placed[:-1], weights, placed[1:], mode), expected)
        x[1:] = expected
        w *= -1
        dnn.negative(weights, out=weights)


def test_the_result_is_of_the_inputs_library(any_library):
    x, w = random((20, 30)), random((3, 4), np.float64)
    given = any_library.put(x)
    found = ndimage.convolve(given, w)
    assert type(found) is type(ndimage.laplace(given)) is type(dnn.negative(given))
    assert_close(found, scipy.ndimage.convolve(x, w))


@pytest.mark.parametrize("x", [[[1, 2, 4]], 2.5, np.zeros((0, 3)), np.ones((1, 1), ">f4")], ids=str)
def test_lists_numbers_and_empty_arrays_are_taken(x):
    for name, arguments in ("gaussian_filter", [1]), ("laplace", []), ("minimum_filter", [2]):
        expected = getattr(scipy.ndimage, name)(x, *arguments)
        np.testing.assert_allclose(getattr(ndimage, name)(x, *arguments), expected, strict=True)


def test_new_weights_and_a_new_sigma_need_no_new_plan(device):
    x = random((20, 30))
    placed = on(device, x)
    for step in range(3):
        misses, w, sigma = dnn.cache.info().misses, random((3, 3)), 1 + step / 100
        assert_close(ndimage.correlate(placed, w), scipy.ndimage.correlate(x, w))
        assert_close(
            ndimage.gaussian_filter(placed, sigma), scipy.ndimage.gaussian_filter(x, sigma)
        )
        assert not step or dnn.cache.info().misses == misses


_X, _W = np.ones((4, 5)), np.ones((3, 3))


@pytest.mark.parametrize(
    ("name", "arguments", "keywords", "message"),
    [
        ("convolve", [_X, _W], {"mode": "symmetric"}, "convolve: mode must be one of 'reflect'"),
        ("convolve", [_X, _W], {"mode": ["wrap"] * 2}, "mode must be one name"),
        ("convolve", [_X, _W[0]], {}, "weights must have 2 axes"),
        ("convolve", [_X, _W[:0]], {}, "none empty"),
        ("convolve", [_X, _W], {"origin": 2}, r"origin must lie in \[-1, 1\]"),
        ("convolve", [_X, _W], {"axes": (0, -2)}, "each once"),
        ("convolve", [_X, _W], {"output": np.ones((5, 4))}, "output must have the input's shape"),
        ("convolve", [_X, _W * 1j], {"output": _X.copy()}, "output must be complex"),
        ("convolve", [_X, _W], {"cval": 1j}, "cval must be real"),
        ("convolve", [_X, "ab"], {}, "weights must hold"),
        ("convolve", [np.ma.array(_X), _W], {}, "convolve: input is a masked array"),
        ("correlate", [np.ones((2,) * 4)] * 2, {}, "at most 3 axes"),
        ("correlate1d", [_X, _W[0], 2], {}, r"axis must lie in \[-2, 2\)"),
        ("gaussian_filter", [_X, (1, 2, 3)], {}, "one for each of the 2 filtered axes"),
        ("gaussian_filter", [_X, np.nan], {}, "sigma must be a finite number"),
        ("gaussian_filter", [_X, 1, -1], {}, "order must be at least 0"),
        ("gaussian_filter", [_X, 1], {"radius": 1.5}, "radius must be an integer"),
        ("gaussian_filter1d", [_X, 0], {}, "sigma must be positive"),
        ("laplace", [_X], {"output": "U3"}, "output must hold"),
        ("maximum_filter", [_X], {}, "needs size or footprint"),
        ("maximum_filter", [_X, None, _W * 0], {}, "must have a true cell"),
        ("maximum_filter", [_X * 1j, 3], {}, "must be real"),
    ],
)
def test_bad_input_is_refused_by_name(name, arguments, keywords, message):
    with pytest.raises(dnn.Error, match=message):
        getattr(ndimage, name)(*arguments, **keywords)


def test_an_unknown_keyword_is_an_error():
    with pytest.raises(TypeError, match="order"):
        ndimage.gaussian_laplace(_X, 1, order=1)


@pytest.mark.parametrize("call", [lambda: dnn.conv(_X, _W), lambda: dnn.max_pool(_X, 2)])
def test_a_plain_image_given_to_a_layers_op_is_pointed_here(call):
    with pytest.raises(dnn.ArgumentError, match=r"anydnn\.ndimage"):
        call()
