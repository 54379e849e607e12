"""`plan`: choose once, call many times."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

from anydnn import settings
from anydnn.arrays.library import Recognizer
from anydnn.arrays.operands import Reading, prefixed
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph import trees
from anydnn.graph.op import NAMED_ERRORS, UNBLENDED, Arguments, Op, current, of, plain
from anydnn.graph.traced import Traced
from anydnn.problems.problem import Blend
from anydnn.runtime.operands import Operands
from anydnn.runtime.program import Program
from anydnn.select import choice

R = TypeVar("R")

_VARIANTS = 32


class _Repeat(NamedTuple):
    """The last call that had nothing but arrays by position and ``out``."""

    program: Program
    pointers: list[int]
    recognize: Recognizer | None = None
    repeat: Callable[[list[Any]], bool] | None = None


class Plan(Generic[R]):
    """An op with its parameters and options fixed, for arrays of one shape and dtype.

    Call it with the op's arrays, by position or by name, and if the op has them ``out``,
    ``alpha`` and ``beta``. Arrays with other strides, alignment or library are planned for when
    they come. Any thread may call it.
    """

    def __init__(self, op: Op, arguments: Arguments) -> None:
        self._op = op
        self._options = settings.current()
        arguments = trees.mapped(_planned_for, arguments) if current.get() else arguments
        reading = op.read(arguments)
        blend, _, _ = op.blend(arguments)
        self._planned = op.planned(arguments, reading, blend)
        self._program = self._planned.program
        self._programs: dict[Hashable, Program] = {(reading.key, blend): self._program}
        # Arrays are not kept. Seeds and lengths are, as defaults.
        tensors = self._program.operands.tensors
        dropped = {name.partition("[")[0] for name, t in tensors.items() if not t.on_host}
        self._arguments = {
            name: None if name in dropped else plain(value) if name in op.parameter_names else value
            for name, value in arguments.items()
        }
        # The quick way in: the leading inputs by position, and nothing else but out.
        leading = [a == b for a, b in zip(op.positional, op.inputs, strict=False)]
        is_quick = op.is_plain_on(arguments) and blend is Blend.NONE and "out" in op.array_names
        counts = range(1, [*leading, False].index(False) + 1) if is_quick else ()
        self._last = _Repeat(self._program, [])
        self._absent = {count: (None,) * (len(op.inputs) - count) for count in counts}

    @property
    def engine(self) -> str:
        """The name of what runs: family, colon, candidate, and a "+" for each adapter step."""
        return self._program.engine

    @property
    def workspace_size(self) -> int:
        """The bytes of scratch that the engine takes, apart from packed copies of operands."""
        return self._program.schedule.workspace_size

    @cached_property
    def candidates(self) -> tuple[str, ...]:
        """The name of everything that can run, in order of preference. Asking builds them all."""
        trace = self._planned.trace
        with trace.device.active():
            return tuple(n for p in trace.contested for n in choice.candidates(p, trace.target))

    __reduce__ = Program.__reduce__

    def __repr__(self) -> str:
        return f"<Plan for {self._op.name} on {self._program.device}: {self.engine}>"

    def __call__(self, *args: Any, out: Any = None, **kwargs: Any) -> R:
        if scope := current.get():
            return self._traced(scope, args, kwargs, out)
        op, arrays = self._op, [*args, out]
        program, pointers, recognize, repeat = self._last
        try:
            if recognize and not kwargs and recognize(arrays):
                if not (repeat and repeat(arrays)):
                    program.run(arrays, pointers.copy(), 1.0, 0.0, None, True)
                    if not repeat and (repeat := program.repeater(pointers)):
                        self._last = _Repeat(program, pointers, recognize, repeat)
                return out  # type: ignore[no-any-return]
            absent = None if kwargs else self._absent.get(len(args))
            if absent is None:
                arguments = self._bind(args, kwargs, out)
                reading, out = op.read(arguments), arguments.get("out")
                blend, alpha, beta = op.blend(arguments)
            else:
                reading = Reading((*args, *absent, out), op.array_names)
                blend, alpha, beta = UNBLENDED
            found = self._programs.get((reading.key, blend))
            program = found or self._variant(self._bind(args, kwargs, out), reading, blend)
            if absent is not None and out is not None:
                self._remember(arrays, program, reading.pointers)
            program.run(reading.holders, reading.pointers, alpha, beta, None, out is not None)
        except NAMED_ERRORS as error:
            raise prefixed(error, f"{op.name}: ") from None
        result: R = program.results(reading.holders, out)
        return result

    def _traced(self, scope: Any, args: tuple[Any, ...], kwargs: Arguments, out: Any) -> R:
        try:
            arguments = self._bind(args, kwargs, out)
        except NAMED_ERRORS as error:
            raise prefixed(error, f"{self._op.name}: ") from None
        with settings.under(self._options):
            result: R = scope.call(self._op, arguments)
        return result

    def _remember(self, arrays: list[Any], program: Program, pointers: list[int]) -> None:
        """Once the same addresses have come twice, note how to know them without a `Reading`."""
        if pointers != self._last.pointers:
            self._last = _Repeat(program, pointers.copy())
        elif len(arrays) == len({*pointers}) and len({*program.operands.libraries}) == 1:
            self._last = _Repeat(program, pointers.copy(), program.library.recognizer(arrays))

    def _bind(self, args: tuple[Any, ...], kwargs: Arguments, out: Any) -> Arguments:
        op = self._op
        given = dict(zip(op.positional, args, strict=False), **kwargs)
        is_distinct = len(given) == len(args) + len(kwargs)
        if out is not None:
            given["out"] = out
        if not is_distinct or not given.keys() <= self._arguments.keys():
            raise DTypeError(
                f"this plan takes {', '.join(self._arguments)}; got {len(args)} arguments by "
                f"position and {list(kwargs)}"
            )
        for name in given.keys() & op.parameter_names:
            if plain(given[name]) != self._arguments[name]:
                raise ArgumentError(
                    f"{name} is {self._arguments[name]!r} in this plan; got {given[name]!r}"
                )
        return self._arguments | given

    def _variant(self, arguments: Arguments, reading: Reading, blend: Blend) -> Program:
        planned = self._program.operands
        expected = {name: tensor for name, tensor in planned.tensors.items() if name != "out"}
        named = zip(reading.names, reading.arrays, strict=True)
        present = {name for name, array in named if array is not None and name != "out"}
        for name in sorted(present ^ expected.keys()):
            state = "was not planned for" if name in present else "is missing"
            raise ArgumentError(f"{name} {state}; this plan takes {list(expected)}")
        operands = Operands.describe(reading)
        if operands.device is not planned.device:
            raise ArgumentError(
                f"this plan is for {planned.device}; got arrays on {operands.device}"
            )
        for name, tensor in expected.items():
            came = operands.tensors[name]
            if came.shape != tensor.shape:
                raise ArgumentError(
                    f"{name} was planned with shape {tensor.shape}; got {came.shape}"
                )
            if came.dtype != tensor.dtype:
                raise DTypeError(f"{name} was planned with dtype {tensor.dtype}; got {came.dtype}")
        program = self._op.planned(arguments, reading, blend, (), self._options).program
        if len(self._programs) >= _VARIANTS:
            self._programs = {}
        self._programs[reading.key, blend] = program
        return program


def _planned_for(name: str, leaf: Any) -> Any:
    return leaf._operand().array if isinstance(leaf, Traced) else leaf


def plan(f: Callable[..., R], /, *args: Any, **kwargs: Any) -> Plan[R]:
    """Choose how to run an op on arrays like these, under the options in force now.

    Nothing is run on the arrays, and they are not kept. Calling the plan is the cheapest way to
    run the op, above all with ``out``: on a GPU, a call that keeps coming on the same memory is
    replayed from a CUDA graph.

    Parameters
    ----------
    f : op
        Such as `conv`.
    *args, **kwargs
        Its arguments.

    Examples
    --------
    >>> x, w = np.ones((1, 1, 4)), np.ones((1, 1, 3))
    >>> run = dnn.plan(dnn.conv, x, w, padding=1)
    >>> run(x, w)
    array([[[2., 3., 3., 2.]]])
    >>> run.engine in run.candidates
    True
    """
    op = of("plan", f)
    try:
        return Plan(op, op.bind(args, kwargs))
    except NAMED_ERRORS as error:
        raise prefixed(error, f"{op.name}: ") from None
