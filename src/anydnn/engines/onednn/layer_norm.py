"""Layer norm, over the axes on which memory runs."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from anydnn.arrays import dtypes
from anydnn.engines.engine import Call, Candidate, Kernel, Rank, Target, offers
from anydnn.engines.numpy import norm as numpy_norm
from anydnn.engines.onednn.api import Arg, Prop, Use
from anydnn.engines.onednn.pipeline import Pipeline, kernel, reshaped
from anydnn.engines.onednn.primitives import Layout, Primitive
from anydnn.engines.onednn.rows import as_rows
from anydnn.engines.onednn.sums import is_well_conditioned, runs
from anydnn.problems.norm import Norm, Normalize, NormalizeBackward
from anydnn.problems.problem import Tensor

_BOTH = Use.SCALE | Use.SHIFT


@offers(Normalize, NormalizeBackward)
def _layer_norm(problem: Normalize | NormalizeBackward, target: Target) -> Iterator[Candidate]:
    """Other norms get no reason here, which would hide that of the engine for channels."""
    formula = problem.formula
    shape = tuple(n if axis in formula.axes else 1 for axis, n in enumerate(problem.x.shape))
    is_per_column = all(t.shape == shape for t in (problem.scale, problem.bias) if t)
    # A batch norm, with its residual and its running statistics, always takes in the first axis.
    if 0 in formula.axes or formula.activation or not (formula.centered and is_per_column):
        return
    if isinstance(problem, Normalize):
        yield Candidate("rows", partial(_normalize, problem, target), Rank.USUAL)
    else:
        yield Candidate("rows", partial(_backward, problem, target), Rank.USUAL)


def _operands(
    steps: Pipeline, problem: Norm
) -> tuple[Tensor, dict[Arg, Tensor], dict[Arg, Tensor]]:
    """x as a matrix, the statistics of its rows, and the parameters of its columns."""
    x, formula = problem.x, problem.formula

    def vector(tensor: Tensor) -> Tensor:
        return reshaped(as_rows(formula.axes, x, tensor)[1], tensor.size)

    (matrix,) = as_rows(formula.axes, x)
    rows, columns = matrix.shape
    statistics = {
        role: vector(given) if given else Tensor.empty((rows,), dtypes.FLOAT32)
        for role, given in [(Arg.MEAN, problem.mean), (Arg.VARIANCE, problem.variance)]
    }
    parameters = {
        role: vector(given) if given else steps.filled((columns,), role is Arg.SCALE)
        for role, given in [(Arg.SCALE, problem.scale), (Arg.SHIFT, problem.bias)]
    }
    return matrix, statistics, parameters


def forward(x: Tensor, eps: float, flags: int = _BOTH) -> Primitive:
    layouts = Layout.of(x), Layout.of(x), None
    kind = "layer_normalization_forward"
    return Primitive(kind, Prop.FORWARD_TRAINING, *layouts, eps, flags)


def _normalize(problem: Normalize, target: Target) -> Kernel:
    def fill(steps: Pipeline) -> None:
        x, statistics, parameters = _operands(steps, problem)
        _, y = as_rows(problem.formula.axes, problem.x, problem.y)
        primitive = forward(x, problem.formula.eps)
        steps.run(primitive, {Arg.SRC: x, **parameters}, {Arg.DST: y, **statistics})
        exact = numpy_norm.normalize(problem, target)
        is_sound = partial(is_well_conditioned, problem.formula.eps)
        steps.unless(is_sound, list(statistics.values()), exact)

    built, y_slot = kernel(problem, target, fill), list(problem.tensors).index("y")

    def launch(pointers: Sequence[int], call: Call) -> None:
        if pointers[0] == pointers[y_slot]:  # the statistics are judged only after y is written
            x = problem.x.at(pointers[0]).copy("K")
            pointers = [x.ctypes.data, *pointers[1:]]
        built.launch(pointers, call)

    return Kernel(launch, built.workspace_size)


def _backward(problem: NormalizeBackward, target: Target) -> Kernel:
    axes, eps = problem.formula.axes, problem.formula.eps

    def fill(steps: Pipeline) -> None:
        x, statistics, parameters = _operands(steps, problem)
        _, dy, dx = as_rows(axes, problem.x, problem.dy, problem.dx or problem.x.like())
        exact = numpy_norm.backward(problem, target)
        steps.unless(partial(is_well_conditioned, eps), list(statistics.values()), exact)
        cuts = runs(x.shape[0])
        parts = Tensor.empty((2, len(cuts), x.shape[1]), dtypes.FLOAT32)
        for index, run in enumerate(cuts):
            reads = {Arg.SRC: x, Arg.DIFF_DST: dy, **statistics}
            reads = {role: tensor.slice(0, *run) for role, tensor in reads.items()}
            own, layout = parts.select(1, index), Layout.of(reads[Arg.SRC])
            writes = {Arg.DIFF_SCALE: own.select(0, 0), Arg.DIFF_SHIFT: own.select(0, 1)}
            operands = *[layout] * 3, None, eps, _BOTH, forward(reads[Arg.SRC], eps)
            primitive = Primitive("layer_normalization_backward", Prop.BACKWARD, *operands)
            # Older versions insist on the bias, and newer ones have no place for it.
            reads |= {role: t for role, t in parameters.items() if primitive.layout(role).size}
            steps.run(primitive, reads, {**writes, Arg.DIFF_SRC: dx.slice(0, *run)})
        for index, gradient in enumerate((problem.dscale, problem.dbias)):
            if gradient:
                steps.numpy(_add_up, parts.select(0, index), as_rows(axes, problem.x, gradient)[1])

    return kernel(problem, target, fill)


def _add_up(parts: np.ndarray, total: np.ndarray) -> None:
    total[:] = parts.sum(0, np.float64)
