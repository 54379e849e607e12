"""Pooling."""

import math

import numpy as np

from anydnn.arrays.view import channels_last
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.limits import ONEDNN
from anydnn.engines.numpy import pool as numpy_pool
from anydnn.engines.onednn.api import BLOCKS_OF_8, Alg, Arg, Prop
from anydnn.engines.onednn.pipeline import Pipeline, kernel
from anydnn.engines.onednn.primitives import Layout, Primitive
from anydnn.errors import UnsupportedError
from anydnn.problems.pool import AvgPool, AvgPoolBackward, MaxPool, MaxPoolBackward, Pool, ends

_LOWEST = np.finfo(np.float32).min
_MOST_TAPS = 255
"""Beyond this, oneDNN numbers the taps in another type than ours, and its sums grow long."""


@solves(MaxPool, MaxPoolBackward, AvgPool, AvgPoolBackward, name="direct")
def pool(problem: Pool, target: Target) -> Kernel:
    def fill(steps: Pipeline) -> None:
        x, y = ends(problem)
        if isinstance(problem, MaxPool) and (problem.indices or x.dtype.kind in "biu"):
            raise UnsupportedError("leaves indices and integers to NumPy")
        is_last = all(t.is_packed(channels_last(t.ndim)) for t in (x, y))
        if x.shape[1] < (2 if is_last else 8):
            raise UnsupportedError("is slower than NumPy on so few channels")
        if is_last:
            src, dst = (Layout.packed(t, channels_last(t.ndim)) for t in (x, y))
        else:
            src, dst = (Layout.tagged(t.shape, BLOCKS_OF_8[t.ndim]) for t in (x, y))
        algorithm, geometry = _algorithm(problem), _geometry(problem)
        taps = getattr(problem, "taps", None)
        is_inference = isinstance(problem, MaxPool) and not taps
        kind = Prop.FORWARD_INFERENCE if is_inference else Prop.FORWARD_TRAINING
        primitive = Primitive("pooling_forward", kind, algorithm, src, dst, *geometry).optimized()
        if isinstance(problem, MaxPool):
            # Its maximum starts from the lowest finite number, and passes over NaN.
            steps.unless(lambda x: x.min() > _LOWEST, [x], numpy_pool.max_pool(problem, target))
        if isinstance(problem, MaxPool | AvgPool):
            steps.run(primitive, {Arg.SRC: x}, {Arg.DST: y, Arg.WORKSPACE: taps})
        else:
            primitive = Primitive("pooling_backward", algorithm, src, dst, *geometry, primitive)
            reads = {Arg.DIFF_DST: y, Arg.WORKSPACE: taps}
            steps.run(primitive.optimized(), reads, {Arg.DIFF_SRC: x})

    return kernel(problem, target, fill)


def _algorithm(problem: Pool) -> Alg:
    if isinstance(problem, MaxPool | MaxPoolBackward):
        return Alg.POOLING_MAX
    counts = problem.count_padding
    return Alg.POOLING_AVG_INCLUDE_PADDING if counts else Alg.POOLING_AVG_EXCLUDE_PADDING


def _geometry(problem: Pool) -> tuple[tuple[int, ...], ...]:
    window, (x, y) = problem.window, ends(problem)
    if math.prod(window.size) > _MOST_TAPS or max(window.dilation) > 1:
        raise UnsupportedError(f"takes windows of up to {_MOST_TAPS} cells, with no dilation")
    if window.outputs(x.shape[2:]) != y.shape[2:]:
        raise UnsupportedError("has no ceil mode")
    ONEDNN.check(window, x.shape[2:])
    gaps = (0,) * len(window.size)
    return window.stride, window.size, gaps, *zip(*window.padding, strict=True)
