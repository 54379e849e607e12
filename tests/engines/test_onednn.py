"""The oneDNN family: what it takes, and the faults of the library that it has to keep out."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from threadpoolctl import threadpool_limits

import anydnn as dnn
from anydnn.arrays import dtypes
from anydnn.arrays.view import View
from anydnn.engines import onednn
from anydnn.engines.numpy import products
from anydnn.engines.onednn import (
    api,
    channel_norm,
    channels,
    conv_pieces,
    library,
    pipeline,
    primitives,
    sgemm,
    sums,
)
from tests import formulas
from tests.cases import KINDS, draws, filters
from tests.reference import check
from tests.samples import assert_close, assert_equal, channels_last, random, row_major

pytestmark = pytest.mark.skipif(onednn.version() == "missing", reason="needs oneDNN")
both_orders = pytest.mark.parametrize("form", [row_major, channels_last])


@pytest.fixture
def ran(monkeypatch, no_plans):
    """The name and the count of threads of each primitive that runs. Small work is shared too."""
    seen, count = [], library.load().file.omp_get_max_threads
    describe, execute = primitives.Primitive.__init__, primitives.Primitive.execute

    def described(self, *arguments, **keywords):
        describe(self, *arguments, **keywords)
        self.threads = count()

    def executed(self, addresses):
        assert self.threads == count()
        seen.append((self.name, count()))
        execute(self, addresses)

    monkeypatch.setattr(primitives.Primitive, "__init__", described)
    monkeypatch.setattr(primitives.Primitive, "execute", executed)
    monkeypatch.setattr(pipeline, "_WORTH_SHARING", 0)
    return seen


def _openmp(count):
    return threadpool_limits(count, "openmp")


def _both_passes(op, *arrays, **keywords):
    """The first result, and the gradients for a `dy` that varies with the position."""
    results, backward = dnn.vjp(op, *arrays, **keywords)
    y = results[0] if op is dnn.rnn else results
    dy = np.empty_like(y)
    dy[...] = np.sin(np.arange(y.size)).astype(np.float32).reshape(y.shape)
    gradients = backward((dy, None, None) if op is dnn.rnn else dy).values()
    return [y, *(g.flat if isinstance(g, dnn.RNNWeights) else g for g in gradients)]


def _doubled(a):
    return a.with_flat(a.flat.astype("f8")) if isinstance(a, dnn.RNNWeights) else a.astype("f8")


def _assert_as_in_float64(op, *arrays, **keywords):
    """Which runs on NumPy. NaN and the infinities must be in the same places."""
    exact = _both_passes(op, *map(_doubled, arrays), **keywords)
    for found, expected in zip(_both_passes(op, *arrays, **keywords), exact, strict=True):
        is_finite = np.isfinite(expected)
        assert_equal(found[~is_finite], expected[~is_finite])
        assert_close(found[is_finite], expected[is_finite])


def _calls():
    x, vector = channels_last(random((4, 16, 12, 12))), random(16)
    return {
        "onednn:channels_last": (dnn.conv, [x, filters((16, 16, 3, 3), "f4"), vector], {}),
        "onednn:blocked": (dnn.conv, [row_major(x), filters((16, 1, 3, 3), "f4")], {"groups": 16}),
        "onednn:matmul": (dnn.dense, [random((9, 700)), filters((16, 700), "f4"), vector], {}),
        "onednn:direct": (dnn.max_pool, [x], {"window": 3, "stride": 2, "padding": 1}),
        "onednn:runs": (dnn.batch_norm, [x, vector, vector], {"training": True}),
        "onednn:rows": (dnn.layer_norm, [random((5, 30, 16)), vector, vector], {}),
        "onednn:eltwise": (dnn.activation, [x], {"kind": "gelu"}),
        "onednn:layers": (dnn.rnn, [random((6, 5, 16)), dnn.RNNWeights("lstm", 16, 24, rng=0)], {}),
        "onednn:tiled": (dnn.attention, [random((1, 2, 96, 40)) for _ in "qkv"], {"causal": True}),
    }


each_call = pytest.mark.parametrize("name", _calls())


@each_call
def test_it_is_the_default_for_float32_alone(name):
    op, arrays, keywords = _calls()[name]
    assert dnn.plan(op, *arrays, **keywords).engine == name
    assert dnn.plan(op, *map(_doubled, arrays), **keywords).engine.startswith("numpy:")


@settings(max_examples=25)
@given(draw=draws())
def test_every_candidate_of_every_pass_of_a_convolution(draw):
    rank = draw.one_of(1, 2, 2, 3)
    kernel = draw.each(rank, *draw.one_of([1], [3], [1, 2, 3]))
    groups, c, k = draw.one_of((1, 3, 24), (1, 17, 9), (1, 64, 16), (2, 8, 12), (11, 1, 1))
    geometry = {"stride": draw.one_of(1, 1, 2), "groups": groups}
    geometry |= {"dilation": draw.one_of(1, 1, 2), "padding": draw.padding([n - 1 for n in kernel])}
    form = draw.one_of(row_major, channels_last)
    x = form(random((draw.between(1, 3), groups * c, *draw.spatial([5] * rank))))
    w = filters((groups * k, c, *kernel), "f4")
    dy = form(random(dnn.conv(x, w, **geometry).shape))
    fused = {"x": x, "w": w, "bias": random(groups * k), "residual": dy}
    for op, arrays, keywords in [
        (dnn.conv, fused, draw.activation()),
        (dnn.conv_backward_data, {"dy": dy, "w": w}, {"x_shape": x.shape}),
        (dnn.conv_backward_filter, {"dy": dy, "x": x}, {"w_shape": w.shape}),
    ]:
        expected = op(**{n: _doubled(a) for n, a in arrays.items()}, **geometry, **keywords)
        for name in dnn.plan(op, **arrays, **geometry, **keywords).candidates:
            with dnn.options(engine=name):
                assert_close(op(**arrays, **geometry, **keywords), expected, name=name)


@pytest.mark.parametrize("channels", [1, 3, 7, 12])
@pytest.mark.parametrize("size", [1, 2, 9, 56])
def test_the_gradient_of_a_strided_1x1_filter_on_few_channels(channels, size):
    """oneDNN's channels-last kernel gets it wrong, hangs or corrupts the heap."""
    x = channels_last(random((3, channels, size, size)))
    arrays = {"dy": channels_last(random((3, 20, *x[0, 0, ::2, ::2].shape))), "x": x}
    keywords = {"w_shape": (20, channels, 1, 1), "stride": 2}
    names = dnn.plan(dnn.conv_backward_filter, **arrays, **keywords).candidates
    assert names[0] == ("onednn:blocked" if size > 1 else "onednn:matmul")
    reference, on = formulas.adjoint(formulas.conv, "w"), [("cpu", name) for name in names]
    check(dnn.conv_backward_filter, reference, arrays, wrt=(), on=on, **keywords)


@both_orders
@pytest.mark.parametrize(("kernel", "padding"), [(1, 0), (3, 0), (3, 4)])
def test_a_batch_in_several_pieces(kernel, padding, form, ran, monkeypatch):
    monkeypatch.setattr(conv_pieces, "_PIECE_BYTES", 1)
    monkeypatch.setattr(conv_pieces, "_BLOCKED_TERMS", 600)
    x, w = form(random((5, 8, 16, 18))), filters((12, 8, kernel, kernel), "f4")
    _assert_as_in_float64(dnn.conv, x, w, random(12), padding=padding, activation="tanh")
    assert len(ran) > 3


@both_orders
def test_the_gradient_of_a_large_depthwise_filter_avoids_the_slow_avx2_kernel(form, ran):
    x, w = form(random((2, 24, 14, 14))), filters((24, 1, 7, 7), "f4")
    _assert_as_in_float64(dnn.conv, x, w, padding=3, groups=24)
    ran.clear()
    dnn.conv_backward_filter(x, x, w.shape, padding=3, groups=24)
    assert "jit:avx2" not in dict(ran)


def test_long_sums_do_not_drift():
    """One after another, these terms would be several percent off."""
    x = channels_last(np.full((1024, 16, 64, 32), 0.1, np.float32))
    dw = dnn.conv_backward_filter(x, x, (16, 1, 3, 3), groups=16, padding=1)
    np.testing.assert_allclose(dw[..., 1, 1], 0.01 * x.size / 16, rtol=1e-3)


@both_orders
@pytest.mark.parametrize(
    ("shape", "filter_shape"),
    [
        ((24, 16, 56, 56), (16, 1, 3, 3)),
        ((1, 16, 400, 400), (16, 16, 3, 3)),
        ((2, 3, 224, 224), (16, 3, 7, 7)),
    ],
)
def test_a_plain_background_does_not_make_a_filters_gradient_drift(shape, filter_shape, form):
    """In one piece, these sums are up to 0.2% off."""
    x, outputs = form(np.full(shape, 0.7, np.float32)), shape[-1] - filter_shape[-1] + 1
    dy = form(np.full((shape[0], 16, outputs, outputs), 0.9, np.float32))
    dw = dnn.conv_backward_filter(dy, x, filter_shape, groups=shape[1] // filter_shape[1])
    np.testing.assert_allclose(dw, 0.63 * dy.size / 16, rtol=5e-5)


@both_orders
@pytest.mark.parametrize(
    ("spatial", "kernel", "keywords"),
    [
        ((900,), (5,), {"stride": 3, "padding": 2}),
        ((31, 45), (3, 3), {"dilation": 4, "padding": [(8, 1), (0, 7)]}),
        ((40, 50), (7, 7), {"stride": 2, "padding": 3}),
        ((13, 14, 15), (3, 2, 3), {"padding": 1}),
    ],
)
def test_a_filters_gradient_in_parts_of_an_image(spatial, kernel, keywords, form, ran, monkeypatch):
    monkeypatch.setattr(conv_pieces, "_SERIAL_TERMS", 6 ** len(spatial) + 30)
    x, w = form(random((3, 16, *spatial))), filters((24, 16, *kernel), "f4")
    _assert_as_in_float64(dnn.conv, x, w, **keywords)
    assert len(ran) > 20


def test_weights_that_change_in_place_are_seen():
    x, w = random((2, 16, 9, 9)), random((16, 16, 3, 3))
    run = dnn.plan(dnn.conv, x, w)
    before = run(x, w)
    w *= 2
    assert_equal(run(x, w), 2 * before)


@both_orders
@pytest.mark.parametrize("kind", KINDS)
def test_fused_activations_treat_nan_and_infinities_as_numpy_does(kind, form):
    special = np.float32([np.nan, np.inf, -np.inf, -1, 0, 2, -1e-6, 1e30])
    z = form(np.resize(special, (2, 17, 5, 7)))
    x, w, ones = np.zeros_like(z), random((17, 17, 3, 3)), np.ones(17, np.float32)
    with dnn.options(engine="numpy"):
        expected = dnn.activation(z, kind)
    for y in (
        dnn.activation(z, kind),
        dnn.conv(x, w, residual=z, padding=1, activation=kind),
        dnn.conv(x, w[..., :1, :1].copy(), residual=z, activation=kind),
        dnn.conv(z, ones.reshape(17, 1, 1, 1), groups=17, activation=kind),
        dnn.batch_norm(z, running_mean=0 * ones, running_var=ones, eps=0, activation=kind),
    ):
        np.testing.assert_allclose(y, expected, rtol=1e-5, equal_nan=True)
        assert kind != "relu" or not np.signbit(y[y == 0]).any()


@pytest.mark.parametrize("kind", ["swish", "gelu", "gelu_tanh"])
def test_slopes_far_from_zero(kind):
    _assert_as_in_float64(dnn.activation, np.float32([-1e30, -2e19, 1, 2e19, 1e30]), kind=kind)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("kind", ["swish", "gelu", "gelu_tanh"])
def test_gated_activations_reach_their_limits(kind, in_place):
    x = np.resize(np.float32([np.inf, 3e38, -np.inf, -3e38, np.nan]), 35)
    with dnn.options(engine="onednn"):
        y, backward = dnn.vjp(dnn.activation, x, kind)
        assert_equal(backward(np.ones_like(x))["x"], np.resize([1, 1, 0, 0, np.nan], 35))
        y = dnn.activation(x, kind, out=x if in_place else None)
    assert_equal(y, np.resize(np.float32([np.inf, 3e38, 0, 0, np.nan]), 35))


@pytest.mark.parametrize(("size", "eps"), [(2e19, 1e-5), (3e38, 1e-5), (1e15, 1e-5), (1e-25, 0)])
@pytest.mark.parametrize("op", [dnn.batch_norm, dnn.layer_norm])
def test_norms_of_data_whose_squares_are_out_of_range(op, size, eps):
    signs = np.float32([[1, -1] * 8, [-1, 1] * 8] * 8)
    keywords = {"eps": eps} | ({"training": True} if op is dnn.batch_norm else {})
    with dnn.options(engine="onednn"):
        y, dx = _both_passes(op, signs * np.float32(size), **keywords)
    assert_close(y, signs)
    _, unscaled = _both_passes(op, _doubled(signs), **keywords | {"eps": 0})
    assert_close(dx * np.float64(size), unscaled, dtype=dtypes.FLOAT32)


def test_an_activation_that_loses_nan_is_found_out():
    """A leaky relu with no slope is oneDNN's plain relu."""
    x = np.float32([[np.nan] * 4, [-1] * 4])
    y = dnn.dense(x, np.ones((16, 4), np.float32), activation="leaky_relu", coef=0)
    assert_equal(y, np.repeat([[np.nan], [0]], 16, axis=1))


@both_orders
@pytest.mark.parametrize("special", [np.nan, -np.inf, np.finfo(np.float32).min, np.inf, 0])
def test_max_pooling_of_special_values_and_ties(special, form):
    x = form(random((2, 9, 8, 8)).round())
    x[0, 3, 5, 5] = x[1, 8, :4] = special
    keywords = {"window": 3, "stride": 2, "padding": 1}
    assert dnn.plan(dnn.max_pool, x, **keywords).engine == "onednn:direct"
    _assert_as_in_float64(dnn.max_pool, x, **keywords)


@settings(max_examples=12)
@given(draw=draws())
def test_pools_of_many_channels(draw):
    rank, name = draw.between(1, 3), draw.one_of("max_pool", "avg_pool")
    window = draw.each(rank, 1, 2, 3)
    keywords = {"window": window, "stride": draw.each(rank, 1, 2, 3)}
    keywords["padding"] = draw.padding([n - 1 for n in window])
    if name == "avg_pool":
        keywords["count_padding"] = draw.one_of(False, True)
    form = draw.one_of(row_major, channels_last)
    x = form(random((2, draw.between(8, 20), *draw.spatial(window))))
    check(getattr(dnn, name), getattr(formulas, name), {"x": x}, **keywords)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("names", [(), ("bias",), ("scale", "bias", "residual")], ids=str)
def test_batch_norm_over_several_runs(names, activation, training, ran, monkeypatch):
    monkeypatch.setattr(sums, "RUN", 100)
    x = channels_last(random((3, 19, 11, 7)) + np.arange(3, dtype="f4")[:, None, None, None])
    arrays = {"scale": random(19), "bias": random(19), "residual": channels_last(random(x.shape))}
    arrays = {n: arrays[n] for n in names} | {"running_mean": random(19)}
    arrays |= {"x": x, "running_var": 1 + random(19) ** 2}
    exact = {name: _doubled(a) for name, a in arrays.items()}
    keywords = {"training": training, "activation": activation}
    results = [_both_passes(dnn.batch_norm, **each, **keywords) for each in (arrays, exact)]
    for found, expected in [*zip(*results, strict=True), *((arrays[n], exact[n]) for n in arrays)]:
        assert_close(found, expected)
    assert sum("bnorm" in name for name, _ in ran) == 3 + 3 * training


@both_orders
@pytest.mark.parametrize("activation", [None, "relu", "swish", "leaky_relu"])
@pytest.mark.parametrize("groups", [1, 5, 20])
def test_group_norm_over_several_pieces(groups, activation, form, ran, monkeypatch):
    monkeypatch.setattr(sums, "RUN", 200)
    monkeypatch.setattr(channels, "_CACHED", 9000)
    monkeypatch.setattr(channels, "LONGEST", 400)
    x = form(random((3, 20, 3, 11, 13)) + random((3, 20, 1, 1, 1)))
    keywords = {"groups": groups, "activation": activation}
    _assert_as_in_float64(dnn.group_norm, x, random(20), random(20), **keywords)
    assert sum("bnorm" in name for name, _ in ran) >= 3


@pytest.mark.parametrize("count", [16, 17, 24, 31, 100])
def test_batch_norm_with_relu_has_a_gradient_on_any_count_of_channels(count, ran):
    _assert_as_in_float64(dnn.batch_norm, random((8, count)), training=True, activation="relu")
    assert sum("bnorm" in name for name, _ in ran) == 2


def test_a_primitive_that_does_not_compile_is_declined_and_spoils_no_later_one(monkeypatch):
    """With AVX-512, a comparison of a part of a vector with float32 is such a one."""
    if "avx512" not in _name_of_a_kernel():
        pytest.skip("needs AVX-512")
    x, keywords = random((8, 101)), {"training": True, "activation": "relu"}
    monkeypatch.setattr(channel_norm, "dtypes", Mock(FLOAT32=dtypes.FLOAT32, UINT8=dtypes.FLOAT32))
    with dnn.options(engine="onednn"), pytest.raises(dnn.UnsupportedError, match="cannot compile"):
        _both_passes(dnn.batch_norm, x, **keywords)
    _assert_as_in_float64(dnn.batch_norm, x, **keywords)
    with dnn.options(engine="onednn:blocked"):
        y = dnn.conv(np.ones((1, 23, 41), np.float32), np.ones((29, 23, 6), np.float32))
    assert_equal(y, np.full((1, 29, 36), 23 * 6))


def _name_of_a_kernel():
    layout = primitives.Layout.of(View((64,), (1,), dtypes.FLOAT32))
    arguments = api.Prop.FORWARD_TRAINING, api.Alg.ELTWISE_TANH, layout, layout, 0, 0
    return primitives.Primitive("eltwise_forward", *arguments).name


def test_batch_norm_may_replace_its_residual_and_keeps_nan_through_relu():
    x, residual = random((37, 19)), random((37, 19))
    residual[5, 18] = np.nan
    keywords = {"training": True, "activation": "relu"}
    expected = dnn.batch_norm(_doubled(x), residual=_doubled(residual), **keywords)
    y = dnn.batch_norm(x, residual=residual, out=residual, **keywords)
    np.testing.assert_allclose(y, expected, atol=1e-5, equal_nan=True)


def test_relu_in_a_batch_norm_stops_an_infinite_gradient():
    y, backward = dnn.vjp(dnn.batch_norm, random((40, 16)), training=True, activation="relu")
    dy = random(y.shape)
    assert_close(backward(np.where(y > 0, dy, np.float32(np.inf)))["x"], backward(dy)["x"])


@pytest.mark.parametrize("count", [0, 1, 2])
@pytest.mark.parametrize(("form", "axis"), [(row_major, (2, 3)), (channels_last, (1,))])
def test_layer_norm_over_several_runs(form, axis, count, ran, monkeypatch):
    monkeypatch.setattr(sums, "RUN", 40)
    x = form(random((3, 19, 5, 7)))
    parameters = [random([x.shape[a] for a in axis]) for _ in range(count)]
    _assert_as_in_float64(dnn.layer_norm, x, *parameters, axis=axis)
    assert len(ran) >= 3


@pytest.mark.parametrize("mean", [3, 1e4])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("op", [dnn.batch_norm, dnn.layer_norm])
def test_a_mean_far_from_zero_does_not_spoil_the_variance(op, in_place, mean):
    x, keywords = random((16, 30000)), {}
    x[4:] += mean
    if op is dnn.batch_norm:
        x, keywords = row_major(x.T), {"training": True}
    expected = op(_doubled(x), **keywords)
    assert dnn.plan(op, x, **keywords).engine.startswith("onednn:")
    y = op(x, **keywords, out=x if in_place else None)
    # Rounding the mean itself to float32 costs up to 5e-4 at 1e4.
    np.testing.assert_allclose(y, expected, atol=2e-5 + 5e-8 * mean, rtol=0)


@pytest.mark.parametrize(
    ("op", "keywords"),
    [(dnn.group_norm, {"groups": 4}), (dnn.batch_norm, {"training": True}), (dnn.layer_norm, {})],
)
def test_a_mean_far_from_zero_does_not_spoil_the_gradients(op, keywords):
    x = random((8, 32, 16, 32)) + np.float32(1e5)
    assert dnn.plan(op, x, **keywords).engine in ("onednn:runs", "onednn:rows")
    _assert_as_in_float64(op, x, random(32), **keywords)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf, 1e30])
def test_softmax_of_special_values(special):
    x = random((4, 19))
    x[1, 18] = x[2] = special
    assert dnn.plan(dnn.softmax, x).engine == "onednn:rows"
    _assert_as_in_float64(dnn.softmax, x)


@pytest.mark.parametrize("length", [8, 19, 64, 1001, 30000])
def test_the_gradient_of_softmax_keeps_special_values_in_their_row(length, ran):
    shape = 6 + 4096 // length, length
    x, dy = random(shape), random(shape) + 3
    x[0, 1], dy[0, 1], dy[2, -1], dy[4, 0] = -np.inf, np.inf, np.nan, -np.inf
    backward = dnn.vjp(dnn.softmax, x)[1]
    ran.clear()
    found, expected = backward(dy)["x"], dnn.vjp(dnn.softmax, _doubled(x))[1](_doubled(dy))["x"]
    isa = library.load().get_effective_cpu_isa()
    assert ran or isa & api.ISA_AVX512_CORE != api.ISA_AVX512_CORE  # or it has only a plain loop
    assert_equal(found[:6:2], expected[:6:2])
    assert_close(np.delete(found, [0, 2, 4], 0), np.delete(expected, [0, 2, 4], 0))


@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh"])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_recurrent_networks_keep_nan_in_its_sequence(cell, bidirectional):
    weights = dnn.RNNWeights(cell, 5, 19, layers=3, bidirectional=bidirectional, rng=0)
    x, h0 = random((4, 7, 5)), random((3 + 3 * bidirectional, 4, 19))
    assert dnn.plan(dnn.rnn, x, weights, h0, batch_first=True).engine.startswith("onednn:layers")
    _assert_as_in_float64(dnn.rnn, x, weights, h0, batch_first=True)
    x[2, 3, 1] = np.nan
    _assert_as_in_float64(dnn.rnn, x, weights, h0, batch_first=True)


def test_one_recurrent_backward_pass_serves_several_threads_at_once():
    weights = dnn.RNNWeights("lstm", 32, 64, layers=2, rng=0)
    (y, _, _), backward = dnn.vjp(dnn.rnn, random((20, 16, 32)), weights)
    dys = [(random(y.shape), None, None) for _ in range(4)]
    expected = [backward(dy)["x"] for dy in dys]
    with ThreadPoolExecutor(4, initializer=_openmp, initargs=(1,)) as pool:
        for found, one in zip(pool.map(backward, dys * 8), expected * 8, strict=True):
            assert_close(found["x"], one)


def test_no_large_product_of_a_model_wakes_the_threads_of_numpys_blas(monkeypatch):
    sizes, matmul = [], np.matmul

    def spy(a, b, out=None):
        sizes.append(a.shape[-2] * a.shape[-1] * b.shape[-1] if a.dtype == np.float32 else 0)
        return matmul(a, b, out=out)

    def largest(op, arrays, keywords):
        sizes[:] = [0]
        _assert_as_in_float64(op, *arrays, **keywords)
        return max(sizes)

    monkeypatch.setattr(np, "matmul", spy)
    token = products.MATMUL.set(spy)
    x, weights = random((3, 40, 96)), dnn.RNNWeights("lstm", 96, 96, projection=72, rng=0)
    try:
        for call in [
            (dnn.rnn, [x, weights], {"lengths": [3, 1, 2, 0] * 10}),
            (dnn.attention, [random((2, n, 90, 48)) for n in (4, 2, 2)], {}),
            (dnn.conv, [x, filters((48, 40, 3), "f4")], {"padding": 1, "padding_mode": "reflect"}),
            (dnn.dense, [x, filters((64, 96), "f4")], {}),
        ]:
            assert largest(*call) <= sgemm._SERIAL_PRODUCTS
            with dnn.options(engine="numpy"):
                assert largest(*call) > sgemm._SERIAL_PRODUCTS
    finally:
        products.MATMUL.reset(token)


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("columns", [1, 5])
def test_the_matrix_product_takes_any_strides(rows, columns, monkeypatch):
    monkeypatch.setattr(sgemm, "_SERIAL_PRODUCTS", 0)

    def forms(*shape):
        wide = random((*shape[:-1], 2 * shape[-1]))
        return wide[..., : shape[-1]], wide[..., ::2].mT.copy().mT, wide[..., ::-2]

    for a in forms(2, 1, rows, 6):
        for b in forms(3, 6, columns):
            for out in None, *forms(2, 3, rows, columns)[:2]:
                product = sgemm.matmul(a, b, out)
                assert_close(product if out is None else out, _doubled(a) @ _doubled(b))


@each_call
def test_a_plan_runs_in_other_threads_than_its_own(name):
    op, arrays, keywords = _calls()[name]
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(dnn.plan, op, *arrays, **keywords).result()
    together = threading.Barrier(4)

    def work(gain):
        together.wait(60)
        results = [run(arrays[0] * gain, *arrays[1:]) for _ in range(10)]
        return [y[0] if op is dnn.rnn else y for y in results]

    with ThreadPoolExecutor(4) as pool:
        for gain, results in enumerate(pool.map(work, range(1, 5)), 1):
            expected = _both_passes(op, arrays[0] * gain, *arrays[1:], **keywords)[0]
            for y in results:
                assert_close(y, expected)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("form", [row_major, np.asfortranarray])
def test_a_product_with_few_rows_keeps_nan_behind_a_zero(rows, form):
    x, w = random((rows, 701)), form(filters((530, 701), "f4"))
    x[:, 5], w[7, 5], w[9, 600] = 0, np.nan, np.inf
    assert dnn.plan(dnn.dense, x, w).engine == "onednn:matmul"
    _assert_as_in_float64(dnn.dense, form(x), w, random(530))


@each_call
def test_the_count_of_threads_may_change_under_a_plan(name, ran):
    op, arrays, keywords = _calls()[name]
    for count in 3, 1, 2, 5:
        ran.clear()
        with _openmp(count):
            _assert_as_in_float64(op, *arrays, **keywords)
            assert library.load().file.omp_get_max_threads() == count
        used = {threads for _, threads in ran}
        assert used <= {1, 3, count} - ({3} if count < 3 else set())
        assert count != 3 or name == "onednn:tiled" or 3 in used


@each_call
def test_deterministic_bits_do_not_depend_on_the_count_of_threads(name, ran):
    op, arrays, keywords = _calls()[name]
    results = set()
    for count in 3, 1, 2:
        dnn.cache.clear()
        with _openmp(count), dnn.options(deterministic=True):
            results.add(b"".join(a.tobytes() for a in _both_passes(op, *arrays, **keywords)))
    assert len(results) == 1
    assert {threads for _, threads in ran} <= {1}


@each_call
def test_the_workspace_limit_holds(name):
    op, arrays, keywords = _calls()[name]
    for limit in {0, dnn.plan(op, *arrays, **keywords).workspace_size // 2}:
        with dnn.options(workspace_limit=limit):
            assert dnn.plan(op, *arrays, **keywords).workspace_size <= limit
            _assert_as_in_float64(op, *arrays, **keywords)
