"""Activations: on their own, and after another primitive.

They are passes of their own over results that are still in the cache. That measured faster than
fusing a residual, or any relu that keeps NaN, into the kernel of a convolution.
"""

from functools import lru_cache

import numpy as np

from anydnn.arrays import dtypes
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.numpy import elementwise as numpy_elementwise
from anydnn.engines.onednn import threads
from anydnn.engines.onednn.api import Alg, Arg, Prop
from anydnn.engines.onednn.pipeline import Pipeline, kernel, reshaped
from anydnn.engines.onednn.primitives import Binary, Layout, Primitive
from anydnn.errors import UnsupportedError
from anydnn.problems.elementwise import Activate, ActivateBackward, Activation
from anydnn.problems.problem import Tensor

_ALGORITHMS = {
    "leaky_relu": Alg.ELTWISE_RELU,
    "sigmoid": Alg.ELTWISE_LOGISTIC,
    "tanh": Alg.ELTWISE_TANH,
    "swish": Alg.ELTWISE_SWISH,
    "gelu": Alg.ELTWISE_GELU_ERF,
    "gelu_tanh": Alg.ELTWISE_GELU_TANH,
}
"""Its clip loses NaN, and its elu and softplus lose the digits of small results."""
_NUMBER = Tensor.empty((1,), dtypes.FLOAT32)


def finish(
    steps: Pipeline, x: Tensor, residual: Tensor | None, activation: Activation, y: Tensor
) -> None:
    """Add ``y = activation(x + residual)``. With neither, `x` must be `y`."""
    if residual:
        a, b, total = _flat(x, residual, y)
        primitive = Primitive("binary", Alg.BINARY_ADD, *[Layout.of(total)] * 3)
        steps.run(primitive.optimized(), {Arg.SRC: a, Arg.SRC_1: b}, {Arg.DST: total})
        x = y
    if activation:
        require_nan(activation)
        x, y = _flat(x, y)
        zero = steps.filled(_NUMBER.shape) if activation.kind == "relu" else None
        steps.run(_forward(activation, x), {Arg.SRC: x, Arg.SRC_1: zero}, {Arg.DST: y})


@lru_cache
def require_nan(activation: Activation) -> None:
    """Decline unless NaN passes through. oneDNN promises nothing, so each process tries it."""
    values, zero = np.full(67, np.nan, np.float32), np.zeros(1, np.float32)
    with threads.exactly(1):
        primitive = _forward(activation, Tensor.empty(values.shape, dtypes.FLOAT32))
        roles = dict.fromkeys((Arg.SRC, Arg.DST, *primitive.post_operands), values.ctypes.data)
        primitive.execute(
            roles | ({Arg.SRC_1: zero.ctypes.data} if primitive.post_operands else {})
        )
    if not np.isnan(values).all():
        raise UnsupportedError(f"loses NaN in {activation.kind} on this processor")


def _forward(activation: Activation, x: Tensor) -> Primitive:
    layout, kind = Layout.of(x), activation.kind
    if kind == "relu":
        # Of two operands, a maximum keeps only a NaN in the second: max(max(x, 0), x) keeps it.
        operands, again = (layout, Layout.of(_NUMBER), layout), Binary(Alg.BINARY_MAX, x)
        return Primitive("binary", Alg.BINARY_MAX, *operands, then=[again]).optimized()
    if kind not in _ALGORITHMS:
        raise UnsupportedError(f"has no {kind} that is right for every input")
    arguments = Prop.FORWARD_TRAINING, _ALGORITHMS[kind], layout, layout, activation.coef, 0
    return Primitive("eltwise_forward", *arguments).optimized()


def _flat(*tensors: Tensor) -> list[Tensor]:
    """Each with one axis, if they lie alike."""
    first = tensors[0]
    if not all(t.shape == first.shape and t.is_packed(first.order) for t in tensors):
        raise UnsupportedError("needs packed operands of one shape and memory order")
    return [reshaped(t.permute(first.order), t.size) for t in tensors]


@solves(Activate, name="eltwise")
def activate(problem: Activate, target: Target) -> Kernel:
    def fill(steps: Pipeline) -> None:
        if not problem.activation:
            raise UnsupportedError("leaves plain sums to NumPy")
        x = problem.x
        if problem.bias:
            steps.numpy(np.add, x, problem.bias, x := problem.y)
        finish(steps, x, problem.residual, problem.activation, problem.y)

    return kernel(problem, target, fill)


@solves(ActivateBackward, name="eltwise")
def activate_backward(problem: ActivateBackward, target: Target) -> Kernel:
    def fill(steps: Pipeline) -> None:
        activation = problem.activation
        if activation.kind not in ("swish", "gelu", "gelu_tanh"):
            raise UnsupportedError("leaves the slopes that are cheap to NumPy")
        dy, z, dx = _flat(problem.dy, problem.z, problem.dx)
        operands = *[Layout.of(z)] * 3, activation.coef, 0, _forward(activation, z)
        primitive = Primitive("eltwise_backward", _ALGORITHMS[activation.kind], *operands)
        steps.run(primitive.optimized(), {Arg.SRC: z, Arg.DIFF_DST: dy}, {Arg.DIFF_SRC: dx})
        if activation.kind == "gelu_tanh":  # its slope is NaN where the input's square overflows
            exact = numpy_elementwise.backward(problem, target)
            steps.unless(lambda dx: not np.isnan(dx.max()), [dx], exact)

    return kernel(problem, target, fill)
