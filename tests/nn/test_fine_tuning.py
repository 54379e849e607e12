"""Groups, accumulation, loss scaling and master weights."""

import copy
import gc
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import pytest

import anydnn as dnn
from anydnn import nn
from anydnn.problems.update import PATIENCE
from tests import samples
from tests.nn import models
from tests.nn.models import Bag, assert_near, assert_same_bits, moved, snapshot
from tests.samples import random

sixteen = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])


def _inner(model, gradients):
    """A loss whose gradients are the given ones."""
    own = model.parameters()
    return sum((own[name].astype("float32") * g).sum() for name, g in gradients.items())


@pytest.mark.parametrize(
    ("wrap", "kind", "other"),
    [
        (lambda f: f, "SGD", {"momentum": 0.5}),
        (dnn.capture, "AdamW", {"betas": (0.5, 0.9), "eps": 1e-3}),
    ],
    ids=["eager", "captured"],
)
def test_a_network_follows_pytorch_with_groups_accumulation_and_unfreezing(
    device, wrap, kind, other
):
    torch = pytest.importorskip("torch")
    model = nn.Sequential(
        body=nn.Sequential(nn.Dense(6, 8, bias=False), nn.BatchNorm(8), nn.Activation("tanh")),
        head=nn.Dense(8, 3),
    ).to(device, dtype="float64")
    t, twin = torch.nn, torch.nn.Sequential()
    twin.body = t.Sequential(t.Linear(6, 8, bias=False), t.BatchNorm1d(8), t.Tanh())
    twin.head = t.Linear(8, 3)
    model.load_state_dict(twin.double().state_dict())
    model.body.freeze(), twin.body.eval().requires_grad_(False)
    groups = {"*": {"weight_decay": 0.2}, "head.*": {"lr": 0.1, **other}}
    groups["*.bias"] = {"weight_decay": 0}
    optimizer = getattr(nn, kind)(model, 0.02, groups=groups, accumulate=3, clip_norm=0.3)
    twin_groups = [
        {"params": [p], "weight_decay": 0 if "bias" in name else 0.2}
        | ({"lr": 0.1, **other} if "head" in name else {})
        for name, p in twin.named_parameters()
    ]
    twin_optimizer = getattr(torch.optim, kind)(twin_groups, 0.02)
    warm_up = torch.optim.lr_scheduler.LambdaLR(twin_optimizer, lambda step: min(step / 4, 1))
    ema = nn.EMA(model, 0.8, optimizer=optimizer)
    average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.8)
    twin_ema = torch.optim.swa_utils.AveragedModel(twin, multi_avg_fn=average, use_buffers=True)
    twin_ema.update_parameters(twin)

    @wrap
    def step(x, labels):
        loss = lambda model: dnn.cross_entropy(model(x, training=True), labels)  # noqa: E731
        optimizer.step(optimizer.value_and_grad(loss)(model)[1])
        ema.update()

    for call in range(72):
        if call == 22:  # in the middle of an accumulation
            model.body.unfreeze(), twin.body.train().requires_grad_()
        if call == 60:
            model.head.freeze(), twin.head.requires_grad_(False)
        x, labels = random((5, 6), np.float64), random((5, 3)).argmax(axis=1)
        optimizer.lr = 0.02 * min(call // 3 / 4, 1)
        step(dnn.to_device(x, device), dnn.to_device(labels, device))
        (t.functional.cross_entropy(twin(torch.tensor(x)), torch.tensor(labels)) / 3).backward()
        if call % 3 == 2:
            t.utils.clip_grad_norm_(twin.parameters(), 0.3)
            twin_optimizer.step(), twin_optimizer.zero_grad(), warm_up.step()
            twin_ema.update_parameters(twin)
    assert optimizer.steps == 20
    for name, expected in twin.state_dict().items():
        assert_near(model.state_dict()[name], expected, 1e-10, name)
        if expected.is_floating_point():
            assert_near(ema.state_dict()[name], twin_ema.module.state_dict()[name], 1e-10, name)


@pytest.mark.parametrize(
    ("wrap", "accumulate"), [(lambda f: f, 1), (dnn.capture, 2)], ids=["eager", "captured"]
)
def test_loss_scaling_follows_pytorchs_scaler(device, wrap, accumulate):
    torch = pytest.importorskip("torch")
    start = {"narrow": random(9001, np.float16), "wide": random(7)}
    model, twins = Bag(device, **start), {n: torch.tensor(np.float32(a)) for n, a in start.items()}
    optimizer = nn.Adam(model, 0.01, clip_norm=0.01, accumulate=accumulate, loss_scale="dynamic")
    twin_optimizer = torch.optim.Adam([twin.requires_grad_() for twin in twins.values()], 0.01)
    scaler = torch.amp.GradScaler("cpu")
    step = wrap(lambda given: optimizer.step(optimizer.value_and_grad(_inner)(model, given)[1]))
    spoilt = {3: ("narrow", 100), 8: ("wide", np.nan), 9: ("wide", -np.inf), 20: ("narrow", 1e3)}
    for call in range(24 * accumulate):
        # Unscaled, most of these would be zero in float16. Scaled, they are exact.
        gradients = {n: np.round(random(a.shape) * 50) / 2**30 for n, a in start.items()}
        gradients["wide"] *= 2 ** (call % 20)
        if call in spoilt:
            gradients[spoilt[call][0]][-1] = spoilt[call][1]
        step(moved(device, gradients))
        loss = sum(
            (twins[n].half() if n == "narrow" else twins[n]).float() @ torch.tensor(g)
            for n, g in gradients.items()
        )
        scaler.scale(loss).backward()
        if call % accumulate == accumulate - 1:
            for twin in twins.values():
                twin.grad /= accumulate
            scaler.unscale_(twin_optimizer)
            torch.nn.utils.clip_grad_norm_(twins.values(), 0.01)
            scaler.step(twin_optimizer), scaler.update(), twin_optimizer.zero_grad()
        assert optimizer.loss_scale == scaler.get_scale()
    assert optimizer.steps == twin_optimizer.state[twins["wide"]]["step"] < 24
    assert_near(optimizer._state["master/narrow"], twins["narrow"], 2e-6)
    assert_near(model.wide, twins["wide"], 2e-6)


def test_the_scale_doubles_after_enough_finite_updates_and_never_reaches_zero(device):
    model = Bag(device, a=np.zeros(1, np.float32))
    optimizer = nn.SGD(model, 1, loss_scale="dynamic")
    good, bad = (
        optimizer.value_and_grad(_inner)(model, moved(device, {"a": np.float32([x])}))[1]
        for x in (0, np.nan)
    )
    for gradients, count, scale in [(good, PATIENCE - 1, 16), (good, 1, 17), (bad, 200, -24)]:
        for _ in range(count):
            optimizer.step(gradients)
        assert optimizer.loss_scale == 2.0**scale


def test_the_loss_is_returned_unscaled_and_scaling_cannot_be_forgotten():
    model, x = nn.Dense(2, 1), random((3, 2))
    optimizer, before = nn.SGD(model, 1, loss_scale="dynamic"), snapshot(model.state_dict())

    def loss(x, model):
        return model(x).sum(), x

    (expected, _), plain = dnn.value_and_grad(loss, 1, True)(x, model)
    (found, _), scaled = dnn.capture(optimizer.value_and_grad(loss, 1, True))(x, model)
    assert_near(found, expected, 1e-6)
    with pytest.raises(dnn.ArgumentError, match=r"optimizer\.value_and_grad"):
        optimizer.step(plain)
    for other in nn.SGD(model, 1), nn.SGD(model, 1, loss_scale="dynamic"):
        for step in other.step, dnn.capture(other.step):
            with pytest.raises(dnn.ArgumentError, match="another optimizer's loss scale"):
                step(scaled)
    optimizer.step(scaled)
    assert_near(model.weight, before["weight"] - plain["weight"], 1e-6)


@sixteen
def test_gradients_are_summed_in_float32_whatever_their_dtype_and_order(device, dtype):
    shape = (8, 160, 2, 2)
    model = Bag(device, a=samples.channels_last(np.zeros(shape, dtype)))
    optimizer, fine = nn.SGD(model, 1, accumulate=4), random(shape) / 4096
    for gradient in [
        np.full(shape, 2, dtype),
        fine,
        np.asfortranarray(fine),
        np.full(shape, -2, dtype),
    ]:
        assert not dnn.to_numpy(model.a).any()
        optimizer.step(moved(device, {"a": gradient}))
    assert_near(optimizer._state["master/a"], -(2 + fine + fine - 2) / 4, 0)


@sixteen
def test_a_16_bit_parameter_takes_a_float32_gradient_unrounded(device, dtype):
    model, gradient = Bag(device, a=np.zeros(9001, dtype), b=np.zeros(3, dtype)), random(9001)
    optimizer = nn.SGD(model, 1)
    optimizer.step(moved(device, {"a": gradient, "b": np.ones(3, dtype)}))
    assert_same_bits({"a": optimizer._state["master/a"]}, {"a": -gradient})
    assert_same_bits(model.state_dict(), {"a": (-gradient).astype(dtype), "b": -np.ones(3, dtype)})


def test_a_missing_gradient_counts_as_zero_but_with_none_a_parameter_stays(device):
    model = Bag(device, **{name: np.ones(5000, np.float32) for name in "abc"})
    optimizer, four = nn.SGD(model, 1, weight_decay=0.5, accumulate=2), np.full(5000, 4, np.float32)
    for names, expected in [
        ("ab", (1, 1, 1)),
        ("b", (-1.5, -3.5, 1)),
        ("c", None),
        ("c", (-1.5, -3.5, -3.5)),
    ]:
        optimizer.step(moved(device, dict.fromkeys(names, four)))
        for name, value in zip("abc", expected or (), strict=False):
            assert (dnn.to_numpy(getattr(model, name)) == value).all()


def test_a_pattern_matches_a_tied_parameter_under_any_name():
    model = nn.Sequential(a=nn.LayerNorm(1), b=nn.LayerNorm(1))
    model.b.bias = model.a.bias
    nn.SGD(model, 1, groups={"b.bias": {"lr": 3}}).step({"a.bias": np.float32([1])})
    assert model.a.bias == -3


def test_a_frozen_parameter_has_no_state_and_its_gradient_is_refused():
    model = nn.Sequential(nn.LayerNorm(2), nn.LayerNorm(2)).freeze()
    optimizer = nn.Adam(model, groups={"0.*": {"lr": 1}})
    model[1].unfreeze()
    with pytest.raises(dnn.ArgumentError, match=r"gradient for 0\.bias, which is frozen"):
        optimizer.step({"0.bias": random(2), "1.bias": random(2)})
    assert not [name for name in optimizer._state if "/0." in name]


def test_a_capture_follows_the_optimizer_through_changes_that_it_did_not_see(device):
    model = nn.Sequential(nn.LayerNorm(1), nn.LayerNorm(1)).to(device)
    optimizer = nn.SGD(model, 1, momentum=0.5)
    gradients = moved(device, {"1.bias": np.float32([1])})
    step = dnn.capture(lambda gradients: optimizer.step(gradients))
    step(gradients)
    model[0].freeze(), optimizer.step(gradients), model.unfreeze()
    step(gradients)
    assert dnn.to_numpy(model[1].bias) == -4.25
    optimizer = nn.SGD(model.to(dtype="float64").to(dtype="float32"), 1)
    step(gradients)
    assert dnn.to_numpy(model[1].bias) == -5.25


def _masters(optimizer):
    optimizer._refresh()
    return {name: optimizer._state[f"master/{name}"] for name in optimizer._names}


def test_a_model_that_only_serves_keeps_no_float32_values():
    weights = nn.Dense(512, 512).state_dict()
    for size in 2, 512:  # the first round fills caches
        tracemalloc.start()
        try:
            model = nn.Dense(size, size).to(dtype="bfloat16")
            model.load_state_dict(weights if size == 512 else model.state_dict())
            nn.SGD(model, 1).step({"bias": random(size)})
            gc.collect()
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert 2 * 512**2 < held < 3 * 512**2


def test_masters_go_with_their_optimizer_and_need_no_collection():
    model = nn.Dense(4, 4).to(dtype="bfloat16")
    optimizer = nn.Adam(model)
    for _ in range(2):
        optimizer.step({"bias": random(4)})
    kept = [weakref.ref(optimizer._state[name]) for name in ("master/bias", "exp_avg/bias")]
    gc.disable()
    try:
        del optimizer
        assert [reference() for reference in kept] == [None, None]
    finally:
        gc.enable()


def test_evaluating_other_weights_in_the_model_loses_no_masters(device):
    model = nn.Dense(4, 4).to(device, dtype="bfloat16")
    optimizer = nn.SGD(model, 1)
    optimizer.step(moved(device, {"bias": random(4)}))
    before, backup = snapshot(_masters(optimizer)), snapshot(model.state_dict())
    model.load_state_dict(nn.Dense(4, 4).state_dict())
    model.load_state_dict(backup)
    assert_same_bits(_masters(optimizer), before)


def test_a_copy_of_an_optimizer_goes_on_by_itself():
    model = models.tagger().to(dtype="bfloat16")
    optimizer = nn.Adam(model, accumulate=2)
    pairs = [(model, optimizer, nn.EMA(model, 0.5, optimizer=optimizer))]
    for call in range(6):
        gradients = {name: random(p.shape) for name, p in model.parameters().items()}
        pairs += [copy.deepcopy(pairs[0])] if call == 3 else []
        for _, optimizer, ema in pairs:
            optimizer.step(gradients), ema.update()
    for one, other in zip(*pairs, strict=True):
        assert_same_bits(*(getattr(x, "_state", None) or x.state_dict() for x in (one, other)))


def test_captured_gradients_see_the_steps_and_the_scale_of_an_optimizer_outside(device):
    found, x = [], dnn.to_device(random((4, 3), np.float16), device)
    for wrap in (lambda f: f), dnn.capture:
        model = nn.Dense(3, 4, rng=0)
        optimizer = nn.SGD(model.to(device, dtype="float16"), 0.3, loss_scale="dynamic")
        gradients = wrap(optimizer.value_and_grad(lambda model: (model(x) ** 2).mean()))
        for _ in range(8):
            optimizer.step(gradients(model)[1])
        assert 0 < optimizer.steps < 8
        found.append(model.weight)
    assert_near(*found, 1e-2)


def test_steps_that_need_much_scratch_repeat(device):
    model, gradient = Bag(device, a=np.zeros((600, 600), np.float32)), random((600, 600))
    optimizer = nn.SGD(model, 1, clip_norm=1e9)
    for _ in range(3):
        optimizer.step(moved(device, {"a": np.asfortranarray(gradient)}))
    assert_near(model.a, -3 * gradient, 1e-6)


def test_a_model_that_holds_its_optimizer_can_be_copied():
    model = nn.LayerNorm(1)
    model.optimizer = nn.SGD(model, 1)
    twin = copy.deepcopy(model)
    twin.optimizer.step({"bias": np.float32([1])})
    assert (model.bias, twin.bias) == (0, -1)
