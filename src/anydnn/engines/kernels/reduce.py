"""Reductions, on reduce.cu."""

from collections.abc import Iterator
from functools import partial

from anydnn.arrays import dtypes
from anydnn.cuda.device import Device
from anydnn.engines.engine import Candidate, Target, offers
from anydnn.engines.kernels.launches import Launch, assemble
from anydnn.engines.kernels.teams import Teams
from anydnn.problems.problem import Problem, Tensor
from anydnn.problems.reduce import Reduce

_BLOCKS_PER_MULTIPROCESSOR = 4
_PACKS_PER_LANE = 16
"""Fewer than this are not worth a second launch."""


def summing(
    problem: Problem, target: Target, x: Tensor, y: Tensor, factor: float = 1.0
) -> Iterator[Candidate]:
    """Candidates that write `factor` times the sum of `x` over the axes where `y` has size 1."""
    device = target.device
    teams = _teams(x, y, device)
    parts = min(
        _BLOCKS_PER_MULTIPROCESSOR * device.multiprocessors // teams.blocks,
        teams.reduced.size // (teams.lanes * _PACKS_PER_LANE),
    )
    if parts > 1:
        order = (0, *(axis + 1 for axis in y.order))
        partials = Tensor.empty((parts, *y.shape), dtypes.accumulator(x.dtype), order)
        first = _sum(x, partials.select(0, 0), 1.0, device, parts, partials.strides[0])
        second = _sum(partials, y.unsqueeze(0), factor, device)
        yield Candidate("two_pass", partial(assemble, problem, target, first, second))
    yield Candidate("one_pass", partial(assemble, problem, target, _sum(x, y, factor, device)))


def _teams(x: Tensor, y: Tensor, device: Device) -> Teams:
    return Teams.of([x], [axis for axis, n in enumerate(y.shape) if n == 1], device, [y])


def _sum(
    x: Tensor, y: Tensor, factor: float, device: Device, parts: int = 1, part_stride: int = 0
) -> Launch:
    teams = _teams(x, y, device)
    return Launch(
        "reduce.sum",
        (x.dtype, y.dtype, y.blend, *teams.template),
        (x, y),
        (factor, *teams.walks, part_stride, teams.kept.inner_strides[1] // teams.width),
        (teams.blocks, parts),
        teams.block,
    )


@offers(Reduce, blends=True)
def _reduce(problem: Reduce, target: Target) -> Iterator[Candidate]:
    return summing(problem, target, problem.x, problem.y)
