"""Activations: on their own, and as the last steps of another primitive."""

from functools import lru_cache

import numpy as np

from anydnn.arrays import dtypes
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.onednn import threads
from anydnn.engines.onednn.api import Alg, Arg, Prop
from anydnn.engines.onednn.pipeline import Pipeline, kernel, reshaped
from anydnn.engines.onednn.primitives import Eltwise, Layout, Primitive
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

# Its relu turns NaN into 0. An elu of height 0 does not, and adding 0 then turns -0 into 0.
_RELU = (Eltwise(Alg.ELTWISE_ELU, 0.0), Eltwise(Alg.ELTWISE_LINEAR, 1.0, 0.0))


def eltwise(activation: Activation) -> tuple[Eltwise, ...]:
    """The steps that compute `activation`, NaN included."""
    kind = activation.kind
    if not activation:
        return ()
    if kind != "relu" and kind not in _ALGORITHMS:
        raise UnsupportedError(f"has no {kind} that is right for every input")
    steps = _RELU if kind == "relu" else (Eltwise(_ALGORITHMS[kind], activation.coef),)
    if not all(map(_keeps_nan, steps)):
        raise UnsupportedError(f"loses NaN in {kind} on this processor")
    return steps


@lru_cache
def _keeps_nan(step: Eltwise) -> bool:
    """oneDNN promises nothing about NaN, so each version is asked on each processor."""
    values = np.full(67, np.nan, np.float32)
    layout = Layout.of(Tensor.empty(values.shape, dtypes.FLOAT32))
    with threads.exactly(1):
        _forward(step, layout).execute(dict.fromkeys((Arg.SRC, Arg.DST), values.ctypes.data))
    return bool(np.isnan(values).all())


def _forward(step: Eltwise, layout: Layout) -> Primitive:
    algorithm, *parameters = step
    return Primitive(
        "eltwise_forward", Prop.FORWARD_TRAINING, algorithm, layout, layout, *parameters
    )


def _rows(*tensors: Tensor) -> list[Tensor]:
    """Each as one row, if they lie alike."""
    first = tensors[0]
    if not all(t.shape == first.shape and t.is_packed(first.order) for t in tensors):
        raise UnsupportedError("needs packed operands of one shape and memory order")
    return [reshaped(t.permute(first.order), t.size) for t in tensors]


def _smooth(activation: Activation) -> Eltwise:
    """NumPy is as fast on the others."""
    if activation.kind in ("identity", "relu", "leaky_relu"):
        raise UnsupportedError(f"leaves {activation.kind} on its own to NumPy")
    (step,) = eltwise(activation)
    return step


@solves(Activate, name="eltwise")
def activate(problem: Activate, target: Target) -> Kernel:
    def fill(steps: Pipeline) -> None:
        step = _smooth(problem.activation)
        x, y = _rows(problem.x, problem.y)
        if problem.residual:
            raise UnsupportedError("adds a residual only in a convolution")
        if problem.bias:
            steps.numpy(np.add, problem.x, problem.bias, problem.y)
            x = y
        steps.run(_forward(step, Layout.of(x)).optimized(), {Arg.SRC: x}, {Arg.DST: y})

    return kernel(problem, target, fill)


@solves(ActivateBackward, name="eltwise")
def activate_backward(problem: ActivateBackward, target: Target) -> Kernel:
    def fill(steps: Pipeline) -> None:
        algorithm, *parameters = step = _smooth(problem.activation)
        if not problem.activation.needs_input:
            raise UnsupportedError("leaves slopes that follow from the result to NumPy")
        dy, z, dx = _rows(problem.dy, problem.z, problem.dx)
        layout = Layout.of(z)
        hint = _forward(step, layout)
        primitive = Primitive("eltwise_backward", algorithm, *[layout] * 3, *parameters, hint)
        steps.run(primitive.optimized(), {Arg.SRC: z, Arg.DIFF_DST: dy}, {Arg.DIFF_SRC: dx})

    return kernel(problem, target, fill)
