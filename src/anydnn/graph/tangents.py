"""How an op's result changes with its inputs. A second derivative is the gradient of that."""

from collections.abc import Mapping
from functools import reduce
from operator import add
from typing import Any

from anydnn.graph import primitives
from anydnn.graph.nodes import Call
from anydnn.graph.op import Arguments
from anydnn.graph.pointwise import evaluate, formula_of
from anydnn.problems import complex
from anydnn.problems.activation import Activation
from anydnn.problems.derivatives import gradient
from anydnn.problems.expression import Expression, Input, X, activated

TRAITS = frozenset({"linear", "pointwise", "tangent"})
"""An op needs one of these to have a second derivative."""

_ADDED = ("bias", "residual")
_BARE: Arguments = {"activation": None, "coef": None, "out": None, "alpha": 1, "beta": 0}


def has_tangent(call: Call) -> bool:
    traits = call.op.traits
    if "is_linear" in traits and call.arguments:
        return traits["is_linear"](call.arguments)
    return bool(traits.keys() & TRAITS)


def tangent(call: Call, arrays: Mapping[str, Any], changes: Mapping[str, Any]) -> Any:
    """For the op at these `arrays`, and these `changes` in some of them."""
    if "tangent" in call.op.traits:
        return call.op.traits["tangent"]({**call.arguments, **arrays}, dict(changes))
    (y,), alpha = call.planned.trace.results.values(), call.scalars[1]
    if "pointwise" in call.op.traits:
        formula, names = formula_of(call.planned)
        moves = {Input(names.index(name)): Input(i) for i, name in enumerate(changes, len(names))}
        if call.planned.trace.tasks[0].problem.is_complex:
            terms = [complex.tangent(formula, moves)]
        else:
            terms = [gradient(formula, *move) for move in moves.items()]
        operands = [*(arrays[name] for name in names), *changes.values()]
        return evaluate(operands, reduce(add, terms) * alpha, y.op_dtype, y.shape)

    def bare(arrays: Mapping[str, Any]) -> Any:
        """The op without its activation, `out` and `alpha`."""
        op = call.op
        arguments = {name: _BARE.get(name, value) for name, value in call.arguments.items()}
        if "dtype" in arguments:
            arguments["dtype"] = y.op_dtype
        for name in op.inputs:
            parts = [array for part, array in arrays.items() if part.partition("[")[0] == name]
            arguments[name] = parts if name in op.traits.get("bundles", ()) else parts[0]
        return op.call(arguments)

    def changed(factor: str) -> dict[str, Any]:
        parts = [part for part in arrays if part.partition("[")[0] == factor]
        return {p: changes[p] if p in changes else primitives.filled(arrays[p], 0.0) for p in parts}

    factors = call.op.traits["linear"]
    moved = [name for name in factors if name in {part.partition("[")[0] for part in changes}]
    added = {name: changes.get(name) for name in _ADDED if name in arrays}
    products = []
    for factor in moved or factors[:1]:
        products.append(bare({**arrays, **added, **changed(factor)}))
        added = dict.fromkeys(added)
    total: Expression = reduce(add, map(Input, range(len(products))))
    if kind := call.arguments.get("activation"):
        function, z = Activation.parse("", kind, call.arguments["coef"]), Input(len(products))
        total = gradient(activated(function, z), z, total)
        products.append(bare(arrays))
    total = total if alpha == 1 else total * alpha
    return products[0] if total == X else evaluate(products, total, y.op_dtype)
