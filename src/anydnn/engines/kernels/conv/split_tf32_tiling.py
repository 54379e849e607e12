"""How split_tf32.cu divides its products, and how long they should take."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from anydnn.arrays.operands import ALIGNMENT
from anydnn.cuda.device import Device
from anydnn.engines.kernels.conv.split_tf32_products import Index, Products, size
from anydnn.engines.kernels.launches import blocks

ROWS, DEPTH, PHASES = 128, 32, 4
_PACK = 4


class Card(NamedTuple):
    """What one multiprocessor does. Times are in microseconds."""

    is_hopper: bool
    stages: int
    step_times: dict[int, tuple[float, float]]
    """By the columns of a tile: if `a` is read in packs, and if an element at a time."""
    plain_rate: float
    """The multiplications in a microsecond of the best kernels that use no tensor cores."""
    bandwidth: float
    """Its share of the bytes that memory moves in a microsecond."""


CARDS = {
    90: Card(
        is_hopper=True,
        stages=4,
        step_times={128: (1.04, 1.06), 96: (0.81, 0.89), 64: (0.68, 0.78), 32: (0.51, 0.63)},
        plain_rate=190e3,
        bandwidth=26e3,
    ),
    80: Card(
        is_hopper=False,
        stages=3,
        step_times={96: (3.4, 3.6), 64: (2.3, 2.4), 32: (1.4, 1.5)},
        plain_rate=85e3,
        bandwidth=13e3,
    ),
}
"""By compute capability. Hopper's figures are an H200's. Those of an A100 are estimates: a fifth
above the cycles that its instructions take on an H200."""

_START_TIME, _ITEM_TIME, _SECTOR_TIME = 7.3, 0.57, 0.004
"""For two launches, for a tile or a part of one, and for a column's stores to one more sector."""
_ADDING_TIME, _PART_TIME = 3.7, 0.15
_PREPARING_SLOWNESS, _STREAMING_SLOWNESS = 1.8, 1.1
"""Over the time that the bytes alone would take."""


@dataclass(frozen=True)
class Tiling:
    """For the products of one launch."""

    products: Products
    device: Device

    @property
    def card(self) -> Card:
        return CARDS[self.device.capability]

    @cached_property
    def columns(self) -> int:
        count = max(size(phase.columns) for phase in self.products.phases)
        return min(self.card.step_times, key=lambda n: blocks(count, n) * self._step_time(n))

    @cached_property
    def row_tiles(self) -> int:
        return max(blocks(size(phase.rows), ROWS) for phase in self.products.phases)

    @cached_property
    def column_tiles(self) -> int:
        return max(blocks(size(phase.columns), self.columns) for phase in self.products.phases)

    @cached_property
    def steps(self) -> list[int]:
        return [blocks(size(phase.depth), DEPTH) for phase in self.products.phases]

    @property
    def sections(self) -> int:
        return len(self.steps) * size(self.products.batch)

    @property
    def tiles(self) -> int:
        return self.sections * self.row_tiles * self.column_tiles

    @cached_property
    def parts(self) -> int:
        """Among how many blocks the steps of a tile are divided."""
        count = self.device.multiprocessors
        most = min(max(self.steps), count, 4 * count // self.tiles)
        return min(range(1, max(most, 1) + 1), key=self._product_time)

    @cached_property
    def gather(self) -> tuple[bool, int]:
        """Whether a warp reads `a` along the depth, and how many elements a thread takes."""
        for index in "depth", "rows":
            if self.has_packs("a", index):
                return index == "depth", _PACK
        return self.is_along_depth("a", "rows"), 1

    def is_along_depth(self, role: str, other: str) -> bool:
        first = self.products.phases[0]
        along, across = (_offsets(x, role, 32) for x in (first.depth, getattr(first, other)))
        return _sectors(along) < _sectors(across)

    def has_packs(self, role: str, along: str) -> bool:
        """Whether every four elements along an index are an aligned pack, all padding or none."""
        for phase in self.products.phases:
            indices = {"rows": phase.rows, "columns": phase.columns, "depth": phase.depth}
            if not (index := indices.pop(along)):
                return False
            inner, *outer = (*index, *self.products.batch, *sum(indices.values(), ()))
            if getattr(inner.strides, role) != 1 or inner.border.taps:
                return False
            jumps = (getattr(axis.strides, role) for axis in outer if axis.size > 1)
            if math.gcd(inner.size, getattr(phase.origins, role), *jumps) % _PACK:
                return False
        return bool(getattr(self.products, role).alignment == ALIGNMENT)

    @property
    def terms(self) -> int:
        """The elements of `b` once it is padded and split."""
        return self.sections * self.column_tiles * max(1, *self.steps) * 2 * self.columns * DEPTH

    @cached_property
    def time(self) -> float:
        """In microseconds."""
        found = self.products
        preparing = self._moving(found.b.nbytes + 4 * self.terms)
        streaming = self._moving(found.a.nbytes + 4 * self.terms + found.y.nbytes)
        multiplying = max(_STREAMING_SLOWNESS * streaming, self._product_time(self.parts))
        return _START_TIME + _PREPARING_SLOWNESS * preparing + multiplying

    def _product_time(self, parts: int) -> float:
        waves = blocks(self.tiles * parts, self.device.multiprocessors)
        # A block takes every phase if there are several waves, and else the longest counts.
        steps = max(self.steps) if waves == 1 else sum(self.steps) / len(self.steps)
        sectors = self._written_sectors if parts == 1 else 4
        item = blocks(math.ceil(steps), parts) * self._step_time(self.columns)
        item += _ITEM_TIME + _SECTOR_TIME * self.columns * sectors
        return waves * item + (_ADDING_TIME + _PART_TIME * parts if parts > 1 else 0)

    def _step_time(self, columns: int) -> float:
        return self.card.step_times[columns][self.gather[1] == 1]

    def _moving(self, nbytes: int) -> float:
        return nbytes / (self.card.bandwidth * self.device.multiprocessors)

    @cached_property
    def _written_sectors(self) -> int:
        """For 32 elements of `y`. A warp writes 8 rows of 4 columns, or of 4 packs."""
        if self.has_packs("y", "columns"):
            return 4
        first = self.products.phases[0]
        rows, columns = _offsets(first.rows, "y", 8), _offsets(first.columns, "y", 4)
        return _sectors([row + column for row in rows for column in columns])


def _offsets(index: Index, role: str, count: int) -> list[int]:
    """The first few."""
    offsets = [0]
    for axis in index:
        stride, steps = getattr(axis.strides, role), min(axis.size, blocks(count, len(offsets)))
        offsets = [offset + i * stride for i in range(steps or 1) for offset in offsets][:count]
    return offsets


def _sectors(offsets: list[int]) -> int:
    """How many sectors of 32 bytes a warp touches, at addresses like these."""
    return len({offset // 8 for offset in offsets}) * 32 // len(offsets)
