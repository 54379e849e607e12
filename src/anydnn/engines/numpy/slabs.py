"""Whole groups of a normalisation at a time, with arithmetic that keeps NumPy's loops long."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anydnn.arrays.view import Order, Shape, packed_strides
from anydnn.engines.numpy import tiles
from anydnn.engines.numpy.sums import sum_over, total
from anydnn.engines.numpy.tiles import Box, Grid, Lanes, budget, cut, fit, narrowed
from anydnn.problems.norm import Norm

_RUN, _LONG_RUN = 256, 8192
"""Elements in an inner loop: enough to pay for starting it, and to bypass NumPy's buffers."""
_FAR_RUN = 2048
"""Neighbours in memory that are worth a jump to read."""
_MOST_TERMS = 1024
"""In one `einsum`. The roundings of equal terms all lean one way, so more would drift too far."""
_REUSE = 6
"""How often a repeated coefficient must be used, to be worth repeating."""

Slab = tuple[Box, list[Box]]
"""Where it lies, and its boxes. Those count from its corner."""


@dataclass(frozen=True)
class Slabs:
    """Cuts `x` into slabs of whole groups, and each slab into boxes that fit the cache.

    NumPy's inner loop ends where a coefficient starts or stops changing: after every pixel, in
    channels-last data. So coefficients are repeated along the innermost axes, called `wide`, and
    sums leave those axes to the last.
    """

    grid: Grid
    axes: tuple[int, ...]
    order: Order
    wide: tuple[int, ...]
    uniform: tuple[int, ...]
    """The other axes along which neither statistics nor parameters change."""

    @classmethod
    def of(cls, problem: Norm) -> "Slabs":
        x, axes = problem.x, problem.formula.axes
        grid = _grid(problem)
        uniform = [axis for axis in axes if problem.parameter_shape[axis] == 1]
        wide: list[int] = []
        for axis in (axis for axis in reversed(x.order) if grid.tile[axis] > 1):
            run = math.prod(grid.tile[a] for a in wide)
            uses = math.prod(x.shape[a] for a in uniform if a not in (*wide, axis))
            if run >= _LONG_RUN or uses < (_REUSE if run < _RUN else _REUSE**2):
                break
            wide.append(axis)
        if len({(axis in axes, axis in uniform) for axis in wide}) < 2:
            wide = []
        return cls(grid, axes, x.order, tuple(wide), tuple(a for a in uniform if a not in wide))

    def __iter__(self) -> Iterator[Slab]:
        for boxes in Lanes(self.grid, self.axes):
            slab = tuple(slice(a.start, b.stop) for a, b in zip(boxes[0], boxes[-1], strict=True))
            yield slab, [_within(box, slab) for box in boxes]

    def spread(self, coefficient: np.ndarray, like: np.ndarray) -> np.ndarray:
        """With the dtype of arithmetic on the slab `like`, and repeated along the wide axes."""
        dtype = np.float64 if like.itemsize == 8 else np.float32
        if not self.wide:
            return coefficient.astype(dtype, copy=False)
        shape = [(like if axis in self.wide else coefficient).shape[axis] for axis in self.order]
        repeated = np.empty(shape, dtype).transpose(np.argsort(self.order))
        repeated[...] = coefficient
        return repeated


def _grid(problem: Norm) -> Grid:
    """Cuts between groups before it cuts into them, where that leaves long runs of memory."""
    x, axes = problem.x, problem.formula.axes
    steps = packed_strides(x.shape, x.order)
    least = tuple(1 if axis in axes else -(-_FAR_RUN // step) for axis, step in enumerate(steps))
    order = sorted(x.order, key=lambda axis: axis in axes)
    tile = fit(x.shape, order, 2 * tiles.TILE, least=least)
    # A box is summed in float32, so for threads it grows only along axes that no sum follows.
    free = [axis for axis in order if axis not in axes and problem.parameter_shape[axis] > 1]
    most = tuple(x.shape[axis] if axis in free else n for axis, n in enumerate(tile))
    return Grid(x.shape, fit(most, free, budget(2), least=tile))


class Total:
    """A sum in float64, to which boxes add the products of their factors."""

    def __init__(self, shape: Shape) -> None:
        self.value = np.zeros(shape)
        self._axes = [axis for axis, n in enumerate(shape) if n == 1]

    def add(self, box: Box, *factors: np.ndarray) -> None:
        self.value[narrowed(box, self.value.shape)] += contracted(self._axes, *factors)


def contracted(axes: Sequence[int], first: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """The sum of a product over `axes`, with no large temporary. It has the rank of the factors.

    `einsum` adds term after term, so it gets only the innermost axes, and a long one in pieces.
    """
    inner = sorted((a for a in axes if first.shape[a] > 1), key=lambda a: abs(first.strides[a]))
    if inner and first.shape[inner[0]] > _MOST_TERMS:
        before = (slice(None),) * inner[0]
        pieces = (
            [f[*before, some] if f.shape[inner[0]] > 1 else f for f in (first, *others)]
            for some in cut(0, first.shape[inner[0]], _MOST_TERMS)
        )
        return total(contracted(axes, *piece) for piece in pieces)
    outer: list[int] = []
    while math.prod(first.shape[axis] for axis in inner) > _MOST_TERMS:
        outer.append(inner.pop())
    every = list(range(first.ndim))
    operands: list[Any] = [item for factor in (first, *others) for item in (factor, every)]
    sums = np.einsum(*operands, [axis for axis in every if axis not in axes or axis in outer])
    sums = np.asarray(sums).reshape([1 if a in inner else n for a, n in enumerate(first.shape)])
    return sum_over(sums, tuple(outer)) if outer else sums


def _within(box: Box, slab: Box) -> Box:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, slab, strict=True))
