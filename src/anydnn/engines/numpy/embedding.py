"""Looking rows up in a table. The gradient sorts the indices, and sums each run of equal ones."""

import numpy as np

from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.numpy.host import Output, kernel, widen
from anydnn.engines.numpy.sums import sum_over, total
from anydnn.engines.numpy.tiles import Grid, budget, cut, fit
from anydnn.problems.embedding import Embed, EmbedBackward

_SHORT = 16
"""The longest run that is summed together with others, a term at a time."""


@solves(Embed, name="tiled")
def embed(problem: Embed, target: Target) -> Kernel:
    grid = Grid.over(problem.y)

    def run(indices: np.ndarray, w: np.ndarray, y: Output) -> None:
        indices = indices.reshape(problem.indices.shape)
        for box in grid:
            y[box] = w[indices[box[:-1]], box[-1]]

    return kernel(problem, run)


@solves(EmbedBackward, name="sorted", blends=True)
def embed_backward(problem: EmbedBackward, target: Target) -> Kernel:
    shape = problem.dw.shape
    grid = Grid(shape, fit(shape, (0, 1, 2), budget(4)))

    def run(indices: np.ndarray, dy: np.ndarray, dw: Output) -> None:
        keys = indices.astype(np.min_scalar_type(shape[0]))  # small keys get a radix sort
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        for rows, outer, inner in grid:
            starts = keys.searchsorted(np.arange(rows.start, rows.stop + 1, dtype=keys.dtype))
            dw[rows, outer, inner] = _sum_runs(dy[:, outer, inner], order, starts, grid.tile[0])

    return kernel(problem, run)


def _sum_runs(dy: np.ndarray, order: np.ndarray, starts: np.ndarray, most: int) -> np.ndarray:
    """Row r is the sum of ``dy[order[starts[r] : starts[r + 1]]]``, read `most` rows at a time."""
    counts = np.diff(starts)
    sums = np.zeros((len(counts), *dy.shape[1:]), widen(dy[:0]).dtype)
    short = np.where(counts <= _SHORT, counts, 0)
    for term in range(short.max()):
        (rows,) = np.nonzero(short > term)
        sums[rows] += widen(dy[order[starts[rows] + term]])
    for row in np.flatnonzero(counts > _SHORT):
        pieces = cut(starts[row], starts[row + 1], max(most, budget() // dy[0].size))
        sums[row] = total(sum_over(widen(dy[order[piece]]), (0,)) for piece in pieces)
    return sums
