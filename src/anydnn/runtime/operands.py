"""A call's arrays as tensors, and the checks on those that it writes."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from anydnn.arrays.host import LiveData
from anydnn.arrays.library import Library
from anydnn.arrays.operands import ALIGNMENT, LIBRARIES, Reading, prefixed
from anydnn.arrays.placeholder import Placeholder
from anydnn.arrays.view import View
from anydnn.cuda.device import Device
from anydnn.errors import ArgumentError, DTypeError
from anydnn.problems.problem import Storage, Tensor
from anydnn.runtime.footprints import place, share_memory


@dataclass(frozen=True)
class Operands:
    """The arrays that are present, in the order of the call's holders and pointers."""

    tensors: dict[str, Tensor]
    libraries: list[Library]
    device: Device
    lead: int
    """The slot of the first that is not host data."""
    live: list[int]
    """The slots of `LiveData`."""

    @classmethod
    def describe(cls, reading: Reading) -> "Operands":
        named = zip(reading.names, reading.arrays, strict=True)
        present = [(name, array) for name, array in named if array is not None]
        tensors, libraries, devices = {}, [], {}
        for (name, array), holder, pointer in zip(
            present, reading.holders, reading.pointers, strict=True
        ):
            library = LIBRARIES[type(array)]
            libraries.append(array.library if isinstance(array, Placeholder) else library)
            try:
                view, device = library.describe(holder)
            except (ArgumentError, DTypeError) as error:
                raise prefixed(error, f"{name} ") from None
            if view.size and pointer % math.gcd(view.dtype.itemsize, 8):
                raise ArgumentError(f"{name} starts in the middle of a {view.dtype}; copy it")
            storage = Storage(view.nbytes, math.gcd(pointer, ALIGNMENT))
            tensors[name] = Tensor(
                view.shape, view.strides, view.dtype, storage=storage, on_host=library.on_host
            )
            if not library.on_host:
                devices[name] = device
        if not devices:
            raise ArgumentError("needs one array or more; got none")
        (first, device), *others = devices.items()
        for name, other in others:
            if other is not device:
                raise ArgumentError(
                    f"{name} is on {other} but {first} is on {device}; move one with to_device"
                )
        live = [slot for slot, (_, array) in enumerate(present) if isinstance(array, LiveData)]
        return cls(tensors, libraries, device, list(tensors).index(first), live)


class WriteGuard:
    """Checks, on every call, what the cache key cannot hold: overlap and writability.

    `in_place` names the inputs of which an output may be the very same view.
    """

    def __init__(
        self, operands: Operands, written: Collection[Storage], in_place: Collection[str]
    ) -> None:
        self._names, self._tensors = list(operands.tensors), list(operands.tensors.values())
        self.in_place = in_place
        self._outputs = []
        self.slots = []
        for slot, tensor in enumerate(self._tensors):
            if tensor.storage not in written:
                continue
            if tensor.overlaps_itself:
                raise ArgumentError(
                    f"{self._names[slot]} has elements that share memory, as a broadcast array "
                    f"does (strides {tensor.byte_strides}); pass an array with its own memory"
                )
            self.slots.append(slot)
            if type(operands.libraries[slot]).will_write is not Library.will_write:
                self._outputs.append((slot, operands.libraries[slot].will_write))
        self.asks_libraries = bool(self._outputs)
        """Whether `check` can refuse addresses that it has passed before."""
        self._extents = [
            (*tensor.extent, slot)
            for slot, tensor in enumerate(self._tensors)
            if self.slots and tensor.size and not tensor.on_host
        ]
        self._apart: list[int] = []
        """The addresses that last passed."""

    def check(self, holders: Sequence[Any], pointers: list[int]) -> None:
        if pointers != self._apart:
            self.refuse_overlap(pointers)
            self._apart = pointers.copy()
        for slot, will_write in self._outputs:
            try:
                will_write(holders[slot])
            except ArgumentError as error:
                raise prefixed(error, f"{self._names[slot]} ") from None

    def refuse_overlap(self, pointers: Sequence[int]) -> None:
        # In the order of their addresses: an optimizer has too many operands to try each pair.
        ranges = [(pointers[s] + low, pointers[s] + high, s) for low, high, s in self._extents]
        ranges.sort()
        start = reach = 0
        for index, (low, high, slot) in enumerate(ranges):
            if low >= reach:
                start, reach = index, high
                continue
            reach = max(reach, high)
            for _, end, other in ranges[start:index]:
                for a, b in sorted([(slot, other), (other, slot)]):
                    if end > low and a in self.slots:
                        self._check_closely(a, b, pointers)

    def _check_closely(self, slot: int, other: int, pointers: Sequence[int]) -> None:
        """Their ranges meet, but slices of one array can interleave without sharing an element."""
        a, b, name = self._tensors[slot], self._tensors[other], self._names[other]
        if name in self.in_place and pointers[slot] == pointers[other] and _same_view(a, b):
            return
        if not share_memory(place(a, pointers[slot]), place(b, pointers[other])):
            return
        allowed = f"{name} itself or " if name in self.in_place else ""
        raise ArgumentError(f"{self._names[slot]} overlaps {name}; pass {allowed}a separate array")


def _same_view(a: View, b: View) -> bool:
    if (a.shape, a.dtype.itemsize) != (b.shape, b.dtype.itemsize):
        return False
    return all(n == 1 or p == q for n, p, q in zip(a.shape, a.strides, b.strides, strict=True))
