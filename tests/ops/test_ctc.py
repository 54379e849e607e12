import numpy as np
import pytest
from hypothesis import given

import anydnn as dnn
from tests.cases import draws, examples
from tests.reference import check, torch
from tests.samples import DTYPES, assert_close, assert_equal, on, random, values

F = torch.nn.functional


def ctc_loss(log_probs, targets, input_lengths, target_lengths, reduction="mean", **keywords):
    """PyTorch's gradient holds only after a log-softmax, so what that takes away is put back."""
    lengths = input_lengths.long(), target_lengths.long()
    losses = F.ctc_loss(
        log_probs.log_softmax(2), targets.long(), *lengths, reduction="none", **keywords
    )
    is_used = torch.arange(len(log_probs))[:, None] < lengths[0]
    shifts = (log_probs.logsumexp(2) * is_used).sum(0)
    with torch.no_grad():
        blank = keywords.get("blank", 0)
        is_possible = F.ctc_loss(log_probs, targets.long(), *lengths, blank, "none").isfinite()
    losses = losses - shifts * is_possible
    if reduction == "mean":
        return (losses / lengths[1].clamp(min=1)).mean()
    return losses.sum() if reduction == "sum" else losses


def labels(shape, classes, blank=0):
    drawn = np.random.default_rng(0).integers(0, classes - 1, shape)
    return drawn + (drawn >= blank)


def halves(steps, batch):
    return np.full((steps, batch, 2), np.log(0.5), np.float32)


@examples(30)
@given(draw=draws())
def test_any_lengths_and_form(draw):
    dtype = draw.one_of(*DTYPES)
    steps, batch, classes = draw.one_of(1, 7, 20), draw.between(1, 4), draw.one_of(2, 5, 40)
    blank, longest = draw.one_of(0, classes - 1), draw.between(1, 8)
    lengths = np.array([draw.between(0, longest) for _ in range(batch)])
    targets = labels((batch, longest), classes, blank)
    if draw.one_of(False, True) and lengths.any():
        targets = targets[np.arange(longest) < lengths[:, None]]
    arrays, keywords = draw.placed(
        {"log_probs": random((steps, batch, classes), dtype)}, False, False
    )
    kind, form = draw.one_of(np.int64, np.int64, np.int32), keywords.get("form", np.asarray)
    arrays["targets"] = form(targets.astype(kind))
    arrays["input_lengths"] = form(np.array(draw.each(batch, steps, steps // 2 + 1), kind))
    arrays["target_lengths"] = form(lengths.astype(kind))
    keywords |= {"blank": blank, "reduction": draw.one_of("mean", "sum", "none")}
    check(dnn.ctc_loss, ctc_loss, arrays, zero_infinity=True, **keywords)


@pytest.mark.parametrize("lengths", [[530], [60, 0, 1, 0, 2, 0, 0, 1]], ids=["long", "uneven"])
def test_long_targets_keep_their_precision(lengths):
    steps = max(lengths) * 5 // 4
    arrays = {
        "log_probs": random((steps, len(lengths), 12)) - 3,
        "targets": labels(sum(lengths), 12),
        "input_lengths": np.full(len(lengths), steps),
        "target_lengths": np.array(lengths),
    }
    check(dnn.ctc_loss, ctc_loss, arrays, reduction="sum")


def test_the_gradient_is_that_of_finite_differences(device):
    x, direction = random((6, 2, 4), np.float64), random((6, 2, 4), np.float64)
    rest = [[1, 1, 2], [3, 2, 0]], [6, 4], [3, 2]
    ahead, behind = (
        values(dnn.ctc_loss(on(device, x + h * direction), *rest)) for h in (1e-6, -1e-6)
    )
    gradient = dnn.vjp(dnn.ctc_loss, on(device, x), *rest)[1]()["log_probs"]
    assert (values(gradient) * direction).sum() == pytest.approx((ahead - behind) / 2e-6, abs=1e-8)


@pytest.mark.parametrize(
    ("zero_infinity", "loss", "slope"), [(False, np.inf, np.nan), (True, 0, 0)]
)
def test_an_impossible_target(device, zero_infinity, loss, slope):
    x, dy = on(device, halves(3, 2), [1, 1])
    keywords = {"reduction": "none", "zero_infinity": zero_infinity}
    y, backward = dnn.vjp(dnn.ctc_loss, x, [1, 1, 1], [2, 2], [1, 2], **keywords)
    assert_close(y, [0.28768207, loss])
    step = [[-1 / 3, -2 / 3], [slope, slope]]
    assert_close(backward(dy)["log_probs"], [step, step, np.zeros((2, 2))])


def test_empty_targets_and_inputs(device):
    x = on(device, halves(3, 2))
    y, backward = dnn.vjp(dnn.ctc_loss, x, [], [3, 0], [0, 0], reduction="sum")
    assert_close(y, 3 * np.log(2))
    assert_close(backward()["log_probs"], [[[-1, 0], [0, 0]]] * 3)
    assert_equal(dnn.ctc_loss(x, [1], [0, 0], [1, 0], reduction="none"), [np.inf, 0])
    assert_equal(dnn.ctc_loss(on(device, halves(3, 0)), [], [], [], reduction="sum"), 0)


def test_masked_classes_and_padding_make_no_nan(device):
    x = halves(3, 1)
    x[0, 0, 0], x[2] = -np.inf, np.nan
    y, backward = dnn.vjp(dnn.ctc_loss, on(device, x), [[1, -1, 99]], [2], [1])
    assert_close(y, np.log(2))
    assert_close(backward()["log_probs"], [[[0, -1]], [[-0.5, -0.5]], [[0, 0]]])


def test_nan_reaches_only_its_own_loss(device):
    x = halves(2, 3)
    x[0, 1, 1] = np.nan
    y = dnn.ctc_loss(on(device, x), [1] * 3, [2] * 3, [1] * 3, reduction="none", zero_infinity=True)
    assert_close(y, [0.28768207, np.nan, 0.28768207])


@pytest.mark.parametrize("kind", [list, tuple, np.uint8, torch.tensor], ids=lambda k: k.__name__)
def test_targets_and_lengths_may_stay_on_the_host(device, kind):
    y = dnn.ctc_loss(on(device, halves(2, 1)), kind([[1, 0]]), kind([2]), kind([1]))
    assert_close(y, 0.28768207)


def test_plans_graphs_and_blended_gradients(device):
    x, total, two, one = on(
        device, halves(2, 1), np.ones((2, 1, 2), np.float32), *np.array([[2], [1]])
    )
    assert_close(dnn.plan(dnn.ctc_loss, x, [1], [2], [1])(x, [1], [1], [1]), np.log(2))
    assert_close(dnn.capture(lambda n: dnn.ctc_loss(x, [1], n, [1]), two)(one), np.log(2))
    dnn.vjp(dnn.ctc_loss, x, [1], [2], [1])[1](3, out={"log_probs": total}, beta=1)
    assert_close(total, [[[0, -1]]] * 2)


GOOD = {"targets": [[1, 1], [1, 1]], "input_lengths": [2, 2], "target_lengths": [1, 1]}
OUT_OF_RANGE = [
    ({"targets": [[1, 1], [2, 1]]}, r"targets must lie in \[0, 2\).*got 2 at \[1, 0\]"),
    ({"targets": [1, -(1 << 40)]}, r"targets must lie in \[0, 2\)"),
    ({"targets": [1, 0]}, "targets must not hold the blank, 0"),
    ({"input_lengths": [2, 3]}, r"input_lengths must lie in \[0, 3\)"),
    ({"input_lengths": [2, -1]}, "input_lengths must lie in"),
    ({"target_lengths": [1, 3]}, r"target_lengths must lie in \[0, 3\)"),
    ({"target_lengths": [1, -(1 << 40)]}, "target_lengths must lie in"),
]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        *OUT_OF_RANGE,
        ({"targets": [1, 1, 1]}, "target_lengths must add up to 3"),
        ({"targets": [[1, 1], [1]]}, "targets must be an array or a list of integers"),
        ({"targets": [[1, 1]]}, r"targets must have shape \(2, S\)"),
        ({"input_lengths": [2]}, r"input_lengths must have shape \(2,\)"),
        ({"input_lengths": [2.0, 1.5]}, "input_lengths has dtype float64"),
        ({"blank": 2}, "blank must be one of the 2 classes"),
    ],
)
def test_bad_values_on_the_host_are_named(device, change, words):
    with pytest.raises((dnn.ArgumentError, dnn.DTypeError), match=f"ctc_loss: {words}"):
        dnn.ctc_loss(on(device, halves(2, 2)), **GOOD | change)


@pytest.mark.parametrize("change", [change for change, _ in OUT_OF_RANGE], ids=str)
def test_bad_values_on_a_gpu_give_nan(gpu, change):
    arrays = {name: on(gpu, np.array(value)) for name, value in (GOOD | change).items()}
    y, backward = dnn.vjp(dnn.ctc_loss, on(gpu, halves(2, 2)), **arrays, reduction="none")
    assert_close(y, [0.28768207, np.nan])
    assert_close(backward(on(gpu, [3, 3]))["log_probs"], [[[-1, -2], [np.nan] * 2]] * 2)


@pytest.mark.parametrize("lengths", [[1, 0], [2, 1], [3, -1]], ids=str)
def test_lengths_on_a_gpu_that_do_not_add_up_give_nan(gpu, lengths):
    x, lengths = on(gpu, halves(2, 2), np.array(lengths))
    assert_equal(dnn.ctc_loss(x, [1, 1], [2, 2], lengths, reduction="none"), [np.nan] * 2)
