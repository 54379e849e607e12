"""Resizing, on resize.cu."""

import numpy as np

from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.kernels.indexing import divisor
from anydnn.engines.kernels.launches import BLOCK, Launch, assemble
from anydnn.engines.kernels.planes import stacked
from anydnn.problems.resize import Resize, ResizeBackward, Stretch


def _encoded(s: Stretch) -> tuple[object, ...]:
    ratio = float(np.float32(s.step) / np.float32(s.unit))
    divisors = divisor(s.step or 1), divisor(s.unit)
    return s.inputs, s.outputs, s.start, s.is_rounded, divisors, not s.step, ratio, 1 / s.unit


@solves(Resize, ResizeBackward, name="gather", blends=True)
def _resize(p: Resize | ResizeBackward, target: Target) -> Kernel:
    source, result = tensors = list(p.tensors.values())
    # Few cells may each have a long sum, which takes every thread there is.
    is_small = result.size < 4 * BLOCK * target.device.multiprocessors
    reach = max(s.reach for s in p.stretches)
    planes, cells = stacked(result, tensors, reach, is_small and isinstance(p, ResizeBackward))
    launch = Launch(
        "resize.resize",
        (result.dtype, p.linear, isinstance(p, ResizeBackward), result.blend, planes, cells.type),
        tensors,
        (
            cells.encoded,
            result.shape[1],
            [*map(_encoded, p.stretches)],
            source.strides,
            result.strides,
        ),
        cells.grid,
    )
    return assemble(p, target, launch)
