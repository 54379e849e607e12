"""Small networks, each with its twin in PyTorch under the same names."""

from collections import OrderedDict

import numpy as np
import pytest

import anydnn as dnn
from anydnn import nn
from anydnn.nn.storage import describe
from tests.samples import random


class Bag(nn.Layer):
    """Nothing but parameters."""

    def __init__(self, device, **arrays):
        vars(self).update({name: dnn.to_device(a.copy("K"), device) for name, a in arrays.items()})

    def vjp(self, x, wrt, **mode):
        raise NotImplementedError


def moved(device, arrays):
    return {name: dnn.to_device(array, device) for name, array in arrays.items()}


def resnet(seed=0, dropout=0.0):
    """Named as torchvision's and timm's ResNets are."""
    rng = dnn.Generator(seed)

    def conv(inputs, outputs, size, stride=1):
        kernel = (size, size)
        return nn.Conv(
            inputs, outputs, kernel, stride=stride, padding=size // 2, bias=False, rng=rng
        )

    def block(inputs, outputs, stride):
        body = nn.Sequential(
            conv1=conv(inputs, outputs, 3, stride),
            bn1=nn.BatchNorm(outputs, activation="relu"),
            conv2=conv(outputs, outputs, 3),
            bn2=nn.BatchNorm(outputs, momentum=None),
        )
        downsample = None
        if stride > 1:
            downsample = nn.Sequential(conv(inputs, outputs, 1, stride), nn.BatchNorm(outputs))
        return nn.Residual(body, activation="relu", downsample=downsample)

    return nn.Sequential(
        conv1=conv(3, 8, 3),
        bn1=nn.BatchNorm(8),
        relu=nn.Activation("relu"),
        maxpool=nn.MaxPool(2),
        layer1=nn.Sequential(block(8, 8, 1), block(8, 16, 2)),
        pool=nn.GlobalAvgPool(),
        drop=nn.Dropout(dropout, rng=rng),
        fc=nn.Dense(16, 5, rng=rng),
    )


def torch_resnet():
    torch = pytest.importorskip("torch")
    t = torch.nn

    class Block(t.Module):
        def __init__(self, inputs, outputs, stride):
            super().__init__()
            self.conv1 = t.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            self.bn1 = t.BatchNorm2d(outputs)
            self.conv2 = t.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
            self.bn2 = t.BatchNorm2d(outputs, momentum=None)
            self.downsample = t.Identity()
            if stride > 1:
                conv = t.Conv2d(inputs, outputs, 1, stride, bias=False)
                self.downsample = t.Sequential(conv, t.BatchNorm2d(outputs))

        def forward(self, x):
            y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
            return (y + self.downsample(x)).relu()

    layers = OrderedDict(
        conv1=t.Conv2d(3, 8, 3, 1, 1, bias=False),
        bn1=t.BatchNorm2d(8),
        relu=t.ReLU(),
        maxpool=t.MaxPool2d(2),
        layer1=t.Sequential(Block(8, 8, 1), Block(8, 16, 2)),
        pool=t.AdaptiveAvgPool2d(1),
        flatten=t.Flatten(),
        fc=t.Linear(16, 5),
    )
    return t.Sequential(layers)


def images(dtype=np.float32):
    """A batch for `resnet`, with its labels."""
    return random((8, 3, 8, 8), dtype), random((8, 5)).argmax(axis=1)


def tagger(seed=0, dropout=0.0):
    rng = dnn.Generator(seed)
    keywords = {"layers": 2, "bidirectional": True, "batch_first": True, "dropout": dropout}
    return nn.Sequential(
        embed=nn.Embedding(11, 8, rng=rng),
        lstm=nn.LSTM(8, 8, output="last", rng=rng, **keywords),
        fc=nn.Dense(16, 5, rng=rng),
    )


def torch_tagger():
    torch = pytest.importorskip("torch")

    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding(11, 8)
            self.lstm = torch.nn.LSTM(8, 8, 2, bidirectional=True, batch_first=True)
            self.fc = torch.nn.Linear(16, 5)

        def forward(self, x):
            _, (h, _) = self.lstm(self.embed(x))
            return self.fc(torch.cat([h[-2], h[-1]], dim=1))

    return Tagger()


def words(dtype=None):
    """A batch for `tagger`, with its labels."""
    return random((8, 6, 11)).argmax(axis=2), random((8, 5)).argmax(axis=1)


def trainer(model, optimizer, device, batch, captured):
    """A function that takes one step on a batch of NumPy arrays, and gives the loss."""

    def step(x, labels):
        logits, backward = dnn.vjp(model, x, training=True, wrt=model.parameters())
        loss, loss_backward = dnn.vjp(dnn.cross_entropy, logits, labels)
        optimizer.step(backward(loss_backward()["logits"]))
        return loss

    def placed(arrays):
        return [dnn.to_device(array, device) for array in arrays]

    run = dnn.capture(step, *placed(batch)) if captured else step
    return lambda batch: float(dnn.to_numpy(run(*placed(batch))))


def device_of(array):
    return str(describe(array)[1])


def snapshot(arrays):
    return {name: dnn.to_numpy(array).copy() for name, array in arrays.items()}


def assert_same_bits(found, expected):
    assert list(found) == list(expected)
    for name, array in snapshot(found).items():
        other = dnn.to_numpy(expected[name])
        assert (array.dtype, array.shape) == (other.dtype, other.shape), name
        assert array.tobytes() == other.tobytes(), name


def assert_near(found, expected, tolerance, name=""):
    """Within a part of the largest expected value."""
    expected = dnn.to_numpy(expected.detach() if hasattr(expected, "detach") else expected)
    found, expected = (np.asarray(a, np.float64) for a in (dnn.to_numpy(found), expected))
    assert found.shape == expected.shape, name
    limit = tolerance * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(found, expected, 0, limit, equal_nan=False, err_msg=name)
