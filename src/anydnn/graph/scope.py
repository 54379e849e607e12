"""The call of one traced function: how arrays enter it, and how its results leave."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any

from anydnn.arrays.library import Library
from anydnn.arrays.operands import LIBRARIES, Opened, is_array
from anydnn.errors import ArgumentError
from anydnn.graph import calls, primitives, trees
from anydnn.graph.lines import users_line
from anydnn.graph.nodes import NO_TAPES, Graph, Operand, Tapes, Value
from anydnn.graph.op import Arguments, Op, current
from anydnn.graph.traced import Cell, Traced, explain


class Scope:
    """While it is `current`, ops hand their calls to it. Nested scopes share one graph."""

    def __init__(
        self, name: str, graph: Graph, tapes: Tapes = NO_TAPES, parent: "Scope | None" = None
    ) -> None:
        self.name, self.graph, self.tapes, self.parent = name, graph, tapes, parent
        self.is_open = True
        self.parameters: dict[int, Traced] = dict(parent.parameters) if parent else {}
        """The layers' arrays that are being differentiated, by identity."""
        self.arguments: list[Cell] = []
        self.library: Library | None = None
        """That of the first argument, to which the results return."""

    @property
    def root(self) -> "Scope":
        return self.parent.root if self.parent else self

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)
            self.is_open = False
            self.parameters, self.arguments = {}, []  # their cells lead back here

    def call(self, op: Op, arguments: Arguments) -> Any:
        return calls.call(self, op, arguments)[0]

    def own(self, operand: Operand, is_shared: bool = False) -> Traced:
        return Traced(Cell(operand, self, is_shared=is_shared))

    def lift(self, name: str, array: Any) -> Traced | None:
        """The traced value for an op's operand. None if it can be used as it is."""
        if isinstance(array, Traced):
            return array
        found = self.parameters.get(id(array))
        return self.root.reach(name, array) if found is None else found

    def reach(self, name: str, array: Any) -> Traced | None:
        """For an array that the function has come by itself."""
        return None

    def attribute(self, name: str, array: Any) -> Traced:
        """For an array that a layer holds."""
        found = self.lift(name, array)
        return Traced(Cell(Operand(array, None), self, is_own=False)) if found is None else found

    def argument(self, name: str, leaf: Any) -> Any:
        """What the function gets for a leaf of its arguments."""
        if not is_array(leaf):
            return leaf
        found = self.lift(name, leaf)
        if found is None:
            self.library = self.library or Opened.of(name, leaf).library
            found = Traced(Cell(Operand(leaf, None), self, is_own=False, is_argument=True))
        self.arguments.append(found._cell)
        return found

    def export(self, operand: Operand) -> Any:
        """What the caller gets for a result."""
        if self.parent:
            return self.parent.own(operand, is_shared=True)
        return in_library(operand.array, self.library)

    def results(self, tree: Any) -> tuple[Any, dict[str, Value | None]]:
        """What the caller gets for all of them, and the value of each array among them."""
        values: dict[str, Value | None] = {}

        def result(name: str, leaf: Any) -> Any:
            found = self.lift("a result", leaf) if is_array(leaf) else None
            if found is None:
                return leaf
            operand, found._cell.is_shared = found._operand(), True
            values[name] = operand.value
            return self.export(operand)

        return trees.mapped(result, tree), values


def name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def call_with(
    function: Callable[..., Any], args: Any, kwargs: Arguments, enter: Callable[[str, Any], Any]
) -> Any:
    """Call it with ``enter(name, leaf)`` in the place of each leaf of its arguments."""
    args, kwargs = trees.mapped(enter, args, "args"), trees.mapped(enter, kwargs, "kwargs")
    copies = [tree for tree in (*args, *kwargs.values()) if trees.children(tree)]
    before = [trees.flat(tree) for tree in copies]
    try:
        result = function(*args, **kwargs)
    except TypeError as error:
        explain(error)
        raise
    for tree, old in zip(copies, before, strict=True):
        new = trees.flat(tree)
        is_same = len(new) == len(old) and all(map(is_, new, old))
        if not is_same and any(isinstance(leaf, Traced) for leaf in old):
            raise ArgumentError(
                f"{name_of(function)} changed a {type(tree).__name__} among its arguments, of "
                "which it has only a copy. Return the new values, or write into the arrays"
            )
    return result


def run(function: Callable[..., Any], name: str, args: Any, kwargs: Arguments) -> Any:
    """Call a function on traced values, with no gradient taken and nothing captured."""
    scope = current.get()
    if scope is not None:
        return call_with(function, args, kwargs, scope.argument)
    scope = Scope(name, Graph(is_symbolic=False))
    with scope.entered():
        return scope.results(run(function, name, args, kwargs))[0]


def symbolic_graph() -> Graph | None:
    """That of the function which `capture` is tracing, if there is one."""
    scope: Scope | None = current.get()
    return scope.graph if scope and scope.graph.is_symbolic else None


def refuse_in_capture(name: str) -> None:
    """For a setter."""
    if symbolic_graph():
        raise ArgumentError(
            f"{name} cannot be set inside a captured function, as a replay would not do that "
            f"({users_line()}). Set it between the calls"
        )


def in_library(array: Any, library: Library | None) -> Any:
    """`array`, or a copy if it belongs to another library."""
    if library is None or isinstance(array, Traced) or LIBRARIES[type(array)] is library:
        return array
    opened = Opened.of("a result", array)
    made = library.empty(opened.view, opened.device)
    primitives.paste(made, array, ())
    return library.deliver(made)
