"""Ops, layers and optimizers inside JAX's transformations.

The ordinary functions, such as `anydnn.conv`, and the layers load this module when they first get a
tracer. Import it yourself before you load an exported program, or for the functions here. They
return what their counterparts outside JAX would write in place.
"""

from collections.abc import Callable, Mapping
from inspect import ismethod
from operator import call
from typing import Any, TypeVar

import jax

import anydnn
from anydnn.arrays import tracers
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph.op import of
from anydnn.jax import (
    _derivatives,
    _entry,
    _handler,
    _layers,
    _linear,
    _lowering,
    _replacing,
    _training,
    _vmap,
)
from anydnn.nn.ema import EMA
from anydnn.nn.layer import Layer
from anydnn.nn.optimizers import Optimizer

__all__ = ["apply", "average", "batch_norm", "export_checks", "replace", "step"]

A = TypeVar("A")
L = TypeVar("L", bound=Layer)
Optimizing = TypeVar("Optimizing", bound=Optimizer)

for _part in (_handler, _lowering, _vmap, _linear, _derivatives, _training):
    _part.register()
tracers.register_tree(anydnn.RNNWeights)
tracers.register_models()


def apply(model: L | Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, L]:
    """``model(*args, **kwargs)``, which returns the changed model and does not write it.

    Use it where a call changes the model, as one with ``training=True`` changes running statistics
    and generators. Any other call can be made on the model itself.

    Parameters
    ----------
    model : Layer, or a method of one

    Returns
    -------
    result
    model : Layer
        A new one, of JAX arrays. Pass it to the next call, or else that has the same masks.

    Examples
    --------
    >>> import jax
    >>> from anydnn import nn
    >>> from anydnn.jax import apply
    >>> train = jax.jit(lambda model, x: apply(model, x, training=True))
    >>> y, model = train(nn.BatchNorm(1, momentum=1), np.float32([[1], [3]]))
    >>> model.running_mean.tolist()
    [2.0]
    """
    owner, method = (model.__self__, model.__func__) if ismethod(model) else (model, call)
    layer = _layers.checked("apply", owner)
    return _layers.applied(layer, lambda copy: method(copy, *args, **kwargs))


def replace(model: L, tensors: Mapping[str, Any] | None = None, *, rng: object = None) -> L:
    """A model like `model` with other arrays. It is ``load_state_dict``, with a gradient.

    Parameters
    ----------
    model : Layer
    tensors : dict, optional
        Some or all of the names of ``state_dict``, such as those of ``parameters``. Each array is
        cast to the dtype of the one that it replaces. Of a tied array's names, the first counts.
    rng : key of ``jax.random``, optional
        Seeds the model's generators anew. Under ``vmap`` and ``shard_map``, give each item or
        device a key of its own, or else all have the same masks.

    Examples
    --------
    >>> import jax
    >>> from anydnn import nn
    >>> from anydnn.jax import replace
    >>> model, x = nn.Dense(2, 1), np.float32([3, 4])
    >>> gradients = jax.grad(lambda p: replace(model, p)(x).sum())(model.parameters())
    >>> gradients["weight"].tolist()
    [[3.0, 4.0]]
    """
    layer = _layers.checked("replace", model)
    replaced: L = _replacing.replaced(layer, {} if tensors is None else tensors, rng)
    return replaced


def step(model: L, optimizer: Optimizing, gradients: Mapping[str, Any] | L) -> tuple[L, Optimizing]:
    """``optimizer.step(gradients)``, which returns the new model and optimizer and writes neither.

    An optimizer is a pytree of its own state and its `lr`, without the model. One that has been
    through JAX works only with this function and `anydnn.nn.save`. Its `lr` may be set between
    steps, or to a traced value, and its ``value_and_grad`` differentiates with JAX.

    Parameters
    ----------
    model : Layer
        The one that the optimizer was made for, as it is now.
    optimizer : SGD, Adam or AdamW
    gradients : dict or Layer
        By parameter name, or as ``jax.grad`` gives them for the model. With ``loss_scale`` they
        must come from ``optimizer.value_and_grad``.

    Examples
    --------
    >>> import jax
    >>> import anydnn.jax
    >>> from anydnn import nn
    >>> @jax.jit
    ... def train(model, optimizer, x):
    ...     gradients = jax.grad(lambda model: model(x).sum())(model)
    ...     return anydnn.jax.step(model, optimizer, gradients)
    >>> model = nn.LayerNorm(2)
    >>> model, optimizer = train(model, nn.SGD(model, lr=0.5), np.float32([1, 3]))
    >>> model.bias.tolist(), optimizer.steps
    ([-0.5, -0.5], 1)
    """
    _check_optimizer("step", optimizer)
    return _training.stepped(_layers.checked("step", model), optimizer, gradients)


def average(model: Layer, ema: EMA, optimizer: Optimizer | None = None) -> EMA:
    """``ema.update()``, which returns the new `EMA` and does not write it.

    An `EMA` is a pytree of its averages and its `decay`. To evaluate them, call
    ``replace(model, ema.state_dict())``.

    Parameters
    ----------
    model : Layer
    ema : EMA
    optimizer : SGD, Adam or AdamW, optional
        As `step` has just returned it. It is needed if `ema` was made with one. For a 16-bit model
        it has the master weights, which are then averaged in place of the rounded ones.

    Examples
    --------
    >>> import jax
    >>> from anydnn import nn
    >>> from anydnn.jax import average, replace
    >>> model = nn.LayerNorm(1)
    >>> moved = replace(model, {"bias": np.float32([8])})
    >>> jax.jit(average)(moved, nn.EMA(model, 0.75)).state_dict()["bias"].tolist()
    [2.0]
    """
    if not isinstance(ema, EMA):
        raise DTypeError(f"average: ema must be an nn.EMA; got {type(ema).__name__}")
    if optimizer is not None:
        _check_optimizer("average", optimizer)
    new: EMA = _training.averaged(_layers.checked("average", model), ema, optimizer)
    return new


def batch_norm(
    x: A,
    scale: object = None,
    bias: object = None,
    *,
    running_mean: A,
    running_var: A,
    training: bool = False,
    **keywords: Any,
) -> tuple[A, A, A]:
    """`anydnn.batch_norm`, which returns the running statistics and does not write them.

    Returns
    -------
    y, running_mean, running_var : JAX arrays
        The statistics are new if `training`, and have no gradient.

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> from anydnn.jax import batch_norm
    >>> x, mean, var = jnp.array([[1.0], [3.0]]), jnp.zeros(1), jnp.ones(1)
    >>> y, mean, var = batch_norm(x, running_mean=mean, running_var=var, training=True, momentum=1)
    >>> mean.tolist(), var.tolist()
    ([2.0], [2.0])
    """
    if running_mean is None or running_var is None:
        raise ArgumentError("batch_norm: without running statistics, call anydnn.batch_norm")
    op = of("anydnn.jax", anydnn.batch_norm)
    keywords |= {"running_mean": running_mean, "running_var": running_var, "training": training}
    y, written, _ = _entry.call_purely(op, op.bind((x, scale, bias), keywords), lambda _: True)
    mean, var = [new for _, new in written] or (running_mean, running_var)
    return y, mean, var


def export_checks() -> list[Any]:
    """The `disabled_checks` that ``jax.export.export`` needs for a function that calls our ops.

    Examples
    --------
    >>> import jax
    >>> from anydnn.jax import export_checks
    >>> export = jax.export.export(jax.jit(dnn.softmax), disabled_checks=export_checks())
    >>> x = jax.numpy.zeros(2)
    >>> export(x).call(x).tolist()
    [0.5, 0.5]
    """
    return [jax.export.DisabledSafetyCheck.custom_call(t.name) for t in _handler.TARGETS]


def _check_optimizer(caller: str, optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        came = type(optimizer).__name__
        raise DTypeError(f"{caller}: optimizer must be nn.SGD, nn.Adam or nn.AdamW; got {came}")
