"""The call of an op inside a traced function: it runs, or it becomes a node, or both."""

from collections.abc import Collection
from functools import partial
from operator import eq
from typing import TYPE_CHECKING, Any, Literal

from anydnn import settings
from anydnn.arrays import dtypes
from anydnn.arrays.host import HostData, LiveData, integers
from anydnn.arrays.operands import Opened, Reading, is_array, prefixed
from anydnn.arrays.view import View
from anydnn.engines.engine import Extents
from anydnn.errors import ArgumentError, UnsupportedError
from anydnn.graph import adjoint, backups, tangents, writes
from anydnn.graph.lines import users_line
from anydnn.graph.nodes import NO_TAPES, Call, Graph, Operand, Tapes, Value
from anydnn.graph.op import NAMED_ERRORS, Arguments, Op, Planned, plain
from anydnn.graph.traced import Cell, Traced
from anydnn.problems.problem import Blend
from anydnn.runtime import undo
from anydnn.runtime.loans import Loan, Terms
from anydnn.runtime.operands import WriteGuard

if TYPE_CHECKING:
    from anydnn.graph.scope import Scope

Wrt = tuple[str, ...] | None


def run(op: Op, arguments: Arguments, wrt: Wrt) -> tuple[Any, Call]:
    """A call on real arrays, with what its backward pass needs."""
    try:
        reading, scalars = op.read(arguments), op.blend(arguments)
        node = Call({}, {}, op, op.planned(arguments, reading, scalars[0], wrt), scalars)
        _launch(node, reading, keeps=True)
    except NAMED_ERRORS as error:
        raise prefixed(error, f"{op.name}: ") from None
    return node.planned.program.results(reading.holders, arguments.get("out")), node


def call(
    scope: "Scope", op: Op, arguments: Arguments, wrt: Wrt | Literal[False] = False
) -> tuple[Any, Any]:
    """The result, and the node if there is one. A `wrt` asks for a backward pass, as in `vjp`."""
    try:
        arguments = _untraced_parameters(scope.graph, op, arguments)
        arrays, description = op.arrays(arguments, keeps_arrays=True)
        traced = {}
        for name, array in arrays.items():
            if array is not None and not isinstance(array, HostData):
                found = scope.lift(name, array)
                if found is not None:
                    traced[name] = found
        site = _Site(scope, op, arguments, arrays, description, traced)
        is_replaced = arrays.get("out") is not None and site.replaces_out(wrt is not False)
        if not is_replaced:
            return site.call(wrt)
    except NAMED_ERRORS as error:
        raise prefixed(error, f"{op.name}: ") from None
    node = writes.replace(op, arguments, traced["out"], partial(call, scope, op, wrt=wrt))
    return arguments["out"], node


def on_loan(name: str, array: Any) -> Any:
    """For an array that a second derivative will read."""
    if array is None or isinstance(array, HostData | Value):
        return array
    _, holder, pointer, view, device = Opened.of(name, array)
    return Loan(Terms(name, view, device), holder, pointer) if view.size else holder


def tapes_of(operands: Collection[Operand], scope: "Scope") -> Tapes:
    return scope.tapes & NO_TAPES.union(*[value.tapes for _, value in operands if value])


def output(graph: Graph, array: Any, view: View, planned: Planned, tapes: Tapes) -> Operand:
    """A result of a pass. In a symbolic graph there is no `array`."""
    tapes = tapes if dtypes.has_gradient(view.dtype) else NO_TAPES
    if not (graph.is_symbolic or tapes):
        return Operand(array, None)
    value = graph.new(view, planned.operands.device, planned.library, tapes)
    return Operand(value if graph.is_symbolic else array, value)


class _Site:
    """One call, with its operands by name. `traced` has those that are traced values."""

    def __init__(
        self,
        scope: "Scope",
        op: Op,
        arguments: Arguments,
        arrays: dict[str, Any],
        description: tuple[Any, ...],
        traced: dict[str, Traced],
    ) -> None:
        self.scope, self.graph, self.op, self.arguments = scope, scope.graph, op, arguments
        self.arrays, self.description, self.traced = arrays, description, traced
        self.scalars = op.blend(arguments)
        self._extents: Extents | None = None
        self.flowing: list[str] = []
        """The active operands for which the op has a gradient."""
        self.stopped: list[str] = []
        """The other active ones."""
        constants = op.traits.get("constants", ())
        for name, value in traced.items() if scope.tapes else ():
            if value._is_active:
                (self.stopped if name in constants else self.flowing).append(name)

    def replaces_out(self, is_forced: bool) -> bool:
        """Whether `out` gets new contents, rather than being written in place."""
        out = self.traced.get("out")
        if self.flowing and (out is None or not (out._cell.is_own or out._cell.is_argument)):
            raise ArgumentError(
                f"out is neither an argument of {self.scope.name} nor made in it, so a gradient "
                f"could not pass through it ({users_line()}). Use the result, or start from "
                "anydnn.zeros_like, or write a value that has been through stop_gradient"
            )
        if out is None:
            return False
        others = [value for name, value in self.traced.items() if name != "out"]
        is_optional = "out" in self.op.defaults and not self.scalars[0] & Blend.ADD
        is_free = is_optional and self.graph.is_symbolic and not is_forced
        if not (self.flowing or writes.must_replace(out, others, is_free)):
            return False
        self._plan(self._operands(), ())  # for its errors
        if self.flowing:
            writes.make_own(out)
        return True

    def call(self, forced: Wrt | Literal[False]) -> tuple[Any, Call | None]:
        flowing = [name.partition("[")[0] for name in self.flowing]
        wrt: Wrt = None if forced is None else tuple(dict.fromkeys((*(forced or ()), *flowing)))
        operands = self._operands()
        planned, reading = self._plan(operands, wrt, is_plain=forced is False and not wrt)
        for name in self.stopped:
            if planned.rule and name not in planned.written:
                raise UnsupportedError(
                    f"has no gradient for {name} ({users_line()}); pass it through stop_gradient, "
                    "or leave it out of what is differentiated"
                )
        if planned.written and self._prepare_writes(planned):
            operands = self._operands()
            planned, reading = self._plan(operands, wrt)
        tapes = tapes_of([operands[n] for n in self.flowing], self.scope) if flowing else NO_TAPES
        inputs = {name: value for name, (_, value) in operands.items() if value}
        node = Call(inputs, {}, self.op, planned, self.scalars, is_final=forced is not False)
        is_kept = node.is_final or bool(tapes)
        if self.graph.is_symbolic or len(self.scope.tapes) > (not node.is_final):
            self._keep_operands(node, reading)
        if self.graph.is_symbolic:
            self._admit(planned, reading)
        else:
            if planned.written and undo.is_open():
                self._back_up(planned, reading)
            _launch(node, reading, is_kept, self._extents)
        for value in self.traced.values() if is_kept else ():
            value._cell.is_shared = True
        if self.graph.is_symbolic or (is_kept and self.scope.tapes):
            self.graph.nodes.append(node)
        return self._results(node, reading, tapes, is_kept), node

    def _operands(self) -> dict[str, Operand]:
        return {name: value._operand() for name, value in self.traced.items()}

    def _plan(
        self, operands: dict[str, Operand], wrt: Wrt, is_plain: bool = False
    ) -> tuple[Planned, Reading]:
        """A call that `is_plain` has no backward pass."""
        op, blend, self._extents = self.op, self.scalars[0], None
        arrays = self.arrays.copy()
        for name, operand in operands.items():
            arrays[name] = operand.array
        if not self.graph.is_symbolic:
            for name in op.from_host:
                arrays[name] = integers(name, arrays[name])
            reading = op.reading(arrays, self.description)
            if not (is_plain and op.growing):
                return op.planned(self.arguments, reading, blend, wrt), reading
            planned, self._extents = op.planned_for_any_length(self.arguments, reading, blend)
            return planned, reading
        if any(value.device.is_gpu for value in arrays.values() if isinstance(value, Value)):
            for name in op.from_host:
                arrays[name] = self._from_host(name, arrays[name])
        reading = Reading(list(arrays.values()), list(arrays))
        return op.trace(self.arguments, reading, blend, wrt, settings.current()), reading

    def _from_host(self, name: str, value: Any) -> Any:
        if not isinstance(value, Value) or value.device.is_gpu:
            return value
        self.graph.copies[data := integers(name, value)] = value
        return data

    def _prepare_writes(self, planned: Planned) -> bool:
        """For the operands other than `out`. True if one has had to be copied."""
        written = [name for name in planned.written if name != "out" and name in self.traced]
        for name in written:
            if name in self.flowing or not writes.can_update(self.traced[name]):
                raise UnsupportedError(
                    f"cannot write {name} in place, as it is being differentiated or is a reversed "
                    f"view ({users_line()}); make this call outside {self.scope.name}"
                )
        return any([writes.unshare(self.traced[name]) for name in written])  # noqa: C419

    def _keep_operands(self, node: Call, reading: Reading) -> None:
        named = zip(reading.names, reading.arrays, strict=True)
        has_second = self.op.traits.keys() & tangents.TRAITS
        node.line = users_line() if self.scope.tapes else ""
        if self.graph.is_symbolic or has_second:
            node.arrays = {name: on_loan(name, array) for name, array in named}
            node.arguments = self.arguments

    def _admit(self, planned: Planned, reading: Reading) -> None:
        """What a program checks when it runs."""
        graph, device = self.graph, planned.operands.device
        graph.device = graph.device or device
        if device is not graph.device:
            raise ArgumentError(
                f"a captured function works on one device, {graph.device}; got {device}"
            )
        if planned.written:
            guard = WriteGuard(planned.operands, planned.trace.written, planned.in_place)
            guard.refuse_overlap(reading.pointers)
            graph.written.update(reading.holders[slot].root for slot in guard.slots)
        graph.live |= {data: None for data in reading.holders if isinstance(data, LiveData)}

    def _back_up(self, planned: Planned, reading: Reading) -> None:
        """So that an error later in the function leaves the caller's arrays as they were.

        Where no gradient is taken, that is not worth a copy of anything but running statistics.
        """
        constants = self.op.traits.get("constants", ())
        for name in planned.written:
            is_own = name in self.traced and self.traced[name]._cell.is_own
            if not is_own and (self.scope.tapes or name in constants):
                array = reading.arrays[reading.names.index(name)]
                backups.save_borrowed(self.graph, array)
                backups.restore_on_failure(array)

    def _results(self, node: Call, reading: Reading, tapes: Tapes, is_shared: bool) -> Any:
        planned = node.planned
        if self.arrays.get("out") is not None:
            return self.arguments["out"]
        if not (self.traced or self.graph.is_symbolic):
            return planned.program.results(reading.holders, None)
        results = []
        for index, (name, tensor) in enumerate(planned.trace.results.items()):
            array = None
            if not self.graph.is_symbolic:
                array = planned.library.deliver(
                    reading.holders[planned.program.result_slots[index]]
                )
            operand = output(self.graph, array, tensor, planned, tapes)
            if operand.value:
                node.outputs[name] = operand.value
            cell = Cell(operand, self.scope, is_shared=is_shared, device=planned.operands.device)
            results.append(Traced(cell, (), View(tensor.shape, tensor.strides, tensor.dtype)))
        return planned.trace.packed(results)


def _launch(node: Call, reading: Reading, keeps: bool, extents: Extents | None = None) -> None:
    planned, (_, alpha, beta) = node.planned, node.scalars
    stream = planned.program.run(reading.holders, reading.pointers, alpha, beta, extents=extents)
    if keeps:
        node.kept = adjoint.keep(planned, reading.holders, reading.pointers)
        node.stream = stream if planned.library.stream_per_array else None


def _untraced_parameters(graph: Graph, op: Op, arguments: Arguments) -> Arguments:
    """A parameter such as `scale` may be given as a small array, which is read as numbers."""
    changes = {}
    for name in op.inputs if graph.is_symbolic else ():
        if isinstance(items := arguments[name], list) and name not in op.traits.get("bundles", ()):
            graph.guards[id(items)] = partial(eq, items, items.copy())
    for name in (*op.parameter_names, *("alpha", "beta") * op.blends):
        value = arguments[name]
        if type(value) in _LITERALS:
            continue
        if isinstance(value, Traced):
            if value._is_active:
                raise UnsupportedError(
                    f"has no gradient for {name} ({users_line()}); multiply by the value instead"
                )
            value = value._concrete(name)
        if graph.is_symbolic:
            changes[name] = frozen = plain(value)
            if is_array(value):
                graph.guards[id(value)] = lambda now=value, then=frozen: plain(now) == then  # type: ignore[misc]
        else:
            changes[name] = value
    return arguments | changes if changes else arguments


_LITERALS = frozenset([int, float, str, bool, type(None)])
