"""The host's side of stem.cuh: how the pixels of a convolution are cut into tiles."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from anydnn.arrays.view import Shape
from anydnn.engines.kernels.indexing import divisor
from anydnn.engines.kernels.launches import blocks, ints
from anydnn.problems.problem import Tensor
from anydnn.problems.window import Window

PIXEL_PACK = 4
_WIDTHS = (16, 32, 64, 128, 1024)
# What a tile costs beside its pixels, in pixels: for each cell of its patch, for each row that it
# cuts where rows lie together in memory, and once.
_CELL_COST, _CUT_COST, _TILE_COST = 0.05, 32, 64


@dataclass(frozen=True)
class Tiling:
    x: Tensor
    y: Tensor
    window: Window
    tile: Shape
    """Its size along the batch and each spatial axis."""

    @classmethod
    def options(cls, x: Tensor, y: Tensor, window: Window, pixels: int) -> Iterator["Tiling"]:
        """Tilings of several widths, with up to `pixels` in a tile."""
        *outer, last = _positions(y)
        widths = {
            _even_part(blocks(last, PIXEL_PACK), min(w, pixels) // PIXEL_PACK) for w in _WIDTHS
        }
        for width in sorted(widths):
            tile = [min(width * PIXEL_PACK, last)]
            for axis in reversed(range(len(outer))):
                share = (pixels // math.prod(tile)) ** (1 / max(axis, 1))
                tile.insert(0, _even_part(outer[axis], int(share)))
            yield cls(x, y, window, tuple(tile))

    @property
    def pitch(self) -> int:
        """Room for the channels of a cell, so that each window's rows start on an even place."""
        channels = self.x.shape[1]
        is_even = self.window.stride[-1] % 2 == 0 and self.window.dilation[-1] == 1
        return channels if is_even else _even(channels)

    @property
    def row(self) -> int:
        return _even(self.window.size[-1] * self.pitch)

    @property
    def taps(self) -> int:
        return math.prod(self.window.size[:-1]) * self.row

    @cached_property
    def patch(self) -> Shape:
        axes = zip(self.tile[1:], self.window.stride, self.window.extent, strict=True)
        *outer, last = ((n - 1) * stride + extent for n, stride, extent in axes)
        return (self.tile[0], *outer, _even(last) if self.pitch % 2 else last)

    @cached_property
    def counts(self) -> Shape:
        return tuple(map(blocks, _positions(self.y), self.tile))

    @property
    def tiles(self) -> int:
        return math.prod(self.counts)

    @property
    def pixels(self) -> int:
        return math.prod(self.tile)

    @property
    def patch_bytes(self) -> int:
        return math.prod(self.patch) * self.pitch * self.x.dtype.itemsize

    @property
    def cost(self) -> float:
        work = blocks(self.pixels, 32) * 32 + _CELL_COST * math.prod(self.patch) + _TILE_COST
        if self.y.strides[-1] == 1 and self.counts[-1] > 1:
            work += _CUT_COST * self.pixels / self.tile[-1]
        return self.tiles * work

    @property
    def template(self) -> tuple[int, int, int]:
        """``Rank, C, Pitch``."""
        return len(self.tile), self.x.shape[1], self.pitch

    def encoded(self, w: Tensor) -> list[object]:
        x, y, window = self.x, self.y, self.window
        divided = zip(self.counts, self.tile, self.patch, (1, *window.size), strict=True)
        # An axis of one cell may have any stride, even one beyond 32 bits.
        steps = [t.broadcast_strides for t in (x, y, w)]
        plain = zip(
            (1, *window.stride),
            (1, *window.dilation),
            (0, *window.before),
            _positions(x),
            _positions(y),
            *((s[0], *s[2:]) for s in steps),
            strict=True,
        )
        sizes = (self.tiles, self.pixels, math.prod(self.patch), self.taps, w.shape[0])
        strides = (*(s[1] for s in steps), w.strides[0])
        return [
            [(*map(divisor, d), ints(*p)) for d, p in zip(divided, plain, strict=True)],
            divisor(self.row),
            ints(*sizes, *strides),
        ]


def _positions(tensor: Tensor) -> Shape:
    return (tensor.shape[0], *tensor.shape[2:])


def _even(n: int) -> int:
    return n + n % 2


def _even_part(n: int, most: int) -> int:
    """The size of the fewest equal parts of `n` that are no larger than `most`."""
    return blocks(n, blocks(n, most))
