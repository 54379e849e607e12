"""Matrix products with a few rows, such as `dense` on one token, on few_rows.cu."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from anydnn.arrays import dtypes
from anydnn.arrays.operands import ALIGNMENT
from anydnn.cuda.device import Device
from anydnn.engines.engine import Candidate, Rank, Target, offers
from anydnn.engines.kernels.expression import kind
from anydnn.engines.kernels.indexing import width_along
from anydnn.engines.kernels.launches import BLOCK, Launch, assemble, blocks, instance, ints
from anydnn.engines.kernels.teams import power_of_two
from anydnn.errors import UnsupportedError
from anydnn.problems.activation import Activation
from anydnn.problems.conv import Conv, ConvBackwardData
from anydnn.problems.problem import Tensor

_MOST_ROWS = 8
_MOST_INDEX = 1 << 30
_RESIDENT = 4
"""The blocks that a multiprocessor holds together."""
_SECTOR = 32
_ROUND = 1024
"""The terms that a block of tiles loads at a time."""
_LONG_SUM = 8192
"""The terms beyond which it matters that most multiprocessors have work."""
_LEAST_WEIGHTS = 1 << 13
"""For fewer, it is not worth compiling a kernel."""


@dataclass(frozen=True)
class FewRows:
    """``y = activation(x @ w + bias + residual)``, all of them matrices, as the kernel cuts it."""

    x: Tensor
    w: Tensor
    bias: Tensor | None
    residual: Tensor | None
    y: Tensor
    activation: Activation
    device: Device

    @classmethod
    def of(cls, problem: Conv | ConvBackwardData, device: Device) -> "FewRows":
        """A matrix times one column is taken as its transpose."""
        source, w, *_, out = problem.tensors.values()
        if math.prod(out.shape[2:]) > 1 or w.dtype not in dtypes.FLOATS:
            raise UnsupportedError("is for real matrices, not images")
        added = problem.bias, problem.residual if isinstance(problem, Conv) else None
        bias, residual = (t and t.broadcast(out.shape).permute((0, 1)) for t in added)
        x, y = source.permute((0, 1)), out.permute((0, 1))
        w = w.permute((1, 0) if isinstance(problem, Conv) else (0, 1))
        if y.shape[1] == 1 < y.shape[0]:
            x, w, y = (t.permute((1, 0)) for t in (w, x, y))
            bias, residual = (t and t.permute((1, 0)) for t in (bias, residual))
        if y.shape[0] > _MOST_ROWS:
            raise UnsupportedError(f"is for up to {_MOST_ROWS} rows")
        spans = (t.span for t in (x, bias, residual, y) if t)
        if max(*spans, *map(abs, w.strides)) >= _MOST_INDEX:
            raise UnsupportedError("has 32-bit strides")
        if (1 not in w.strides and min(w.shape) > 1) or (x.strides[1] != 1 and x.shape[1] > 1):
            raise UnsupportedError("needs packed rows, or for the weights packed columns")
        return cls(x, w, bias, residual, y, problem.activation, device)

    @property
    def rows(self) -> int:
        return power_of_two(self.y.shape[0])

    @cached_property
    def way(self) -> str:
        (terms, columns), (term_stride, column_stride) = self.w.shape, self.w.strides
        if (term_stride != 1 or terms == 1) and (column_stride == 1 or columns == 1):
            return "across"
        has_cores = self.w.dtype.itemsize == 2 and self.device.capability >= 80
        # A block of tiles has 8 columns or more, so a long sum leaves few blocks with many rounds.
        is_narrow = self.rows == 1 and terms > _ROUND and columns < 8 * self.device.multiprocessors
        return "tiles" if has_cores and self._terms_in_a_pack == 8 and not is_narrow else "along"

    @property
    def _terms_in_a_pack(self) -> int:
        return width_along([self.w, self.x.permute((1, 0))], 0)

    @cached_property
    def width(self) -> int:
        return width_along([self.w], 1) if self.way == "across" else self._terms_in_a_pack

    @cached_property
    def lanes(self) -> int:
        (terms, columns), itemsize = self.w.shape, self.w.dtype.itemsize
        if self.way == "across":
            # A block reads a run of each row of w: at least a sector, and more while blocks abound.
            run = power_of_two(columns * itemsize // self.device.multiprocessors + 1) // 2
            return BLOCK // min(min(max(run, _SECTOR), 256) // (self.width * itemsize), 32)
        wanted = max(power_of_two(blocks(terms // self.width, 4)), 4)
        spread = BLOCK * _RESIDENT * self.device.multiprocessors // columns
        return min(wanted, 32 if self.way == "tiles" else min(max(power_of_two(spread), 32), BLOCK))

    @cached_property
    def unroll(self) -> int:
        steps = blocks(self.w.shape[0], self.lanes * (1 if self.way == "across" else self.width))
        is_sparse = self.grid[0] <= self.device.multiprocessors  # so registers abound
        is_thin = self.way == "across" or self.width * self.w.dtype.itemsize < 8
        most = 8 if is_sparse or is_thin else 4
        return blocks(steps, blocks(steps, most))

    @cached_property
    def columns(self) -> int:
        """Of a thread. They share its loads of x."""
        if self.way == "across":
            return self.width
        return 2 if self.w.shape[1] * self.lanes >= 2 * BLOCK * self.device.multiprocessors else 1

    @property
    def grid(self) -> tuple[int]:
        return (blocks(self.w.shape[1], BLOCK // self.lanes * self.columns),)

    @property
    def first_wave(self) -> int:
        return _RESIDENT * self.device.multiprocessors

    @property
    def is_fastest(self) -> bool:
        """No two blocks share a sum, so long sums into few columns leave most of the GPU idle."""
        (terms, columns), itemsize = self.w.shape, self.w.dtype.itemsize
        is_spread = 2 * columns * itemsize > _SECTOR * self.device.multiprocessors
        if self.w.size < _LEAST_WEIGHTS or not (is_spread or terms <= _LONG_SUM):
            return False
        if self.way == "across" and self.width * itemsize < ALIGNMENT and terms > _LONG_SUM // 4:
            return False  # a block's run of each row then straddles sectors
        if self.way == "tiles" or itemsize > 2:
            return self.rows <= (4 if self.way == "across" else _MOST_ROWS)
        # The vendor's kernels have tensor cores for these, and share long sums among blocks.
        if self.way == "along":
            return self.rows <= 2
        is_short = terms <= _LONG_SUM or bool(self.activation or self.residual)
        return self.rows == 1 and self.width * itemsize == ALIGNMENT and is_short

    @property
    def type(self) -> str:
        cut = f"Way::{self.way}", self.width, self.rows, self.columns, self.lanes, self.unroll
        ending = kind(self.activation), self.y.blend
        return instance("FewRows", self.w.dtype, self.y.dtype, *cut, *ending)

    @property
    def pointers(self) -> list[Tensor | None]:
        return [self.w, self.bias, self.residual, self.y]

    @property
    def sizes(self) -> list[object]:
        steps = self.w.strides[self.way != "across"], self.x.strides[0]
        ends = (n for t in (self.bias, self.residual, self.y) for n in (t.strides if t else (0, 0)))
        numbers = *self.x.shape, self.y.shape[1], self.first_wave, *steps, *ends
        return [self.activation.coef, ints(*numbers)]


@offers(
    Conv, ConvBackwardData, rank=Rank.FIRST, blends=True, mixes=True, leads=True, sees_forms=False
)
def _few_rows(problem: Conv | ConvBackwardData, target: Target) -> Iterator[Candidate]:
    if not problem.is_product:
        return
    product = FewRows.of(problem, target.device)
    launch = Launch(
        "conv/few_rows.few_rows",
        (product.x.dtype, product.type),
        (product.x, product.pointers),
        (product.sizes,),
        product.grid,
        starts_early=True,
    )
    rank = Rank.FIRST if product.is_fastest else Rank.SECOND
    yield Candidate("few_rows", partial(assemble, problem, target, launch), rank)
