"""Optimizers and averages inside JAX, where they come apart from their model.

Their own ``step`` and ``update`` run on a private copy, beside a dict of the model's arrays.
"""

import math
from collections.abc import Callable, Mapping
from functools import wraps
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anydnn.arrays import dtypes, jax_private
from anydnn.arrays.indexing import shape_after
from anydnn.errors import ArgumentError, DTypeError, UnsupportedError
from anydnn.graph.scope import name_of
from anydnn.jax import _entry, _layers, _replacing, _trees
from anydnn.nn.ema import EMA
from anydnn.nn.layer import Layer
from anydnn.nn.optimizers import Optimizer
from anydnn.nn.scaling import Scaled
from anydnn.nn.storage import Place


def register() -> None:
    jax.tree_util.register_pytree_node(
        Scaled, lambda gradients: ([dict(gradients)], None), lambda _, items: Scaled(*items)
    )


def stepped(model: Layer, optimizer: Optimizer, gradients: Any) -> tuple[Any, Any]:
    _check_traced("step", "optimizer", optimizer)
    variables = model._variables()
    scope = _layers.Pure("step", _undifferentiated((optimizer, _arrays("step", model, variables))))
    own, parameters = scope.copy
    own._model = model
    if tuple(own._places()) != own._names:
        raise ArgumentError(f"step: {own._stale()}")
    for name, array in parameters.items():
        wide = dtypes.accumulator(array.dtype)
        for key, role in own._lacking_roles(name, (array, ())).items():
            new = array.astype(wide) if role == "master" else jnp.zeros_like(array, wide)
            own._state[key] = scope.adopted(new)
    _check_state("step", own, {k: parameters.get(k.partition("/")[2]) for k in own._state})
    own._held = _held(parameters)
    given = gradients.parameters() if isinstance(gradients, Layer) else gradients
    if isinstance(given, Mapping):
        given = _undifferentiated(given if isinstance(given, Scaled) else dict(given))
    with scope.entered():
        own.step(given)
    own._model = own._held = None
    (own, parameters), _ = scope.finished()
    return _replacing.replaced(model, parameters, None), own


def averaged(model: Layer, ema: EMA, optimizer: Optimizer | None) -> Any:
    _check_traced("average", "ema", ema)
    state = optimizer._state if optimizer else {}
    places = ema._places_in(model)
    if places.keys() != ema._state.keys():
        raise ArgumentError(f"average: {ema._stale()}")
    if (is_gated := ema._optimizer is not None) and not optimizer:
        raise ArgumentError("average: this EMA was made with an optimizer, so pass that too")
    arrays = _arrays("average", model, places)
    exact = {n: state.get(f"master/{n}") for n in model._variables() if n in arrays}
    exact = {n: a for n, a in exact.items() if a is not None and a.shape == arrays[n].shape}
    given = ema, arrays, exact, state["counts"] if is_gated else None
    scope = _layers.Pure("average", _undifferentiated(given))
    own, arrays, exact, counts = scope.copy
    _check_state("average", own, arrays)
    own._held = _held(arrays)
    own._optimizer = SimpleNamespace(_for_average=lambda _: (exact, counts))
    with scope.entered():
        own.update()
    own._held, own._optimizer = None, is_gated or None
    return scope.finished()[0][0]


def value_and_grad(f: Callable[..., Any], argnums: int, has_aux: bool) -> Callable[..., Any]:
    """As `anydnn.value_and_grad` for a model, but by JAX."""

    @wraps(f, updated=())
    def both(*args: Any, **kwargs: Any) -> Any:
        if not (-len(args) <= argnums < len(args) and isinstance(model := args[argnums], Layer)):
            raise DTypeError(f"grad: argument {argnums} of {name_of(f)} must be the model")

        def of_parameters(parameters: dict[str, Any]) -> Any:
            others = list(args)
            others[argnums] = _replacing.replaced(model, parameters, None)
            return f(*others, **kwargs)

        parameters = _arrays("grad", model, model._variables())
        return jax.value_and_grad(of_parameters, has_aux=has_aux)(parameters)

    return both


def number(name: str, old: Any, value: Any, check: Callable[[Any], float]) -> Any:
    """What an optimizer or an average holds, once a number such as `lr` is set to `value`."""
    if not _layers.is_tracer(value):
        return jnp.asarray(check(value), jax.dtypes.canonicalize_dtype(old.dtype))
    if not _layers.is_tracer(old):
        raise ArgumentError(f"{name} is traced, so its owner must be an argument of the function")
    if value.shape:
        raise ArgumentError(f"{name} must be one number; got shape {value.shape}")
    return value.astype(old.dtype)


def hosted(model: Layer, optimizer: Optimizer | None, ema: EMA | None) -> tuple[Any, Any, Any]:
    """Copies that hold NumPy arrays and belong together again, of what has come out of JAX."""
    if model._holds_jax_arrays or not optimizer or optimizer._model is None:
        model = jax.device_get(model)
    if optimizer and optimizer._model is None:
        optimizer = own = jax.device_get(optimizer)
        own._model, own._lr = _part(model, own), _widened(own._lr)
    if ema and ema._model is None:
        ema = own = jax.device_get(ema)
        own._model, own._decay = model, _widened(own._decay)
    return model, optimizer, ema


def _widened(number: np.ndarray) -> np.ndarray:
    """The float64 of fewest digits that rounds to it, which is most likely the one that was set."""
    return np.array(float(np.format_float_scientific(number.flat[0])))


def _part(model: Layer, optimizer: Any) -> Layer:
    """The layer that has the optimizer's parameters. Of nested ones, the outermost."""
    found: dict[tuple[int, ...], Layer] = {}
    for _, layer in model._layers():
        optimizer._model = layer
        if tuple(places := optimizer._places()) == optimizer._names:
            found.setdefault(tuple(id(array) for array, _ in places.values()), layer)
    if len(found) != 1:
        raise ArgumentError(
            f"save: {'several parts' if found else 'no part'} of the model could be the "
            "optimizer's. Pass the model that it trains, or leave the optimizer out"
        )
    return found.popitem()[1]


def _arrays(caller: str, model: Layer, places: dict[str, Place]) -> dict[str, Any]:
    _layers.refuse_closed_over(caller, {name: array for name, (array, _) in places.items()})
    whole = {id(array): jnp.asarray(_trees.leaf_of(array)) for array, _ in places.values()}
    return {
        name: _entry.viewed(whole[id(array)], steps)
        for name, (array, steps) in places.items()
        if math.prod(shape_after(tuple(array.shape), steps))
    }


def _held(arrays: dict[str, Any]) -> Any:
    """In the place of a `Held`, which reads the arrays' memory."""
    plainly = SimpleNamespace(call=lambda function, _, __, arguments: function(**arguments()))
    return SimpleNamespace(arrays=arrays, shortcuts=plainly, is_current=lambda: True)


def _check_traced(caller: str, name: str, follower: Any) -> None:
    if jax_private.is_staging() and not any(map(_layers.is_tracer, follower._state.values())):
        raise ArgumentError(
            f"{caller}: {name} is a constant of the compiled function, so every call would start "
            "from the same state. Pass it as an argument, and return the new one"
        )


def _check_state(caller: str, follower: Any, arrays: dict[str, Any]) -> None:
    """The ops trust their state, which ``jax.tree.map`` or another model may have changed."""
    for key, own in follower._state.items():
        array = arrays.get(key)
        if array is not None:
            wide = dtypes.accumulator(array.dtype)
            fits = (own.shape, own.dtype) == (array.shape, wide)
            fits &= not key.startswith("master/") or wide != array.dtype
        else:
            fits = own.dtype.itemsize >= 4
        if not fits:
            raise ArgumentError(
                f"{caller}: {key} is {own.dtype} {own.shape}, which does not fit the model; "
                "make the optimizer and the EMA after the model has its shapes and dtypes"
            )


def _refuse(*_: Any) -> Any:
    raise UnsupportedError(
        "anydnn.jax.step and average have no gradient. Pass their arguments through "
        "jax.lax.stop_gradient, or write the update with jax.numpy"
    )


_undifferentiated = jax.custom_jvp(lambda tree: tree)
_undifferentiated.defjvp(_refuse)
