"""Reductions."""

import numpy as np

from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.numpy.host import Output, kernel, widen
from anydnn.engines.numpy.sums import sum_over, total
from anydnn.engines.numpy.tiles import Lanes, narrowed
from anydnn.problems.reduce import Reduce


@solves(Reduce, name="tiled", blends=True)
def reduce(problem: Reduce, target: Target) -> Kernel:
    lanes = Lanes.over(problem.x, problem.axes, scale=4)

    def run(x: np.ndarray, y: Output) -> None:
        for boxes in lanes:
            sums = (sum_over(widen(x[box]), lanes.axes) for box in boxes)
            y[narrowed(boxes[0], y.array.shape)] = total(sums)

    return kernel(problem, run)
