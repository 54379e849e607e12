"""Short names for the members of cuDNN's enums: ``"nchw"``, ``"fft"``, ``"float16"``."""

import functools
import re
from enum import IntEnum
from typing import Any

import ml_dtypes  # noqa: F401 - gives NumPy its bfloat16
import numpy as np

from anydnn.cudnn import api
from anydnn.cudnn._descriptor import choose
from anydnn.errors import ArgumentError, DTypeError

_NUMPY_NAMES = {"half": "float16", "float": "float32", "double": "float64", "boolean": "bool"}


@functools.lru_cache(maxsize=None, typed=True)
def short_name(member: int) -> str:
    """A member's name in lower case, without the words that the name of its enum has too."""
    if not isinstance(member, IntEnum):
        return str(member)
    repeated = re.findall(r"[A-Z]+(?![a-z])|[A-Z][a-z]+", type(member).__name__)
    words = member.name.lower().split("_")[1:]
    kept = [word for word in words if word not in map(str.lower, repeated)]
    name = "_".join(kept or words)
    return _NUMPY_NAMES.get(name, name) if isinstance(member, api.cudnnDataType_t) else name


@functools.cache
def _names(enum: type[IntEnum]) -> dict[str, IntEnum]:
    return {short_name(member): member for member in enum if not member.name.endswith("_COUNT")}


def member(what: str, enum: type[IntEnum], value: Any) -> int:
    """The member that a number, a short name, a C name or a dtype stands for."""
    if type(value) is enum:
        return value
    if isinstance(value, int | np.integer | np.bool):
        if type(value).__module__ == api.__name__:
            raise DTypeError(f"{what} takes a {enum.__name__}, not {value!r}")
        if not -(1 << 31) <= int(value) < 1 << 31:
            raise ArgumentError(f"{what}: {value} is no {enum.__name__}")
        return known(enum, int(value))
    if enum is api.cudnnDataType_t and isinstance(value, np.dtype | type):
        value = np.dtype(value).name
    if not isinstance(value, str):
        raise DTypeError(f"{what} takes a {enum.__name__} or its name, not {value!r}")
    if value in enum.__members__:
        return enum[value]
    return choose(f"value for {what}", value.lower(), _names(enum))


@functools.cache
def known(enum: type[IntEnum], value: int) -> int:
    """The member with this value; or the value, which a cuDNN newer than `api` may know."""
    try:
        return enum(value)
    except ValueError:
        return value
