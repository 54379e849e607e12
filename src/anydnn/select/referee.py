"""Comparing a route's results with those of a trusted route, before tuning lets it win."""

from collections.abc import Callable, Sequence

import numpy as np

from anydnn.arrays import dtypes
from anydnn.problems.elementwise import Copy
from anydnn.problems.expression import Input, X, square
from anydnn.problems.problem import Problem, Tensor
from anydnn.problems.recurrence import Recurrence, RecurrenceBackward
from anydnn.problems.reduce import Fold, Reduce
from anydnn.problems.rnn import Rnn, RnnBackward
from anydnn.runtime.schedule import Step
from anydnn.select.bench import Bench

_TOLERANCES = {"float16": 2.0**-9, "bfloat16": 2.0**-6, "float32": 2.0**-16, "float64": 2.0**-45}
"""The manual's, as parts of the largest value."""
_CALM = 2.0**-6
"""Larger weights would make a recurrence chaotic, so that the last bits decide its result."""

Assist = Callable[[Problem], list[Step]]


class Referee:
    """Holds what the `trusted` steps write. All of the comparison runs on the device.

    The operands are multiples of a quarter. So most sums are exact in whatever order, and two
    routes do not fall on different sides of a kink.
    """

    def __init__(
        self, problem: Problem, tf32: bool, bench: Bench, trusted: Sequence[Step], assist: Assist
    ) -> None:
        self._problem, self._bench = problem, bench
        private = problem.among(problem.private)
        results = [
            tensor
            for name, tensor in problem.written.items()
            if tensor.dtype in dtypes.FLOATS and name not in private
        ]
        expected = [result.like(dtype=result.dtype) for result in results]
        self._peaks = Tensor.empty((len(results),), dtypes.FLOAT64)
        bench.add([*expected, self._peaks])
        keeping: list[Step] = []
        self._comparing: list[Step] = []
        for index, (result, kept) in enumerate(zip(results, expected, strict=True)):
            peak = self._peaks.select(0, index).unsqueeze(0, result.ndim)
            keeping += assist(Copy(result, kept)) + assist(Reduce(kept, peak, Fold.MAX, abs(X)))
            self._comparing += assist(Reduce(result, peak, Fold.MAX, square(X - Input(1)), (kept,)))
        for self._least in (-4, 1):  # a variance, for one, has to be positive
            bench.fill(list(problem.tensors.values()), self._draw)
            bench.prepare([*trusted, *keeping])()
            self._allowed = bench.read(self._peaks) * _tolerance(problem, tf32)
            if self.can_tell:
                break

    @property
    def can_tell(self) -> bool:
        return bool(np.isfinite(self._allowed).all())

    def accepts(self, steps: Sequence[Step]) -> bool:
        self._bench.fill(list(self._problem.written.values()), self._draw)
        self._bench.prepare([*steps, *self._comparing])()
        return bool((np.sqrt(self._bench.read(self._peaks)) <= self._allowed).all())

    def _draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        recurs = isinstance(self._problem, Rnn | RnnBackward | Recurrence | RecurrenceBackward)
        return rng.integers(self._least, 4, count, endpoint=True) / 4 * (_CALM if recurs else 1)


def _tolerance(problem: Problem, tf32: bool) -> float:
    """Twice that of the coarsest dtype, since both routes may err."""
    kinds = {tensor.op_dtype for tensor in problem.tensors.values()}
    if tf32 and dtypes.FLOAT32 in kinds:
        kinds.add(dtypes.FLOAT16)
    return 2 * max(_TOLERANCES.get(kind.name, 0.0) for kind in kinds)
