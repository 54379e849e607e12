"""Small models that hold every kind of state, and ways to compare them."""

import jax
import numpy as np

import anydnn as dnn
from anydnn import nn
from anydnn.jax import apply, average, step
from tests.samples import assert_close


class Mixed(nn.Layer):
    """Statistics, one generator in four kinds of draw, a tied weight, and a forward of its own."""

    def __init__(self, momentum=0.1):
        rng = dnn.Generator(2**64 - 3)
        self.stem = nn.Sequential(
            nn.Conv(3, 8, (3,), padding=1, bias=False, layout="channels_last", rng=rng),
            nn.BatchNorm(8, momentum=momentum, activation="tanh", layout="channels_last"),
            nn.Dropout(0.25, rng=rng),
        )
        self.blocks = [
            nn.MultiHeadAttention(8, 2, dropout=0.25, rng=rng),
            nn.GRU(8, 8, layers=2, batch_first=True, dropout=0.25, rng=rng),
        ]
        self.skip, self.norm = nn.DropPath(0.25, rng=rng), nn.RMSNorm(8)
        self.hidden, self.head = nn.Dense(8, 8, rng=rng), nn.Dense(8, 8, rng=rng)
        self.head.weight = self.hidden.weight
        self.gain = np.full(8, 1.5, np.float32)
        rng.state = 2**64 - 3, 2**32 - 2  # both halves of the seed and of the count get a carry

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + self.skip(block(x))
        return self.head(self.hidden(self.norm(x).mean(axis=1)) * self.gain)


def small(seed=0):
    rng = dnn.Generator(seed)
    return nn.Sequential(
        body=nn.Dense(4, 6, bias=False, rng=rng),
        norm=nn.BatchNorm(6, activation="tanh"),
        drop=nn.Dropout(0.25, rng=rng),
        head=nn.Dense(6, 3, rng=rng),
    )


def started(dtype="float16", seed=0):
    """The first scales overflow in float16, so some updates are skipped."""
    model = small(seed).to(dtype=dtype)
    groups = {"head.*": {"lr": 0.03}, "*.bias": {"weight_decay": 0}}
    optimizer = nn.AdamW(
        model, 0.01, weight_decay=0.1, groups=groups, accumulate=2, loss_scale="dynamic"
    )
    return model, optimizer, nn.EMA(model, 0.75, optimizer=optimizer)


def error(y):
    return (y.astype(np.float32) ** 2).sum() / 8


def eager_step(state, x):
    model, optimizer, ema = state
    value, gradients = optimizer.value_and_grad(lambda m: error(m(x, training=True)))(model)
    optimizer.step(gradients)
    ema.update()
    return value


def pure_step(state, x):
    model, optimizer, ema = state

    def loss(model):
        y, model = apply(model, x, training=True)
        return error(y), model

    (value, model), gradients = optimizer.value_and_grad(loss, has_aux=True)(model)
    model, optimizer = step(model, optimizer, gradients)
    return (model, optimizer, average(model, ema, optimizer)), value


def assert_alike(found, expected, **keywords):
    """Two dicts of arrays of any library."""
    assert list(found) == list(expected)
    for name, array in expected.items():
        own, array = np.asarray(jax.device_get(found[name])), dnn.to_numpy(array)
        if array.dtype.kind in "iu":
            assert own.tolist() == array.tolist(), name
        else:
            assert_close(own, array, name=name, **keywords)


def state_of(model):
    return model.state_dict() | {name: rng.state for name, rng in model._generators().items()}
