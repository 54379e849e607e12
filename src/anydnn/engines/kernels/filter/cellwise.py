"""Repairs, the gradients of extremes, and windows that fit no tile, on cellwise.cu."""

from collections.abc import Sequence
from dataclasses import replace

from anydnn.arrays import dtypes
from anydnn.arrays.view import View
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.kernels.filter.windows import Axis, Pass
from anydnn.engines.kernels.indexing import Walk, coordinate
from anydnn.engines.kernels.launches import Launch, assemble, blocks
from anydnn.problems.filter import ExtremeBackward, FilterRepair
from anydnn.problems.problem import Tensor


def filtering(work: Pass, estimate: Tensor | None = None) -> Launch:
    x, y, (weights_type, weights) = work.x, work.y, work.weights()
    walk = _walk(work, y, [_rest(work, x), estimate or y, y])
    types = x.dtype, y.dtype, work.arithmetic, work.kind, weights_type
    return Launch(
        "filter/cellwise.cellwise",
        (*types, walk.rank, work.index_type(estimate)),
        (x, weights, estimate, y),
        (work.constant(), _window(work), work.finish(), walk.encoded()),
        (blocks(walk.size),),
    )


@solves(FilterRepair, name="cellwise")
def _repair(problem: FilterRepair, target: Target) -> Kernel:
    estimate = problem.estimate
    work = Pass(problem.x, problem.w, problem.y, problem.stage, problem.cval, estimate.dtype)
    return assemble(problem, target, filtering(work, estimate))


@solves(ExtremeBackward, name="cellwise")
def _extreme_backward(problem: ExtremeBackward, target: Target) -> Kernel:
    x, dy, dx, winners = problem.x, problem.dy, problem.dx, problem.winners
    work = Pass(x, problem.w, winners, problem.stage, problem.cval, dtypes.accumulator(x.dtype))
    (weights_type, weights), index = work.weights(), work.index_type(dy, dx)
    walk = _walk(work, winners, [_rest(work, x), winners])
    finding = Launch(
        "filter/cellwise.winners",
        (x.dtype, work.kind, weights_type, walk.rank, index),
        (x, weights, winners),
        (work.constant(), _window(work), walk.encoded()),
        (blocks(walk.size),),
    )
    walk = _walk(work, dx, [_rest(work, winners), _rest(work, dy), dx])
    sharing = Launch(
        "filter/cellwise.shares",
        (dy.dtype, dx.dtype, walk.rank, index),
        (winners, dy, dx),
        (_window(replace(work, x=winners, y=dy)), walk.encoded()),
        (blocks(walk.size),),
    )
    return assemble(problem, target, finding, sharing)


def _window(work: Pass) -> list[object]:
    axes = [Axis()] * (3 - len(work.filtered)) + list(map(work.axis, work.filtered))
    return [[axis.encoded() for axis in axes], work.taps(axes)]


def _rest(work: Pass, view: View) -> View:
    """For offsets along the axes that are not filtered."""
    return coordinate(view, {a: s for a, s in enumerate(view.strides) if a not in work.filtered})


def _walk(work: Pass, cells: View, views: Sequence[View]) -> Walk:
    """Over `cells`, for offsets in `views` and then the coordinates."""
    places: list[dict[int, int]] = [{}] * (3 - len(work.filtered)) + [{a: 1} for a in work.filtered]
    shaped = [View(cells.shape, view.strides, view.dtype) for view in views]
    return Walk.of([*shaped, *(coordinate(cells, steps) for steps in places)], cells.order)
