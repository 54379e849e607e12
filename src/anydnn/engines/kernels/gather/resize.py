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
from anydnn.engines.kernels.teams import power_of_two
from anydnn.errors import UnsupportedError
from anydnn.problems.problem import Tensor
from anydnn.problems.resize import Resize, ResizeBackward, Stretch, Weighting

_SHORT = 128
"""The most terms that are added one after another in float32."""
_LEAST = 4
"""The terms along an axis that make another lane worth its share of the team's sum."""
_BLOCKS_PER_MULTIPROCESSOR = 4
"""These fill a GPU."""
_MOST_UNROLLED = 256
"""The values that a thread reads for one place, in all of its channels and counting 4 at least."""
_LONGEST_UNROLLED = 8
"""The terms along an axis."""


def _long_divisor(value: int) -> bytes:
    """A ``LongDivisor``. The method is that of `divisor`."""
    shift = (value - 1).bit_length()
    multiplier = (1 << 64) * ((1 << shift) - value) // value + 1
    return divisor(value) + struct.pack("QQ", multiplier, shift)


def _is_linear(p: Resize | ResizeBackward) -> bool:
    return p.weighting is Weighting.TENT


def _stretches(p: Resize | ResizeBackward) -> Sequence[Stretch]:
    """As the kernels take them: the nearest cell is the floor of a place."""
    if _is_linear(p):
        return p.stretches
    if p.weighting is not Weighting.ONE or any(s.start + s.radius != 1 for s in p.stretches):
        raise UnsupportedError("has only the modes 'nearest' and 'linear'")
    return [s._replace(start=0) for s in p.stretches]


def _launch(
    p: Resize | ResizeBackward,
    name: str,
    planes: int,
    cells: Cells,
    lanes: Sequence[int] = (1, 1, 1),
) -> Launch:
    """With the arguments that all the kernels have, and a thread for each of `cells`."""
    source, result = tensors = list(p.tensors.values())
    axes = []
    for axis, s in enumerate(_stretches(p)):
        divisors = _long_divisor(s.step or 1), _long_divisor(s.unit), not s.step, 1 / s.unit
        axes.append(
            (s.inputs, s.outputs, s.start, divisors, lanes[axis], math.prod(lanes[axis + 1 :]))
        )
    long = index_type(*tensors, reach=max(s.reach for s in p.stretches))
    return Launch(
        f"gather/resize.{name}",
        (result.dtype, _is_linear(p), result.blend, planes, cells.type, long),
        tensors,
        (cells.encoded, result.shape[1], axes, source.strides, result.strides),
        cells.grid,
    )


@solves(Resize, name="gather", blends=True)
def _forward(p: Resize, target: Target) -> Kernel:
    return assemble(p, target, _launch(p, "forward", *stacked(p.y, [p.x, p.y], max(p.x.shape))))


@solves(ResizeBackward, name="gather", blends=True)
def _backward(p: ResizeBackward, target: Target) -> Kernel:
    terms = [_most_terms(s, _is_linear(p)) for s in _stretches(p)]
    filled = _BLOCKS_PER_MULTIPROCESSOR * BLOCK * target.device.multiprocessors
    launch = _unrolled(p, max(terms), p.dx.size < filled) or _by_teams(p, terms, filled)
    return assemble(p, target, launch)


def _most_terms(s: Stretch, linear: bool) -> int:
    """Of one cell's gradient, along this axis."""
    return min(blocks((1 + linear) * s.unit, s.step), s.outputs) if s.step else s.outputs


def _unrolled(p: ResizeBackward, terms: int, is_small: bool) -> Launch | None:
    """None if a cell has too many terms, or there are too few cells to keep their sums whole."""
    dy, dx, row = p.dy, p.dx, p.stretches[-1]
    # With few terms, finding them is most of the work. Channels share that, and so does a row.
    shrinks = terms <= 2 and row.outputs <= row.inputs
    run = (4 if shrinks else 1) * (2 if dx.shape[1] == 1 else 1)
    while run > 1 and (is_small or not _has_rows(dx) or row.inputs < 8 * run):
        run //= 2
    planes, cells = stacked(dx, [dy, dx], max(*dy.shape, *dx.shape), run)
    values = terms ** len(p.stretches) * max(dx.size // (cells.size * run), 4)
    if terms > (2 if is_small else _LONGEST_UNROLLED) or values > _MOST_UNROLLED:
        return None
    width = min(width_along([dx], dx.ndim - 1), run) if shrinks else 1
    launch = _launch(p, "backward_unrolled", planes, cells)
    return replace(launch, template=(*launch.template, terms, run, width))


def _by_teams(p: ResizeBackward, terms: list[int], filled: int) -> Launch:
    planes, cells = stacked(p.dx, [p.dy, p.dx], max(p.dy.shape))
    lanes = _lanes(terms, _has_rows(p.dy), blocks(filled, cells.size))
    team = math.prod(lanes)
    across = team == 1 or not _has_rows(p.dy)
    is_long = any(count > _SHORT * n for count, n in zip(terms, lanes, strict=True))
    total = dtypes.FLOAT64 if is_long else dtypes.accumulator(p.dx.dtype)
    launch = _launch(p, "backward", planes, cells, lanes)
    return replace(
        launch,
        template=(*launch.template, total, team > 1, across),
        grid=(blocks(cells.size, BLOCK // team),),
        block=(BLOCK // team, team) if across else (team, BLOCK // team),
    )


def _lanes(terms: list[int], is_row_major: bool, wanted: int) -> list[int]:
    """How many threads share each axis of a cell's sum, given its terms along each.

    `wanted` is the size of a team that would fill the GPU.
    """
    lanes, most = [1] * len(terms), BLOCK if is_row_major else BLOCK // 4
    if is_row_major:  # neighbouring threads should read neighbouring terms
        lanes[-1] = min(power_of_two(terms[-1] // _LEAST + 1) // 2 or 1, 32)
    while math.prod(lanes) < min(most, wanted):
        axis = max(range(len(terms)), key=lambda a: terms[a] / lanes[a])
        if terms[axis] < _LEAST * lanes[axis]:
            break
        lanes[axis] *= 2
    return lanes


def _has_rows(image: Tensor) -> bool:
    """Whether a row's cells lie closer together than the channels do."""
    return image.shape[1] == 1 or abs(image.strides[1]) > abs(image.strides[-1])
