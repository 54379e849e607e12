"""A convolution with one tap as a matrix product on its operands as they lie, as `dense` is."""

import math

import numpy as np

from anydnn.arrays.view import row_major
from anydnn.engines.numpy.sums import total
from anydnn.engines.numpy.tiles import cut
from anydnn.engines.onednn import sgemm
from anydnn.engines.onednn.api import Alg, Arg
from anydnn.engines.onednn.pipeline import Pipeline, reshaped
from anydnn.engines.onednn.primitives import Binary, Layout, Primitive
from anydnn.problems.conv import Conv, ConvBackwardFilter, ConvPass
from anydnn.problems.problem import Tensor

_LARGE_MATRIX = 1 << 18
"""With fewer elements, repacking costs less than the steps that avoid it."""
_MOST_TERMS = 1 << 12
"""The kernels for one or two rows add one term after another, so a longer sum would drift."""


def has_rows(problem: ConvPass) -> bool:
    """Whether the images are one matrix, with a row for each cell. If not, each image is one."""
    x, _, y = problem.roles
    return all(t.moveaxis(1, -1).reshape(_by_cell(t)) for t in (x, y))


def add(steps: Pipeline, problem: ConvPass) -> None:
    """The product, and a forward pass's bias."""
    is_whole = has_rows(problem)

    def matrix(t: Tensor) -> Tensor:
        """With a column for each channel."""
        rows = _by_cell(t) if is_whole else (t.shape[0], math.prod(t.shape[2:]), t.shape[1])
        return reshaped(t.moveaxis(1, -1), *rows)

    x, y = matrix(problem.roles[0]), matrix(problem.roles[2])
    w = reshaped(problem.roles[1], y.shape[-1], x.shape[-1]).unsqueeze(0, x.ndim - 2)
    if isinstance(problem, ConvBackwardFilter):
        _multiply(steps, _transposed(y), x, w)
    elif isinstance(problem, Conv):
        _multiply(steps, x, _transposed(w), y, problem.bias and matrix(problem.bias))
    else:
        _multiply(steps, y, w, x)


def _multiply(
    steps: Pipeline, a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None
) -> None:
    if _has_few_rows(a, b, out):
        steps.numpy(_multiply_rows, a, b, out)
        if bias:
            steps.numpy(np.add, out, bias, out)
        return
    if not out.is_packed(row_major(out.ndim)):  # the fast kernels write only rows
        a, b, out, bias = (
            _transposed(b),
            _transposed(a),
            _transposed(out),
            bias and _transposed(bias),
        )
    then = [Binary(Alg.BINARY_ADD, bias)] if bias else []
    primitive = Primitive("matmul", Layout.of(a), Layout.of(b), None, Layout.of(out), then=then)
    steps.run(primitive.optimized(), {Arg.SRC: a, Arg.WEIGHTS: b}, {Arg.DST: out})


def _has_few_rows(a: Tensor, b: Tensor, out: Tensor) -> bool:
    """Whether the primitive's repacking of `b` would take longer than the product."""
    if out.ndim > 2 or b.size < _LARGE_MATRIX or not all(t.is_packed() for t in (a, b, out)):
        return False
    return out.shape[0] <= (1 if b.is_packed(row_major(2)) else 2)


def _multiply_rows(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    pieces = cut(0, len(b), _MOST_TERMS)
    out[...] = total(sgemm.matmul(a[:, k], b[k], None if k.start else out) for k in pieces)


def _by_cell(image: Tensor) -> tuple[int, int]:
    return image.size // image.shape[1], image.shape[1]


def _transposed(matrix: Tensor) -> Tensor:
    return matrix.moveaxis(-1, -2)
