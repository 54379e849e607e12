"""Tracing a function for `capture`: its arguments, the arrays that it reaches, and its results."""

import gc
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from anydnn.arrays.array import Array, wrap
from anydnn.arrays.library import Library
from anydnn.arrays.operands import ALIGNMENT, LIBRARIES, Opened, is_array
from anydnn.cuda import graphs, memory
from anydnn.cuda.device import Device
from anydnn.errors import ArgumentError, Error
from anydnn.graph import trees
from anydnn.graph.lines import users_line
from anydnn.graph.nodes import NO_TAPES, Graph, Operand, Value
from anydnn.graph.scope import Scope, call_with, name_of
from anydnn.graph.traced import Cell, Traced
from anydnn.runtime.loans import Loan, Terms
from anydnn.transforms.variables import Path, Variable, is_known_array, reachable, unchanged

_MOST_SAMPLED = 256


@dataclass(frozen=True)
class Result(trees.Leaf):
    """Stands for a result, in the tree of them all."""

    number: int


class MadeInside(Exception):
    """The function makes an array with another library. The message is the line that uses it."""


class Capturing(Scope):
    """The outermost scope of a symbolic graph."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(name_of(function), Graph(is_symbolic=True))
        self.function = function
        self.given: dict[str, Value] = {}
        """The arguments that are arrays."""
        self.reached: dict[Value, Any] = {}
        """The other arrays that it uses."""
        self.returned: list[Value] = []
        self.template: Any = None
        self._traced: dict[int, Traced] = {}
        self._lines: dict[Value, str] = {}
        self._numbers: dict[tuple[type, bytes], np.ndarray] = {}
        self._stack = ExitStack()
        self._watches: dict[Library, graphs.Capture | None] = {}
        self._collections = _old_collections()

    def trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Call the function. This scope is current."""
        others = [leaf for leaf in trees.leaves((args, kwargs)).values() if not is_array(leaf)]
        paths = list(reachable([self.function, *others]))
        samples = list(islice(filter(None, (_sampled(a) for a, _ in paths)), _MOST_SAMPLED))
        try:
            with self._stack:
                result = call_with(self.function, args, kwargs, self._argument)
        except Exception as error:
            self._refuse_other_work(error)
            raise
        self._refuse_other_work(None)
        for loan in samples:
            try:
                loan.read()
            except ArgumentError:
                raise _other_work(self.name, "changed an array") from None
        self.template = trees.mapped(self._result, result)
        self._guard_variables(paths)

    def reach(self, name: str, array: Any) -> Traced:
        if isinstance(array, np.generic):
            array = self._numbers.setdefault((type(array), array.tobytes()), np.array(array))
        if id(array) not in self._traced:
            library, _, address, view, device = self._open(name, array)
            value = Value(view, device, library, NO_TAPES, address)
            self.reached[value], self._lines[value] = array, users_line()
            self._traced[id(array)] = Traced(Cell(Operand(value, value), self, is_own=False))
            owner = array._owner if type(array) is Array else None
            if isinstance(owner, memory.Allocation) and not owner.is_lent:
                self.graph.watched.add(value)
        return self._traced[id(array)]

    def keepers(self) -> dict[Value, Any]:
        """For each array that was reached, itself or what it is a view of. This ends the trace.

        One that the function made with another library has nothing else to hold it any more.
        """
        chains = {value: _references(value, array) for value, array in self.reached.items()}
        streams = {value: a._stream for value, a in self.reached.items() if type(a) is Array}
        self.reached.clear()
        self._traced.clear()
        self.graph.nodes.clear()
        # A cycle may hold such an array. A full collection is slow, and needed only if it has aged.
        if chains:
            gc.collect(1 if _old_collections() == self._collections else 2)
        found = {}
        for value, chain in chains.items():
            alive = [keeper for reference in chain if (keeper := reference()) is not None]
            if not alive:
                raise MadeInside(self._lines[value])
            found[value] = alive[0]
            if value in streams and not is_array(alive[0]):  # an allocation does not say its stream
                found[value] = wrap(
                    value.address, value.view, value.device, streams[value], alive[0]
                )
        return found

    def _argument(self, name: str, leaf: Any) -> Any:
        if not is_array(leaf):
            return leaf
        library, _, address, view, device = self._open(name, leaf)
        value = self.given[name] = self.graph.new(
            view, device, library, NO_TAPES, address % ALIGNMENT
        )
        return Traced(Cell(Operand(value, value), self, is_own=False, is_argument=True))

    def _result(self, name: str, leaf: Any) -> Any:
        if not is_array(leaf):
            return leaf
        self.returned.append(self.attribute("a result", leaf)._operand().array)
        return Result(len(self.returned) - 1)

    def _open(self, name: str, array: Any) -> Opened:
        opened = Opened.of(name, array)
        if opened.device.is_gpu and opened.library not in self._watches:
            self._watch(opened.library, opened.device)
        return opened

    def _watch(self, library: Library, device: Device) -> None:
        """Send the library's own work into a CUDA graph that is never run, only counted."""
        enter = self._stack.enter_context
        enter(device.active())
        stream = enter(library.side_stream(device))
        self._watches[library] = None if stream is None else enter(graphs.capturing(stream))

    def _refuse_other_work(self, cause: Exception | None) -> None:
        if any(watch and not watch.is_empty for watch in self._watches.values()):
            raise _other_work(self.name, "used the GPU") from cause

    def _guard_variables(self, paths: list[tuple[Any, Path]]) -> None:
        # A view of a view knows only the owner of the memory, so arrays are matched by that.
        used = {id(_bases(array)[-1]) for array in self.reached.values()}
        variables: dict[tuple[int, Any], Variable] = {}
        for item, path in paths:
            if not is_known_array(item) or id(_bases(item)[-1]) in used:
                variables |= {(id(variable.holder), variable.key): variable for variable in path}
        for variable in variables.values():
            new = () if variable.now is variable.value else trees.leaves(variable.now).values()
            if any(isinstance(leaf, Traced) for leaf in new):
                raise ArgumentError(
                    f"capture: {self.name} assigns a traced value to a variable outside it, which "
                    "a replay would not do. Return the value, or write into the array with out="
                )
        if variables:
            self.graph.guards[Variable] = unchanged(list(variables.values()))


def _old_collections() -> list[int]:
    """How often the collector has moved objects into its oldest generation."""
    return [generation["collections"] for generation in gc.get_stats()[1:]]


def _other_work(name: str, what: str) -> ArgumentError:
    return ArgumentError(
        f"capture: {name} {what} through another library, which a replay would leave out. Only "
        "anydnn calls and views may be inside; a reshape that copies, or item(), is neither. "
        "To write an array that is not an argument, pass it as one, or give it to an op as out="
    )


def _sampled(array: Any) -> Loan | None:
    """For NumPy's or PyTorch's array on the host, to see whether tracing changes it."""
    if not (
        isinstance(array, np.ndarray) or (is_known_array(array) and LIBRARIES[type(array)].counts)
    ):
        return None
    with suppress(Error):
        _, holder, address, view, device = Opened.of("", array)
        if view.size and not device.is_gpu:
            return Loan(Terms("", view, device), holder, address)
    return None


def _bases(array: Any) -> list[Any]:
    """`array`, what it is a view of, and so on."""
    found = [array]
    while is_array(last := found[-1]) and (base := LIBRARIES[type(last)].base(last)) is not None:
        found.append(base)
    return found


def _references(value: Value, array: Any) -> list[Callable[[], Any]]:
    if value.view.size and Opened.of("", array).pointer != value.address:
        return []  # each reading of it is a copy
    found: list[Callable[[], Any]] = []
    for part in _bases(array):
        with suppress(TypeError):
            found.append(weakref.ref(part))
    return found or [lambda: array]  # its type has no weak references
