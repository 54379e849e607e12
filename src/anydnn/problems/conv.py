"""Convolution's three passes. A transposed convolution is the same three, exchanged.

All are cross-correlations: `flip` is a reversed view of the filter. Filters are shaped
(K, C / groups, *window.size), and a bias is (1, channels, 1, ...).
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from anydnn.arrays.view import Shape
from anydnn.errors import ArgumentError
from anydnn.problems import checks, pad
from anydnn.problems.activation import IDENTITY, Activation
from anydnn.problems.elementwise import Apply
from anydnn.problems.problem import Problem, Tensor
from anydnn.problems.window import Window, padded

Names = tuple[str, str]
"""What errors call the input and the filter: an adjoint is given only the shape of one."""
Roles = tuple[Tensor, Tensor, Tensor]
"""The tensors of a pass that are shaped as the forward pass's x, w and y."""


@dataclass(frozen=True)
class Geometry:
    """What the three passes of one convolution share."""

    window: Window
    groups: int = 1
    padding_mode: str = "zeros"

    @property
    def is_one_tap(self) -> bool:
        """Whether cell i of the result is one matrix times cell i of the input."""
        window = self.window
        return max(*window.size, *window.stride, self.groups) == 1 and not any(window.before)

    @property
    def pads_evenly_with_zeros(self) -> bool:
        return self.padding_mode == "zeros" and all(a == b for a, b in self.window.padding)

    def unpadded(self) -> "Geometry":
        return Geometry(self.window.unpadded(), self.groups)

    def padded_like(self, x: Tensor) -> Tensor:
        return x.staging((*x.shape[:2], *padded(x.shape[2:], self.window.padding)), x.order)


PRODUCT = Geometry(Window((1,), (1,), (1,), ((0, 0),)))
"""Of a matrix product, on tensors whose one spatial axis has the filter's single tap."""


def parse(
    names: Names,
    x: Shape,
    w: Shape,
    stride: Any,
    padding: Any,
    padding_mode: Any,
    dilation: Any,
    groups: Any,
) -> tuple[Geometry, Shape]:
    """The geometry of a convolution of shape `x` with shape `w`, and the shape of its result."""
    groups = _check_filter(names, x, w, groups, transposed=False)
    window = Window.parse(w[2:], x[2:], stride, dilation, padding, full=True)
    mode = pad.parse_mode("padding_mode", padding_mode, x[2:], window.padding)
    shape = (x[0], w[0], *window.fitted(names[1], x[2:]))
    return Geometry(window.within(x[2:]), groups, mode), shape


def parse_transposed(
    names: Names,
    x: Shape,
    w: Shape,
    stride: Any,
    padding: Any,
    output_padding: Any,
    dilation: Any,
    groups: Any,
) -> tuple[Geometry, Shape]:
    """The convolution that leads back to `x` from a transposed one's result, and that shape."""
    groups = _check_filter(names, x, w, groups, transposed=True)
    if 0 in x[2:]:
        raise ArgumentError(
            f"{names[0]} must have one cell or more on each spatial axis; got {x[2:]}"
        )
    strides = checks.integers("stride", stride, len(x) - 2, 1)
    # "same" is the padding of the convolution that takes n * stride cells to n.
    window = Window.parse(w[2:], strides, stride, dilation, padding)
    extras = checks.integers("output_padding", output_padding, len(x) - 2, 0)
    spatial, pairs = [], []
    for n, extent, step, gap, extra, (before, after) in zip(
        x[2:], window.extent, strides, window.dilation, extras, window.padding, strict=True
    ):
        if extra >= max(step, gap):
            raise ArgumentError(
                f"output_padding must be below the stride {strides} or the dilation "
                f"{window.dilation}; got {output_padding!r}"
            )
        reach = max(extent, step) if padding in ("same", "SAME") else extent
        spatial.append((n - 1) * step + reach - before - after + extra)
        pairs.append((before, max(after - extra, 0) if extra >= step else after))
    if min(spatial) < 1:
        raise ArgumentError(
            f"padding {padding!r} leaves a result of size {tuple(spatial)}; use less"
        )
    window = replace(window, padding=tuple(pairs)).within(tuple(spatial))
    return Geometry(window, groups), (x[0], w[1] * groups, *spatial)


def _check_filter(names: Names, x: Shape, w: Shape, groups: Any, transposed: bool) -> int:
    x_name, w_name = names
    count = checks.integer("groups", groups, 1)
    if len(w) != len(x):
        raise ArgumentError(f"{w_name} must have {len(x)} axes, as {x_name} has; got {len(w)}")
    if 0 in w[2:]:
        raise ArgumentError(f"{w_name} must have a tap on each spatial axis; got {w[2:]}")
    if x[1] % count:
        raise ArgumentError(f"groups must divide the {x[1]} channels of {x_name}; got {count}")
    expected = w[0] if transposed else w[1] * count
    if x[1] != expected:
        axes = "(C, K/groups, *kernel)" if transposed else "(K, C/groups, *kernel)"
        raise ArgumentError(
            f"{x_name} has {x[1]} channels but {w_name}, with groups={count}, takes {expected}; "
            f"filters are {axes}, and layout='channels_last' moves axis 1 of both to the end"
        )
    if w[0] % count:
        raise ArgumentError(f"groups must divide the {w[0]} filters of {w_name}; got {count}")
    return count


def _before_epilogue(y: Tensor) -> Tensor:
    """Where a bare convolution leaves its result: in `y` itself, unless that is blended."""
    return y.staging(y.shape, y.order) if y.blend else y


class _Pass(Problem):
    geometry: Geometry

    @property
    def roles(self) -> Roles:
        raise NotImplementedError

    @property
    def products(self) -> int:
        _, w, y = self.roles
        return y.size * math.prod(w.shape[1:])

    @property
    def is_product(self) -> bool:
        """Whether it is one matrix product, with a row for each cell."""
        x, _, y = self.roles
        return self.geometry.is_one_tap and x.shape[2:] == y.shape[2:]


@dataclass(frozen=True)
class Conv(_Pass):
    """``y = activation(x * w + bias + residual)``."""

    x: Tensor
    w: Tensor
    bias: Tensor | None
    residual: Tensor | None
    y: Tensor
    geometry: Geometry
    activation: Activation = IDENTITY

    outputs = ("y",)
    batched = ("x", "residual", "y")

    @property
    def roles(self) -> Roles:
        return self.x, self.w, self.y

    @property
    def has_epilogue(self) -> bool:
        return bool(self.bias or self.residual or self.activation)

    def unfused(self) -> list[Problem] | None:
        if self.has_epilogue and self.geometry.padding_mode == "zeros":
            z = _before_epilogue(self.y)
            bare = Conv(self.x, self.w, None, None, z, self.geometry)
            return [bare, Apply.activation(self.activation, (z, self.bias, self.residual), self.y)]
        return None if self.geometry.pads_evenly_with_zeros else padding_apart(self)


@dataclass(frozen=True)
class ConvBackwardData(_Pass):
    """``dx = activation(adjoint(dy, w) + bias)``; the epilogue serves transposed convolution."""

    dy: Tensor
    w: Tensor
    bias: Tensor | None
    dx: Tensor
    geometry: Geometry
    activation: Activation = IDENTITY

    outputs = ("dx",)
    batched = ("dy", "dx")

    @property
    def roles(self) -> Roles:
        return self.dx, self.w, self.dy

    @property
    def has_epilogue(self) -> bool:
        return bool(self.bias or self.activation)

    def unfused(self) -> list[Problem] | None:
        geometry = self.geometry
        if self.has_epilogue:
            z = _before_epilogue(self.dx)
            bare = ConvBackwardData(self.dy, self.w, None, z, geometry)
            return [bare, Apply.activation(self.activation, (z, self.bias), self.dx)]
        return None if geometry.pads_evenly_with_zeros else padding_apart(self)


@dataclass(frozen=True)
class ConvBackwardFilter(_Pass):
    dy: Tensor
    x: Tensor
    dw: Tensor
    geometry: Geometry

    outputs = ("dw",)
    batched = ("dy", "x")
    has_epilogue = False
    activation = IDENTITY

    @property
    def roles(self) -> Roles:
        return self.x, self.dw, self.dy

    def unfused(self) -> list[Problem] | None:
        return None if self.geometry.pads_evenly_with_zeros else padding_apart(self)


ConvPass = Conv | ConvBackwardData | ConvBackwardFilter


def padding_apart(problem: ConvPass) -> list[Problem]:
    """An unpadded convolution, and a pass for the padding. An adjoint must have no epilogue."""
    geometry, x = problem.geometry, problem.roles[0]
    wide, border = geometry.padded_like(x), (geometry.window.padding, geometry.padding_mode)
    unpadded = replace(problem, geometry=geometry.unpadded())
    if isinstance(unpadded, ConvBackwardData):
        return [replace(unpadded, dx=wide), pad.PadBackward(wide, x, *border)]
    return [pad.Pad(x, wide, *border), replace(unpadded, x=wide)]


@dataclass(frozen=True)
class ConvEpilogue(Problem):
    """``y = activation(z + bias + residual)``, where `z` is a bare convolution in float16.

    A cell of `z` that has overflowed is summed again from `source` and `w`, since the epilogue may
    bring it back into range. `source` is x, or dy if it `is_adjoint`. `y` may be `z` itself.
    """

    source: Tensor
    w: Tensor
    z: Tensor
    bias: Tensor | None
    residual: Tensor | None
    y: Tensor
    geometry: Geometry
    activation: Activation
    is_adjoint: bool

    outputs = ("y",)

    @classmethod
    def of(cls, fused: Conv | ConvBackwardData, z: Tensor) -> "ConvEpilogue":
        """What is left of `fused` once the bare convolution is in `z`."""
        if isinstance(fused, Conv):
            tensors = fused.x, fused.w, z, fused.bias, fused.residual, fused.y
        else:
            tensors = fused.dy, fused.w, z, fused.bias, None, fused.dx
        return cls(*tensors, fused.geometry, fused.activation, not isinstance(fused, Conv))
