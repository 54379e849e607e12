"""One autograd function for every op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anydnn.errors import ArgumentError, UnsupportedError
from anydnn.planning.op import Arguments, Op
from anydnn.torch._passes import parts

Adjoint = Callable[[Sequence[Tensor], Sequence[Tensor | None]], Sequence[Tensor]]
"""From what was saved and the gradient of each result, to the gradient of each input."""
Forward = Callable[[], tuple[Any, Sequence[Tensor], Adjoint]]
"""Runs the op. It returns the result, the tensors to save, and an adjoint that holds none."""


class Anydnn(torch.autograd.Function):  # type: ignore[misc]
    """Its name shows in ``grad_fn`` and in profiles."""

    @staticmethod
    def forward(ctx: Any, name: str, forward: Forward, *inputs: Tensor) -> Any:
        result, saved, ctx.adjoint = forward()
        ctx.op_name, ctx.count = name, len(inputs)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        # once_differentiable would let a gradient pass as a constant when dy is one.
        if torch.is_grad_enabled():
            raise UnsupportedError(
                f"{ctx.op_name} backward: has no gradient of its own, so create_graph=True cannot "
                "pass through it; use PyTorch's op where second derivatives are needed"
            )
        if dys[0] is None and all(dy is None for dy in dys):
            return None, None, *[None] * ctx.count
        return None, None, *ctx.adjoint(ctx.saved_tensors, dys)


def tracked(op: Op, arguments: Arguments) -> tuple[tuple[str, ...], list[Tensor]]:
    """The names of the inputs whose gradients autograd wants, and their tensors."""
    if not torch.is_grad_enabled():
        return (), []
    wanted = {
        name: (value,)
        for name, value in arguments.items()
        if getattr(value, "requires_grad", False)
    }
    for name in op.traits.get("bundles", ()):
        members: Any = tuple(parts(op, name, arguments[name]).values())
        if any(getattr(member, "requires_grad", False) for member in members):
            wanted[name] = members
    names = tuple([name for name in op.inputs if name in wanted])
    if len(names) < len(wanted) or not wanted.keys().isdisjoint(op.traits.get("constants", ())):
        # A tensor in the place of a number would be read as one, and silently not learn.
        name = min(wanted.keys() - (set(names) - set(op.traits.get("constants", ()))))
        raise ArgumentError(f"{name} requires a gradient, but the op has none for it; detach() it")
    if names and arguments.get("out") is not None:
        raise ArgumentError(f"{names[0]} requires a gradient, which out would cut off; omit out")
    return names, [tensor for name in names for tensor in wanted[name]]
