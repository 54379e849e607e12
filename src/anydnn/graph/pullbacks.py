"""The backward pass of one call: it runs, or it becomes a node, or both."""

from collections.abc import Mapping, Sequence
from operator import is_
from typing import Any

from anydnn.arrays.host import HostData
from anydnn.graph import adjoint, calls, primitives, writes
from anydnn.graph.nodes import Call, Operand, Pullback, Scalars, Value, dy_name
from anydnn.graph.op import UNBLENDED, current
from anydnn.graph.scope import Scope
from anydnn.graph.trace import gradient_name, parse_blend
from anydnn.runtime.operands import Operands, WriteGuard


def pull(
    call: Call, dys: Sequence[Any], targets: Mapping[str, Any], alpha: float = 1, beta: float = 0
) -> list[Any]:
    """The gradient of each input in `targets`, which has the array that takes it or None."""
    has_targets = any(target is not None for target in targets.values())
    is_plain = call.scalars is UNBLENDED and alpha == 1 and type(beta) is int and not beta
    scalars = UNBLENDED if is_plain else parse_blend(call.scalars[1] * alpha, beta, has_targets)
    scope: Scope | None = current.get()
    if scope is None:
        return _run(call, dys, targets, scalars)
    operands = [_operand(scope, "dy", dy) for dy in dys]
    forward = [Operand(None, value) for value in call.inputs.values()]
    tapes = calls.tapes_of([*operands, *forward], scope)
    outs = {n: scope.attribute(gradient_name(n), a) for n, a in targets.items() if a is not None}
    is_direct = scope.graph.is_symbolic and not tapes
    is_direct &= not any(o._is_active or writes.must_replace(o, [], False) for o in outs.values())
    if (has_targets or alpha != 1) and not is_direct:
        found = pull(call, dys, dict.fromkeys(targets))
        pairs = zip(found, targets.values(), strict=True)
        return [blended(gradient, target, alpha, beta) for gradient, target in pairs]

    inputs = {dy_name(index): value for index, (_, value) in enumerate(operands) if value}
    if tapes or call.kept is None:
        inputs |= call.inputs
    node = Pullback(inputs, {}, call, [array for array, _ in operands], scalars)
    arrays: list[Any] = [None] * len(targets)
    if scope.graph.is_symbolic:
        _state(scope, node, {n: outs[n]._operand().value if n in outs else None for n in targets})
    else:
        arrays = _run(call, node.dys, targets, scalars)
        node.dys = [calls.on_loan("dy", dy) for dy in node.dys] if tapes else []
    gradients = []
    for (name, target), array in zip(targets.items(), arrays, strict=True):
        if target is None:
            like = call.planned.operands.tensors[name]
            operand = calls.output(scope.graph, array, like.like(), call.planned, tapes)
            node.outputs |= {name: operand.value} if operand.value else {}
            target = scope.own(operand)
        gradients.append(target)
    if tapes or scope.graph.is_symbolic:
        scope.graph.nodes.append(node)
    return gradients


def blended(gradient: Any, out: Any, alpha: float, beta: float) -> Any:
    """``alpha * gradient``, plus ``beta * out`` if there is one."""
    if out is None and alpha == 1:
        return gradient
    return primitives.blend(gradient, out=out, alpha=alpha, beta=0 if out is None else beta)


def _operand(scope: Scope, name: str, array: Any) -> Operand:
    found = None if array is None or isinstance(array, HostData) else scope.lift(name, array)
    if found is None:
        return Operand(array, None)
    found._cell.is_shared |= bool(scope.tapes)
    return found._operand()


def _run(call: Call, dys: Sequence[Any], targets: Mapping[str, Any], scalars: Scalars) -> list[Any]:
    assert call.kept is not None
    planned, (blend, alpha, beta) = call.planned, scalars
    reading = adjoint.read(planned, adjoint.reclaim(call.kept), dys, targets)
    program, slots = adjoint.planned_for(planned, reading, tuple(targets), blend)
    program.run(reading.holders, reading.pointers, alpha, beta, call.stream)
    deliver, holders = planned.library.deliver, reading.holders
    pairs = zip(targets.values(), slots, strict=True)
    return [deliver(holders[slot]) if target is None else target for target, slot in pairs]


def _state(scope: Scope, node: Pullback, targets: dict[str, Value | None]) -> None:
    """Check it as its program would, and note what it reads and writes."""
    call, graph = node.call, scope.graph
    planned, kept = call.planned, call.kept
    borrowed = adjoint.borrowed(planned)
    if kept is not None:
        holders = adjoint.reclaim(kept)
        node.kept = [
            _operand(scope, b.name, h).array for b, h in zip(borrowed, holders, strict=True)
        ]
        graph.guards[node] = lambda: all(map(is_, adjoint.reclaim(kept), holders))
        graph.device = graph.device or planned.operands.device
    known = [call.arrays.get(name) for name in planned.operands.tensors]
    present = node.kept or [known[b.slot] if b.slot < len(known) else None for b in borrowed]
    reading = adjoint.read(planned, present, node.dys, targets)
    operands = Operands.describe(reading)
    backward = adjoint.checked_trace(planned, operands, list(targets), node.scalars[0])
    WriteGuard(operands, backward.written, ()).refuse_overlap(reading.pointers)
    node.targets = {name: value for name, value in targets.items() if value}
    node.inputs |= {gradient_name(name): value for name, value in node.targets.items()}
    graph.written.update(value.root for value in node.targets.values())
