"""The activation that ends a fused op, and the gradients that go with it."""

from collections.abc import Callable
from dataclasses import dataclass

from anydnn.arrays import dtypes
from anydnn.errors import DTypeError
from anydnn.graph.trace import Trace
from anydnn.problems.activation import IDENTITY, Activation
from anydnn.problems.elementwise import Apply, Copy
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
        if activation and y.dtype.kind == "c":
            raise DTypeError(f"activation is for real numbers; the result has dtype {y.dtype}")
        if not (t.wants() and activation.needs_input):
            return cls(activation, y, activation, y)
        z = y.staging(y.shape, y.order)
        if z.dtype == dtypes.FLOAT16 and activation.kind == "leaky_relu":
            # It brings back an input that overflows float16. Its slope needs only the sign.
            if activation.coef >= 0:
                return cls(activation, t.keep(z), activation, y)
            z = z.widened()
        return cls(IDENTITY, t.keep(z), activation, y)

    def finish(self, t: Trace) -> None:
        if self.output is not self.y:
            rest = IDENTITY if self.activation else self.whole
            t.assist(Apply.activation(rest, (self.output,), self.y))

    def backward(self, t: Trace, dy: Tensor, as_bias: Callable[[Tensor], Tensor]) -> Tensor:
        """Write the gradients of "bias" and "residual", and return that of ``z``.

        `as_bias` gives a bias the rank of `dy`.
        """
        dz = dy
        if self.whole:
            dz = self.y.like()
            t.assist(Apply.slope(self.whole, dy, self.output, dz))
        if t.wants("bias"):
            t.assist(Reduce(dz, as_bias(t.gradient("bias"))))
        if t.wants("residual"):
            t.assist(Copy(dz, t.gradient("residual")))
        return dz
