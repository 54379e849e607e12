"""How cluster.cu divides a layer among blocks, and how long a step then takes."""

from typing import NamedTuple

from anydnn.arrays.operands import ALIGNMENT
from anydnn.cuda.device import Device
from anydnn.engines.kernels.launches import BLOCK, blocks
from anydnn.engines.kernels.rnn.layer import Layer, clusters_at_once, largest_cluster

_UNITS, _HELD_TILES = 32, 16


class Tiling(NamedTuple):
    size: int
    """The blocks in a cluster."""
    share: int
    """The sequences in a cluster."""
    per_warp: int
    shared: int
    cycles: float
    """An estimate for one step of the whole batch."""


def best(layer: Layer, device: Device) -> Tiling | None:
    """None if the layer does not fit. Data of 4 bytes is multiplied as TF32."""
    size, gates, words = blocks(layer.hidden, _UNITS), layer.gates, layer.itemsize // 2
    if size > largest_cluster(device) or layer.hidden * layer.itemsize % ALIGNMENT:
        return None
    # A cluster stays within a group of multiprocessors, which leaves up to a quarter of them idle.
    at_once = 3 * device.multiprocessors // (4 * size * layer.directions)
    share = min(2 * blocks(layer.batch, 2 * at_once), 16)
    per_warp = blocks(share, 8)
    if layer.is_backward:
        exchanged, tiles = 4 * size + 2 * gates * words, 2 * blocks(size, 8) * gates * words
    else:
        exchanged, tiles = 2 * size * words + 8 * gates, blocks(size * words, 4) * gates
    shared = 512 * per_warp * exchanged + 32 * BLOCK * max(tiles - _HELD_TILES, 0) + 32
    # The weights of the terms were fitted to an H200, where the estimate is good to about 20%.
    step = 690 + 16 * per_warp * tiles + 68 * max(tiles - _HELD_TILES, 0)
    if layer.is_backward:
        step += 64 * gates * per_warp + 7 * share * size
    else:
        step += 150 * gates * per_warp + 5 * share * size * words
    waves = blocks(layer.directions * blocks(layer.batch, share), clusters_at_once(device, size))
    return Tiling(size, share, per_warp, shared, step * waves)
