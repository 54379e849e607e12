"""Resizing, on resize.cu."""

import math

from anydnn.arrays import dtypes
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.kernels.gather.planes import stacked
from anydnn.engines.kernels.indexing import divisor
from anydnn.engines.kernels.launches import BLOCK, Launch, assemble, blocks
from anydnn.engines.kernels.teams import power_of_two
from anydnn.problems.resize import Resize, ResizeBackward, Stretch

_SHORT = 128
"""The most terms that are added one after another in float32."""
_RUN = 4
"""The terms of a row that each lane takes, at least."""
_BLOCKS_PER_MULTIPROCESSOR = 8
_SINGLY = 4


def _encoded(s: Stretch) -> tuple[object, ...]:
    divisors = divisor(s.step or 1), divisor(s.unit)
    return s.inputs, s.outputs, s.start, divisors, not s.step, 1 / s.unit


def _lanes(terms: list[int], is_row_major: bool, cells: int, target: Target) -> list[int]:
    """How many threads share each axis of a cell's sum, given its terms along each."""
    lanes, most = [1] * len(terms), BLOCK if is_row_major else BLOCK // 4
    if is_row_major:  # neighbouring threads should read neighbouring terms
        lanes[-1] = min(power_of_two(terms[-1] // _RUN + 1) // 2 or 1, 32)
    wanted = _BLOCKS_PER_MULTIPROCESSOR * BLOCK * target.device.multiprocessors
    while math.prod(lanes) < most and math.prod(lanes) * cells < wanted:
        axis = max(range(len(terms)), key=lambda a: terms[a] / lanes[a])
        if terms[axis] < 4 * lanes[axis]:
            break
        lanes[axis] *= 2
    return lanes


@solves(Resize, ResizeBackward, name="gather", blends=True)
def _resize(p: Resize | ResizeBackward, target: Target) -> Kernel:
    source, result = tensors = list(p.tensors.values())
    is_backward = isinstance(p, ResizeBackward)
    terms = [blocks(min(1 + p.linear, s.inputs) * s.outputs, s.inputs) for s in p.stretches]
    # Few cells may each have a long sum, which takes every thread there is.
    is_small = result.size < _SINGLY * BLOCK * target.device.multiprocessors
    reach = max(s.reach for s in p.stretches)
    planes, cells = stacked(result, tensors, reach, is_small and is_backward)
    is_row_major = source.shape[1] == 1 or abs(source.strides[1]) > abs(source.strides[-1])
    lanes = _lanes(terms, is_row_major, cells.size, target) if is_backward else [1] * len(terms)
    team = math.prod(lanes)
    across = team == 1 or not is_row_major
    is_long = any(
        s.outputs > _SHORT * n * s.inputs for s, n in zip(p.stretches, lanes, strict=True)
    )
    total = dtypes.FLOAT64 if is_long else dtypes.accumulator(result.dtype)
    axes = [(_encoded(s), lanes[a], math.prod(lanes[a + 1 :])) for a, s in enumerate(p.stretches)]
    launch = Launch(
        "gather/resize.resize",
        (
            result.dtype,
            total,
            p.linear,
            is_backward,
            team > 1,
            across,
            result.blend,
            planes,
            cells.type,
        ),
        tensors,
        (cells.encoded, result.shape[1], axes, source.strides, result.strides),
        (blocks(cells.size, BLOCK // team),),
        (BLOCK // team, team) if across else (team, BLOCK // team),
    )
    return assemble(p, target, launch)
