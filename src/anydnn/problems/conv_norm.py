"""A convolution and the batch norm of its result, which a GPU runs faster together."""

from dataclasses import dataclass, fields

from anydnn.problems.conv import Conv, Geometry
from anydnn.problems.norm import Normalize
from anydnn.problems.problem import Tensor


@dataclass(frozen=True, kw_only=True)
class ConvAndNormalize(Normalize):
    """``x = source * w + offset`` is written, and then normalised with a group for each channel."""

    source: Tensor
    w: Tensor
    offset: Tensor | None
    geometry: Geometry

    outputs = ("x", *Normalize.outputs)  # type: ignore[assignment]

    @classmethod
    def of(cls, conv: Conv, norm: Normalize) -> "ConvAndNormalize":
        given = {field.name: getattr(norm, field.name) for field in fields(norm)}
        return cls(**given, source=conv.x, w=conv.w, offset=conv.bias, geometry=conv.geometry)

    @property
    def conv(self) -> Conv:
        return Conv(self.source, self.w, self.offset, None, self.x, self.geometry)
