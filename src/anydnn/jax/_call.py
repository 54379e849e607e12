"""A call of an op, described without its arrays. It means the same in any process."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.host import HostData
from anydnn.arrays.jax import LIBRARY
from anydnn.arrays.operands import Reading
from anydnn.arrays.placeholder import Placeholder
from anydnn.arrays.view import Shape, View, packed_strides
from anydnn.cuda.device import CPU, Device
from anydnn.graph import adjoint
from anydnn.graph.bundles import Unpacked
from anydnn.graph.op import Arguments, Op, Planned
from anydnn.graph.trace import Trace
from anydnn.lazy import lazy
from anydnn.ops.rnn_weights import weights_over
from anydnn.problems.network import Network
from anydnn.problems.problem import Blend, Storage
from anydnn.runtime.work import Work
from anydnn.settings import Options

Key = str | int
"""An operand by its name, or a result by its place."""


class Operand(NamedTuple):
    name: str
    shape: Shape
    dtype: dtypes.DType
    number: complex | None = None
    """If it is no array, but a number that is part of the call."""


class Port(NamedTuple):
    """An array that goes into a pass or comes out of it. A gradient has the key of its value."""

    key: Key
    shape: Shape
    dtype: dtypes.DType


@dataclass(frozen=True)
class _Table:
    arrays: dict[str, Any]
    description: Hashable

    def _unpacked(self, _: str) -> Unpacked:
        return Unpacked(self.arrays, self.description, list)


@dataclass(frozen=True, eq=False)
class Call:
    """Two calls are equal if they print alike, which tells 1 from True and 0.0 from -0.0."""

    op: Op
    parameters: Arguments
    operands: tuple[Operand, ...]
    bundles: dict[str, Hashable]
    """The description of each."""
    alpha: float
    options: Options
    wrt: tuple[str, ...] = field(default=())
    """The operands whose gradients a backward pass will give."""

    @lazy
    def _identity(self) -> str:
        return repr((id(self.op), *[getattr(self, name) for name in self.__dataclass_fields__]))

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self._identity == other._identity

    @lazy
    def shapes(self) -> dict[str, Shape]:
        """Of the operands that are arrays."""
        return {name: shape for name, shape, _, number in self.operands if number is None}

    @property
    def blend(self) -> Blend:
        return Blend.NONE if self.alpha == 1 else Blend.SCALE

    @property
    def outline(self) -> Planned:
        """A plan that builds no kernel: for the errors and shapes, which no device changes."""
        return _outline(self)

    @property
    def results(self) -> list[Port]:
        tensors = self.outline.trace.results.values()
        return [Port(place, y.shape, y.dtype) for place, y in enumerate(tensors)]

    def ports(self, names: Collection[str]) -> list[Port]:
        return [Port(*operand[:3]) for operand in self.operands if operand.name in names]

    def reshaped(self, shapes: Mapping[str, Shape], **parameters: Any) -> "Call":
        operands = tuple(o._replace(shape=shapes.get(o.name, o.shape)) for o in self.operands)
        return replace(self, operands=operands, parameters=self.parameters | parameters)

    def complete(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """Every operand, given those that are arrays."""
        return {
            name: arrays[name] if number is None else HostData(number, dtype)
            for name, _, dtype, number in self.operands
        }

    def arguments(self, operands: Mapping[str, Any]) -> Arguments:
        """Those of the public function."""
        arguments = {name: operands.get(name) for name in self.op.array_names} | self.parameters
        for name, description in self.bundles.items():
            if isinstance(description, tuple):  # a table, whose parts have names of their own
                rows = {part: a for part, a in operands.items() if part not in self.op.array_names}
                arguments[name] = _Table(rows, description)
                continue
            parts = [array for part, array in operands.items() if input_of(part) == name]
            is_list = not isinstance(description, Network)
            arguments[name] = parts if is_list else weights_over(description, *parts)  # type: ignore[arg-type]
        return arguments | ({"alpha": self.alpha, "beta": 0} if self.op.blends else {})

    def plan(self, device: Device, options: Options) -> Planned:
        """For row-major arrays. So a channels-last call reads XLA's buffers as they are."""
        views = {name: View(s, packed_strides(s), dtype) for name, s, dtype, _ in self.operands}
        operands = self.complete({n: Placeholder(v, device, LIBRARY) for n, v in views.items()})
        reading = Reading(list(operands.values()), list(operands))
        wrt = tuple(dict.fromkeys(map(input_of, self.wrt)))
        return self.op.trace(self.arguments(operands), reading, self.blend, wrt, options)


@dataclass(frozen=True)
class Pass:
    """The forward pass of a call, or its backward pass.

    A backward pass takes the call's arrays, then its results if it reads them, then the `dys`.
    """

    call: Call
    dys: tuple[int, ...] = ()
    """The results that have a gradient. If there are none, it is the forward pass."""
    takes_results: bool = False

    def __repr__(self) -> str:
        wrt = ", ".join(self.call.wrt)
        return f"{self.call.op.name}_gradient({wrt})" if self.dys else self.call.op.name

    @property
    def inputs(self) -> list[Port]:
        call, results = self.call, self.call.results
        given = call.ports(call.shapes) + (results if self.takes_results else [])
        return given + [results[place] for place in self.dys]

    @property
    def outputs(self) -> list[Port]:
        """A forward pass gives its results, then new values for the operands that it writes."""
        call = self.call
        return call.ports(call.wrt) if self.dys else call.results + call.ports(call.outline.written)

    def backward(self, planned: Planned) -> Trace:
        results = list(planned.trace.results.values())
        dys = {planned.dy_names[place]: results[place].like() for place in self.dys}
        return adjoint.trace(planned, dys, self.call.wrt, self.call.blend)

    @property
    def borrowed(self) -> list[Key]:
        """What the backward pass reads of the forward pass, going by the outline."""
        planned = self.call.outline
        read = used(self.backward(planned))
        return [key for storage, key in keys(planned).items() if storage in read]


def input_of(operand: str) -> str:
    """The argument that an operand is, or is part of."""
    return operand.partition("[")[0]


def keys(planned: Planned) -> dict[Storage, Key]:
    """For all that a forward pass takes and makes."""
    found: dict[Storage, Key] = {t.storage: name for name, t in planned.operands.tensors.items()}
    found |= {y.storage: place for place, y in enumerate(planned.trace.results.values())}
    for index, tensor in enumerate(planned.trace.made):
        found.setdefault(tensor.storage, f"saved {index}")
    return found


def used(work: Work) -> set[Storage]:
    return {tensor.storage for task in work.tasks for tensor in task.problem.tensors.values()}


def run_checks(work: Work, values: Mapping[Storage, np.ndarray]) -> None:
    """Those of the definition's checks whose tensors are all known."""
    for tensors, check in work.checks:
        if all(t.storage in values for t in tensors):
            check(*(t.at(values[t.storage].ctypes.data + t.offset) for t in tensors))


@lru_cache(maxsize=1024)
def _outline(call: Call) -> Planned:
    return call.plan(CPU, Options(engine="numpy"))
