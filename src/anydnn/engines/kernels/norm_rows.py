"""Layer and RMS norm of contiguous rows, on norm_rows.cu."""

import math

from anydnn.arrays.operands import ALIGNMENT
from anydnn.arrays.view import View
from anydnn.engines.engine import Kernel, Rank, Target, solves
from anydnn.engines.kernels.indexing import Walk, index_type, pack_width
from anydnn.engines.kernels.launches import blocks
from anydnn.engines.kernels.norm_operands import Operands, assembled
from anydnn.engines.kernels.sweeps import power_of_two
from anydnn.errors import UnsupportedError
from anydnn.problems.norm import Normalize, NormalizeBackward

_MOST_THREADS = 512
_FORWARD = (32, 256, 512)
_BACKWARD = (16, 256, 512, 512)


def _rows(p: Operands) -> tuple[Walk, int, int]:
    """The walk over the rows, their length, and the width of a pack."""
    problem, x = p.problem, p.problem.x
    axes = problem.formula.axes
    if problem.formula.activation or p.has("residual", "dresidual", "running_mean"):
        raise UnsupportedError("fuses nothing")
    parameters = [p.tensors[name] for name in ("scale", "bias") if p.has(name)]
    along = Walk.of([*p.moved, *parameters], (axis for axis in x.order if axis in axes))
    is_shared = math.prod(problem.parameter_shape) == along.size or not parameters
    covers = all(t.shape[axis] == x.shape[axis] for t in parameters for axis in axes)
    if along.rank > 1 or set(along.inner_strides) != {1} or not (is_shared and covers):
        raise UnsupportedError("needs contiguous rows, with the parameters along them")
    width = pack_width(p.moved, along.size, along.inner_strides)
    for tensor in parameters:
        if tensor.alignment < ALIGNMENT:
            width = math.gcd(width, max(tensor.alignment // tensor.dtype.itemsize, 1))
    absent = View(x.shape, (0,) * x.ndim, x.dtype)
    columns = [view.broadcast(x.shape) if view else absent for view in p.columns]
    return Walk.of(columns, (axis for axis in x.order if axis not in axes)), along.size, width


@solves(Normalize, NormalizeBackward, name="rows", rank=Rank.FIRST, blends=True)
def _by_rows(problem: Normalize | NormalizeBackward, target: Target) -> Kernel:
    p, x = Operands.of(problem), problem.x
    is_backward = isinstance(problem, NormalizeBackward)
    if isinstance(problem, NormalizeBackward) and problem.is_fixed:
        raise UnsupportedError("needs the statistics of x")
    rows, length, width = _rows(p)
    held, threads, bound, *resident = _BACKWARD if is_backward else _FORWARD
    packs = (
        max(min(held // max(x.dtype.itemsize // 2, 1) // width, 8), 2)
        if is_backward
        else min(held // width // max(x.dtype.itemsize // 4, 1), 16)
    )
    lanes = power_of_two(max(blocks(length // width, packs), min(length // width, 8)))
    if lanes > bound:
        raise UnsupportedError("the rows do not fit in registers")
    block = lanes, max(threads // lanes, 1)
    count = blocks(rows.size, block[1])
    finish = []
    if is_backward:
        count = min(count, resident[0] // math.prod(block) * target.device.multiprocessors)
        if p.has("dscale", "dbias"):
            shape = problem.parameter_shape
            p = p.having(partials=p.scratch((*shape, count), 2, (x.ndim, *x.order)))
            finish.append(
                p.without("scale", "bias", "mean", "variance").finishing("finish_sums", shape)
            )
    kernel = "norm_rows.backward" if is_backward else "norm_rows.forward"
    template = width, packs, bound, rows.rank, index_type(*p.moved)
    launch = p.launch(kernel, template, (rows.encoded(), length), (count,), block)
    return assembled(problem, target, [launch, *finish])
