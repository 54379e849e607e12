"""Arguments and results that are nested in tuples, lists, dicts, dataclasses and `RNNWeights`."""

import copy
import dataclasses
from collections.abc import Callable, Hashable
from operator import is_
from typing import Any

_ROWS = (tuple, list)


class Leaf:
    """The base of dataclasses that are not to be looked into."""

    __slots__ = ()


def children(tree: Any) -> dict[Any, Any] | None:
    """What a branch holds, by index or key. None for a leaf."""
    if isinstance(tree, _ROWS):
        return dict(enumerate(tree))
    if isinstance(tree, dict):
        return tree
    kind = type(tree)
    if hasattr(kind, "with_flat"):
        return {"flat": tree.flat}
    if hasattr(kind, "__dataclass_fields__") and not isinstance(tree, Leaf):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def description(tree: Any) -> Hashable:
    """All about a branch but its type and its children."""
    if hasattr(type(tree), "with_flat"):
        found: Hashable = tree._unpacked("").description
        return found
    return tuple(tree) if isinstance(tree, dict) else None


def mapped(
    function: Callable[[str, Any], Any], tree: Any, name: str = "", keeps: bool = True
) -> Any:
    """`tree` with ``function(name, leaf)`` in the place of each leaf.

    If it `keeps`, a branch in which nothing changes is not copied.
    """
    old = children(tree)
    if old is None:
        return function(name, tree)
    new = {key: mapped(function, item, f"{name}[{key!r}]", keeps) for key, item in old.items()}
    return tree if keeps and all(map(is_, new.values(), old.values())) else _like(tree, new)


def leaves(tree: Any, name: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    mapped(found.setdefault, tree, name)
    return found


def flat(tree: Any) -> list[Any]:
    """The `leaves` without their names."""
    branch = children(tree)
    return [tree] if branch is None else [leaf for item in branch.values() for leaf in flat(item)]


def _like(tree: Any, items: dict[Any, Any]) -> Any:
    """A branch of the same kind, with other children."""
    if isinstance(tree, _ROWS):
        return getattr(type(tree), "_make", type(tree))(items.values())
    if hasattr(type(tree), "with_flat"):
        return tree._unpacked("").pack(list(items.values()))
    twin = copy.copy(tree)
    for key, item in items.items():
        (type(twin).__setitem__ if isinstance(twin, dict) else object.__setattr__)(twin, key, item)
    return twin
