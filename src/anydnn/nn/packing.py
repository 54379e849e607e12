"""The op that moves many gradients into one flat buffer, or out of it."""

from dataclasses import dataclass
from typing import Any

from anydnn.arrays import dtypes
from anydnn.arrays.view import View
from anydnn.errors import DTypeError
from anydnn.graph.bundles import Bundle, Unpacked
from anydnn.graph.op import op
from anydnn.graph.trace import Trace
from anydnn.problems import checks
from anydnn.problems.elementwise import Copy
from anydnn.problems.problem import Tensor


@dataclass(frozen=True)
class Gradients:
    """An array for each parameter's name, and those parameters' views in the same order."""

    arrays: dict[str, Any]
    parameters: tuple[View, ...]

    def _unpacked(self, _: str) -> Unpacked:
        arrays = {f"the gradient of {name}": array for name, array in self.arrays.items()}
        return Unpacked(arrays, self.parameters, list)


@op(bundles=("gradients",))
def _pack(t: Trace, flat: Tensor, gradients: Bundle, *, reverse: bool) -> None:
    start = 0
    for (name, gradient), like in zip(
        gradients.tensors.items(), gradients.description, strict=True
    ):
        checks.shaped(name, gradient, like.shape, "the parameter's")
        if gradient.dtype not in dtypes.of_gradient(like.dtype):
            allowed = " or ".join(map(str, dtypes.of_gradient(like.dtype)))
            raise DTypeError(f"{name} must have the parameter's {allowed}; got {gradient.dtype}")
        # Row-major whatever the parameter's order, which depends on the rank's device.
        part = t.reading(flat.slice(0, start, start + like.size), like.shape)
        t.assist(Copy(part, gradient) if reverse else Copy(gradient, part))
        start += like.size


@_pack.public
def pack(flat: Any, gradients: Gradients, reverse: bool = False) -> None:
    """Copy the gradients into `flat`, one after another, or out of it."""
