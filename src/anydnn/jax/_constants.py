"""How `jax.jit` compares the attributes of a model that are not taken apart."""

import sys
from argparse import Namespace
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np

from anydnn.nn.state import Stateful


@dataclass(frozen=True, eq=False)
class Identical:
    """Compares its value by identity."""

    value: Any

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identical) and self.value is other.value


def contents(value: Any, seen: set[int]) -> Hashable:
    """What it holds now. So a configuration object that is changed in place gets a new trace.

    `seen` gains the identities of its parts.
    """
    if id(value) in seen or isinstance(value, Stateful):
        return None
    seen.add(id(value))
    if isinstance(value, np.ndarray):
        return value.shape, hash(value.tobytes())
    if isinstance(value, list | tuple | set | deque):
        return tuple([_part(item, seen) for item in value])
    named = value if isinstance(value, dict) else _settings(value)
    return tuple([(name, _part(item, seen)) for name, item in named.items()])


def _part(value: Any, seen: set[int]) -> tuple[Any, Any]:
    if isinstance(value, int | float | str | np.generic):
        return type(value), value
    return Identical(value), contents(value, seen)


def _settings(value: Any) -> dict[str, Any]:
    """Its attributes, but for those that change by themselves, such as a cache or a logger's."""
    kind = type(value)
    is_pythons = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    if isinstance(value, type) or (is_pythons and kind not in (Namespace, SimpleNamespace)):
        return {}
    return {
        name: item
        for name, item in getattr(value, "__dict__", {}).items()
        if name[0] != "_" and not isinstance(getattr(kind, name, None), cached_property)
    }
