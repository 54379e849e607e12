"""A model with other arrays, given by the names of its ``state_dict``."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from anydnn.arrays.indexing import Steps, shape_after
from anydnn.arrays.jax import is_key
from anydnn.arrays.operands import is_array
from anydnn.errors import ArgumentError, DTypeError
from anydnn.jax import _entry, _random, _trees
from anydnn.nn.layer import Layer
from anydnn.ops.random import Generator


def replaced(model: Layer, tensors: Mapping[str, Any], rng: Any) -> Any:
    if not isinstance(tensors, Mapping):
        raise DTypeError(f"replace: tensors must be a dict of arrays; got {type(tensors).__name__}")
    if rng is not None and not is_key(rng):
        raise ArgumentError(f"replace: rng must be one key, such as jax.random.key(0); got {rng!r}")
    places = {
        prefix + name: place
        for prefix, layer in model._layers()
        for name, place in layer._places().items()
    }
    if unknown := tensors.keys() - places.keys():
        raise ArgumentError(f"replace: the model has no array {sorted(map(str, unknown))}")
    parts = _trees.Parts(model)
    leaves = dict(zip(map(id, parts.held), parts.leaves, strict=True))
    for name, (array, steps) in reversed(places.items()):
        if name in tensors:
            leaves[id(array)] = _written(name, leaves[id(array)], steps, tensors[name])
    generators = [held for held in parts.held if isinstance(held, Generator) and rng is not None]
    for place, generator in enumerate(generators):
        leaves[id(generator)] = _random.seeded(jax.random.fold_in(rng, place))
    return _trees.unflatten(parts.form, list(leaves.values()))


def _written(name: str, old: Any, steps: Steps, given: Any) -> Any:
    """`old`, with `given` in the view that `steps` lead to."""
    if not is_array(given):
        raise DTypeError(f"replace: {name} must be an array; got {type(given).__name__}")
    if tuple(given.shape) != (shape := shape_after(old.shape, steps)):
        raise ArgumentError(f"replace: {name} must have shape {shape}; got {tuple(given.shape)}")
    new = jnp.asarray(_trees.leaf_of(given))
    if jnp.issubdtype(new.dtype, jnp.inexact) != jnp.issubdtype(old.dtype, jnp.inexact):
        raise DTypeError(f"replace: {name} must hold numbers like {old.dtype}; got {new.dtype}")
    new = new.astype(jax.dtypes.canonicalize_dtype(old.dtype))
    if not steps:
        return new
    spread = jax.linear_transpose(partial(_entry.viewed, steps=steps), old := jnp.asarray(old))
    return jnp.where(spread(jnp.ones_like(new))[0] != 0, spread(new)[0], old)
