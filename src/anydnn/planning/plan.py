"""`plan`: choose once, call many times."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, Generic, TypeVar

from anydnn import settings
from anydnn.arrays.operands import prefixed, read
from anydnn.errors import ArgumentError, DTypeError
from anydnn.planning.op import NAMED_ERRORS, Op, of, plain, results
from anydnn.planning.operands import Operands
from anydnn.planning.program import Program
from anydnn.problems.problem import Blend

R = TypeVar("R")

_VARIANTS = 32


class Plan(Generic[R]):
    """An op with its parameters and options fixed, for arrays of one shape and dtype.

    Call it with the op's arrays, by position or by name, and if the op has them ``out``,
    ``alpha`` and ``beta``. Arrays with other strides, alignment or library are planned for when
    they come. Any thread may call it.
    """

    def __init__(self, op: Op, arguments: dict[str, Any]) -> None:
        self._op = op
        self._options = settings.current()
        arrays = op.arrays(arguments)
        holders, pointers, forms = read(arrays, op.array_names)
        blend, _, _ = op.blend(arguments)
        self._program = op.planned(arguments, holders, pointers, forms, blend).program
        self._programs: dict[Hashable, Program] = {(forms, blend): self._program}
        # Lists are copied, and the arrays are not kept.
        self._arguments = {
            n: None if n in op.array_names else plain(v) for n, v in arguments.items()
        }
        leading = [a == b for a, b in zip(op.positional, op.inputs, strict=False)]
        counts = range(1, [*leading, False].index(False) + 1)
        unblended = counts if blend is Blend.NONE else ()
        self._absent = {count: (None,) * (len(op.inputs) - count) for count in unblended}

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
        return tuple(self._program.candidates())

    def __repr__(self) -> str:
        return f"<Plan for {self._op.name} on {self._program.device}: {self.engine}>"

    def __call__(self, *args: Any, out: Any = None, **kwargs: Any) -> R:
        op = self._op
        try:
            absent = None if kwargs else self._absent.get(len(args))
            if absent is None:
                arguments = self._bind(args, kwargs, out)
                arrays = op.arrays(arguments)
                blend, alpha, beta = op.blend(arguments)
            else:
                arrays = (*args, *absent, out)
                blend, alpha, beta = Blend.NONE, 1.0, 0.0
            holders, pointers, forms = read(arrays, op.array_names)
            program = self._programs.get((forms, blend))
            if program is None:
                program = self._variant(arrays, holders, pointers, forms, blend)
            program.run(holders, pointers, alpha, beta)
        except NAMED_ERRORS as error:
            raise prefixed(error, f"{op.name}: ") from None
        result: R = results(program, holders, out)
        return result

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> dict[str, Any]:
        op = self._op
        given = dict(zip(op.positional, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs) or not given.keys() <= self._arguments.keys():
            raise DTypeError(f"this plan takes {op.signature}; got {len(args)} and {list(kwargs)}")
        for name in given.keys() & op.parameter_names:
            if plain(given[name]) != self._arguments[name]:
                raise ArgumentError(
                    f"{name} is {self._arguments[name]!r} in this plan; got {given[name]!r}"
                )
        return self._arguments | {"out": out} | given

    def _variant(
        self,
        arrays: tuple[Any, ...],
        holders: list[Any],
        pointers: list[int],
        forms: Hashable,
        blend: Blend,
    ) -> Program:
        op, planned = self._op, self._program.operands
        for name, array in zip(op.inputs, arrays, strict=False):
            if (array is None) == (name in planned.tensors):
                state = "is missing" if array is None else "was not planned for"
                raise ArgumentError(f"{name} {state}; this plan takes {list(planned.tensors)}")
        operands = Operands.describe(op.array_names, arrays, holders, pointers)
        if operands.device is not planned.device:
            raise ArgumentError(
                f"this plan is for {planned.device}; got arrays on {operands.device}"
            )
        for name in (name for name in op.inputs if name in planned.tensors):
            expected, came = planned.tensors[name], operands.tensors[name]
            if came.shape != expected.shape:
                raise ArgumentError(
                    f"{name} was planned with shape {expected.shape}; got {came.shape}"
                )
            if came.dtype != expected.dtype:
                raise DTypeError(
                    f"{name} was planned with dtype {expected.dtype}; got {came.dtype}"
                )
        arguments = self._arguments | dict(zip(op.array_names, arrays, strict=True))
        program = op.planned(arguments, holders, pointers, forms, blend, (), self._options).program
        if len(self._programs) >= _VARIANTS:
            self._programs = {}
        self._programs[forms, blend] = program
        return program


def plan(f: Callable[..., R], /, *args: Any, **kwargs: Any) -> Plan[R]:
    """Choose how to run an op on arrays like these, under the options in force now.

    Nothing is run on the arrays, and they are not kept. Calling the plan is the cheapest way to
    run the op, above all with ``out``.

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
