"""The host's side of images.cuh."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from anydnn.arrays.view import Shape
from anydnn.engines.kernels.indexing import divisor, index_type, pack_width
from anydnn.engines.kernels.launches import blocks, instance
from anydnn.problems.problem import Tensor
from anydnn.problems.window import Window, padded

_UNROLLED_TAPS = 32


def is_channels_last(image: Tensor) -> bool:
    """Whether it has several channels, and they are its innermost axis in memory."""
    return image.shape[1] > 1 and [a for a in image.order if image.shape[a] > 1][-1] == 1


class Cells(NamedTuple):
    """A thread for each cell of an image."""

    type: str
    encoded: list[object]
    grid: tuple[int]
    size: int

    @classmethod
    def of(cls, shape: Shape, channels_last: bool, width: int, index: str) -> "Cells":
        count = math.prod(shape) // width
        sizes = (shape[1] // width, *shape[2:])
        name = instance("Cells", len(shape) - 2, channels_last, width, index)
        return cls(name, [count, *map(divisor, sizes)], (blocks(count),), count)

    @classmethod
    def over(
        cls, written: Tensor, tensors: Sequence[Tensor], reach: int, packs: bool = True
    ) -> "Cells":
        """In the memory order of `written`, with packs of channels if all `tensors` allow it."""
        channels, channels_last, width = written.shape[1], is_channels_last(written), 1
        if channels_last and packs:
            width = pack_width(tensors, channels, [tensor.strides[1] for tensor in tensors])
        return cls.of(written.shape, channels_last, width, index_type(*tensors, reach=reach))


class Slide(NamedTuple):
    """A window over an input."""

    type: str
    encoded: list[object]
    reach: int
    """A bound on the coordinates that come up."""

    @classmethod
    def of(cls, window: Window, x: Tensor, y: Tensor, unroll: bool = True) -> "Slide":
        unroll = unroll and math.prod(window.size) <= _UNROLLED_TAPS
        sizes = (window.size, window.dilation, window.padding, x.shape[2:], y.shape[2:])
        axes = zip(*sizes, map(divisor, window.stride), strict=True)
        borders = tuple((abs(before), after) for before, after in window.padding)
        reach = max(padded(x.shape[2:], borders)) + max(window.extent) + max(window.stride)
        name = instance("Window", *(size if unroll else 0 for size in window.size))
        return cls(name, list(axes), max(reach, *window.dilation))
