"""The host's side of stretch.cuh."""

from typing import NamedTuple

from anydnn.arrays import dtypes
from anydnn.engines.kernels.indexing import divisor, index_type
from anydnn.engines.kernels.launches import instance
from anydnn.problems.problem import Tensor
from anydnn.problems.resize import Stretch, Weighting


class Pass(NamedTuple):
    """The work of one launch: a resize or its gradient, along some or all of the axes."""

    source: Tensor
    result: Tensor
    stretches: tuple[Stretch, ...]
    weighting: Weighting
    is_gradient: bool

    @property
    def terms(self) -> list[int]:
        """The most that a cell sums, along each spatial axis."""
        return [(s.transposed() if self.is_gradient else s).most_terms for s in self.stretches]

    @property
    def resized(self) -> list[int]:
        """The tensors' axes that are not just kept, outermost first."""
        return [a for a in self.result.order if a > 1 and not self.stretches[a - 2].is_kept]

    @property
    def weight_dtype(self) -> dtypes.DType:
        return dtypes.FLOAT64 if self.source.dtype == dtypes.FLOAT64 else dtypes.FLOAT32

    @property
    def stretch_type(self) -> str:
        long, by = ("int64", "LongDivisor") if self._is_long else ("int", "Divisor")
        weighting = f"Weighting::{self.weighting}"
        return instance("Stretch", weighting, self.is_gradient, self.weight_dtype, long, by)

    def encoded(self, axis: int) -> tuple[object, ...]:
        """The ``Stretch`` of one of the tensors' axes."""
        s, bits = self.stretches[axis - 2], 64 if self._is_long else 32
        divisors = divisor(s.step, bits), divisor(s.unit, bits)
        return s.inputs, s.outputs, s.start, s.radius, s.width, divisors, 1 / s.width

    @property
    def _is_long(self) -> bool:
        return index_type(self.result, reach=max(s.reach for s in self.stretches)) != "int"
