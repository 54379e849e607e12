"""Arrays that are to be read later, as a backward pass reads them, and the writes that spoil them.

Whoever will read an array later takes a `Loan`. Whatever is about to write announces it through
`Writes`. The two meet by address in a `Ledger`, so any view or wrapper of the same memory counts.
Writes that anydnn does not make are seen as far as `Library.watch` reports them, and on the CPU by
a sample of the elements.
"""

import ctypes
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from anydnn.arrays.library import Library
from anydnn.arrays.operands import LIBRARIES
from anydnn.arrays.view import View
from anydnn.cuda.device import Device
from anydnn.cuda.memory import Allocation
from anydnn.errors import ArgumentError
from anydnn.runtime.footprints import Footprint, Place, share_memory
from anydnn.runtime.ledger import Ledger

_SAMPLES = 32
_IN_PLACE = "or another view of its tensor has been changed in place"
_LEDGER = Ledger()


class Terms:
    """All about the loan of an array that is known before its address is. It is not empty."""

    def __init__(self, name: str, view: View, device: Device) -> None:
        self.name, self.shape, self.footprint = name, view.shape, Footprint.of(view)
        self.sample = None if device.is_gpu else _sampler(view)

    def refusal(self, what: str) -> ArgumentError:
        return ArgumentError(
            f"{self.name}, of shape {self.shape}, {what} since the forward pass, and the gradient "
            "needs its old values. Call backward before that write, or write into another array, "
            "or call vjp again"
        )


class Loan:
    """An array that `read` gives back with the values that it has now, or not at all."""

    def __init__(self, terms: Terms, holder: Any, pointer: int) -> None:
        self._terms, start = terms, pointer + terms.footprint.offset
        self._watch = LIBRARIES[type(holder)].watch(holder)
        self._claim = _LEDGER.claim(self, (start, terms.footprint))
        self._holder, self._copy = self._watch(), None
        self._sample = terms.sample(start) if terms.sample else None

    @property
    def span(self) -> tuple[int, int]:
        start, footprint = self._claim.place
        return start, start + footprint.length

    def read(self) -> Any:
        """A holder of the old values. If there is none, an error that says so."""
        if self._copy is not None:
            return self._copy
        terms, writer = self._terms, _LEDGER.writer(self._claim)
        if writer is not None:
            raise terms.refusal(f"has been overwritten by an anydnn call, as its {writer},")
        holder = self._watch()
        if holder is None:
            raise terms.refusal(_IN_PLACE)
        start, _ = self._claim.place
        if terms.sample and holder is self._holder and terms.sample(start) != self._sample:
            raise terms.refusal("has been changed")
        return holder

    def save(self, written: Place, copy: Callable[[Any], Any]) -> None:
        """Before a write: if that would spoil it, go on with a copy of the holder."""
        if self._copy is None and share_memory(self._claim.place, written):
            self._copy = copy(self.read())


class Writes:
    """The operands that a program writes, each as its slot, name, view and library."""

    def __init__(self, operands: Iterable[tuple[int, str, View, Library]]) -> None:
        self._operands = [operand for operand in operands if operand[2].size]
        self._slots = [slot for slot, _, _, _ in self._operands]
        self._targets = [(name, Footprint.of(view)) for _, name, view, _ in self._operands]
        self.counted = [(slot, own.count_write) for slot, _, _, own in self._operands if own.counts]
        self._last: tuple[list[int], Any] = ([], None)

    def announce(self, holders: Sequence[Any], pointers: list[int]) -> None:
        """Call this when nothing can refuse the launch any more, and before it."""
        for slot, count_write in self.counted:
            count_write(holders[slot])
        if _LEDGER.has_claims():
            last, writing = self._last
            if pointers != last:
                writing = self._places, tuple([pointers[slot] for slot in self._slots])
                self._last = pointers.copy(), writing
            _LEDGER.note(writing)

    def _places(self, addresses: tuple[int, ...]) -> Iterator[tuple[str, Place]]:
        for (name, footprint), address in zip(self._targets, addresses, strict=True):
            yield name, (address + footprint.offset, footprint)


class WriteWatch:
    """Tells whether some GPU arrays may have been written. `owners` are their allocations."""

    def __init__(self, places: Iterable[Place], owners: Sequence[Allocation]) -> None:
        self._claims = [_LEDGER.claim(self, place) for place in places]
        self._owners, self._is_lent = owners, False
        self._seen: tuple[int, int] | None = None

    def renew(self) -> bool:
        """True if they may have changed since the last call, and in the first."""
        then, now = self._seen, (_LEDGER.spoils(), Allocation.loans)
        if then == now:
            return self._is_lent
        self._is_lent = any(owner.is_lent for owner in self._owners)
        is_written = _LEDGER.renew_written(self._claims)
        self._seen = now  # only now, in case of Ctrl-C
        return is_written or then is None or self._is_lent


def _sampler(view: View) -> Callable[[int], tuple[bytes, ...]]:
    """From the lowest address of an array on the host to some elements, spread over all of it."""
    places = [(view.size - 1) * step // (_SAMPLES - 1) for step in range(_SAMPLES)]
    low, high = view.extent
    indices = np.transpose(np.unravel_index(places, (1, *view.shape)))
    pattern, reached = "", low
    for offset in sorted({*(indices @ (0, *view.byte_strides)).tolist()}):
        pattern += f"{offset - reached}x{view.dtype.itemsize}s"
        reached = offset + view.dtype.itemsize
    memory: Callable[[int], Any] = (ctypes.c_char * (high - low)).from_address
    unpack = struct.Struct(pattern).unpack_from
    return lambda address: unpack(memory(address))
