"""The lifetime that every descriptor has, classic or backend."""

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

from anydnn.errors import ArgumentError, DTypeError


class _Allocation:
    """Frees a C object once its owner, and every C object that points to it, has let go."""

    def __init__(self, address: int, destroy: Callable[[int], object]) -> None:
        self._address, self._destroy, self._process = address, destroy, os.getpid()
        self.referents: dict[str, list[_Allocation]] = {}

    def __del__(self, exiting: Any = sys.is_finalizing) -> None:
        # At exit CUDA may already be gone, and a forked child must not call into it.
        if not exiting() and self._process == os.getpid():
            self._destroy(self._address)


class Owner:
    """A C object that is freed by `close`, by ``with`` or by the collector."""

    kind: str
    _c_name: ClassVar[str]
    _address = 0

    def _own(self, address: int | None, destroy: Callable[[int], object]) -> None:
        self._address = address or 0
        self._allocation = _Allocation(self._address, destroy)

    def _point_to(self, name: str, others: Iterable["Owner"]) -> None:
        self._allocation.referents[name] = [other._allocation for other in others]

    @property
    def address(self) -> int:
        """The raw descriptor. The functions in `api` also take the object itself."""
        if not self._address:
            raise ArgumentError(f"this {self.kind} descriptor is closed")
        return self._address

    _as_parameter_ = address

    def close(self) -> None:
        """Free the descriptor, as soon as no other points to it. Closing it again does nothing."""
        self._address = 0
        vars(self).pop("_allocation", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise DTypeError("a descriptor owns C memory, so it cannot be copied or pickled")
