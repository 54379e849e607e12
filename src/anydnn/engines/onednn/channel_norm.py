"""Batch, group and instance norm.

oneDNN takes its sums over short runs of each channel, and NumPy joins those in float64. Its binary
primitive then does the arithmetic on the elements.
"""

from functools import partial

import numpy as np

from anydnn.arrays import dtypes
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.numpy import norm as numpy_norm
from anydnn.engines.onednn import layer_norm
from anydnn.engines.onednn.activations import finish, slope
from anydnn.engines.onednn.api import Alg, Arg, Prop, Use
from anydnn.engines.onednn.channels import Channels, Terms
from anydnn.engines.onednn.pipeline import Pipeline, kernel
from anydnn.engines.onednn.primitives import Layout, Primitive
from anydnn.engines.onednn.sums import is_in_range, is_well_conditioned
from anydnn.errors import UnsupportedError
from anydnn.problems.norm import Norm, Normalize, NormalizeBackward, NormalizeFixed
from anydnn.problems.problem import Tensor

Array = np.ndarray


def _scale(steps: Pipeline, problem: Norm) -> Tensor:
    return problem.scale or steps.filled((1,), 1)


def _affine(
    steps: Pipeline, problem: Norm, channels: Channels, mean: Tensor, variance: Tensor
) -> Terms:
    """The steps from x to z."""

    def divide(factor: Array, scale: Array, variance: Array) -> None:
        factor[...] = scale / np.sqrt(variance + problem.formula.eps)

    steps.numpy(divide, factor := channels.new(), _scale(steps, problem), variance)
    addends = [t for t in (problem.bias and channels.spread(problem.bias), problem.residual) if t]
    terms = [(Alg.BINARY_SUB, channels.spread(mean)), (Alg.BINARY_MUL, factor)]
    return terms + [(Alg.BINARY_ADD, addend) for addend in addends]


def _normalize(
    steps: Pipeline,
    problem: Normalize | NormalizeFixed,
    channels: Channels,
    mean: Tensor,
    variance: Tensor,
) -> None:
    channels.write(_affine(steps, problem, channels, mean, variance), problem.y)
    finish(steps, problem.y, None, problem.formula.activation, problem.y)


def _forward(x: Tensor, eps: float, flags: int = 0) -> Primitive:
    layout = Layout.of(x)
    kind = "batch_normalization_forward"
    return Primitive(kind, Prop.FORWARD_TRAINING, layout, layout, eps, flags).optimized()


@solves(NormalizeFixed, name="runs")
def normalize_fixed(problem: NormalizeFixed, target: Target) -> Kernel:
    def fill(steps: Pipeline) -> None:
        assert problem.mean
        assert problem.variance
        _normalize(steps, problem, Channels(steps, problem), problem.mean, problem.variance)

    return kernel(problem, target, fill)


@solves(Normalize, name="runs")
def normalize(problem: Normalize, target: Target) -> Kernel:
    formula = problem.formula
    count = formula.group_size(problem.x.shape)

    def move(momentum: Array, mean: Array, variance: Array, *running: Array) -> None:
        weight = momentum.item()
        for old, new in zip(running, (mean, variance * (count / (count - 1))), strict=True):
            old[...] = (1 - weight) * old + weight * new.astype(np.float64)

    def fill(steps: Pipeline) -> None:
        channels = Channels(steps, problem)
        weights = np.diff(channels.runs).reshape(-1, *[1] * problem.x.ndim) / count

        def total(terms: Array) -> Array:
            return np.asarray((weights * terms).sum(0).sum(formula.axes, keepdims=True))

        def join(parts: Array, mean: Array, variance: Array) -> bool:
            means, variances = parts
            mean[...] = centre = total(means)
            variance[...] = total(variances + (means - centre) ** 2)
            return is_well_conditioned(formula.eps, mean, variance)

        parts = _moments_of_runs(steps, problem.x, channels)
        mean, variance = (
            given or Tensor.empty(problem.statistics_shape, dtypes.FLOAT32)
            for given in (problem.mean, problem.variance)
        )
        steps.unless(join, [parts, mean, variance], numpy_norm.normalize(problem, target))
        if problem.momentum and problem.running_mean and problem.running_var:
            running = problem.running_mean, problem.running_var
            steps.numpy(move, problem.momentum, mean, variance, *running)
        _normalize(steps, problem, channels, mean, variance)

    return kernel(problem, target, fill)


def _moments_of_runs(steps: Pipeline, data: Tensor, channels: Channels) -> Tensor:
    """The means and the variances. The primitives also write a result, which is not wanted."""
    parts = channels.new(2, len(channels.runs))
    for piece, spare in zip(channels.pieces, channels.spare(), strict=True):
        x, own = channels.matrix(data, piece), parts.select(1, piece.run)
        if channels.are_rows:  # on these its batch norm is ten times slower
            x, spare = x.select(0, 0), spare.select(0, 0)
        primitive = layer_norm.forward(x, 1.0, 0) if channels.are_rows else _forward(x, 1.0)
        mean, variance = (channels.vector(own.select(0, i), piece) for i in range(2))
        steps.run(primitive, {Arg.SRC: x}, {Arg.DST: spare, Arg.MEAN: mean, Arg.VARIANCE: variance})
    return parts


@solves(NormalizeBackward, name="runs")
def backward(problem: NormalizeBackward, target: Target) -> Kernel:
    if problem.inverse:
        raise UnsupportedError("needs the variance, not its inverse root")

    formula, mean, variance = problem.formula, problem.mean, problem.variance
    shared = tuple(axis for axis, n in enumerate(problem.parameter_shape) if n == 1)

    def join(parts: Array, sums: Array) -> bool:
        """A slope of 0 times an infinite `dy` gives NaN here, where it should give 0."""
        sums[...] = parts.sum(1, np.float64)
        return bool(np.isfinite(sums).all())

    def add_up(gradient: Array, sums: Array) -> None:
        gradient[...] = sums.sum(shared, np.float64, keepdims=True)

    def pull(terms: Array, sums: Array, scale: Array, variance: Array) -> None:
        """What the statistics add to dx, as ``(x - mean) * terms[0] + terms[1]``."""
        inverse = 1 / np.sqrt(variance.astype(np.float64) + formula.eps)
        factor = scale * inverse / -formula.group_size(problem.x.shape)
        product, plain = ((own * factor).sum(formula.axes, keepdims=True) for own in sums)
        terms[0], terms[1] = product * inverse, plain

    def fill(steps: Pipeline) -> None:
        assert mean
        assert variance
        channels = Channels(steps, problem)
        exact = numpy_norm.backward(problem, target)
        if problem.is_fixed:
            steps.unless(partial(is_in_range, formula.eps), [variance], exact)
        else:
            steps.unless(partial(is_well_conditioned, formula.eps), [mean, variance], exact)
        parts, sums = _gradients_of_runs(steps, problem, channels, mean, variance), channels.new(2)
        steps.unless(join, [parts, sums], exact)
        for index, gradient in enumerate((problem.dscale, problem.dbias)):
            if gradient:
                steps.numpy(add_up, gradient, sums.select(0, index))
        if problem.dx and not problem.is_fixed:
            steps.numpy(pull, terms := channels.new(2), sums, _scale(steps, problem), variance)
            line = [(Alg.BINARY_SUB, channels.spread(mean)), (Alg.BINARY_MUL, terms.select(0, 0))]
            addends = [(Alg.BINARY_ADD, addend) for addend in (terms.select(0, 1), problem.dx)]
            channels.write(line + addends, problem.dx)

    return kernel(problem, target, fill)


def _gradients_of_runs(
    steps: Pipeline, problem: NormalizeBackward, channels: Channels, mean: Tensor, variance: Tensor
) -> Tensor:
    """Write dx and dresidual as for fixed statistics, and return each run's dscale and dbias."""
    activation, eps = problem.formula.activation, problem.formula.eps
    affine = _affine(steps, problem, channels, mean, variance) if activation else []
    if activation.kind == "relu":
        # With AVX-512, oneDNN cannot compile a comparison of a part of a vector with float32.
        zeros = steps.filled(channels.shape, order=problem.x.order, dtype=dtypes.UINT8)
        affine = [*affine, (Alg.BINARY_GT, zeros), (Alg.BINARY_MUL, problem.dy)]
    elif problem.dresidual and not activation:
        steps.numpy(np.copyto, problem.dresidual, problem.dy)
    given = {Arg.MEAN: mean, Arg.VARIANCE: variance, Arg.SCALE: _scale(steps, problem)}
    given = {role: channels.spread(tensor) for role, tensor in given.items()}
    parts = channels.new(2, len(channels.runs))
    flags = Use.GLOBAL_STATS | Use.SCALE | Use.SHIFT
    for piece, z, *spares in zip(
        channels.pieces, *(channels.spare() for _ in range(3)), strict=True
    ):
        x, dy = channels.matrix(problem.x, piece), channels.matrix(problem.dy, piece)
        dx, dz = (
            channels.matrix(wanted, piece) if wanted else spare
            for wanted, spare in zip((problem.dx, problem.dresidual), spares, strict=True)
        )
        if activation.kind == "relu":
            channels.apply(affine, piece, dz)
        elif activation:
            channels.apply(affine, piece, z)
            slope(steps, activation, dy, z, dz)
        reads = {role: channels.vector(tensor, piece) for role, tensor in given.items()}
        own = parts.select(1, piece.run)
        dscale, dbias = (channels.vector(own.select(0, i), piece) for i in range(2))
        operands = *[Layout.of(x)] * 3, eps, flags, _forward(x, eps, flags)
        steps.run(
            Primitive("batch_normalization_backward", Prop.BACKWARD, *operands).optimized(),
            {Arg.SRC: x, Arg.DIFF_DST: dz if activation else dy, **reads},
            {Arg.DIFF_SRC: dx, Arg.DIFF_SCALE: dscale, Arg.DIFF_SHIFT: dbias},
        )
    return parts
