import numpy as np
import pytest
from hypothesis import given

import anydnn as dnn
from tests.cases import draws, examples
from tests.reference import check, torch
from tests.samples import DTYPES, assert_close, assert_equal, on, random, values

F = torch.nn.functional
REDUCTIONS = ("mean", "sum", "none")
LOSSES = (dnn.mse_loss, dnn.l1_loss, dnn.binary_cross_entropy)


def binary_cross_entropy(logits, target, weight=None, pos_weight=None, reduction="mean"):
    weight, pos_weight = (
        None if w is None else torch.as_tensor(w, dtype=torch.float64).detach()
        for w in (weight, pos_weight)
    )
    return F.binary_cross_entropy_with_logits(
        logits, target.double(), weight, pos_weight=pos_weight, reduction=reduction
    )


@pytest.mark.parametrize("name", ["mse_loss", "l1_loss"])
@examples(15)
@given(draw=draws())
def test_a_loss_of_differences_in_any_form(name, draw):
    dtype = draw.one_of(*DTYPES)
    shape = draw.each(draw.between(0, 3), 1, 3, 8, 16)
    arrays = {"x": random(shape, dtype), "target": random(shape, dtype)}
    arrays, keywords = draw.placed(arrays, False, False)
    keywords |= {"wrt": draw.one_of(None, ["x"], ["target"]), "reduction": draw.one_of(*REDUCTIONS)}

    def reference(x, target, reduction):
        return getattr(F, name)(x, target, reduction=reduction)

    check(getattr(dnn, name), reference, arrays, **keywords)


@examples(24)
@given(draw=draws())
def test_binary_cross_entropy_in_any_form(draw):
    dtype = draw.one_of(*DTYPES)
    shape = draw.each(draw.between(0, 3), 1, 3, 8, 16)
    kind = draw.one_of(dtype, dtype, np.bool_, np.uint8, np.int64)
    target = abs(np.tanh(random(shape))) if kind is dtype else random(shape) > 0
    arrays = {"logits": random(shape, dtype, 3), "target": np.asarray(target).astype(kind)}
    listed = {}
    for name in "weight", "pos_weight":
        own = [draw.one_of(n, 1) for n in shape][draw.between(0, len(shape)) :]
        weight = np.asarray(abs(random(own, draw.one_of(dtype, np.float32, np.float64))))
        draw.one_of({}, arrays, listed)[name] = weight
    arrays, keywords = draw.placed(arrays, False, False)
    keywords |= {name: weight.tolist() for name, weight in listed.items()}
    keywords["wrt"] = draw.one_of(["logits"], ["target"], ["logits", "target"])
    keywords["wrt"] = keywords["wrt"] if kind is dtype else ["logits"]
    keywords["reduction"] = draw.one_of(*REDUCTIONS)
    check(dnn.binary_cross_entropy, binary_cross_entropy, arrays, **keywords)


def test_binary_cross_entropy_keeps_the_digits_of_both_tails(device):
    logits, target = on(device, [-60, 60, -20, 20], [0, 1, 0, 1])
    y, backward = dnn.vjp(dnn.binary_cross_entropy, logits, target, reduction="none")
    tails = np.log1p(np.exp([-60, -60, -20, -20]))
    assert_close(values(y) / tails, np.ones(4), dtype=np.float32)
    slopes = backward(on(device, np.ones(4, np.float32)))["logits"]
    assert_close(values(slopes) / tails, [1, -1, 1, -1], dtype=np.float32)


def test_huge_logits_give_their_limits_and_nan_stays(device):
    inf, nan = np.inf, np.nan
    logits, target = [inf, -inf, inf, -inf, inf, -1e38, nan], [1, 0, 0, 1, 0, 1, 1]
    logits, target, dy = on(device, logits, target, [1] * 7)
    keywords = {"weight": [1, 1, 1, 1, 0, 1, 1], "pos_weight": 2, "reduction": "none"}
    y, backward = dnn.vjp(dnn.binary_cross_entropy, logits, target, wrt="logits", **keywords)
    assert_equal(y, np.float32([0, 0, inf, inf, 0, 2e38, nan]))
    assert_equal(backward(dy)["logits"], [0, 0, 1, -2, 0, -2, nan])


def test_the_gradient_of_l1_loss_is_0_at_the_target(device):
    x, target = on(device, [1, 2, 3, 4], np.array([1, 0, 5, 4], np.uint8))
    assert_equal(dnn.grad(dnn.l1_loss)(x, target), [0, 0.25, -0.25, 0])


@pytest.mark.parametrize("loss", LOSSES)
def test_a_wider_target_is_not_rounded_and_widens_the_result(device, loss):
    x, target = random(50, DTYPES[1]), abs(np.tanh(random(50)))
    y, backward = dnn.vjp(loss, *on(device, x, target))
    expected, exact = dnn.vjp(loss, values(x), values(target))
    assert y.dtype == np.float32
    assert_close(y, expected)
    for (name, gradient), like in zip(backward().items(), (x, target), strict=True):
        assert gradient.dtype == like.dtype
        assert_close(gradient, exact()[name])


def test_integer_targets_are_not_rounded_to_16_bits(device):
    x, target = on(device, np.float16([4096]), np.array([4097], np.int16))
    assert_equal(dnn.l1_loss(x, target), 1)


def test_a_float16_mean_does_not_overflow_on_the_way(device):
    x, zeros = on(device, np.full(70_000, 200, np.float16), np.zeros(70_000, bool))
    assert_equal(dnn.mse_loss(x, zeros), 40_000)
    assert_equal(dnn.l1_loss(x, zeros), 200)
    assert_equal(dnn.binary_cross_entropy(x, zeros), 200)
    assert_equal(dnn.mse_loss(*on(device, np.float16([300, 0, 0]), np.float16([0, 0, 0]))), 30_000)


def test_a_long_mean_does_not_drift(device, dtype):
    x, target = random((3, 100_000), dtype), random((3, 100_000), dtype)
    assert_close(dnn.mse_loss(*on(device, x, target)), np.mean((values(x) - values(target)) ** 2))


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(("reduction", "expected"), [("mean", np.nan), ("sum", 0), ("none", [])])
def test_empty_batches(device, loss, reduction, expected):
    assert_equal(loss(*on(device, random(0), random(0)), reduction=reduction), expected)


def test_gradients_blend_and_take_a_number(device):
    x, target, total = on(device, [[0, 0]], [[1, 2]], [[11, 19]])
    dnn.vjp(dnn.mse_loss, x, target)[1](3, out={"x": total}, beta=1)
    assert_close(total, [[8, 13]])


def test_binary_cross_entropy_has_a_second_derivative(device, run):
    logits, target = np.float32([0, 1, -2]), np.array([1, 0, 1])
    keywords = {"weight": [1, 2, 3], "pos_weight": 4}
    slope = dnn.grad(lambda x, target: dnn.binary_cross_entropy(x, target, **keywords))
    found = run(dnn.grad(lambda *arrays: (slope(*arrays) ** 2).sum()))(*on(device, logits, target))
    slope = torch.func.grad(lambda x, target: binary_cross_entropy(x, target, **keywords))
    tensors = torch.tensor(values(logits)), torch.tensor(target)
    assert_close(found, torch.func.grad(lambda *arrays: (slope(*arrays) ** 2).sum())(*tensors))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"target": random(4)}, dnn.ArgumentError, r"target must have shape \(4, 1\)"),
        ({"target": random((4, 1), np.complex64)}, dnn.DTypeError, "target must hold real"),
        ({"logits": np.ones((4, 1), int)}, dnn.DTypeError, "logits has dtype int64"),
        ({"weight": random(4)}, dnn.ArgumentError, r"weight must broadcast to \(4, 1\)"),
        ({"pos_weight": [[[1]]]}, dnn.ArgumentError, "pos_weight must broadcast"),
        ({"pos_weight": ["1"]}, dnn.DTypeError, "pos_weight must be an array or a list of"),
        ({"weight": [[1], 2]}, dnn.DTypeError, "weight must be an array or a list of"),
    ],
)
def test_bad_arguments_are_named(change, error, words):
    with pytest.raises(error, match=f"binary_cross_entropy: {words}"):
        dnn.binary_cross_entropy(**{"logits": random((4, 1)), "target": random((4, 1))} | change)
