"""An expression of operands that broadcast, and its gradient rule."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anydnn.arrays.dtypes import DType
from anydnn.arrays.view import Shape
from anydnn.graph.bundles import Bundle
from anydnn.graph.op import Planned, op
from anydnn.graph.trace import Rule, Trace
from anydnn.problems.complex import adjoint
from anydnn.problems.derivatives import gradient
from anydnn.problems.elementwise import Apply
from anydnn.problems.expression import Expression, Input, inputs, inputs_of, substitute
from anydnn.problems.problem import Tensor
from anydnn.problems.reduce import Reduce


def define(
    t: Trace, formula: Expression, given: Mapping[str, Tensor], shape: Shape, dtype: DType
) -> Rule:
    """Input i of `formula` is the i-th of `given`. The result lies as the largest of them does."""

    def ranked(x: Tensor) -> Tensor:
        return x.unsqueeze(0, len(shape) - x.ndim)

    operands = tuple(map(ranked, given.values()))
    lead = max(operands, key=lambda x: (not x.on_host, x.size, x.dtype.kind != "b"))
    t.emit(Apply.of(formula, operands, t.result(shape, dtype, lead.order)))

    def rule(t: Trace, dy: Tensor) -> None:
        slopes, targets = [], []
        differentiate = adjoint if any(x.dtype.kind == "c" for x in operands) else gradient
        for index, name in enumerate(given):
            if not t.wants(name):
                continue
            slope, dx = differentiate(formula, Input(index), Input(-1)), ranked(t.gradient(name))
            if dx.shape == shape:
                slopes.append(slope)
                targets.append(dx)
            else:
                (term,), others = _trimmed([slope], operands)
                t.emit(Reduce(dy, dx, expression=term, others=others))
        if slopes:
            expressions, others = _trimmed(slopes, operands)
            t.emit(Apply(expressions, (dy, *others), tuple(targets)))

    return rule


def formula_of(planned: Planned) -> tuple[Expression, list[str]]:
    """That of an op with the trait `pointwise`, and the operand that each of its inputs is."""
    work = planned.trace.tasks[0].problem
    assert isinstance(work, Apply)
    names = {tensor.storage: name for name, tensor in planned.operands.tensors.items()}
    return work.expressions[0], [names[tensor.storage] for tensor in work.inputs]


def _trimmed(
    slopes: Sequence[Expression], operands: Sequence[Tensor]
) -> tuple[tuple[Expression, ...], tuple[Tensor, ...]]:
    """With dy, which is input -1, in front of the `operands` that are used. No others are kept."""
    used = inputs_of(Input(-1), *slopes)
    renumbered = dict(zip(used, inputs(len(used)), strict=True))
    kept = tuple(operands[index] for index in used[1:])
    return tuple(substitute(slope, renumbered) for slope in slopes), kept


@op(bundles=("operands",), pointwise=True, is_assistant=True)
def _evaluate(
    t: Trace, operands: Bundle, *, formula: Expression, dtype: DType, shape: Shape
) -> Rule:
    shape = np.broadcast_shapes(shape, *(x.shape for x in operands.tensors.values()))
    return define(t, formula, operands.tensors, shape, dtype)


@_evaluate.public
def evaluate(operands: list[Any], formula: Expression, dtype: DType, shape: Shape = ()) -> Any:
    """Any expression, of operands of any floating-point dtypes."""
