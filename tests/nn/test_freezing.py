import copy

import numpy as np
import pytest

import anydnn as dnn
from anydnn import nn
from tests.nn import models
from tests.nn.models import assert_near, assert_same_bits, snapshot
from tests.samples import random


def _loss(model, x, labels):
    return dnn.cross_entropy(model(x, training=True), labels)


def test_a_frozen_layer_has_no_gradient_and_passes_pytorchs_on(device):
    torch = pytest.importorskip("torch")
    model, twin, (x, labels) = models.resnet().to(device), models.torch_resnet(), models.images()
    model.load_state_dict(twin.state_dict())
    model.layer1.freeze()[1].unfreeze().downsample.freeze()
    for part in twin.layer1[0], twin.layer1[1].downsample:
        part.eval().requires_grad_(False)
    found = dnn.grad(_loss)(model, *(dnn.to_device(a, device) for a in (x, labels)))
    torch.nn.functional.cross_entropy(twin(torch.tensor(x)), torch.tensor(labels)).backward()
    expected = {name: p.grad for name, p in twin.named_parameters() if p.requires_grad}
    assert found.keys() == expected.keys() == model.parameters().keys()
    for name, gradient in expected.items():
        assert_near(found[name], gradient, 2e-3, name)
    for name, array in twin.state_dict().items():
        assert_near(model.state_dict()[name], array, 2e-3, name)


def test_a_frozen_layer_keeps_nothing_for_the_backward_pass():
    model, x = nn.Sequential(nn.Dense(3, 3).freeze(), nn.Dense(3, 2)), random((4, 3))
    y, backward = dnn.vjp(model, x, wrt=model.parameters())
    expected = backward(y)
    dnn.fill(x, np.nan), dnn.fill(model[0].weight, np.nan)
    assert_same_bits(backward(y), expected)


class _Attribute(nn.Layer):
    def forward(self, x):
        return x * (1 + self.training)


class _Parameter(nn.Layer):
    def forward(self, x, training):
        return x * (1 + training)


class _Captured(nn.Layer):
    @dnn.capture
    def forward(self, x, *, training):
        return x * (1 + training)


class _OwnGradient(nn.Layer):
    def vjp(self, x, wrt, **mode):
        return x * (1 + mode["training"]), lambda dy: {"x": dy}


def test_a_frozen_layer_with_its_own_gradient_is_in_inference_mode():
    assert _OwnGradient().freeze()(np.ones(1), training=True) == 1


def test_a_frozen_layer_overrules_training_given_by_position():
    assert _Parameter().freeze()(np.ones(1), True) == 1


@pytest.mark.parametrize(
    "make", [_Attribute, _Parameter, _Captured, lambda: nn.Dropout(0.5, rng=0)]
)
def test_a_frozen_layer_is_in_inference_mode_whatever_the_caller_passes(make):
    layer, x = make(), random(64)
    for call in (
        lambda: layer(x, training=True),
        lambda: nn.Sequential(layer)(x, training=True),
        lambda: layer.vjp(x, frozenset("x"), training=True, lengths=None)[0],
    ):
        assert layer.freeze() is layer
        assert np.array_equal(call(), x)
        assert layer.unfreeze() is layer
        assert not np.array_equal(call(), x)


def test_a_capture_follows_freezing(device):
    model = models.resnet(dropout=0.5).to(device)
    batch = [dnn.to_device(array, device) for array in models.images()]
    step = dnn.capture(dnn.value_and_grad(_loss))
    everything = step(model, *batch)[1].keys()
    model[:-1].freeze()
    before = snapshot(model.state_dict())
    (first, gradients), (second, _) = step(model, *batch), step(model, *batch)
    assert list(gradients) == ["fc.weight", "fc.bias"]
    assert dnn.to_numpy(first) == dnn.to_numpy(second)
    assert_same_bits(model.state_dict(), before)
    model.unfreeze()
    assert step(model, *batch)[1].keys() == everything
    assert model.bn1.num_batches_tracked == 2


def test_freezing_inside_a_capture_is_refused():
    model = nn.Dense(2, 2)
    with pytest.raises(dnn.ArgumentError, match="whether Dense is frozen cannot be set inside"):
        dnn.capture(lambda x: model.freeze()(x), random((1, 2)))


def test_a_tied_parameter_is_frozen_while_either_layer_is():
    model = nn.Sequential(nn.Dense(2, 2), nn.Dense(2, 2))
    model[1].weight = model[0].weight
    model[1].freeze()
    assert list(dnn.grad(lambda model: model(random((1, 2))).sum())(model)) == ["0.bias"]
    model[1].unfreeze()
    assert list(model.parameters()) == ["0.weight", "0.bias", "1.bias"]


@pytest.mark.parametrize("build", [models.resnet, models.tagger])
@pytest.mark.parametrize("change", [copy.deepcopy, nn.fuse, lambda m: m.to(dtype="float16")])
def test_a_layer_stays_frozen_and_keeps_its_state(build, change):
    model = build().freeze()
    model.fc = nn.Dense(16, 3)
    assert model.state_dict().keys() == build().state_dict().keys()
    assert list(change(model).parameters()) == ["fc.weight", "fc.bias"]


def test_printing_counts_what_is_frozen():
    model = nn.Sequential(nn.Dense(2, 2).freeze(), nn.Dense(2, 1))
    assert repr(model).startswith("Sequential()  # 9 parameters, 6 frozen\n")


def test_a_slice_has_the_same_layers_under_the_same_names():
    model, (x, _) = models.resnet(), models.images()
    assert list(model[-2:].state_dict()) == ["fc.weight", "fc.bias"]
    assert list(model[::-3]) == [model.fc, model.layer1, model.bn1]
    assert np.array_equal(model[3:](model[:3](x)), model(x))
    assert model[:0](x) is x


@pytest.mark.parametrize("key", [-1, 1, "head"])
def test_an_assigned_layer_takes_the_name_and_a_capture_sees_it(key):
    model, x = nn.Sequential(nn.Dense(2, 2), head=nn.Dense(2, 2)), random((1, 2))
    predict = dnn.capture(model, x)
    model[key] = nn.Dense(2, 5)
    assert predict(x).shape == (1, 5)
    assert model.parameters()["head.bias"].shape == (5,)


@pytest.mark.parametrize(
    ("key", "layer", "error", "message"),
    [
        (1, nn.Identity(), IndexError, "no position 1 among 1 layers"),
        ("head", nn.Identity(), KeyError, "'head' is none of its own layers"),
        (slice(1), nn.Identity(), dnn.Error, "the position to assign to must be an int"),
        (0, "relu", dnn.DTypeError, "0 must be a layer"),
    ],
)
def test_a_bad_assignment_is_named(key, layer, error, message):
    with pytest.raises(error, match=message):
        nn.Sequential(nn.Flatten())[key] = layer
