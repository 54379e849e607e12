"""The two passes of a call, with what goes from one to the other left in the caller's hands.

`vjp` keeps those arrays itself. Autograd has to: it checks their versions, frees them after the
backward pass, and lets hooks move them or compute them again.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from anydnn.arrays.operands import ALIGNMENT, Reading
from anydnn.arrays.torch import LIBRARY
from anydnn.errors import DTypeError
from anydnn.planning.bundles import unpack
from anydnn.planning.op import Arguments, Op, Planned
from anydnn.planning.vjp import Backward, _probe
from anydnn.problems import problem

_borrowed: WeakKeyDictionary[Planned, dict[int, problem.Tensor]] = WeakKeyDictionary()


class Passes:
    """One planned call. It holds no tensor.

    Attributes
    ----------
    borrowed : dict
        What the backward pass reads, by its slot in the forward program.
    """

    __slots__ = ("_alpha", "_hollow", "borrowed", "op", "planned")

    def __init__(self, op: Op, planned: Planned, arguments: Arguments, alpha: float) -> None:
        self.op, self.planned, self._alpha = op, planned, alpha
        self.borrowed = _borrowed.get(planned) or _borrowed.setdefault(planned, _survey(planned))
        # A bundle's gradient is made up as the bundle is.
        self._hollow = {
            name: unpack(name, arguments[name]).pack([...] * len(planned.wrt[name]))
            for name in op.traits.get("bundles", ())
            if name in planned.wrt
        }

    def forward(self, reading: Reading) -> list[Any]:
        """Run it, and return what is in each slot."""
        self.planned.program.run(reading.holders, reading.pointers, self._alpha, 0.0)
        return reading.holders

    def backward(self, kept: Sequence[Any], dys: Sequence[Tensor | None]) -> list[Tensor]:
        """The gradient of each tensor of the inputs that were planned to have one."""
        holders: Any = {
            slot: holder if like.on_host else laid_out(holder, like)
            for (slot, like), holder in zip(self.borrowed.items(), kept, strict=True)
        }
        backward = Backward(self.op, self.planned, self._hollow, holders, self._alpha, 0)
        gradients = backward(dys if len(dys) > 1 else dys[0])
        if not self._hollow:
            return list(gradients.values())
        return [t for name, g in gradients.items() for t in parts(self.op, name, g).values()]


def _survey(planned: Planned) -> dict[int, problem.Tensor]:
    operands = planned.program.operands
    for name, library in zip(operands.tensors, operands.libraries, strict=True):
        if library is not LIBRARY and not library.on_host:
            raise DTypeError(f"{name} must be a PyTorch tensor, for autograd to keep track of it")
    return {found.slot: found.tensor for found in _probe(planned)} if planned.wrt else {}


def parts(op: Op, name: str, value: Any) -> dict[str, Any]:
    """An argument's arrays, under the names that the op's program has for them."""
    return unpack(name, value).arrays if name in op.traits.get("bundles", ()) else {name: value}


def laid_out(tensor: Tensor, like: problem.Tensor) -> Tensor:
    """`tensor`, or a copy if a hook or a compiler has left it other strides or alignment."""
    offset = like.alignment % ALIGNMENT
    is_aligned = tensor.data_ptr() % (2 * offset or ALIGNMENT) == offset
    if (is_aligned and tensor.stride() == like.strides) or not like.size:
        return tensor
    memory = tensor.new_empty((offset + like.extent[1]) // tensor.itemsize)
    copy = memory.as_strided(like.shape, like.strides, offset // tensor.itemsize)
    once = tuple(slice(None if stride else 1) for stride in like.strides)
    with torch.no_grad():
        copy[once] = tensor[once]
    return copy
