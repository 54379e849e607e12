"""What an op's definition is written against.

A definition runs once for each kind of call, on tensors that have no data. It checks the
arguments, names its results and states its problems. It returns its gradient rule, which is
written the same way.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Self, TypeVar

from anydnn.arrays import dtypes
from anydnn.arrays.dtypes import DType
from anydnn.arrays.view import Order, Shape, packed_strides
from anydnn.engines.engine import Target
from anydnn.errors import ArgumentError, DTypeError, UnsupportedError
from anydnn.problems import checks
from anydnn.problems.elementwise import Copy, Upload
from anydnn.problems.problem import Blend, Problem, Storage, Tensor
from anydnn.runtime.work import Check, Task, Work
from anydnn.select import statements

P = TypeVar("P", bound=Problem)
R = TypeVar("R")
Rule = Callable[..., None]
"""Takes a trace and the gradient of each result, and writes each `Trace.gradient` that it wants."""


class Trace(Work):
    """One pass of one call.

    `operands` has the caller's arrays by name, those to be written too. `wrt` names the inputs
    whose gradients are wanted.
    """

    def __init__(
        self,
        operands: Mapping[str, Tensor],
        target: Target,
        blend: Blend,
        row_major: bool,
        wrt: Mapping[str, Tensor] | None = None,
        is_backward: bool = False,
    ) -> None:
        super().__init__()
        self.operands = operands
        self.target, self.device = target, target.device
        self._blend = blend
        self._row_major = row_major
        self._wrt = wrt or {}
        self._is_backward = is_backward
        self._is_draft = False
        self._rivals: list[Problem] = []
        self._held: list[object] = []
        """Kernels that were built to make a choice, so that the program need not build them."""
        self._staged: dict[Storage, Copy] = {}

    @property
    def contested(self) -> list[Problem]:
        """The first main problem of each statement. Their routes are the call's candidates."""
        return _first_main(self.tasks) + self._rivals

    @property
    def is_blended(self) -> bool:
        """Whether the call has an `alpha` or a `beta`."""
        return bool(self._blend)

    def wants(self, *names: str) -> bool:
        """Whether the gradient of any of these inputs is asked for; with no names, of any."""
        return any(name in self._wrt for name in names or self._wrt)

    def emit(self, problem: Problem, family: str | None = None) -> None:
        """Add main work, to which the options `engine` and `tune` apply.

        A backward pass gives the `family` that it has from `emit_forward`.
        """
        self._add(problem, True, family)

    def emit_forward(self, problem: P, both: Problem | None = None) -> tuple[P, str | None]:
        """As `emit`, where what is saved for the backward pass depends on the engine.

        Returns the problem with the engine's notes, and the family that can read them. `both` is
        the two passes as one problem, if they are to be chosen and tuned as that.
        """
        paired = statements.Paired(problem)
        if self.wants() and not self._is_draft:
            paired = statements.pair(problem, both, self.target)
        known = {tensor.storage for tensor in problem.tensors.values()}
        self.made += [t for t in paired.problem.tensors.values() if t.storage not in known]
        self._held.append(paired.settled)
        self._add(paired.problem, True, paired.engine)
        return paired.problem, paired.engine and paired.engine.partition(":")[0]

    def either(self, *ways: Callable[[Self], R]) -> R:
        """State the same work in the best of several ways, and return what that one returns.

        The best is the first that the engines know to be fastest, or else the first that they can
        run. Each may be called more than once, and must use only the trace that it is given.
        """
        start, drafts = len(self.tasks), []
        for way in ways:
            draft = self._fork()
            draft._is_draft = True
            way(draft)
            drafts.append(draft.tasks[start:])

        def take(index: int, is_last: bool) -> R:
            fork = self._fork()
            returned = ways[index](fork)
            if not (is_last or self._is_draft):
                fork._held += statements.settle(fork.tasks[start:], self.device)
            if not self.contested:
                others = drafts[:index] + drafts[index + 1 :]
                fork._rivals += [problem for tasks in others for problem in _first_main(tasks)]
            vars(self).update(vars(fork))
            return returned

        *better, last = statements.order(drafts, self.device)
        for index in better:
            with suppress(UnsupportedError):
                return take(index, False)
        return take(last, True)

    def assist(self, problem: Problem) -> None:
        """Add a copy or the like, which runs on whichever engine has it."""
        self._add(problem, False)

    def result(self, shape: Shape, dtype: DType, order: Order | None, name: str = "out") -> Tensor:
        """The next result: the caller's array called `name`, or a new one in memory `order`.

        One problem has to write each of its elements, once, because that write may blend. In a
        forward pass the gradient rule may read it.
        """
        return self._result(shape, [dtype], order, name)

    def adjoint(self, shape: Shape, dtype: DType, order: Order | None, name: str = "out") -> Tensor:
        """As `result`, for a gradient. The caller may sum 16-bit ones in a float32 array."""
        return self._result(shape, dtypes.of_gradient(dtype), order, name)

    def no_result(self) -> None:
        """The next of several results is None, and so is its gradient."""
        self.absent.add(len(self.results) + len(self.absent))

    def gradient(self, name: str) -> Tensor:
        """As `adjoint`, for the gradient of the input `name`."""
        like = self._wrt[name]
        return self.adjoint(like.shape, like.dtype, like.order, gradient_name(name))

    def saved(self, shape: Shape, dtype: DType, order: Order | None = None) -> Tensor:
        """A tensor that lasts until the gradient rule has no more use for it."""
        return self.keep(Tensor.empty(shape, dtype, order))

    def keep(self, temporary: Tensor) -> Tensor:
        """Make a temporary last, as a `saved` tensor does."""
        self.made.append(replace(temporary, widens=None))
        return temporary

    def check(self, operands: Tensor | tuple[Tensor, ...], check: Callable[..., None]) -> None:
        """Have `check` see the operands' values before each launch, if all are on the host.

        Values on a GPU could not be seen without waiting for it.
        """
        operands = operands if isinstance(operands, tuple) else (operands,)
        if not self.device.is_gpu or all(operand.on_host for operand in operands):
            self.checks.append(Check(operands, check))

    def on_device(self, tensor: Tensor) -> Tensor:
        """Any view of what may be host data, for an engine that reads it on the device."""
        if not tensor.on_host or not self.device.is_gpu:
            return tensor
        low, high = tensor.extent
        count = (high - low) // tensor.dtype.itemsize
        spanned = replace(tensor, shape=(count,), strides=(1,), offset=tensor.offset + low)
        self.assist(Upload(spanned, uploaded := spanned.like()))
        return replace(tensor, storage=uploaded.storage, offset=-low, on_host=False)

    def reading(self, tensor: Tensor, shape: Shape) -> Tensor:
        """An input reshaped: a view if there is one, else a copy."""
        view = tensor.reshape(shape)
        if view is None:
            view = Tensor.empty(shape, tensor.op_dtype)
            self.assist(Copy(tensor, _reshaped(view, tensor.shape)))
        return view

    def writing(self, tensor: Tensor, shape: Shape) -> Tensor:
        """An output reshaped: a view if there is one, else a stand-in that is copied to it."""
        view = tensor.reshape(shape)
        if view is None:
            view = tensor.staging(shape, None)
            self._stage(_reshaped(view, tensor.shape), tensor)
        return view

    def _result(self, shape: Shape, allowed: list[DType], order: Order | None, name: str) -> Tensor:
        """`allowed` has the op's own dtype first."""
        given, blend, dtype = self.operands.get(name), self._blend, allowed[0]
        if given is None:
            given = self.saved(shape, dtype, None if self._row_major else order)
            blend = Blend(blend & Blend.SCALE)
        else:
            checks.shaped(name, given, shape, "the result's")
            if given.dtype not in allowed:
                wider = "".join(f", or {other}" for other in allowed[1:])
                raise DTypeError(
                    f"{name} must have dtype {dtype}, the result's{wider}; got {given.dtype}"
                )
        self.results[name] = given
        result = replace(given, blend=blend, widens=None if given.dtype == dtype else dtype)
        if blend and self._wrt and not self._is_backward:
            return self._stage(self.keep(result.staging(shape, order)), result)
        return result

    def _stage(self, stand_in: Tensor, tensor: Tensor) -> Tensor:
        self._staged[stand_in.storage] = Copy(stand_in, tensor)
        return stand_in

    def _fork(self) -> Self:
        """A trace that goes on from here, and leaves this one as it is."""
        fork = copy(self)
        for name, value in vars(self).items():
            if isinstance(value, list | dict | set):
                setattr(fork, name, value.copy())
        return fork

    def _add(self, problem: Problem, is_main: bool, engine: str | None = None) -> None:
        options = self.target.options._replace(engine=engine) if engine else self.target.options
        self.tasks.append(Task(problem, options, is_main))
        for tensor in problem.written.values():
            if tensor.storage in self._staged:
                self.assist(self._staged.pop(tensor.storage))


def gradient_name(name: str) -> str:
    """What errors call the array that takes the gradient of `name`."""
    return f"out[{name!r}]"


def parse_blend(alpha: object, beta: object, has_out: bool) -> tuple[Blend, float, float]:
    scale, keep = checks.number("alpha", alpha), checks.number("beta", beta)
    if keep and not has_out:
        raise ArgumentError(f"beta is {beta!r}, but there is no out to blend with; pass out")
    return Blend((scale != 1) * Blend.SCALE | bool(keep) * Blend.ADD), scale, keep


def _first_main(tasks: list[Task]) -> list[Problem]:
    return [task.problem for task in tasks if task.is_main][:1]


def _reshaped(packed: Tensor, shape: Shape) -> Tensor:
    return replace(packed, shape=shape, strides=packed_strides(shape))
