"""The host's side of teams.cuh: how a block divides kept and reduced axes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from anydnn.cuda.device import Device
from anydnn.engines.kernels.indexing import Walk, index_type, pack_width
from anydnn.engines.kernels.launches import BLOCK, blocks
from anydnn.problems.problem import Tensor

_SHORTEST_RUN = 8
"""The packs of a cache line."""
_FEW_PACKS = 1 << 17


@dataclass(frozen=True)
class Teams:
    kept: Walk
    reduced: Walk
    across: bool
    """Whether the fastest axis is a kept one."""
    width: int
    lanes: int
    index: str
    threads: int = BLOCK

    @classmethod
    def of(
        cls,
        tensors: Sequence[Tensor],
        axes: Collection[int],
        device: Device,
        results: Sequence[Tensor] = (),
        repeats: bool = False,
        widest: int = 16,
        order: Sequence[int] | None = None,
    ) -> "Teams":
        """For `tensors` of one shape, reduced over `axes`, in `order` or else the first one's.

        `results` have size 1 on those axes, follow `tensors` in `kept`, and are not read in packs.
        `repeats` is as for `pack_width`, and no pack has more than `widest` elements.
        """
        order = [axis for axis in order or tensors[0].order if tensors[0].shape[axis] > 1]
        kept = Walk.of([*tensors, *results], (axis for axis in order if axis not in axes))
        reduced = Walk.of(tensors, (axis for axis in order if axis in axes))
        across = not order or order[-1] not in axes
        size, strides = (kept if across else reduced).axes[-1]
        width = min(pack_width(tensors, size, strides[: len(tensors)], repeats), widest)
        if across:
            kept = kept.in_packs(width)
            # A warp reads one run; more lanes are added only to fill the GPU.
            wanted = 8 * BLOCK * device.multiprocessors // kept.size
            lanes = min(power_of_two(min(wanted, reduced.size // 4)), BLOCK // 32)
            lanes = max(lanes, min(BLOCK // power_of_two(kept.size), power_of_two(reduced.size)))
            while _wants_lanes(kept, reduced, lanes):
                lanes *= 2
        else:
            reduced = reduced.in_packs(width)
            lanes = min(power_of_two(max(reduced.size // 4, min(reduced.size, 8))), BLOCK)
        # Broadcast views have more elements to count than memory to address.
        index = index_type(*tensors, *results, reach=tensors[0].size)
        return cls(kept, reduced, across, width, lanes, index)

    @property
    def template(self) -> tuple[object, ...]:
        """``Across, V, KeptRank, ReducedRank, Index``."""
        return self.across, self.width, self.kept.rank, self.reduced.rank, self.index

    @property
    def walks(self) -> tuple[object, object]:
        return self.kept.encoded(), self.reduced.encoded()

    @property
    def block(self) -> tuple[int, int]:
        items = self.threads // self.lanes
        return (items, self.lanes) if self.across else (self.lanes, items)

    @property
    def blocks(self) -> int:
        return blocks(self.kept.size, self.threads // self.lanes)


def _wants_lanes(kept: Walk, reduced: Walk, lanes: int) -> bool:
    """Whether many threads have no item, or the work is so little that its latency counts."""
    items = BLOCK // lanes
    if items <= _SHORTEST_RUN or lanes >= reduced.size // 4:
        return False
    idle = -kept.size % items
    return (8 * idle > kept.size and 2 * idle >= items) or kept.size * reduced.size < _FEW_PACKS


def power_of_two(n: int) -> int:
    """The smallest that is not below `n`."""
    return 1 << max(n - 1, 0).bit_length()
