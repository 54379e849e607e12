"""Normalisation over any axes: which launches of any_axes.cu make up each pass."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from anydnn.arrays import dtypes
from anydnn.engines.engine import Candidate, Kernel, Target, offers, solves
from anydnn.engines.kernels.launches import Launch
from anydnn.engines.kernels.norm.operands import GRADIENTS, RUNNING, STATISTICS, Operands, assembled
from anydnn.engines.kernels.norm.rows import by_rows
from anydnn.engines.kernels.norm.stages import Stages
from anydnn.errors import UnsupportedError
from anydnn.problems.norm import Normalize, NormalizeBackward, NormalizeFixed
from anydnn.problems.problem import Tensor


def _forward_whole(p: Operands, stages: Stages) -> Iterator[Launch]:
    yield stages.whole(p, "forward", p.problem.formula.axes, "Summed::here")


def _forward_split(p: Operands, stages: Stages) -> Iterator[Launch]:
    partials, launch = stages.partial(p.only("x"), "partial_moments", stages.split_axes)
    yield launch
    yield from after_partial_moments(p, stages, partials)


def after_partial_moments(p: Operands, stages: Stages, partials: Tensor) -> Iterator[Launch]:
    """The rest of a forward pass. The parts lie along the last axis of `partials`."""
    shape, dtype = p.problem.statistics_shape, dtypes.accumulator(p.problem.x.dtype)
    p = p.having(**{n: Tensor.empty(shape, dtype) for n in ("mean", "spread") if not p.has(n)})
    yield p.only(*STATISTICS, *RUNNING).finishing("finish_moments", partials, shape)
    yield stages.writing(p.without(*RUNNING), "forward", "Summed::before")


def _forward_two_pass(p: Operands, stages: Stages) -> Iterable[Launch]:
    return stages.two_pass(p.only("x"), "partial_moments", p, "forward")


def _backward_two_pass(p: Operands, stages: Stages) -> Iterable[Launch]:
    if p.problem.is_fixed or not p.has("out"):
        raise UnsupportedError("is for the gradient of x through the statistics")
    return stages.two_pass(p.without("out", "dresidual", *GRADIENTS), "partial_sums", p, "backward")


def _backward_whole(p: Operands, stages: Stages) -> Iterator[Launch]:
    is_pulled = p.has("out") and not p.problem.is_fixed
    if p.has(*GRADIENTS) and not (is_pulled and stages.is_paired):
        yield stages.whole(p.without("out", "dresidual"), "partial_sums", stages.parameter_axes)
        p = p.without(*GRADIENTS)
    if is_pulled:
        yield stages.whole(p, "backward", p.problem.formula.axes, "Summed::here")
    elif p.has("out", "dresidual"):
        yield stages.writing(p, "backward", "Summed::never")


def _backward_pooled(p: Operands, stages: Stages) -> Iterator[Launch]:
    """Whole groups, but many blocks for the gradient of each parameter."""
    problem, axes = p.problem, p.problem.formula.axes
    if stages.is_paired or problem.is_fixed or not (p.has("out") and p.has(*GRADIENTS)):
        raise UnsupportedError("is for parameters that several groups share")
    ends, p = p.only(*GRADIENTS), p.without(*GRADIENTS)
    if stages.varying(axes) == "nothing":  # the sums of the groups are those parts
        partials = p.scratch((*problem.statistics_shape, 1), 2)
        p = p.having(partials=partials.select(problem.x.ndim, 0))
    else:
        inputs = p.without("out", "dresidual")
        partials, launch = stages.partial(inputs, "partial_sums", stages.parameter_axes)
        yield launch
    yield stages.whole(p, "backward", axes, "Summed::here")
    yield ends.finishing("finish_sums", partials, problem.parameter_shape)


def _backward_split(p: Operands, stages: Stages) -> Iterator[Launch]:
    """Where an item has one parameter, the same partial sums serve groups and parameters."""
    problem, inputs = p.problem, p.without("out", "dresidual", *GRADIENTS)
    is_pulled = p.has("out") and not problem.is_fixed
    is_uniform = stages.varying(stages.split_axes) == "nothing"
    partials = None
    if is_pulled:
        partials, launch = stages.partial(inputs, "partial_sums", stages.split_axes)
        yield launch
        p = p.having(sums=p.scratch(problem.statistics_shape, 2))
        ends = p.only("sums", *["scale"] * is_uniform, *GRADIENTS * stages.is_paired)
        yield ends.finishing("finish_sums", partials, problem.statistics_shape)
    if p.has(*GRADIENTS) and not (is_pulled and stages.is_paired):
        if not (partials and is_uniform):
            axes = stages.split_axes if is_uniform else stages.parameter_axes
            partials, launch = stages.partial(inputs, "partial_sums", axes)
            yield launch
        yield p.only(*GRADIENTS).finishing("finish_sums", partials, problem.parameter_shape)
    if p.has("out", "dresidual"):
        summed = "Summed::before" if is_pulled else "Summed::never"
        yield stages.writing(p.without(*GRADIENTS), "backward", summed)


@offers(Normalize, NormalizeBackward, blends=True)
def _normalize(problem: Normalize | NormalizeBackward, target: Target) -> list[Candidate]:
    """Of these, "whole" needs no workspace."""
    p = Operands.of(problem)
    stages = Stages(p, target.device)

    def candidate(name: str, launches: Callable[[Operands, Stages], Iterable[Launch]]) -> Candidate:
        return Candidate(name, lambda: assembled(problem, target, launches(p, stages)))

    is_forward = isinstance(problem, Normalize)
    rows = Candidate("rows", partial(by_rows, p, target))
    whole = candidate("whole", _forward_whole if is_forward else _backward_whole)
    split = candidate("split", _forward_split if is_forward else _backward_split)
    two_pass = candidate("two_pass", _forward_two_pass if is_forward else _backward_two_pass)
    kernel = "forward" if is_forward else "backward"
    rest = [whole, split] if stages.prefers_whole(kernel) else [split, whole]
    if not is_forward:
        rest.insert(
            rest.index(whole) + (not stages.prefers_pooled()), candidate("pooled", _backward_pooled)
        )
    return [rows, two_pass, *rest] if stages.prefers_two_pass(kernel) else [rows, *rest, two_pass]


@solves(NormalizeFixed, name="fixed")
def _normalize_fixed(problem: NormalizeFixed, target: Target) -> Kernel:
    p = Operands.of(problem)
    return assembled(
        problem, target, [Stages(p, target.device).writing(p, "forward", "Summed::before")]
    )
