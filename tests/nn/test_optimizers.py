import ml_dtypes
import numpy as np
import pytest

import anydnn as dnn
from anydnn import nn
from tests import samples
from tests.nn import models
from tests.nn.models import Bag, assert_near, assert_same_bits, moved, snapshot
from tests.samples import random


@pytest.mark.parametrize(
    ("kind", "keywords", "clip_norm"),
    [
        ("SGD", {}, None),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}, 1e6),
        ("SGD", {"momentum": 0.5, "nesterov": True}, 30),
        ("Adam", {}, None),
        ("Adam", {"betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.1}, 30),
        ("AdamW", {}, None),
        ("AdamW", {"weight_decay": 0.5, "eps": 0.1}, 30),
    ],
)
def test_steps_are_pytorchs_for_any_dtype_order_and_subset(device, kind, keywords, clip_norm):
    torch = pytest.importorskip("torch")
    start = {f"long_{dtype}": random(9001, dtype) for dtype in samples.DTYPES}
    start |= {"filters": samples.channels_last(random((8, 64, 3, 3))), "rates": random(())}
    model = Bag(device, empty=random((0, 3)), **start)
    optimizer = getattr(nn, kind)(model, lr=0.1, clip_norm=clip_norm, **keywords)
    twins = {name: torch.tensor(a.astype(np.float64)) for name, a in start.items()}
    twin_optimizer = getattr(torch.optim, kind)(twins.values(), lr=0.1, **keywords)
    for step, form in enumerate(samples.FORMS):
        gradients = {name: random(a.shape, a.dtype) for name, a in start.items()}
        if step % 2:
            del gradients["long_float32"]
        given = {name: samples.Placed(form(g), device).array for name, g in gradients.items()}
        optimizer.step({"x": None, "empty": model.empty, **given})
        assert_same_bits(given, gradients)
        twin_optimizer.zero_grad()
        for name, gradient in gradients.items():
            twins[name].grad = torch.tensor(gradient.astype(np.float64))
        torch.nn.utils.clip_grad_norm_(twins.values(), clip_norm or np.inf)
        twin_optimizer.step()
    for name, twin in twins.items():
        dtype = start[name].dtype
        exact = 1e-7 if clip_norm == 30 else 1e-14  # float32 gradients share the norm
        tolerance = {2: float(ml_dtypes.finfo(dtype).eps) / 2, 4: 2e-6, 8: exact}[dtype.itemsize]
        assert_near(model.parameters()[name], twin, tolerance, name)


@pytest.mark.parametrize("form", [samples.misaligned, samples.sliced])
def test_a_parameter_may_be_any_view(device, form):
    start, gradient, model = random(9001), random(9001), Bag(device)
    model.weight = samples.Placed(form(start), device).array
    nn.SGD(model, 0.5, momentum=0.9).step(moved(device, {"weight": gradient}))
    assert_near(model.weight, start - 0.5 * gradient, 1e-6)


def test_more_parameters_than_one_launch_holds(device):
    start = {f"p{index}": random(3) for index in range(600)}
    model, gradients = Bag(device, **start), {name: random(3) for name in start}
    optimizer = nn.SGD(model, 10, clip_norm=1, accumulate=2, groups={"p599": {"lr": 20}})
    ema, given = nn.EMA(model, 0.0), moved(device, gradients)
    for _ in range(3):
        optimizer.step(given)
    ema.update()
    assert_same_bits(ema.state_dict(), model.state_dict())
    norm = np.linalg.norm(list(gradients.values()))
    expected = np.array([start[name] - 10 * gradients[name] / norm for name in start])
    expected[-1] -= 10 * gradients["p599"] / norm
    assert_near(np.array(list(snapshot(model.parameters()).values())), expected, 1e-6)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_steps_too_small_for_16_bits_add_up_and_a_loaded_weight_holds(device, dtype):
    model = Bag(device, weight=np.ones(5000, dtype))
    optimizer, gradients = nn.SGD(model, 2**-13), moved(device, {"weight": np.ones(5000, dtype)})
    step = dnn.capture(optimizer.step, gradients)
    for _ in range(32):
        step(gradients)
    assert (dnn.to_numpy(model.weight) == 1 - 2**-8).all()
    model.load_state_dict({"weight": np.full(5000, 3.0)})
    optimizer.lr = 0.5
    step(gradients)
    assert (dnn.to_numpy(model.weight) == 2.5).all()


@pytest.mark.parametrize("gradient", [np.float32([3e30, 4e30]), np.float64([3e200, 4e200])])
def test_a_gradient_whose_squares_overflow_is_not_clipped_to_zero(device, gradient):
    model = Bag(device, a=np.zeros_like(gradient))
    nn.SGD(model, 1, clip_norm=1).step(moved(device, {"a": gradient}))
    samples.assert_close(model.a, [-0.6, -0.8])


@pytest.mark.parametrize("size", [2, 9001])
@pytest.mark.parametrize(
    ("kind", "large"),
    [
        (np.float16, 6e4),
        (ml_dtypes.bfloat16, 3e38),
        *((np.float32, large) for large in (1e14, 1e18, 2e19, 3e38)),
        *((np.float64, large) for large in (3e38, 1e153, 1e155, 1.7e308)),
    ],
)
def test_large_finite_gradients_are_clipped_to_the_norm(device, kind, large, size):
    unit = random(size, np.float64)
    gradient = (unit / abs(unit).max() * large).astype(kind)
    model = Bag(device, a=np.zeros(size, kind), b=np.zeros(3, np.float32))
    gradients = moved(device, {"a": gradient, "b": np.zeros(3, np.float32)})
    nn.SGD(model, 1, clip_norm=1 / 64).step(gradients)
    direction = gradient.astype(np.float64) / large
    expected = -direction / np.linalg.norm(direction) / 64
    tolerance = {2: float(ml_dtypes.finfo(kind).eps), 4: 2e-6, 8: 1e-14}[gradient.itemsize]
    assert_near(model.a, expected, tolerance)
    assert not dnn.to_numpy(model.b).any()


def test_a_large_gradient_below_the_norm_is_not_clipped(device):
    model, gradient = Bag(device, a=np.zeros(2, np.float32)), np.float32([3e20, -4e20])
    nn.SGD(model, 1, clip_norm=6e20).step(moved(device, {"a": gradient}))
    assert (dnn.to_numpy(model.a) == -gradient).all()


def test_a_nan_is_not_clipped_away(device):
    model = Bag(device, a=random(2), b=random(2))
    gradients = moved(device, {"a": np.float32([np.nan, 1]), "b": random(2)})
    nn.SGD(model, 1, clip_norm=1).step(gradients)
    assert np.isnan(dnn.to_numpy(model.b)).all()


@pytest.mark.parametrize("build", [models.resnet, models.tagger])
def test_an_optimizer_refuses_a_model_that_has_moved(device, build):
    model = build().to(device)
    optimizer, gradients = nn.Adam(model), moved(device, {"fc.bias": random(5)})
    replay = dnn.capture(optimizer.step, gradients)
    model.to(device, dtype="float32")
    replay(gradients)
    model.to(dtype="float64")
    for step in (optimizer.step, replay):
        with pytest.raises(dnn.ArgumentError, match=r"Make the optimizer after model\.to"):
            step(gradients)


@pytest.mark.parametrize(
    ("gradients", "message"),
    [
        ({"w": random((3, 2))}, r"no parameter \['w'\]"),
        ({"weight": random((2, 3))}, r"the gradient of weight must have shape \(3, 2\)"),
        ({"weight": random((3, 2), np.float64)}, "the gradient of weight has dtype float64"),
        ({"weight": 1.0}, "the gradient of weight must be an array"),
        ({"bias": None, "x": random(2)}, "the gradient of no parameter"),
    ],
)
def test_a_refused_step_changes_nothing(gradients, message):
    model = nn.Dense(2, 3)
    optimizer, before = nn.Adam(model), snapshot(model.state_dict())
    with pytest.raises(dnn.Error, match=message):
        optimizer.step({"bias": random(3)} | gradients)
    assert_same_bits(model.state_dict(), before)
    assert repr(optimizer) == "<Adam with lr=0.001 after 0 steps>"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda model: nn.Adam(model.parameters()), "model must be the layer itself"),
        (lambda model: nn.SGD(model, -1), "SGD: lr must not be negative"),
        (lambda model: nn.SGD(model, 1, nesterov=True), "nesterov needs a momentum"),
        (lambda model: nn.SGD(model, 1, clip_norm=0), "clip_norm must be positive"),
        (lambda model: nn.AdamW(model, betas=0.9), "AdamW: betas must be two numbers"),
        (lambda model: nn.Adam(model, betas=(0.9, 1)), r"betas\[1\] must lie in \[0, 1\)"),
        (lambda model: nn.SGD(model, 1, accumulate=0), "accumulate must be"),
        (lambda model: nn.SGD(model, 1, accumulate=2**31), "accumulate must be below"),
        (lambda model: nn.SGD(model.freeze(), 1).step({}), "none is unfrozen"),
        (lambda model: nn.SGD(model, 1, loss_scale=128), "loss_scale must be .*dynamic"),
        (lambda model: nn.SGD(model, 1, groups=[]), "groups must be a dict"),
        (lambda model: nn.SGD(model, 1, groups={"bias": 0.1}), "a pattern of names with a dict"),
        (lambda model: nn.SGD(model, 1, groups={"*.bias": {}}), "no parameter.*weight, bias"),
        (lambda model: nn.SGD(model, 1, groups={"*": {"eps": 1}}), "weight_decay; got 'eps'"),
        (lambda model: nn.SGD(model, 1, groups={"*": {"lr": -1}}), r"\['\*'\]: lr must not be"),
        (lambda model: nn.SGD(model, 0, groups={"*": {"lr": 1}}), "with its full lr"),
        (lambda model: setattr(nn.Adam(model), "lr", np.nan), "lr must be a finite number"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(dnn.Error, match=message):
        make(nn.Dense(2, 3))


def test_a_setting_that_would_have_no_effect_cannot_be_assigned():
    with pytest.raises(AttributeError):
        nn.SGD(nn.Dense(2, 3), 1).momentum = 0.9


def test_a_repeated_step_still_refuses_a_gradient_that_it_would_overwrite(device):
    model = Bag(device, a=random(8), b=random(8))
    optimizer = nn.SGD(model, 1)
    for _ in range(2):
        optimizer.step(moved(device, {"a": random(8), "b": random(8)}))
    with pytest.raises(dnn.ArgumentError, match="parameter b overlaps the gradient of a"):
        optimizer.step(moved(device, {"a": model.b, "b": random(8)}))


def test_a_repeated_step_still_spoils_a_backward_pass_that_needs_the_old_weights(device):
    model, x = nn.Dense(4, 4).to(device), dnn.to_device(random((2, 4)), device)
    optimizer = nn.SGD(model, 1)
    for _ in range(3):
        y, backward = dnn.vjp(model, x)
        optimizer.step(backward(y))
        with pytest.raises(dnn.ArgumentError, match="overwritten by an anydnn call"):
            backward(y)


def test_repeated_steps_take_the_gradients_of_any_library(any_library):
    model, total = Bag(any_library.device, a=np.zeros(5000, np.float32)), 0
    optimizer = nn.SGD(model, 1)
    for gradient in random((4, 5000)):
        optimizer.step({"a": any_library.put(gradient)})
        total -= gradient
    assert_near(model.a, total, 1e-6)
