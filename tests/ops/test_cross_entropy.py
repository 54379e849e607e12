import numpy as np
import pytest
from hypothesis import given

import anydnn as dnn
from tests.cases import draws, examples
from tests.reference import check, torch
from tests.samples import DTYPES, FORMS, assert_close, assert_equal, on, random, values

F = torch.nn.functional
REDUCTIONS = ("mean", "sum", "none")


def cross_entropy(logits, labels, weight=None, axis=1, ignore_index=None, **keywords):
    def rows(a):
        return a.movedim(axis, -1).reshape(-1, a.shape[axis])

    labels = rows(labels.double()) if labels.shape == logits.shape else labels.long().ravel()
    weight = None if weight is None else torch.as_tensor(weight, dtype=torch.float64).detach()
    ignored = -100 if ignore_index is None else ignore_index
    loss = F.cross_entropy(rows(logits), labels, weight, ignore_index=ignored, **keywords)
    return loss.reshape(logits.select(axis, 0).shape) if loss.ndim else loss


def probabilities(shape, dtype, axis=1):
    return dnn.softmax(random(shape, np.float64, 2), axis).astype(dtype)


def classes(shape, count, dtype=np.int64):
    return np.asarray(np.random.default_rng(0).integers(0, count, shape, dtype))


def weighted(draw, arrays, keywords):
    """Sometimes with class weights, as a list or as an array of some dtype and form."""
    logits = arrays["logits"]
    weight = 0.1 + abs(random(logits.shape[keywords["axis"]]))
    kind = draw.one_of(None, None, list, logits.dtype, np.float32, np.float64)
    if kind is list:
        keywords["weight"] = weight.tolist()
    elif kind is not None:
        arrays["weight"] = draw.one_of(*FORMS)(weight.astype(kind))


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
    keywords["label_smoothing"] = draw.one_of(0, 0, 0.1, 1)
    weighted(draw, arrays, keywords)
    check(dnn.cross_entropy, cross_entropy, arrays, wrt=["logits"], **keywords)


@examples(16)
@given(draw=draws())
def test_probabilities_on_any_axis_and_form(draw):
    dtype = draw.one_of(*DTYPES)
    shape = draw.each(draw.between(1, 4), 1, 3, 8, 16)
    axis = draw.between(-len(shape), len(shape) - 1)
    labels, wrt = draw.one_of(
        *((probabilities(shape, dtype, axis), wrt) for wrt in (["logits"], ["labels"])),
        (abs(random(shape, dtype)), ["logits", "labels"]),
        (random(shape) > 0, ["logits"]),
    )
    arrays = {"logits": random(shape, dtype, 2), "labels": labels}
    arrays, keywords = draw.placed(arrays, False, False)
    keywords |= {"axis": axis, "label_smoothing": draw.one_of(0, 0.2)}
    weighted(draw, arrays, keywords)
    check(
        dnn.cross_entropy,
        cross_entropy,
        arrays,
        wrt=wrt,
        reduction=draw.one_of(*REDUCTIONS),
        **keywords,
    )


@pytest.mark.parametrize(
    "shape", [(37, 1000), (3, 70_001), (2, 21, 72, 64)], ids=["images", "words", "pixels"]
)
def test_usual_cross_entropies_are_pytorchs(shape, dtype):
    arrays = {"logits": random(shape, dtype), "labels": classes((shape[0], *shape[2:]), shape[1])}
    check(dnn.cross_entropy, cross_entropy, arrays, ignore_index=3)


@pytest.mark.parametrize(
    "shape", [(2, 70_000), (2, 3000, 24), (2, 21, 72, 64)], ids=["words", "steps", "pixels"]
)
def test_usual_sizes_with_weights_smoothing_and_probabilities(shape):
    logits, weight = random(shape, DTYPES[1], 3), abs(random(shape[1]))
    for labels in classes((shape[0], *shape[2:]), shape[1]), probabilities(shape, logits.dtype):
        arrays = {"logits": logits, "labels": labels, "weight": weight}
        check(dnn.cross_entropy, cross_entropy, arrays, wrt=["logits"], label_smoothing=0.1)


def test_float32_probabilities_beside_16_bits_give_a_float32_loss(device):
    logits, labels = random((5, 16), np.float16), probabilities((5, 16), np.float32)
    y, backward = dnn.vjp(dnn.cross_entropy, *on(device, logits, labels))
    tensors = [torch.tensor(values(a), requires_grad=True) for a in (logits, labels)]
    (expected := F.cross_entropy(*tensors)).backward()
    gradients = backward()
    assert [a.dtype for a in (y, *gradients.values())] == [np.float32, np.float16, np.float32]
    assert_close(y, expected.item())
    assert_close(gradients["logits"], tensors[0].grad)
    assert_close(gradients["labels"], tensors[1].grad)


def test_a_class_with_no_share_may_have_a_logit_of_minus_infinity(device):
    logits, dy = on(device, [[-np.inf, 1e6, 1e6]] * 2, [1, 1])
    soft, hard = on(device, [[0, 0.25, 0.75], [0.5, 0.5, 0]], np.array([1, 0]))
    y, backward = dnn.vjp(dnn.cross_entropy, logits, soft, reduction="none")
    assert_close(y, [np.log(2), np.inf])
    assert_close(backward(dy)["logits"], [[0, 0.25, -0.25], [-0.5, 0, 0.5]])
    keywords = {"label_smoothing": 0.75, "reduction": "none"}
    y, backward = dnn.vjp(dnn.cross_entropy, logits, hard, weight=[0, 1, 1], **keywords)
    assert_close(y, np.log(2) * np.array([0.75, 0.5]))
    assert_close(backward(dy)["logits"], [[0, -0.125, 0.125], [0, 0, 0]])
    assert_equal(dnn.cross_entropy(logits, hard, **keywords), [np.inf, np.inf])


def test_large_and_masked_logits_lose_nothing(device):
    logits = [[1e6, 1e6, -np.inf], [-np.inf, -3e38, -np.inf], [0, -np.inf, -np.inf]]
    logits, labels, dy = on(device, logits, np.array([0, 1, 2]), [1, 1, 1])
    y, backward = dnn.vjp(dnn.cross_entropy, logits, labels, reduction="none")
    assert_close(y, [np.log(2), 0, np.inf])
    assert_close(backward(dy)["logits"], [[-0.5, 0.5, 0], [0, 0, 0], [1, 0, -1]])


@pytest.mark.parametrize("count", [3, 4000])
def test_a_loss_near_0_keeps_its_digits(device, count):
    logits = random((1, count))
    logits[0, 1] = 40
    expected = np.exp(np.delete(values(logits), 1) - 40).sum()
    assert_close(dnn.cross_entropy(*on(device, logits, np.array([1]))), expected)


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
    logits, labels = on(device, random((0, 4)), classes(0, 4))
    y, backward = dnn.vjp(dnn.cross_entropy, logits, labels, ignore_index=1, reduction=reduction)
    assert_equal(y, expected)
    assert backward(y)["logits"].shape == (0, 4)
    assert_equal(dnn.cross_entropy(logits, labels, weight=[1] * 4, reduction=reduction), expected)
    assert_equal(dnn.cross_entropy(logits, logits, reduction=reduction), expected)


def test_a_float16_mean_does_not_overflow_on_the_way(device):
    logits = np.tile(np.float16([0, 200]), (70_000, 1))
    logits, labels, weight = on(device, logits, np.zeros(70_000, np.uint8), np.float16([1000, 1]))
    assert_equal(dnn.cross_entropy(logits, labels), 200)
    assert_equal(dnn.cross_entropy(logits, labels, ignore_index=1), 200)
    assert_equal(dnn.cross_entropy(logits, labels, weight=weight), 200)
    assert_equal(dnn.cross_entropy(logits, labels, label_smoothing=0.5), 150)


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
    assert_equal(dnn.cross_entropy(logits, labels, weight=[1, 2, 3], label_smoothing=0.1), np.nan)


def test_gradients_blend_and_take_a_number(device):
    logits, labels, total = on(device, [[0, 0]], np.array([1]), [[10, 20]])
    dnn.vjp(dnn.cross_entropy, logits, labels)[1](4, out={"logits": total}, alpha=0.5, beta=1)
    assert_close(total, [[11, 19]])


def test_a_capture_sees_new_weights(device):
    logits, labels, weight = on(device, [[0, 0], [0, 100]], np.array([0, 1]), [1, 1])
    listed = [1, 1]
    steps = [
        dnn.capture(lambda x: dnn.cross_entropy(x, labels, weight=weight)),
        dnn.capture(lambda x: dnn.cross_entropy(x, labels, weight=listed)),
    ]
    for expected in np.log(2) / 2, np.log(2) / 4:
        for step in steps:
            assert_close(step(logits), expected)
        listed[1] = 3
        dnn.fill(weight[1:], 3)


def test_weights_have_no_gradient():
    with pytest.raises(dnn.UnsupportedError, match="cross_entropy: has no gradient for weight"):
        dnn.grad(lambda w: dnn.cross_entropy(random((4, 3)), classes(4, 3), weight=w))(random(3))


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
        ({"labels": random(4)}, dnn.DTypeError, "labels has dtype float32; it must hold int"),
        ({"labels": random((4, 2))}, dnn.ArgumentError, r"labels must have shape \(4, 3\)"),
        ({"labels": classes((4, 3), 2)}, dnn.ArgumentError, "labels .* or be floating-point"),
        ({"labels": random((4, 3)), "ignore_index": 0}, dnn.ArgumentError, "ignore_index needs"),
        ({"weight": [1, 2]}, dnn.ArgumentError, r"weight must have shape \(3,\)"),
        ({"weight": 2}, dnn.ArgumentError, r"weight must have shape \(3,\)"),
        ({"weight": [1, None, 2]}, dnn.DTypeError, "weight must be an array or a list of"),
        ({"label_smoothing": 1.5}, dnn.ArgumentError, r"label_smoothing must lie in \[0, 1\]"),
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
