"""Batches of matrix products, on NumPy's BLAS."""

import math

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.view import Shape
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.numpy.conv_tiling import most_terms
from anydnn.engines.numpy.gemm import multiply, suits_blas
from anydnn.engines.numpy.host import Output, kernel
from anydnn.engines.numpy.sums import total
from anydnn.engines.numpy.tiles import Grid, budget, cut, fit, part
from anydnn.problems.matmul import Matmul

_SCALE = 16
_SIDE = 512
"""BLAS is near its full speed on matrices of this size."""


@solves(Matmul, name="gemm", blends=True, mixes=True)
def _solve(problem: Matmul, target: Target) -> Kernel:
    *batch, rows, columns = problem.y.shape
    terms = min(problem.terms, most_terms(rows, columns))
    copies_a, copies_b = not suits_blas(problem.a), not suits_blas(problem.b)
    is_direct = suits_blas(problem.y) and terms == problem.terms

    def scratch(tile: Shape) -> int:
        *items, m, n, k = tile
        holds_y = not is_direct or k < terms
        return math.prod(items) * (copies_a * m * k + copies_b * k * n + holds_y * m * n)

    whole = (*batch, rows, columns, terms)
    least = (*[1] * len(batch), *(min(n, _SIDE) for n in whole[-3:]))
    *tile, step = fit(whole, range(len(whole)), budget(_SCALE), scratch, least)
    grid, pieces = Grid(problem.y.shape, tuple(tile)), cut(0, problem.terms, step)

    def run(a: np.ndarray, b: np.ndarray, y: Output) -> None:
        for box in grid:
            *items, m, n = box
            out = y.array[box] if is_direct and len(pieces) == 1 else None
            y[box] = total(
                multiply(
                    _ready(part(a, (*items, m, k)), copies_a),
                    _ready(part(b, (*items, k, n)), copies_b),
                    out=out,
                )
                for k in pieces
            )

    return kernel(problem, run)


def _ready(x: np.ndarray, copies: bool) -> np.ndarray:
    """As BLAS takes it. A copy keeps each matrix's order, since transposing is slow."""
    if not copies:
        return x
    dtype = dtypes.accumulator(x.dtype)
    if abs(x.strides[-2]) < abs(x.strides[-1]):
        return x.mT.astype(dtype, order="C").mT
    return x.astype(dtype, order="C")
