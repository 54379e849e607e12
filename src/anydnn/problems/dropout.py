"""Dropout, and the one rule by which every engine decides what to drop."""

from dataclasses import dataclass

from anydnn.errors import ArgumentError
from anydnn.problems import checks
from anydnn.problems.problem import Problem, Tensor


@dataclass(frozen=True)
class Rate:
    """The probability of dropping an element.

    Element ``i`` gets word ``i % 4`` of Philox4x32-10, keyed by the seed, at the counter
    ``i // 4 + 2**64 * count``. It is kept if that word is at least `threshold`.
    """

    p: float = 0.0

    @classmethod
    def parse(cls, name: str, value: object) -> "Rate":
        p = checks.number(name, value)
        if not 0 <= p <= 1:
            raise ArgumentError(f"{name} must be a probability, from 0 to 1; got {value!r}")
        return cls(p)

    def __bool__(self) -> bool:
        return self.p > 0

    @property
    def threshold(self) -> int:
        return min(round(self.p * 2**32), 2**32 - 1)

    @property
    def gain(self) -> float:
        """What a kept element is multiplied by."""
        return 1 / (1 - self.p) if self.p < 1 else 0.0


@dataclass(frozen=True)
class Dropout(Problem):
    """``y = x * kept * gain``, which is its own adjoint. Elements count in row-major order.

    `key` is two packed uint64: the seed and the count. `y` may be `x` itself.
    """

    x: Tensor
    key: Tensor
    y: Tensor
    rate: Rate

    outputs = ("y",)
