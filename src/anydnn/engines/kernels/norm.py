"""Normalisation over any axes, on norm.cu."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from anydnn.arrays import dtypes
from anydnn.engines.engine import Candidate, Kernel, Target, offers, solves
from anydnn.engines.kernels.elementwise import kind
from anydnn.engines.kernels.launches import Launch, instance
from anydnn.engines.kernels.norm_operands import Operands, assembled
from anydnn.engines.kernels.sweeps import Sweep
from anydnn.errors import UnsupportedError
from anydnn.problems.norm import SIGN_SPAN, Norm, Normalize, NormalizeBackward, NormalizeFixed
from anydnn.problems.problem import Tensor

_SECTOR = 32
_RUN = 256
_FEWEST_TERMS = 16
"""An item with fewer is not worth coefficients and partial sums of its own."""
_SMALL_SHARE = 64 << 10
"""Bytes that one block goes over twice in the time of two more launches."""
_TUNING = {
    "partial_moments": (8, 3, 0),
    "forward": (4, 3, 4),
    "partial_sums": (4, 2, 0),
    "backward": (4, 2, 4),
}
_REVERSE = True
_PARAMETERS = ("dscale", "dbias")


@dataclass(frozen=True)
class _Planner:
    problem: Norm
    target: Target

    def varying(self, axes: Collection[int]) -> str:
        problem = self.problem
        if any(problem.parameter_shape[axis] > 1 for axis in axes):
            return "parameters"
        statistics = problem.formula.statistics_shape(problem.x.shape)
        return "statistics" if any(statistics[axis] > 1 for axis in axes) else "nothing"

    @cached_property
    def split_axes(self) -> list[int]:
        """The terms of an item when groups are split: at best, those with the same coefficients."""
        problem, x = self.problem, self.problem.x
        axes = problem.formula.axes
        uniform = [a for a in x.order if a in axes and problem.parameter_shape[a] == 1]
        if math.prod(x.shape[axis] for axis in uniform) < _FEWEST_TERMS:
            return list(axes)
        # Runs of odd length, as in 7 x 7 or RGB images, make whole packs with their neighbours.
        choices = [
            uniform[:count]
            for count in range(len(uniform), 0, -1)
            if math.prod(x.shape[axis] for axis in uniform[:count]) >= _FEWEST_TERMS
        ]
        p = Operands.of(problem)
        return max(choices, key=lambda terms: Sweep.of(p.moved, p.columns, terms, 1).width)

    @property
    def parameter_axes(self) -> list[int]:
        """The terms of a parameter's gradient."""
        return [axis for axis, n in enumerate(self.problem.parameter_shape) if n == 1]

    def sweep(self, p: Operands, kernel: str, axes: Collection[int], run: int = 0) -> Sweep:
        is_pitched = self.varying(axes) != "nothing"
        return Sweep.of(p.moved, p.columns, axes, _TUNING[kernel][0], run or _RUN, is_pitched)

    def whole(self, p: Operands, kernel: str, axes: Collection[int]) -> Sweep:
        """With no parts, and so with blocks as narrow as it takes to fill the GPU."""
        sweeps = [self.sweep(p, kernel, axes, _SECTOR << shift) for shift in (3, 2, 1, 0)]
        return next((s for s in sweeps if s.tiles >= self.resident(kernel)), sweeps[-1])

    def resident(self, kernel: str) -> int:
        return _TUNING[kernel][1] * self.target.device.multiprocessors

    def prefers_whole(self, kernel: str) -> bool:
        p, x = Operands.of(self.problem), self.problem.x
        whole = self.whole(p, kernel, self.problem.formula.axes)
        split = self.sweep(p, kernel, self.split_axes)
        if (
            whole.tiles <= self.resident(kernel)
            and x.nbytes <= whole.tiles * _SMALL_SHARE * whole.width // split.width
        ):
            return True
        is_smooth = whole.width >= split.width and 2 * whole.run >= min(
            split.run, _RUN // x.dtype.itemsize
        )
        rereads = (
            p.has(*_PARAMETERS)
            and not self.is_paired
            and self.varying(self.split_axes) == "nothing"
        )
        return is_smooth and whole.tiles >= self.resident(kernel) and not rereads

    @property
    def is_paired(self) -> bool:
        """Whether each group has one parameter, and each parameter one group."""
        problem = self.problem
        return problem.parameter_shape == problem.formula.statistics_shape(problem.x.shape)

    def launch(
        self, p: Operands, kernel: str, sweep: Sweep, axes: Collection[int], *template: object
    ) -> Launch:
        if kernel == "partial_moments":
            return p.sweeping(kernel, sweep, *_TUNING[kernel][:2])
        if (
            kernel == "forward"
            and p.has("signs")
            and sweep.width * p.problem.x.dtype.itemsize < SIGN_SPAN
        ):
            raise UnsupportedError("writes signs only for whole packs")
        activation = kind(self.problem.formula.activation)
        ending = instance("Ending", activation, p.has("residual"), p.has("signs"))
        varying = f"Varying::{self.varying(axes)}"
        return p.sweeping(kernel, sweep, *_TUNING[kernel][:2], varying, ending, *template)

    def partial(self, p: Operands, kernel: str, axes: Collection[int]) -> tuple[Tensor, Launch]:
        """Partial results for each item, with their parts along a new last axis."""
        x, groups = self.problem.x, self.problem.formula.axes
        p = p.without("out", "dresidual", "running_mean", "running_var", "momentum", *_PARAMETERS)
        if kernel == "partial_moments":
            p = Operands(self.problem, {"x": x})
        parts = self.sweep(p, kernel, axes).filling(self.resident(kernel)).parts
        shape = (*(1 if axis in axes else n for axis, n in enumerate(x.shape)), parts)
        order = (*sorted(x.order, key=lambda axis: axis in groups), x.ndim)
        partials = p.scratch(shape, 4 if kernel == "partial_moments" else 2, order)
        p = p.having(partials=partials.select(x.ndim, 0))
        sweep = replace(self.sweep(p, kernel, axes), parts=parts)
        return partials, self.launch(p, kernel, sweep, axes)

    def writing(self, p: Operands, kernel: str, how: object, backwards: bool) -> Launch:
        """The last launch of a split pass."""
        sweep = self.sweep(p, kernel, self.split_axes)
        resident, rounds = self.resident(kernel), _TUNING[kernel][2]
        is_large = rounds and sweep.tiles * sweep.rounds > 2 * rounds * resident
        sweep = sweep.in_runs(rounds) if is_large else sweep.filling(resident)
        return self.launch(
            p, kernel, replace(sweep, backwards=backwards and _REVERSE), self.split_axes, how
        )


def _forward_whole(plan: _Planner) -> Iterator[Launch]:
    p, axes = Operands.of(plan.problem), plan.problem.formula.axes
    yield plan.launch(p, "forward", plan.whole(p, "forward", axes), axes, True)


def _forward_split(plan: _Planner) -> Iterator[Launch]:
    p, x = Operands.of(plan.problem), plan.problem.x
    shape = plan.problem.formula.statistics_shape(x.shape)
    if not p.has("mean"):
        mean, variance = (Tensor.empty(shape, dtypes.accumulator(x.dtype)) for _ in range(2))
        p = p.having(mean=mean, variance=variance)
    partials, launch = plan.partial(p, "partial_moments", plan.split_axes)
    yield launch
    yield p.having(partials=partials).without("scale", "bias").finishing("finish_moments", shape)
    p = p.without("running_mean", "running_var", "momentum")
    yield plan.writing(p, "forward", False, backwards=True)


def _backward_whole(plan: _Planner) -> Iterator[Launch]:
    p, axes = Operands.of(plan.problem), plan.problem.formula.axes
    is_fixed = isinstance(plan.problem, NormalizeBackward) and plan.problem.is_fixed
    is_written = p.has("out", "dresidual")
    if p.has(*_PARAMETERS) and (is_fixed or not plan.is_paired or not is_written):
        alone, terms = p.without("out", "dresidual"), plan.parameter_axes
        yield plan.launch(alone, "partial_sums", plan.whole(alone, "partial_sums", terms), terms)
        p = p.without(*_PARAMETERS)
    if is_written and is_fixed:
        yield plan.writing(p, "backward", "Summed::never", backwards=True)
    elif is_written:
        yield plan.launch(p, "backward", plan.whole(p, "backward", axes), axes, "Summed::here")


def _backward_split(plan: _Planner) -> Iterator[Launch]:
    problem = plan.problem
    p, statistics = Operands.of(problem), problem.formula.statistics_shape(problem.x.shape)
    is_pulled = p.has("out") and not (isinstance(problem, NormalizeBackward) and problem.is_fixed)
    is_uniform = plan.varying(plan.split_axes) == "nothing"
    ends = p.without("mean", "variance", "bias")
    partials = None
    if is_pulled:
        partials, launch = plan.partial(p, "partial_sums", plan.split_axes)
        yield launch
        p = p.having(sums=p.scratch(statistics, 2))
        groups = ends.having(partials=partials, sums=p.tensors["sums"])
        groups = groups if plan.is_paired else groups.without(*_PARAMETERS)
        yield (groups if is_uniform else groups.without("scale")).finishing(
            "finish_sums", statistics
        )
    if p.has(*_PARAMETERS) and not (is_pulled and plan.is_paired):
        if not partials or not is_uniform:
            terms = plan.split_axes if is_uniform else plan.parameter_axes
            partials, launch = plan.partial(p.without("sums"), "partial_sums", terms)
            yield launch
        ends = ends.having(partials=partials, scale=None)
        yield ends.finishing("finish_sums", problem.parameter_shape)
    if p.has("out", "dresidual"):
        summed = "Summed::before" if is_pulled else "Summed::never"
        yield plan.writing(p.without(*_PARAMETERS), "backward", summed, backwards=True)


@offers(Normalize, NormalizeBackward, blends=True)
def _normalize(problem: Normalize | NormalizeBackward, target: Target) -> list[Candidate]:
    plan, is_forward = _Planner(problem, target), isinstance(problem, Normalize)

    def candidate(name: str, launches: Callable[[_Planner], Iterator[Launch]]) -> Candidate:
        return Candidate(name, lambda: assembled(problem, target, list(launches(plan))))

    whole = candidate("whole", _forward_whole if is_forward else _backward_whole)
    split = candidate("split", _forward_split if is_forward else _backward_split)
    is_whole = plan.prefers_whole("forward" if is_forward else "backward")
    return [whole, split] if is_whole else [split, whole]


@solves(NormalizeFixed, name="fixed")
def _normalize_fixed(problem: NormalizeFixed, target: Target) -> Kernel:
    launch = _Planner(problem, target).writing(Operands.of(problem), "forward", False, False)
    return assembled(problem, target, [launch])
