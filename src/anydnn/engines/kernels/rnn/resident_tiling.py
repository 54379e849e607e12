"""How resident.cu divides a layer among blocks and threads, and how long a step then takes."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Literal, NamedTuple

from anydnn.cuda.device import Device
from anydnn.engines.kernels.launches import blocks
from anydnn.engines.kernels.rnn.layer import Layer, clusters_at_once, lanes, largest_cluster

Link = Literal["none", "cluster", "memory"]

_REGISTERS = {64: 255, 128: 255, 256: 255, 384: 168, 512: 128}
"""The most for one thread, by the size of its block."""
_MOST_ITEMS = 2
_LINKS = {"none": (0, 0, 0, 0), "cluster": (290, 380, 0.23, 0.28), "memory": (720, 990, 0.14, 0.46)}
"""The cycles of an exchange, forward and backward; then those for each float that a block gets."""


class _Team(NamedTuple):
    link: Link
    size: int
    units: int
    room: int
    """How many such teams the GPU holds for each direction."""


class Tiling(NamedTuple):
    link: Link
    """How the blocks of a team reach each other."""
    hidden: int
    size: int
    """The blocks in a team."""
    units: int
    """In a block."""
    sequences: int
    """Those that a team takes at once."""
    threads: int
    rows: int
    """Of the block's matrix, for each thread."""
    slices: int
    """The threads that share a row."""
    together: int
    """The sequences that a thread multiplies at once."""
    held: int
    """The 4 x 4 tiles in a thread's registers."""
    shared: int
    teams: int
    """For each direction."""
    cycles: float
    """An estimate for one step of the whole batch."""

    @property
    def template(self) -> tuple[int, ...]:
        """The numbers that ``Tiling`` takes in resident.cu."""
        return self[1:-2]


@lru_cache(256)
def best(layer: Layer, device: Device) -> Tiling | None:
    """None if the matrix does not fit on the chip."""
    return min(tilings(layer, device), key=lambda tiling: tiling.cycles, default=None)


def tilings(layer: Layer, device: Device) -> Iterator[Tiling]:
    """Each takes the batch in the fewest turns that a block has room for."""
    for team, threads, rows in product(_teams(layer, device), _REGISTERS, (4, 8)):
        most = min(_MOST_ITEMS * threads // team.units, layer.batch)
        while most:
            count = blocks(layer.batch, team.room * blocks(layer.batch, team.room * most))
            counts = sorted({count, min(count + count % 2, most)})
            found = [_tiling(layer, device, team, n, threads, rows) for n in counts]
            yield from filter(None, found)
            most = 0 if any(found) else 2 * count // 3


def _teams(layer: Layer, device: Device) -> Iterator[_Team]:
    each = device.multiprocessors // layer.directions
    for units in sorted({4 * blocks(layer.hidden, 4 * size) for size in range(1, each + 1)}):
        size = blocks(layer.hidden, units)
        yield _Team("memory" if size > 1 else "none", size, units, each // size)
        if 1 < size <= largest_cluster(device):
            yield _Team("cluster", size, units, clusters_at_once(device, size) // layer.directions)


def _tiling(
    layer: Layer, device: Device, team: _Team, count: int, threads: int, rows: int
) -> Tiling | None:
    link, size, units, room = team
    own, whole = layer.gates * units, size * units
    height, width = (whole, own) if layer.is_backward else (own, layer.hidden)
    across = blocks(height, rows)
    if across > threads:
        return None
    depth = blocks(width, 4 * (threads // across))
    slices, tiles = blocks(width, 4 * depth), depth * rows // 4
    together, items = 1 if count % 2 else 2, blocks(count * units, threads)
    others = 28 + together * (rows + 8) + items * (12 if layer.is_backward else 8)
    held = min(tiles, (_REGISTERS[threads] - others - 16 * (link == "memory")) // 16)

    padded, buffers = 4 * depth * slices, 2 if link == "cluster" else 1
    floats = count * (slices * rows * across + units % 32)
    if layer.is_backward:
        floats += count * (buffers * whole + padded)
    else:
        floats += count * buffers * max(padded, whole) + 2 * own
    spilled = 16 * (tiles - held) * slices * across * layer.itemsize
    shared = 4 * floats + spilled + 80
    if shared > device.shared_memory:
        return None

    # The weights of the terms were fitted to an H200, where the estimate is good to about 10%.
    warps = blocks(slices * across, 32)
    terms = slices + size if layer.is_backward else layer.gates * slices
    step = 145 + count * blocks(warps, 4) * depth * (4 * rows * 128 / lanes(device) + 1)
    step += count * warps * (rows + 0.44 * depth) + count / together * (64 + spilled / 200)
    step += items * (290 + 4.4 * terms) + 14 * layer.gates * blocks(count * units, 32)
    latency, per_float = _LINKS[link][layer.is_backward :: 2]
    if link == "memory":  # a thread waits for 16 floats at a time
        latency = latency * blocks(count * whole, 16 * threads) + 7 * size
    step += latency + per_float * count * whole
    teams = min(room, blocks(layer.batch, count))
    shape = (size, units, count, threads, rows, slices, together, held, shared, teams)
    return Tiling(link, layer.hidden, *shape, step * blocks(layer.batch, teams * count))
