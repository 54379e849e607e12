"""Reductions."""

import math
from dataclasses import dataclass
from enum import Enum, auto

from anydnn.arrays import dtypes
from anydnn.arrays.view import Order
from anydnn.problems.elementwise import Fill
from anydnn.problems.expression import Call, Expression, Input, Primitive, X, steps
from anydnn.problems.problem import Problem, Tensor


class Fold(Enum):
    """How terms become one value. A NaN among them always gives NaN."""

    SUM = auto()
    PROD = auto()
    MIN = auto()
    MAX = auto()
    NORM2 = auto()


_OF_NOTHING = {Fold.PROD: 1.0, Fold.MIN: math.inf, Fold.MAX: -math.inf}
_HOMOGENEOUS = (Primitive.ABS, Primitive.NEGATIVE, Primitive.SUBTRACT)


def _degree(expression: Expression) -> int:
    """The power by which scaling all inputs scales it, or 0 if that is not known to be safe.

    A product gets 0: scaling down for the sake of a huge factor could lose a tiny one.
    """
    degrees: dict[Expression, int] = {}
    for step in steps(expression):
        degrees[step] = int(isinstance(step, Input))
        if isinstance(step, Call):
            found = {degrees[x] for x in step.operands}
            if step.function is Primitive.SQUARE and found == {1}:
                degrees[step] = 2
            elif step.function in _HOMOGENEOUS and len(found) == 1:
                (degrees[step],) = found
    return degrees[expression]


@dataclass(frozen=True)
class Reduce(Problem):
    """Sums `x` over the axes on which `y`, of the same rank, has size 1.

    In general, ``y = factor * fold(expression(x, *others))``, where `others` have the rank of `x`
    and broadcast to it. `x` gives the shape of the terms, and the expression need not read it.

    Each input, `x` too, is floating-point or bool, with any strides: it may be a broadcast view,
    with strides of 0. One on the host is a single float64. `y` is floating-point, and overlaps no
    input. The terms are computed and folded in `arithmetic`, with no rounding between the two.

    Or `y` and all inputs hold integers, for a sum, a minimum or a maximum with no `factor`. That is
    exact, and wraps around.
    """

    x: Tensor
    y: Tensor
    fold: Fold = Fold.SUM
    expression: Expression = X
    others: tuple[Tensor, ...] = ()
    factor: float = 1.0

    outputs = ("y",)

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, n in enumerate(self.y.shape) if n == 1)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.x, *self.others

    @property
    def order(self) -> Order:
        """The memory order of the first input that has the most elements of its own."""

        def own(t: Tensor) -> int:
            return math.prod(n for n, stride in zip(t.shape, t.strides, strict=True) if stride)

        return max(self.inputs, key=own).order

    @property
    def arithmetic(self) -> dtypes.DType:
        """The widest accumulator of its tensors, `y` too, but for those on the host.

        Products and squares can leave float32's range on the way to a result within it, so they
        are taken in float64. Integers are taken in 64 bits.
        """
        if self.y.dtype.kind in "iu":
            return dtypes.wide_integer(self.y.dtype)
        needs_range = self.fold is Fold.PROD or (self.fold is Fold.NORM2 and self._has_wide_range)
        is_double = dtypes.FLOAT64 in (*self._dtypes, self.y.dtype)
        return dtypes.FLOAT64 if needs_range or is_double else dtypes.FLOAT32

    @property
    def degree(self) -> int:
        """A sum or a norm that leaves the range of `arithmetic` on the way is taken again with a
        gain, which scales it by this power. It is 0 if there is no need.
        """
        if self.fold is Fold.NORM2:
            return int(dtypes.FLOAT64 in self._dtypes)
        is_wide_sum = self.fold is Fold.SUM and self._has_wide_range
        return max(_degree(self.expression), 1) if is_wide_sum else 0

    @property
    def scales_inputs(self) -> bool:
        """Whether the gain multiplies the inputs, which also saves a term that would overflow.

        That is sound only for an expression of the same degree. Otherwise it multiplies the terms.
        """
        return _degree(self.expression) == self.degree

    @property
    def _dtypes(self) -> list[dtypes.DType]:
        return [t.dtype for t in self.inputs if not t.on_host]

    @property
    def _has_wide_range(self) -> bool:
        return any(dtype != dtypes.FLOAT16 and dtype.kind not in "biu" for dtype in self._dtypes)

    def when_empty(self) -> list[Problem]:
        return [Fill(self.y, self.factor * _OF_NOTHING.get(self.fold, 0.0))]


@dataclass(frozen=True)
class ApplyAndSum(Problem):
    """An `Apply` that writes `terms`, and then a `Reduce` that sums them into `y`.

    A gradient and that of the bias before it are made so, in one pass over memory.
    """

    expression: Expression
    inputs: tuple[Tensor, ...]
    terms: Tensor
    y: Tensor
    factor: float

    outputs = ("terms", "y")

    @property
    def total(self) -> Reduce:
        return Reduce(self.terms, self.y, factor=self.factor)
