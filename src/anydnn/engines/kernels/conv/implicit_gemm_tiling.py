"""How implicit_gemm.cu cuts a product into tiles."""

from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from anydnn.arrays.view import Shape
from anydnn.cuda.device import Device
from anydnn.engines.kernels.conv.implicit_gemm_products import DEPTH, Product
from anydnn.engines.kernels.launches import blocks

_LONGEST_BOX = 256
_MOST_PARTS, _STEPS_OF_A_PART = 4, 8
_ONE_TILE_WAVES = 4
_LEAST_TURN = 1.7
"""The microseconds from one tile of a block to the next, however few its steps."""


class Tiling(NamedTuple):
    """Tiles of `rows` cells by `columns` channels."""

    rows: int
    columns: int
    has_one_tile: bool
    """Whether a block ends after one tile. It then leaves room for the next launch to start."""

    def box(self, product: Product) -> Shape:
        return _cover(product.y.shape[1:], product.stride, self.rows)[1]

    def tiles(self, product: Product) -> int:
        boxes, _ = _cover(product.y.shape[1:], product.stride, self.rows)
        return boxes * blocks(product.y.shape[0], self.columns)

    def use(self, product: Product, device: Device) -> float:
        """The part of all the multiprocessors' tiles that the result fills."""
        slots = blocks(self.tiles(product), device.multiprocessors) * device.multiprocessors
        return product.y.size / (slots * self.rows * self.columns)

    def parts(self, product: Product, device: Device) -> int:
        """How many blocks share one tile. Clusters cannot fill every multiprocessor."""
        idle = device.multiprocessors * 7 // 8 // self.tiles(product)
        return max(min(idle, product.steps // _STEPS_OF_A_PART, _MOST_PARTS), 1)

    def time(self, product: Product, device: Device) -> float:
        """Roughly, in microseconds, as fitted on an H200.

        A step is bound by the rows that it fetches, and one beyond the last filter costs five.
        """
        parts = self.parts(product, device) if self.has_one_tile else 1
        waves = blocks(self.tiles(product) * parts, device.multiprocessors)
        outputs = product.y.shape[0]
        beyond = -outputs % self.columns / blocks(outputs, self.columns)
        step = 0.0013 * (self.rows + self.columns + 4 * beyond)
        finish = self.rows * self.columns / 8192
        tile = product.steps / parts * step + finish
        return tile + (waves - 1) * (tile if self.has_one_tile else max(tile - finish, _LEAST_TURN))


_TILINGS = (
    Tiling(64, 32, True),
    Tiling(64, 64, True),
    Tiling(128, 64, False),
    Tiling(128, 128, False),
)


def tilings(product: Product, device: Device) -> list[Tiling]:
    """Those that suit the product, the likeliest to be fastest first."""
    suited = [
        tiling
        for tiling in _TILINGS
        if not (product.is_transposed and tiling.columns < DEPTH)
        and not (
            tiling.has_one_tile and tiling.tiles(product) > _ONE_TILE_WAVES * device.multiprocessors
        )
    ]
    return sorted(suited, key=lambda tiling: tiling.time(product, device))


@lru_cache(1 << 12)
def _cover(shape: Shape, stride: Shape, cells: int) -> tuple[int, Shape]:
    """The fewest boxes of at most `cells` that cover `shape`, and the one with the longest runs."""
    if not shape:
        return 1, ()
    found, n = [], min(shape[0], cells, _LONGEST_BOX // (*stride, 1)[0])
    while n:
        count, box = _cover(shape[1:], stride[1:], cells // n)
        found.append((count * blocks(shape[0], n), (n, *box)))
        n = cells // (cells // n + 1)  # the next that leaves more for the other axes
    return min(found, key=itemgetter(0))
