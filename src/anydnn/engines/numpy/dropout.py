"""Dropout."""

import numpy as np

from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.numpy.host import Output, tiled, widen
from anydnn.engines.numpy.philox import kept
from anydnn.engines.numpy.tiles import Box, Grid, budget, fit
from anydnn.problems.dropout import Dropout

_RUN = 64
"""Tiles keep this much of the last axis, along which neighbours share their random numbers."""


@solves(Dropout, name="tiled", blends=True)
def dropout(problem: Dropout, target: Target) -> Kernel:
    rate, view = problem.rate, problem.y.at_least_1d()
    least = (*[1] * (view.ndim - 1), _RUN)
    grid = Grid(view.shape, fit(view.shape, view.order, budget(), least=least))

    def run(box: Box, x: np.ndarray, key: np.ndarray, y: Output) -> None:
        survivors = widen(x[box]) * kept(key, rate, view.shape, box)
        y[box] = np.multiply(survivors, rate.gain, out=y.direct(box))

    return tiled(problem, grid, run)
