"""Gradients of pointwise expressions. Where there is no true derivative, they are PyTorch's."""

import math
from collections.abc import Callable

from anydnn.problems.activation import FLAT, GELU_CUBIC, GELU_LINEAR, Activation
from anydnn.problems.expression import (
    Call,
    Constant,
    Expression,
    Input,
    Part,
    Primitive,
    Slope,
    activated,
    clip,
    cos,
    equal,
    exp,
    log,
    sign,
    sin,
    sloped,
    square,
    steps,
    where,
)

_SIGMOID = Activation("sigmoid")

Gradients = tuple[Expression | None, ...]
"""One for each operand of a call; None for an operand that has none."""


def gradient(
    y: Expression,
    x: Input,
    dy: Expression,
    rule: Callable[[Call, Expression], Gradients] | None = None,
) -> Expression:
    """The gradient of `x`, given `dy`, that of `y`. `rule` is by default `operand_gradients`.

    `dy` is passed down, so a branch not taken gets 0 even of inf.
    """
    users: dict[Expression, Call] = {}
    for step in steps(y):
        if isinstance(step, Call) and any(a == x or a in users for a in step.operands):
            users[step] = step
    totals = {y: dy}
    for user in reversed(users.values()):
        if user in totals:
            terms = (rule or operand_gradients)(user, totals[user])
            for operand, term in zip(user.operands, terms, strict=True):
                if term is not None:
                    totals[operand] = totals[operand] + term if operand in totals else term
    return totals.get(x, Constant(0))


def operand_gradients(y: Call, dy: Expression) -> Gradients:
    assert not isinstance(y.function, Part)
    a, b = y.operands[0], y.operands[-1]
    match y.function:
        case Activation() as activation:
            return (sloped(activation, dy, a if activation.needs_input else y),)
        case Slope(activation):
            return sloped(activation, dy, b), _through_slope(activation, dy * a, b)
        case Primitive.ADD:
            return dy, dy
        case Primitive.SUBTRACT:
            return dy, -dy
        case Primitive.MULTIPLY:
            return dy * b, dy * a
        case Primitive.DIVIDE:
            return dy / b, -dy * (y / b)
        case Primitive.POW:
            of_base = where(equal(b, 0), 0, dy * (b * a ** (b - 1)))
            return of_base, dy * where(equal(a, 0) & (b >= 0), 0, y * log(a))
        case Primitive.NEGATIVE:
            return (-dy,)
        case Primitive.ABS:
            return (dy * sign(a),)
        case Primitive.SQUARE:
            return (dy * (2 * a),)
        case Primitive.SQRT:
            return (dy / (2 * y),)
        case Primitive.EXP:
            return (dy * y,)
        case Primitive.LOG:
            return (dy / a,)
        case Primitive.SIN:
            return (dy * cos(a),)
        case Primitive.COS:
            return (dy * -sin(a),)
        case Primitive.MINIMUM:
            share = where(equal(a, b), dy * 0.5, dy)
            return where(a > b, 0, share), where(a < b, 0, share)
        case Primitive.MAXIMUM:
            share = where(equal(a, b), dy * 0.5, dy)
            return where(a < b, 0, share), where(a > b, 0, share)
        case Primitive.CLIP:
            x, low, high = y.operands
            is_raised = x < low if high == Constant(math.inf) else (x < low) & (low < high)
            chosen = (x >= low) & (x <= high), is_raised, (x > high) | (high < low)
            return tuple(where(is_chosen, dy, 0) for is_chosen in chosen)
        case Primitive.WHERE:
            return None, where(a, dy, 0), where(a, 0, dy)
        case (
            Primitive.EQUAL
            | Primitive.LESS
            | Primitive.LESS_EQUAL
            | Primitive.LOGICAL_AND
            | Primitive.LOGICAL_OR
        ):
            return None, None


def _through_slope(activation: Activation, weight: Expression, z: Expression) -> Expression | None:
    """`weight` times the derivative of the slope by `z`, or None if the slope is a step."""
    coef = activation.coef
    match activation.kind:
        case "sigmoid":
            return weight * (1 - 2 * z)
        case "tanh":
            return weight * (-2 * z)
        case "elu":
            return where(z >= 0, 0, sloped(activation, weight, z))
        case "softplus":
            return weight * (coef * _bell(coef * z))
        case "swish" if coef:
            u = clip(coef * z, -FLAT, FLAT)
            return weight * (coef * _bell(u) * (2 + u * _skew(u)))
        case "gelu":
            x = clip(z, -FLAT, FLAT)
            return weight * (exp(-0.5 * x * x) * (2 - x * x) / math.sqrt(2 * math.pi))
        case "gelu_tanh":
            x = clip(z, -FLAT, FLAT)
            cubic = GELU_CUBIC * x * x
            u, du = x * (GELU_LINEAR + cubic), GELU_LINEAR + 3 * cubic
            return weight * (_bell(u) * (2 * du + 6 * cubic + x * du * du * _skew(u)))
        case "hardswish":
            return where(abs(z) < 3, weight / 3, 0)
        case "mish":
            x = clip(z, -FLAT, FLAT)
            up, down = activated(_SIGMOID, x), activated(_SIGMOID, -x)
            share = 1 / (1 + down * down)
            gate, gate_slope = up * (1 + down) * share, up * square(2 * down * share)
            return weight * (gate_slope * (2 + x * (down - 2 * gate * up)))
    return None


def _bell(u: Expression) -> Expression:
    """The sigmoid's derivative, in a form that keeps its digits in both tails."""
    return activated(_SIGMOID, u) * activated(_SIGMOID, -u)


def _skew(u: Expression) -> Expression:
    """The sigmoid's second derivative over its first."""
    return activated(_SIGMOID, -u) - activated(_SIGMOID, u)
