"""What the descriptors of the classic API share: creation, fields and a repr."""

from __future__ import annotations

import ctypes
import inspect
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cached_property
from numbers import Integral
from typing import Any, ClassVar, Generic, Self, TypeAlias, TypeVar, overload

from anydnn.cudnn import api
from anydnn.cudnn._enums import short_name
from anydnn.cudnn._invoke import call, invoke
from anydnn.cudnn._owner import Owner
from anydnn.cudnn._signatures import signature
from anydnn.errors import CudnnError

_T = TypeVar("_T")

Choice: TypeAlias = str | int
"""A member of an enum, its number, or its short name."""
Shape: TypeAlias = tuple[int, ...]


class Classic(Owner):
    """A ``cudnn*Descriptor_t``. A subclass names its kind, and the functions that read it."""

    _getters: ClassVar[tuple[str, ...]]
    _names: ClassVar[list[str]]

    def __init_subclass__(cls, kind: str | None = None, getters: Sequence[str] = ()) -> None:
        if kind:
            cls.kind, cls._c_name, cls._getters = kind, f"cudnn{kind}Descriptor_t", tuple(getters)
            cls._names = [name for name in vars(cls) if name in inspect.signature(cls).parameters]

    def __init__(self) -> None:
        address = ctypes.c_void_p()
        getattr(api, f"cudnnCreate{self.kind}Descriptor")(ctypes.byref(address))
        self._own(address.value, getattr(api, f"cudnnDestroy{self.kind}Descriptor"))

    @classmethod
    def empty(cls) -> Self:
        """One for cuDNN to fill in. Until then its fields mean nothing."""
        descriptor = cls.__new__(cls)
        Classic.__init__(descriptor)
        return descriptor

    def _get(self, getter: str) -> Any:
        """Call a getter, with what `_request` adds to the descriptor if it takes more."""
        return invoke(getter, (self, *self._request()) if signature(getter).inputs[1:] else (self,))

    def _request(self) -> tuple[object, ...]:
        return (api.CUDNN_DIM_MAX,)

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}

    def __repr__(self) -> str:
        kind = type(self).__name__
        if not self._address:
            return f"<{kind} closed>"
        try:
            return f"{kind}({', '.join(f'{n}={v!r}' for n, v in self._fields().items())})"
        except (CudnnError, AttributeError):
            return f"<{kind} not set>"


class Field(Generic[_T]):
    """An output of one of a descriptor's getters, read from cuDNN each time.

    An enum reads as its short name, unless `convert` is given. A field that has a getter to
    itself can be assigned, through the setter of the same name.
    """

    def __init__(self, output: str, convert: Callable[[Any], _T] | None = None) -> None:
        self._output, self._convert = output, convert

    def __set_name__(self, owner: type[Classic], name: str) -> None:
        self._owner, self._name = owner, name

    @overload
    def __get__(self, descriptor: None, owner: type) -> Self: ...
    @overload
    def __get__(self, descriptor: Classic, owner: type) -> _T: ...
    def __get__(self, descriptor: Classic | None, owner: type) -> Any:
        if descriptor is None:
            return self
        getter, outputs = self._source
        value = descriptor._get(getter)
        value = value if len(outputs) == 1 else getattr(value, self._output)
        if self._convert:
            return self._convert(value)
        return short_name(value) if isinstance(value, IntEnum) else value

    def __set__(self, descriptor: Classic, value: _T | int) -> None:
        getter, outputs = self._source
        if len(outputs) > 1:
            raise AttributeError(f"{self._name} is set once, when the descriptor is made")
        call(getter.replace("Get", "Set"), descriptor, value)

    @cached_property
    def _source(self) -> tuple[str, tuple[str, ...]]:
        found = ((getter, signature(getter).result._fields) for getter in self._owner._getters)
        return next((getter, outputs) for getter, outputs in found if self._output in outputs)


def per_axis(*values: int | Sequence[int], rank: int = 2) -> list[Any]:
    """Repeat single numbers to the length of the first sequence, else to `rank`."""
    rank = next((len(value) for value in values if hasattr(value, "__len__")), rank)
    return [(value,) * rank if isinstance(value, Integral) else value for value in values]
