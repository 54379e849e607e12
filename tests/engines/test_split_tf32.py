"""float32 on tensor cores. Its geometry and its rank need no GPU."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import anydnn as dnn
from anydnn.arrays import dtypes
from anydnn.arrays.view import channels_last as channels_last_order
from anydnn.cuda.compiler import compile_kernel
from anydnn.cuda.device import parse
from anydnn.engines.engine import Target
from anydnn.engines.kernels import launches
from anydnn.engines.kernels.conv import split_tf32, split_tf32_tiling
from anydnn.engines.kernels.conv.split_tf32_products import products
from anydnn.problems import conv
from anydnn.problems.problem import Tensor
from anydnn.select import routes
from anydnn.select.routes import Search
from anydnn.settings import Options
from tests import formulas
from tests.cases import Draw, extents, filters
from tests.reference import check, torch
from tests.samples import assert_close, assert_equal, channels_last, on, random, values
from tests.select import absent_gpu

ENGINES = ["kernels:split_tf32", "kernels:split_tf32_swapped"]
FINFO = np.finfo(np.float32)


def _drawn(seed, channels):
    """x and w of a convolution, and its geometry."""
    draw = Draw(seed)
    rank, groups = draw.one_of(1, 2, 2, 3), draw.one_of(1, 1, 1, 3)
    size, stride = draw.each(rank, 1, 1, 2, 3, 4), draw.each(rank, 1, 1, 2, 3)
    dilation = draw.each(rank, 1, 1, 2, 4 - rank)
    inputs, outputs = draw.each(2, *channels)
    x = random((draw.between(1, 3), inputs * groups, *draw.spatial(extents(size, dilation))))
    w = filters((outputs * groups, inputs, *size), np.float32)
    padding = tuple(draw.each(2, 0, 0, 1, 3) for _ in range(rank))
    return x, w, {"stride": stride, "dilation": dilation, "groups": groups, "padding": padding}


def _passes(x, w, order=None, **keywords):
    """The three problems of a convolution of these shapes, which share their tensors."""
    defaults = {"stride": 1, "padding": 0, "padding_mode": "zeros", "dilation": 1, "groups": 1}
    geometry, y = conv.parse(("x", "w"), x, w, **defaults | keywords)
    x, w, y = (Tensor.empty(shape, dtypes.FLOAT32, order) for shape in (x, w, y))
    return (
        conv.Conv(x, w, None, None, y, geometry),
        conv.ConvBackwardData(y, w, None, x, geometry),
        conv.ConvBackwardFilter(y, x, w, geometry),
    )


def _listed(index):
    """The offsets in a, b and y of each place along an index, and its mask."""
    offsets, masks = np.zeros((1, 3), int), np.zeros(1, int)
    for size, strides, border in index:
        i, taps = np.arange(size)[:, None], np.arange(border.taps)
        met = i * border.step + taps * border.dilation + border.origin
        is_set = (met < 0) | (met >= border.limit) if border.limit else taps == i
        offsets = (i[:, None] * strides[:3] + offsets).reshape(-1, 3)
        masks = ((is_set << (border.first_bit + taps)).sum(1, keepdims=True) | masks).ravel()
    return offsets, masks


def _computed(found, memory):
    """What `Products` says, given the memory of each storage."""
    y = np.full(found.y.size, np.nan)
    for item, phase in itertools.product(_listed(found.batch)[0], found.phases):
        origin, (depth, depth_masks) = item + phase.origins[:3], _listed(phase.depth)
        outer, operands = [_listed(phase.rows), _listed(phase.columns)], []
        for role, (tensor, (offsets, masks)) in enumerate(
            zip((found.a, found.b), outer, strict=True)
        ):
            at = origin[role] + offsets[:, role, None] + depth[:, role]
            is_read = masks[:, None] & depth_masks == 0
            operands.append(memory[tensor.storage][at * is_read] * is_read)
        y[origin[2] + outer[0][0][:, 2, None] + outer[1][0][:, 2]] = operands[0] @ operands[1].T
    return y.reshape(found.y.shape)


@pytest.mark.parametrize("seed", range(12))
def test_the_products_of_each_pass_add_up_to_it(seed):
    x, w, keywords = _drawn(seed, channels=(1, 2, 3))
    tx, tw = (torch.tensor(values(a), requires_grad=True) for a in (x, w))
    y = formulas.conv(x=tx, w=tw, **keywords)
    dy = random(y.shape)
    results = [y.detach(), *torch.autograd.grad(y, (tx, tw), torch.tensor(values(dy)))]
    passes = _passes(x.shape, w.shape, **keywords)
    memory = {
        t.storage: values(a).ravel() for t, a in zip(passes[0].roles, (x, w, dy), strict=True)
    }
    for problem, expected in zip(passes, results, strict=True):
        for found in products(problem).ordered, products(problem).swapped.ordered:
            assert_close(_computed(found, memory), expected)


def _is_taken(problem, card, **options):
    device = absent_gpu.described(card) if isinstance(card, str) else card
    route = next(Search(problem, Target(device, Options(**options))).routes())
    return route.name in ENGINES


@pytest.mark.parametrize("order", [None, channels_last_order(4)])
@pytest.mark.parametrize(
    ("x", "w", "is_taken"),
    [
        ((24, 96, 40, 40), (160, 96, 3, 3), True),
        ((24, 700, 20, 20), (900, 700, 1, 1), True),
        ((24, 4, 90, 90), (4, 4, 3, 3), False),
        ((1, 70, 4, 4), (70, 70, 1, 1), False),
    ],
)
def test_it_comes_first_for_layers_that_arithmetic_bounds(x, w, is_taken, order, cudnn_library):
    assert [_is_taken(problem, "h100") for problem in _passes(x, w, order)] == [is_taken] * 3


def test_it_needs_fast_tensor_cores_and_long_sums(cudnn_library):
    long, short = (_passes((64, n, 40, 40), (256, n, 1, 1))[0] for n in (512, 24))
    assert _is_taken(long, "h100")
    assert _is_taken(long, "a100")
    assert not _is_taken(short, "h100")
    assert not _is_taken(long, "h100", tf32=True)
    assert not _is_taken(long, "l4")
    assert not _is_taken(long, replace(absent_gpu.described("h100"), model="NVIDIA H20-3e"))


def test_the_kernels_compile_for_an_a100(monkeypatch, cudnn_library):
    monkeypatch.setattr(
        launches, "compile_kernel", lambda *a: asked.append(a) or compile_kernel(*a)
    )
    asked, target = [], Target(absent_gpu.described("a100"), Options())
    search = Search(_passes((1, 8192, 200), (32, 8192, 1))[0], target)
    assert search.build(next(search.named(ENGINES[0])))
    assert [capability for *_, capability in asked] == [80] * 3


@pytest.fixture
def capable(gpu, monkeypatch, no_plans):
    """A GPU on which it is offered however small or unsuited the problem is."""
    if parse(gpu).capability not in split_tf32_tiling.CARDS:
        pytest.skip("needs compute capability 8.0 or 9.0")
    for name, value in {"_LEAST_DEPTH": 0, "_LEAST_PRODUCTS": 0, "_HOPELESS": np.inf}.items():
        monkeypatch.setattr(split_tf32, name, value)
    return gpu


@pytest.fixture(params=["own", "a100"])
def either(request, capable, monkeypatch):
    """The GPU with its own instructions, and with those of an A100."""
    if request.param == "a100":
        monkeypatch.setitem(split_tf32_tiling.CARDS, 90, split_tf32_tiling.CARDS[80])
        monkeypatch.setattr(routes, "_built", {})
    return capable


def _check(op, arrays, device, **keywords):
    targets = [(device, name) for name in ENGINES]
    check(op, getattr(formulas, op.__name__), arrays, on=targets, **keywords)


def _dense(device, x, w, engine=ENGINES[0]):
    with dnn.options(engine=engine):
        return dnn.dense(*on(device, x, w))


@pytest.mark.parametrize("seed", range(6))
def test_every_pass_in_any_memory_order(seed, capable):
    x, w, geometry = _drawn(seed, channels=(3, 8, 37, 64, 90, 136))
    arrays, keywords = Draw(seed).placed({"x": x, "w": w}, has_layout=False)
    _check_passes(arrays, capable, **geometry, **keywords)


def _check_passes(arrays, device, **keywords):
    """Each by itself, since a forced candidate does not reach a backward pass."""
    x, w = arrays["x"], arrays["w"]
    geometry = {name: value for name, value in keywords.items() if name not in ("blend", "form")}
    y = formulas.conv(x=torch.tensor(values(x)), w=torch.tensor(values(w)), **geometry)
    dy = random(y.shape) if x.flags.c_contiguous else channels_last(random(y.shape))
    targets = {"on": [(device, name) for name in ENGINES], "wrt": (), **keywords}
    data, weights = (formulas.adjoint(formulas.conv, name) for name in "xw")
    check(dnn.conv, formulas.conv, arrays, **targets)
    check(dnn.conv_backward_data, data, {"dy": dy, "w": w}, x_shape=x.shape, **targets)
    check(dnn.conv_backward_filter, weights, {"dy": dy, "x": x}, w_shape=w.shape, **targets)


@pytest.mark.parametrize("shape", [(1, 5, 3), (7, 61, 59)], ids=["in parts", "many tiles a block"])
def test_the_epilogue_is_fused(shape, either):
    batch, *sides = shape
    x, w = random((batch, 24, *sides)), filters((52, 24, 3, 3), np.float32)
    residual = random((batch, 52, *sides))
    residual[0, 0, 0] = np.nan
    arrays = {"x": x, "w": w, "bias": random(52), "residual": residual}
    arrays = {name: channels_last(a) for name, a in arrays.items()}
    _check(dnn.conv, arrays, either, wrt=(), padding=1, activation="relu")


def test_cells_that_no_tap_reaches_get_the_bias(capable):
    arrays = {
        "x": random((2, 40, 5, 4)),
        "w": filters((40, 9, 2, 1), np.float32),
        "bias": random(9),
    }
    _check(dnn.conv_transpose, arrays, capable, wrt=(), stride=3)


def test_batches_of_matrices_broadcast(capable):
    a, b = random((2, 3, 131, 70)), filters((3, 45, 70), np.float32, 70).swapaxes(1, 2)
    targets = [(capable, name) for name in ENGINES]
    check(dnn.matmul, lambda a, b: a @ b, {"a": a, "b": b}, wrt=(), on=targets)


DATA = {
    "normal": random,
    "positive": lambda shape: np.abs(random(shape)),
    "wide": lambda shape: random(shape) * np.exp(random(shape, scale=3)),
    "wide and positive": lambda shape: np.exp(random(shape, scale=3)),
    "tiny": lambda shape: random(shape, scale=1e-18),
}


@pytest.mark.parametrize("depth", [32, 2048])
def test_the_error_is_within_twice_that_of_plain_float32(depth, either):
    for name, data in DATA.items():
        x, w = data((256, depth)), data((256, depth))
        exact, scale = values(x) @ values(w).T, np.abs(values(x)) @ np.abs(values(w)).T
        ours, plain = (
            np.linalg.norm((values(_dense(either, x, w, engine)) - exact) / scale)
            for engine in (ENGINES[0], "cudnn")
        )
        assert ours < 2 * plain, name


@pytest.mark.parametrize("engine", ENGINES)
def test_products_of_extreme_numbers_are_those_of_float32(engine, either):
    numbers = [0, 1, 0.1, 3e-20, 1e30, 1.2345678e-37, FINFO.max, np.inf, np.nan]
    x = np.zeros((2 * len(numbers), 64), np.float32)
    x[:, 37] = [*numbers, *np.negative(numbers)]
    x.view(np.uint32)[-1, 37] = 0x7F800001  # TF32 would cut this NaN down to inf
    with np.errstate(all="ignore"):
        expected = np.outer(x[:, 37], x[:, 37])
    actual = dnn.to_numpy(_dense(either, x, x, engine))
    np.testing.assert_allclose(actual, expected, 4 * FINFO.eps, 2 * FINFO.smallest_subnormal)


def test_sums_of_integers_are_exact(either):
    x, w = np.rint(random((200, 520), scale=3000)), np.rint(random((256, 520), scale=5))
    assert_equal(_dense(either, x, w), values(x) @ values(w).T)
    assert_equal(_dense(either, w, x), values(w) @ values(x).T)


def test_launches_that_overlap_see_the_results_before_them(capable):
    """Each takes the workspace that the one before is still reading, and gives the same bits."""
    x, w = on(capable, random((256, 256)), filters((256, 256), np.float32))

    def chain(x, wait=lambda y: y):
        for _ in range(12):
            x = wait(dnn.dense(w, x))
        return x

    with dnn.options(engine=ENGINES[0]):
        expected = values(chain(x, lambda y: on(capable, dnn.to_numpy(y))))
        assert_equal(chain(x), expected)
        assert_equal(dnn.capture(chain, x)(x), expected)
