"""An op: its one definition, and the way from a public call to its program."""

import inspect
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from anydnn import settings
from anydnn.arrays import dtypes
from anydnn.arrays.operands import prefixed, read
from anydnn.arrays.transfer import recording
from anydnn.errors import ArgumentError, DTypeError, UnsupportedError
from anydnn.planning import cache
from anydnn.planning.operands import Operands
from anydnn.planning.program import Program
from anydnn.planning.trace import Rule, Trace, parse_blend
from anydnn.problems.problem import Blend
from anydnn.settings import Options

A = TypeVar("A")
"""An array of any library. A result is of the same kind."""
F = TypeVar("F", bound=Callable[..., Any])

NAMED_ERRORS = (ArgumentError, DTypeError, UnsupportedError)
"""These get the op's name before their message."""

_ONE, _ZERO = 1, 0
_UNBLENDED = (Blend.NONE, 1.0, 0.0)


@dataclass(frozen=True, eq=False)
class Planned:
    """The forward pass of one kind of call, and under `vjp` what its backward pass starts from."""

    program: Program
    rule: Rule | None
    wrt: tuple[str, ...]


class Op:
    """Wraps a definition: ``define(trace, *arrays, **parameters) -> gradient rule``.

    The definition's positional parameters are the op's arrays. Those without a default of None
    in the public function are required. Every other parameter of the public function, except
    ``out``, ``alpha`` and ``beta``, goes into the cache key, so that none can be left out of it.

    `in_place` names the inputs that ``out`` may be.
    """

    def __init__(self, define: Callable[..., Rule | None], in_place: tuple[str, ...] = ()) -> None:
        self.define = define
        self.in_place = in_place
        _, *declared = inspect.signature(define).parameters.values()
        self.inputs = tuple(p.name for p in declared if p.kind is p.POSITIONAL_OR_KEYWORD)
        self.array_names = (*self.inputs, "out")

    def public(self, function: F) -> F:
        """Decorates the public function, whose body is ``return op.call(first, locals())``."""
        self.name = function.__name__
        self.signature = inspect.signature(function)
        declared = self.signature.parameters
        self.parameter_names = [
            n for n in declared if n not in (*self.array_names, "alpha", "beta")
        ]
        self.positional = [n for n, p in declared.items() if p.kind is not p.KEYWORD_ONLY]
        self.defaults = {n: p.default for n, p in declared.items() if p.default is not p.empty}
        self._arrays = _getter(self.array_names)
        self._parameters = _getter(self.parameter_names)
        _OPS[function] = self
        return function

    def call(self, first: A, arguments: dict[str, Any]) -> A:
        """Run the op. `first`, its first array, only lends the result its type."""
        try:
            arrays = self._arrays(arguments)
            holders, pointers, forms = read(arrays, self.array_names)
            blend, alpha, beta = self.blend(arguments)
            program = self.planned(arguments, holders, pointers, forms, blend).program
            program.run(holders, pointers, alpha, beta)
        except NAMED_ERRORS as error:
            raise prefixed(error, f"{self.name}: ") from None
        result: A = results(program, holders, arrays[-1])
        return result

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Every argument by name, as the public function would see them."""
        given = dict(zip(self.positional, args, strict=False), **kwargs)
        arguments = self.defaults | given
        if (
            len(given) != len(args) + len(kwargs)
            or arguments.keys() != self.signature.parameters.keys()
        ):
            try:
                self.signature.bind(*args, **kwargs)
            except TypeError as error:
                raise DTypeError(str(error)) from None
        return arguments

    def arrays(self, arguments: dict[str, Any]) -> tuple[Any, ...]:
        return self._arrays(arguments)

    def blend(self, arguments: dict[str, Any]) -> tuple[Blend, float, float]:
        if "beta" not in arguments or (arguments["alpha"] is _ONE and arguments["beta"] is _ZERO):
            return _UNBLENDED
        return parse_blend(arguments["alpha"], arguments["beta"], arguments["out"] is not None)

    def planned(
        self,
        arguments: dict[str, Any],
        holders: list[Any],
        pointers: list[int],
        forms: Hashable,
        blend: Blend,
        wrt: tuple[str, ...] | None = (),
        options: Options | None = None,
    ) -> Planned:
        """Find the call's plan, or make it. A `wrt` of None means every floating-point input."""
        options = options or settings.current()
        values = self._parameters(arguments)
        # The types keep True and 1.0, which are refused, from finding the plan for 1.
        found: Planned | None = cache._find(
            (self, forms, blend, wrt, options, values, *map(type, values))
        )
        if found is None:
            values = tuple(map(plain, values))
            key = (self, forms, blend, wrt, options, values, *map(type, values))
            found = cache._find(key)
            if found is None:
                parameters = dict(zip(self.parameter_names, values, strict=True))
                operands = self._describe(arguments, holders, pointers)
                found = self._plan(operands, parameters, blend, wrt, options)
                cache._keep(key, found)
        return found

    def _describe(
        self, arguments: dict[str, Any], holders: list[Any], pointers: list[int]
    ) -> Operands:
        for name in self.array_names:
            if arguments[name] is None and name not in self.defaults:
                raise DTypeError(f"{name} must be an array; got None")
        return Operands.describe(self.array_names, self._arrays(arguments), holders, pointers)

    def _plan(
        self,
        operands: Operands,
        parameters: dict[str, Any],
        blend: Blend,
        wrt: tuple[str, ...] | None,
        options: Options,
    ) -> Planned:
        tensors, library = operands.tensors, operands.libraries[0]
        offered = [n for n in self.inputs if n in tensors and tensors[n].dtype in dtypes.FLOATS]
        wanted = tuple(name for name in offered if wrt is None or name in wrt)
        trace = Trace(tensors, blend, library.row_major, {name: tensors[name] for name in wanted})
        rule = self.define(trace, *map(tensors.get, self.inputs), **parameters)
        if wrt != () and rule is None:
            raise ArgumentError("has no gradient, so vjp cannot take it")
        if set(wrt or ()) - set(wanted):
            raise ArgumentError(f"wrt must name arrays out of {offered}; got {list(wrt or ())}")
        # The gradient rule may read an input, so under vjp none is overwritten.
        program = Program(trace, operands, library, options, () if wanted else self.in_place)
        return Planned(program, rule, wanted)


_OPS: dict[object, Op] = {}


def op(*, in_place: tuple[str, ...] = ()) -> Callable[[Callable[..., Rule | None]], Op]:
    """Decorates a definition."""
    return lambda define: Op(define, in_place)


def of(caller: str, function: object) -> Op:
    """The op behind a public function."""
    found = _OPS.get(function) if isinstance(function, Hashable) else None
    if found is None:
        raise DTypeError(f"{caller}: f must be an anydnn op, such as anydnn.conv; got {function!r}")
    return found


def results(program: Program, holders: list[Any], out: Any) -> Any:
    """What the user gets once `program` has run."""
    if out is not None:
        return out
    if len(program.result_slots) == 1:
        return delivered(program, holders[program.result_slots[0]])
    return tuple(delivered(program, holders[slot]) for slot in program.result_slots)


def delivered(program: Program, holder: Any) -> Any:
    """Inside `capture` a result is written again on each replay, so it stays a holder."""
    library = program.library
    return library.deliver(holder) if library.immutable and recording.get() is None else holder


def plain(value: Any) -> Any:
    """A parameter with tuples for its lists and small arrays, and Python's numbers for NumPy's."""
    if hasattr(value, "tolist") and not isinstance(value, type) and math.prod(value.shape) <= 64:
        value = value.tolist()
    return tuple(map(plain, value)) if isinstance(value, list | tuple | range) else value


def _getter(names: Sequence[str]) -> Callable[[dict[str, Any]], tuple[Any, ...]]:
    if len(names) > 1:
        return operator.itemgetter(*names)
    return lambda arguments: tuple(arguments[name] for name in names)
