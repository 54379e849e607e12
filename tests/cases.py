"""Hypothesis strategies for the arguments of `check`."""

import math
import os

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

import anydnn as dnn
from tests import samples

KINDS = {
    "identity": None,
    "relu": None,
    "clipped_relu": 0.75,
    "leaky_relu": 0.3,
    "elu": 0.5,
    "sigmoid": None,
    "tanh": None,
    "swish": 1.7,
    "gelu": None,
    "gelu_tanh": None,
    "softplus": 2.0,
    "hardsigmoid": None,
    "hardswish": None,
    "mish": None,
    "silu": None,
    "relu6": None,
}
"""Each activation, with a coefficient that is not its default."""
MODES = ("zeros", "reflect", "symmetric", "replicate", "circular")
BLENDS = ((0.5, 0), (1, 1), (-1.5, 0.75))
IS_FULL = bool(os.environ.get("ANYDNN_FULL_TESTS"))
"""Whether to try far more cases than a usual run has time for."""
IS_BRIEF = len(dnn.devices()) > 1 and not IS_FULL
"""On a GPU nearly every new case compiles a kernel, so the soak is left to try many."""


def kinks(kind, coef=None):
    """The inputs at which an activation's slope jumps."""
    if kind in ("clipped_relu", "relu6"):
        return 0, coef or 6
    if kind in ("hardsigmoid", "hardswish"):
        return -3, 3
    return (0,) if kind in ("relu", "leaky_relu", "elu") else ()


def examples(count):
    """Settings for that many draws, or for a quarter of them if the run `IS_BRIEF`."""
    return settings(max_examples=max(-(-count // 4), 3) if IS_BRIEF else count)


class Draw:
    """Uniform choices from a seed. Hypothesis' own draws would spend most of a few examples on
    small changes to the simplest case."""

    def __init__(self, seed):
        self.seed = seed
        self._generator = np.random.default_rng(seed)

    def __repr__(self):
        return f"Draw({self.seed})"

    def one_of(self, *choices):
        return choices[self.between(0, len(choices) - 1)]

    def between(self, low, high):
        return int(self._generator.integers(low, high + 1))

    def each(self, rank, *choices):
        return tuple(self.one_of(*choices) for _ in range(rank))

    def placed(self, arrays, has_layout=True, has_blend=True):
        """`arrays`, in some layout and forms, and the keywords of `check` that go with them."""
        keywords = {"blend": self.one_of(None, self.one_of(*BLENDS))} if has_blend else {}
        if has_layout and self.one_of(False, False, True):
            keywords["layout"] = "channels_last"
            arrays = {n: np.moveaxis(a, 1, -1) if a.ndim > 1 else a for n, a in arrays.items()}
        shared = self.one_of(samples.row_major, samples.channels_last, None)
        if shared is None:
            keywords["form"] = self.one_of(*samples.FORMS)
        forms = [shared] if shared else [*samples.FORMS, samples.broadcast]
        return {name: self.one_of(*forms)(a) for name, a in arrays.items()}, keywords

    def activation(self):
        kind = self.one_of(None, "relu", self.one_of(*KINDS))
        return {"activation": kind, "coef": self.one_of(None, KINDS.get(kind))}

    def padding(self, limits, *names):
        """One of its spellings, with no more than `limits` cells at an end of each axis."""
        return self.one_of(
            self.between(0, min(limits)),
            tuple(self.between(0, limit) for limit in limits),
            [(self.between(0, limit), self.between(0, limit)) for limit in limits],
            *([self.one_of(*names)] if names else []),
        )

    def spatial(self, least):
        return tuple(n + self.between(0, (24, 8, 3)[len(least) - 1]) for n in least)


@st.composite
def draws(draw):
    seed = draw(st.integers(0, 2**32 - 1))
    samples.reseed(seed)
    return Draw(seed)


def filters(shape, dtype, fan_in=None):
    """Weights that keep a result at about unit size, where no activation saturates."""
    return samples.random(shape, dtype, max(fan_in or math.prod(shape[1:]), 1) ** -0.5)


def extents(size, dilation):
    return tuple((k - 1) * d + 1 for k, d in zip(size, dilation, strict=True))
