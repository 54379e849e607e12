"""Resizing by long sums, on resize_teams.cu."""

import math

from anydnn.arrays import dtypes
from anydnn.cuda.device import Device
from anydnn.engines.kernels.gather.planes import stacked
from anydnn.engines.kernels.gather.stretch import Pass
from anydnn.engines.kernels.launches import BLOCK, Launch, blocks
from anydnn.engines.kernels.teams import power_of_two
from anydnn.problems.problem import Tensor

SHORT = 128
"""The most terms that are added one after another in float32."""
_LEAST = 4
"""The terms along an axis that make another lane worth its share of the team's sum."""
_BLOCKS_PER_MULTIPROCESSOR = 4
"""These fill a GPU."""


def by_teams(p: Pass, device: Device) -> Launch:
    source, result, terms = p.source, p.result, p.terms
    planes, cells = stacked(result, [source, result], max(source.shape))
    filled = _BLOCKS_PER_MULTIPROCESSOR * BLOCK * device.multiprocessors
    lanes = _lanes(terms, has_rows(source), blocks(filled, cells.size))
    team = math.prod(lanes)
    across = team == 1 or not has_rows(source) or terms[-1] == 1
    is_long = any(count > SHORT * n for count, n in zip(terms, lanes, strict=True))
    total = dtypes.FLOAT64 if is_long else p.weight_dtype
    axes = [(p.encoded(a + 2), n, math.prod(lanes[a + 1 :])) for a, n in enumerate(lanes)]
    types = source.dtype, result.dtype, result.blend
    return Launch(
        "gather/resize_teams.by_teams",
        (*types, planes, cells.type, p.stretch_type, total, across),
        (source, result),
        (cells.encoded, result.shape[1], axes, source.strides, result.strides),
        (blocks(cells.size, BLOCK // team),),
        (BLOCK // team, team) if across else (team, BLOCK // team),
        starts_early=True,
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


def has_rows(image: Tensor) -> bool:
    """Whether a row's cells lie closer together than the channels do."""
    return image.shape[1] == 1 or abs(image.strides[1]) > abs(image.strides[-1])
