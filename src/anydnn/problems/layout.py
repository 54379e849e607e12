"""Where the caller keeps the channel axis."""

from dataclasses import dataclass

from anydnn.arrays.view import Shape
from anydnn.errors import ArgumentError
from anydnn.problems import checks
from anydnn.problems.problem import Tensor

_PLAIN = "To filter a plain image or signal, with no batch or channel axis, use anydnn.ndimage"


@dataclass(frozen=True)
class Layout:
    """Translates between the caller's axes and the (N, C, *spatial) of problems."""

    channels_last: bool

    @classmethod
    def parse(cls, layout: object) -> "Layout":
        name = checks.choice("layout", layout, ("channels_first", "channels_last"))
        return cls(name == "channels_last")

    def __call__(self, tensor: Tensor) -> Tensor:
        """The caller's tensor with its channels on axis 1."""
        return tensor.moveaxis(-1, 1) if self.channels_last else tensor

    def inner(self, name: str, shape: Shape, fewest_spatial: int = 1) -> Shape:
        """The caller's shape with its channels on axis 1, once its rank is checked."""
        if not fewest_spatial <= len(shape) - 2 <= 3:
            axes = "(N, *spatial, C)" if self.channels_last else "(N, C, *spatial)"
            hint = f". {_PLAIN}" if len(shape) < 3 else ""
            raise ArgumentError(
                f"{name} must have shape {axes}, with {fewest_spatial} to 3 spatial axes; "
                f"got {shape}{hint}"
            )
        return (shape[0], shape[-1], *shape[1:-1]) if self.channels_last else shape

    def outer(self, shape: Shape) -> Shape:
        """A problem's shape as the caller sees it."""
        return (shape[0], *shape[2:], shape[1]) if self.channels_last else shape

    def per_channel(self, vector: Tensor, ndim: int) -> Tensor:
        """A tensor of shape (C,) with `ndim` axes, to broadcast against the caller's tensors."""
        if self.channels_last:
            return vector.unsqueeze(0, ndim - 1)
        return vector.unsqueeze(1, ndim - 2).unsqueeze(0)
