"""The host's side of windows.cuh, and one stage of a filter as the kernels see it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from anydnn.arrays.dtypes import DType
from anydnn.engines.kernels.indexing import index_type
from anydnn.engines.kernels.launches import ByValue, Operand, instance
from anydnn.problems.filter import MOST_HOST_BYTES, NUDGES, Stage
from anydnn.problems.pad import period_of
from anydnn.problems.problem import Tensor

_FEW_BYTES = 512
"""Of weights on the host. The parameters of most launches stay this short."""


class Axis(NamedTuple):
    inputs: int = 1
    outputs: int = 1
    taps: int = 1
    before: int = 0
    mode: str = "zeros"
    x_stride: int = 0
    y_stride: int = 0
    w_stride: int = 0

    @property
    def is_filtered(self) -> bool:
        return self.taps > 1 or self.before > 0 or self.inputs != self.outputs

    @property
    def has_own_weights(self) -> bool:
        """Whether each cell along it has, so that a tile can have only one."""
        return self.w_stride != 0 and not self.is_filtered

    def encoded(self) -> list[int]:
        fixed = {"zeros": 0, "replicate": -1}
        period = fixed[self.mode] if self.mode in fixed else period_of(self.inputs, self.mode)
        mirror = period - (self.mode == "symmetric")
        return [*self[:4], period, mirror, self.x_stride, self.y_stride]


@dataclass(frozen=True)
class Pass:
    """One stage, from `x` to `y`. For stencil.cu, `w` may vary along unfiltered axes."""

    x: Tensor
    w: Tensor | None
    y: Tensor
    stage: Stage
    cval: complex
    arithmetic: DType
    nonzeros: int | None = None
    divides: bool = True
    """Whether a mean is one, and not just the sum."""
    skips_zeros: bool = True

    @property
    def kind(self) -> str:
        return f"Reduction::{self.stage.kind}"

    @property
    def filtered(self) -> list[int]:
        return self.stage.axes(self.x, self.y)

    def axis(self, a: int) -> Axis:
        (_, size, before, mode), x, y = self.stage, self.x, self.y
        strides = (
            x.strides[a],
            y.strides[a],
            self.w.strides[a] if self.w and self.w.shape[a] > 1 else 0,
        )
        return Axis(x.shape[a], y.shape[a], size[a], before[a], mode, *strides)

    def index_type(self, *others: Tensor | None) -> str:
        """Places go past the ends by a window, a period and a tile."""
        reach = 4 * max(*self.x.shape, *self.y.shape, *self.stage.size)
        return index_type(self.x, self.y, *others, reach=reach)

    def constant(self) -> bytes:
        with np.errstate(over="ignore"):
            return np.array(self.cval).astype(self.arithmetic).tobytes()

    def finish(self) -> list[float]:
        nudge = NUDGES.get(self.arithmetic.name, (0.0, 0.0))
        return [float(self.stage.taps if self.divides else 1), *nudge]

    def weights(self) -> tuple[str, Operand]:
        """Their type, and the operand."""
        w = self.w
        if w is None:
            return "Uniform", None
        if not w.on_host:
            return instance("InMemory", w.dtype), w
        size = _FEW_BYTES if self.has_few_weights else MOST_HOST_BYTES
        return instance("ByValue", w.dtype, size // w.dtype.itemsize), ByValue(w, size)

    @property
    def has_few_weights(self) -> bool:
        return not self.w or self.w.span * self.w.dtype.itemsize <= _FEW_BYTES

    def taps(self, axes: list[Axis]) -> list[int]:
        """A ``Taps`` for a window with these three axes."""
        w = self.w
        first = -w.extent[0] // w.dtype.itemsize if w and w.on_host else 0
        return [first, *(axis.w_stride for axis in axes)]
