"""Activations: on their own, and after another primitive.

They are passes of their own over results that are still in the cache. That measured faster than
fusing a residual, or any relu that keeps NaN, into the kernel of a convolution.
"""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.view import View
from anydnn.engines.engine import Call, Kernel, Target, solves
from anydnn.engines.numpy import elementwise as numpy_elementwise
from anydnn.engines.numpy.activations import activate as numpy_activate
from anydnn.engines.numpy.tiles import Grid
from anydnn.engines.onednn import threads
from anydnn.engines.onednn.api import Alg, Arg, Prop
from anydnn.engines.onednn.pipeline import Pipeline, kernel, reshaped
from anydnn.engines.onednn.primitives import Binary, Eltwise, Layout, Primitive
from anydnn.errors import UnsupportedError
from anydnn.problems import expression
from anydnn.problems.activation import Activation
from anydnn.problems.elementwise import Apply
from anydnn.problems.problem import Tensor

_ALGORITHMS = {
    "leaky_relu": Alg.ELTWISE_RELU,
    "sigmoid": Alg.ELTWISE_LOGISTIC,
    "tanh": Alg.ELTWISE_TANH,
    "swish": Alg.ELTWISE_SWISH,
    "gelu": Alg.ELTWISE_GELU_ERF,
    "gelu_tanh": Alg.ELTWISE_GELU_TANH,
    "hardswish": Alg.ELTWISE_HARDSWISH,
}
"""Its clip and hardsigmoid lose NaN, and its elu, softplus and mish the digits of small results."""
_GATED = ("swish", "gelu", "gelu_tanh", "hardswish")
"""These multiply x by a gate that falls to 0, so -inf is first raised to a finite number."""
_MAX, _HUGE = float(np.finfo(np.float32).max), 1e37
_EXTREMES = (np.nan, -np.inf, -_MAX, -_HUGE, -1e20, 1e20, _HUGE)
_LARGEST = (_MAX, np.inf)
"""With AVX-512, gelu overflows on these."""


def finish(
    steps: Pipeline, x: Tensor, residual: Tensor | None, activation: Activation, y: Tensor
) -> None:
    """Add ``y = activation(x + residual)``. With neither, `x` must be `y`."""
    if residual:
        a, b, total = _flat(x, residual, y)
        primitive = Primitive("binary", Alg.BINARY_ADD, *[Layout.of(total)] * 3)
        steps.run(primitive.optimized(), {Arg.SRC: a, Arg.SRC_1: b}, {Arg.DST: total})
        x = y
    if not activation:
        return
    x, y = _flat(x, y)
    require_extremes(activation)
    if _is_right_on(activation, _LARGEST):
        _activate(steps, activation, x, y)
    else:
        with steps.otherwise(partial(_activate_if_huge, activation), x, y):
            _activate(steps, activation, x, y)


def slope(steps: Pipeline, activation: Activation, dy: Tensor, z: Tensor, dz: Tensor) -> None:
    """Add ``dz = dy * activation'(z)``. It is NaN at an infinity, and where a step overflows."""
    if activation.kind not in (*_GATED, "leaky_relu"):
        raise UnsupportedError(f"has no slope of {activation.kind}")
    dy, z, dz = _flat(dy, z, dz)
    algorithm, *constants = _step(activation)
    operands = *[Layout.of(z)] * 3, *constants, _eltwise(activation, z)
    primitive = Primitive("eltwise_backward", algorithm, *operands)
    steps.run(primitive.optimized(), {Arg.SRC: z, Arg.DIFF_DST: dy}, {Arg.DIFF_SRC: dz})


def require_extremes(activation: Activation) -> None:
    """Decline unless it is right on NaN and far from 0. oneDNN promises nothing there."""
    if not _is_right_on(activation, _EXTREMES):
        raise UnsupportedError(f"gets {activation.kind} of NaN or an infinity wrong here")


@lru_cache
def _is_right_on(activation: Activation, values: tuple[float, ...]) -> bool:
    """Tried in each process, since the code depends on the version and on the processor."""
    x = np.resize(np.array(values, np.float32), 67)
    tensor, y = Tensor.empty(x.shape, dtypes.FLOAT32), np.empty_like(x)
    problem = Apply.activation(activation, (tensor,), tensor.like())
    with threads.exactly(1), np.errstate(all="ignore"):
        _activate(steps := Pipeline(problem), activation, tensor, *problem.ys)
        steps.close()
        workspace = np.empty(steps.size, np.uint8)
        steps.launch([a.ctypes.data for a in (x, y, workspace)], Call(0, 1, 0))
        return np.allclose(y, numpy_activate(activation, x), equal_nan=True)


def _activate_if_huge(activation: Activation, x: np.ndarray, y: np.ndarray) -> bool:
    if x.max() <= _HUGE:
        return False
    for box in Grid.over(View(x.shape, (1,), dtypes.FLOAT32)):
        y[box] = numpy_activate(activation, x[box])
    return True


def _activate(steps: Pipeline, activation: Activation, x: Tensor, y: Tensor) -> None:
    kind = activation.kind
    if kind != "relu" and kind not in _ALGORITHMS:
        raise UnsupportedError(f"has no {kind} that is right for every input")
    if kind != "relu" and kind not in _GATED:
        steps.run(_eltwise(activation, x).optimized(), {Arg.SRC: x}, {Arg.DST: y})
        return
    # Of two operands, a maximum keeps only a NaN in the second: max(max(x, floor), x) keeps it.
    then: list[Binary | Eltwise] = [Binary(Alg.BINARY_MAX, x)]
    if kind in _GATED:
        then.append(_step(activation))
    floor = steps.filled((1,), -_MAX if kind in _GATED else 0)
    primitive = Primitive("binary", Alg.BINARY_MAX, *map(Layout.of, (x, floor, y)), then=then)
    steps.run(primitive.optimized(), {Arg.SRC: x, Arg.SRC_1: floor}, {Arg.DST: y})


def _step(activation: Activation) -> Eltwise:
    """Its hardswish is ``x * clip(alpha * x + beta, 0, 1)``."""
    constants = (1 / 6, 0.5) if activation.kind == "hardswish" else (activation.coef, 0)
    return Eltwise(_ALGORITHMS[activation.kind], *constants)


def _eltwise(activation: Activation, x: Tensor) -> Primitive:
    (algorithm, *constants), layout = _step(activation), Layout.of(x)
    arguments = Prop.FORWARD_TRAINING, algorithm, layout, layout, *constants
    return Primitive("eltwise_forward", *arguments)


def _flat(*tensors: Tensor) -> list[Tensor]:
    """Each with one axis, if they lie alike."""
    first = tensors[0]
    if not all(t.shape == first.shape and t.is_packed(first.order) for t in tensors):
        raise UnsupportedError("needs packed operands of one shape and memory order")
    return [reshaped(t.permute(first.order), t.size) for t in tensors]


@solves(Apply, name="eltwise")
def apply(problem: Apply, target: Target) -> Kernel:
    """Takes what `Apply.activation` and `Apply.slope` state."""
    inputs, y, root = problem.inputs, problem.ys[0], problem.expressions[0]
    if all(t.dtype.kind != "b" and not t.on_host for t in problem.tensors.values()):
        match root.function if isinstance(root, expression.Call) else None, inputs:
            case Activation() as activation, [_] | [_, _] | [_, _, _]:
                if problem == Apply.activation(activation, inputs, y):
                    return _forward(problem, target, activation)
            case expression.Slope(activation), [dy, z]:
                if problem == Apply.slope(activation, dy, z, y):
                    return _backward(problem, target, activation)
    raise UnsupportedError("leaves all but a lone activation or its slope to NumPy")


def _forward(problem: Apply, target: Target, activation: Activation) -> Kernel:
    (x, *addends), (y,) = problem.inputs, problem.ys
    has_residual = len(addends) == 2 or (addends and addends[0].shape == y.shape)
    residual = addends.pop() if has_residual else None

    def fill(steps: Pipeline) -> None:
        for bias in addends:
            steps.numpy(np.add, x, bias, y)
        finish(steps, y if addends else x, residual, activation, y)

    fast = kernel(problem, target, fill)
    if residual is None:
        return fast
    return _unless_in_place(fast, numpy_elementwise.apply(problem, target), 1, len(problem.inputs))


def _backward(problem: Apply, target: Target, activation: Activation) -> Kernel:
    if activation.kind not in _GATED:
        raise UnsupportedError("leaves the slopes that are cheap to NumPy")
    if activation.kind == "hardswish":
        raise UnsupportedError("gives the number just below 3 the slope of those above it")
    exact = numpy_elementwise.apply(problem, target)

    def fill(steps: Pipeline) -> None:
        dy, z, dx = problem.tensors.values()
        slope(steps, activation, dy, z, dx)
        steps.unless(lambda dx: not np.isnan(dx.max()), [dx], exact)

    return _unless_in_place(kernel(problem, target, fill), exact, 0, 2)


def _unless_in_place(fast: Kernel, other: Kernel, first: int, output: int) -> Kernel:
    """`other` runs if the output is an input from `first` on, which `fast` reads after writing."""

    def launch(pointers: Sequence[int], call: Call) -> None:
        if pointers[output] in pointers[first:output]:
            other.launch(pointers[: output + 1], call)
        else:
            fast.launch(pointers, call)

    return Kernel(launch, fast.workspace_size)
