"""A captured function, made ready for one kind of arguments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from anydnn.arrays.library import Library
from anydnn.arrays.operands import Opened, Reading, prefixed
from anydnn.cuda import streams
from anydnn.cuda.device import Device
from anydnn.engines.engine import Call, Kernel, LaunchFunction
from anydnn.errors import ArgumentError, OutOfMemoryError
from anydnn.graph import trees
from anydnn.graph.compile import Compiled, compiled, tensor_of
from anydnn.graph.nodes import Value
from anydnn.problems.problem import Problem, Storage, Tensor
from anydnn.runtime.operands import Operands
from anydnn.runtime.program import Program
from anydnn.runtime.replay import Replay, Scratch, Stages
from anydnn.runtime.schedule import Step
from anydnn.runtime.work import Task, Work
from anydnn.select import choice
from anydnn.settings import Options
from anydnn.transforms.capturing import Capturing, Result
from anydnn.transforms.reached import Reached


@dataclass(frozen=True)
class _Whole(Problem):
    """All of the function, as one problem on the caller's arrays."""

    read: tuple[Tensor, ...]
    changed: tuple[Tensor, ...]

    outputs = ("changed",)


def prepare(
    function: Callable[..., Any], args: Any, kwargs: Any, scratches: dict[Device, Scratch]
) -> "Prepared":
    """Raises `MadeInside` for a function that has to be run, since a replay would differ."""
    scope = Capturing(function)
    with scope.entered():
        scope.trace(args, kwargs)
        known = [*scope.returned, *scope.given.values()]
        if not (device := scope.graph.device or next((v.device for v in known), None)):
            raise ArgumentError(f"capture: {scope.name} takes no array, and uses none")
        for value in scope.returned:
            if value.device is not device:
                raise ArgumentError(
                    f"capture: {scope.name} works on {device} but returns an array on "
                    f"{value.device}"
                )
        _refuse_read_only(scope)
        given = {v: tensor_of(v) for v in scope.given.values() if v.device is device}
        reached = {v: tensor_of(v) for v in scope.reached if v.device is device}
        lead = next(iter(given or reached))
        code = compiled(scope, given, reached, scope.returned, device, lead.library.row_major)
    keepers = scope.keepers()
    with device.active():
        scratch = scratches.get(device) or scratches.setdefault(device, Scratch(device))
        return Prepared(scope, code, given, reached, keepers, scratch)


class Prepared:
    """The caller holds a lock while it runs."""

    def __init__(
        self,
        scope: Capturing,
        code: Compiled,
        given: dict[Value, Tensor],
        reached: dict[Value, Tensor],
        keepers: dict[Value, Any],
        scratch: Scratch,
    ) -> None:
        graph, lead = scope.graph, next(iter(given or reached))
        device = lead.device
        self._template, self._effects = scope.template, graph.effects
        self.tasks = code.body
        """What a replay computes, before the engines have adapted it."""
        self._reached = outer = Reached(reached, keepers, graph.written)
        self.guards = [*graph.guards.values(), *outer.guards]
        places = {value: index for index, value in enumerate(scope.given.values())}
        self._places = [places[value] for value in given]
        self._copies = [(data, v, places.get(v.root)) for data, v in graph.copies.items()]
        self._arguments = [
            (name, v, v in graph.written) for name, v in scope.given.items() if v in given
        ]
        self._apart: list[int] = []

        written = [tensor for value, tensor in given.items() if value in graph.written]
        read = [tensor for value, tensor in given.items() if value not in graph.written]
        storages = [tensor.storage for tensor in (*read, *written, *code.results)]
        self.replay = replay = _replay(code, storages, outer.addresses, scope, scratch, device)
        replay.watch = outer.watch(code.setup)
        replay.record()

        self._checks = code.checks
        fixed = outer.addresses | {t.storage: d.values.ctypes.data for d, t in code.hosts.items()}
        seen = {tensor.storage for check in code.checks for tensor in check.seen}
        self._fixed = {storage: fixed[storage] for storage in seen & fixed.keys()}
        self._slots = {tensor.storage: places[value] for value, tensor in given.items()}
        named = {name: given[value] for name, value in scope.given.items() if value in given}
        operands = Operands(named, [value.library for value in given], device, 0, [])
        start = partial(_launch, replay, outer)
        if device.is_gpu and not (graph.written or graph.live):
            # Nothing is lost if the results cannot be allocated, so the GPU need not wait for that.
            none = Operands({}, [], device, 0, [])
            self._programs = [
                _program(operands, lead.library, read, [], [], start),
                _program(none, lead.library, [], [], code.results, replay.finish),
            ]
        else:
            both = partial(_launch, replay, outer, finishes=True)
            self._programs = [_program(operands, lead.library, read, written, code.results, both)]
        self._stream = None if given else outer.streams[0]

    def __call__(self, reading: Reading) -> Any:
        holders = [reading.holders[index] for index in self._places]
        pointers = [reading.pointers[index] for index in self._places]
        if pointers != self._apart:
            self._refuse_overlap(pointers)
            self._apart = pointers.copy()
        if self._copies or self._checks:
            self._admit(reading.pointers)
        first, last = self._programs[0], self._programs[-1]
        stream = first.run(holders, pointers, 1.0, 0.0, self._stream() if self._stream else None)
        made, deliver = holders[len(self._places) :], last.library.deliver
        if last is not first:
            last.run(made, [], 1.0, 0.0, stream)
        for effect in self._effects:
            effect()
        if type(self._template) is Result:
            return deliver(made[0])
        return trees.mapped(
            lambda _, leaf: deliver(made[leaf.number]) if type(leaf) is Result else leaf,
            self._template,
            keeps=False,
        )

    def _admit(self, pointers: list[int]) -> None:
        """Read the lengths on the host, and check all that can be seen before anything runs."""
        for data, value, index in self._copies:
            moved = 0 if index is None else pointers[index] - value.root.address
            self.replay.update(data, value.view.at(value.address + moved, writable=False))
        for check in self._checks:
            addresses = self._fixed | {s: pointers[index] for s, index in self._slots.items()}
            check.check(
                *(t.at(addresses[t.storage] + t.offset, writable=False) for t in check.seen)
            )

    def _refuse_overlap(self, pointers: list[int]) -> None:
        """The graph takes an argument to be apart from the arrays that the function reaches."""
        for (name, value, is_written), pointer in zip(self._arguments, pointers, strict=True):
            if self._reached.overlaps(value, pointer, only_written=not is_written):
                raise ArgumentError(
                    f"capture: {name} overlaps another array that the function uses, and it "
                    "writes one of the two; pass a separate array"
                )


def _program(
    operands: Operands,
    library: Library,
    read: list[Tensor],
    written: list[Tensor],
    made: list[Tensor],
    launch: LaunchFunction,
) -> Program:
    """It allocates, and orders the streams of the arguments, as for the call of an op."""
    whole, work = _Whole(tuple(read), (*written, *made)), Work()
    work.tasks, work.made = [Task(whole, Options(), False)], made
    return Program(work, operands, library, lambda _: ("", [Step(whole, Kernel(launch))]))


def _launch(
    replay: Replay, reached: Reached, pointers: Sequence[int], call: Call, finishes: bool = False
) -> None:
    if call.stream and streams.is_capturing(call.stream):
        raise ArgumentError(
            "capture: this stream is being captured by another library; call the plain "
            "function there"
        )
    others = {stream() for stream in reached.streams} - {call.stream}
    for other in others:
        streams.order(other, call.stream)
    reached.announce()
    replay.launch(pointers, call)
    if finishes:
        replay.finish((), call)
    for other in others:
        streams.order(call.stream, other)


def _replay(
    code: Compiled,
    given: list[Storage],
    fixed: dict[Storage, int],
    scope: Capturing,
    scratch: Scratch,
    device: Device,
) -> Replay:
    """With smaller workspaces for as long as its memory cannot be had."""
    hosts = {data: tensor.storage for data, tensor in code.hosts.items()}
    live, changing, limit = list(scope.graph.live), list(scope.graph.copies), None
    while True:
        parts = code.setup, code.head, code.body, code.tail
        stages = Stages(*(choice.steps(tasks, device, limit).steps for tasks in parts))
        largest = max((step.kernel.workspace_size for step in stages.body), default=0)
        try:
            return Replay(stages, given, fixed, hosts, live, changing, scratch, device)
        except OutOfMemoryError:
            if not largest or (limit is not None and largest > limit):
                raise
            limit = largest // 2


def _refuse_read_only(scope: Capturing) -> None:
    for value, array in scope.reached.items():
        if value in scope.graph.written:
            try:
                value.library.will_write(Opened.of("", array).holder)
            except ArgumentError as error:
                raise prefixed(error, f"capture: an array that {scope.name} writes ") from None
