"""Resizing, on resize.cu."""

import math

from anydnn.arrays import dtypes
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.kernels.gather.planes import stacked
from anydnn.engines.kernels.images import Cells
from anydnn.engines.kernels.indexing import divisor, width_along
from anydnn.engines.kernels.launches import BLOCK, Launch, assemble, blocks
from anydnn.engines.kernels.teams import power_of_two
from anydnn.problems.problem import Tensor
from anydnn.problems.resize import Resize, ResizeBackward

_SHORT = 128
"""The most terms that are added one after another in float32."""
_LEAST = 4
"""The terms of a row that each lane takes, at least."""
_BLOCKS_PER_MULTIPROCESSOR = 8
_SINGLY = 4
_RUN = 4
_GROWTH = 1
_FEW = 2


def _constants(p: Resize | ResizeBackward, cells: Cells, lanes: list[int]) -> list[object]:
    source, result = p.tensors.values()
    axes = []
    for axis, s in enumerate(p.stretches):
        stretch = s.inputs, s.outputs, s.start, divisor(s.step or 1), divisor(s.unit), not s.step
        axes.append((stretch, 1 / s.unit, lanes[axis], math.prod(lanes[axis + 1 :])))
    return [cells.encoded, result.shape[1], axes, source.strides, result.strides]


def _lanes(terms: list[int], is_row_major: bool, cells: int, target: Target) -> list[int]:
    """How many threads share each axis of a cell's sum, given its terms along each."""
    lanes, most = [1] * len(terms), BLOCK if is_row_major else BLOCK // 4
    if is_row_major:  # neighbouring threads should read neighbouring terms
        lanes[-1] = min(power_of_two(terms[-1] // _LEAST + 1) // 2 or 1, 32)
    wanted = _BLOCKS_PER_MULTIPROCESSOR * BLOCK * target.device.multiprocessors
    while math.prod(lanes) < most and math.prod(lanes) * cells < wanted:
        axis = max(range(len(terms)), key=lambda a: terms[a] / lanes[a])
        if terms[axis] < 4 * lanes[axis]:
            break
        lanes[axis] *= 2
    return lanes


@solves(Resize, name="gather", blends=True)
def _forward(p: Resize, target: Target) -> Kernel:
    planes, cells = stacked(p.y, [p.x, p.y], max(s.reach for s in p.stretches))
    launch = Launch(
        "gather/resize.forward",
        (p.y.dtype, p.linear, p.y.blend, planes, cells.type),
        (p.x, p.y),
        _constants(p, cells, [1] * len(p.stretches)),
        cells.grid,
    )
    return assemble(p, target, launch)


@solves(ResizeBackward, name="gather", blends=True)
def _backward(p: ResizeBackward, target: Target) -> Kernel:
    dy, dx, channels, row = p.dy, p.dx, p.dx.shape[1], p.stretches[-1]
    terms = [blocks(min(1 + p.linear, s.inputs) * s.outputs, s.inputs) for s in p.stretches]
    # Few cells may each have a long sum, which takes every thread there is.
    is_small = dx.size < _SINGLY * BLOCK * target.device.multiprocessors
    # In a row that shrinks, finding a cell's terms is more work than adding them.
    has_runs = _has_rows(dx) and not is_small and row.outputs <= _GROWTH * row.inputs
    run = _RUN if has_runs and row.inputs >= 2 * _RUN else 1
    reach = max(s.reach + run * s.unit for s in p.stretches)
    planes, cells = stacked(dx, [dy, dx], reach, is_small or (run > 1 and channels <= _FEW), run)
    lanes = _lanes(terms, _has_rows(dy), cells.size, target)
    team = math.prod(lanes)
    across = team == 1 or not _has_rows(dy)
    is_long = any(
        s.outputs > _SHORT * n * s.inputs for s, n in zip(p.stretches, lanes, strict=True)
    )
    total = dtypes.FLOAT64 if is_long else dtypes.accumulator(dx.dtype)
    sharing = team > 1, across, run, min(width_along([dx], dx.ndim - 1), run)
    launch = Launch(
        "gather/resize.backward",
        (dx.dtype, p.linear, dx.blend, planes, cells.type, total, *sharing),
        (dy, dx),
        _constants(p, cells, lanes),
        (blocks(cells.size, BLOCK // team),),
        (BLOCK // team, team) if across else (team, BLOCK // team),
    )
    return assemble(p, target, launch)


def _has_rows(image: Tensor) -> bool:
    """Whether a row's cells lie closer together than the channels do."""
    return image.shape[1] == 1 or abs(image.strides[1]) > abs(image.strides[-1])
