"""One plan for every length of a cache that grows from call to call.

An op's trait `grows` names the inputs that share the length. A call that has no plan of its own
looks for one that was made for another length and for like strides. That serves it if all the
kernels that read those inputs take their true `Extents` with the launch.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from math import gcd

from anydnn.arrays.operands import ALIGNMENT, LIBRARIES, Reading
from anydnn.arrays.view import Shape, View
from anydnn.engines.engine import ANY_LENGTH, Extents
from anydnn.errors import Error
from anydnn.problems.problem import Tensor
from anydnn.runtime.program import Program


def split(
    reading: Reading, inputs: Sequence[tuple[int, str, int]]
) -> tuple[Hashable, Extents] | None:
    """The key of the arrays without their extents, and those.

    `inputs` has each one's place in `reading`, its name and its axis. The first sets the length.
    Of a stride the key keeps its alignment, and whether it is 0 or 1. A negative one stays whole,
    and so does a size that is not the length, which leaves the op's checks nothing new to find.
    """
    forms = reading.key
    key, strides_by_name, length, last = list(forms), {}, None, None
    for index, name, axis in inputs:
        if forms[index] is None:
            continue
        if (forms[index], axis) != last:  # values mostly lie as their keys do
            last, slot = (forms[index], axis), index - forms[:index].count(None)
            library = LIBRARIES[type(reading.arrays[index])]
            try:
                shape, strides, rest = library.layout(reading.holders[slot])
                sizes = [*shape]
                length = sizes[axis] if length is None else length
                sizes[axis] = -1 if sizes[axis] == length else sizes[axis]
            except (Error, IndexError):  # planning has the message
                return None
            kind = rest, reading.pointers[slot] % ALIGNMENT, _classes(strides), *sizes
        key[index], strides_by_name[name] = kind, strides
    if length is None or length not in ANY_LENGTH:
        return None
    return tuple(key), Extents(length, strides_by_name)


@lru_cache(16)
def _classes(strides: Shape) -> Shape:
    return tuple([stride if stride < 2 else 2 * gcd(stride, ALIGNMENT) for stride in strides])


def can_stretch(program: Program, axes: Mapping[str, int]) -> bool:
    """Whether each kernel that reads a growing input reads it in place, and takes `Extents`."""
    tensors, steps = program.operands.tensors, program.schedule.steps
    names = {tensors[name].storage: name for name in axes if name in tensors}
    return any(step.kernel.takes_extents for step in steps) and all(
        step.kernel.takes_extents
        and field == name
        and name in step.problem.growing
        and _is_all(tensor, tensors[name])
        for step in steps
        for field, tensor in step.problem.tensors.items()
        if (name := names.get(tensor.storage))
    )


class Stretched:
    """A program that `can_stretch`, and was planned for `length`."""

    def __init__(self, planned: Program, axes: Mapping[str, int], length: int) -> None:
        self._planned, self._axes, self._length = planned, axes, length
        self._tensors = planned.operands.tensors

    def program(self) -> Program:
        """Its own check for overlap leaves the growing inputs to `overlaps`."""
        old = self._planned
        tensors = {
            name: tensor.slice(0, 0, 0) if name in self._axes else tensor
            for name, tensor in self._tensors.items()
        }
        chosen = old.engine, list(old.schedule.steps)
        operands = replace(old.operands, tensors=tensors)
        return Program(old.work, operands, old.library, lambda _: chosen, old.guard.in_place)

    def overlaps(self, pointers: Sequence[int], extents: Extents) -> bool:
        """Whether the range of an array that is written meets that of a growing one."""
        if not (written := self._planned.guard.slots):
            return False
        views: list[View] = list(self._tensors.values())
        for slot, (name, tensor) in enumerate(self._tensors.items()):
            if name in self._axes:
                shape, axis = list(tensor.shape), self._axes[name]
                shape[axis] = extents.length if shape[axis] == self._length else shape[axis]
                low, high = View(tuple(shape), extents.strides[name], tensor.dtype).extent
                for other in written:
                    start, stop = views[other].extent
                    if low - stop < pointers[other] - pointers[slot] < high - start:
                        return True
        return False


def _is_all(tensor: Tensor, operand: Tensor) -> bool:
    """Whether it is the operand, but for leading axes of size 1 and for repeats."""

    def axes(view: Tensor) -> dict[int, Shape]:
        pairs = enumerate(zip(view.shape, view.strides, strict=True), -view.ndim)
        return {axis: (n, stride) for axis, (n, stride) in pairs if n > 1 and stride}

    return not tensor.offset and tensor.dtype == operand.dtype and axes(tensor) == axes(operand)
