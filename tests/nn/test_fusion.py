import numpy as np
import pytest

import anydnn as dnn
from anydnn import nn
from tests.captures import kinds
from tests.nn import models
from tests.nn.models import assert_near, assert_same_bits, snapshot
from tests.samples import random


def _trained(model, device):
    """With random values in the place of the norms' ones and zeros."""
    for name, a in model.state_dict().items():
        if a.ndim:
            is_variance = name.endswith("var")
            new = np.abs(random(a.shape)) + 0.5 if is_variance else random(a.shape, scale=0.5)
            dnn.transform(dnn.to_device(new, str(a.device)), out=a)
    return model.to(device)


@pytest.mark.parametrize(("kind", "tolerance"), [("float32", 1e-5), ("float16", 5e-3)])
def test_a_resnet_runs_on_convolutions_alone(device, kind, tolerance):
    model, (x, _) = _trained(models.resnet(dropout=0.5), device), models.images(kind)
    expected = model(dnn.to_device(x.astype(np.float32), device))
    fused = nn.fuse(model.to(dtype=kind))
    x = dnn.to_device(x, device)
    assert_near(fused(x), expected, tolerance)
    replay = dnn.capture(fused)
    assert_near(replay(x), expected, tolerance)
    assert kinds(replay)["Conv"] == 7
    assert kinds(replay).keys() <= {"Conv", "MaxPool", "Reduce", "Copy"}
    assert fused.conv1.weight.strides == model.conv1.weight.strides


def _shared():
    conv = nn.Conv(4, 4, (1, 1))
    return [conv, nn.BatchNorm(4), conv, nn.BatchNorm(4), conv]


_LAST = {"layout": "channels_last"}
_ROWS = {
    "transposed": (lambda: [nn.ConvTranspose(4, 6, (2, 2), groups=2), nn.BatchNorm(6)], 1),
    "channels-last": (lambda: [nn.Conv(4, 3, (2, 2), **_LAST), nn.BatchNorm(3, **_LAST)], 1),
    "other-axis": (lambda: [nn.Conv(4, 4, (1, 1)), nn.BatchNorm(4, **_LAST)], 2),
    "activated": (lambda: [nn.Conv(4, 4, (1, 1)), nn.Activation("elu"), nn.BatchNorm(4)], 2),
    "two-norms": (
        lambda: [
            nn.Conv(4, 4, (1, 1)),
            nn.Dropout(0.5),
            nn.BatchNorm(4, affine=False),
            nn.BatchNorm(4, activation="leaky_relu", coef=0.3),
            nn.Activation("tanh"),
        ],
        2,
    ),
    "dense": (lambda: [nn.Dense(4, 4), nn.BatchNorm(4), nn.Activation("elu", coef=2)], 2),
    "instance": (lambda: [nn.InstanceNorm(4), nn.DropPath(0.5), nn.Activation("elu")], 1),
    "shared": (_shared, 3),
}


@pytest.mark.parametrize("name", _ROWS)
def test_only_what_keeps_the_function_is_merged(device, name):
    layers, count = _ROWS[name]
    model, x = _trained(nn.Sequential(*layers()), device), dnn.to_device(random((4,) * 4), device)
    fused = nn.fuse(model)
    assert len(fused) == count
    assert_near(fused(x), model(x), 1e-5)


@pytest.mark.parametrize("build", [models.resnet, models.tagger])
def test_the_original_is_unchanged_and_shares_nothing(device, build):
    model = _trained(build(), device)
    before, text = snapshot(model.state_dict()), repr(model)
    _trained(nn.fuse(model), device)
    assert_same_bits(model.state_dict(), before)
    assert repr(model) == text
