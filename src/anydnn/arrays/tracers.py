"""What the rest of anydnn asks about JAX. None of it imports JAX for a program that has not."""

import importlib
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any
from weakref import WeakSet

from anydnn.arrays.operands import LIBRARIES
from anydnn.arrays.placeholder import Placeholder
from anydnn.arrays.view import View, packed_strides
from anydnn.cuda.device import CPU
from anydnn.errors import ArgumentError, LibraryError

FROZEN_MASK = (
    "a Generator, which rng=None stands for too, cannot draw inside JAX's transformations, where "
    "every call would get the same numbers; pass a key of jax.random as rng"
)
_trees: set[type] = set()
_models: WeakSet[type] = WeakSet()
"""The classes of layers and the like that JAX does not know yet."""


def are_among(arguments: Mapping[str, Any]) -> bool:
    """Whether any of an op's arguments is a tracer, or holds one."""
    return _has_jax() and any(map(_holds_tracer, arguments.values()))


def is_jax_array(value: object) -> bool:
    """Traced or not."""
    return _has_jax() and isinstance(value, sys.modules["jax"].Array)


def is_transforming() -> bool:
    """Whether any of JAX's transformations is running."""
    return _has_jax() and bool((private := _private()) and private.is_transforming())


def takes_calls_of(layer: object) -> bool:
    """Whether JAX is transforming a function, or has made the layer of its own arrays."""
    return _has_jax() and (object.__getattribute__(layer, "_holds_jax_arrays") or is_transforming())


def bridge(part: str = "entry") -> Any:
    """A module of `anydnn.jax`. By default, that whose ``call(op, arguments)`` takes tracers."""
    return _module(f"anydnn.jax._{part}")


def outlined(arrays: Sequence[Any]) -> Sequence[Any]:
    """If any is a tracer, a placeholder for each, to check shapes and dtypes by."""
    if not (_has_jax() and _holds_tracer(arrays)):
        return arrays
    return [
        Placeholder(View(a.shape, packed_strides(a.shape), a.dtype), CPU, LIBRARIES[type(a)])
        for a in arrays
    ]


def seed_of(value: Any) -> int | None:
    """If it is a JAX key."""
    if not _has_jax() or not (adapter := _module("anydnn.arrays.jax")).is_key(value):
        return None
    with sys.modules["jax"].ensure_compile_time_eval():
        high, low = adapter.seed_words(value).tolist()
    return int(high << 32 | low)


def refuse_to_freeze() -> None:
    """For a random draw, which ``jax.jit`` would make only once."""
    if _has_jax() and _is_staging():
        raise ArgumentError(FROZEN_MASK)


def register_tree(kind: type) -> None:
    """Make a class with ``tree_flatten`` a pytree, if JAX is in use."""
    if kind not in _trees and _has_jax():
        _trees.add(kind)
        sys.modules["jax"].tree_util.register_pytree_node_class(kind)


def register_models(*kinds: type) -> None:
    """Make these classes pytrees, and those given earlier, as soon as JAX is in use."""
    if kinds:
        _models.update(kinds)
    while _has_jax() and _models:
        sys.modules["jax"].tree_util.register_pytree_with_keys(
            _models.pop(),
            lambda model: bridge("trees").flatten_with_keys(model),
            lambda form, leaves: bridge("trees").unflatten(form, leaves),
            lambda model: bridge("trees").flatten(model),
        )


def _has_jax() -> bool:
    return sys.modules.get("jax") is not None


def _holds_tracer(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_tracer, value))
    if type(value) in _trees:
        return _holds_tracer(value.tree_flatten()[0])
    return isinstance(value, sys.modules["jax"].core.Tracer)


def _is_staging() -> bool:
    private = _private()
    return bool(private and private.is_staging())


@cache
def _private() -> Any:
    """None under a JAX that it does not know, where plain calls have to go on working."""
    try:
        return _module("anydnn.arrays.jax_private")
    except LibraryError:
        return None


_module = cache(importlib.import_module)
