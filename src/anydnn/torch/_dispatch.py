"""From a public function to its twin under autograd."""

from dataclasses import fields
from functools import update_wrapper
from typing import Any, cast

import torch
from torch import Tensor

from anydnn.arrays.operands import prefixed
from anydnn.ops.rnn_weights import RNNWeights
from anydnn.planning.op import NAMED_ERRORS, Arguments, F, of
from anydnn.problems.network import Network
from anydnn.torch import _autocast, _compiled, _eager

_NETWORK = tuple(field.name for field in fields(Network))
_LITERALS = (type(None), bool, int, float, str, torch.dtype)


def differentiable(function: F, policy: _autocast.Policy, spared: tuple[str, ...] = ()) -> F:
    """`policy` says how autocast casts the inputs, apart from those that are `spared`."""
    op = of("anydnn.torch", function)
    positional, inputs = tuple(op.positional), op.inputs

    def enter(run: Any, args: Any, kwargs: Arguments) -> Any:
        try:
            arguments = op.bind(args, kwargs)
            if torch._C._is_any_autocast_enabled():
                arguments = _autocast.cast(op, policy, spared, arguments)
            return run(op, arguments)
        except NAMED_ERRORS as error:
            raise prefixed(error, f"{op.name}: ") from None

    # Even where the compiler gives a frame up, it would try those that the frame calls.
    eager = torch.compiler.disable(enter)

    @torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
    def in_graph(args: list[Any], kwargs: Arguments) -> Any:
        kwargs = {name: _restored(value) for name, value in kwargs.items()}
        return enter(_compiled.run, [_restored(value) for value in args], kwargs)

    def twin(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            named = [*zip(positional, args, strict=False), *kwargs.items()]
            if all(_fits_a_graph(value, name in inputs) for name, value in named):
                opened = {name: _opened(value) for name, value in kwargs.items()}
                return in_graph([_opened(value) for value in args], opened)
        return eager(_eager.run, args, kwargs)

    update_wrapper(twin, function).__module__ = "anydnn.torch"
    # The compiler counts recompilations by code object, so each op needs its own.
    twin.__code__ = twin.__code__.replace(co_name=op.name)
    return cast(F, twin)


def _fits_a_graph(value: object, is_input: bool) -> bool:
    """A `Generator`, ``out`` or another library's array does not, and breaks the graph."""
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
    return _compiled.decoded(value) if isinstance(value, dict) else value
