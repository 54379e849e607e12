"""Gradients of a scaled loss. They have a type of their own, which a step looks for."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import anydnn as dnn
from anydnn.arrays import dtypes, tracers
from anydnn.arrays.operands import is_array
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph.scope import name_of
from anydnn.problems import checks


class Scaled(dict[str, Any]):
    """A model's gradients times an optimizer's loss scale. Its items may be changed in place."""

    source: int | None = None
    """The identity of the scale's array. Inside JAX arrays have none that lasts."""


def value_and_grad(
    differentiate: Callable[..., Any],
    scale: Any,
    f: Callable[..., Any],
    argnums: int,
    has_aux: bool,
) -> Callable[..., Any]:
    """`differentiate` is `anydnn.value_and_grad`, or what stands for it inside JAX."""
    dnn.value_and_grad(f, checks.integer("grad: argnums", argnums), has_aux)  # for its errors

    @wraps(f, updated=())
    def scaled(*args: Any, **kwargs: Any) -> Any:
        loss = result = f(*args, **kwargs)
        if has_aux:
            if not (isinstance(result, tuple | list) and len(result) == 2):
                raise DTypeError(f"grad: with has_aux, {name_of(f)} must return a pair")
            loss = result[0]
        if is_array(loss) and (dtype := dtypes.parse(loss.dtype)) in dtypes.FLOATS:
            loss = dnn.multiply(loss, dnn.transform(scale, dtype=dtype))
        return loss, result

    differentiated = differentiate(scaled, argnums, has_aux=True)

    @wraps(f, updated=())
    def both(*args: Any, **kwargs: Any) -> tuple[Any, Scaled]:
        (_, result), gradients = differentiated(*args, **kwargs)
        if not isinstance(gradients, Mapping):
            raise DTypeError(f"grad: argument {argnums} of {name_of(f)} must be the model")
        marked = Scaled(gradients)
        marked.source = None if tracers.is_jax_array(scale) else id(scale)
        return result, marked

    return both


def check(kind: str, gradients: Mapping[str, Any], scale: Any) -> None:
    """That the gradients have this `scale`, or none if it is None."""
    if scale is not None and not isinstance(gradients, Scaled):
        raise ArgumentError(
            f"{kind}: with loss_scale, the gradients must be the very dict that "
            "optimizer.value_and_grad gives, which scales the loss. Use that in place of "
            "anydnn.value_and_grad, grad or vjp"
        )
    if isinstance(gradients, Scaled) and (
        scale is None or gradients.source not in (None, id(scale))
    ):
        raise ArgumentError(
            f"{kind}: these gradients have another optimizer's loss scale. Take them with this "
            "one's value_and_grad"
        )
