"""The derivatives of a pass.

With ``J`` for an op's Jacobian, its backward pass is ``J.T @ dy`` and its tangent is ``J @ dx``.
Each is the other's transpose. The backward pass changes with the op's inputs by ``H @ dx``, the
gradient of ``<J @ dx, dy>``, and ``H`` is symmetric. A complex number counts as two real ones here.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from anydnn import settings
from anydnn.arrays import jax_private
from anydnn.arrays.jax_private import Zero, is_undefined_primal, zero_tangent
from anydnn.errors import UnsupportedError
from anydnn.graph import nodes, tangents
from anydnn.jax import _entry, _linear
from anydnn.jax._call import Call, Pass, input_of
from anydnn.jax._linear import Bound, conjugates
from anydnn.jax._primitive import bind, primitive
from anydnn.jax._random import RandomState


def register() -> None:
    jax_private.primitive_jvps[primitive] = _jvp
    jax_private.primitive_transposes[primitive] = _transposed


def _jvp(arrays: Sequence[Any], changes: Sequence[Any], *, work: Pass) -> Any:
    named = zip(work.call.shapes, changes, strict=False)
    moving = {name: dx for name, dx in named if type(dx) is not Zero}
    if work.dys:
        return _backward_jvp(work, list(arrays), moving, changes[-len(work.dys) :])
    call = work.call
    # Results that hold integers, such as indices, come after the others.
    floating = sum(jnp.issubdtype(port.dtype, jnp.inexact) for port in call.results)
    constants = call.op.traits.get("constants", ())
    if not floating or set(call.op.inputs) <= set(constants):
        moving = {}
    moving = {name: dx for name, dx in moving.items() if name not in call.outline.written}
    for name in moving:
        if input_of(name) in constants:
            raise UnsupportedError(
                f"{call.op.name}: has no gradient for {name}; pass it through "
                "jax.lax.stop_gradient, or leave it out of what is differentiated"
            )
    call = replace(call, wrt=tuple(moving))
    outputs = bind(Pass(call), arrays)
    if not moving:
        return outputs, [zero_tangent(y) for y in outputs]
    results = outputs[:floating]
    # The results are worth keeping if they spare the backward pass a second forward pass.
    made = set(Pass(call, tuple(range(len(results)))).borrowed) - {o.name for o in call.operands}
    is_enough = floating == len(call.results) and made <= set(range(floating))
    kept = results if made and is_enough else []
    found = _linear_tangent(call, [*arrays, *kept], list(moving.values()), results)
    return outputs, found + [zero_tangent(y) for y in outputs[len(results) :]]


def _backward_jvp(work: Pass, arrays: list[Any], moving: dict[str, Any], ddys: Any) -> Any:
    call, outputs = work.call, bind(work, arrays)
    given, dys = arrays[: -len(work.dys)], arrays[-len(work.dys) :]
    terms = []
    if moved := {p: ddy for p, ddy in zip(work.dys, ddys, strict=True) if type(ddy) is not Zero}:
        terms.append(bind(replace(work, dys=tuple(moved)), [*given, *moved.values()]))
    if moving:
        _differentiable(call)
        other, constants = replace(call, wrt=tuple(moving)), given[: len(call.shapes)] + dys
        pair = Bound(_curvature, (call, other)), Bound(_curvature, (other, call))
        types = [jax.typeof(gradient) for gradient in outputs]
        name = f"{call.op.name}_curvature"
        terms.append(_linear.apply(name, *pair, constants, list(moving.values()), types))
    if not terms:
        return outputs, [zero_tangent(gradient) for gradient in outputs]
    return outputs, [sum(parts[1:], parts[0]) for parts in zip(*terms, strict=True)]


def _transposed(cotangents: Sequence[Any], *arrays: Any, work: Pass) -> list[Any]:
    call, unknown = work.call, [is_undefined_primal(x) for x in arrays]
    given = conjugates([None if type(c) is Zero else c for c in cotangents])
    if all(c is None for c in given):
        return [None] * len(arrays)
    if work.dys and not any(unknown[:-1]):
        constants = list(arrays[:-1])
        changes = _filled(call, constants, given)
        found = _linear_tangent(call, constants, changes, [arrays[-1]])
        return [None] * len(constants) + conjugates(found)
    names = [name for name, is_unknown in zip(call.shapes, unknown, strict=False) if is_unknown]
    call = replace(call, wrt=tuple(names))
    # It is linear in them if its gradient depends on none of them, nor on what they led to.
    fixed = {operand.name for operand in call.operands} - set(names)
    if work.dys or not fixed.issuperset(Pass(call, tuple(range(len(call.results)))).borrowed):
        raise UnsupportedError(
            f"{work!r}: is not linear in {' and '.join(names)}, so it has no transpose"
        )
    zeros = [_zeros(x.aval) if is_undefined_primal(x) else x for x in arrays]
    gradients = iter(conjugates(_pull(call, zeros, given)))
    return [next(gradients) if is_unknown else None for is_unknown in unknown]


def _linear_tangent(call: Call, constants: list[Any], changes: list[Any], likes: Any) -> list[Any]:
    types = [y.aval if is_undefined_primal(y) else jax.typeof(y) for y in likes]
    pair = Bound(_tangent, (call,)), Bound(_pull, (call,))
    return _linear.apply(f"{call.op.name}_tangent", *pair, constants, changes, types)


def _pull(call: Call, constants: list[Any], dys: list[Any]) -> list[Any]:
    """``J.T @ dy``. The constants are the call's arrays, and perhaps its results."""
    present = {place: dy for place, dy in enumerate(dys) if dy is not None}
    work = Pass(call, tuple(present), len(constants) > len(call.shapes))
    return bind(work, [*constants, *present.values()])


def _tangent(call: Call, constants: list[Any], changes: list[Any]) -> list[Any]:
    """``J @ dx``, by calling ops."""
    node = _differentiable(call)
    arrays = dict.fromkeys(set(call.op.inputs) - call.bundles.keys())
    arrays |= call.complete(dict(zip(call.shapes, constants, strict=False)))
    if "rng" in call.shapes:
        arrays["rng"] = RandomState(arrays["rng"])
    moving = dict(zip(call.wrt, _filled(call, constants, changes), strict=True))
    with settings.under(call.options), _entry.taking_every_call():
        return [tangents.tangent(node, arrays, moving)]


def _curvature(call: Call, other: Call, constants: list[Any], changes: list[Any]) -> list[Any]:
    """``H @ dx``, from changes in the `wrt` of `other` to those in the gradients of `call`."""
    *arrays, dy = constants
    named = dict(zip(call.shapes, arrays, strict=True))

    def tangent(variables: list[Any]) -> Any:
        at = named | dict(zip(call.wrt, variables, strict=True))
        return _tangent(other, list(at.values()), changes)[0]

    _, pull = jax.vjp(tangent, [named[name] for name in call.wrt])
    return conjugates(pull(*conjugates([dy]))[0])


def _differentiable(call: Call) -> nodes.Call:
    """The call as the graph knows it, if it has a tangent."""
    arguments = call.arguments(call.complete(dict.fromkeys(call.shapes)))
    node = nodes.Call({}, {}, call.op, call.outline, (call.blend, call.alpha, 0.0), arguments)
    if not tangents.has_tangent(node):
        raise UnsupportedError(
            f"{call.op.name}: has a gradient, but no forward-mode or second derivative. Use "
            "jax.grad or jax.vjp once, or write this step with jax.numpy"
        )
    return node


def _filled(call: Call, constants: list[Any], changes: list[Any]) -> list[Any]:
    """With zeros for None."""
    named = dict(zip(call.shapes, constants, strict=False))
    pairs = zip(call.wrt, changes, strict=True)
    return [jnp.zeros_like(named[name]) if dx is None else dx for name, dx in pairs]


def _zeros(aval: Any) -> Any:
    return jax_private.instantiate_zeros(Zero(aval))
