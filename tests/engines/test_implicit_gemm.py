"""The matrix-product kernel for compute capability 9.0. Its geometry and rank need no GPU."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import anydnn as dnn
from anydnn.arrays.dtypes import BFLOAT16, FLOAT16
from anydnn.arrays.view import channels_last as channels_last_order
from anydnn.cuda.device import Device
from anydnn.engines.engine import Rank, Target
from anydnn.engines.kernels.conv.implicit_gemm_products import products
from anydnn.problems import conv
from anydnn.problems.activation import Activation
from anydnn.problems.problem import Tensor
from anydnn.select.routes import Search
from anydnn.settings import Options
from tests import formulas
from tests.cases import KINDS, Draw, extents, filters
from tests.reference import check, torch
from tests.samples import assert_close, assert_equal, channels_last, on, random, values

TILINGS = [f"kernels:implicit_gemm_{tile}" for tile in ("64x32", "64x64", "128x64", "128x128")]


def _drawn(seed, transposed, dtype=FLOAT16):
    """Channels-last x and w, and keywords under which every cell of the result meets a tap."""
    draw = Draw(seed)
    rank = draw.one_of(1, 2, 2, 3)
    size, stride = draw.each(rank, 1, 1, 2, 3, 4), draw.each(rank, 1, 1, 2, 3)
    dilation = draw.each(rank, 1, 1, 5)
    if transposed:
        stride = tuple(map(min, stride, size))
    reach = extents(size, dilation)
    inputs, outputs = draw.each(2, 8, 40, 64, 136)
    x = random((draw.between(1, 3), inputs, *draw.spatial(reach)), dtype)
    channels = (inputs, outputs) if transposed else (outputs, inputs)
    w = filters((*channels, *size), dtype, inputs * np.prod(size))
    keywords = {"stride": stride, "dilation": dilation, "padding": draw.padding([1] * rank)}
    if transposed:
        keywords["output_padding"] = tuple(draw.between(0, n - 1) for n in stride)
        keywords["padding"] = [(draw.between(0, n // 2), 0) for n in reach]
    return channels_last(x), channels_last(w), keywords


def _computed(product, arrays):
    """Write what `Product` says, into the arrays of its tensors' storages."""
    x, w, y = (
        t.at(arrays[t.storage].ctypes.data + t.offset) for t in (product.x, product.w, product.y)
    )
    total = np.zeros(y.shape)
    for tap in np.ndindex(w.shape[1:4]):
        cells = values(x)
        for axis, k in enumerate(tap):
            at = np.arange(y.shape[axis + 1]) * product.stride[axis]
            at += k * product.dilation[axis] + product.origin[axis]
            is_inside = (at >= 0) & (at < x.shape[axis + 1])
            cells = cells.take(at, axis + 1, mode="clip") * is_inside.reshape(-1, *[1] * (3 - axis))
        total += np.tensordot(values(w[:, *tap]), cells, (0, 0))
    y[...] = total


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_the_products_of_a_pass_add_up_to_it(seed, transposed):
    x, w, keywords = _drawn(seed, transposed)
    formula = formulas.conv_transpose if transposed else formulas.conv
    expected = formula(x=torch.tensor(values(x)), w=torch.tensor(values(w)), **keywords).numpy()
    y = channels_last(np.full(expected.shape, np.nan, FLOAT16))
    tx, tw, ty = (Tensor.empty(a.shape, a.dtype, channels_last_order(a.ndim)) for a in (x, w, y))
    shapes = ("x", "w"), x.shape, w.shape
    frozen = {k: tuple(v) if isinstance(v, list) else v for k, v in keywords.items()}
    if transposed:
        geometry, _ = conv.parse_transposed(*shapes, groups=1, **frozen)
        problem = conv.ConvBackwardData(tx, tw, None, ty, geometry)
    else:
        geometry, _ = conv.parse(*shapes, groups=1, padding_mode="zeros", **frozen)
        problem = conv.Conv(tx, tw, None, None, ty, geometry)
    for product in products(problem):
        _computed(product, {tx.storage: x, tw.storage: w, ty.storage: y})
    assert_close(y, expected)


@pytest.mark.parametrize(
    ("shape", "activation", "rank"),
    [
        ((50, 256, 512), "relu", Rank.FIRST),
        ((9000, 1024, 2048), "gelu", Rank.FIRST),
        ((9000, 1024, 2048), "relu", Rank.FIRST),
        ((9000, 1024, 2048), "identity", Rank.SECOND),
        ((700, 768, 3072), "gelu", Rank.SECOND),
        ((9000, 1024, 2048), "softplus", Rank.SECOND),
        ((9000, 1000, 2048), "gelu", Rank.FIRST),
        ((100, 4096, 8192), "gelu", Rank.SECOND),
        ((90000, 16, 96), "clipped_relu", Rank.FIRST),
        ((90000, 24, 72), "clipped_relu", Rank.LAST),
        ((50, 32, 512), "relu", Rank.FIRST),
        ((50, 8, 512), "relu", Rank.LAST),
        ((90000, 32, 512), "identity", Rank.LAST),
    ],
)
def test_it_comes_first_only_where_it_beats_cudnn(shape, activation, rank, profile):
    rows, inputs, outputs = shape
    shapes = (rows, inputs, 1), (outputs, inputs, 1), (rows, outputs, 1)
    x, w, y = (Tensor.empty(shape, FLOAT16) for shape in shapes)
    problem = conv.Conv(x, w, None, None, y, conv.PRODUCT, Activation(activation))
    routes = Search(
        problem, Target(Device.from_profile(profile), Options(engine="kernels"))
    ).routes()
    assert next(route.rank for route in routes if route.name in TILINGS) is rank


def _fused(x, w, keywords):
    """The arrays of a convolution with a bias and a residual."""
    y = formulas.conv(x=torch.tensor(values(x)), w=torch.tensor(values(w)), **keywords)
    residual = channels_last(random(y.shape, x.dtype))
    return {"x": x, "w": w, "bias": random(len(w), x.dtype), "residual": residual}


def _check(op, arrays, device, engines, **keywords):
    formula = getattr(formulas, op.__name__)
    check(op, formula, arrays, wrt=(), on=[(device, name) for name in engines], **keywords)


@pytest.mark.parametrize("seed", range(12))
def test_every_tiling_convolves(seed, hopper):
    x, w, keywords = _drawn(seed, transposed=False)
    arrays = _fused(x, w, keywords)
    arrays["residual"][0, 0, 0] = np.nan
    _check(dnn.conv, arrays, hopper, TILINGS, activation="relu", **keywords)


@pytest.mark.parametrize("seed", range(12))
def test_every_wide_tiling_takes_the_adjoint(seed, hopper):
    x, w, keywords = _drawn(seed, transposed=True, dtype=BFLOAT16)
    arrays = {"x": x, "w": w, "bias": random(w.shape[1], x.dtype)}
    _check(dnn.conv_transpose, arrays, hopper, TILINGS[1:], activation="relu", **keywords)


@pytest.mark.parametrize(("inputs", "size"), [(8, 1), (136, 1), (72, 3)])
def test_blocks_that_take_many_tiles_each(inputs, size, hopper):
    x, w = random((7, inputs, 61, 59), FLOAT16), filters((264, inputs, size, size), FLOAT16)
    arrays = _fused(channels_last(x), channels_last(w), {})
    _check(dnn.conv, arrays, hopper, TILINGS[2:], activation="relu")


def test_filters_that_outgrow_the_cache_go_in_bands(hopper):
    arrays = {"x": random((136, 2048), FLOAT16), "w": filters((4600, 2048), FLOAT16)}
    _check(dnn.dense, arrays, hopper, TILINGS[::3], activation="relu")


def test_slices_of_channels_are_read_and_written_in_place(hopper):
    def inside(a):
        return channels_last(np.concatenate([a, a, a], 1))[:, a.shape[1] : 2 * a.shape[1]]

    arrays = _fused(
        inside(random((2, 40, 9, 7), FLOAT16)), inside(filters((24, 40, 1, 1), FLOAT16)), {}
    )
    _check(dnn.conv, arrays, hopper, TILINGS, activation="relu", form=inside)


@pytest.mark.parametrize("kind", KINDS)
def test_every_activation_is_fused(kind, hopper):
    x, w = random((70, 1096), FLOAT16), filters((40, 1096), FLOAT16)
    arrays = {"x": x, "w": w, "bias": random(40, FLOAT16)}
    _check(dnn.dense, arrays, hopper, TILINGS[:1], activation=kind, coef=KINDS[kind])


@pytest.mark.parametrize("element", [FLOAT16, BFLOAT16], ids=str)
def test_gelu_of_every_number_is_within_a_rounding(element, hopper):
    z = np.arange(1 << 16, dtype=np.uint16).view(element)
    with np.errstate(invalid="ignore"):
        exact = torch.tensor(values(z))
    expected = (exact.clamp(min=-1e300) * torch.erfc(-exact / 2**0.5) / 2).numpy()
    zeros = on(hopper, np.zeros((1, 8), element), np.zeros((z.size, 8), element))
    with dnn.options(engine=TILINGS[2]):
        y = dnn.dense(*zeros, on(hopper, z), activation="gelu")
    info = ml_dtypes.finfo(element)
    least = max(float(info.smallest_subnormal), 1e-36)
    np.testing.assert_allclose(values(y)[0], expected, 0.55 * float(info.eps), least)


@pytest.mark.parametrize("engine", TILINGS)
def test_launches_that_overlap_see_the_results_before_them(engine, hopper):
    """Each result is the next filter, and takes memory that the launch before is still reading."""
    x = on(hopper, np.eye(1024, dtype=FLOAT16)[np.roll(np.arange(1024), 1)])
    start = np.abs(random((1024, 1024), FLOAT16))

    def chain(w):
        for _ in range(15):
            w = dnn.dense(x, w, activation="relu")
        return w

    expected = start
    for _ in range(15):
        expected = np.roll(expected.T, 1, axis=0)
    with dnn.options(engine=engine):
        w = on(hopper, start)
        assert_equal(chain(w), expected)
        assert_equal(dnn.capture(chain, w)(w), expected)


def test_threads_share_a_plan_on_arrays_of_their_own(hopper):
    w = on(hopper, np.eye(64, dtype=FLOAT16))
    xs = on(hopper, *np.abs(random((96, 5, 64), FLOAT16)))
    with dnn.options(engine=TILINGS[0]):
        run = dnn.plan(dnn.dense, xs[0], w, activation="relu")
    with ThreadPoolExecutor(4) as pool:
        ys = list(pool.map(run, xs, [w] * len(xs)))
    for x, y in zip(xs, ys, strict=True):
        assert_equal(y, values(x))
