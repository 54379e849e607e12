"""Pooling, on small_window.cu for small windows, and otherwise on any_window.cu."""

import math
from collections.abc import Iterator
from functools import partial

from anydnn.arrays import dtypes
from anydnn.engines.engine import Candidate, Target, offers
from anydnn.engines.kernels.images import Cells, Slide
from anydnn.engines.kernels.launches import Launch, assemble
from anydnn.engines.kernels.pointwise.elementwise import applying
from anydnn.engines.kernels.pool import small_window
from anydnn.engines.kernels.reduction.reduce import reducing, summing
from anydnn.engines.kernels.teams import Teams
from anydnn.problems.elementwise import Apply
from anydnn.problems.expression import X
from anydnn.problems.pool import AvgPool, AvgPoolBackward, MaxPool, MaxPoolBackward, Pool, ends
from anydnn.problems.problem import Tensor
from anydnn.problems.reduce import Fold, Reduce
from anydnn.problems.window import Window


def _gather(p: Pool, name: str, *options: object) -> Launch:
    operands = [p.x, p.y, p.taps, p.indices] if isinstance(p, MaxPool) else [*p.tensors.values()]
    out = next(iter(p.written.values()))
    slide = Slide.of(p.window, *ends(p), unroll=False)
    cells = Cells.over(out, [*p.tensors.values()], slide.reach)
    return Launch(
        f"pool/any_window.{name}",
        (out.dtype, *options, out.blend, cells.type, slide.type),
        operands,
        (cells.encoded, slide.encoded, *((tensor or out).strides for tensor in operands)),
        cells.grid,
    )


def _sliding(p: Pool, target: Target, gather: Launch) -> Iterator[Candidate]:
    if small_window.suits(p.window) and not _is_global(p.window, ends(p)[0]):
        yield Candidate("tiles", partial(assemble, p, target, small_window.launch(p)))
    yield Candidate("gather", partial(assemble, p, target, gather))


def _is_global(window: Window, x: Tensor) -> bool:
    """Whether one window holds the whole image, so that a thread for each would be too few."""
    return window == window.unpadded() and window.size == window.extent == x.shape[2:]


@offers(MaxPool, blends=True)
def _max_pool(p: MaxPool, target: Target) -> Iterator[Candidate]:
    x, y, taps, indices = p.x, p.y, p.taps, p.indices
    tap = taps.dtype if taps else dtypes.UINT8
    if _is_global(p.window, x):
        spatial = [axis for axis in x.order if axis > 1 and x.shape[axis] > 1]
        if not (taps or indices) and x.dtype in dtypes.FLOATS:
            yield from reducing(p, target, Reduce(x, y, Fold.MAX))
        elif spatial == sorted(spatial):
            teams = Teams.of([x], spatial, target.device, [y, taps or y, indices or y])
            template = (x.dtype, tap, y.blend, *teams.template)
            launch = Launch(
                "pool/any_window.global_max_pool",
                template,
                (x, y, taps, indices),
                teams.walks,
                (teams.blocks,),
                teams.block,
            )
            yield Candidate("teams", partial(assemble, p, target, launch))
    gather = _gather(p, "max_pool", tap, bool(taps), bool(indices))
    yield from _sliding(p, target, gather)


@offers(MaxPoolBackward, blends=True)
def _max_pool_backward(p: MaxPoolBackward, target: Target) -> Iterator[Candidate]:
    gather = _gather(p, "max_pool_backward", p.taps.dtype, max(p.window.dilation) > 1)
    return _sliding(p, target, gather)


@offers(AvgPool, blends=True)
def _avg_pool(p: AvgPool, target: Target) -> Iterator[Candidate]:
    if _is_global(p.window, p.x):
        return summing(p, target, p.x, p.y, 1 / math.prod(p.window.size))
    return _sliding(p, target, _gather(p, "avg_pool", p.count_padding))


@offers(AvgPoolBackward, blends=True)
def _avg_pool_backward(p: AvgPoolBackward, target: Target) -> Iterator[Candidate]:
    if _is_global(p.window, p.dx):
        spread = Apply.of(X * (1 / math.prod(p.window.size)), (p.dy,), p.dx)
        yield Candidate("map", partial(assemble, p, target, applying(spread)))
    else:
        yield from _sliding(p, target, _gather(p, "avg_pool_backward", p.count_padding))
