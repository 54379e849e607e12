"""The host's side of grouping.cu, which turns a scatter with atomics into a gather."""

from typing import NamedTuple

import numpy as np

from anydnn.arrays.dtypes import DType
from anydnn.engines.kernels.launches import BLOCK, Launch, blocks
from anydnn.problems.problem import Tensor

_MOST_BLOCKS = 512
"""Each block reads the tallies of all."""
_MOST_RANKED = 4096
"""As ``kMostRanked``."""


def place_dtype(count: int, groups: int) -> DType:
    """For the places and keys of a `Grouping`."""
    return np.dtype(np.int32 if max(count, groups) < 1 << 30 else np.int64)


class Grouping(NamedTuple):
    """After `launches`, ``order[starts[k] : starts[k + 1]]`` are the places that have key k."""

    launches: list[Launch]
    """The last one only finds `starts`."""
    keys: Tensor
    """Sorted. Those out of range have become the number of groups."""
    order: Tensor
    starts: Tensor

    @classmethod
    def of(cls, keys: Tensor, groups: int) -> "Grouping":
        count, index = keys.size, place_dtype(keys.size, groups)
        share = BLOCK * max(blocks(count, BLOCK * _MOST_BLOCKS), 2)
        buffers = [(Tensor.empty((count,), index), Tensor.empty((count,), index)) for _ in range(2)]
        launches = []

        def add(name: str, shift: int, grid: int, *operands: Tensor | None) -> None:
            walk = [(count, share, keys.strides[0], groups, shift)]
            kernel, template = f"gather/grouping.{name}", (keys.dtype, index)
            launches.append(Launch(kernel, template, operands, walk, (grid,), starts_early=True))

        if count <= _MOST_RANKED:
            moved = buffers[0]
            add("rank", 0, blocks(count, 32), keys, *moved)
        else:
            grid, order = blocks(count, share), None
            tallies = Tensor.empty((grid, BLOCK), index)
            for shift in range(0, groups.bit_length(), 8):
                moved = buffers[shift // 8 % 2]
                add("tally", shift, grid, keys, tallies)
                add("distribute", shift, grid, keys, order, tallies, *moved)
                keys, order = moved
        starts = Tensor.empty((groups + 1,), index)
        last = Launch(
            "gather/grouping.find_starts",
            [index],
            (moved[0], starts),
            (count, groups),
            (blocks(groups + 1),),
            starts_early=True,
        )
        return cls([*launches, last], *moved, starts)
