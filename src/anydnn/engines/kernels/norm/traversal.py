"""The host's side of traversal.cuh: the shape of a block, and how a grid shares the terms."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from anydnn.arrays.view import Shape, View
from anydnn.engines.kernels.indexing import Walk, divisor, index_type, pack_width
from anydnn.engines.kernels.launches import BLOCK, blocks, instance
from anydnn.engines.kernels.teams import power_of_two
from anydnn.problems.problem import Tensor

UNROLL = 4
"""``Traversal::U``."""
_MOST_ROWS = 65535
_LONGEST = 1024
"""The most rounds that a lane sums one after another, if it has the choice."""


@dataclass(frozen=True)
class Traversal:
    items: Walk
    terms: Walk
    across: bool
    """Whether the fastest axis is one of the items'."""
    width: int
    block: tuple[int, int]
    index: str
    run: int
    """The elements that a block finds next to each other in memory."""
    parts: int = 1
    is_interleaved: bool = True
    backwards: bool = False
    part_stride: int = 1

    @classmethod
    def of(
        cls,
        moved: Sequence[Tensor],
        views: Sequence[View | None],
        axes: Collection[int],
        run: int,
        is_pitched: bool = False,
        widest: int = 16,
    ) -> "Traversal":
        """Terms lie along `axes` of the tensors that are `moved` in packs, in the first's order.

        `views` are the columns of the walks, and broadcast. If `is_pitched`, each of them has one
        stride within a pack. Items side by side in a block make up `run` bytes.
        """
        lead = moved[0]
        columns = walked(lead, views)
        order = [axis for axis in lead.order if lead.shape[axis] > 1]
        kept, reduced = ([a for a in order if (a in axes) == side] for side in (False, True))
        items, terms = Walk.of(columns, kept), Walk.of(columns, reduced)
        across = not order or order[-1] not in axes
        bound = columns if is_pitched or not across else []
        size, strides = Walk.of([*moved, *bound], kept if across else reduced).axes[-1]
        width = min(pack_width(moved, size, strides[: len(moved)]), widest)
        if across:
            wanted = max(run // lead.dtype.itemsize, width * BLOCK // power_of_two(terms.size))
            side = min(wanted, power_of_two(items.size), BLOCK)
        else:
            terms = terms.in_packs(width)
            side = min(power_of_two(max(terms.size // UNROLL, min(terms.size, 8))), BLOCK)
        index = index_type(*moved, *columns)
        contiguous = min(size, side) if across else size
        return cls(items, terms, across, width, (side, BLOCK // side), index, contiguous)

    @property
    def tiles(self) -> int:
        return blocks(self.items.size, self.block[0 if self.across else 1])

    @property
    def lanes(self) -> int:
        """Of an item's team."""
        return self.block[1 if self.across else 0]

    @property
    def rounds(self) -> int:
        lanes = self.block[1] * self.width if self.across else self.block[0]
        return blocks(self.terms.size, lanes * UNROLL)

    def filling(self, resident: int) -> "Traversal":
        """Shared so that `resident` blocks go through memory together, and end together."""
        parts = resident // self.tiles
        if parts < 8:  # one wave would be uneven, so there are several
            parts = max(min(blocks(4 * resident, self.tiles), self.rounds // 4), parts, 1)
        parts = min(max(parts, self.rounds // _LONGEST), _MOST_ROWS)
        return replace(self, parts=blocks(self.rounds, blocks(self.rounds, parts)))

    def in_runs(self, rounds: int) -> "Traversal":
        """With a block for every few `rounds`, which the GPU hands out as it has room."""
        parts = min(blocks(self.rounds, rounds), _MOST_ROWS)
        return replace(self, parts=parts, is_interleaved=False)

    @property
    def type(self) -> str:
        count = len(self.items.inner_strides)
        ranks = self.items.rank, self.terms.rank
        return instance("Traversal", self.across, self.width, *ranks, count, self.index)

    @property
    def grid(self) -> Shape:
        return self.tiles, self.parts

    def encoded(self) -> list[object]:
        each = blocks(self.rounds, self.parts)
        share = (1, self.parts, each) if self.is_interleaved else (each, 1, each)
        columns = divisor(max(self.block[0] // self.width, 1))
        rest = *share, self.backwards, self.part_stride
        return [self.items.encoded(), self.terms.encoded(), columns, *rest]


def walked(lead: View, views: Sequence[View | None]) -> list[View]:
    """With the shape of `lead`. One that is absent stays in its place."""
    absent = View(lead.shape, (0,) * lead.ndim, lead.dtype)
    return [view.broadcast(lead.shape) if view else absent for view in views]
