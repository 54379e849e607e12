"""What a layer makes of its `rng`."""

import numpy as np

from anydnn.arrays.host import LiveData
from anydnn.ops.random import Generator, Rng, key


def sampler(rng: Rng) -> np.random.Generator:
    """The source of a layer's first values. A `Generator` gives each layer another."""
    seed = key(rng)
    if isinstance(seed, LiveData):
        seed.settle()
    return np.random.default_rng(seed.values)


def advancing(rng: Rng) -> Generator:
    """The source of a layer's masks, which differ from call to call even for a fixed seed."""
    return rng if isinstance(rng, Generator) else Generator(rng)
