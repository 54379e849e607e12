"""Seeing that a layer has been frozen, or given other arrays or layers, as a capture must."""

from collections.abc import Collection, Iterator, ValuesView
from itertools import chain
from operator import is_
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from anydnn.arrays.operands import is_array
from anydnn.graph import trees
from anydnn.ops.random import Generator
from anydnn.ops.rnn_weights import RNNWeights

_GROUPS = (list, tuple, ValuesView)


def is_record(value: object) -> bool:
    """Whether it is a dataclass or a namespace, and no layer."""
    is_dataclass = hasattr(type(value), "__dataclass_fields__") and not isinstance(
        value, trees.Leaf
    )
    return is_dataclass or type(value) is SimpleNamespace


def fields_of(record: Any) -> dict[str, Any]:
    return vars(record) if hasattr(record, "__dict__") else trees.children(record) or {}


def is_state(value: object) -> bool:
    """Whether replacing it, or putting it in the place of something, changes a model."""
    is_part = hasattr(type(value), "_layers") or isinstance(
        value, RNNWeights | Generator | np.generic | None
    )
    return is_part or is_array(value) or any(is_state(item) for item in _held(value))


class Watch:
    """Calling it tells whether the layers that were added still have the same state."""

    changes: ClassVar[int] = 0
    """How often any layer has been given other state. Only then is it worth looking."""

    def __init__(self) -> None:
        self._layers: dict[int, tuple[Any, list[Any]]] = {}
        self._groups: list[Collection[Any]] = []
        """Lists of layers, and the values of dicts, which can change unseen."""
        self._sizes: list[int] = []
        self._members: list[Any] = []
        self._seen = Watch.changes

    def add(self, layer: Any, attributes: dict[str, Any]) -> None:
        if id(layer) not in self._layers:
            self._layers[id(layer)] = layer, (state := _state(attributes))
            for group in chain.from_iterable(map(_groups, state)):
                members = group.values() if isinstance(group, dict) else group
                self._groups.append(members)
                self._sizes.append(len(members))
                self._members += members

    def __call__(self) -> bool:
        if self._seen != Watch.changes:
            for layer, old in self._layers.values():
                new = _state(vars(layer))
                if len(new) != len(old) or not all(map(is_, new, old)):
                    return False
            self._seen = Watch.changes
        now = self._groups
        return list(map(len, now)) == self._sizes and all(map(is_, chain(*now), self._members))


def _state(attributes: dict[str, Any]) -> list[Any]:
    held = [value for name, value in attributes.items() if name != "_keywords" and is_state(value)]
    return [attributes.get("_is_frozen", False), *held]


def _held(value: object) -> list[Any]:
    if is_record(value):
        return [item for item in fields_of(value).values() if item is not None]
    items = value.values() if isinstance(value, dict) else value
    return [item for item in items if item is not None] if isinstance(items, _GROUPS) else []


def _groups(value: object) -> Iterator[Any]:
    if isinstance(value, list | dict):
        yield value
    elif is_record(value):
        yield fields_of(value)
    for item in _held(value):
        yield from _groups(item)
