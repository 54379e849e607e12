"""Calling a function on a tape, and giving its gradients the structure of its arguments."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.indexing import Steps, shape_after
from anydnn.arrays.operands import Opened, is_array
from anydnn.arrays.transfer import to_device
from anydnn.arrays.view import Shape
from anydnn.graph import primitives, trees
from anydnn.graph.nodes import Value
from anydnn.graph.scope import call_with, in_library, name_of
from anydnn.graph.tape import Tape, filled
from anydnn.graph.traced import described, view_of

Place = int | slice | str
"""Of an argument: its position, the positions that ``*args`` takes, or its keyword."""


@dataclass(frozen=True)
class Wanted(trees.Leaf):
    """Stands for a gradient: that of `value`, or of the view that `steps` lead to."""

    value: Value
    steps: Steps = ()

    @property
    def shape(self) -> Shape:
        return shape_after(self.value.shape, self.steps)


def by_place(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
    return dict(enumerate(args)) | kwargs


def is_layer(item: object) -> bool:
    return hasattr(type(item), "_variables")


def has_number(argument: object) -> bool:
    """Whether it is or holds a number that becomes an array when its gradient is asked for."""
    leaves = trees.flat(argument)
    return isinstance(argument, float) or any(isinstance(leaf, np.floating) for leaf in leaves)


def has_gradient(leaf: Any) -> bool:
    return is_layer(leaf) or (
        is_array(leaf) and dtypes.has_gradient(described("an argument", leaf)[0].dtype)
    )


class Recorded:
    """One call of `f`, with the gradients of the arguments at `places` wanted.

    Attributes
    ----------
    result
    values : dict
        Of its arrays, by their names in `trees.leaves`. None for one that is a constant.
    wanted : list
        For each place, a tree like its argument, with `Wanted` or None for leaves.
    own : dict
        If `f` is a layer, a `Wanted` for each of its `parameters` that were named.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        places: Collection[Place],
        parameters: Mapping[str, tuple[Any, Steps]] | None = None,
    ) -> None:
        self._tape = tape = Tape(name_of(f))
        self._bound: dict[int, Value] = {}
        given = by_place(args, kwargs)
        first = next(filter(is_array, trees.flat(given)), None)
        if first is not None and tape.scope.parent is None:
            tape.scope.library = Opened.of("the first array", first).library
        with tape.recording() as scope:
            self.wanted: list[Any] = []
            variables: dict[str, Any] = {}
            for place in places:
                keys = range(len(args))[place] if isinstance(place, slice) else [place]
                found = []
                for key in keys:
                    given[key] = _with_arrays(given[key], first)
                    name = f"kwargs[{key!r}]" if isinstance(key, str) else f"args[{key}]"
                    found.append(self._template(given[key], name, variables))
                self.wanted.append(tuple(found) if isinstance(place, slice) else found[0])
            self.own = self._bind(parameters or {})

            def enter(name: str, leaf: Any) -> Any:
                return variables[name] if name in variables else scope.argument(name, leaf)

            args, kwargs = tuple(given[i] for i in range(len(args))), {k: given[k] for k in kwargs}
            self.result, self.values = tape.close(call_with(f, args, kwargs, enter))

    def gradients(
        self, seeds: list[tuple[Value | None, Any]], wanted: Any, is_last: bool = False
    ) -> Any:
        """`wanted`, with arrays in the place of each `Wanted`. A seed may be a number."""
        tape, found = self._tape, dict[Value, Any]()
        active = [(y, dy) for y, dy in seeds if y and tape.number in y.tapes]
        sums = tape.sweep([(y, dy if is_array(dy) else filled(y, dy)) for y, dy in active], is_last)

        def gradient(_: str, leaf: Wanted | None) -> Any:
            if leaf is None:
                return None
            if leaf.value not in found:
                array, is_fresh = sums.pop(leaf.value) or (filled(leaf.value, 0.0), True)
                array = array if is_fresh else primitives.copy(array)
                found[leaf.value] = in_library(array, tape.scope.library)
            return view_of(found[leaf.value], leaf.steps)

        return trees.mapped(gradient, wanted, keeps=False)

    def _template(self, tree: Any, name: str, variables: dict[str, Any]) -> Any:
        def wanted(name: str, leaf: Any) -> Any:
            if is_layer(leaf):
                return self._bind(leaf._variables())
            if not has_gradient(leaf):
                return None
            variables[name], value = self._tape.variable(name, leaf)
            self._tape.scope.arguments.append(variables[name]._cell)
            return Wanted(value)

        return trees.mapped(wanted, tree, name)

    def _bind(self, variables: Mapping[str, tuple[Any, Steps]]) -> dict[str, Wanted]:
        """Have a layer's attributes give traced values. One array is one variable."""
        found = {}
        for name, (array, steps) in variables.items():
            if id(array) not in self._bound:
                traced, self._bound[id(array)] = self._tape.variable(name, array)
                self._tape.scope.parameters[id(array)] = traced
            found[name] = Wanted(self._bound[id(array)], steps)
        return found


def _with_arrays(argument: Any, like: Any) -> Any:
    """In a tree only NumPy's scalars count, which an update makes of a parameter of shape ()."""
    if isinstance(argument, float):
        return _as_array(argument, like)
    return trees.mapped(
        lambda _, x: _as_array(x, like) if isinstance(x, np.floating) else x, argument
    )


def _as_array(number: float | np.floating, like: Any) -> Any:
    """With the device and floating-point dtype of `like`, if there is one."""
    if like is None:
        return np.array(number)
    view, device = described("", like)
    dtype = dtypes.real_of(view.dtype)
    return to_device(np.array(number, dtype if dtype in dtypes.FLOATS else float), device)
