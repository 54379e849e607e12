"""A norm's data as channels, within each of which all elements have the same coefficients.

oneDNN takes them as the columns of a matrix, or as its rows if they lie that way. Each item of the
batch has channels of its own, unless they are columns that run through all the items.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anydnn.arrays import dtypes
from anydnn.engines.onednn import sums
from anydnn.engines.onednn.api import Alg, Arg
from anydnn.engines.onednn.pipeline import Pipeline, reshaped
from anydnn.engines.onednn.primitives import Binary, Layout, Primitive
from anydnn.engines.onednn.rows import LONGEST
from anydnn.errors import UnsupportedError
from anydnn.problems.norm import Norm
from anydnn.problems.problem import Tensor

_NARROWEST = 16
"""Of a matrix. With fewer elements in a row, NumPy is faster."""
_SMALLEST, _CACHED = 1 << 13, 1 << 18
"""The elements that are worth a call, and that stay in the cache from one call to the next."""

Terms = Sequence[tuple[Alg, Tensor]]


class Piece(NamedTuple):
    """A matrix: some of the outer places and of the terms. `run` numbers the latter."""

    outer: tuple[int, int]
    terms: tuple[int, int]
    run: int = 0


class Channels:
    """Views data as (outer, terms, inner). A channel is a place on the first and the last axis."""

    def __init__(self, steps: Pipeline, problem: Norm) -> None:
        x, formula = problem.x, problem.formula
        order = [axis for axis in x.order if x.shape[axis] > 1]
        uniform = [a for a in order if a in formula.axes and problem.parameter_shape[a] == 1]
        if not (uniform and formula.centered):
            raise UnsupportedError("takes only batch, group and instance norm")
        start = stop = order.index(uniform[-1]) + 1
        self.are_rows = stop == len(order)

        def size(first: int, end: int) -> int:
            return math.prod(x.shape[axis] for axis in order[first:end])

        longest = LONGEST if self.are_rows else x.size
        while start and order[start - 1] in uniform and size(start - 1, stop) <= longest:
            start -= 1
        self._sizes = outer, terms, inner = size(0, start), size(start, stop), size(stop, x.ndim)
        is_narrow = (terms if self.are_rows else inner) < _NARROWEST
        if is_narrow or (not self.are_rows and outer > 1 and terms * inner < _SMALLEST):
            raise UnsupportedError("is slower than NumPy on matrices so narrow or so small")
        self._steps, self._x = steps, x
        self.shape = tuple(1 if a in order[start:stop] else n for a, n in enumerate(x.shape))
        """Of a tensor with a value for each channel."""
        self.runs = [(0, terms)] if self.are_rows else sums.runs(terms)
        """Of the terms, each of which is summed apart."""
        step = max(_CACHED // terms, 1) if self.are_rows else 1
        places = [(first, min(first + step, outer)) for first in range(0, outer, step)]
        self.pieces = [Piece(at, run, i) for at in places for i, run in enumerate(self.runs)]
        self.wholes = [Piece(at, (0, terms)) for at in ([(0, outer)] if self.are_rows else places)]
        """The fewest pieces, for work that takes no sums."""

    def new(self, *outer: int) -> Tensor:
        """With a value for each channel, after these axes."""
        order = (*range(len(outer)), *(axis + len(outer) for axis in self._x.order))
        return Tensor.empty((*outer, *self.shape), dtypes.FLOAT32, order)

    def spread(self, tensor: Tensor) -> Tensor:
        """A statistic or a parameter, for each channel."""
        self._steps.numpy(np.copyto, spread := self.new(), tensor)
        return spread

    def matrix(self, tensor: Tensor, piece: Piece) -> Tensor:
        """That piece of data, or of values for each channel, with the channels on axis 1."""
        (outer, terms, inner), order = self._sizes, self._x.order
        if not tensor.is_packed(order):
            raise UnsupportedError("needs packed operands in one memory order")
        is_data = tensor.shape != self.shape
        view = reshaped(tensor.permute(order), outer, terms if is_data else 1, inner)
        view = view.slice(0, *piece.outer).slice(1, *(piece.terms if is_data else (0, 1)))
        return view.select(2, 0).unsqueeze(0) if self.are_rows else view.select(0, 0)

    def vector(self, tensor: Tensor, piece: Piece) -> Tensor:
        matrix = self.matrix(tensor, piece)
        return reshaped(matrix, matrix.size)

    def spare(self) -> list[Tensor]:
        """Room for each of `pieces`, all in the same memory."""
        matrices = [self.matrix(self._x, piece) for piece in self.pieces]
        room = Tensor.empty((matrices[0].size,), dtypes.FLOAT32)
        return [reshaped(room.slice(0, 0, m.size), *m.shape) for m in matrices]

    def apply(self, terms: Terms, piece: Piece, y: Tensor) -> None:
        """Write to the matrix `y` that piece of x, combined with each of `terms` in turn."""
        x = self.matrix(self._x, piece)
        first, *rest = (Binary(how, self.matrix(tensor, piece)) for how, tensor in terms)
        layouts = Layout.of(x), Layout.of(first.tensor), Layout.of(y)
        primitive = Primitive("binary", first.algorithm, *layouts, then=rest)
        self._steps.run(primitive.optimized(), {Arg.SRC: x, Arg.SRC_1: first.tensor}, {Arg.DST: y})

    def write(self, terms: Terms, y: Tensor) -> None:
        """`apply` to all of x."""
        for piece in self.wholes:
            self.apply(terms, piece, self.matrix(y, piece))
