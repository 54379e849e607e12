"""How elements lie in memory, and the views that can be taken without moving them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from anydnn.arrays.dtypes import DType

Shape = tuple[int, ...]
Order = tuple[int, ...]
"""A memory order: the axes, from the one with the largest stride to the one with the smallest."""


def row_major(ndim: int) -> Order:
    return tuple(range(ndim))


def channels_last(ndim: int) -> Order:
    return (0, *range(2, ndim), 1) if ndim > 1 else row_major(ndim)


def stacked(order: Order) -> Order:
    """For several arrays of this order, one after another along a new first axis."""
    return (0, *(axis + 1 for axis in order))


def packed_strides(shape: Shape, order: Order | None = None) -> Shape:
    """The strides that leave no gaps."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


@dataclass(frozen=True)
class View:
    """A shape with strides, in elements. `offset` is in bytes, from the memory's own address."""

    shape: Shape
    strides: Shape
    dtype: DType
    offset: int = field(default=0, compare=False, repr=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def byte_strides(self) -> Shape:
        return tuple([stride * self.dtype.itemsize for stride in self.strides])

    @property
    def broadcast_strides(self) -> Shape:
        """With 0 for each axis of size 1, whose own stride may be any number."""
        return tuple(s if n > 1 else 0 for n, s in zip(self.shape, self.strides, strict=True))

    @property
    def extent(self) -> tuple[int, int]:
        """The range of bytes that holds every element, relative to the first element."""
        if not self.size:
            return 0, 0
        reach = [(n - 1) * step for n, step in zip(self.shape, self.byte_strides, strict=True)]
        return sum(r for r in reach if r < 0), sum(r for r in reach if r > 0) + self.dtype.itemsize

    @property
    def span(self) -> int:
        """What an index must hold: the number of elements, or the distance between them."""
        low, high = self.extent
        return max(self.size, (high - low) // self.dtype.itemsize)

    @property
    def order(self) -> Order:
        """The memory order. Axes of size 1 and broadcast axes have a say only in a tie."""
        rows = row_major(self.ndim)
        usual = (rows, channels_last(self.ndim), rows[::-1])
        for order in usual:
            if self.strides == packed_strides(self.shape, order):
                return order
        telling = [axis for axis in rows if self.shape[axis] > 1 and self.strides[axis]]
        ranked = sorted(telling, key=lambda axis: -abs(self.strides[axis]))
        for order in usual:
            if [axis for axis in order if axis in telling] == ranked:
                return order
        return tuple(ranked.pop(0) if axis in telling else axis for axis in rows)

    def is_packed(self, order: Order | None = None) -> bool:
        """Whether the elements follow each other without gaps, in `order` or in any."""
        packed = packed_strides(self.shape, order or self.order)
        return packed == self.strides or all(
            n <= 1 or a == b for n, a, b in zip(self.shape, self.strides, packed, strict=True)
        )

    def packed(self, order: Order) -> "View":
        """The view of a copy that has no gaps."""
        return View(self.shape, packed_strides(self.shape, order), self.dtype)

    @property
    def overlaps_itself(self) -> bool:
        """Whether two elements may have the same address."""
        reach = 0
        for stride, n in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if n > 1 and stride <= reach:
                return self.size > 0
            reach += (n - 1) * stride
        return False

    def permute(self, axes: Sequence[int]) -> Self:
        return self._with([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def moveaxis(self, source: int, destination: int) -> Self:
        axes = list(range(self.ndim))
        axes.insert(destination % self.ndim, axes.pop(source))
        return self.permute(axes)

    def unsqueeze(self, axis: int, count: int = 1) -> Self:
        """With `count` axes of size 1 before `axis`."""
        if not count:
            return self
        shape = (*self.shape[:axis], *[1] * count, *self.shape[axis:])
        strides = (*self.strides[:axis], *[0] * count, *self.strides[axis:])
        return self._with(shape, strides)

    def at_least_1d(self) -> Self:
        return self if self.ndim else self.unsqueeze(0)

    def select(self, axis: int, index: int) -> Self:
        """The elements at `index` along `axis`, without that axis."""
        shape, strides = list(self.shape), list(self.strides)
        indices, stride = range(shape.pop(axis))[index : index + 1], strides.pop(axis)
        return self._with(shape, strides, indices.start * stride if indices else 0)

    def slice(self, axis: int, start: int | None, stop: int | None, step: int = 1) -> Self:
        """As ``start:stop:step`` along `axis`."""
        indices = range(self.shape[axis])[start:stop:step]
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(indices), self.strides[axis] * step
        return self._with(shape, strides, indices.start * self.strides[axis] if indices else 0)

    def flip(self, axes: Sequence[int]) -> Self:
        view = self
        for axis in axes:
            view = view.slice(axis, None, None, -1)
        return view

    def broadcast(self, shape: Shape) -> Self:
        view = self.unsqueeze(0, len(shape) - self.ndim)
        strides = (
            s if n == m else 0 for n, m, s in zip(view.shape, shape, view.strides, strict=True)
        )
        return view._with(shape, strides)

    def reshape(self, shape: Shape) -> Self | None:
        """The same elements, in row-major order, as `shape`; None if that takes a copy."""
        if not self.size:
            return self._with(shape, packed_strides(shape))
        runs = [(n, stride) for n, (stride,) in merge_axes(self.shape, [self.strides])]
        strides, left, stride = [], 1, 1
        for n in reversed(shape):
            if left == 1 and n > 1:
                left, stride = runs.pop()
            if left % n:
                return None
            strides.append(stride)
            left, stride = left // n, stride * n
        return self._with(shape, reversed(strides))

    def _with(self, shape: Iterable[int], strides: Iterable[int], start: int = 0) -> Self:
        """Another view of its memory, which begins `start` elements further on."""
        offset = self.offset + start * self.dtype.itemsize
        if type(self) is View:  # `replace` takes twice as long
            return type(self)(tuple(shape), tuple(strides), self.dtype, offset)
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def at(self, pointer: int, owner: object = None, writable: bool = True) -> np.ndarray:
        """The NumPy array whose first element is at `pointer`. It keeps `owner` alive."""
        if not self.size:
            return np.empty(self.shape, self.dtype)
        interface = {
            "version": 3,
            "data": (pointer, not writable),
            "shape": self.shape,
            "strides": self.byte_strides,
            "typestr": f"|V{self.dtype.itemsize}",
        }
        return np.asarray(_Exporter(interface, owner)).view(self.dtype)


class _Exporter:
    def __init__(self, interface: dict[str, object], owner: object) -> None:
        self.__array_interface__ = interface
        self.owner = owner


def merge_axes(shape: Shape, strides: Sequence[Shape]) -> list[tuple[int, Shape]]:
    """Drop axes of size 1, and join neighbours that every one of `strides` can walk as one.

    Returns each remaining axis as its size and its stride in each.
    """
    merged: list[tuple[int, Shape]] = []
    for n, steps in zip(shape, zip(*strides, strict=True), strict=True):
        if n == 1:
            continue
        if merged and merged[-1][1] == tuple([step * n for step in steps]):
            n *= merged.pop()[0]
        merged.append((n, steps))
    return merged
