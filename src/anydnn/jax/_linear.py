"""A linear function that knows its transpose. JAX traces only the one of the two that it needs.

So reverse mode runs an op's own backward pass, and never asks for the tangent, which some ops lack.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from anydnn.arrays import jax_private
from anydnn.arrays.jax_private import Zero, is_undefined_primal
from anydnn.errors import UnsupportedError
from anydnn.jax._primitive import typed

Function = Callable[[list[Any], list[Any]], list[Any]]
"""Of the constants, and of the values in which it is linear."""

_primitive = jax_private.Primitive("anydnn_linear")
_primitive.multiple_results = True
jax_private.simple_impl(_primitive)


@dataclass(frozen=True)
class Bound:
    """A function with its first arguments. Unlike a `partial`, it lets JAX's caches find it."""

    function: Callable[..., list[Any]]
    arguments: tuple[Any, ...]

    def __call__(self, constants: list[Any], values: list[Any]) -> list[Any]:
        return self.function(*self.arguments, constants, values)


@dataclass(frozen=True)
class Map:
    name: str
    forward: Function
    transpose: Function
    """It gets None for a value that is zero. For complex values it is the adjoint."""
    constants: int
    types: tuple[Any, ...]
    """Of the outputs."""

    def __repr__(self) -> str:
        return self.name


def apply(
    name: str,
    forward: Function,
    transpose: Function,
    constants: Sequence[Any],
    values: Sequence[Any],
    types: Sequence[Any],
) -> list[Any]:
    function = Map(name, forward, transpose, len(constants), tuple(types))
    return list(_primitive.bind(*constants, *values, function=function))


def conjugates(values: Sequence[Any]) -> list[Any]:
    """JAX's cotangents are the conjugates of the gradients that a backward pass takes and gives."""
    return [x if x is None or x.dtype.kind != "c" else jnp.conj(x) for x in values]


def register() -> None:
    _primitive.def_abstract_eval(lambda *_, function: list(function.types))
    jax_private.register_lowering(_primitive, jax_private.lower_fun(_run, multiple_results=True))
    jax_private.primitive_jvps[_primitive] = _jvp
    jax_private.primitive_transposes[_primitive] = _transposed
    jax_private.primitive_batchers[_primitive] = _mapped


def _run(*arrays: Any, function: Map) -> list[Any]:
    count = function.constants
    return function.forward(list(arrays[:count]), list(arrays[count:]))


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, function: Map) -> Any:
    moving = {place: dx for place, dx in enumerate(tangents) if type(dx) is not Zero}

    def run(given: dict[int, Any]) -> list[Any]:
        return _run(*[given.get(place, x) for place, x in enumerate(arrays)], function=function)

    return jax.jvp(run, [{place: arrays[place] for place in moving}], [moving])


def _transposed(cotangents: Sequence[Any], *arrays: Any, function: Map) -> list[Any]:
    constants, values = list(arrays[: function.constants]), arrays[function.constants :]
    if any(map(is_undefined_primal, constants)):
        raise UnsupportedError(f"{function.name} is not linear in what is being transposed")
    given = [None if type(c) is Zero else c for c in cotangents]
    if all(c is None for c in given):
        return [None] * len(arrays)
    pairs = zip(conjugates(function.transpose(constants, conjugates(given))), values, strict=True)
    return [None] * len(constants) + [c if is_undefined_primal(x) else None for c, x in pairs]


def _mapped(arrays: Sequence[Any], axes: Sequence[int | None], *, function: Map) -> Any:
    count, pairs = function.constants, list(zip(arrays, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    values = [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in pairs[count:]
    ]
    forward, transpose = (
        Bound(_vmap, (f, tuple(axes[:count]))) for f in (function.forward, function.transpose)
    )
    along = jax.typeof(values[0]).sharding.spec[0]
    types = [typed(t, (size, *t.shape), t.dtype, (along, *t.sharding.spec)) for t in function.types]
    outputs = apply(function.name, forward, transpose, arrays[:count], values, types)
    return outputs, [0] * len(outputs)


def _vmap(f: Function, axes: Sequence[Any], constants: list[Any], values: list[Any]) -> list[Any]:
    return list(jax.vmap(f, (list(axes), 0))(constants, values))
