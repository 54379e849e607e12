"""Dropout, on dropout.cu."""

import math

from anydnn.arrays.operands import ALIGNMENT
from anydnn.arrays.view import channels_last
from anydnn.cuda.device import Device
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.kernels.indexing import Walk, divisor, index_type, pack_width
from anydnn.engines.kernels.inputs import sources
from anydnn.engines.kernels.launches import ByValue, Launch, Operand, assemble, blocks, ints
from anydnn.engines.kernels.teams import power_of_two
from anydnn.problems.dropout import Dropout, Rate
from anydnn.problems.problem import Tensor

_WIDEST = 8
_MOST_THREADS, _STRIP = 1024, 128
"""The channels of a tile, which has a thread for each, and the most if it need not have all."""
_FEW = 1 << 22
_BUSY = 1024
"""The threads for each multiprocessor below which the time is that of one thread."""


def encoded(rate: Rate) -> tuple[int, float]:
    """A ``Rate`` of philox.cuh."""
    return rate.threshold, rate.gain


def _key(key: Tensor) -> tuple[str, Operand]:
    """The ``Inputs`` for its two words, and their operand. Those on the host go with the launch."""
    return sources([key, key], (0, 0)), ByValue(key, key.nbytes) if key.on_host else [key, key]


def _in_tiles(p: Dropout) -> Launch | None:
    """For 16-bit images, which are bound by arithmetic. Small ones would leave the GPU idle."""
    x, y, (words, key) = p.x, p.y, _key(p.key)
    is_packed = all(t.ndim > 2 and t.is_packed(channels_last(t.ndim)) for t in (x, y))
    if not is_packed or y.dtype.itemsize > 2 or min(x.alignment, y.alignment) < ALIGNMENT:
        return None
    channels, plane = y.shape[1], math.prod(y.shape[2:])
    has_packs, lead = channels % _WIDEST == 0, 3 if plane % 4 else 0
    strips = blocks(channels, _STRIP) if has_packs else 1
    width = blocks(channels, strips * _WIDEST) * _WIDEST if has_packs else channels
    is_small = y.size < _FEW or plane < _WIDEST or index_type(y) != "int"
    is_idle = width < 0.85 * 32 * blocks(width, 32)
    if is_small or is_idle or width > _MOST_THREADS or (has_packs and not lead):
        return None
    down = blocks(plane, 32 - lead)
    cells = blocks(plane, down) if lead else 32
    sizes = ints(channels, plane, cells, lead)
    return Launch(
        "pointwise/dropout.dropout_tiles",
        (y.dtype, words, y.blend),
        (x, key, y),
        (encoded(p.rate), (*map(divisor, (width, strips, down)), sizes)),
        (y.shape[0] * strips * down,),
        (32 * blocks(width, 32),),
        starts_early=True,
    )


def _in_runs(p: Dropout, device: Device) -> Launch:
    x, y, (words, key) = p.x, p.y, _key(p.key)
    positions = Tensor.empty(y.shape, y.dtype)
    *outer, (size, strides) = Walk.of([x, y, positions], range(y.ndim)).axes
    fastest = min([(size, strides), *outer], key=lambda axis: abs(axis[1][1]))
    # Along a single axis, elements after the last whole pack are taken singly.
    whole = fastest[0] if outer or size < _WIDEST else size - size % _WIDEST
    width = pack_width([x, y], whole, fastest[1][:2])
    along = fastest not in outer
    # A run that starts between two Philox calls takes one call more, so such runs are longer.
    length = 8 if size % 4 or (along and width == 8) else 4
    if not along:
        width = min(width, power_of_two(y.size // (length * _BUSY * device.multiprocessors)))
    ragged = along and size % width > 0
    axes = [(blocks(size, length), (*(stride * length for stride in strides), length))]
    for n, steps in outer:
        pack = width if (n, steps) == fastest else 1
        axes.append((n // pack, (*(step * pack for step in steps), 0)))
    walk = Walk(tuple(sorted(axes, key=lambda axis: -abs(axis[1][1]))))
    index = index_type(x, y, reach=length * max(map(abs, strides)))
    return Launch(
        "pointwise/dropout.dropout",
        (y.dtype, words, y.blend, width, along, ragged, length, walk.rank, index),
        (x, key, y),
        (encoded(p.rate), (size, *strides[:2], fastest[1][2]), walk.encoded()),
        (blocks(walk.size),),
        starts_early=True,
    )


@solves(Dropout, name="philox", blends=True)
def _dropout(p: Dropout, target: Target) -> Kernel:
    return assemble(p, target, _in_tiles(p) or _in_runs(p, target.device))
