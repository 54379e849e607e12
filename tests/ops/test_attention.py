import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings

import anydnn as dnn
from anydnn.arrays.dtypes import BFLOAT16, FLOAT16
from anydnn.engines.cudnn import attention as cudnn_attention
from anydnn.engines.kernels.attention.flash import backward_afresh
from anydnn.engines.numpy import attention as numpy_engine
from anydnn.problems.attention import AttentionBackward
from tests.cases import IS_BRIEF, draws
from tests.reference import check, sight, torch
from tests.samples import DTYPES, assert_close, assert_equal, on, random, values

QKV = ("q", "k", "v")


def formula(q, k, v, mask=None, scale=None, **hiding):
    seen = sight(q, k, **hiding)
    if mask is not None:
        seen = mask & seen if mask.dtype == torch.bool else torch.where(seen, mask, -math.inf)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, seen, scale=scale, enable_gqa=True
        )


def operands(dtype, batch=2, heads=(2, 2), lengths=(40, 72), widths=(16, 16)):
    return {
        "q": random((batch, heads[0], lengths[0], widths[0]), dtype),
        "k": random((batch, heads[1], lengths[1], widths[0]), dtype),
        "v": random((batch, heads[1], lengths[1], widths[1]), dtype),
    }


def masking(shape, dtype):
    """Hides about a third of the keys."""
    hidden = random(shape) < -0.5
    return ~hidden if dtype is bool else np.where(hidden, -np.inf, random(shape)).astype(dtype)


def heads_inside(a):
    """As a projection leaves it: (B, L, H, D) in memory."""
    return a.swapaxes(1, 2).copy().swapaxes(1, 2)


@pytest.fixture
def fused(gpu, monkeypatch):
    """For `check`: cuDNN has to take both passes."""
    monkeypatch.setattr(cudnn_attention, "backward_afresh", None)
    try:
        with dnn.options(engine="cudnn"):
            dnn.plan(dnn.attention, *on(gpu, *operands(FLOAT16).values()))
    except dnn.UnsupportedError as error:
        if "compute capability" not in str(error):
            raise
        pytest.skip("needs a GPU with fused attention")
    return [(gpu, "cudnn")]


def ours(device):
    return [(device, "numpy" if device == "cpu" else "kernels")]


@settings(max_examples=5 if IS_BRIEF else 10)
@given(draw=draws())
def test_any_shape_mask_and_form(dtype, device, draw):
    batch, heads = draw.between(1, 2), draw.one_of((1, 1), (2, 2), (3, 1), (4, 2))
    lengths, widths = draw.each(2, 1, 7, 64, 70, 131), draw.each(2, 3, 8, 20, 36)
    arrays = operands(dtype, batch, heads, lengths, widths)
    if kind := draw.one_of(None, "bool", "own", "own"):
        shape = [draw.one_of(1, n, n) for n in (batch, heads[0], *lengths)][draw.between(0, 3) :]
        arrays["mask"] = masking(shape, bool if kind == "bool" else dtype)
    arrays, keywords = draw.placed(arrays, has_layout=False)
    keywords.pop("blend")
    causal = draw.one_of(False, True) and not lengths[0] == 1 < lengths[1]
    causal = draw.one_of(causal, causal, "end")
    keywords |= {"causal": causal, "scale": draw.one_of(None, 0.2, -0.1)}
    keywords["window"] = draw.one_of(None, 5, 65) if causal else None
    keywords["lengths"] = draw.one_of(None, [lengths[1], draw.between(0, lengths[1])][-batch:])
    # Where these are zero in exact arithmetic, their rounding has no scale to be judged by.
    hiding = {name: keywords[name] for name in ("causal", "lengths", "window")}
    is_flat = sight(arrays["q"], arrays["k"], **hiding).sum(3).max() <= 1
    is_shift = "mask" in arrays and arrays["mask"].shape[-1] == 1
    wrt = ("v",) if is_flat else QKV if is_shift else None
    check(dnn.attention, formula, arrays, wrt=wrt, on=ours(device), **keywords)


@pytest.mark.parametrize("widths", [(72, 128), (200, 130)], ids=str)
def test_wide_heads(widths, device):
    arrays = operands(np.float32, 1, (2, 1), (70, 66), widths)
    check(dnn.attention, formula, arrays, causal=True, on=ours(device))


@pytest.mark.parametrize("mask", [(5, 1, 1, 90), (4, 70, 90), (70, 90)], ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_many_tiles_on_the_cpu(mask, causal, monkeypatch):
    monkeypatch.setattr(numpy_engine, "budget", lambda scale=1: 1500)
    monkeypatch.setattr(numpy_engine, "_LEAST", (1, 1, 1, 16, 32))
    arrays = operands(np.float64, 5, (4, 2), (70, 90), (5, 3)) | {"mask": masking(mask, float)}
    check(dnn.attention, formula, arrays, causal=causal, on=ours("cpu"))


HIDING = {
    "lengths": {"lengths": [90, 0, 33, 1, 64]},
    "lengths-causal": {"lengths": [17, 90, 71, 0, 2], "causal": True},
    "end": {"causal": "end"},
    "end-lengths": {"lengths": [90, 69, 70, 0, 5], "causal": "end"},
    "window": {"causal": True, "window": 19},
    "window-lengths": {"lengths": [90, 3, 40, 0, 65], "causal": True, "window": 2},
    "window-end": {"lengths": [89, 12, 71, 0, 90], "causal": "end", "window": 33},
}


@pytest.mark.parametrize("case", HIDING)
@pytest.mark.parametrize("mask", [None, (5, 1, 1, 90), (4, 70, 90)], ids=str)
def test_hidden_tiles_on_the_cpu(case, mask, monkeypatch):
    monkeypatch.setattr(numpy_engine, "budget", lambda scale=1: 1500)
    monkeypatch.setattr(numpy_engine, "_LEAST", (1, 1, 1, 16, 32))
    arrays = operands(np.float64, 5, (4, 2), (70, 90), (5, 3))
    arrays |= {"mask": masking(mask, float)} if mask else {}
    check(dnn.attention, formula, arrays, **HIDING[case], on=ours("cpu"))


@pytest.mark.parametrize("case", HIDING)
def test_lengths_causality_and_windows(case, device):
    dtype = DTYPES[list(HIDING).index(case) % len(DTYPES)]
    arrays = operands(dtype, 5, (2, 1), (70, 90), (8, 8))
    check(dnn.attention, formula, arrays, **HIDING[case], on=[(device, None)])


FUSED = {
    "plain": (FLOAT16, {"lengths": (128, 256), "widths": (64, 64)}, False),
    "causal": (BFLOAT16, {"lengths": (200, 200), "widths": (128, 128)}, True),
    "more-queries": (FLOAT16, {"lengths": (150, 64), "heads": (6, 2)}, True),
    "one-key-head": (BFLOAT16, {"lengths": (50, 77), "heads": (4, 1)}, False),
    "more-keys": (BFLOAT16, {"lengths": (33, 77), "widths": (72, 40)}, True),
}
MASKED = {
    "causal": (FLOAT16, {"lengths": (77, 77)}, ((77, 77), bool), True),
    "additive": (FLOAT16, {"batch": 1}, ((2, 40, 72), FLOAT16), False),
    "float32": (BFLOAT16, {}, ((2, 1, 40, 72), np.float32), False),
}


@pytest.mark.parametrize("case", FUSED)
def test_the_fused_kernel(case, fused):
    dtype, sizes, causal = FUSED[case]
    check(dnn.attention, formula, operands(dtype, **sizes), causal=causal, on=fused)


@pytest.mark.parametrize("case", MASKED)
def test_masks_of_16_bit_data(case, device):
    dtype, sizes, mask, causal = MASKED[case]
    arrays = operands(dtype, **sizes) | {"mask": masking(*mask)}
    check(dnn.attention, formula, arrays, causal=causal, on=[(device, None)])


def test_the_fused_kernel_reads_the_slices_of_one_projection_in_place(fused):
    q, k, v = random((2, 72, 3, 4, 32), FLOAT16).transpose(2, 0, 3, 1, 4)
    check(dnn.attention, formula, {"q": q, "k": k, "v": v}, on=fused, form=np.ascontiguousarray)
    assert "+" not in dnn.plan(dnn.attention, *on(fused[0][0], q, k, v)).engine


@pytest.mark.parametrize(("heads", "rows"), [((4, 1), 1), ((4, 1), 50), ((4, 4), 1)], ids=str)
def test_one_key_head_or_one_row_of_mask_for_all(heads, rows, device):
    arrays = operands(BFLOAT16, heads=heads, lengths=(50, 77))
    arrays["mask"] = masking((2, 1, rows, 77), bool)
    check(dnn.attention, formula, arrays, on=[(device, None)])


def test_what_cudnn_declines_still_runs(gpu):
    arrays, unforced = operands(FLOAT16), [(gpu, None)]
    check(dnn.attention, formula, arrays | {"mask": random((40, 72), FLOAT16)}, on=unforced)
    check(dnn.attention, formula, operands(FLOAT16, lengths=(1, 72)), on=unforced)
    with dnn.options(workspace_limit=0):
        check(dnn.attention, formula, arrays, on=unforced)


def test_deterministic_gradients_repeat_their_bits(gpu):
    q, k, v = on(gpu, *operands(FLOAT16, 1, lengths=(70, 400)).values())
    with dnn.options(deterministic=True):
        runs = [dnn.vjp(dnn.attention, q, k, v)[1](q) for _ in range(4)]
    assert len({b"".join(dnn.to_numpy(d).tobytes() for d in run.values()) for run in runs}) == 1


@pytest.mark.parametrize("kind", [bool, FLOAT16])
def test_a_query_that_sees_nothing_gives_zeros(kind, anywhere):
    arrays = operands(FLOAT16) | {"mask": masking((2, 1, 40, 72), kind)}
    arrays["mask"][0, :, 3] = arrays["mask"][1] = False if kind is bool else -np.inf
    engine = dnn.settings.current().engine
    check(dnn.attention, formula, arrays, wrt=QKV, on=[(anywhere, engine)])
    q, k, v, mask = on(anywhere, *arrays.values())
    assert not values(dnn.attention(q, k, v, mask=mask))[1].any()


@pytest.mark.parametrize("queries", [1, 40])
def test_a_boolean_mask_hides_even_a_score_of_nan(queries, dtype, device):
    q, k, v = operands(dtype, lengths=(queries, 72)).values()
    mask = masking((2, 1, queries, 72), bool)
    mask[0, :, 0] = mask[..., 9] = False
    expected = values(dnn.attention(*on(device, q, k, v), mask=on(device, mask)))
    q[0, :, 0] = k[:, :, 9] = np.nan
    assert_equal(dnn.attention(*on(device, q, k, v), mask=on(device, mask)), expected)


def unrounded(q, k, v, mask, **hiding):
    """PyTorch would lose the scores in the rounding of a huge mask, even in float64."""
    mask = torch.where(sight(q, k, **hiding), mask, -math.inf)
    return formula(q, k, v, mask - mask.amax(-1, keepdim=True).detach())


@pytest.mark.parametrize(
    ("dtype", "kind", "rows", "causal"),
    [
        (FLOAT16, FLOAT16, 300, True),
        (FLOAT16, np.float32, 300, False),
        (BFLOAT16, BFLOAT16, 1, True),
        (np.float32, np.float32, 1, False),
    ],
)
def test_rows_of_huge_negative_numbers(dtype, kind, rows, causal, device):
    """Padding on the left hides whole tiles of keys, and all that early causal queries see."""
    arrays, lowest = operands(dtype, 3, lengths=(300, 300)), float(ml_dtypes.finfo(kind).min)
    for hidden in {lowest, max(lowest, -1e9), max(lowest, -1e30), -1e4}:
        mask = arrays["mask"] = random((3, 1, rows, 300), kind)
        mask[0, ..., :270] = mask[1, :, ::7] = hidden
        on = [*ours(device), (device, None)]
        check(dnn.attention, unrounded, arrays, causal=causal, wrt=QKV, on=on)


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("hiding", [{}, {"causal": "end", "window": 7}], ids=str)
def test_a_masks_peak_is_among_the_keys_that_its_query_sees(hiding, rows, device):
    """The keys outside the window, or past the length, have far larger values in the mask."""
    arrays = operands(np.float32, 3, lengths=(20, 150))
    mask = arrays["mask"] = random((1, 1, rows, 150))
    mask[..., : 140 if hiding else 100], mask[..., : 30 if hiding else 0] = -1e9, 0
    check(dnn.attention, unrounded, arrays, lengths=[150, 100, 41], **hiding, on=[(device, None)])


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("dtype", "queries", "causal"),
    [(FLOAT16, 40, False), (FLOAT16, 1, "end"), (np.float32, 9, True)],
)
def test_what_lies_past_the_length_reaches_nothing(dtype, queries, causal, poison, device):
    lengths = [72, 0, 37, 64]
    clean = operands(dtype, 4, (4, 2), (queries, 72)) | {"mask": random((4, 1, queries, 72), dtype)}
    dirty = {name: a.copy() for name, a in clean.items()}
    for item, n in enumerate(lengths):
        dirty["k"][item, :, n:] = dirty["v"][item, :, n:] = dirty["mask"][item, ..., n:] = poison

    def run(arrays):
        arrays = {name: on(device, a) for name, a in arrays.items()}
        with dnn.options(deterministic=True):
            y, backward = dnn.vjp(dnn.attention, **arrays, causal=causal, lengths=lengths)
            return {name: values(a) for name, a in ({"y": y} | backward(arrays["q"])).items()}

    found = run(dirty)
    for name, expected in run(clean).items():
        assert np.isfinite(expected).all()
        assert_equal(found[name], expected)
    for item, n in enumerate(lengths):
        past = found["k"][item, :, n:], found["v"][item, :, n:], found["mask"][item, ..., n:]
        assert not any(gradient.any() for gradient in past)


def test_a_query_of_nan_leaves_the_gradients_past_the_length_zero(device):
    """As in self-attention, where the padding is among the queries too."""
    x = random((2, 2, 40, 16), FLOAT16)
    x[1, :, 21:] = np.nan
    y, backward = dnn.vjp(dnn.attention, *on(device, x, x, x), lengths=[40, 21])
    assert_equal(np.isnan(values(y)), np.isnan(x))
    _, dk, dv = map(values, backward(y).values())
    assert not np.stack([dk, dv])[:, 1, :, 21:].any()


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint8, np.int16], ids=str)
def test_lengths_on_the_device_may_change_between_replays(dtype, device):
    arrays = on(device, *operands(FLOAT16, lengths=(3, 72)).values())

    def loss(q, k, v, lengths):
        return dnn.attention(q, k, v, causal="end", lengths=lengths, window=20).sum()

    both = dnn.value_and_grad(loss, (0, 1, 2))
    step = dnn.capture(lambda table: both(*arrays, table[:, 1]))
    for lengths in [72, 5], [2, 41]:
        _, gradients = step(on(device, np.array([[99, 99], lengths], dtype).T.copy()))
        for found, expected in zip(gradients, both(*arrays, lengths)[1], strict=True):
            assert_close(found, values(expected))


def test_decoding_from_a_cache_gives_the_rows_of_causal_attention(device):
    q, k, v = on(device, *operands(np.float32, lengths=(9, 9)).values())
    whole = values(dnn.attention(q, k, v, causal=True, window=4))
    for start, stop in (0, 4), (4, 5), (5, 6), (6, 9):
        new, keywords = q[:, :, start:stop], {"causal": "end", "window": 4}
        expected = whole[:, :, start:stop]
        assert_close(dnn.attention(new, k, v, lengths=[stop] * 2, **keywords), expected)
        assert_close(dnn.attention(new, k[:, :, :stop], v[:, :, :stop], **keywords), expected)


@pytest.mark.parametrize("bad", [-1, 73, 1 << 40])
def test_a_bad_length_is_an_error_on_the_host_and_nan_on_a_gpu(bad, device):
    arrays, lengths = on(device, *operands(FLOAT16).values()), np.array([50, bad])
    with pytest.raises(dnn.ArgumentError, match=rf"lengths must lie in \[0, 73\).* got {bad} at"):
        dnn.attention(*arrays, lengths=lengths)
    if device != "cpu":
        y, backward = dnn.vjp(dnn.attention, *arrays, lengths=on(device, lengths))
        for found in map(values, (y, *backward(arrays[0]).values())):
            assert np.isfinite(found[0]).all()
            assert np.isnan(found[1]).all()


@pytest.mark.parametrize(
    ("keywords", "share"),
    [
        ({"causal": True}, 0.6),
        ({"causal": "end", "window": 64}, 0.1),
        ({"lengths": [9, 400]}, 0.11),
    ],
    ids=str,
)
def test_the_cpu_skips_hidden_keys(keywords, share, monkeypatch):
    def counting(a, b):
        products.append(a.size * b.shape[-1])
        return a @ b

    products, q = [], random((2, 1, 2048, 4))
    monkeypatch.setattr(numpy_engine, "matmul", counting)
    with dnn.options(engine="numpy"):
        dnn.vjp(dnn.attention, q, q, q, **keywords)[1](q)
    assert 0 < sum(products) < share * 7 * q.size * 2048  # two products forward, five backward


@pytest.mark.parametrize(
    ("lengths", "has_mask", "causal"),
    [((704, 704), True, False), ((192, 192), False, False), ((1, 128), False, False)],
    ids=str,
)
def test_scores_far_below_zero_do_not_overflow_the_gradient(lengths, has_mask, causal, device):
    q, k, v = operands(BFLOAT16, 1, (1, 1), lengths, (64, 64)).values()
    q, k = q * BFLOAT16.type(0.1), k * BFLOAT16.type(0.1)
    q[..., 0], k[..., 0] = 1, -960
    mask = on(device, np.ones(lengths, bool)) if has_mask else None
    dy = random(q.shape, BFLOAT16)
    tensors = [torch.tensor(values(a), requires_grad=True) for a in (q, k, v)]
    expected = torch.autograd.grad(
        formula(*tensors, causal=causal), tensors, torch.tensor(values(dy))
    )
    _, backward = dnn.vjp(dnn.attention, *on(device, q, k, v), mask=mask, causal=causal)
    dq, dk, dv = map(dnn.to_numpy, backward(on(device, dy)).values())
    assert np.isfinite(values(dq)).all()
    assert_close(dq[..., 1:], expected[0][..., 1:])  # the first column is 960 times a sum to zero
    assert_close(dk, expected[1])
    assert_close(dv, expected[2])


def test_nan_reaches_only_its_own_query(anywhere):
    q, k, v = operands(FLOAT16).values()
    q[1, 0, 5, 2] = np.nan
    y = values(dnn.attention(*on(anywhere, q, k, v)))
    assert_equal(np.isnan(y), np.broadcast_to(np.isnan(q).any(3, keepdims=True), y.shape))


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"lengths": (0, 5)}, {"lengths": (5, 0)}], ids=str)
def test_empty(sizes, device):
    arrays = on(device, *operands(np.float32, **sizes).values())
    y, backward = dnn.vjp(dnn.attention, *arrays, causal=True)
    assert_equal(y, np.zeros(arrays[0].shape))
    for array, gradient in zip(arrays, backward(y).values(), strict=True):
        assert_equal(gradient, np.zeros(array.shape))


def test_the_result_keeps_the_memory_order_of_the_queries():
    q, k, v = operands(np.float32).values()
    assert dnn.attention(heads_inside(q), k, v).strides == heads_inside(q).strides


def test_gradients_blend(anywhere):
    q, k, v = on(anywhere, *operands(FLOAT16).values())
    _, backward = dnn.vjp(dnn.attention, q, k, v, wrt=("k", "v"))
    plain, old = backward(q), random(k.shape, FLOAT16)
    blended = backward(q, out={"k": on(anywhere, old)}, alpha=2, beta=-1)
    assert_close(blended["k"], 2 * values(plain["k"]) - old)
    assert_close(blended["v"], 2 * values(plain["v"]))


def test_memory_does_not_grow_with_the_square_of_the_length():
    q = random((1, 1, 6000, 4))
    mask = np.broadcast_to(random((1, 1, 1, 6000)) > -1, (1, 1, 6000, 6000))
    tracemalloc.start()
    try:
        dnn.vjp(dnn.attention, q, q, q, mask=mask, causal=True)[1](q)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 6000 * 6000 // 2


def revealing(device, keys=72):
    """Operands whose result is the weights themselves."""
    q, k, v = operands(FLOAT16, heads=(4, 2), lengths=(70, keys), widths=(16, keys)).values()
    return on(device, q / 2, k / 2, np.broadcast_to(np.eye(keys, dtype=FLOAT16), v.shape).copy())


@pytest.mark.parametrize(
    ("options", "hiding"),
    [
        ({}, {}),
        ({}, {"causal": True}),
        ({"workspace_limit": 0}, {}),
        ({}, {"causal": "end", "lengths": [72, 55], "window": 45}),
    ],
    ids=str,
)
def test_both_passes_drop_the_same_weights(options, hiding, anywhere):
    arrays = revealing(anywhere)
    with dnn.options(**options):
        y, backward = dnn.vjp(dnn.attention, *arrays, **hiding, dropout=0.3, rng=5)
    q, k, v = (torch.tensor(values(a), requires_grad=True) for a in arrays)
    weights = formula(q, k, v.detach(), **hiding)
    kept = torch.tensor(values(y) != 0)
    assert abs(kept.sum() / (weights > 0).sum() - 0.7) < 0.015
    expected = (weights * kept / 0.7) @ v.repeat_interleave(2, 1)
    assert_close(y, expected.detach())
    dy = random(y.shape, FLOAT16)
    references = torch.autograd.grad(expected, (q, k, v), torch.tensor(values(dy)))
    for actual, reference in zip(backward(on(anywhere, dy)).values(), references, strict=True):
        assert_close(actual, reference)


def test_each_replay_drops_other_weights(anywhere):
    arrays, rng = revealing(anywhere), dnn.Generator(5)
    replay = dnn.capture(lambda *arrays: dnn.attention(*arrays, dropout=0.3, rng=rng), *arrays)
    first, second = (np.where(values(replay(*arrays)) == 0, -0.7, 0.3) for _ in range(2))
    assert_equal(first < 0, values(dnn.attention(*arrays, dropout=0.3, rng=5)) == 0)
    # At every shift, since streams that overlap would give the same mask in another place.
    overlap = np.fft.irfftn(np.fft.rfftn(first) * np.fft.rfftn(second).conj())
    assert np.abs(overlap).max() < 6 * 0.21 * math.sqrt(first.size)


def test_masks_of_other_seeds_heads_and_rows_are_uncorrelated(device):
    q, v = np.zeros((2, 4, 128, 8), FLOAT16), np.tile(np.eye(128, dtype=FLOAT16), (2, 2, 1, 1))
    arrays, seeds = on(device, q, q[:, :2], v), [0, 1, 2, 3, 1 << 32, (1 << 32) + 1, 1 << 63]
    kept = np.stack([values(dnn.attention(*arrays, dropout=0.3, rng=s)) != 0 for s in seeds])
    scaled = (kept - 0.7) / math.sqrt(0.21)
    assert abs(scaled.mean()) < 5 / math.sqrt(kept.size)
    for axis, size in enumerate(kept.shape):  # seeds, items, heads, queries and keys
        masks = np.moveaxis(scaled, axis, 0).reshape(size, -1)
        deviations = masks @ masks.T / math.sqrt(masks.shape[1])
        assert abs(deviations[np.triu_indices(size, 1)]).max() < 5.5, axis


def test_dropout_of_0_draws_nothing_and_of_1_drops_all(anywhere):
    arrays, rng = on(anywhere, *operands(FLOAT16).values()), dnn.Generator(0)
    assert_equal(dnn.attention(*arrays, rng=rng), values(dnn.attention(*arrays)))
    assert rng.state[1] == 0
    assert not values(dnn.attention(*arrays, dropout=1)).any()


def test_a_plan_takes_other_arrays(device):
    run = dnn.plan(dnn.attention, *on(device, *operands(np.float32).values()), causal=True)
    others = on(device, *operands(np.float32).values())
    assert_equal(run(*others), values(dnn.attention(*others, causal=True)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": np.ones((2, 40, 16))}, dnn.ArgumentError, r"q must have shape \(batch, heads"),
        ({"q": np.ones((2, 3, 40, 16))}, dnn.ArgumentError, "2 heads must divide q's 3"),
        ({"k": np.ones((2, 2, 72, 8))}, dnn.ArgumentError, "k must have shape"),
        ({"v": np.ones((2, 2, 71, 16))}, dnn.ArgumentError, "v must have shape"),
        ({"v": np.ones((2, 2, 72, 16), np.float32)}, dnn.DTypeError, "v has dtype float32"),
        ({"mask": np.ones((2, 72), bool)}, dnn.ArgumentError, "mask must broadcast"),
        ({"mask": np.ones((40, 72), int)}, dnn.DTypeError, "convert it to bool"),
        ({"dropout": 1.5}, dnn.ArgumentError, "dropout must be a probability"),
        ({"scale": np.inf}, dnn.ArgumentError, "scale must be a finite number"),
        ({"causal": "yes"}, dnn.ArgumentError, "causal must be True, False or 'end'"),
        ({"causal": "end", "window": 0}, dnn.ArgumentError, "window must be at least 1"),
        ({"causal": True, "window": 2.0}, dnn.ArgumentError, "window must be an integer"),
        ({"window": 3}, dnn.ArgumentError, "window=3 .* needs causal"),
        ({"lengths": [3]}, dnn.ArgumentError, r"lengths must have shape \(2,\)"),
        ({"lengths": [3.0, 4.0]}, dnn.DTypeError, "lengths has dtype float64"),
        ({"rng": -1}, dnn.ArgumentError, "rng must be"),
    ],
)
def test_bad_input_is_refused(change, error, message):
    with pytest.raises(error, match=f"attention: .*{message}"):
        dnn.attention(**operands(np.float64) | change)


def test_one_causal_query_among_many_keys_is_told_how_to_decode(device):
    q, k = on(device, random((1, 2, 1, 8)), random((1, 2, 100, 8)))
    with pytest.raises(dnn.ArgumentError, match='To decode, pass causal="end"'):
        dnn.attention(q, k, k, causal=True)
    assert_equal(dnn.attention(q, q, q, causal=True), values(q))


@pytest.mark.parametrize("causal", [False, True])
def test_a_backward_pass_that_cudnn_cannot_compile_still_runs(causal, fused, monkeypatch):
    def broken(problem, graph, candidate):
        if isinstance(problem, AttentionBackward):
            raise dnn.CudnnError("cudnnBackendFinalize", 4001, "compilation failed")
        return build(problem, graph, candidate)

    build = cudnn_attention._build
    monkeypatch.setattr(cudnn_attention, "backward_afresh", backward_afresh)
    monkeypatch.setattr(cudnn_attention, "_build", broken)
    arrays = operands(FLOAT16, lengths=(34, 115))
    check(dnn.attention, formula, arrays, causal=causal, wrt=QKV, on=fused)
