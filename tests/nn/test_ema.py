import ml_dtypes
import numpy as np
import pytest

import anydnn as dnn
from anydnn import nn
from tests import samples
from tests.nn import models
from tests.nn.models import Bag, assert_near, assert_same_bits, moved, snapshot
from tests.samples import random


@pytest.mark.parametrize("captured", [False, True])
def test_averages_follow_the_formula_in_any_dtype_as_the_decay_changes(device, captured):
    start = {f"long_{dtype}": random(9001, dtype) for dtype in samples.DTYPES}
    start |= {"filters": samples.channels_last(random((8, 64, 3, 3))), "one": random(())}
    model = Bag(device, empty=random((0, 3)), **start)
    ema, expected = nn.EMA(model, 0.5), {name: a.astype(np.float64) for name, a in start.items()}
    update = dnn.capture(ema.update) if captured else ema.update
    for step in range(20):
        values = {name: random(a.shape, a.dtype) for name, a in start.items()}
        model.load_state_dict(values, strict=False)
        ema.decay = decay = step / (step + 3)
        update()
        for name, value in values.items():
            expected[name] = decay * expected[name] + (1 - decay) * value.astype(np.float64)
    for name, average in expected.items():
        is_double = start[name].dtype == np.float64
        assert ema.state_dict()[name].dtype == (np.float64 if is_double else np.float32)
        assert_near(ema.state_dict()[name], average, 1e-14 if is_double else 1e-5, name)


@pytest.mark.parametrize("captured", [False, True])
def test_an_average_follows_steps_that_bfloat16_does_not_show(device, captured):
    model = Bag(device, a=np.ones(5000, ml_dtypes.bfloat16)).freeze()
    optimizer = nn.SGD(model, 2**-12)
    ema = nn.EMA(nn.Sequential(part=model), 0.5, optimizer=optimizer)
    update = dnn.capture(ema.update) if captured else ema.update
    update(), update()
    model.unfreeze()
    optimizer.step(moved(device, {"a": np.ones(5000, np.float32)}))
    update()
    assert (dnn.to_numpy(model.a) == 1).all()
    assert (dnn.to_numpy(ema.state_dict()["part.a"]) == 1 - 2**-13).all()
    dnn.fill(model.a, 3)
    update()
    assert (dnn.to_numpy(ema.state_dict()["part.a"]) == 2 - 2**-14).all()


def test_frozen_weights_and_infinite_constants_keep_their_bits(device):
    model = Bag(device, a=np.float32([0.1, -np.inf, 1e-30])).freeze()
    ema = nn.EMA(model, 0.999)
    ema.update()
    assert_same_bits(ema.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("build", "batch"), [(models.resnet, models.images), (models.tagger, models.words)]
)
def test_the_averages_load_into_a_second_model(build, batch):
    model, other, batch = build(), build(seed=1), batch()
    ema, before = nn.EMA(model, 0.25), snapshot(model.state_dict())
    models.trainer(model, nn.SGD(model, 0.1), "cpu", batch, captured=False)(batch)
    ema.update()
    other.load_state_dict(ema.state_dict())
    for name, now in model.state_dict().items():
        expected = 0.25 * before[name] + 0.75 * now if now.dtype.kind == "f" else now
        assert_near(other.state_dict()[name], expected, 1e-6, name)


def test_a_tied_parameter_has_one_average():
    model = nn.Sequential(nn.Dense(2, 2), nn.Dense(2, 2))
    model[1].weight = model[0].weight
    averages = nn.EMA(model, 0.5).state_dict()
    assert averages["0.weight"] is averages["1.weight"] is not model[0].weight


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: nn.EMA(model, 1.5), r"decay must lie in \[0, 1\]"),
        (lambda model: nn.EMA(model.parameters(), 0.5), "model must be the layer itself"),
        (lambda model: nn.EMA(model, 0.5, optimizer=model), "optimizer must be nn.SGD"),
        (lambda model: nn.EMA(nn.Dense(2, 2), 0, optimizer=nn.Adam(model)), "another model"),
        (lambda model: nn.EMA(nn.Flatten(), 0.5), "the model has no parameters"),
        (lambda model: (nn.EMA(model, 0.5), model.to(dtype="float16"))[0].update(), "after model"),
    ],
)
def test_bad_use_is_named(call, message):
    with pytest.raises(dnn.Error, match=message):
        call(nn.Dense(2, 2))
