"""A call inside ``torch.compile``: one custom operator runs any forward pass, one any backward.

Another pair serves symbolic sizes. They are pure, as the compiler assumes: a seed is an input, and
updated statistics are outputs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anydnn.arrays.torch_private import hint
from anydnn.graph.op import Arguments, Op
from anydnn.settings import Options
from anydnn.torch import _calls, _shapes, _symbolic
from anydnn.torch._autograd import Recorded, record, seed
from anydnn.torch._calls import Call
from anydnn.torch._order import in_order


def run(
    op: Op,
    arguments: Arguments,
    wrt: tuple[str, ...],
    inputs: list[Tensor],
    options: Options,
    label: str = "",
) -> Any:
    """Put the operators into the graph. The tensors have no data.

    The compiler may compute equal calls once, unless they differ in their `label`.
    """
    shaping = _symbolic.shape_parameters(arguments)
    hinted = arguments | {name: list(map(hint, value)) for name, value in shaping.items()}
    text = _calls.encode(op, hinted, wrt, options, label)
    call = _calls.planned(text)
    tensors = list(_calls.tensors_of(op, arguments).values())
    numbers = [n for value in shaping.values() for n in value if n is not None]
    sizes = [*numbers, *(n for tensor in tensors for n in (*tensor.shape, *tensor.stride()))]
    shapes = _symbolic_shapes(call, arguments, sizes)
    if call.draws:
        tensors.append(seed())
    if shapes is None:
        forward = partial(_fixed_forward, text, call, tensors)
    else:
        forward = partial(_symbolic_forward, text, call, tensors, numbers, shapes)
    return record(op, forward, inputs) if wrt else forward()[0]


def _symbolic_shapes(call: Call, arguments: Arguments, sizes: list[Any]) -> list[Any] | None:
    """Those of the results; or None, and then the graph is for the present `sizes` alone."""
    symbols = [n for n in sizes if isinstance(n, torch.SymInt)]
    if symbols:
        examples = [call.likes[slot].shape for slot in call.program.result_slots]
        shapes = _shapes.results(call.op, arguments, examples)
        if shapes and [tuple(map(hint, shape)) for shape in shapes] == examples:
            return shapes
    for symbol in symbols:
        int(symbol)  # this makes the compiler guard on its value
    return None


def _fixed_forward(text: str, call: Call, tensors: list[Tensor]) -> Recorded:
    outputs = getattr(torch.ops.anydnn.forward, call.overload)(text, tensors)
    holders: Any = dict(zip(call.tensor_slots, tensors, strict=False))
    for slot, output in zip(call.returned, outputs, strict=True):
        if slot in call.written:
            holders[slot].copy_(output)
        holders[slot] = output

    def adjoint(saved: Sequence[Tensor], dys: Sequence[Tensor | None]) -> Any:
        return getattr(torch.ops.anydnn.backward, call.overload)(text, saved, _ordered(call, dys))

    saved = [holders[slot] for slot in call.adjoint.borrowed]
    return call.program.results(holders, None), saved, adjoint


def _symbolic_forward(
    text: str, call: Call, tensors: list[Tensor], numbers: list[Any], shapes: list[Any]
) -> Recorded:
    sizes, room = [n for shape in shapes for n in shape], _symbolic.room(call, shapes[0])
    operator = getattr(torch.ops.anydnn.symbolic_forward, call.overload)
    *outputs, block = operator(text, tensors, numbers, sizes, room)
    count, results, kept = len(tensors), outputs[: len(shapes)], tensors.copy()
    for slot, output in zip(call.written, outputs[len(shapes) :], strict=True):
        index = call.tensor_slots.index(slot)
        tensors[index].copy_(output)
        kept[index] = output

    def adjoint(saved: Sequence[Tensor], dys: Sequence[Tensor | None]) -> Any:
        operator = getattr(torch.ops.anydnn.symbolic_backward, call.overload)
        return operator(
            text, saved[:count], numbers, saved[count:-1], saved[-1], _ordered(call, dys)
        )

    # Any of these may be read at some size. As clones, which Inductor drops, they leave the
    # program free to write to those that this size does not need.
    saved = [*(tensor.clone() for tensor in (*kept, *results)), block] if call.wrt else []
    holders: Any = dict(zip(call.program.result_slots, results, strict=True))
    return call.program.results(holders, None), saved, adjoint


def _ordered(call: Call, dys: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Each in its result's memory order, which the compiler gives for nothing where it makes it."""
    absent, slots = call.program.work.absent, iter(call.program.result_slots)
    orders = [() if i in absent else call.likes[next(slots)].order for i in range(len(dys))]
    return [dy if dy is None else in_order(dy, o) for dy, o in zip(dys, orders, strict=True)]


_library = torch.library.Library("anydnn", "DEF")


def _define(name: str, parameters: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    exact = torch.Tag.needs_exact_strides
    # A CUDA graph would replay the seeds and lengths that it was captured with.
    for overload, tags in ("", [exact]), (".with_host_data", [exact, torch.Tag.cudagraph_unsafe]):
        _library.define(f"{name}{overload}(str call, {parameters}) -> Tensor[]", tags=tags)
        _library.impl(
            name + overload,
            torch.compiler.disable(lambda text, *rest: real(_calls.planned(text), *rest)),
            "CompositeExplicitAutograd",
        )
        torch.library.register_fake(
            f"anydnn::{name}{overload}",
            lambda text, *rest: fake(_calls.planned(text), *rest),
            lib=_library,
        )


_define("forward", "Tensor[] inputs", Call.forward, Call.forward_outputs)
_define("backward", "Tensor[] saved, Tensor?[] dys", Call.backward, Call.backward_outputs)
_define(
    "symbolic_forward",
    "Tensor[] inputs, SymInt[] numbers, SymInt[] sizes, SymInt room",
    _symbolic.forward,
    _symbolic.forward_outputs,
)
_define(
    "symbolic_backward",
    "Tensor[] inputs, SymInt[] numbers, Tensor[] results, Tensor block, Tensor?[] dys",
    _symbolic.backward,
    _symbolic.backward_outputs,
)
