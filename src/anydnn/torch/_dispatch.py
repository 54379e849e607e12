"""From a public function to its twin under autograd."""

from collections.abc import Sequence
from dataclasses import fields
from functools import update_wrapper
from typing import Any, cast

import torch
from torch import Tensor

from anydnn.arrays.operands import prefixed
from anydnn.arrays.torch import refuse_tracers
from anydnn.arrays.torch_private import is_any_autocast_enabled
from anydnn.errors import ArgumentError
from anydnn.graph.op import NAMED_ERRORS, Arguments, F, of
from anydnn.ops.rnn_weights import RNNWeights
from anydnn.problems.network import Network
from anydnn.torch import _autocast, _calls, _compiled, _eager, _recompute
from anydnn.torch._autograd import tracked

_NETWORK = tuple(field.name for field in fields(Network))
_LITERALS = (type(None), bool, int, float, str, torch.dtype)
_NO_GRAPH = "a graph cannot hold an anydnn.Generator, out, or an array of another library"


def differentiable(function: F, policy: _autocast.Policy, wide: tuple[str, ...] = ()) -> F:
    """`policy` says how autocast casts the inputs. Those named in `wide` may stay float32."""
    op = of("anydnn.torch", function)
    positional, inputs = tuple(op.positional), op.inputs

    def enter(args: Sequence[Any], kwargs: Arguments, is_traced: bool) -> Any:
        try:
            arguments = op.bind(args, kwargs)
            if is_any_autocast_enabled():
                arguments = _autocast.cast(op, policy, wide, arguments)
            if is_traced:
                wrt, tensors = tracked(op, arguments)
                return _compiled.run(op, arguments, wrt, tensors, _recompute.options_to_compile(op))
            refuse_tracers()
            if arguments.get("rng", 0) is None:
                arguments["rng"] = _eager.GENERATOR
            if torch.is_grad_enabled() and (result := _eager.recorded(op, arguments)) is not None:
                return result
        except NAMED_ERRORS as error:
            raise prefixed(error, f"{op.name}: ") from None
        return op.call(arguments)

    def untraced(args: Sequence[Any], kwargs: Arguments) -> Any:
        try:
            if not _recompute.may_be_checkpointed():
                return enter(args, kwargs, False)
            with _recompute.repeatable(op, kwargs) as keywords:
                return enter(args, keywords, False)
        except ArgumentError:
            # Looking for a lazy conjugate only now keeps that off the warm path.
            if not _is_lazy([*args, *kwargs.values()]) or _is_lazy(kwargs.get("out")):
                raise
        return untraced(_resolved(args), {name: _resolved(a) for name, a in kwargs.items()})

    # Even where the compiler gives a frame up, it would try those that the frame calls.
    eager = torch.compiler.disable(untraced, reason=_NO_GRAPH)

    @torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
    def in_graph(args: list[Any], kwargs: Arguments) -> Any:
        kwargs = {name: _restored(value) for name, value in kwargs.items()}
        return enter([_restored(value) for value in args], kwargs, True)

    def twin(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            named = [*zip(positional, args, strict=False), *kwargs.items()]
            if all(_fits_a_graph(value, name in inputs) for name, value in named):
                opened = {name: _opened(value) for name, value in kwargs.items()}
                return in_graph([_opened(value) for value in args], opened)
        return eager(args, kwargs)

    update_wrapper(twin, function).__module__ = "anydnn.torch"
    # The compiler counts recompilations by code object, so each op needs its own.
    twin.__code__ = twin.__code__.replace(co_name=op.name)
    return cast(F, twin)


def _is_lazy(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_lazy, value))
    return isinstance(value, Tensor) and (value.is_conj() or value.is_neg())


def _resolved(value: Any) -> Any:
    if not _is_lazy(value):
        return value
    return value.clone() if isinstance(value, Tensor) else [_resolved(item) for item in value]


def _fits_a_graph(value: object, is_input: bool) -> bool:
    if isinstance(value, RNNWeights):
        return isinstance(value.flat, Tensor)
    if isinstance(value, list | tuple):
        return all(_fits_a_graph(item, is_input) for item in value)
    return isinstance(value, _LITERALS) or (is_input and isinstance(value, Tensor))


def _opened(value: object) -> object:
    """A graph's arguments can only be tensors, literals and Python's containers."""
    if isinstance(value, RNNWeights):
        return {"network": [getattr(value._network, name) for name in _NETWORK], "flat": value.flat}
    return value


def _restored(value: object) -> object:
    return _calls.decoded(value) if isinstance(value, dict) else value
