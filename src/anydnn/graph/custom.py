"""Code that gives its own gradient, such as a layer's ``vjp``, inside a traced function."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from anydnn.arrays import dtypes
from anydnn.arrays.operands import Opened, is_array
from anydnn.errors import ArgumentError, DTypeError, UnsupportedError
from anydnn.graph import calls, trees
from anydnn.graph.lines import users_line
from anydnn.graph.nodes import Custom, Operand, Tapes, Value, Viewing
from anydnn.graph.op import current
from anydnn.graph.scope import Scope
from anydnn.graph.traced import Traced, described

Pass = tuple[Any, Callable[[Any], Mapping[str, Any]]]
"""A result, and the function from its gradient to those of the inputs, by name."""


def custom(
    name: str, inputs: Mapping[str, Any], forward: Callable[..., Pass], arguments: Any
) -> Any:
    """The result of ``forward(wrt, *arguments)``, where `wrt` has names out of `inputs`.

    No tape sees what it does. Outside `capture` it gets real arrays.
    """
    scope: Scope = current.get()
    operands = {
        n: found._operand() for n, a in inputs.items() if (found := _lift(n, a)) is not None
    }
    values = {n: v for n, (_, v) in operands.items() if v and not v.tapes.isdisjoint(scope.tapes)}
    arguments = trees.mapped(_hidden, arguments)
    with _unseen():
        y, backward = forward(frozenset(values), *arguments)
    check_result(name, y)
    return _linked(y, values, partial(_pull, name, backward, values, users_line()))


def check_result(name: str, y: object) -> None:
    if not is_array(y):
        raise DTypeError(f"the vjp of {name} must give one array; got {type(y).__name__}")


def check_gradients(
    name: str, found: object, inputs: Mapping[str, Any], describe: Callable[[str, Any], Any]
) -> None:
    """The `inputs` have a shape and a dtype, and so has what `describe` gives for a gradient."""
    if not isinstance(found, Mapping):
        raise DTypeError(f"the vjp of {name} must give a dict of gradients by name, such as 'x'")
    if missing := [part for part in inputs if found.get(part) is None]:
        raise ArgumentError(f"the vjp of {name} gave no gradient for {', '.join(missing)}")
    for part, like in inputs.items():
        view = describe(part, found[part])
        if (view.shape, view.dtype) != (like.shape, like.dtype):
            raise ArgumentError(
                f"the vjp of {name} must give {part} a gradient of {like.dtype} {like.shape}; "
                f"got {view.dtype} {view.shape}"
            )


def _pull(
    name: str,
    backward: Callable[[Any], Mapping[str, Any]],
    values: dict[str, Value],
    line: str,
    dy: Any,
    wanted: list[str],
) -> dict[str, Any]:
    scope, seed = current.get(), _lift("dy", dy)
    dy = _hidden("dy", dy)
    with _unseen():
        found = backward(dy)
    views = {part: values[part].view for part in wanted}
    check_gradients(name, found, views, lambda part, gradient: described(part, gradient)[0])

    def refuse(*_: Any) -> dict[str, Any]:
        raise UnsupportedError(
            f"{name} ({line}) defines vjp, so it has no second derivative; define forward instead"
        )

    if scope is None:
        return {part: found[part] for part in wanted}
    if seed is not None and (source := seed._operand().value):
        values = values | {"<dy>": source}
    return {part: _linked(found[part], values, refuse) for part in wanted}


def _linked(y: Any, inputs: dict[str, Value], pullback: Any) -> Traced:
    """`y`, as a value that depends on `inputs`."""
    scope: Scope = current.get()
    array, source = scope.root.attribute("the result", y)._operand()
    library, _, address, view, device = Opened.of("the result", array)
    tapes: Tapes = calls.tapes_of([Operand(None, value) for value in inputs.values()], scope)
    if not tapes or not dtypes.has_gradient(view.dtype):
        tapes = frozenset()
    value = Value(view, device, library, tapes, address, source and source.root)
    if tapes or source:
        scope.graph.nodes.append(
            Custom(inputs | ({"<y>": source} if source else {}), {"y": value}, pullback)
        )
    return scope.own(Operand(value if source else array, value), is_shared=True)


def _lift(name: str, array: Any) -> Traced | None:
    scope: Scope | None = current.get()
    found = scope.lift(name, array) if scope and is_array(array) else None
    if found is not None:
        found._cell.is_shared = True
    return found


def _hidden(name: str, leaf: Any) -> Any:
    """As code that is `_unseen` can use it."""
    found = _lift(name, leaf)
    if found is None:
        return leaf
    root, (array, _) = current.get().root, found._operand()
    if not root.graph.is_symbolic:
        return array
    bare = Value(array.view, array.device, array.library, frozenset(), array.address, array.root)
    root.graph.nodes.append(Viewing({"x": array}, {"y": bare}, ()))
    return root.own(Operand(bare, bare), is_shared=True)


@contextmanager
def _unseen() -> Iterator[None]:
    scope: Scope | None = current.get()
    token = current.set(scope.root if scope and scope.graph.is_symbolic else None)
    try:
        yield
    finally:
        current.reset(token)
