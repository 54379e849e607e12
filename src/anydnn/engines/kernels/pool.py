"""Pooling, on pool.cu."""

import math
from collections.abc import Iterator
from functools import partial

from anydnn.arrays import dtypes
from anydnn.engines.engine import Candidate, Kernel, Target, offers, solves
from anydnn.engines.kernels.images import Cells, Slide
from anydnn.engines.kernels.launches import Launch, assemble
from anydnn.engines.kernels.reduce import summing
from anydnn.problems.pool import AvgPool, AvgPoolBackward, MaxPool, MaxPoolBackward
from anydnn.problems.problem import Tensor
from anydnn.problems.window import Window


def _launch(
    name: str,
    options: tuple[object, ...],
    window: Window,
    operands: list[Tensor | None],
    out: Tensor,
) -> Launch:
    """The first operand is read and `out` is written; one is the pool's input, one its output."""
    tensors = [tensor for tensor in operands if tensor]
    ends = (out, tensors[0]) if name.endswith("backward") else (tensors[0], out)
    slide = Slide.of(window, *ends)
    cells = Cells.over(out, tensors, slide.reach)
    return Launch(
        f"pool.{name}",
        (out.dtype, *options, out.blend, cells.type, slide.type),
        operands,
        (cells.encoded, slide.encoded, *((tensor or out).strides for tensor in operands)),
        cells.grid,
    )


@solves(MaxPool, name="gather", blends=True)
def _max_pool(p: MaxPool, target: Target) -> Kernel:
    options = (p.taps.dtype if p.taps else dtypes.UINT8, p.taps is not None)
    return assemble(p, target, _launch("max_pool", options, p.window, [p.x, p.y, p.taps], p.y))


@solves(MaxPoolBackward, name="gather", blends=True)
def _max_pool_backward(p: MaxPoolBackward, target: Target) -> Kernel:
    options = (p.taps.dtype, max(p.window.dilation) > 1)
    launch = _launch("max_pool_backward", options, p.window, [p.dy, p.taps, p.dx], p.dx)
    return assemble(p, target, launch)


@offers(AvgPool, blends=True)
def _avg_pool(p: AvgPool, target: Target) -> Iterator[Candidate]:
    if p.window == p.window.unpadded() and p.window.size == p.x.shape[2:]:
        # One window holds the whole image, and a thread for each would leave the GPU idle.
        yield from summing(p, target, p.x, p.y, 1 / math.prod(p.window.size))
    else:
        launch = _launch("avg_pool", (p.count_padding,), p.window, [p.x, p.y], p.y)
        yield Candidate("gather", partial(assemble, p, target, launch))


@solves(AvgPoolBackward, name="gather", blends=True)
def _avg_pool_backward(p: AvgPoolBackward, target: Target) -> Kernel:
    launch = _launch("avg_pool_backward", (p.count_padding,), p.window, [p.dy, p.dx], p.dx)
    return assemble(p, target, launch)
