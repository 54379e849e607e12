"""Resizing, on resize.cu."""

import math
import struct
from collections.abc import Sequence
from dataclasses import replace

from anydnn.arrays import dtypes
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.kernels.gather.planes import stacked
from anydnn.engines.kernels.images import Cells
from anydnn.engines.kernels.indexing import divisor, index_type, width_along
from anydnn.engines.kernels.launches import BLOCK, Launch, assemble, blocks
from anydnn.engines.kernels.pointwise.elementwise import filling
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
_SPARSE = 8


def _long_divisor(value: int) -> bytes:
    """A ``LongDivisor``. The method is that of `divisor`."""
    shift = (value - 1).bit_length()
    multiplier = (1 << 64) * ((1 << shift) - value) // value + 1
    return divisor(value) + struct.pack("QQ", multiplier, shift)


def _launch(
    p: Resize | ResizeBackward,
    name: str,
    planes: int,
    cells: Cells,
    lanes: Sequence[int] = (1, 1, 1),
    run: int = 1,
) -> Launch:
    """With the arguments that all the kernels have, and a thread for each of `cells`."""
    source, result = tensors = list(p.tensors.values())
    axes = []
    for axis, s in enumerate(p.stretches):
        divisors = _long_divisor(s.step or 1), _long_divisor(s.unit), not s.step, 1 / s.unit
        axes.append(
            (s.inputs, s.outputs, s.start, divisors, lanes[axis], math.prod(lanes[axis + 1 :]))
        )
    long = index_type(*tensors, reach=max(s.reach + run * s.unit for s in p.stretches))
    return Launch(
        f"gather/resize.{name}",
        (result.dtype, p.linear, result.blend, planes, cells.type, long),
        tensors,
        (cells.encoded, result.shape[1], axes, source.strides, result.strides),
        cells.grid,
    )


@solves(Resize, name="gather", blends=True)
def _forward(p: Resize, target: Target) -> Kernel:
    return assemble(p, target, _launch(p, "forward", *stacked(p.y, [p.x, p.y], max(p.x.shape))))


@solves(ResizeBackward, name="gather", blends=True)
def _backward(p: ResizeBackward, target: Target) -> Kernel:
    if _is_sparse(p):
        scatter = _launch(p, "scatter", *stacked(p.dy, [p.dy, p.dx], p.dy.size))
        return assemble(p, target, filling(p.dx, 0.0), scatter)
    dy, dx, channels, row = p.dy, p.dx, p.dx.shape[1], p.stretches[-1]
    terms = [blocks(min(1 + p.linear, s.inputs) * s.outputs, s.inputs) for s in p.stretches]
    # Few cells may each have a long sum, which takes every thread there is.
    is_small = dx.size < _SINGLY * BLOCK * target.device.multiprocessors
    # In a row that shrinks, finding a cell's terms is more work than adding them.
    has_runs = _has_rows(dx) and not is_small and row.outputs <= _GROWTH * row.inputs
    run = _RUN if has_runs and row.inputs >= 2 * _RUN else 1
    planes, cells = stacked(
        dx, [dy, dx], max(dy.shape), is_small or (run > 1 and channels <= _FEW), run
    )
    lanes = _lanes(terms, _has_rows(dy), cells.size, target)
    team = math.prod(lanes)
    across = team == 1 or not _has_rows(dy)
    is_long = any(
        s.outputs > _SHORT * n * s.inputs for s, n in zip(p.stretches, lanes, strict=True)
    )
    total = dtypes.FLOAT64 if is_long else dtypes.accumulator(dx.dtype)
    launch, width = (
        _launch(p, "backward", planes, cells, lanes, run),
        width_along([dx], dx.ndim - 1),
    )
    launch = replace(
        launch,
        template=(*launch.template, total, team > 1, across, run, min(width, run)),
        grid=(blocks(cells.size, BLOCK // team),),
        block=(BLOCK // team, team) if across else (team, BLOCK // team),
    )
    return assemble(p, target, launch)


def _is_sparse(p: ResizeBackward) -> bool:
    """Whether no cell of the gradient has two terms, and few have one."""
    taps = [1 if s.inputs == s.outputs else 1 + p.linear for s in p.stretches]
    is_apart = all(
        s.outputs == 1 or s.step >= n * s.unit for s, n in zip(p.stretches, taps, strict=True)
    )
    return is_apart and not p.dx.blend and _SPARSE * math.prod(taps) * p.dy.size <= p.dx.size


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


def _has_rows(image: Tensor) -> bool:
    """Whether a row's cells lie closer together than the channels do."""
    return image.shape[1] == 1 or abs(image.strides[1]) > abs(image.strides[-1])
