"""Pointwise expressions: graphs that say how one element follows from the inputs at its place.

Every value is a float of the problem's arithmetic. A comparison gives 1 or 0, and a condition
holds unless it is 0. ``==`` compares two expressions, so elements are compared with `equal`.

Nodes that are written alike are one node, however they were made. Work on an expression goes
through its `steps`, and so takes each of them once.

>>> x, y = inputs(2)
>>> substitute(sqrt(x), [x * x + y * y]) == sqrt(x * x + y * y)
True
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NoReturn, TypeAlias

from anydnn.problems.activation import Activation

Operand: TypeAlias = "Expression | float"


class Primitive(Enum):
    """The functions that engines implement. Each means what its namesake in NumPy does."""

    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    POW = auto()
    NEGATIVE = auto()
    ABS = auto()
    SQUARE = auto()
    SQRT = auto()
    EXP = auto()
    LOG = auto()
    SIN = auto()
    COS = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    CLIP = auto()
    EQUAL = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    LOGICAL_AND = auto()
    LOGICAL_OR = auto()
    WHERE = auto()

    def __call__(self, *operands: Operand) -> "Expression":
        return Call(self, tuple(x if isinstance(x, Expression) else Constant(x) for x in operands))


class Part(Enum):
    """Functions of a complex number. They are written out before an engine sees them."""

    REAL = auto()
    CONJUGATE = auto()
    TURNED = auto()
    """Times i."""

    def __call__(self, x: "Expression") -> "Expression":
        return Call(self, (x,))


@dataclass(frozen=True)
class Slope:
    """The function of ``(dy, z)`` that `sloped` describes."""

    activation: Activation


def _operator(
    primitive: Primitive, swapped: bool = False
) -> Callable[["Expression", Operand], "Expression"]:
    return lambda a, b: primitive(b, a) if swapped else primitive(a, b)


class Expression:
    """An `Input`, a `Constant` or a `Call`."""

    _digest: bytes
    """Of the node and all that it depends on. Comparing these takes no walk through the graph."""

    __add__, __radd__ = _operator(Primitive.ADD), _operator(Primitive.ADD, True)
    __sub__, __rsub__ = _operator(Primitive.SUBTRACT), _operator(Primitive.SUBTRACT, True)
    __mul__, __rmul__ = _operator(Primitive.MULTIPLY), _operator(Primitive.MULTIPLY, True)
    __truediv__, __rtruediv__ = _operator(Primitive.DIVIDE), _operator(Primitive.DIVIDE, True)
    __pow__, __rpow__ = _operator(Primitive.POW), _operator(Primitive.POW, True)
    __lt__, __gt__ = _operator(Primitive.LESS), _operator(Primitive.LESS, True)
    __le__, __ge__ = _operator(Primitive.LESS_EQUAL), _operator(Primitive.LESS_EQUAL, True)
    __and__, __or__ = _operator(Primitive.LOGICAL_AND), _operator(Primitive.LOGICAL_OR)

    def __neg__(self) -> "Expression":
        return Primitive.NEGATIVE(self)

    def __abs__(self) -> "Expression":
        return Primitive.ABS(self)

    def __bool__(self) -> NoReturn:
        raise TypeError("an expression has no truth value; use where, & and |")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def _identify(self, label: str, *operands: "Expression") -> None:
        text = b"".join([label.encode(), b"\0", *(x._digest for x in operands)])
        object.__setattr__(self, "_digest", hashlib.blake2b(text, digest_size=20).digest())


@dataclass(frozen=True, eq=False)
class Input(Expression):
    index: int

    def __post_init__(self) -> None:
        self._identify(f"input {self.index}")


@dataclass(frozen=True, eq=False)
class Constant(Expression):
    """NaN equals itself here, and -0.0 does not equal 0.0."""

    value: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", float(self.value))
        self._identify(self.value.hex())


@dataclass(frozen=True, eq=False, repr=False)
class Call(Expression):
    function: Primitive | Part | Activation | Slope
    operands: tuple[Expression, ...]

    def __post_init__(self) -> None:
        self._identify(str(self.function), *self.operands)

    def __repr__(self) -> str:
        """Each call once, under a number by which later ones refer to it."""
        names: dict[Expression, str] = {}
        lines: list[str] = []
        for step in steps(self):
            if isinstance(step, Call):
                names[step] = f"%{len(lines)}"
                operands = ", ".join(names.get(x) or repr(x) for x in step.operands)
                lines.append(f"{names[step]} = {step.function}({operands})")
        return f"<{'; '.join(lines)}>"


X = Input(0)
"""The first input. As a whole expression, it is the identity."""

square, sqrt, exp, log = Primitive.SQUARE, Primitive.SQRT, Primitive.EXP, Primitive.LOG
sin, cos, equal, where = Primitive.SIN, Primitive.COS, Primitive.EQUAL, Primitive.WHERE
minimum, maximum, clip = Primitive.MINIMUM, Primitive.MAXIMUM, Primitive.CLIP


def sign(x: Expression) -> Expression:
    """It is 0 for NaN, as in PyTorch."""
    return (x > 0) - (x < 0)


def activated(activation: Activation, x: Expression) -> Expression:
    return Call(activation, (x,)) if activation else x


def sloped(activation: Activation, dy: Expression, z: Expression) -> Expression:
    """``dy * activation'``. `z` is its input if it `needs_input`, and otherwise its result."""
    return Call(Slope(activation), (dy, z)) if activation else dy


def inputs(count: int) -> tuple[Input, ...]:
    return tuple(map(Input, range(count)))


def steps(*expressions: Expression) -> list[Expression]:
    """The distinct nodes, from left to right, with operands before their users."""
    done: dict[Expression, None] = {}
    pending = [(expression, False) for expression in reversed(expressions)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready or not isinstance(node, Call):
            done[node] = None
        elif node not in done:
            pending += [(node, True), *((x, False) for x in reversed(node.operands))]
    return list(done)


def inputs_of(*expressions: Expression) -> list[int]:
    """The indices of the inputs that they read, in rising order."""
    return sorted(step.index for step in steps(*expressions) if isinstance(step, Input))


def substitute(
    expression: Expression, values: Sequence[Expression] | Mapping[int, Expression]
) -> Expression:
    """With ``values[i]`` in the place of input i, for all inputs at once."""
    new: dict[Expression, Expression] = {}
    for step in steps(expression):
        if isinstance(step, Call):
            new[step] = Call(step.function, tuple(new[x] for x in step.operands))
        else:
            new[step] = values[step.index] if isinstance(step, Input) else step
    return new[expression]
