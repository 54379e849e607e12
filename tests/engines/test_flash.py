"""Flash attention's kernels: the ways of other cards, divided sums, and what a new length costs."""

import numpy as np
import pytest

import anydnn as dnn
from anydnn.arrays.dtypes import BFLOAT16, FLOAT16
from anydnn.cuda.device import parse
from anydnn.engines.engine import Kernel
from anydnn.engines.kernels import launches
from anydnn.engines.kernels.attention import flash, flash_launches, rivals
from anydnn.engines.kernels.attention.flash_tiling import Work
from anydnn.select import choice
from tests.ops.test_attention import formula, masking, operands, unrounded
from tests.reference import check, torch
from tests.samples import assert_close, on, random, values
from tests.select.absent_gpu import described
from tools import op_table

# The dtype, the sizes, the mask's shape and dtype, and the keywords.
CASES = {
    "causal": (BFLOAT16, {"lengths": (333, 333), "widths": (64, 64)}, None, {"causal": True}),
    "grouped": (FLOAT16, {"heads": (4, 1), "lengths": (200, 131), "widths": (128, 128)}, None, {}),
    "odd-widths": (FLOAT16, {"lengths": (150, 190), "widths": (76, 110)}, ((1, 190), bool), {}),
    "widest": (BFLOAT16, {"lengths": (140, 150), "widths": (256, 256)}, None, {"causal": "end"}),
    "bias": (BFLOAT16, {"batch": 9, "lengths": (49, 49)}, ((2, 49, 49), BFLOAT16), {}),
    "decoding": (
        FLOAT16,
        {"batch": 3, "heads": (8, 2), "lengths": (1, 1500)},
        ((3, 8, 1, 1500), np.float32),
        {"causal": "end", "lengths": [1500, 1, 777], "window": 1000},
    ),
    "few-keys": (FLOAT16, {"batch": 1, "lengths": (1500, 7), "widths": (40, 40)}, None, {}),
    "float32": (
        np.float32,
        {"lengths": (130, 256), "widths": (256, 48)},
        ((2, 2, 130, 256), np.float32),
        {"causal": "end", "window": 90},
    ),
}


@pytest.fixture
def flashing(ampere, no_plans):
    return [(ampere, "kernels")]


def _arrays(case):
    dtype, sizes, mask, keywords = CASES[case]
    return operands(dtype, **sizes) | ({"mask": masking(*mask)} if mask else {}), keywords


@pytest.mark.parametrize("card", ["own", "a100", "l4", "t4"])
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_in_each_cards_way(case, card, ampere, flashing, monkeypatch):
    arrays, keywords = _arrays(case)
    if card != "own":
        own, other = parse(ampere), described(card)
        if other.shared_memory > own.shared_memory:
            pytest.skip("needs more shared memory")
        monkeypatch.setattr(flash_launches, "Work", lambda role, _, *rest: Work(role, other, *rest))
    if card == "t4":
        arrays = {name: a if a.dtype == bool else a.astype(FLOAT16) for name, a in arrays.items()}
    check(dnn.attention, formula, arrays, **keywords, on=flashing)


@pytest.mark.parametrize("case", ["decoding", "few-keys", "bias"])
def test_without_a_workspace_no_sum_is_divided(case, flashing):
    arrays, keywords = _arrays(case)
    for limit in None, 0:
        with dnn.options(workspace_limit=limit):
            check(dnn.attention, formula, arrays, **keywords, on=flashing)


@pytest.mark.parametrize("shape", [(2, 1, 1, 72), (1, 2, 1, 72), (72,), (2, 2, 140, 72)], ids=str)
def test_the_gradient_of_a_mask_alone(shape, flashing):
    arrays = operands(FLOAT16, lengths=(140, 72)) | {"mask": random(shape, np.float32)}
    for limit in None, 0:
        with dnn.options(workspace_limit=limit):
            check(dnn.attention, formula, arrays, wrt=("mask",), on=flashing)
    arrays["mask"] = np.broadcast_to(arrays["mask"], (2, 2, 140, 72))
    check(dnn.attention, formula, arrays, wrt=("mask",), on=flashing)


def test_a_mask_of_one_column_has_no_gradient(ampere, flashing):
    q, k, v, mask = on(ampere, *operands(FLOAT16).values(), random((40, 1), FLOAT16))
    _, backward = dnn.vjp(dnn.attention, q, k, v, mask=mask)
    assert not values(backward(q)["mask"]).any()


@pytest.mark.parametrize(("queries", "widths"), [(150, (512, 512)), (1, (576, 328))], ids=str)
def test_wider_heads_without_gradients(queries, widths, ampere, flashing):
    arrays = operands(FLOAT16, heads=(4, 1), lengths=(queries, 1100), widths=widths)
    check(dnn.attention, formula, arrays, causal="end", wrt=(), on=flashing)
    assert "flash" in dnn.plan(dnn.attention, *on(ampere, *arrays.values())).engine


def test_small_weights_add_up_beside_one_that_dwarfs_them(flashing):
    arrays = operands(np.float32, 1, (1, 1), (40, 16384))
    arrays["q"][...], arrays["k"][..., 0, :] = 0.01 * arrays["q"] + 1, 17 / 4
    arrays["k"][..., 1:, :] *= 0.01
    with dnn.options(workspace_limit=0):
        check(dnn.attention, formula, arrays, wrt=(), on=flashing)


def test_parts_of_the_keys_may_have_peaks_far_apart(flashing):
    arrays = operands(np.float32, 3, lengths=(2, 1000))
    mask = arrays["mask"] = random((3, 1, 2, 1000))
    mask[0, ..., :700] = mask[1] = mask[2, ..., 100:] = -1e9
    check(dnn.attention, unrounded, arrays, on=flashing)


@pytest.mark.parametrize("data", ["normal", "positive", "wide"])
def test_float32_is_as_accurate_as_on_the_plain_cores(data, ampere, flashing, monkeypatch):
    arrays = operands(np.float32, 1, lengths=(300, 3000), widths=(128, 128))
    if data == "positive":
        arrays = {name: np.abs(a) for name, a in arrays.items()}
    if data == "wide":
        arrays["v"] *= np.exp(3 * random(arrays["v"].shape))
    dy = np.abs(random(arrays["q"].shape))
    exact = [torch.tensor(values(a), requires_grad=True) for a in arrays.values()]
    y = formula(*exact)
    expected = [y.detach(), *torch.autograd.grad(y, exact, torch.tensor(values(dy)))]

    def errors():
        dnn.cache.clear()
        y, backward = dnn.vjp(dnn.attention, *on(ampere, *arrays.values()))
        found = y, *backward(on(ampere, dy)).values()
        pairs = zip(found, expected, strict=True)
        return np.array([np.linalg.norm(values(a) - b.numpy()) for a, b in pairs])

    split = errors()
    monkeypatch.setattr(flash, "suits", lambda *_: False)
    plain = errors()
    assert (split != plain).all()
    assert (split < 2 * plain).all(), split / plain


def test_tf32_takes_one_product(ampere, flashing):
    arrays = operands(np.float32, lengths=(100, 100), widths=(64, 64))
    exact = values(dnn.attention(*on(ampere, *arrays.values())))
    with dnn.options(tf32=True):
        rounded = values(dnn.attention(*on(ampere, *arrays.values())))
    assert np.abs(rounded - exact).max() > 1e-5
    assert_close(rounded.astype(FLOAT16), exact)


def _plan(device, dtype, queries, keys, width, mask=None, **keywords):
    """The kernels of both passes, as they would be compiled."""
    q, k = (
        op_table.placeholder((2, 4, n, width), np.dtype(dtype), device) for n in (queries, keys)
    )
    mask = mask and op_table.placeholder((1, 4, queries, keys), np.dtype(mask), device)
    with dnn.options(engine="kernels"):
        for trace in op_table.traces((dnn.attention, [q, k, k], {"mask": mask} | keywords)):
            choice.steps(trace.tasks, device)


@pytest.mark.parametrize(
    ("card", "dtype"), [("t4", FLOAT16), ("l4", np.float32), ("h100", FLOAT16)], ids=str
)
@pytest.mark.cpu
def test_the_largest_tiles_fit_shared_memory(card, dtype, nvrtc, monkeypatch):
    """Each kernel asserts that the size it is launched with is enough."""
    sizes, launcher = [], launches._launcher
    monkeypatch.setattr(launches, "_launcher", lambda *a: sizes.append(a[0].shared) or launcher(*a))
    _plan(described(card), dtype, 300, 300, 256, np.float32)
    assert 32 << 10 < max(sizes) <= {"t4": 64, "l4": 99, "h100": 227}[card] << 10


def test_a_new_length_compiles_nothing(monkeypatch):
    kernels = set()
    monkeypatch.setattr(
        launches,
        "_launcher",
        lambda step, *_: kernels.add((step.kernel, *step.template)) or Kernel(None),
    )
    device = described("h100")
    for queries, keys in (1, 5000), (3000, 70), (3000, 3000):
        _plan(device, FLOAT16, queries, keys, 64, causal="end")
    known = set(kernels)
    for queries, keys in (1, 2), (1, 777), (5, 40000), (129, 129), (1000, 17), (8191, 8193):
        _plan(device, FLOAT16, queries, keys, 64, causal="end")
    assert kernels == known


def test_cudnn_gets_only_the_first_sizes_of_a_layer(ampere, monkeypatch):
    def engine(length, **keywords):
        x = on(ampere, random((8, 2, length, 64), FLOAT16))
        return dnn.plan(dnn.attention, x, x, x, **keywords).engine.partition(":")[0]

    monkeypatch.setattr(rivals, "_first_sizes", {})
    monkeypatch.setattr(rivals, "_FEW_SIZES", 2)
    assert [engine(100), engine(600, lengths=[9] * 8)] == ["kernels"] * 2
    assert [engine(600), engine(601), engine(602)] == ["cudnn", "cudnn", "kernels"]
    dnn.cache.clear()
    assert [engine(602), engine(600)] == ["kernels", "cudnn"]
    with dnn.options(deterministic=True):
        assert engine(600) == "kernels"
    x = on(ampere, random((8, 2, 603, 64), FLOAT16))
    monkeypatch.setattr(flash, "_build", lambda *_: pytest.fail("cuDNN should have it"))
    dnn.capture(lambda x: dnn.attention(x, x, x), x)
