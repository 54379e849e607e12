"""The activation functions, by name."""

import math
from dataclasses import dataclass

from anydnn.errors import ArgumentError
from anydnn.problems import checks

KINDS: dict[str, float | None] = {
    "identity": None,
    "relu": None,
    "clipped_relu": 6.0,
    "leaky_relu": 0.01,
    "elu": 1.0,
    "sigmoid": None,
    "tanh": None,
    "swish": 1.0,
    "gelu": None,
    "gelu_tanh": None,
    "softplus": 1.0,
    "hardsigmoid": None,
    "hardswish": None,
    "mish": None,
}
"""Each activation, with the default of its coefficient if it has one."""

_ALIASES = {"silu": "swish", "relu6": "clipped_relu"}
"""Other names for an activation with its default coefficient."""

# gelu_tanh(x) = x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x**3), as 1 + tanh(u) = 2 sigmoid(2 u).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
FLAT = 1000
"""Beyond this, every gate is exactly 0 or 1. Clipping to it keeps an infinity from giving NaN."""


@dataclass(frozen=True)
class Activation:
    kind: str = "identity"
    coef: float = 0.0

    @classmethod
    def parse(cls, name: str, kind: object, coef: object) -> "Activation":
        kind = checks.choice(name, "identity" if kind is None else kind, [*KINDS, *_ALIASES])
        if coef is None:
            kind = _ALIASES.get(kind, kind)
            return cls(kind, KINDS[kind] or 0.0)
        if KINDS.get(kind) is None:
            takers = ", ".join(other for other, value in KINDS.items() if value is not None)
            raise ArgumentError(f"coef is for {takers}; got coef={coef!r} with {kind!r}")
        value = checks.number("coef", coef)
        if value <= 0 and kind in ("clipped_relu", "softplus"):
            raise ArgumentError(f"coef must be positive for {kind!r}; got {coef!r}")
        return cls(kind, value)

    def __bool__(self) -> bool:
        return self.kind != "identity"

    @property
    def needs_input(self) -> bool:
        """Whether the derivative takes the input. The others follow from the result."""
        return self.kind not in ("identity", "relu", "sigmoid", "tanh")


IDENTITY = Activation()
