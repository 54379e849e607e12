"""One autograd function for every op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anydnn.arrays.operands import prefixed
from anydnn.arrays.torch_private import bare_apply, is_under_functorch
from anydnn.errors import ArgumentError, UnsupportedError
from anydnn.graph.bundles import unpack
from anydnn.graph.op import NAMED_ERRORS, Arguments, Op

Recorded = tuple[Any, Sequence[Tensor | None], Callable[..., Sequence[Tensor]]]
"""A result, the tensors to save, and a function that holds none of them.

That takes what was saved and the gradient of each result, and gives the gradient of each input.
"""


class Anydnn(torch.autograd.Function):  # type: ignore[misc]
    """Its name shows in ``grad_fn`` and in profiles."""

    @staticmethod
    def forward(ctx: Any, name: str, forward: Callable[[], Recorded], *inputs: Tensor) -> Any:
        result, saved, ctx.adjoint = forward()
        ctx.op_name = name
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        try:
            # once_differentiable would let a gradient pass as a constant when dy is one.
            if torch.is_grad_enabled():
                raise UnsupportedError(
                    "has no gradient of its own, so create_graph=True cannot pass through it; use "
                    "PyTorch's op where second derivatives are needed"
                )
            if dys[0] is None and all(dy is None for dy in dys):
                return (None,) * len(ctx.needs_input_grad)
            return None, None, *ctx.adjoint(ctx.saved_tensors, dys)
        except NAMED_ERRORS as error:
            raise prefixed(error, f"{ctx.op_name} backward: ") from None


_apply = bare_apply(Anydnn)


def record(op: Op, forward: Callable[[], Recorded], inputs: list[Tensor]) -> Any:
    """Run `forward`, and make its result a node of autograd's graph."""
    if is_under_functorch():
        raise UnsupportedError("cannot run under torch.func; use torch.autograd, or PyTorch's op")
    return _apply(op.name, forward, *inputs)


def seed() -> Tensor:
    """From PyTorch's generator, which ``manual_seed`` sets and ``checkpoint`` rewinds."""
    # Without `generator`, Inductor would build C++ for this one number, with other bits.
    return torch.randint(2**63 - 1, (1,), generator=None, device="cpu")


def tracked(op: Op, arguments: Arguments) -> tuple[tuple[str, ...], list[Tensor]]:
    """The names of the inputs whose gradients autograd wants, and their tensors."""
    if not torch.is_grad_enabled():
        return (), []
    wanted = {
        name: (value,)
        for name, value in arguments.items()
        if value is not None and getattr(value, "requires_grad", False)
    }
    for name in op.traits.get("bundles", ()):
        members: Any = tuple(unpack(name, arguments[name]).arrays.values())
        if any(getattr(member, "requires_grad", False) for member in members):
            wanted[name] = members
    constants = op.traits.get("constants", ())
    names: list[str] = []
    inputs: list[Tensor] = []
    for name in op.inputs:
        if name in wanted and name not in constants:
            names.append(name)
            inputs += wanted.pop(name)
    # A tensor in the place of a number would be read as one, and silently not learn.
    for name in wanted:
        raise ArgumentError(f"{name} requires a gradient, but the op has none for it; detach() it")
    if names and arguments.get("out") is not None:
        raise ArgumentError(f"{names[0]} requires a gradient, which out would cut off; omit out")
    return tuple(names), inputs
