"""A layer or RMS norm together with the matrix product that reads its result."""

from dataclasses import dataclass

from anydnn.problems.activation import Activation
from anydnn.problems.conv import Conv, ConvBackwardData, Geometry
from anydnn.problems.norm import Formula, Normalize
from anydnn.problems.problem import Problem, Tensor


@dataclass(frozen=True)
class NormProduct(Problem):
    """`norm` along the last axis, and then `product`.

    The outputs share no memory with other tensors, except that `y` may be `residual`.
    """

    x: Tensor
    scale: Tensor | None
    shift: Tensor | None
    normalized: Tensor
    w: Tensor
    bias: Tensor | None
    residual: Tensor | None
    y: Tensor
    formula: Formula
    geometry: Geometry
    activation: Activation

    outputs = ("normalized", "y")

    @classmethod
    def of(cls, norm: Normalize, product: Conv | ConvBackwardData) -> "NormProduct":
        if isinstance(product, Conv):
            rest = product.w, product.bias, product.residual, product.y
        else:
            rest = product.w.moveaxis(0, 1), product.bias, None, product.dx
        first = norm.x, norm.scale, norm.bias, norm.y
        return cls(*first, *rest, norm.formula, product.geometry, product.activation)

    @property
    def norm(self) -> Normalize:
        x, y = self.x, self.normalized
        return Normalize(x=x, formula=self.formula, scale=self.scale, bias=self.shift, y=y)

    @property
    def source(self) -> Tensor:
        """`normalized`, as the product reads it."""
        found = self.normalized.reshape((self.y.shape[0], *self.w.shape[1:]))
        assert found
        return found

    @property
    def product(self) -> Conv:
        added = self.bias, self.residual
        return Conv(self.source, self.w, *added, self.y, self.geometry, self.activation)
