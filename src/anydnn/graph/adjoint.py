"""The backward pass of one planned call: what it borrows, its trace, and running it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from anydnn.arrays import dtypes
from anydnn.arrays.operands import LIBRARIES, Reading
from anydnn.engines.engine import Target
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph.op import Planned, program
from anydnn.graph.trace import Trace, gradient_name
from anydnn.problems import checks
from anydnn.problems.elementwise import Fill
from anydnn.problems.problem import Blend, Tensor
from anydnn.runtime import cache
from anydnn.runtime.loans import Loan, Terms
from anydnn.runtime.operands import Operands
from anydnn.runtime.program import Program


class Borrowed(NamedTuple):
    """An array of the forward pass that the backward pass reads."""

    slot: int
    name: str
    tensor: Tensor
    terms: Terms | None
    """If its values are needed, and the caller could overwrite them."""


_borrowed: WeakKeyDictionary[Planned, list[Borrowed]] = WeakKeyDictionary()


def borrowed(planned: Planned) -> list[Borrowed]:
    """Only these are kept alive for the backward pass."""
    found = _borrowed.get(planned)
    return _borrowed.setdefault(planned, _probe(planned)) if found is None else found


def keep(planned: Planned, holders: list[Any], pointers: list[int]) -> list[Any]:
    """What is `borrowed` out of the slots of a forward pass. `reclaim` gives the arrays back."""
    return [
        Loan(terms, holders[slot], pointers[slot])
        if terms
        else LIBRARIES[type(holders[slot])].borrowed(holders[slot])
        for slot, _, _, terms in borrowed(planned)
    ]


def reclaim(kept: Sequence[Any]) -> list[Any]:
    return [item.read() if type(item) is Loan else item for item in kept]


def read(
    planned: Planned, kept: Sequence[Any], dys: Sequence[Any], targets: Mapping[str, Any]
) -> Reading:
    """The operands of a backward pass.

    `targets` has each input whose gradient is wanted, with the array that takes it or None.
    """
    names = [*planned.dy_names, *[item.name for item in borrowed(planned)]]
    names += map(gradient_name, targets)
    return Reading([*dys, *kept, *targets.values()], names)


def planned_for(
    planned: Planned, reading: Reading, wanted: tuple[str, ...], blend: Blend
) -> tuple[Program, list[int]]:
    """The program, and the slot of each wanted gradient."""
    key = (planned, reading.key, wanted, blend)
    found: tuple[Program, list[int]] | None = cache._find(key)
    if found is None:
        operands = Operands.describe(reading)
        tensors = dict(operands.tensors)
        for _, name, tensor, _ in borrowed(planned):
            came = tensors[name]  # a copy may be better aligned
            is_alike = replace(came, storage=tensor.storage) == tensor
            if tensor.size and not (is_alike and came.alignment >= tensor.alignment):
                raise ArgumentError(
                    f"{name} has changed its shape or memory since the forward pass"
                )
            tensors[name] = tensor  # the rule knows it by this storage
        operands = replace(operands, tensors=tensors)
        backward = checked_trace(planned, operands, wanted, blend)
        made = program(backward, operands, planned.library, ())
        slots = dict(zip(backward.results, made.result_slots, strict=True))
        cache._keep(key, found := (made, [slots[gradient_name(part)] for part in wanted]))
    return found


def checked_trace(
    planned: Planned, operands: Operands, wanted: Sequence[str], blend: Blend
) -> Trace:
    """As `trace`, for operands that come from the user."""
    device = planned.operands.device
    if operands.device is not device:
        raise ArgumentError(f"dy is on {operands.device} but the result is on {device}")
    for name, y in zip(planned.dy_names, planned.trace.results.values(), strict=True):
        dy = operands.tensors.get(name)
        checks.shaped(name, dy, y.shape, "the result's")
        if dy is not None and dy.dtype != y.dtype:
            raise DTypeError(f"{name} must have dtype {y.dtype}, the result's; got {dy.dtype}")
    return trace(planned, operands.tensors, wanted, blend)


def trace(
    planned: Planned,
    tensors: Mapping[str, Tensor],
    wanted: Sequence[str],
    blend: Blend = Blend.NONE,
) -> Trace:
    """Run the gradient rule. A dy that `tensors` lacks is 0, or 1 if it is the only one."""
    wrt = {part: planned.operands.tensors[part] for part in wanted}
    device, options = planned.trace.target
    # A candidate's name stands for one pass, so only its family carries over.
    target = Target(device, options._replace(engine=options.family))
    backward = Trace(tensors, target, blend, planned.library.row_major, wrt, is_backward=True)
    dys = []
    for name, y in zip(planned.dy_names, planned.trace.results.values(), strict=True):
        dys.append(tensors.get(name) or y.like())
        if name not in tensors and dtypes.has_gradient(y.dtype):
            backward.assist(Fill(dys[-1], float(len(planned.dy_names) == 1)))
    if planned.rule and wrt:
        planned.rule(backward, *dys)
    return backward


def _probe(planned: Planned) -> list[Borrowed]:
    forward, operands = planned.trace, planned.operands
    tasks = trace(planned, {}, planned.parts).tasks
    used = {t.storage for task in tasks for t in task.problem.tensors.values()}
    named = [("the first dy" if n == "dy" else n, t) for n, t in operands.tensors.items()]
    places = {y.storage: name for name, y in forward.results.items()}
    for index, tensor in enumerate(forward.made):
        name = places.get(tensor.storage, f"saved {index}")
        named.append(("the result" if name == "out" else f"the result {name}", tensor))
    # dy may be a number or None, and one array at least has to say which device it is.
    shapes = [y.shape for y in forward.results.values()]
    lead = operands.lead if len(shapes) > 1 or shapes == [()] else None
    found = []
    for slot, (name, tensor) in enumerate(named):
        is_shared = slot < len(operands.tensors) or tensor.storage in places
        if tensor.storage in used and is_shared and tensor.size and not tensor.on_host:
            found.append(Borrowed(slot, name, tensor, Terms(name, tensor, operands.device)))
        elif tensor.storage in used or slot == lead:
            found.append(Borrowed(slot, name, tensor, None))
    return found
