"""The lifetime that every descriptor has, classic or backend."""

import os
import sys
from collections.abc import Callable
from typing import Any, ClassVar, Self

from anydnn.errors import ArgumentError, DTypeError


class Owner:
    """A C object that is freed by `close`, by ``with`` or by the collector."""

    kind: str
    _c_name: ClassVar[str]
    _address = 0

    def _own(self, address: int | None, destroy: Callable[[int], object]) -> None:
        self._process = os.getpid()
        self._destroy = destroy
        self._referents: dict[str, object] = {}  # What the C object points to.
        self._address = address or 0

    @property
    def address(self) -> int:
        """The raw descriptor. The functions in `api` also take the object itself."""
        if not self._address:
            raise ArgumentError(f"this {self.kind} descriptor is closed")
        return self._address

    _as_parameter_ = address

    def close(self) -> None:
        """Free the descriptor now. Closing it again does nothing."""
        address, self._address = self._address, 0
        if address and self._process == os.getpid():  # A forked child must not call into CUDA.
            self._destroy(address)
        self._referents.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self, exiting: Any = sys.is_finalizing) -> None:
        if self._address and not exiting():  # At exit, CUDA may already be gone.
            self.close()

    def __reduce__(self) -> Any:
        raise DTypeError("a descriptor owns C memory, so it cannot be copied or pickled")
