"""Softmax, on softmax.cu."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from anydnn.arrays.operands import ALIGNMENT
from anydnn.cuda.device import Device
from anydnn.engines.engine import Candidate, Target, offers
from anydnn.engines.kernels.launches import BLOCK, Launch, assemble, blocks, instance
from anydnn.engines.kernels.teams import Teams, power_of_two
from anydnn.problems.softmax import Softmax, SoftmaxBackward

_WARP = 32
_LONG_BLOCK = 512
_HELD = 32
_ACROSS = 64
_LEAST_LANES = 4
_SLAB = 4
_RESIDENT = 0


def _room(p: Softmax | SoftmaxBackward) -> int:
    """The elements of each input that a lane's registers hold."""
    *inputs, out = p.tensors.values()
    return min(_HELD, 4 * _HELD // (len(inputs) * out.dtype.itemsize))


def _pass(p: Softmax | SoftmaxBackward, packs: int, most: int) -> str:
    """For lanes with this many packs. It is rounded up, so that a few kernels serve all lengths."""
    needed = power_of_two(packs)
    if needed > 2 and packs <= needed * 3 // 4:
        needed = needed * 3 // 4
    name = "Forward" if isinstance(p, Softmax) else "Backward"
    return instance(name, p.log, min(needed, most), needed > most)


def _direct(p: Softmax | SoftmaxBackward, device: Device) -> Launch:
    *inputs, out = tensors = list(p.tensors.values())
    teams, room = Teams.of(tensors, p.axes, device), _room(p)
    if teams.across:
        # Narrow packs let one lane hold a whole item, and so spare the exchange between lanes.
        room = room * _ACROSS // _HELD
        widest = max(room // power_of_two(teams.reduced.size), 4 // out.dtype.itemsize, 1)
        teams = Teams.of(tensors, p.axes, device, widest=widest)
    packs, most = teams.reduced.size, room // teams.width
    lanes = power_of_two(blocks(packs, most))
    if teams.across:
        threads = BLOCK
        lanes = max(min(lanes, BLOCK // 16), teams.lanes)
    else:
        threads = BLOCK if lanes <= BLOCK else _LONG_BLOCK
        lanes = min(max(lanes, min(power_of_two(packs), _LEAST_LANES)), threads)
    teams = replace(teams, lanes=lanes, threads=threads)
    template = (
        out.dtype,
        _pass(p, blocks(packs, lanes), most),
        out.blend,
        threads,
        _RESIDENT // threads,
        *teams.template,
    )
    return Launch(
        "softmax.direct", template, (inputs, out), teams.walks, (teams.blocks,), teams.block
    )


def _staged(p: Softmax | SoftmaxBackward) -> Launch | None:
    *inputs, out = tensors = list(p.tensors.values())
    length, width = math.prod(out.shape[a] for a in p.axes), ALIGNMENT // out.dtype.itemsize
    is_reduced = [axis in p.axes for axis in out.order if out.shape[axis] > 1]
    is_flat = all(t.is_packed(out.order) and t.alignment == ALIGNMENT for t in tensors)
    lanes = power_of_two(blocks(length, _room(p) - 1))
    if out.blend or not is_flat or is_reduced != sorted(is_reduced):
        return None
    if length % width == 0 or lanes > _WARP:
        return None
    share = blocks(length, lanes) | (lanes > 1)  # an odd one spreads the lanes over the banks
    packs, teams = max(_room(p) // width, _SLAB), BLOCK // lanes
    rows = max(_SLAB * BLOCK * width // (teams * length), 1) * teams
    return Launch(
        "softmax.staged",
        (out.dtype, _pass(p, share, _room(p)), packs),
        (inputs, out),
        (out.size, length, rows, share),
        (blocks(out.size, rows * length),),
        (lanes, teams),
    )


@offers(Softmax, SoftmaxBackward, blends=True)
def _softmax(p: Softmax | SoftmaxBackward, target: Target) -> Iterator[Candidate]:
    for name, launch in (("staged", _staged(p)), ("direct", _direct(p, target.device))):
        if launch:
            yield Candidate(name, partial(assemble, p, target, launch))
