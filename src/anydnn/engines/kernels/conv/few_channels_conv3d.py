"""Convolution's three passes as one forward convolution with three spatial axes."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter, ConvPass
from anydnn.problems.problem import Tensor


class Axis(NamedTuple):
    """Output o and tap k meet input ``(o * stride + k * dilation - before) / spread``, if whole."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    spread: int = 1
    before: int = 0

    def transposed(self) -> "Axis":
        """From the outputs back to the inputs, for a reversed filter."""
        before = (self.taps - 1) * self.dilation - self.before
        return Axis(self.taps, self.spread, self.dilation, self.stride, before)


@dataclass(frozen=True)
class Conv3d:
    """``y = x * w``. For the gradient of the input, `x` is dy and `y` is dx."""

    x: Tensor
    w: Tensor
    """Shaped (groups, outputs, inputs, *taps)."""
    y: Tensor
    residual: Tensor | None
    axes: tuple[Axis, ...]
    """Those with one cell and one tap come first."""
    rank: int
    """The number of the others."""
    makes_filter: bool

    @classmethod
    def of(cls, problem: ConvPass) -> "Conv3d":
        (x, w, y), window = problem.roles, problem.geometry.window
        steps = zip(window.size, window.stride, window.dilation, window.before, strict=True)
        axes = {
            a: Axis(taps, stride, dilation if taps > 1 else 1, 1, before)
            for a, (taps, stride, dilation, before) in enumerate(steps, 2)
            if before or max(x.shape[a], y.shape[a], taps) > 1
        }
        units = 3 - len(axes)

        def volume(tensor: Tensor) -> Tensor:
            return tensor.permute((0, 1, *axes)).unsqueeze(2, units)

        conv = cls(
            volume(x),
            split(volume(w), 0, w.shape[0] // problem.geometry.groups),
            volume(y),
            volume(problem.residual) if isinstance(problem, Conv) and problem.residual else None,
            (*[Axis()] * units, *axes.values()),
            len(axes),
            isinstance(problem, ConvBackwardFilter),
        )
        return (conv._transposed() if isinstance(problem, ConvBackwardData) else conv)._merged()

    def _merged(self) -> "Conv3d":
        """Two interleaved channels, as complex numbers are, as one that can be read in packs."""
        x, w, row = self.x, self.w, self.axes[2]
        are_pairs = x.shape[1] == self.inputs == 2 and (x.strides[1], x.strides[4]) == (1, 2)
        if not (are_pairs and w.strides[5] == 2 * w.strides[2] and row[1:4] == (1, 1, 1)):
            return self
        merged_x = x.moveaxis(1, -1).reshape((x.shape[0], 1, *x.shape[2:4], 2 * x.shape[4]))
        merged_w = w.moveaxis(2, -1).reshape((*w.shape[:2], 1, *w.shape[3:5], 2 * w.shape[5]))
        assert merged_x
        assert merged_w
        axes = (*self.axes[:2], Axis(2 * row.taps, 2, before=2 * row.before))
        return replace(self, x=merged_x, w=merged_w, axes=axes)

    def _transposed(self) -> "Conv3d":
        w = self.w.moveaxis(1, 2).flip((3, 4, 5))
        return replace(self, x=self.y, w=w, y=self.x, axes=tuple(map(Axis.transposed, self.axes)))

    @property
    def outputs(self) -> int:
        """The channels of `y` in a group."""
        return self.w.shape[1]

    @property
    def inputs(self) -> int:
        return self.w.shape[2]

    @property
    def taps(self) -> int:
        return math.prod(self.w.shape[3:])

    @property
    def step(self) -> int:
        """The convolution's longest stride."""
        return max(axis.stride * axis.spread for axis in self.axes)

    @property
    def spread(self) -> int:
        return math.prod(axis.spread for axis in self.axes)

    @property
    def channels_last(self) -> bool:
        return self.y.shape[1] > 1 and abs(self.y.strides[1]) == 1

    @property
    def is_depthwise(self) -> bool:
        return self.outputs == self.inputs == 1


def split(tensor: Tensor, axis: int, size: int) -> Tensor:
    """With `axis` cut into pieces of `size`."""
    shape, strides = list(tensor.shape), list(tensor.strides)
    shape[axis : axis + 1] = shape[axis] // size, size
    strides.insert(axis, strides[axis] * size)
    return replace(tensor, shape=tuple(shape), strides=tuple(strides))
