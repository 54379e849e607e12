"""Keys and generators as the operands of calls.

A state is a seed and a count of 64 bits each. Here it is four 32-bit *words*, low ones first, since
JAX has those in every mode.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anydnn.arrays.jax import seed_words
from anydnn.errors import DTypeError
from anydnn.ops.random import Generator


@dataclass(frozen=True)
class Drawn:
    """An `rng` that is the state of a generator."""

    words: Any


@dataclass(frozen=True)
class RandomState:
    """An `rng` that is already the operand of a call, so that a second call has the same mask."""

    words: Any


class Keyed(Generator):
    """A layer's generator, whose state has become a JAX array."""

    words: Any

    @staticmethod
    def over(words: Any) -> Generator:
        """For words that are a NumPy array, it is a plain one."""
        if isinstance(words, np.ndarray) and (words.shape, words.dtype) == ((4,), np.uint32):
            made = Generator(0)
            made.state = words.view(np.uint64)
            return made
        keyed = Keyed.__new__(Keyed)
        keyed.words = words
        return keyed

    @property
    def _state(self) -> tuple[int, int]:
        seed, count = np.asarray(self.words).view(np.uint64).tolist()
        return seed, count

    @_state.setter
    def _state(self, state: tuple[int, int]) -> None:
        self.words = jnp.asarray(np.array(state, np.uint64).view(np.uint32))

    def __repr__(self) -> str:
        return f"<Generator with the state {self.words}>"


def words_of(generator: Generator) -> Any:
    return generator.words if isinstance(generator, Keyed) else generator.state.view(np.uint32)


def seeded(key: Any) -> Any:
    """The state of a new generator with the key's seed."""
    return jnp.pad(seed_words(key)[::-1], (0, 2))


def advanced(words: Any) -> Any:
    """The state after one draw."""
    return words + jnp.uint32([0, 0, 1, 0]).at[3].set((~words[2] == 0).astype(np.uint32))


class _Fixed(Generator):
    def __init__(self, *state: int) -> None:
        self._fixed = np.array(state, np.uint64)

    def _draw(self) -> Any:
        return self._fixed


def operand(words: Any, prepare: Callable[[Generator], Any]) -> Any:
    """What an op draws, through the `LiveData` that it prepares, from a generator in this state.

    Each number that it draws is a constant plus multiples of the seed and the count, modulo 2**64.
    So three states give the formula.
    """
    if (words.shape, words.dtype) != ((4,), np.uint32):
        raise DTypeError(
            f"the state of a generator has become {words.dtype} {words.shape}. In jax.tree.map "
            "over a model, leave the leaves that hold integers as they are"
        )
    draws = [prepare(_Fixed(*state)).draw() for state in ((0, 0), (1, 0), (0, 1))]
    start, *others = np.array(draws, np.uint64)
    shifts = np.arange(0, 64, 8, dtype=np.uint64)[:, None]
    factors = np.concatenate([*[(other - start) << shifts for other in others], [start]])
    return _combined(words, tuple(map(tuple, factors.view(np.uint16).tolist())))


@partial(jax.jit, static_argnums=1)
def _combined(words: Any, factors: tuple[tuple[int, ...], ...]) -> Any:
    """`factors` has a row for each byte of the state and one to add, in 16-bit digits."""
    table = np.array(factors, np.uint32).reshape(len(factors), -1, 4)
    parts = jax.lax.bitcast_convert_type(words, np.uint8).astype(np.uint32).reshape(-1, 1, 1)
    a, b, c, d = ((parts * table[:-1]).sum(0, np.uint32) + table[-1]).T
    carry = (b + (a >> 16)) >> 16
    return jnp.stack([a + (b << 16), c + carry + (d << 16)], 1).reshape(-1)
