"""Softmax, on softmax.cu."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from anydnn.arrays.operands import ALIGNMENT
from anydnn.cuda.device import Device
from anydnn.engines.engine import Candidate, Target, offers
from anydnn.engines.kernels.launches import BLOCK, WARP, Launch, assemble, blocks, instance
from anydnn.engines.kernels.teams import Teams, power_of_two
from anydnn.problems.softmax import Softmax, SoftmaxBackward

Pass = Softmax | SoftmaxBackward

_LONG_BLOCK = 512
"""With fewer rows under way at a time, more of each is still in the cache when it is read again."""
_SLAB_PACKS = 4
"""As ``kSlabPacks``."""
_LINE_LANES = 16
"""Fewer than these read an unaligned row of many packs in pieces that are too short."""
_SPREAD = 1024
"""The threads for each multiprocessor that few rows are spread over."""
_TINY = 1 << 18
"""Up to these elements, a warp for each short row is quicker than moving whole packs."""
_SMALL, _SMALL_ROOM = 3 << 18, 8
"""Below so many elements, a lane of `staged` holds only this many, and blocks take fewer rows."""
_FEW = 1 << 22
"""The elements below which latency counts for more than work."""


def _room(p: Pass) -> int:
    """The elements of each input that a lane keeps in registers, which are 32 in all."""
    return 32 * 4 // (max(p.y.dtype.itemsize, 4) * (len(p.tensors) - 1))


def _pass(p: Pass, packs: int, most: int) -> str:
    """For lanes with this many packs. It is rounded up, so that a few kernels serve all lengths."""
    held = power_of_two(packs)
    if packs <= held * 3 // 4:
        held = held * 3 // 4
    name = "Forward" if isinstance(p, Softmax) else "Backward"
    return instance(name, p.log, min(held, most), held > most)


def _along(packs: int, most: int, least_lanes: int) -> tuple[int, int]:
    """The lanes that share a row, and the threads in a block."""
    lanes = min(max(power_of_two(blocks(packs, most)), least_lanes), _LONG_BLOCK)
    return lanes, max(lanes, BLOCK)


def _spare_lanes(rows: int, device: Device) -> int:
    """Those that each row can have at no cost. Few rows take as long as one thread does."""
    return min(power_of_two(_SPREAD * device.multiprocessors // rows + 1) // 2, WARP)


def _direct(p: Pass, device: Device) -> Launch:
    *inputs, out = tensors = list(p.tensors.values())
    teams = Teams.of(tensors, p.axes, device)
    if teams.across:
        # Narrow packs leave room for more of an item, so that fewer lanes have to share it.
        narrowest = max(4 // out.dtype.itemsize, 1)
        room = _room(p) * narrowest
        widest = max(room // power_of_two(teams.reduced.size), narrowest)
        teams = Teams.of(tensors, p.axes, device, widest=widest)
        packs, most = teams.reduced.size, min(room // teams.width, _room(p))
        # Sixteen items side by side read whole sectors.
        lanes = max(min(power_of_two(blocks(packs, most)), BLOCK // 16), teams.lanes)
        threads = BLOCK
    else:
        packs, most = teams.reduced.size, _room(p) // teams.width
        least = max(_spare_lanes(teams.kept.size, device), 4)
        lanes, threads = _along(packs, most, min(power_of_two(packs), least))
    teams = replace(teams, lanes=lanes, threads=threads)
    template = (out.dtype, _pass(p, blocks(packs, lanes), most), out.blend, threads)
    operands, grid = (inputs, out), (teams.blocks,)
    return Launch(
        "reduction/softmax.direct",
        (*template, *teams.template),
        operands,
        teams.walks,
        grid,
        teams.block,
    )


def _staged(p: Pass, length: int, width: int) -> Launch | None:
    *inputs, out = p.tensors.values()
    is_small = out.size < _SMALL
    room = _SMALL_ROOM if is_small else min(_SLAB_PACKS * width, 16)
    lanes = power_of_two(blocks(length, room - 1))
    if out.blend or lanes > WARP:
        return None
    share = blocks(length, lanes) | (lanes > 1)  # an odd one spreads the lanes over the banks
    teams = BLOCK // lanes
    rows = _SLAB_PACKS * BLOCK * width // (teams * length) * teams
    if is_small:
        rows = min(rows, blocks(_SMALL_ROOM * BLOCK // 2, teams * length) * teams)
    return Launch(
        "reduction/softmax.staged",
        (out.dtype, _pass(p, share, room)),
        (inputs, out),
        (out.size, length, rows, share),
        (blocks(out.size, rows * length),),
        (lanes, teams),
    )


def _ragged(p: Pass, length: int, width: int, device: Device) -> Launch | None:
    *inputs, out = p.tensors.values()
    packs, most, rows = length // width, _room(p) // width, out.size // length
    # Staging is faster where most lanes would idle, unless its longer way is all that counts.
    if packs < (width if out.size < _FEW else width * 3 // 2):
        return None
    spare = min(_spare_lanes(rows, device), power_of_two(packs))
    lanes, threads = _along(packs, most, max(2 * width, _LINE_LANES * (packs > 24), spare))
    return Launch(
        "reduction/softmax.ragged",
        (out.dtype, _pass(p, blocks(packs, lanes), most), out.blend, threads),
        (inputs, out),
        (rows, length),
        (blocks(rows, threads // lanes),),
        (lanes, threads // lanes),
    )


def _launches(p: Pass, device: Device) -> list[Launch | None]:
    y, order = p.y, p.y.order
    length, width = math.prod(y.shape[axis] for axis in p.axes), ALIGNMENT // y.dtype.itemsize
    is_reduced = [axis in p.axes for axis in order if y.shape[axis] > 1]
    is_flat = all(t.is_packed(order) and t.alignment == ALIGNMENT for t in p.tensors.values())
    direct = _direct(p, device)
    if not (is_flat and is_reduced == sorted(is_reduced) and length % width):
        return [direct]
    unaligned = _ragged(p, length, width, device), _staged(p, length, width)
    is_tiny = y.size <= _TINY and length <= _LONG_BLOCK
    return [direct, *unaligned] if is_tiny else [*unaligned, direct]


@offers(Softmax, SoftmaxBackward, blends=True)
def _softmax(p: Pass, target: Target) -> Iterator[Candidate]:
    for launch in filter(None, _launches(p, target.device)):
        yield Candidate(launch.kernel.rpartition(".")[2], partial(assemble, p, target, launch))
