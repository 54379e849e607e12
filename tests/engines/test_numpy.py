"""The NumPy engine on bare problems: its tiling, its accuracy and its memory."""

import math
import tracemalloc
from inspect import signature

import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F

import anydnn as dnn
from anydnn import engines
from anydnn.arrays.dtypes import BFLOAT16
from anydnn.cuda.device import CPU
from anydnn.engines.engine import Call, Target
from anydnn.engines.numpy import gaussian, tiles
from anydnn.problems import pool
from anydnn.problems.activation import KINDS, Activation
from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter, Geometry
from anydnn.problems.elementwise import Apply, Copy, Fill
from anydnn.problems.pad import MODES, Pad, PadBackward
from anydnn.problems.problem import Blend, Storage, Tensor
from anydnn.problems.reduce import Reduce
from anydnn.problems.softmax import Softmax, SoftmaxBackward
from anydnn.problems.window import Window, padded
from anydnn.settings import Options
from tests import formulas


def activating(x: Tensor, bias: Tensor | None, residual: Tensor | None, y: Tensor, activation):
    return Apply.activation(activation, (x, bias, residual), y)


def sloping(dy: Tensor, z: Tensor, dx: Tensor, activation):
    return Apply.slope(activation, dy, z, dx)


activating.outputs, sloping.outputs = ("y",), ("dx",)


def prepare(kind, *fields, alpha=1.0, beta=0.0):
    """A function that solves the problem whose tensors are the arrays among `fields`."""
    blend = Blend.ACCUMULATE if beta else Blend.SCALE if alpha != 1 else Blend.NONE

    def tensor(name, a):
        strides = tuple(step // a.itemsize for step in a.strides)
        how = blend if name == kind.outputs[0] else Blend.NONE
        return Tensor(a.shape, strides, a.dtype, blend=how, storage=Storage(a.nbytes))

    named = zip(signature(kind).parameters, fields, strict=False)
    problem = kind(*(tensor(name, a) if isinstance(a, np.ndarray) else a for name, a in named))
    (engine,) = (e for e in engines.registered("numpy", type(problem)) if not e.leads)
    (candidate,) = engine.offer(problem, Target(CPU, Options()))
    kernel = candidate.build()
    assert kernel.workspace_size == 0
    arrays = [a for a in fields if isinstance(a, np.ndarray)]
    return lambda: kernel.launch([a.ctypes.data for a in arrays], Call(0, alpha, beta))


def check(rng, expected, kind, *fields):
    """Solve into the field that is `...`, in a random memory order and perhaps blended."""
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    alpha, beta = [(1.0, 0.0), (1.0, 0.0), (2.0, 0.0), (0.5, -3.0)][rng.integers(4)]
    out = draw(rng, expected.shape)
    expected = alpha * expected + beta * out
    if not beta:
        out[...] = np.nan
    prepare(kind, *(out if f is ... else f for f in fields), alpha=alpha, beta=beta)()
    np.testing.assert_allclose(out, expected, rtol=1e-11, atol=1e-11)


def draw(rng, shape):
    """Random values: packed, channels-last, or permuted, sliced and flipped."""
    style, axes = rng.integers(3), list(range(len(shape)))
    order = [axes, axes[:1] + axes[2:] + axes[1:2], list(rng.permutation(axes))][style]
    steps = [rng.choice([1, -1, 2]) if style == 2 else 1 for _ in axes]
    base = np.array(rng.standard_normal([shape[a] * abs(steps[a]) for a in order]))
    return base.transpose(np.argsort(order))[(..., *(slice(None, None, step) for step in steps))]


def leaf(array):
    return torch.tensor(array.copy(), requires_grad=True)


def draw_window(rng, dilated=True, wide_padding=True):
    """A window, and a spatial size that it fits."""
    rank = int(rng.integers(1, 4))

    def each(low, high):
        return tuple(rng.integers(low, high + 1, rank).tolist())

    size, ones = each(1, (24, 6, 3)[rank - 1]), (1,) * rank
    stride = each(1, 3) if rng.integers(2) else ones
    dilation = each(1, 3) if dilated and rng.integers(2) else ones
    extent = Window(size, stride, dilation, ()).extent
    padding = tuple(tuple(rng.integers(0, e + 2 * wide_padding, 2).tolist()) for e in extent)
    extra = each(0, (40, 12, 4)[rank - 1])
    spatial = tuple(max(e - sum(p), 1) + n for e, p, n in zip(extent, padding, extra, strict=True))
    return Window(size, stride, dilation, padding), spatial


@pytest.fixture(params=range(60))
def rng(request, monkeypatch):
    """A seeded generator. With two seeds in three, tiles shrink until small arrays need many."""
    monkeypatch.setattr(tiles, "TILE", (tiles.TILE, 128, 16)[request.param % 3])
    return np.random.default_rng(request.param)


def test_convolution_passes_match_pytorch(rng):
    window, spatial = draw_window(rng)
    n, groups, c, k = (
        int(rng.choice(options)) for options in [(1, 3), (1, 1, 3, 16), *[(1, 1, 2, 17)] * 2]
    )
    mode = str(rng.choice(MODES)) if rng.integers(2) else "zeros"
    geometry, ones = Geometry(window, groups, mode), (1,) * len(spatial)
    x, w = draw(rng, (n, groups * c, *spatial)), draw(rng, (groups * k, c, *window.size))
    tx, tw = leaf(x), leaf(w)
    convolve = getattr(F, f"conv{len(spatial)}d")
    wide = formulas.pad(x=tx, padding=window.padding, mode=mode)
    y = convolve(wide, tw, None, window.stride, 0, window.dilation, groups)
    dy, bias, dx_bias = (
        draw(rng, s) for s in (y.shape, (1, groups * k, *ones), (1, groups * c, *ones))
    )
    y.backward(leaf(dy))

    check(rng, y, Conv, x, w, None, None, ..., geometry)
    fused = (y + leaf(bias) + leaf(dy)).relu()
    check(rng, fused, Conv, x, w, bias, dy, ..., geometry, Activation("relu"))
    check(rng, tw.grad, ConvBackwardFilter, dy, x, ..., geometry)
    check(rng, tx.grad, ConvBackwardData, dy, w, None, ..., geometry)
    fused = (tx.grad + leaf(dx_bias)).tanh()
    check(rng, fused, ConvBackwardData, dy, w, dx_bias, ..., geometry, Activation("tanh"))


def test_padding_matches_numpy(rng):
    window, spatial = draw_window(rng)
    mode = str(rng.choice(MODES))
    x = draw(rng, (2, 3, *spatial))
    dy, tx = draw(rng, (2, 3, *padded(spatial, window.padding))), leaf(x)
    formulas.pad(x=tx, padding=window.padding, mode=mode).backward(leaf(dy))
    y = np.pad(x, ((0, 0), (0, 0), *window.padding), formulas.NUMPY_MODES[mode])
    check(rng, y, Pad, x, ..., window.padding, mode)
    check(rng, tx.grad, PadBackward, dy, ..., window.padding, mode)


def taps_of(window, spatial, counts):
    """For each output, its taps that meet the input, as their numbers and their cells."""
    for output in np.ndindex(counts):
        cells = np.array(list(np.ndindex(window.size))) * window.dilation
        cells += np.array(output) * window.stride - window.before
        inside = ((cells >= 0) & (cells < spatial)).all(1)
        within_padding = (cells < np.add(spatial, [after for _, after in window.padding])).all(1)
        yield output, np.flatnonzero(inside), cells[inside], within_padding.sum()


def test_max_pool_takes_the_last_nan_or_the_first_of_the_largest(rng):
    window, spatial = draw_window(rng, wide_padding=False)
    counts = window.outputs(spatial, ceil_mode=bool(rng.integers(2)))
    x, dy = draw(rng, (2, 2, *spatial)), draw(rng, (2, 2, *counts))
    x[...] = x.round()
    x[1, 0][x[1, 0] < 2], x[1, 1][x[1, 1] < -1] = -np.inf, np.nan
    y, won, dx = np.full(dy.shape, -np.inf), np.zeros(dy.shape, int), np.zeros(x.shape)
    for output, numbers, cells, _ in taps_of(window, spatial, counts):
        for plane in np.ndindex(2, 2) if len(numbers) else ():
            values = x[plane][tuple(cells.T)]
            i = max(np.flatnonzero(np.isnan(values)), default=values.argmax())
            y[plane + output], won[plane + output] = values[i], numbers[i]
            dx[plane + tuple(cells[i])] += dy[plane + output]

    taps = np.full(dy.shape, 255, pool.tap_dtype(window))
    check(rng, y, pool.MaxPool, x, ..., None, window)
    check(rng, y, pool.MaxPool, x, ..., taps, window)
    np.testing.assert_array_equal(taps, won)
    check(rng, dx, pool.MaxPoolBackward, dy, taps, ..., window)


def test_avg_pool_follows_its_definition(rng):
    window, spatial = draw_window(rng, dilated=False, wide_padding=False)
    ceil_mode, count_padding = rng.integers(2, size=2).astype(bool).tolist()
    counts = window.outputs(spatial, ceil_mode)
    x, dy = draw(rng, (2, 3, *spatial)), draw(rng, (2, 3, *counts))
    y, dx = np.zeros(dy.shape), np.zeros(x.shape)
    for output, _, cells, with_padding in taps_of(window, spatial, counts):
        divisor = with_padding if count_padding else len(cells)
        y[(..., *output)] = x[(..., *cells.T)].sum(-1) / divisor
        dx[(..., *cells.T)] += dy[(..., *output, None)] / divisor
    check(rng, y, pool.AvgPool, x, ..., window, count_padding)
    check(rng, dx, pool.AvgPoolBackward, dy, ..., window, count_padding)


def test_sums_and_softmax_match_scipy_over_any_axes(rng):
    shape = tuple(rng.integers(1, 9, rng.integers(1, 5)).tolist())
    axes = tuple(sorted(set(rng.integers(len(shape), size=2).tolist())))
    x, dy, log = draw(rng, shape), draw(rng, shape), bool(rng.integers(2))
    check(rng, x.sum(axes, keepdims=True), Reduce, x, ...)

    x += 1000
    y = (scipy.special.log_softmax if log else scipy.special.softmax)(x, axes)
    tx = leaf(x)
    ty = tx - tx.logsumexp(axes, keepdim=True)
    (ty if log else ty.exp()).backward(leaf(dy))
    check(rng, y, Softmax, x, ..., axes, log)
    check(rng, tx.grad, SoftmaxBackward, dy, y, ..., axes, log)
    prepare(Softmax, x, x, axes, log)()
    np.testing.assert_allclose(x, y, atol=1e-12)


def test_elementwise_problems_broadcast_at_any_rank(rng):
    shape = tuple(rng.integers(1, 7, rng.integers(5)).tolist())
    x, bias = draw(rng, shape), draw(rng, tuple(n if rng.integers(2) else 1 for n in shape))
    check(rng, np.full(shape, 2.5), Fill, ..., 2.5)
    check(rng, np.broadcast_to(bias, shape), Copy, bias, ...)
    check(rng, np.tanh(bias + x + x), activating, bias, x, x, ..., Activation("tanh"))
    check(rng, bias * (x > 0), sloping, bias, x, ..., Activation("relu"))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", KINDS)
def test_activations_match_pytorch_to_rounding(kind, dtype):
    activation = Activation(kind, 1.5 if KINDS[kind] else 0.0)
    x = np.r_[np.linspace(-12, 12, 4001), -1e4, 1e4, -1e30, 1e30, 0, 1.5, np.nan].astype(dtype)
    tx = leaf(x.astype(np.float64))
    expected = formulas.activation(tx, kind, activation.coef)
    expected.sum().backward()
    y, dx, bound = np.empty_like(x), np.empty_like(x), 8 * np.finfo(dtype).eps
    prepare(activating, x, None, None, y, activation)()
    z = x if activation.needs_input else y
    prepare(sloping, np.ones_like(x), z, dx, activation)()
    np.testing.assert_allclose(y, expected.detach(), rtol=bound, atol=bound)
    np.testing.assert_allclose(dx[:-1], tx.grad[:-1], rtol=bound, atol=4 * bound)


def test_a_dropped_gradient_is_exactly_zero():
    dx = np.empty(3)
    y = np.array([0, 1, np.nan])
    prepare(sloping, np.array([np.inf, np.inf, 2]), y, dx, Activation("relu"))()
    assert dx.tolist() == [0, np.inf, 2]


@pytest.mark.parametrize(("dtype", "reach"), [(np.float32, 12), (np.float64, 37)])
def test_the_normal_tail_keeps_its_relative_accuracy(dtype, reach):
    x = np.linspace(-reach, reach, 20001).astype(dtype)
    expected = np.array([math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()])
    # Rounding x alone moves the tail by x**2 roundings.
    bound = (8 + np.minimum(x, 0) ** 2) * np.finfo(dtype).eps
    assert (abs(gaussian.normal_cdf(x) / expected - 1) < bound).all()


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_sixteen_bit_data_is_rounded_once(dtype):
    rng = np.random.default_rng(0)
    x, w, bias, y = (
        rng.integers(-60, 60, shape).astype(dtype)
        for shape in [(2, 40, 9), (3, 40, 3), (1, 3, 1), (2, 3, 7)]
    )
    exact = F.conv1d(*(torch.tensor(a.astype(np.float64)) for a in (x, w, bias.ravel()))).numpy()
    expected = (0.25 * exact + 3 * y.astype(np.float64)).astype(dtype)
    geometry = Geometry(Window((3,), (1,), (1,), ((0, 0),)))
    prepare(Conv, x, w, bias, None, y, geometry, alpha=0.25, beta=3.0)()
    np.testing.assert_array_equal(y, expected)


def constant(shape, value=0.1, dtype=np.float32):
    """An input that takes no memory."""
    return np.broadcast_to(np.array(value, dtype), shape)


def window_of(size, stride=1, dilation=1, padding=0):
    return Window.parse(size, size, stride, dilation, padding)


@pytest.mark.parametrize("shape", [(1, 1, 10**7), (5 * 10**6, 2, 1), (2500, 2, 2000)])
def test_long_float32_sums_do_not_drift(shape):
    x, count = np.full(shape, 0.1, np.float32), shape[0] * shape[2]
    total = np.empty((1, shape[1], 1), np.float32)
    prepare(Reduce, x, total)()
    np.testing.assert_allclose(total, 0.1 * count, rtol=1e-5)
    ones = constant((shape[0], 1, shape[2]), 1)
    prepare(ConvBackwardFilter, ones, x, total, Geometry(window_of((1,))))()
    np.testing.assert_allclose(total, 0.1 * count, rtol=2e-5)


@pytest.mark.parametrize("shape", [(2, 4, 65536), (2, 8, 256, 256)])
def test_a_norms_sums_over_large_planes_do_not_drift(shape):
    x, scale = np.random.default_rng(0).random(shape, np.float32), np.ones(shape[1], np.float32)
    with dnn.options(engine="numpy"):
        backward = dnn.vjp(dnn.batch_norm, x, scale, scale, training=True)[1]
        dbias = backward(np.full(shape, 0.1, np.float32))["bias"]
    np.testing.assert_allclose(dbias, 0.1 * x.size / shape[1], rtol=2e-5)


def scratch(kind, *fields, dtype):
    """The most bytes that planning and a blended launch hold. Tensors come as their shapes."""

    def operand(name, field):
        if field is None or kind.__annotations__.get(name) not in (Tensor, Tensor | None):
            return field
        if name == "taps":
            return np.zeros(field, pool.tap_dtype(fields[-1]))
        return np.zeros(field, dtype) if name in kind.outputs else constant(field, dtype=dtype)

    operands = list(map(operand, signature(kind).parameters, fields))
    tracemalloc.start()
    try:
        prepare(kind, *operands, alpha=2.0, beta=1.0)()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def conv_passes(x, w, mode="zeros", groups=1, **window):
    geometry = Geometry(window_of(w[2:], **window), groups, mode)
    y = (x[0], w[0], *geometry.window.outputs(x[2:]))
    bias, gelu = (1, w[0], *[1] * len(w[2:])), Activation("gelu")
    return [
        (Conv, x, w, bias, y, y, geometry, gelu),
        (ConvBackwardData, y, w, None, x, geometry),
        (ConvBackwardFilter, y, x, w, geometry),
    ]


def pool_passes(x, size, **window):
    window = window_of(size, **window)
    y = (*x[:2], *window.outputs(x[2:]))
    return [
        (pool.MaxPool, x, y, y, window),
        (pool.MaxPoolBackward, y, y, x, window),
        (pool.AvgPool, x, y, window, False),
        (pool.AvgPoolBackward, y, x, window, False),
    ]


IMAGE, ROW = (1, 1, 3000, 3000), (1, 1, 9 * 10**6)
BIG_INPUTS = [
    *conv_passes(IMAGE, (1, 1, 2, 2), "reflect", padding=1),
    *conv_passes((1, 2, 165, 165, 165), (2, 2, 2, 2, 2), "circular", stride=2, padding=1),
    *conv_passes(IMAGE, (1, 1, 2, 2), dilation=2900),
    *conv_passes(IMAGE, (1, 1, 2, 2), stride=2900),
    *conv_passes(IMAGE, IMAGE),
    *conv_passes((1, ROW[2], 1), (1, ROW[2], 1)),
    *conv_passes((1, ROW[2], 1), (ROW[2], 1, 1), groups=ROW[2]),
    *pool_passes(IMAGE, (2, 2), stride=2),
    *pool_passes(IMAGE, IMAGE[2:]),
    (Pad, (1, 1, 5), ROW, ((0, ROW[2] - 5),), "symmetric"),
    (PadBackward, ROW, (1, 1, ROW[2] - 2), ((1, 1),), "replicate"),
    (Copy, IMAGE, IMAGE),
    (Fill, IMAGE, 1.0),
    (activating, IMAGE, IMAGE, IMAGE, IMAGE, Activation("gelu")),
    (sloping, IMAGE, IMAGE, IMAGE, Activation("swish", 1.0)),
    (Reduce, IMAGE, (1, 1, 1, 1)),
    (Softmax, ROW, ROW, (2,), True),
    (SoftmaxBackward, ROW, ROW, ROW, (2,), False),
]


@pytest.mark.parametrize("case", BIG_INPUTS, ids=lambda case: case[0].__name__)
def test_scratch_stays_below_one_widened_operand(case):
    assert scratch(*case, dtype=BFLOAT16) < 4 * ROW[2]


@pytest.mark.parametrize("case", conv_passes((2, 2100, 4, 4), (2100, 2100, 3, 3), padding=1))
def test_scratch_stays_below_256_mb_with_larger_filters(case):
    assert scratch(*case, dtype=np.float64) < 256e6


@pytest.mark.parametrize(("mode", "size"), [("linear", 7), ("cubic", 7), ("cubic", 1)])
def test_an_extreme_shrink_holds_little_more_than_its_weights(mode, size):
    x = np.linspace(1, 2, 2 * 10**6, dtype=np.float32)[None, None]
    tracemalloc.start()
    try:
        with dnn.options(engine="numpy"):
            y = dnn.resize(x, size, mode=mode, antialias=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(y[0, 0, size // 2], 1.5, rtol=1e-5)
    assert peak < 6 * x.nbytes  # a cubic has four weights for each cell


@pytest.mark.parametrize("spatial", [(1,), (3, 2)])
def test_one_tap_filters_are_matrix_products(rng, spatial):
    n, c, k = rng.integers(1, 5, 3).tolist()
    x, w, dy = draw(rng, (n, c, *spatial)), draw(rng, (k, c)), draw(rng, (n, k, *spatial))
    ones = (1,) * len(spatial)
    geometry, taps, bias = (
        Geometry(window_of(ones)),
        w.reshape(k, c, *ones),
        draw(rng, (1, k, *ones)),
    )
    y = np.maximum(np.einsum("nc...,kc->nk...", x, w) + bias + dy, 0)
    check(rng, y, Conv, x, taps, bias, dy, ..., geometry, Activation("relu"))
    check(rng, np.einsum("nk...,kc->nc...", dy, w), ConvBackwardData, dy, taps, None, ..., geometry)
    dw = np.einsum("nkp,ncp->kc", dy.reshape(n, k, -1), x.reshape(n, c, -1))
    check(rng, dw.reshape(taps.shape), ConvBackwardFilter, dy, x, ..., geometry)


def test_nan_reaches_only_the_taps_that_meet_it():
    x, dy, dw = np.ones((1, 1, 8, 8)), np.ones((1, 1, 6, 6)), np.empty((1, 1, 3, 3))
    x[0, 0, 4, 0] = np.nan
    prepare(ConvBackwardFilter, dy, x, dw, Geometry(window_of((3, 3))))()
    np.testing.assert_array_equal(dw[0, 0], [[np.nan, 36, 36]] * 3)
