"""The host's side of indexing.cuh: merged axes, packs and index types."""

import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from anydnn.arrays.view import Shape, View, merge_axes
from anydnn.problems.problem import Tensor

_PACK_BYTES = 16
_NARROW = (1 << 31) - (1 << 24)  # with room for the threads that run past the end


def divisor(value: int, bits: int = 32) -> bytes:
    """A ``Divisor``, or with 64 `bits` a ``LongDivisor``, by Granlund and Montgomery's method."""
    shift = min((value - 1).bit_length(), bits - 1)
    multiplier = ((1 << bits) * ((1 << shift) - value) // value + 1) % (1 << bits)
    return struct.pack("qII" if bits == 32 else "qQQ", value, multiplier, shift)


def index_type(*views: View | None, reach: int = 0) -> str:
    """The type that can address the tensors, and count to `reach`."""
    return "int" if max(reach, *(view.span for view in views if view)) < _NARROW else "int64"


@dataclass(frozen=True)
class Walk:
    """Axes that several tensors walk together, outermost first: each size, with their strides."""

    axes: tuple[tuple[int, Shape], ...]

    @classmethod
    def of(cls, views: Sequence[View], axes: Iterable[int]) -> "Walk":
        """Over `axes` of `views`, in that order, with the sizes of the first view."""
        views = [view.permute(order) for order in [list(axes)] for view in views]
        merged = merge_axes(views[0].shape, [view.strides for view in views])
        return cls(tuple(merged) or ((1, (0,) * len(views)),))

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def size(self) -> int:
        return math.prod(n for n, _ in self.axes)

    @property
    def inner_strides(self) -> Shape:
        return self.axes[-1][1]

    def in_packs(self, width: int) -> "Walk":
        """With one step for each `width` elements of the innermost axis."""
        n, strides = self.axes[-1]
        return Walk((*self.axes[:-1], (n // width, tuple(stride * width for stride in strides))))

    def encoded(self) -> list[object]:
        return [self.size, [(divisor(n), strides) for n, strides in self.axes]]


def coordinate(view: View, steps: Mapping[int, int]) -> View:
    """For a walk over `view`: an offset that grows by these steps along these axes only."""
    return View(view.shape, tuple(steps.get(axis, 0) for axis in range(view.ndim)), view.dtype)


def pack_width(
    tensors: Sequence[Tensor], size: int, strides: Sequence[int], repeats: bool = False
) -> int:
    """How many elements one instruction can move along an axis of `size`, where each tensor has
    its stride out of `strides`. That is 1 unless they are all 1.

    `repeats` says that the kernel reads just one element for a pack where a stride is 0.
    """
    if repeats and any(strides):
        tensors = [tensor for tensor, stride in zip(tensors, strides, strict=True) if stride]
        strides = [stride for stride in strides if stride]
    if any(stride != 1 for stride in strides):
        return 1
    width = math.gcd(size, _PACK_BYTES // max(t.dtype.itemsize for t in tensors))
    for tensor in tensors:
        # Every run of `size` elements must start on a pack. Axes inside the run cannot break one.
        axes = sorted(
            (abs(s), n) for s, n in zip(tensor.strides, tensor.shape, strict=True) if n > 1
        )
        inside, outer = 1, []
        for stride, n in axes:
            if stride == inside and inside < size:
                inside *= n
            else:
                outer.append(stride)
        width = math.gcd(width, max(tensor.alignment // tensor.dtype.itemsize, 1), *outer)
    return width


def width_along(tensors: Sequence[Tensor], axis: int) -> int:
    """The `pack_width` along one axis that the tensors share."""
    return pack_width(tensors, tensors[0].shape[axis], [t.strides[axis] for t in tensors])
