"""What people write out of habit from PyTorch either works or says what to do."""

import copy
import pickle
from dataclasses import dataclass

import numpy as np
import pytest

import anydnn as dnn
from anydnn import nn


@pytest.mark.parametrize(
    ("owner", "name", "advice"),
    [
        (nn.Dense(2, 2), "eval", r"Dense has no attribute 'eval'.*model\(x\) evaluates"),
        (nn.Sequential(), "train", "training=True"),
        (nn.LSTM(2, 2), "requires_grad_", "freeze"),
        (nn.AdamW(nn.Dense(2, 2)), "zero_grad", "AdamW has no .* Leave the call out"),
        (nn.SGD(nn.Dense(2, 2), 1), "param_groups", "optimizer.lr"),
        (object.__new__(dnn.Array), "backward", "anydnn.grad"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_method_of_pytorchs_is_absent_and_says_what_to_write(owner, name, advice):
    with pytest.raises(AttributeError, match=advice):
        getattr(owner, name)
    assert not hasattr(owner, name)
    assert not hasattr(type(owner), name)


def test_backward_in_a_captured_step_says_what_to_write(device):
    with pytest.raises(AttributeError, match=r"Use anydnn\.grad"):
        dnn.capture(lambda x: x.sum().backward())(dnn.to_device(np.ones(2, np.float32), device))


class Loops:
    def train(self):
        return "the mixin's"


@dataclass
class Own(nn.Layer, Loops):
    children: list

    def eval(self):
        return "its own"


def test_a_model_may_use_those_names_itself():
    model = Own([nn.Sequential(half=nn.Dense(2, 1, bias=False))])
    for twin in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert (twin.train(), twin.eval()) == ("the mixin's", "its own")
        assert twin.children[0].half.weight is twin.parameters()["children.0.half.weight"]


@pytest.mark.parametrize(
    ("layer", "name"),
    [(nn.Dropout(0.5), "p"), (nn.BatchNorm(2), "momentum"), (nn.Conv(1, 1, (3,)), "stride")],
)
def test_a_setting_that_would_have_no_effect_cannot_be_assigned(layer, name):
    with pytest.raises(AttributeError, match=f"{name} cannot change once the layer is made"):
        setattr(layer, name, 0)


def test_a_subclass_may_keep_a_setting_as_an_attribute():
    class Strided(nn.Conv):
        def __init__(self, stride):
            super().__init__(1, 1, (1,), stride=stride)
            self.stride = stride

    assert Strided(2).stride == 2


@pytest.mark.parametrize("other", [nn.Identity, abs, dnn.capture(nn.Dense(2, 2))], ids=type)
@pytest.mark.parametrize("kind", [nn.Sequential, nn.Concat, nn.Residual])
def test_what_a_container_would_not_call_cannot_replace_a_layer(kind, other):
    model = kind(nn.Identity(), head=(head := nn.Dense(2, 2)))
    with pytest.raises(dnn.DTypeError, match="head must be a layer"):
        model.head = other
    assert model.head is head
