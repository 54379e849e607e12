"""The host's side of expression.cuh and activations.cuh."""

from collections.abc import Sequence

from anydnn.engines.kernels.launches import instance
from anydnn.problems.activation import Activation
from anydnn.problems.expression import Call, Constant, Expression, Input, Primitive, Slope, steps

_MOST_STEPS, _MOST_ARGUMENTS = 512, 64
"""For all the elements that a thread takes at once: more steps are slow to compile, and more
arguments leave too few registers."""
_WEIGHTS: dict[object, int] = {Primitive.POW: 20, Primitive.SIN: 10, Primitive.COS: 10}
"""These have so much code that each counts as several steps."""


def copies(expressions: Sequence[Expression], inputs: int) -> int:
    """On how many elements a thread may work at once. It is a power of two."""
    nodes = steps(*expressions)
    count = sum(_WEIGHTS.get(x.function, 1) if isinstance(x, Call) else 1 for x in nodes)
    most = min(_MOST_STEPS // count, _MOST_ARGUMENTS // inputs)
    return 1 << max(most.bit_length() - 1, 0)


def kind(activation: Activation) -> str:
    """As a template argument."""
    return f"Kind::{activation.kind}"


def functor(*expressions: Expression) -> tuple[str, list[float]]:
    """Their type, and the values of their constants, which are no part of that type."""
    places = {node: place for place, node in enumerate(steps(*expressions))}
    slots: dict[Constant, int] = {}

    def slot(value: float) -> int:
        return slots.setdefault(Constant(value), len(slots))

    def spelt(node: Expression) -> str:
        if isinstance(node, Input):
            return instance("step::Input", node.index)
        if isinstance(node, Constant):
            return instance("step::Constant", slot(node.value))
        assert isinstance(node, Call)
        operands = [places[x] for x in node.operands]
        match node.function:
            case Primitive(name=name):
                return instance("step::Call", "step::" + name.title().replace("_", ""), *operands)
            case Slope(activation):
                return instance("step::Slope", kind(activation), slot(activation.coef), *operands)
            case activation:
                assert isinstance(activation, Activation)
                template = kind(activation), slot(activation.coef), *operands
                return instance("step::Activated", *template)

    body = list(map(spelt, places))
    constants = [constant.value for constant in slots] or [0.0]  # C++ has no empty arrays
    results = instance("step::Results", *(places[expression] for expression in expressions))
    return instance("Expressions", len(constants), results, *body), constants
