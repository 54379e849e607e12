"""Knowing tensors again, in a quarter of the time that reading them takes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anydnn.arrays.operands import ALIGNMENT
from anydnn.arrays.torch import _LOW
from anydnn.arrays.torch_private import guard, has_tangents

Recognizer = Callable[[Sequence[Any]], list[int] | None]
"""Gives the addresses of tensors that are like the known ones, in ``requires_grad`` too. With
gradients off, their `Reading` would succeed and have the same key."""

_PLAIN = {Tensor, torch.nn.Parameter}
_address = Tensor.data_ptr


def recognizer(tensors: Sequence[Any]) -> Recognizer | None:
    """For tensors like these, which have been read. None unless all are plain and aligned."""
    if not (tensors and _PLAIN.issuperset(map(type, tensors))):
        return None
    are_alike = guard(tensors)

    def addresses(others: Sequence[Any]) -> list[int] | None:
        if has_tangents() or not are_alike(*others):
            return None
        pointers = list(map(_address, others))
        is_usual = math.gcd(ALIGNMENT, *pointers) == ALIGNMENT and min(pointers) >= _LOW
        return pointers if is_usual else None

    return addresses if addresses(tensors) else None
