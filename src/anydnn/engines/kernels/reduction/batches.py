"""How many packs a lane of a reduction loads at a time, and how many blocks share an item."""

from dataclasses import replace
from typing import NamedTuple

from anydnn.cuda.device import Device
from anydnn.engines.kernels.launches import blocks
from anydnn.engines.kernels.teams import Teams, power_of_two

_BYTES = 32
"""What a thread must have in flight for a GPU's memory to be kept busy."""
_USUAL = 4
_MANY_THREADS = 1 << 20
_BLOCKS_PER_MULTIPROCESSOR = 4
_LAUNCH = 4
"""The batches that a lane gets through in the time of a second launch."""


class Batches(NamedTuple):
    teams: Teams
    unroll: int
    """The packs in a batch."""

    @classmethod
    def of(cls, teams: Teams, itemsize: int, inputs: int = 1, most: int = 64) -> "Batches":
        """For a batch of at most `most` elements of each input. Narrow packs make long batches."""
        packs, usual = teams.reduced.size, _USUAL // min(inputs, 2)
        wanted = min(_BYTES // (teams.width * itemsize * min(inputs, 2)), 4 * usual)
        if wanted > usual and not teams.across:
            lanes = max(power_of_two(blocks(packs, wanted)), 8)
            # With items to spare, a warp for each waits for no other warp.
            spare = max(power_of_two(_MANY_THREADS // teams.kept.size), 32)
            teams = replace(teams, lanes=min(lanes, spare, teams.lanes))
        unroll = max(min(wanted, power_of_two(blocks(packs, teams.lanes))), usual)
        return cls(teams, min(unroll, most // teams.width))

    def parts(self, device: Device) -> int:
        """The blocks that share each item, where that saves more than a second launch costs."""
        count = blocks(self.teams.reduced.size, self.teams.lanes * self.unroll)
        resident = _BLOCKS_PER_MULTIPROCESSOR * (2 if self.unroll > _USUAL else 1)
        room = resident * device.multiprocessors // self.teams.blocks
        each = blocks(count, max(room, 1))
        return blocks(count, each) if count - each >= _LAUNCH else 1
