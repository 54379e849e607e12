"""One differentiation: recording a function's nodes, and sweeping back through them."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from anydnn import settings
from anydnn.arrays.host import HostData
from anydnn.arrays.operands import Opened, prefixed
from anydnn.errors import ArgumentError, UnsupportedError
from anydnn.graph import epilogues, primitives, pullbacks, tangents
from anydnn.graph.lines import users_line
from anydnn.graph.nodes import (
    NO_TAPES,
    Call,
    Custom,
    Graph,
    Node,
    Operand,
    Pullback,
    Recall,
    Value,
    Viewing,
    dy_name,
)
from anydnn.graph.op import BY_FUNCTION, NAMED_ERRORS, current
from anydnn.graph.scope import Scope
from anydnn.graph.sums import Sums, Term
from anydnn.graph.traced import Cell, Traced
from anydnn.runtime.loans import Loan
from anydnn.runtime.undo import Attempt

_numbers = itertools.count()


class Tape:
    """Make it, enter `recording`, ask for its `variable`s, call the function, and `close` it."""

    def __init__(self, name: str) -> None:
        parent: Scope | None = current.get()
        self.number, self.options = next(_numbers), settings.current()
        graph, outer = (parent.graph, parent.tapes) if parent else (Graph(False), NO_TAPES)
        self.scope = Scope(name, graph, outer | {self.number}, parent)
        self.nodes: list[Node] = []
        self._outer, self._start = outer, len(graph.nodes)

    @contextmanager
    def recording(self) -> Iterator[Scope]:
        graph, first = self.scope.graph, self._start
        try:
            with Attempt(), self.scope.entered():
                yield self.scope
        finally:
            if not (graph.is_symbolic or self._outer):
                del graph.nodes[first:]

    def variable(self, name: str, array: Any) -> tuple[Traced, Value]:
        """What the function gets for an array whose gradient is wanted."""
        scope, graph = self.scope, self.scope.graph
        outer = scope.parent.lift(name, array) if scope.parent else None
        array, source = (array, None) if outer is None else outer._operand()
        library, _, address, view, device = Opened.of(name, array)
        tapes = (source.tapes & self._outer if source else NO_TAPES) | {self.number}
        value = Value(view, device, library, tapes, address, source and source.root)
        if source and (graph.is_symbolic or len(tapes) > 1):
            graph.nodes.append(Viewing({"x": source}, {"y": value}, ()))
            self._start = len(graph.nodes)
        if outer is not None:
            outer._cell.is_shared = True
        operand = Operand(value if graph.is_symbolic else array, value)
        cell = Cell(operand, scope, is_own=False, is_argument=True, origin=outer, device=device)
        return Traced(cell, (), view), value

    def close(self, result: Any) -> tuple[Any, dict[str, Value | None]]:
        """As `Scope.results`. Fusion comes first, so that a fused op gives its own gradients."""
        graph, (exported, values) = self.scope.graph, self.scope.results(result)
        if graph.is_symbolic:
            epilogues.fuse(self.scope, self._start, values.values(), self._may_fuse)
        self.nodes = [node for node in graph.nodes[self._start :] if self._has(node)]
        for node in self.nodes:
            if isinstance(node, Call):
                node.is_final = True
        return exported, values

    def sweep(self, seeds: list[tuple[Value, Any]], is_last: bool = False) -> Sums:
        """From the gradients of some results. The last sweep lets go of each node as it passes."""
        sums, nodes = Sums(), self.nodes if is_last else self.nodes.copy()
        scope: Scope | None = current.get()
        with settings.under(self.options):
            for value, dy in seeds:
                sums.add(value, Term(scope.attribute("dy", dy) if scope else dy, False))
            while nodes:
                self._pass(nodes.pop(), sums)
        return sums

    def _has(self, node: Node) -> bool:
        return any(self.number in value.tapes for value in node.outputs.values())

    def _may_fuse(self, node: Call) -> bool:
        return not node.is_final and self._has(node)

    def _pass(self, node: Node, sums: Sums) -> None:
        terms = {name: term for name, y in node.outputs.items() if (term := sums.pop(y))}
        if not terms:
            return
        if isinstance(node, Viewing):
            sums.add(node.inputs["x"], terms["y"], node.steps, node.outputs["y"].view.size)
            return
        names = [name for name, value in node.inputs.items() if self.number in value.tapes]
        dys = {name: term.array for name, term in terms.items()}
        if isinstance(node, Call):
            found = _through_call(node, dys, [n for n in names if n in node.planned.parts])
        elif isinstance(node, Pullback):
            found = _through_pullback(node, dys, names)
        else:
            assert isinstance(node, Custom)
            found = node.pullback(dys["y"], names)
        for name, gradient in found.items():
            sums.add(node.inputs[name], Term(gradient, not isinstance(node, Custom)))


def filled(like: Value, number: float) -> Any:
    """A new array that holds one number."""
    scope: Scope | None = current.get()
    if scope and scope.graph.is_symbolic:
        blank = scope.graph.new(
            like.view.packed(like.view.order), like.device, like.library, NO_TAPES
        )
        return primitives.filled(scope.own(Operand(blank, blank)), number)
    array = like.library.empty(like.view, like.device)
    array = like.library.deliver(
        BY_FUNCTION[primitives.filled].run({"x": array, "value": number, "out": array})
    )
    return scope.own(Operand(array, None)) if scope else array


def _through_call(node: Call, dys: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    try:
        ordered = [dys.get(name) for name in node.planned.trace.results]
        return dict(zip(names, pullbacks.pull(node, ordered, dict.fromkeys(names)), strict=True))
    except NAMED_ERRORS as error:
        raise prefixed(error, f"{node.op.name} backward: ") from None


def _through_pullback(
    node: Pullback, changes: Mapping[str, Any], names: Collection[str]
) -> dict[str, Any]:
    """With J the call's Jacobian, ``<changes, J.T @ dy>`` is ``<J @ changes, dy>``."""
    call = node.call
    if not tangents.has_tangent(call):
        raise UnsupportedError(
            f"{call.op.name} ({call.line or users_line()}) has no second derivative. Convolutions, "
            "dense, matmul, views, sums and pointwise ops have one: write it with those, or put "
            "stop_gradient around its input"
        )
    if not call.arrays:
        raise ArgumentError(
            f"the backward pass of {call.op.name} is being differentiated ({users_line()}), so "
            "vjp must be called inside the function that is differentiated too"
        )

    operands = {name: item for name, item in call.arrays.items() if name != "out"}
    arrays = {name: _as_read(call, item, node.inputs.get(name)) for name, item in operands.items()}
    dy = _as_read(node, node.dys[0], node.inputs.get(dy_name(0)))
    options = call.planned.trace.target.options
    wanted = [name for name in names if name in call.planned.parts]
    with settings.under(options._replace(engine=options.family)):
        tape = Tape(call.op.name)
        with tape.recording():
            variables = {name: tape.variable(name, arrays[name]) for name in wanted}
            arrays |= {name: traced for name, (traced, _) in variables.items()}
            tangent, values = tape.close(tangents.tangent(call, arrays, changes))
    found = {dy_name(0): tangent} if dy_name(0) in names else {}
    if (y := values.get("")) and tape.number in y.tapes:
        sums = tape.sweep([(y, filled(y, 1.0) if dy is None else dy)], is_last=True)
        found |= {name: term.array for name, (_, x) in variables.items() if (term := sums.pop(x))}
    return found


def _as_read(reader: Node, item: Any, value: Value | None) -> Any:
    """An operand of `reader`, with the contents that it had then."""
    scope: Scope | None = current.get()
    array = item.read() if type(item) is Loan else item
    if scope is None or array is None or isinstance(array, HostData):
        return array
    if isinstance(array, Value):
        view, tapes = array.view.packed(array.view.order), array.tapes & scope.tapes
        value = scope.graph.new(view, array.device, array.library, tapes)
        scope.graph.nodes.append(Recall({"x": array}, {"y": value}, (), reader))
        array = value
    elif scope.graph.is_symbolic:  # it ran before the capture was begun
        if type(item) is Loan:
            scope.graph.guards[item] = lambda: item.read() is array
        return scope.lift("an operand", array)
    return scope.own(Operand(array, value), is_shared=True)
