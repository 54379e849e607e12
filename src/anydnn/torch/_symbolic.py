"""A call whose sizes are symbolic. It is planned again for each set of shapes that it meets.

The compiler must know what an operator returns for every size, but which tensors a forward pass
saves depends on the engine, and so on the sizes. So they all lie in one block of bytes, whose size
grows with the result's as it does in the call being compiled. When a plan saves more than the block
holds, its backward pass runs the forward pass again.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate, islice
from typing import Any

import torch
from torch import Tensor

from anydnn.arrays.operands import prefixed
from anydnn.arrays.placeholder import Placeholder
from anydnn.arrays.view import Shape, View, packed_strides
from anydnn.errors import UnsupportedError
from anydnn.graph.op import NAMED_ERRORS, Arguments
from anydnn.torch import _calls
from anydnn.torch._adjoint import laid_out
from anydnn.torch._shapes import SHAPE_PARAMETERS

_ALIGNMENT = 256
_UNSCALED = 1 << 20
"""Up to this many saved bytes, such as a norm's statistics, are kept room for at any size."""


def shape_parameters(arguments: Arguments) -> dict[str, Sequence[Any]]:
    found = {name: arguments.get(name) for name in SHAPE_PARAMETERS}
    return {name: value for name, value in found.items() if isinstance(value, list | tuple)}


def _places(call: _calls.Call) -> tuple[dict[int, int], int]:
    """Where each saved tensor starts in the block, by slot, and where the last one ends."""
    made = range(len(call.slots), len(call.likes))
    slots = [slot for slot in made if slot not in call.program.result_slots]
    sizes = (-(-call.likes[slot].extent[1] // _ALIGNMENT) * _ALIGNMENT for slot in slots)
    *starts, end = accumulate(sizes, initial=0)
    return dict(zip(slots, starts, strict=True)), end


def room(example: _calls.Call, result: Sequence[Any]) -> Any:
    """The size of the block, for a first result of this shape."""
    _, saved = _places(example)
    size = example.likes[example.program.result_slots[0]].size
    bits = -(-8 * saved // max(size, 1))
    return saved and min(saved, _UNSCALED) + _ALIGNMENT * (math.prod(result) * bits // 2048 + 4)


def _resized(view: View, shape: Shape) -> View:
    """Without gaps, so that both passes find one plan whatever strides their tensors come with."""
    stored = tuple(n if stride else 1 for n, stride in zip(shape, view.strides, strict=True))
    steps = zip(packed_strides(stored, view.order), view.strides, strict=True)
    return View(shape, tuple(step if stride else 0 for step, stride in steps), view.dtype)


class _Sized:
    """The call of `example`, for one set of shapes."""

    def __init__(self, example: _calls.Call, shapes: Sequence[Shape], numbers: Shape) -> None:
        placeholders = [
            Placeholder(_resized(like.view, tuple(shape)), like.device, like.library)
            for like, shape in zip(example.placeholders, shapes, strict=False)
        ]
        arguments, rest = example.bound(placeholders), iter(numbers)
        for name, value in shape_parameters(arguments).items():
            arguments[name] = tuple(n if n is None else next(rest) for n in value)
        try:
            self.call = call = _calls.Call(example.op, arguments, example.wrt, example.options)
        except NAMED_ERRORS as error:
            raise prefixed(error, f"{example.op.name}: ") from None
        self.places, self.saved_bytes = _places(call)

        def promised(likes: Sequence[Any], examples: Sequence[Any]) -> list[Any]:
            pairs = zip(likes, examples, strict=True)
            return [replace(a, strides=packed_strides(a.shape, b.order)) for a, b in pairs]

        self.returned = _returned(call)
        self.outputs = promised(*([c.likes[s] for s in _returned(c)] for c in (call, example)))
        self.gradients = promised(call.adjoint.gradients, example.adjoint.gradients)
        self.sizes = [n for slot in call.program.result_slots for n in call.likes[slot].shape]

    def saved(self, block: Tensor, slot: int, stream: int = 0) -> tuple[Tensor, int]:
        like, start = self.call.likes[slot], self.places[slot]
        elements = block[start : start + like.extent[1]].view(self.call.kind(like)["dtype"])
        tensor = elements.as_strided(like.shape, like.strides)
        return tensor, tensor.data_ptr()


def _returned(call: _calls.Call) -> list[int]:
    return [*call.program.result_slots, *call.written]


@lru_cache(maxsize=4096)
def _sized(example: _calls.Call, shapes: tuple[Shape, ...], numbers: Shape) -> _Sized:
    return _Sized(example, shapes, numbers)


def forward(
    example: _calls.Call, tensors: list[Tensor], numbers: list[int], sizes: list[int], room: int
) -> list[Tensor]:
    """The results, whose shapes were promised as `sizes`, the updated operands, and the block."""
    example.check_recomputation()
    sized = _sized(example, tuple([tensor.shape for tensor in tensors]), tuple(numbers))
    call = sized.call
    if sized.sizes != sizes:
        raise UnsupportedError(
            f"{call.op.name}: the graph expects results of sizes {sizes}, but they have "
            f"{sized.sizes}; compile with dynamic=False"
        )
    block = torch.empty(room, dtype=torch.uint8, device=str(call.program.device))
    allocators = []
    if 0 < sized.saved_bytes <= room:
        for slot, (allocate, size) in enumerate(call.program.allocators, len(call.slots)):
            is_saved = slot in sized.places
            allocators.append((partial(sized.saved, block, slot) if is_saved else allocate, size))
    holders = call.run(tensors, allocators)
    return [*map(laid_out, [holders[slot] for slot in sized.returned], sized.outputs), block]


def backward(
    example: _calls.Call,
    tensors: list[Tensor],
    numbers: list[int],
    results: list[Tensor],
    block: Tensor,
    dys: Sequence[Tensor | None],
) -> list[Tensor]:
    sized = _sized(example, tuple([tensor.shape for tensor in tensors]), tuple(numbers))
    call = sized.call
    holders: Any
    if sized.saved_bytes <= len(block):
        holders = dict(enumerate(call.read(tensors).holders))
        for slot in call.program.operands.live:
            holders[slot].settle()
        holders |= zip(call.program.result_slots, results, strict=True)
        holders |= {slot: sized.saved(block, slot)[0] for slot in sized.places}
    else:
        holders = call.run(tensors)
    found = call.adjoint(call.alpha, [holders[slot] for slot in call.adjoint.borrowed], dys)
    return list(map(laid_out, found, sized.gradients))


def forward_outputs(
    example: _calls.Call, tensors: list[Tensor], numbers: list[Any], sizes: list[Any], room: Any
) -> list[Tensor]:
    rest, shapes = iter(sizes), _operand_shapes(example, tensors)
    shapes |= {s: list(islice(rest, example.likes[s].ndim)) for s in example.program.result_slots}
    outputs = [_empty(example, example.likes[slot], shapes[slot]) for slot in _returned(example)]
    return [*outputs, torch.empty(room, dtype=torch.uint8, device=str(example.program.device))]


def backward_outputs(example: _calls.Call, tensors: list[Tensor], *_: object) -> list[Tensor]:
    shapes, adjoint = _operand_shapes(example, tensors), example.adjoint
    pairs = zip(adjoint.gradients, adjoint.parts, strict=True)
    return [_empty(example, like, shapes[example.slots[part]]) for like, part in pairs]


def _operand_shapes(example: _calls.Call, tensors: list[Tensor]) -> dict[Any, Any]:
    return {slot: t.shape for slot, t in zip(example.tensor_slots, tensors, strict=False)}


def _empty(example: _calls.Call, like: Any, shape: Sequence[Any]) -> Tensor:
    return torch.empty_permuted(shape, like.order, **example.kind(like))
