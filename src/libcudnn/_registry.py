"""The objects behind the integers that callers hold.

cuDNN would crash on an address that is stale or of the wrong kind, so each is looked up first.
"""

import ctypes
from typing import Any, Protocol, TypeAlias, TypeVar

from libcudnn._errors import cudnnStatusBadParam

Pointer: TypeAlias = int | ctypes.c_void_p | None
Integer: TypeAlias = int | ctypes.c_int | ctypes.c_size_t


class _Closable(Protocol):
    @property
    def address(self) -> int: ...
    def close(self) -> None: ...


_Kind = TypeVar("_Kind", bound=_Closable)

_alive: dict[int, _Closable] = {}


def plain(value: Any) -> Any:
    """The number in a ctypes scalar, or the value itself."""
    return getattr(value, "value", value)


def keep(made: _Closable) -> int:
    _alive[made.address] = made
    return made.address


def find(kind: type[_Kind], address: Pointer) -> _Kind:
    found = _alive.get(plain(address))
    if not isinstance(found, kind):
        actual = "was never created, or has been destroyed" if found is None else f"is {found}"
        raise cudnnStatusBadParam(f"expected a {kind.__name__}, but {address!r} {actual}")
    return found


def destroy(kind: type[_Closable], address: Pointer) -> None:
    """As in C, destroying a null pointer does nothing."""
    if plain(address):
        _alive.pop(find(kind, address).address).close()
