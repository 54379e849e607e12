import numpy as np
import pytest
from hypothesis import given

import anydnn as dnn
from tests.cases import draws, examples
from tests.reference import check, torch
from tests.samples import DTYPES, assert_close, assert_equal, on, random, values

F = torch.nn.functional
REDUCTIONS = ("mean", "sum", "none")


def cross_entropy(logits, labels, axis=1, ignore_index=None, reduction="mean"):
    rows = logits.movedim(axis, -1).reshape(-1, logits.shape[axis])
    ignored = -100 if ignore_index is None else ignore_index
    loss = F.cross_entropy(rows, labels.long().ravel(), ignore_index=ignored, reduction=reduction)
    return loss.reshape(labels.shape) if reduction == "none" else loss


def mse_loss(x, target, reduction="mean"):
    return F.mse_loss(x, target, reduction=reduction)


def classes(shape, count, dtype=np.int64):
    return np.asarray(np.random.default_rng(0).integers(0, count, shape, dtype))


@examples(30)
@given(draw=draws())
def test_cross_entropy_on_any_axis_and_form(draw):
    dtype = draw.one_of(*DTYPES)
    shape = draw.each(draw.between(1, 4), 1, 3, 8, 16)
    axis = draw.between(-len(shape), len(shape) - 1)
    logits = random(shape, dtype, 2)
    kind = draw.one_of(np.int64, np.int64, np.int32, np.uint8)
    labels = classes(logits.take(0, axis).shape, shape[axis], kind)
    ignored = draw.one_of(None, 0, 255 if kind is np.uint8 else -100)
    if ignored:
        labels[random(labels.shape) > 0.5] = ignored
    arrays, keywords = draw.placed({"logits": logits, "labels": labels}, False, False)
    keywords |= {"axis": axis, "ignore_index": ignored, "reduction": draw.one_of(*REDUCTIONS)}
    check(dnn.cross_entropy, cross_entropy, arrays, **keywords)


@pytest.mark.parametrize(
    "shape", [(37, 1000), (3, 70_001), (2, 21, 72, 64)], ids=["images", "words", "pixels"]
)
def test_usual_cross_entropies_are_pytorchs(shape, dtype):
    arrays = {"logits": random(shape, dtype), "labels": classes((shape[0], *shape[2:]), shape[1])}
    check(dnn.cross_entropy, cross_entropy, arrays, ignore_index=3)


def test_large_and_masked_logits_lose_nothing(device):
    logits = [[1e6, 1e6, -np.inf], [-np.inf, -3e38, -np.inf], [0, -np.inf, -np.inf]]
    logits, labels, dy = on(device, logits, np.array([0, 1, 2]), [1, 1, 1])
    y, backward = dnn.vjp(dnn.cross_entropy, logits, labels, reduction="none")
    assert_close(y, [np.log(2), 0, np.inf])
    assert_close(backward(dy)["logits"], [[-0.5, 0.5, 0], [0, 0, 0], [1, 0, -1]])


def test_nan_reaches_the_loss_unless_its_item_is_ignored(device):
    logits, labels = on(device, [[0, np.nan], [0, 0]], np.array([0, 1]))
    assert_equal(dnn.cross_entropy(logits, labels), np.nan)
    y, backward = dnn.vjp(dnn.cross_entropy, logits, labels, ignore_index=0)
    assert_close(y, np.log(2))
    assert_close(backward()["logits"], [[0, 0], [0.5, -0.5]])


def test_the_mean_of_no_items_is_nan_and_has_no_gradient(device):
    logits, labels = on(device, random((3, 4)), np.array([7, 7, 7]))
    y, backward = dnn.vjp(dnn.cross_entropy, logits, labels, ignore_index=7)
    assert_equal(y, np.nan)
    assert_equal(backward()["logits"], np.zeros((3, 4)))


@pytest.mark.parametrize(("reduction", "expected"), [("mean", np.nan), ("sum", 0), ("none", [])])
def test_empty_batches(device, reduction, expected):
    logits, labels, x = on(device, random((0, 4)), classes(0, 4), random(0))
    y, backward = dnn.vjp(dnn.cross_entropy, logits, labels, ignore_index=1, reduction=reduction)
    assert_equal(y, expected)
    assert backward(y)["logits"].shape == (0, 4)
    assert_equal(dnn.mse_loss(x, x, reduction=reduction), expected)


def test_a_float16_mean_does_not_overflow_on_the_way(device):
    logits = np.tile(np.float16([0, 200]), (70_000, 1))
    logits, labels, x = on(device, logits, np.zeros(70_000, np.uint8), np.float16([300, 0, 0]))
    assert_equal(dnn.cross_entropy(logits, labels), 200)
    assert_equal(dnn.cross_entropy(logits, labels, ignore_index=1), 200)
    assert_equal(dnn.mse_loss(x, on(device, np.zeros(3, np.float16))), 30_000)


@pytest.mark.parametrize("label", [3, -1, -100, 1 << 32, -(1 << 63)])
def test_a_label_out_of_range_is_refused_on_the_cpu(label):
    out = np.full(2, 7, np.float32)
    with pytest.raises(dnn.ArgumentError, match=rf"labels must lie in \[0, 3\).* {label} at \[1\]"):
        dnn.cross_entropy(random((2, 3)), np.array([0, label]), reduction="none", out=out)
    assert_equal(out, [7, 7])


@pytest.mark.parametrize("label", [3, -1, -100, 1 << 32, -(1 << 63)])
def test_a_label_out_of_range_gives_nan_on_a_gpu(gpu, label):
    logits, labels, dy = on(gpu, np.zeros((2, 3), np.float32), np.array([0, label]), [3, 3])
    y, backward = dnn.vjp(dnn.cross_entropy, logits, labels, reduction="none")
    assert_close(y, [np.log(3), np.nan])
    assert_close(backward(dy)["logits"], [[-2, 1, 1], [np.nan] * 3])


@examples(30)
@given(draw=draws())
def test_mse_loss_in_any_form(draw):
    dtype = draw.one_of(*DTYPES)
    shape = draw.each(draw.between(0, 3), 1, 3, 8, 16)
    arrays = {"x": random(shape, dtype), "target": random(shape, dtype)}
    arrays, keywords = draw.placed(arrays, False, False)
    wrt = draw.one_of(None, ["x"], ["target"])
    check(dnn.mse_loss, mse_loss, arrays, wrt=wrt, reduction=draw.one_of(*REDUCTIONS), **keywords)


def test_a_long_mean_does_not_drift(device, dtype):
    arrays = {"x": random((3, 100_000), dtype), "target": random((3, 100_000), dtype)}
    y = dnn.mse_loss(*on(device, *arrays.values()))
    assert_close(y, np.mean((values(arrays["x"]) - values(arrays["target"])) ** 2))


def test_gradients_blend_and_take_a_number(device):
    logits, labels, total = on(device, [[0, 0]], np.array([1]), [[10, 20]])
    dnn.vjp(dnn.cross_entropy, logits, labels)[1](4, out={"logits": total}, alpha=0.5, beta=1)
    assert_close(total, [[11, 19]])
    dnn.vjp(dnn.mse_loss, logits, on(device, [[1, 2]]))[1](3, out={"x": total}, beta=1)
    assert_close(total, [[8, 13]])


def test_plans_and_graphs_see_new_labels(device):
    logits, first, second = on(device, np.log([[0.5, 0.25, 0.25]] * 2), *np.array([[0, 0], [1, 0]]))
    run = dnn.plan(dnn.cross_entropy, logits, first, ignore_index=2)
    step = dnn.capture(lambda y: dnn.cross_entropy(logits, y, ignore_index=2), first)
    for labels, expected in ((first, np.log(2)), (second, 1.5 * np.log(2))):
        assert_close(run(logits, labels), expected)
        assert_close(step(labels), expected)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"labels": random((4, 3))}, dnn.DTypeError, "labels has dtype float32; it must hold int"),
        ({"labels": classes((4, 1), 3)}, dnn.ArgumentError, r"labels must have shape \(4,\)"),
        ({"logits": classes((4, 3), 3)}, dnn.DTypeError, "logits has dtype int64"),
        ({"logits": random((4, 0))}, dnn.ArgumentError, "logits has no classes"),
        ({"axis": 2}, dnn.ArgumentError, "axis must lie in"),
        ({"axis": (0, 1)}, dnn.ArgumentError, "axis must be an integer"),
        ({"ignore_index": 0.5}, dnn.ArgumentError, "ignore_index must be an integer"),
        ({"reduction": None}, dnn.ArgumentError, "reduction must be one of"),
    ],
)
def test_bad_arguments_of_cross_entropy_are_named(change, error, words):
    with pytest.raises(error, match=f"cross_entropy: {words}"):
        dnn.cross_entropy(**{"logits": random((4, 3)), "labels": classes(4, 3)} | change)


def test_mse_loss_neither_broadcasts_nor_converts():
    with pytest.raises(dnn.ArgumentError, match=r"mse_loss: target must have shape \(4, 1\)"):
        dnn.mse_loss(random((4, 1)), random(4))
    with pytest.raises(dnn.DTypeError, match="mse_loss: target has dtype float64"):
        dnn.mse_loss(random(4), random(4, np.float64))
