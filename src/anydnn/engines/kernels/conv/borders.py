"""Large planes that are each convolved alone, with any padding but zeros, on ``kernels/filter``.

That kernel finds the padding's sources as it reads, where the others need a padded copy.
"""

import math

from anydnn.arrays import dtypes
from anydnn.engines.engine import Kernel, Rank, Target, solves
from anydnn.engines.kernels.launches import assemble
from anydnn.errors import UnsupportedError
from anydnn.problems.conv import Conv
from anydnn.problems.filter import Stage

_LEAST_CELLS, _LEAST_COLUMNS = 1 << 12, 32
"""Of a plane, to fill a tile."""
_MOST_TAPS = {1: 256, 2: 256, 3: 64}
"""By the number of spatial axes. With more, few_channels.cu is faster even with its copy."""


@solves(Conv, name="stencil", rank=Rank.FIRST)
def _solve(problem: Conv, target: Target) -> Kernel:
    (x, w, y), window, mode = problem.roles, problem.geometry.window, problem.geometry.padding_mode
    if mode == "zeros" or problem.has_epilogue or max(*window.stride, *window.dilation) > 1:
        raise UnsupportedError("is for bare convolutions of stride 1 that do not pad with zeros")
    is_planar = x.strides[-1] == y.strides[-1] == 1 and y.shape[-1] >= _LEAST_COLUMNS
    if not (x.shape[1] == y.shape[1] == problem.geometry.groups and is_planar):
        raise UnsupportedError("is for planes that each have their own filter")
    if math.prod(y.shape[2:]) < _LEAST_CELLS or math.prod(window.size) > _MOST_TAPS[x.ndim - 2]:
        raise UnsupportedError("is for large planes and small filters")
    from anydnn.engines.kernels.filter import stencil, windows

    stage = Stage("sum", (1, 1, *window.size), (0, 0, *window.before), mode)
    wide = dtypes.accumulator(x.dtype)
    work = windows.Pass(x, w.moveaxis(0, 1), y, stage, 0.0, wide, skips_zeros=False)
    if not (launch := stencil.single(work, target.device)):
        raise UnsupportedError("has too little shared memory for this filter")
    return assemble(problem, target, launch)
