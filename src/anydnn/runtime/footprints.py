"""The bytes that an array covers, and whether two arrays share any."""

import math
from typing import Any, NamedTuple

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.view import Shape, View

_EFFORT: Any = 100_000  # NumPy's stubs allow only its two named bounds
_ANY_ADDRESS = 1 << 48


class Footprint(NamedTuple):
    """The bytes of a view that is not empty: runs without gaps, repeated along the other axes."""

    offset: int
    """From the first element to the lowest byte."""
    length: int
    """From the lowest byte to past the highest."""
    run: int
    period: int
    """Every run starts a multiple of this after the first. It is 0 if there is only one run."""
    counts: Shape
    steps: Shape

    @classmethod
    def of(cls, view: View) -> "Footprint":
        run, outer = view.dtype.itemsize, dict[int, int]()
        for step, count in sorted(zip(map(abs, view.byte_strides), view.shape, strict=True)):
            if step <= run and not outer:
                run += (count - 1) * step
            elif count > 1:
                outer[step] = outer.get(step, 1) + count - 1
        low, high = view.extent
        return cls(low, high - low, run, math.gcd(*outer), tuple(outer.values()), tuple(outer))


Place = tuple[int, Footprint]
"""The address of the lowest byte, and what lies from there. CUDA gives the host and all GPUs one
address space, so no device is needed."""


def place(view: View, pointer: int) -> Place:
    """Of a view whose first element is at `pointer`."""
    footprint = Footprint.of(view)
    return pointer + footprint.offset, footprint


def share_memory(one: Place, other: Place) -> bool:
    """Whether they have a byte in common. If that is too hard to tell, they are said to."""
    (a, first), (b, second) = one, other
    if a >= b + second.length or b >= a + first.length:
        return False
    if a == b or not (first.period or second.period):
        return True
    views = [View((*f.counts, f.run), (*f.steps, 1), dtypes.UINT8) for f in (first, second)]
    try:
        # NumPy only solves for the addresses, so GPU memory will do.
        return bool(np.shares_memory(views[0].at(a), views[1].at(b), max_work=_EFFORT))
    except np.exceptions.TooHardError:
        return True


def overlap(one: View, other: View) -> bool:
    """As `share_memory`, for two views of one storage whose address is not known."""
    if not (one.size and other.size):
        return False
    return share_memory(*(place(view, _ANY_ADDRESS + view.offset) for view in (one, other)))
