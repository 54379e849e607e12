"""Single launches of any_axes.cu: what their items are, and how they fill the GPU."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

from anydnn.cuda.device import Device
from anydnn.engines.kernels.expression import kind
from anydnn.engines.kernels.launches import WARP, Launch, blocks, instance
from anydnn.engines.kernels.norm.operands import Operands
from anydnn.engines.kernels.norm.traversal import UNROLL, Traversal
from anydnn.engines.kernels.teams import power_of_two
from anydnn.errors import UnsupportedError
from anydnn.problems.norm import SIGN_SPAN
from anydnn.problems.problem import Tensor

_BLOCKS = {"partial_moments": 4, "forward": 3, "partial_sums": 2, "backward": 2}
"""How many blocks of each kernel fit a multiprocessor together, which bounds its registers."""
_ROUNDS = 4
"""For each block, when a large tensor is written."""
_RUN = 256
"""The bytes next to each other that a block should take."""
_FEWEST_TERMS = 16
"""An item with fewer is not worth coefficients and partial sums of its own."""
_SMALL_SHARE = 64 << 10
"""The bytes that one block goes over twice in the time that two more launches take."""
_FEW_ROUNDS = 4
"""Likewise, for packs of any width."""
_DOUBLED_ROUNDS = 2
"""The most rounds that are doubled to have fewer blocks."""
_TWO_PASS_RUN, _TWO_PASS_ROUNDS = 64, 2
"""Where a pass is two launches: the bytes side by side in a block, and its most rounds."""
_TWO_PASS_PARTS = 8
"""The most partial results that a lane adds up."""
_TWO_PASS_THREADS = 64
"""For each multiprocessor. Packs are narrowed until there are so many."""


@dataclass(frozen=True)
class Stages:
    """Each method takes those operands that its kernel is to see, and the axes of the terms."""

    operands: Operands
    device: Device

    @cached_property
    def split_axes(self) -> list[int]:
        """The terms when groups are split: if they are enough, those with equal coefficients."""
        p, problem = self.operands, self.operands.problem
        x, axes = problem.x, problem.formula.axes
        uniform = [axis for axis in x.order if axis in axes and problem.parameter_shape[axis] == 1]
        # Runs of odd length, as in 7 x 7 or RGB images, make whole packs as items instead.
        choices = [
            uniform[:count]
            for count in range(len(uniform), 0, -1)
            if math.prod(x.shape[axis] for axis in uniform[:count]) >= _FEWEST_TERMS
        ]
        return max(choices or [list(axes)], key=lambda terms: self._traversal(p, terms).width)

    @property
    def parameter_axes(self) -> list[int]:
        """The terms of a parameter's gradient."""
        return [axis for axis, n in enumerate(self.operands.problem.parameter_shape) if n == 1]

    @property
    def is_paired(self) -> bool:
        """Whether each group has one parameter, and each parameter one group."""
        return self.operands.problem.parameter_shape == self.operands.problem.statistics_shape

    def varying(self, axes: Collection[int]) -> str:
        problem = self.operands.problem
        if any(problem.parameter_shape[axis] > 1 for axis in axes):
            return "parameters"
        return "statistics" if any(problem.statistics_shape[a] > 1 for a in axes) else "nothing"

    def prefers_whole(self, kernel: str) -> bool:
        """Whether the tensor is small, or has groups enough for every block to read long runs."""
        p, x = self.operands, self.operands.problem.x
        whole = self._narrowed(p, kernel, p.problem.formula.axes)
        split = self._traversal(p, self.split_axes)
        if whole.tiles < self._resident(kernel):
            is_small = x.nbytes * split.width <= whole.tiles * whole.width * _SMALL_SHARE
            return is_small and whole.rounds <= _FEW_ROUNDS
        if self.varying(p.problem.formula.axes) != self.varying(self.split_axes):
            return False  # split groups would load their parameters only once
        least_run = min(split.run, _RUN // x.dtype.itemsize) // 2
        return whole.width >= split.width and whole.run >= least_run

    def prefers_pooled(self) -> bool:
        """Whether a block for each parameter's gradient would be slow, or need a second read."""
        p, axes = self.operands, self.parameter_axes
        if self.varying(p.problem.formula.axes) == "nothing":
            return True
        return self._narrowed(p, "partial_sums", axes).rounds > _FEW_ROUNDS

    def prefers_two_pass(self, kernel: str) -> bool:
        """Whether a small tensor has groups side by side, too few to keep the GPU busy if whole."""
        p = self.operands
        if not self.is_paired:
            return False
        whole, two_pass = (
            self._narrowed(p, kernel, p.problem.formula.axes),
            self._two_pass(p, kernel),
        )
        is_idle = whole.tiles < self.device.multiprocessors and whole.rounds > 1
        return is_idle and two_pass.across and two_pass.rounds <= _TWO_PASS_ROUNDS * two_pass.parts

    def two_pass(self, read: Operands, summing: str, p: Operands, writing: str) -> list[Launch]:
        """Two launches, of which the second adds up the partial results in each of its blocks."""
        axes = p.problem.formula.axes
        own, split = (self._traversal(p, terms) for terms in (axes, self.split_axes))
        if not self.is_paired or own.width < split.width:
            raise UnsupportedError("needs one parameter for each group, and whole packs")
        parts, fields = self._two_pass(p, writing).parts, 4 if summing == "partial_moments" else 2
        partials = p.scratch((parts, *p.problem.statistics_shape), fields)

        def launch(p: Operands, kernel: str, *template: object) -> Launch:
            p = p.having(partials=partials.select(0, 0))
            traversal = replace(
                self._two_pass(p, kernel), parts=parts, part_stride=partials.strides[0]
            )
            return self._launch(p, kernel, traversal, axes, *template)

        return [launch(read, summing), launch(p, writing, "Summed::in_parts")]

    def whole(self, p: Operands, kernel: str, axes: Collection[int], *template: object) -> Launch:
        """With all the terms of an item in one block."""
        traversal = self._narrowed(p, kernel, axes)
        # Waves of blocks each wait for memory several times, where more rounds wait once each.
        while (
            not traversal.across
            and traversal.lanes > WARP
            and traversal.rounds <= _DOUBLED_ROUNDS
            and traversal.tiles > self._resident(kernel)
        ):
            traversal = replace(traversal, block=(traversal.block[0] // 2, traversal.block[1] * 2))
        return self._launch(p, kernel, traversal, axes, *template)

    def partial(self, p: Operands, kernel: str, axes: Collection[int]) -> tuple[Tensor, Launch]:
        """Partial results for each item, with their parts along a new last axis."""
        x, groups = p.problem.x, p.problem.formula.axes
        parts = self._traversal(p, axes).filling(self._resident(kernel)).parts
        shape = (*(1 if axis in axes else n for axis, n in enumerate(x.shape)), parts)
        order = (*sorted(x.order, key=lambda axis: axis in groups), x.ndim)
        partials = p.scratch(shape, 4 if kernel == "partial_moments" else 2, order)
        p = p.having(partials=partials.select(x.ndim, 0))
        traversal = replace(self._traversal(p, axes), parts=parts)
        return partials, self._launch(p, kernel, traversal, axes)

    def writing(self, p: Operands, kernel: str, *template: object) -> Launch:
        """From statistics and sums that are in memory."""
        traversal = self._traversal(p, self.split_axes)
        resident = self._resident(kernel)
        is_large = traversal.tiles * traversal.rounds > 2 * _ROUNDS * resident
        traversal = traversal.in_runs(_ROUNDS) if is_large else traversal.filling(resident)
        return self._launch(
            p, kernel, replace(traversal, backwards=True), self.split_axes, *template
        )

    def _resident(self, kernel: str) -> int:
        return _BLOCKS[kernel] * self.device.multiprocessors

    def _traversal(self, p: Operands, axes: Collection[int], run: int = _RUN) -> Traversal:
        is_pitched = self.varying(axes) != "nothing"
        return Traversal.of(p.moved, p.columns, axes, run, is_pitched)

    def _two_pass(self, p: Operands, kernel: str) -> Traversal:
        each = p.problem.x.size // (_TWO_PASS_THREADS * UNROLL * self.device.multiprocessors)
        widest = SIGN_SPAN if self.operands.has("signs") else max(power_of_two(each + 1) // 2, 1)
        traversal = Traversal.of(
            p.moved, p.columns, p.problem.formula.axes, _TWO_PASS_RUN, widest=widest
        )
        most = min(
            _TWO_PASS_PARTS * traversal.lanes, max(self._resident(kernel) // traversal.tiles, 1)
        )
        return replace(traversal, parts=blocks(traversal.rounds, blocks(traversal.rounds, most)))

    def _narrowed(self, p: Operands, kernel: str, axes: Collection[int]) -> Traversal:
        """With blocks as narrow as it takes to fill the GPU, down to one sector of memory."""
        traversals = [self._traversal(p, axes, run) for run in (_RUN, 128, 64, 32)]
        return next((s for s in traversals if s.tiles >= self._resident(kernel)), traversals[-1])

    def _launch(
        self,
        p: Operands,
        kernel: str,
        traversal: Traversal,
        axes: Collection[int],
        *template: object,
    ) -> Launch:
        is_narrow = traversal.width * p.problem.x.dtype.itemsize < SIGN_SPAN
        if kernel == "forward" and p.has("signs") and is_narrow:
            raise UnsupportedError("writes signs only for whole packs")
        if kernel != "partial_moments":
            activation = kind(p.problem.formula.activation)
            ending = instance("Ending", activation, p.has("residual"), p.has("signs"))
            template = (f"Varying::{self.varying(axes)}", ending, *template)
        return p.traversing(kernel, traversal, _BLOCKS[kernel], *template)
