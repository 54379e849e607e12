"""Pointwise expressions, on tiles."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from anydnn.arrays.dtypes import DType
from anydnn.arrays.view import Shape
from anydnn.engines.numpy.activations import activate, activate_backward
from anydnn.problems.activation import Activation
from anydnn.problems.expression import (
    Call,
    Constant,
    Expression,
    Input,
    Part,
    Primitive,
    Slope,
    steps,
)

_MANY = 1 << 12
"""So many choices are faster on the bits, which spares a branch for each element."""


def _power(a: np.ndarray, b: np.ndarray, out: np.ndarray | None, dtype: DType) -> Any:
    """For a broadcast 0.5 NumPy takes a square root, which is not the power of -inf or of -0."""
    if (is_root := b == 0.5).any() and not (a > 0).all():
        a = np.where(is_root & (np.isinf(a) | (a == 0)), abs(a), a)
    return np.power(a, b, out, dtype=dtype)


def _negative(a: np.ndarray, out: np.ndarray | None, dtype: DType) -> Any:
    """NumPy 2.4's own misreads some strided inputs if `out` is strided too."""
    return np.subtract(dtype.type(-0.0), a, out, dtype=dtype)


_ARITHMETIC: dict[Primitive, Callable[..., Any]] = {
    Primitive.ADD: np.add,
    Primitive.SUBTRACT: np.subtract,
    Primitive.MULTIPLY: np.multiply,
    Primitive.DIVIDE: np.divide,
    Primitive.POW: _power,
    Primitive.NEGATIVE: _negative,
    Primitive.ABS: np.abs,
    Primitive.SQUARE: np.square,
    Primitive.SQRT: np.sqrt,
    Primitive.EXP: np.exp,
    Primitive.LOG: np.log,
    Primitive.SIN: np.sin,
    Primitive.COS: np.cos,
    Primitive.MINIMUM: np.minimum,
    Primitive.MAXIMUM: np.maximum,
    Primitive.CLIP: np.clip,
}
_PREDICATES: dict[Primitive, np.ufunc] = {
    Primitive.EQUAL: np.equal,
    Primitive.LESS: np.less,
    Primitive.LESS_EQUAL: np.less_equal,
    Primitive.LOGICAL_AND: np.logical_and,
    Primitive.LOGICAL_OR: np.logical_or,
}


class _Step(NamedTuple):
    """One call. Its numbers are places in the list of values."""

    function: Callable[..., np.ndarray]
    arguments: Callable[[list[Any]], tuple[Any, ...]]
    """Picks its operands from the values, and then its `out`, which is what its own place holds."""
    place: int
    spare: list[int]
    """Temporaries that it may overwrite."""
    dead: list[int]
    """Values that no later step reads."""


class Evaluator:
    """Computes each step once, in `dtype`, and drops or overwrites it after its last use.

    Truth values stay bool, which is faster, until arithmetic needs them.
    """

    def __init__(self, expressions: Sequence[Expression], dtype: DType) -> None:
        self._dtype = dtype
        nodes = steps(*expressions)
        places = {node: place for place, node in enumerate(nodes)}
        with np.errstate(over="ignore"):
            self._start: list[Any] = [
                np.array(node.value, dtype) if isinstance(node, Constant) else None
                for node in nodes
            ]
        self._inputs = [(places[node], node.index) for node in nodes if isinstance(node, Input)]
        self._results = [places[expression] for expression in expressions]
        calls = [node for node in nodes if isinstance(node, Call)]
        last_users = {x: call for call in calls for x in call.operands}
        # The result of a `where` may be its last operand itself.
        shared = {call.operands[-1] for call in calls if call.function is Primitive.WHERE}
        numbers = set(filter(_is_number, calls))
        self._outs = [(places[x], i) for i, x in enumerate(expressions) if x in numbers]
        self._steps = []
        for call in calls:
            assert not isinstance(call.function, Part)
            dead = [x for x in call.operands if last_users[x] == call and x not in expressions]
            spare = [x for x in dead if call in numbers and x in numbers and x not in shared]
            self._steps.append(
                _Step(
                    _function(call.function, dtype),
                    itemgetter(*(places[x] for x in (*call.operands, call))),
                    places[call],
                    [places[x] for x in spare],
                    [places[x] for x in dead],
                )
            )

    def __call__(
        self, tiles: Sequence[np.ndarray], shape: Shape, outs: Sequence[np.ndarray | None] = ()
    ) -> list[np.ndarray]:
        """Each expression's value, as `dtype` or bool. These and the tiles broadcast to `shape`.

        A value may be a tile itself. It may also be put in its one of `outs`, which are of `dtype`,
        as soon as it is known. No other array is changed.
        """
        values, dtype = self._start.copy(), self._dtype
        for place, index in self._inputs:
            tile = tiles[index]
            is_ready = tile.dtype is dtype or tile.dtype.kind == "b"
            values[place] = tile if is_ready else tile.astype(dtype, copy=False)
        for place, index in self._outs if outs else ():
            values[place] = outs[index]
        for function, arguments, place, spare, dead in self._steps:
            for at in spare:
                if values[place] is None and values[at].shape == shape:
                    values[place] = values[at]
            values[place] = function(*arguments(values))
            for at in dead:
                values[at] = None
        return [values[place] for place in self._results]


def _is_number(call: Call) -> bool:
    """Whether its result is always an array of its own, in the dtype of the arithmetic."""
    return call.function is not Primitive.WHERE and call.function not in _PREDICATES


def _function(function: Primitive | Activation | Slope, dtype: DType) -> Callable[..., Any]:
    """After its operands it takes `out`, which it is free to ignore."""

    def floats(x: np.ndarray) -> np.ndarray:
        return x if x.ndim and x.itemsize > 1 else np.array(x, dtype, ndmin=1)

    match function:
        case Activation():
            return lambda x, out: activate(function, floats(x), out)
        case Slope(activation):
            return lambda dy, z, out: activate_backward(activation, floats(dy), floats(z), out)
        case Primitive.WHERE:
            return _where
        case Primitive.MINIMUM | Primitive.MAXIMUM:  # these want `out` by name
            return lambda a, b, out: _ARITHMETIC[function](a, b, out=out, dtype=dtype)
    return _PREDICATES.get(function) or partial(_ARITHMETIC[function], dtype=dtype)


def _where(holds: np.ndarray, chosen: np.ndarray, other: np.ndarray, out: None) -> np.ndarray:
    if not holds.any():  # as is usual for ties, zeros and infinities
        return other
    if holds.size < _MANY or holds.dtype.kind != "b" or chosen.dtype != other.dtype:
        return np.where(holds, chosen, other)
    a, b = chosen.view(f"i{chosen.itemsize}"), other.view(f"i{other.itemsize}")
    bits: np.ndarray = (a ^ b) * holds
    bits ^= b
    return bits.view(other.dtype)
