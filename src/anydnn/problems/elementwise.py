"""Problems in which each output element comes from the input elements at the same place.

Inputs have the rank of the output, and broadcast along their axes of size 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anydnn.arrays.dtypes import FLOAT32, FLOAT64, DType
from anydnn.problems.activation import Activation
from anydnn.problems.expression import (
    Expression,
    Input,
    X,
    activated,
    inputs_of,
    sloped,
    substitute,
)
from anydnn.problems.problem import Problem, Tensor


@dataclass(frozen=True)
class Copy(Problem):
    """``y = x``. The dtypes are equal, or `y`'s is floating-point and `x`'s is real.

    Integers may also come from other integers or bool, and int64 from float64, rounded towards 0.
    """

    x: Tensor
    y: Tensor

    outputs = ("y",)


@dataclass(frozen=True)
class Copies(Problem):
    """``ys[i] = xs[i]``, all of one dtype. No output shares memory with any other tensor."""

    xs: tuple[Tensor, ...]
    ys: tuple[Tensor, ...]

    outputs = ("ys",)


@dataclass(frozen=True)
class Upload(Problem):
    """``y = x``, from host data to the GPU. Both are packed."""

    x: Tensor
    y: Tensor

    outputs = ("y",)


@dataclass(frozen=True)
class Fill(Problem):
    """A tensor as `value` is a number on the host: float64, or int64 if `y` holds integers."""

    y: Tensor
    value: float | Tensor = 0.0

    outputs = ("y",)


@dataclass(frozen=True)
class Apply(Problem):
    """``ys[i] = expressions[i](*inputs)``, for outputs of one shape, each with its own blend.

    Each tensor is floating-point or bool, with any strides. Arithmetic is in the widest of their
    accumulators, and is rounded only on its way into an output. An input on the host is one
    float64, and has no say in that. There may be no inputs.

    The inputs may instead be integers and bool, on the host too. Arithmetic is then in 64-bit
    integers, for expressions that have no constant and give whole numbers.

    An output may be the very same view as an input: every expression sees the old values.
    """

    expressions: tuple[Expression, ...]
    inputs: tuple[Tensor, ...]
    ys: tuple[Tensor, ...]

    outputs = ("ys",)

    @classmethod
    def of(cls, expression: Expression, inputs: tuple[Tensor, ...], y: Tensor) -> "Apply":
        return cls((expression,), inputs, (y,))

    @classmethod
    def activation(
        cls, activation: Activation, terms: tuple[Tensor | None, ...], y: Tensor
    ) -> "Apply":
        """``y = activation(sum(terms))``, without those that are None."""
        present = tuple(filter(None, terms))
        total = sum(map(Input, range(1, len(present))), start=X)
        return cls.of(activated(activation, total), present, y)

    @classmethod
    def slope(cls, activation: Activation, dy: Tensor, z: Tensor, dx: Tensor) -> "Apply":
        """``dx = dy * activation'``, where `z` is as for `sloped`."""
        return cls.of(sloped(activation, X, Input(1)), (dy, z), dx)

    def only(self, outputs: Sequence[int]) -> "Apply":
        """For some of its outputs, with the inputs that they need."""
        expressions = [self.expressions[index] for index in outputs]
        used = inputs_of(*expressions)
        renumbered = {old: Input(new) for new, old in enumerate(used)}
        return Apply(
            tuple(substitute(expression, renumbered) for expression in expressions),
            tuple(self.inputs[index] for index in used),
            tuple(self.ys[index] for index in outputs),
        )

    @property
    def arithmetic(self) -> DType:
        if integers := {t.dtype.name for t in self.inputs if t.dtype.kind in "iu"}:
            return np.dtype(np.uint64 if "uint64" in integers else np.int64)
        is_double = any(t.dtype == FLOAT64 and not t.on_host for t in self.tensors.values())
        return FLOAT64 if is_double else FLOAT32
