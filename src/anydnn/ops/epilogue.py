"""The activation that ends a fused op, and the gradients that go with it."""

from collections.abc import Callable
from dataclasses import dataclass

from anydnn.planning.trace import Trace
from anydnn.problems.elementwise import IDENTITY, Activate, ActivateBackward, Activation, Copy
from anydnn.problems.problem import Tensor
from anydnn.problems.reduce import Reduce


@dataclass(frozen=True)
class Epilogue:
    """``y = activation(z)``, where ``z`` is the op's own result plus its bias and residual.

    All tensors here have the caller's axes.
    """

    activation: Activation
    """What the op's problem fuses."""
    output: Tensor
    """What the op's problem writes."""
    whole: Activation
    y: Tensor

    @classmethod
    def start(cls, t: Trace, y: Tensor, activation: Activation) -> "Epilogue":
        """The activation is fused unless a gradient will need its input."""
        if t.wants() and activation.needs_input:
            return cls(IDENTITY, t.saved(y.shape, y.dtype, y.order), activation, y)
        return cls(activation, y, activation, y)

    def finish(self, t: Trace) -> None:
        if self.output is not self.y:
            t.assist(Activate(self.output, None, None, self.y, self.whole))

    def backward(self, t: Trace, dy: Tensor, as_bias: Callable[[Tensor], Tensor]) -> Tensor:
        """Write the gradients of "bias" and "residual", and return that of ``z``.

        `as_bias` gives a bias the rank of `dy`.
        """
        dz = dy
        if self.whole:
            dz = self.y.like()
            t.assist(ActivateBackward(dy, self.output, dz, self.whole))
        if t.wants("bias"):
            t.assist(Reduce(dz, as_bias(t.gradient("bias"))))
        if t.wants("residual"):
            t.assist(Copy(dz, t.gradient("residual")))
        return dz
