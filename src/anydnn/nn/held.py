"""How an optimizer or an `EMA` keeps up with its model, without walking it at every step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from anydnn.arrays import tracers
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph.op import current
from anydnn.graph.scope import refuse_in_capture, symbolic_graph
from anydnn.nn.layer import Layer
from anydnn.nn.shortcut import Shortcuts
from anydnn.nn.storage import Place, array_at
from anydnn.nn.watch import Watch


class Held:
    """The arrays at some `places` of a model, as they are now."""

    def __init__(self, model: Layer, places: dict[str, Place]) -> None:
        self.arrays = {name: array_at(place) for name, place in places.items()}
        self.allocated = _allocated(model)
        self.shortcuts = Shortcuts()
        self.is_current = Watch()
        for _, layer in model._layers():
            self.is_current.add(layer, vars(layer))


class Follower:
    """The base of what keeps arrays of its own for a model's."""

    __slots__ = ("__weakref__", "_held", "_model", "_state")

    _state: dict[str, Any]
    """All that changes from step to step, as plain arrays on the model's device."""

    def __init__(self, kind: str, model: Layer) -> None:
        if not isinstance(model, Layer):
            raise DTypeError(f"{kind}: model must be the layer itself; got {type(model).__name__}")
        tracers.register_models()
        self._model, self._state = model, {}
        self._held: Held | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        tracers.register_models(cls)

    def __getstate__(self) -> dict[str, Any]:
        """In a copy, a parameter that was a view would no longer lie in the model."""
        if not self._is_apart:
            self._refresh()
        own, slots = super().__getstate__()  # type: ignore[misc]
        return (own or {}) | slots | {"_held": None}  # type: ignore[has-type,no-any-return]

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)
        if not self._is_apart and vars(self._model):  # a model that holds it is still empty
            self._refresh()

    @property
    def _is_apart(self) -> bool:
        """Whether JAX has put it together, which it does without the model."""
        return self._model is None

    def _apart(self) -> dict[str, Any]:
        """The attributes that JAX is to keep."""
        return self.__getstate__() | {"_model": None}

    def _number(self, name: str, own: Any, value: Any, check: Callable[[Any], float]) -> Any:
        """The array `own` of shape (), set to `value`."""
        if self._is_apart:
            return tracers.bridge("training").number(name, own, value, check)
        refuse_in_capture(name)
        own[()] = check(value)
        return own

    def _prepare(self) -> dict[str, Place]:
        """The places that it follows now. It makes whatever state they still lack."""
        raise NotImplementedError

    def _stale(self) -> str:
        """The message for a model that has been given other arrays."""
        raise NotImplementedError

    def _refresh(self) -> Held:
        """Catch up with freezing. A capture does so before each replay."""
        held = self._held
        if held is None and self._is_apart:
            raise ArgumentError(
                f"this {type(self).__name__} has been through JAX, and cannot be written in place. "
                "Call anydnn.jax.step and anydnn.jax.average, which return the new one; to resume, "
                "load into one that is newly made"
            )
        if held is None or not held.is_current():
            with _untraced():
                if held and not _are_same(held.allocated, _allocated(self._model)):
                    raise ArgumentError(self._stale())
                self._held = held = Held(self._model, self._prepare())
        if graph := symbolic_graph():
            graph.guards[held] = lambda: self._held is held and held.is_current()
        return held


def _allocated(model: Layer) -> dict[str, Any]:
    return {path: a for path, layer, name, a in model._allocations() if name not in layer.constants}


def _are_same(old: dict[str, Any], new: dict[str, Any]) -> bool:
    return old.keys() == new.keys() and all(new[name] is array for name, array in old.items())


@contextmanager
def _untraced() -> Iterator[None]:
    """State is made once, and so is no part of a function that is being traced."""
    token = current.set(None)
    try:
        yield
    finally:
        current.reset(token)
