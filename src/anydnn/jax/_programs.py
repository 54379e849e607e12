"""A pass with its engines chosen, ready to launch on XLA's buffers.

Programs are never dropped: XLA's CUDA graphs point into their kernels, for a time that it does not
tell. Nothing here calls JAX.
"""

import threading
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.operands import ALIGNMENT, prefixed
from anydnn.cuda import memory
from anydnn.cuda.device import Device
from anydnn.engines import engine, precedents
from anydnn.errors import UnsupportedError
from anydnn.graph.op import NAMED_ERRORS, Planned
from anydnn.graph.trace import Trace, gradient_name
from anydnn.jax import _text
from anydnn.jax._call import Call, Key, Pass, Port, keys, used
from anydnn.problems.elementwise import Upload
from anydnn.problems.problem import Storage
from anydnn.problems.rnn import Rnn, RnnBackward
from anydnn.runtime.arena import GRAIN
from anydnn.runtime.schedule import Schedule
from anydnn.select import choice

_lock = threading.RLock()
_plans: dict[tuple[Call, Device], Planned] = {}
_programs: dict[tuple[Pass, Device], "Program"] = {}
_by_text: dict[tuple[bytes, Device], "Program"] = {}
_loaded: list["Program"] = []
"""Those that were made from their text. `prepare` may give their place in `_by_text` to another."""


class Program:
    """Its buffers are the `inputs`, the `dys` of the pass, the `outputs`, and any scratch.

    Attributes
    ----------
    inputs : list
        What it reads of the call's operands, results and saved tensors.
    outputs : list
        Those of the pass, then what else it makes, as bytes.
    """

    @precedents.ignored()
    def __init__(self, work: Pass, device: Device, most_scratch: int | None = None) -> None:
        call = work.call
        planned = _plans.get((call, device)) or call.plan(device, call.options)
        _plans[call, device] = planned  # both passes have to agree on what is saved
        self.work, self.device = work, device
        trace = work.backward(planned) if work.dys else planned.trace
        known, tensors, read = keys(planned), planned.operands.tensors, used(trace)
        numbers = {
            tensors[name].storage: np.array(number, dtype)
            for name, _, dtype, number in call.operands
            if number is not None
        }
        if work.dys:
            taken = [storage for storage in known if storage in read and storage not in numbers]
            dys = [tensor.storage for tensor in trace.operands.values()]
            made = [trace.results[gradient_name(name)].storage for name in call.wrt]
        else:
            taken, dys = [tensors[name].storage for name in call.shapes], []
            made = [y.storage for y in trace.results.values()]
            made += [tensors[name].storage for name in planned.written]
        saved = list(dict.fromkeys(t.storage for t in trace.made if t.storage not in made))
        self.inputs: list[Key] = [known[storage] for storage in taken]
        self.outputs = work.outputs + [
            Port(known.get(storage, ""), (storage.nbytes,), dtypes.UINT8) for storage in saved
        ]
        self.aliases = {taken.index(s): place for place, s in enumerate(made) if s in taken}
        """From each input that is updated in place to its output."""

        buffers = [*taken, *dys, *made, *saved]
        first = len(taken) + len(dys)
        self._in_place = [(i, first + o, made[o].nbytes) for i, o in self.aliases.items()]
        self._numbers = list(numbers.values())
        self._host = [number.ctypes.data for number in self._numbers]
        storages = [*numbers, *buffers]
        self._schedule = _schedule(trace, storages, device, most_scratch)
        # A backward pass checks the indices that it reads, since XLA may drop its forward pass.
        self._checks = [
            ([(storages.index(t.storage), t) for t in seen], check)
            for seen, check in planned.trace.checks
            if all(t.storage in storages for t in seen)
        ]
        self.scratch_size = _rounded(self._schedule.scratch_size, GRAIN)
        sizes = [storage.nbytes for storage in buffers]
        self.wiring = [self.inputs, sizes, self.is_capturable]
        """What XLA's program relies on, and another choice of engines might change."""
        self.steps = [_rounded(size, ALIGNMENT) for size in sizes]
        """The bytes from one piece of a batch to the next, in each buffer."""
        if most_scratch is not None:
            self.scratch_size = most_scratch
        self.steps += [self.scratch_size] if self.scratch_size else []
        self.text = _text.write(work, self.wiring, self.scratch_size)

    @property
    def is_capturable(self) -> bool:
        """Whether XLA may record its launches once, and replay them."""
        # cuDNN's recurrent networks keep graphs and streams of their own. XLA takes an empty
        # recording for a sign that the work went to another stream.
        apart, steps = Upload | Rnn | RnnBackward, self._schedule.steps
        is_apart = self.device.is_gpu and any(isinstance(step.problem, apart) for step in steps)
        return bool(steps) and not is_apart

    def launch(self, buffers: Sequence[int], stream: int) -> None:
        """The caller makes the device current."""
        pointers = [*self._host, *buffers]
        # On a GPU, XLA may fuse a slice into the call, and then gives the two different buffers.
        for source, target, size in self._in_place if self.device.is_gpu else ():
            if buffers[source] != buffers[target]:
                memory.copy(buffers[target], buffers[source], size, stream)
        try:
            for seen, check in self._checks:
                check(*(t.at(pointers[slot] + t.offset, writable=False) for slot, t in seen))
            self._schedule.launch(pointers, engine.Call(stream, self.work.call.alpha, 0.0))
        except NAMED_ERRORS as error:
            raise prefixed(error, f"{self.work.call.op.name}: ") from None


def prepare(work: Pass, device: Device, others: Sequence[Device] = ()) -> Program:
    """Choose the engines and compile, so that the handler need not, on any of these devices."""
    work = replace(work, takes_results=False)
    with _lock:
        if (work, device) not in _programs:
            try:
                _programs[work, device] = program = Program(work, device)
            except NAMED_ERRORS as error:
                raise prefixed(error, f"{work.call.op.name}: ") from None
            _by_text[program.text.encode(), device] = program
        program = _programs[work, device]
    for other in others:
        find(program.text.encode(), other)
    return program


def find(text: bytes, device: Device) -> Program:
    """It is planned here only if it was lowered in another process, or for another GPU."""
    if found := _by_text.get((text, device)):
        return found
    work, wiring, scratch_size = _text.read(text.decode())
    # Timing candidates would wait for the device, perhaps in the middle of XLA's capture.
    call = replace(work.call, options=work.call.options._replace(tune=False))
    with _lock:
        program = Program(replace(work, call=call), device, scratch_size)
        if program.wiring != wiring or program._schedule.scratch_size > scratch_size:
            raise UnsupportedError(
                f"{call.op.name}: this program was made for another kind of device or other "
                f"libraries, and lacks the buffers that {device} needs; compile or export it here"
            )
        _loaded.append(program)
        return _by_text.setdefault((text, device), program)


def has_used_a_gpu() -> bool:
    return any(device.has_context for _, device in list(_by_text))


def _schedule(trace: Trace, storages: list[Storage], device: Device, most: int | None) -> Schedule:
    """With smaller workspaces, while its scratch is over `most`."""
    limit = None
    while True:
        schedule = Schedule(choice.steps(trace.tasks, device, limit).steps, storages)
        if most is None or schedule.scratch_size <= most or limit == 0:
            return schedule
        limit = min(schedule.workspace_size, limit or 2 * most) // 2


def _rounded(size: int, grain: int) -> int:
    return -(-size // grain) * grain
