"""`vjp`: a forward pass, and the function that runs its backward pass."""

import inspect
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from anydnn.arrays.operands import prefixed
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph import calls, trees
from anydnn.graph.op import BY_FUNCTION, NAMED_ERRORS, Op, current
from anydnn.graph.scope import name_of
from anydnn.graph.traced import view_of
from anydnn.transforms.backward import Backward, OfFunction, OfOp
from anydnn.transforms.capture import Captured
from anydnn.transforms.recorded import Place, Recorded, by_place, has_gradient, has_number, is_layer

R = TypeVar("R")


def vjp(
    f: Callable[..., R], /, *args: Any, wrt: str | Iterable[str] | None = None, **kwargs: Any
) -> tuple[R, Backward]:
    """Run a function, and return its result with the function that gives its gradients.

    Parameters
    ----------
    f : op, layer or function
        Such as `conv`, a model made with `anydnn.nn`, or any function of anydnn calls and
        operators. It may return arrays in tuples, lists and dicts.
    *args, **kwargs
        Its arguments: arrays, layers, `RNNWeights`, or tuples, lists and dicts of these.
    wrt : name or names, optional
        The parameters of `f` whose gradients are wanted; nothing is saved or computed for the
        others. By default, all that hold a layer or a floating-point array. If `f` is a layer,
        the names of its own parameters count too.

    Returns
    -------
    result, backward
        ``backward(dy)`` gives a dict of gradients by name; see `Backward`. Each is made up as its
        argument is, and a layer's is a dict. It uses the options in force now.

    Examples
    --------
    >>> x, w = np.array([[[1.0, 2.0, 3.0]]]), np.array([[[1.0, 10.0]]])
    >>> y, backward = dnn.vjp(dnn.conv, x, w)
    >>> backward(np.ones_like(y))
    {'x': array([[[ 1., 11., 10.]]]), 'w': array([[[3., 5.]]])}
    >>> y, backward = dnn.vjp(lambda a, b: (a * b).sum(), x, x)
    >>> backward()["a"]
    array([[[1., 2., 3.]]])
    """
    while isinstance(f, Captured) and is_layer(f.__wrapped__):
        f = f.__wrapped__
    op = BY_FUNCTION.get(f) if isinstance(f, Hashable) else None
    if op:
        return _of_op(op, args, kwargs, wrt)
    if not callable(f):
        raise DTypeError(f"vjp: f must be a function, an op or a layer; got {f!r}")
    name, given = name_of(f), by_place(args, kwargs)
    places = _places(f, args, kwargs)
    values = {n: args[p] if isinstance(p, slice) else given[p] for n, p in places.items()}
    offered = [n for n in places if any(map(has_gradient, trees.flat(values[n])))]
    own = f._variables() if is_layer(f) else {}  # type: ignore[attr-defined]
    for clash in own.keys() & offered:
        raise ArgumentError(f"{name}: {clash!r} is an input's name, so no parameter may have it")
    names = _names(f"{name}: ", wrt)
    numbers = [n for n in places if has_number(values[n])] if names else []
    if unknown := [n for n in names or () if n not in own and n not in offered + numbers]:
        raise ArgumentError(f"{name}: wrt must be out of {[*offered, *own]}; got {unknown}")
    names = tuple(dict.fromkeys((*offered, *own) if names is None else names))
    chosen = [n for n in names if n not in own]
    recorded = Recorded(
        f, args, kwargs, [places[n] for n in chosen], {n: own[n] for n in names if n in own}
    )
    wanted, result = dict(zip(chosen, recorded.wanted, strict=True)) | recorded.own, recorded.result
    inputs = {n: _parameter(*own[n]) if n in own else values[n] for n in names}
    return result, OfFunction(name, recorded, inputs, {n: wanted[n] for n in names})


def _of_op(op: Op, args: Any, kwargs: Any, wrt: object) -> tuple[Any, Backward]:
    names, scope = _names(f"{op.name}: ", wrt), current.get()
    try:
        arguments = op.bind(args, kwargs)
    except NAMED_ERRORS as error:
        raise prefixed(error, f"{op.name}: ") from None
    result, call = (
        calls.call(scope, op, arguments, names) if scope else calls.run(op, arguments, names)
    )
    if call is None:
        raise ArgumentError(f"{op.name}: has no gradient, so vjp cannot take it")
    inputs = {n: arguments[n] for n in call.planned.wrt if names is None or n in names}
    return result, OfOp(call, inputs)


def _parameter(array: Any, steps: Any) -> Any:
    return view_of(array, steps) if steps else array


def _places(f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Place]:
    """Where the argument of each name is."""
    try:
        signature = f._caller.signature if is_layer(f) else inspect.signature(f)
    except ValueError:  # as for many functions written in C
        signature = inspect.signature(lambda *args: None)
    declared = signature.parameters.values()
    leading = [p.name for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    places: dict[str, Place] = dict(zip(leading, range(len(args)), strict=False))
    if len(args) > len(leading):
        places |= {
            p.name: slice(len(leading), None) for p in declared if p.kind is p.VAR_POSITIONAL
        }
    return places | {name: name for name in kwargs}


def _names(prefix: str, wrt: object) -> tuple[str, ...] | None:
    if wrt is None:
        return None
    names = tuple(wrt) if isinstance(wrt, Iterable) and not isinstance(wrt, str) else (wrt,)
    if not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"{prefix}wrt must be a name, or several; got {type(wrt).__name__}")
    return names
