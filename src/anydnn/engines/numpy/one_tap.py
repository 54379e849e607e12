"""A convolution that is one matrix product on its operands as they lie, as `dense` is.

It needs no scratch, so BLAS gets all of it at once.
"""

import math
from dataclasses import replace
from typing import Any

from anydnn.engines.engine import Kernel
from anydnn.engines.numpy.activations import finish
from anydnn.engines.numpy.conv_tiling import most_terms
from anydnn.engines.numpy.gemm import multiply, suits_blas
from anydnn.engines.numpy.host import kernel
from anydnn.problems.conv import Conv, ConvBackwardFilter, ConvPass
from anydnn.problems.problem import Tensor


def as_product(problem: ConvPass) -> Kernel | None:
    """The kernel, if `problem` is such a convolution."""
    if not problem.geometry.is_one_tap:
        return None
    matrices = {name: m for name, t in problem.tensors.items() if (m := _matrix(t))}
    if any(map(any, problem.geometry.window.padding)) or len(matrices) < len(problem.tensors):
        return None
    first, second, *addends, result = matrices
    a, b, out = matrices[first], matrices[second], matrices[result]
    flip_a, flip_b = isinstance(problem, ConvBackwardFilter), isinstance(problem, Conv)
    rows, terms = a.shape[::-1] if flip_a else a.shape
    if rows != out.shape[0] or terms != b.shape[flip_b]:  # output padding adds cells
        return None
    if terms > most_terms(*out.shape) or not all(map(suits_blas, (a, b, out))):
        return None
    whole = tuple(slice(0, n) for n in out.shape)

    def run(**arrays: Any) -> None:
        left, right, y = arrays[first], arrays[second], arrays[result]
        multiply(left.T if flip_a else left, right.T if flip_b else right, out=y.array)
        added = [arrays[name] for name in addends]
        finish(y.array, added, problem.activation, y, whole, overwrite=True)

    return kernel(replace(problem, **matrices), run)  # type: ignore[arg-type]


def _matrix(tensor: Tensor) -> Tensor | None:
    """With a column for each channel."""
    rows = tensor.shape[0] * math.prod(tensor.shape[2:])
    return tensor.moveaxis(1, -1).reshape((rows, tensor.shape[1]))
