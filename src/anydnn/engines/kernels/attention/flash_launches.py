"""The launches of one pass of flash attention, with the arguments that flash.cuh declares."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.operands import ALIGNMENT
from anydnn.engines.engine import Target
from anydnn.engines.kernels.attention import flash_tiling
from anydnn.engines.kernels.attention.flash_tiling import Role, Tiling, Work
from anydnn.engines.kernels.attention.sight import sight
from anydnn.engines.kernels.indexing import divisor
from anydnn.engines.kernels.launches import BLOCK, Late, Launch, blocks, instance
from anydnn.engines.kernels.pointwise.dropout import encoded
from anydnn.problems.attention import (
    PER_QUERY,
    AttentionBackward,
    AttentionPass,
)
from anydnn.problems.problem import Tensor

WIDEST = 256
"""The most columns that a kernel sums."""
_KERNELS = {
    Role.FORWARD: "flash_forward.attend",
    Role.QUERIES: "flash_queries.query_gradient",
    Role.KEYS: "flash_keys.key_gradients",
    Role.VALUES: "flash_keys.key_gradients",
    Role.BIAS: "flash_bias.mask_gradient",
}
_MOST_SUMS = {2: 256, 4: 160}
"""By the size of an element, the widths of the keys and values together whose gradients fit a
thread's registers at once."""
_WIDEST_SECTION = 256
_LOG2_E = 1.4426950408889634


def launches(problem: AttentionPass, target: Target, divides: bool) -> list[Launch]:
    """If it `divides`, several blocks may share a sum, whose parts take a workspace."""
    if not isinstance(problem, AttentionBackward):
        return [
            launch
            for strip in _strips(problem)
            for launch in _Pass(strip, target, Role.FORWARD, divides).by_queries(strip.y)
        ]
    found, dv = _Pass(problem, target, Role.QUERIES, divides).by_queries(problem.dq), problem.dv
    if problem.dk:
        keys = _Pass(problem, target, Role.KEYS, divides)
        if sum(keys.work.widths) <= _MOST_SUMS[problem.q.dtype.itemsize]:
            found, dv = found + keys.by_keys(problem.dk, dv), None
        else:
            found += keys.by_keys(problem.dk, None)
    if dv:
        found += _Pass(problem, target, Role.VALUES, divides).by_keys(None, dv)
    if problem.dmask:
        found += _Pass(problem, target, Role.BIAS, divides).by_mask(problem.dmask)
    return found


def _strips(problem: AttentionPass) -> list[AttentionPass]:
    """Of the values' columns, each of which fits the registers and computes the scores again."""
    v, y = problem.v, problem.y
    return [
        replace(problem, v=v.slice(3, start, start + WIDEST), y=y.slice(3, start, start + WIDEST))
        for start in range(0, v.shape[3], WIDEST)
    ]


@dataclass(frozen=True)
class _Result:
    """A tensor that a kernel writes: itself, or in `count` parts with rows of `pitch` numbers."""

    whole: Tensor
    pitch: int
    count: int
    parts: Tensor | None

    @classmethod
    def of(cls, whole: Tensor, pitch: int, count: int) -> "_Result":
        shape = (count, *whole.shape[:3], pitch)
        parts = Tensor.empty(shape, dtypes.FLOAT32) if count != 1 else None
        return cls(whole, pitch, count, parts)

    @property
    def pointers(self) -> list[Any]:
        return [self.whole, self.parts]

    @property
    def extent(self) -> tuple[object, ...]:
        batch, heads, rows, columns = self.whole.shape
        return heads, rows, columns, batch * heads * rows, self.whole.strides[:3]

    def merging(
        self, of_parts: Tensor | None = None, statistics: Tensor | None = None, sharpness: float = 0
    ) -> list[Launch]:
        """For a softmax, with the statistics of the parts and those of the whole."""
        if not self.parts:
            return []
        whole = self.whole
        quads = whole.size // whole.shape[3] * self.pitch // 4
        lanes = 1 if quads >= 1 << 17 else min(16, 1 << (self.count // 4).bit_length())
        launch = Launch(
            "attention/flash_merge.merge",
            (whole.dtype, bool(of_parts)),
            (self.parts if self.count else None, of_parts, whole, statistics),
            (self.extent, whole.strides[3], self.pitch, self.count, float(sharpness)),
            (blocks(quads, BLOCK // lanes),),
            (BLOCK // lanes, lanes),
            starts_early=True,
        )
        return [launch]


class _Pass:
    """One of the four kernels, for one problem."""

    def __init__(self, problem: AttentionPass, target: Target, role: Role, divides: bool) -> None:
        self.problem, self.target, self.divides = problem, target, divides
        q, k, v, mask = problem.q, problem.k, problem.v, problem.mask
        owned, streamed = (k, q) if role.owns_keys else (q, k)
        self.work = Work(
            role,
            target.device,
            q.dtype.itemsize,
            (blocks(q.shape[3], 16) * 16, blocks(v.shape[3], 16) * 16),
            mask.dtype.itemsize if mask else 0,
            bool(mask and mask.shape[2] > 1),
            bool(problem.rate),
            bool(problem.causal),
            owned.shape[2],
            streamed.shape[2],
            owned.shape[0] * owned.shape[1],
        )
        self.tiling = flash_tiling.choose(self.work)
        if role is Role.BIAS and not divides:  # each warp might have to write a part
            self.tiling = Tiling(1, self.tiling.step)
        # Scores are compared before they are scaled, unless that would give another order.
        self.scales_first = bool(mask and mask.dtype != np.bool_) or problem.scale < 1e-30

    def by_queries(self, out: Tensor | None) -> list[Launch]:
        """The result, or the queries' gradient. Without that, only the sums that others need."""
        problem, is_forward = self.problem, self.work.role is Role.FORWARD
        count = self._parts(self._owners(), self._steps()) if out else 1
        result = _Result.of(out or problem.q, self.work.widths[is_forward], count)
        statistics = problem.statistics
        if is_forward and result.parts:
            statistics = Tensor.empty((*result.parts.shape[:4], PER_QUERY), dtypes.FLOAT32)
        constants = (result.extent, self._schedule(problem.q, count))
        grid = self._owners() * count
        launch = self._launch((), [[out, result.parts]], constants, grid, statistics)
        if not is_forward:
            return [launch, *result.merging()]
        sharpness = _LOG2_E * (1 if self.scales_first else problem.scale)
        return [launch, *result.merging(statistics, problem.statistics, sharpness)]

    def by_keys(self, dk: Tensor | None, dv: Tensor | None) -> list[Launch]:
        problem = self.problem
        count = self._parts(
            self._owners(), self._steps() * problem.q.shape[1] // problem.k.shape[1]
        )
        results = [
            _Result.of(out or like, width, count if out else 1)
            for out, like, width in zip(
                (dk, dv), (problem.k, problem.v), self.work.widths, strict=True
            )
        ]
        pointers = [result.pointers for result in results]
        constants = (*(result.extent for result in results), self._schedule(problem.k, count))
        launch = self._launch((bool(dk), bool(dv)), pointers, constants, self._owners() * count)
        return [launch, *(merge for result in results for merge in result.merging())]

    def by_mask(self, dmask: Tensor) -> list[Launch]:
        (batch, heads, rows, columns), tiling = dmask.shape, self.tiling
        if columns == 1:  # a softmax ignores what is added to a whole row: the sum of no parts
            return _Result.of(dmask, 4, 0).merging()
        across, down = blocks(columns, tiling.step), blocks(rows, tiling.rows)
        owners = batch * heads * down * across
        steps = self._owners() * across // owners
        count = self._parts(owners, steps)
        parts = count * (tiling.warps if rows == 1 else 1)
        result = _Result.of(dmask, across * tiling.step, parts)
        schedule = [divisor(n) for n in (count, 1, down * across, heads)]
        repeats = blocks(self.work.owned, tiling.rows) // down, self.problem.q.shape[1] // heads
        constants = (
            result.extent,
            dmask.strides[3],
            schedule,
            divisor(across),
            [*map(divisor, repeats), steps],
        )
        launch = self._launch((rows > 1,), [result.pointers], constants, owners * count)
        return [launch, *result.merging()]

    def _owners(self) -> int:
        return self.work.heads * blocks(self.work.owned, self.tiling.rows)

    def _steps(self) -> int:
        """The most tiles that a block streams for one head."""
        seen = min(
            self.work.streamed, (self.problem.window or self.work.streamed) + self.tiling.rows
        )
        return blocks(seen, self.tiling.step)

    def _parts(self, owners: int, steps: int) -> int:
        return flash_tiling.parts(self.work, self.tiling, owners, steps) if self.divides else 1

    def _schedule(self, owned: Tensor, parts: int) -> list[object]:
        """A ``Schedule``."""
        work, section = self.work, 1
        if work.is_causal:
            size = work.streamed * sum(work.widths) * work.itemsize
            group = self.problem.q.shape[1] // self.problem.k.shape[1]
            size = size * group if work.role.owns_keys else size // group
            most = min(
                max(self.target.device.l2_size // 2 // max(size, 1), 1), work.heads, _WIDEST_SECTION
            )
            section = next(n for n in range(most, 0, -1) if work.heads % n == 0)
        tiles = blocks(work.owned, self.tiling.rows)
        return [divisor(n) for n in (parts, section, tiles, owned.shape[1])]

    def _launch(
        self,
        template: tuple[object, ...],
        results: list[list[Any]],
        constants: tuple[object, ...],
        grid: int,
        statistics: Tensor | None = None,
    ) -> Launch:
        problem, shared = self.problem, flash_tiling.shared_size(self.work, self.tiling)
        tensors = problem.tensors | ({"statistics": statistics} if statistics else {})
        names = ("q", "k", "v", "mask", "lengths", "key", "y", "statistics", "dy", "sums")
        arrays: list[Any] = [tensors.get(name) for name in names]
        return Launch(
            f"attention/{_KERNELS[self.work.role]}",
            (self._flash(shared), *template),
            (arrays, *results),
            (geometry(problem, problem.k.shape[2]), *constants),
            (grid,),
            (32 * self.tiling.warps,),
            shared,
            starts_early=self.work.role is Role.FORWARD,
        )

    def _flash(self, shared: int) -> str:
        """A ``Flash``."""
        problem, work, tiling, mask = self.problem, self.work, self.tiling, self.problem.mask
        if work.itemsize == 4:
            cores = "tf32" if self.target.options.tf32 else "split"
        elif work.device.capability < 80:
            cores = "turing"
        else:
            cores = "warpgroup" if tiling.uses_warpgroups else "warp"
        masking: tuple[object, ...] = ("NoMask", False, False, False)
        if mask:
            has_columns = mask.shape[3] > 1
            starts = (
                mask.alignment,
                *(n * work.mask_itemsize for n in (*mask.broadcast_strides[:3], mask.shape[3])),
            )
            is_aligned = (
                work.mask_has_rows and has_columns and not any(n % ALIGNMENT for n in starts)
            )
            element = dtypes.UINT8 if mask.dtype == np.bool_ else mask.dtype
            masking = (element, work.mask_has_rows, has_columns, is_aligned)
        arithmetic = (
            problem.q.dtype,
            f"Cores::{cores}",
            *work.widths,
            work.drops,
            self.scales_first,
        )
        tiles = (tiling.warps, tiling.step, tiling.blocks, shared)
        return instance("Flash", *arithmetic, *masking, *tiles)


def geometry(problem: AttentionPass, keys: int | Late) -> list[object]:
    """A ``Geometry``."""
    batch, heads, queries, _ = problem.scores_shape
    widths = problem.q.shape[3], problem.v.shape[3]
    sizes = (batch, heads, queries, keys, *widths, divisor(heads // problem.k.shape[1]))
    names = ("q", "k", "v", "mask", "y", "dy")
    strides = [problem.tensors.get(name, problem.q).broadcast_strides[:3] for name in names]
    return [sizes, sight(problem), problem.scale, encoded(problem.rate), strides]
