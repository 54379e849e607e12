"""The host's side of stencil.cu: which axes a tile has, its size, and its shared memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby, product
from typing import NamedTuple

from anydnn.arrays.view import Shape, merge_axes
from anydnn.cuda.device import Device
from anydnn.engines.kernels.filter.windows import Axis, Pass
from anydnn.engines.kernels.launches import WARP, blocks
from anydnn.lazy import lazy

DOWN = 16
_ROWS_PER_LOAD = 8
_NARROW = 16
"""Fewer cells than this along the innermost axis, as an image's colours are, do not fill a warp."""


class Axes(NamedTuple):
    z: Axis
    y: Axis
    x: Axis
    rest: list[Axis]
    is_interleaved: bool
    """Whether z lies inside x in memory, so that a tile should have all of it."""

    @classmethod
    def of(cls, axes: list[Axis]) -> "Axes":
        """From all the axes, in the memory order of the result."""
        apart = [axis for axis in axes if axis.has_own_weights]
        shared = _merged([axis for axis in axes if not axis.has_own_weights])
        left = [axis for axis in shared if axis.is_filtered or axis.outputs > 1]
        filtered = sum(axis.is_filtered for axis in left)
        inner = None
        if 0 < filtered < 3 and not left[-1].is_filtered and left[-1].outputs < _NARROW:
            inner = left.pop()

        def take(index: int | None) -> Axis:
            return Axis() if index is None or not left else left.pop(index)

        def widest() -> int:
            """The filtered axis with the most taps, or else the innermost."""
            ranks = [(axis.is_filtered, axis.taps, index) for index, axis in enumerate(left)]
            return max(ranks, default=(0, 0, 0))[2]

        x = take(max(i for i, axis in enumerate(left) if axis.is_filtered) if filtered == 3 else -1)
        y = take(widest())
        if inner and any(axis.is_filtered for axis in left):
            left, inner = [*left, inner], None
        return cls(inner or take(widest()), y, x, left + apart, inner is not None)


def _merged(axes: list[Axis]) -> Iterator[Axis]:
    for is_filtered, run in groupby(axes, lambda axis: axis.is_filtered):
        if is_filtered:
            yield from run
        else:
            sizes, *strides = zip(*((a.outputs, a.x_stride, a.y_stride) for a in run), strict=True)
            for n, (x_stride, y_stride) in merge_axes(sizes, strides):
                yield Axis(n, n, x_stride=x_stride, y_stride=y_stride)


@dataclass(frozen=True)
class Tiling:
    axes: Axes
    down: Pass | None
    across: Pass | None
    tile: Shape

    @classmethod
    def best(
        cls, axes: Axes, down: Pass | None, across: Pass | None, device: Device
    ) -> "Tiling | None":
        """None if the window does not fit into shared memory."""
        z, y, x = axes[:3]
        depths = [z.outputs] if axes.is_interleaved else _sizes(z.outputs, 1, 32)
        heights = _sizes(y.outputs, DOWN, 512) if down else _sizes(y.outputs, 1, 256, whole=False)
        if down and across:
            heights = [blocks(n, DOWN) * DOWN for n in heights]
        widths = _sizes(x.outputs, 8, 256) if down else _sizes(x.outputs, 64, 4096)
        most = device.shared_memory
        tiles = [t for t in product(depths, heights, widths) if math.prod(t) <= 1 << 14]
        for least in 1024, 1:  # small tiles are seldom the best, and take time to compare
            tilings = (cls(axes, down, across, t) for t in tiles if math.prod(t) >= least)
            if fitting := [tiling for tiling in tilings if tiling.shared <= most]:
                return min(fitting, key=lambda tiling: tiling.cost(device, most))
        return None

    @property
    def counts(self) -> Shape:
        return tuple(blocks(a.outputs, n) for a, n in zip(self.axes[:3], self.tile, strict=True))

    @property
    def blocks(self) -> int:
        return math.prod(self.counts) * math.prod(axis.outputs for axis in self.axes.rest)

    @lazy
    def loaded(self) -> Shape:
        """The tile with its halo."""
        return tuple(n + a.taps - 1 for a, n in zip(self.axes[:3], self.tile, strict=True))

    @property
    def itemsize(self) -> int:
        return next(work for work in (self.down, self.across) if work).arithmetic.itemsize

    @property
    def rows(self) -> int:
        return self.tile[0] * self.tile[1]

    @property
    def loaded_rows(self) -> int:
        group = _ROWS_PER_LOAD if self.down else 1
        return blocks(self.loaded[0] * self.loaded[1], group) * group

    @property
    def slide(self) -> int:
        """A thread's outputs along x. If it is odd, even the lanes of one row meet no conflict."""
        return DOWN if self.down else DOWN + 1

    @property
    def slides(self) -> tuple[int, int]:
        """Along y, and along x."""
        return blocks(self.tile[1], DOWN), blocks(self.tile[2], self.slide)

    @lazy
    def pitches(self) -> tuple[int, int, int]:
        """Of what `down` reads, of what `across` reads, and of what `across` writes."""
        length = self.slides[1] * self.slide
        phase = 1 if self.down or self.rows >= WARP else self.slide * (WARP // self.rows)

        def spaced(n: int) -> int:
            return n | 1 if phase == 1 else n + (phase - n) % WARP

        across = spaced(length + self.axes.x.taps - 1)
        return self.loaded_rows | 1 if self.down else across, across, spaced(length)

    @lazy
    def offsets(self) -> list[int]:
        """In shared memory: of two arrays of cells, of each pass's three lists, and of the end."""
        itemsize, (pitch, across_pitch, out_pitch) = self.itemsize, self.pitches
        first, second = self.rows * across_pitch, self.rows * out_pitch
        if self.down:
            columns = self.loaded[2] * pitch + DOWN
            first, second = (max(columns, second), first) if self.across else (columns, 0)
        sizes = [8 * (self.loaded_rows + self.rows), itemsize * first, itemsize * second]
        for work in self.down, self.across:
            words = blocks(work.stage.taps, WARP) if work and work.w else 0
            has_values = work and work.stage.kind == "sum"
            sizes += [words * WARP * itemsize * bool(has_values), words * WARP * 4, words * 4]
        return list(accumulate(blocks(size, 16) * 16 for size in sizes))

    @property
    def shared(self) -> int:
        return self.offsets[-1]

    @property
    def items(self) -> tuple[int, int]:
        """The threads that each pass has work for."""
        columns = self.loaded[2] if self.across else self.tile[2]
        down = self.tile[0] * self.slides[0] * columns
        return down * bool(self.down), self.rows * self.slides[1] * bool(self.across)

    def threads(self, device: Device) -> int:
        """Enough for the blocks on a multiprocessor to fill it, if they have work for so many."""
        most = 128 if self.shared <= 28 << 10 else 256 if self.shared <= 56 << 10 else 512
        most = 512 if self.blocks < 2 * device.multiprocessors else most
        most = min(most, 256) if self.itemsize > 8 else most  # for their registers
        return min(blocks(max(*self.items, 4 * WARP), WARP) * WARP, most)

    def cost(self, device: Device, shared: int) -> float:
        """About the cycles of a multiprocessor that has so many bytes of `shared` memory."""
        conflicts = 1.3 if self.tile[2] < WARP else 1
        loads = self.loaded_rows * (self.loaded[2] + 8) / 8
        stores = self.rows * (self.tile[2] + 4) / 8
        arithmetic = sum(
            blocks(items, WARP) * (5 * _steps(work) + 30)
            for work, items in zip((self.down, self.across), self.items, strict=True)
            if work
        )
        queued = blocks(self.blocks, device.multiprocessors)
        threads = 1024 if self.itemsize <= 4 else 512  # that it has registers for
        by_memory = (shared + 1024) // (self.shared + 1024)
        resident = min(by_memory, threads // self.threads(device), queued)
        return queued * (loads + stores + conflicts * arithmetic + 300) * (1 + 0.7 / resident)


def _steps(work: Pass) -> float:
    taps = work.nonzeros or work.stage.taps
    return taps if work.stage.kind == "sum" else min(taps, 6 + taps / (4 if work.w else 8))


def _sizes(n: int, least: int, most: int, whole: bool = True) -> list[int]:
    """Powers of two, up to the first that covers `n`. `whole` cuts that one down to `n`."""
    sizes = [1 << bits for bits in range(least.bit_length() - 1, most.bit_length())]
    sizes = [size for size in sizes if size == least or size < 2 * n]
    return [min(size, n) for size in sizes] if whole else sizes
