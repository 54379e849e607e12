"""Tensors as matrices, with a row for each group of elements that an op takes together."""

import math

from anydnn.engines.onednn.pipeline import reshaped
from anydnn.errors import UnsupportedError
from anydnn.problems.problem import Tensor

_SHORTEST, LONGEST = 8, 1 << 15
"""A shorter row leaves lanes empty. In a longer one, the sum in each lane would drift."""


def as_rows(axes: tuple[int, ...], first: Tensor, *others: Tensor) -> list[Tensor]:
    """Others may have size 1 along all of `axes`, or along all the rest."""
    order = sorted(first.order, key=lambda axis: axis in axes)
    if not _SHORTEST <= math.prod(first.shape[axis] for axis in axes) <= LONGEST:
        raise UnsupportedError(f"takes groups of {_SHORTEST} to {LONGEST:,} elements")
    matrices = []
    for tensor in first, *others:
        if not tensor.is_packed(tuple(order)):
            raise UnsupportedError("needs packed operands in which each group lies together")
        length = math.prod(tensor.shape[axis] for axis in axes)
        matrices.append(reshaped(tensor.permute(order), tensor.size // length, length))
    return matrices
