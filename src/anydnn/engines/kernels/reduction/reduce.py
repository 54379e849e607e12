"""Reductions, on reduce.cu and apply_and_sum.cu."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from anydnn.arrays.dtypes import DType
from anydnn.arrays.view import stacked
from anydnn.cuda.device import Device
from anydnn.engines.engine import Candidate, Kernel, Target, offers, solves
from anydnn.engines.kernels.expression import copies, functor
from anydnn.engines.kernels.inputs import sources, with_immediates
from anydnn.engines.kernels.launches import Launch, assemble
from anydnn.engines.kernels.reduction.batches import Batches
from anydnn.engines.kernels.teams import Teams
from anydnn.problems.problem import Problem, Tensor
from anydnn.problems.reduce import ApplyAndSum, Fold, Reduce


def summing(
    problem: Problem, target: Target, x: Tensor, y: Tensor, factor: float = 1.0
) -> Iterator[Candidate]:
    """Candidates that write `factor` times the sum of `x` over the axes where `y` has size 1."""
    return reducing(problem, target, Reduce(x, y, factor=factor))


def reducing(problem: Problem, target: Target, work: Reduce) -> Iterator[Candidate]:
    """Candidates for `problem`, which amounts to `work` on views of its tensors."""
    device, y, wide = target.device, work.y, work.arithmetic
    parts = _batches(work, device).parts(device)
    if parts > 1:
        partials = _partials(y, parts, wide)
        # The parts of a mean get its factor at once, as their sums may not fit without it.
        early, late = (work.factor, 1.0) if work.fold is Fold.SUM else (1.0, work.factor)
        first = replace(work, y=partials.select(0, 0), factor=early)
        second = Reduce(partials, y.unsqueeze(0), work.fold, factor=late)
        launches = (
            reduction(first, wide, device, parts, partials.strides[0]),
            reduction(second, wide, device),
        )
        yield Candidate("two_pass", partial(_assemble, problem, target, *launches))
    yield Candidate("one_pass", partial(_assemble, problem, target, reduction(work, wide, device)))


def _partials(y: Tensor, parts: int, wide: DType) -> Tensor:
    return Tensor.empty((parts, *y.shape), wide, stacked(y.order))


def _assemble(problem: Problem, target: Target, *launches: Launch) -> Kernel:
    return with_immediates(problem, assemble(problem, target, *launches))


def _batches(work: Reduce, device: Device) -> Batches:
    inputs = [x.broadcast(work.x.shape) for x in work.inputs]
    most = copies([work.expression], len(inputs))
    teams = Teams.of(inputs, work.axes, device, [work.y], True, most, work.order)
    return Batches.of(teams, max(x.dtype.itemsize for x in inputs), len(inputs), most)


def reduction(
    work: Reduce, wide: DType, device: Device, parts: int = 1, part_stride: int = 0
) -> Launch:
    """One launch, in `wide` arithmetic. Several `parts` each write a result of their own."""
    (teams, unroll), inputs, y = _batches(work, device), list(work.inputs), work.y
    term, constants = functor(work.expression)
    function = (f"Fold::{work.fold.name.lower()}", term, wide, work.degree, work.scales_inputs)
    pack_stride = teams.kept.inner_strides[-1] // teams.width
    strides = (teams.kept if teams.across else teams.reduced).inner_strides
    return Launch(
        "reduction/reduce.reduce",
        (*function, unroll, sources(inputs, strides), y.dtype, y.blend, *teams.template),
        (inputs, y),
        (constants, work.factor, *teams.walks, part_stride, pack_stride),
        (teams.blocks, parts),
        teams.block,
        starts_early=True,
    )


def adding_parts(parts: Tensor, y: Tensor, device: Device) -> Launch:
    """Writes the sum of `parts` over their first axis, in their own dtype's arithmetic."""
    return reduction(Reduce(parts, y.unsqueeze(0)), parts.dtype, device)


@offers(Reduce, blends=True, mixes=True)
def _reduce(problem: Reduce, target: Target) -> Iterator[Candidate]:
    return reducing(problem, target, problem)


@solves(ApplyAndSum, name="two_pass", blends=True, mixes=True)
def _apply_and_sum(problem: ApplyAndSum, target: Target) -> Kernel:
    total = problem.total
    terms, device, wide = problem.terms, target.device, total.arithmetic
    inputs = [x.broadcast(terms.shape) for x in problem.inputs]
    most = copies([problem.expression], len(inputs))
    first = _partials(problem.y, 1, wide).select(0, 0)
    teams = Teams.of([*inputs, terms], total.axes, device, [first], True, most, terms.order)
    # It writes each pack too, so it takes as few at a time as for two inputs.
    teams, unroll = batches = Batches.of(teams, terms.dtype.itemsize, 2, most)
    parts = batches.parts(device)
    partials = _partials(problem.y, parts, wide)
    term, constants = functor(problem.expression)
    strides = (teams.kept if teams.across else teams.reduced).inner_strides
    pack_stride = teams.kept.inner_strides[-1] // teams.width
    launch = Launch(
        "reduction/apply_and_sum.apply_and_sum",
        (term, wide, unroll, sources(inputs, strides), terms.dtype, *teams.template),
        (inputs, terms, partials),
        (constants, problem.factor, *teams.walks, partials.strides[0], pack_stride),
        (teams.blocks, parts),
        teams.block,
        starts_early=True,
    )
    return _assemble(problem, target, launch, adding_parts(partials, problem.y, device))
