"""Expressions of complex numbers: their derivatives, and their real and imaginary parts.

They are made of ``+ - * /``, ``abs``, ``exp``, ``where``, ``equal`` and the `Part`s. An input may
be real. A real output takes the real part.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from anydnn.problems.derivatives import gradient, operand_gradients
from anydnn.problems.expression import (
    Call,
    Constant,
    Expression,
    Input,
    Part,
    Primitive,
    cos,
    equal,
    exp,
    maximum,
    minimum,
    sin,
    sqrt,
    square,
    steps,
    where,
)

conj, real, turned = Part.CONJUGATE, Part.REAL, Part.TURNED


def imag(x: Expression) -> Expression:
    return real(-turned(x))


def adjoint(y: Expression, x: Input, dy: Expression) -> Expression:
    """As `gradient`. That of ``a + bi`` is that of a, plus i times that of b, as in PyTorch."""
    return gradient(y, x, dy, _operand_adjoints)


def tangent(y: Expression, changes: Mapping[Input, Input]) -> Expression:
    """The change in `y`, for these changes in some inputs."""
    found: dict[Expression, Expression] = dict(changes.items())
    for step in steps(y):
        if isinstance(step, Call):
            moved = [(i, found[a]) for i, a in enumerate(step.operands) if a in found]
            terms = [term for i, d in moved if (term := _change(step, i, d)) is not None]
            if terms:
                found[step] = sum(terms[1:], terms[0])
    return found.get(y, Constant(0))


def _change(y: Call, operand: int, change: Expression) -> Expression | None:
    if isinstance(y.function, Part):
        return y.function(change)
    if y.function is Primitive.ABS:
        return real(conj(_phase(y)) * change)
    return operand_gradients(y, change)[operand]


def _operand_adjoints(y: Call, dy: Expression) -> tuple[Expression | None, ...]:
    if isinstance(y.function, Part):
        return (y.function(-dy if y.function is turned else dy),)
    if y.function is Primitive.ABS:
        return (real(dy) * _phase(y),)
    return tuple(None if g is None else conj(g) for g in operand_gradients(y, conj(dy)))


def _phase(magnitude: Call) -> Expression:
    return where(equal(magnitude, 0), 0, magnitude.operands[0] / magnitude)


class Pair(NamedTuple):
    """Two real expressions. The second is None for a real number, so no inf meets a 0."""

    real: Expression
    imag: Expression | None = None

    @property
    def both(self) -> tuple[Expression, Expression]:
        return self.real, Constant(0) if self.imag is None else self.imag


def parts(expression: Expression, inputs: Sequence[Pair]) -> Pair:
    done: dict[Expression, Pair] = {}
    for step in steps(expression):
        if isinstance(step, Call):
            done[step] = _applied(step, [done[x] for x in step.operands])
        else:
            done[step] = inputs[step.index] if isinstance(step, Input) else Pair(step)
    return done[expression]


def _applied(step: Call, operands: list[Pair]) -> Pair:
    (a, b), (c, d) = operands[0], operands[-1]
    match step.function:
        case Part.REAL:
            return Pair(a)
        case Part.CONJUGATE:
            return Pair(a, None if b is None else _negated(b))
        case Part.TURNED:
            return Pair(Constant(0) if b is None else _negated(b), a)
        case function if all(x.imag is None for x in operands):
            return Pair(Call(function, tuple(x.real for x in operands)))
        case Primitive.MULTIPLY if b is None or d is None:
            return Pair(a * c, a * operands[1].both[1] if b is None else b * c)
        case Primitive.DIVIDE if b is not None and d is None:
            return Pair(a / c, b / c)
        case Primitive.WHERE:
            first, second = (x.both for x in operands[1:])
            return Pair(*(where(a, *choices) for choices in zip(first, second, strict=True)))
    return _of_complex(step, *operands[0].both, *operands[-1].both)


def _of_complex(step: Call, a: Expression, b: Expression, c: Expression, d: Expression) -> Pair:
    """For the operands ``a + bi`` and ``c + di``."""
    match step.function:
        case Primitive.ADD:
            return Pair(a + c, b + d)
        case Primitive.SUBTRACT:
            return Pair(a - c, b - d)
        case Primitive.NEGATIVE:
            return Pair(_negated(a), _negated(b))
        case Primitive.MULTIPLY:
            return Pair(a * c - b * d, a * d + b * c)
        case Primitive.DIVIDE:  # by Smith's method, in which no square overflows
            is_flat = abs(c) >= abs(d)
            large, small = where(is_flat, c, d), where(is_flat, d, c)
            ratio = where(equal(small, 0), 0, small / large)
            size = large + small * ratio
            first = where(is_flat, a + b * ratio, a * ratio + b)
            return Pair(first / size, where(is_flat, b - a * ratio, b * ratio - a) / size)
        case Primitive.ABS:
            large, small = maximum(abs(a), abs(b)), minimum(abs(a), abs(b))
            size = where(equal(small, 0), large, large * sqrt(1 + square(small / large)))
            return Pair(where(equal(abs(a), math.inf) | equal(abs(b), math.inf), math.inf, size))
        case Primitive.EXP:
            return Pair(exp(a) * cos(b), where(equal(b, 0), b, exp(a) * sin(b)))
        case Primitive.EQUAL:
            return Pair(equal(a, c) & equal(b, d))
    raise NotImplementedError(f"{step.function} of complex numbers")


def _negated(x: Expression) -> Expression:
    return x.operands[0] if isinstance(x, Call) and x.function is Primitive.NEGATIVE else -x
