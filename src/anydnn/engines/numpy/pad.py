"""Padding."""

import numpy as np

from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.numpy import borders
from anydnn.engines.numpy.host import Output, narrow, tiled, widen
from anydnn.engines.numpy.tiles import Box, Grid, budget, fit, last
from anydnn.problems.pad import Pad, PadBackward
from anydnn.problems.window import Padding


def _shifted(box: Box, padding: Padding, sign: int) -> Box:
    pairs = zip(box, padding, strict=True)
    return tuple(slice(a.start + sign * by, a.stop + sign * by) for a, (by, _) in pairs)


@solves(Pad, name="tiled", blends=True)
def pad(problem: Pad, target: Target) -> Kernel:
    grid = Grid.over(problem.y, scale=4)

    def run(box: Box, x: np.ndarray, y: Output, value: np.ndarray | None = None) -> None:
        cells = _shifted(box[2:], problem.padding, -1)
        fill = 0 if value is None else narrow(value, x.dtype)[0]
        y[box] = borders.read(x[box[:2]], cells, problem.mode, fill, None if y.blend else x.dtype)

    return tiled(problem, grid, run)


@solves(PadBackward, name="tiled", blends=True)
def pad_backward(problem: PadBackward, target: Target) -> Kernel:
    tile = fit(problem.dy.shape, problem.dx.order, budget(4))
    grid = Grid(problem.dx.shape, tile)
    spatial, padding = problem.dx.shape[2:], problem.padding

    def run(box: Box, dy: np.ndarray, dx: Output) -> None:
        def values(piece: Box) -> np.ndarray:
            return widen(dy[box[:2]][last(_shifted(piece, padding, 1))])

        dx[box] = borders.collect(values, box[2:], spatial, padding, problem.mode, tile[2:])

    return tiled(problem, grid, run)
