"""Call cuDNN's C functions: find each on first use, and turn its status into an exception."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeAlias, TypeVar

from anydnn.cudnn._loader import dotted, load
from anydnn.errors import CudnnError, LibraryError

if TYPE_CHECKING:
    from _ctypes import CFuncPtr
    from ctypes import Array, _CArgObject, _CData, _Pointer

    from anydnn.cudnn._owner import Owner

    _Item = TypeVar("_Item", bound=_CData)
    Pointer: TypeAlias = int | Array[_Item] | _Pointer[_Item] | _CArgObject | None
    Out: TypeAlias = Pointer[_Item]
    OutArray: TypeAlias = Pointer[_Item]
    Address: TypeAlias = Pointer[Any] | ctypes.c_void_p | CFuncPtr | Owner
    Int: TypeAlias = int
    UInt: TypeAlias = int
    Int64: TypeAlias = int
    UInt64: TypeAlias = int
    Size: TypeAlias = int
    Float: TypeAlias = float
    Double: TypeAlias = float

_NUMBERS: dict[str, Any] = {
    "Int": ctypes.c_int,
    "UInt": ctypes.c_uint,
    "Int64": ctypes.c_int64,
    "UInt64": ctypes.c_uint64,
    "Size": ctypes.c_size_t,
    "Float": ctypes.c_float,
    "Double": ctypes.c_double,
}
_STATUS = ctypes.c_int
_MESSAGE_SIZE = 4096
_FORGOTTEN = ctypes.create_string_buffer(8)

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

declared: dict[str, tuple[dict[str, str], int, Any]] = {}


def bind(
    *, release: int, restype: type | None = _STATUS
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Replace an annotated declaration by a call to the C function of its name.

    `release` is the earliest version of cuDNN that is known to have the function.
    """

    def decorate(declaration: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        name = declaration.__name__
        declared[name] = declaration.__annotations__, release, restype

        def plain(*arguments: Any) -> Any:
            return unchecked(name)(*arguments)

        def checked(*arguments: Any) -> None:
            forget_message()
            if status := unchecked(name)(*arguments):
                raise failure(name, status)

        wrapper: Any = checked if restype is _STATUS else plain
        return functools.update_wrapper(wrapper, declaration)

    return decorate


@functools.cache
def unchecked(name: str) -> Callable[..., Any]:
    """The bare C function, for hot paths. The caller passes a status to `failure`."""
    annotations, release, restype = declared[name]
    found, dll = load()
    try:
        function = dll[name]
    except AttributeError:
        wheel = f"nvidia-cudnn-cu{found.cuda_version // 1000}"
        raise LibraryError(
            f"{name} is in cuDNN {dotted(release)}, but not in {dotted(found.version)} "
            f"({found.path}). Upgrade with `pip install -U {wheel}`."
        ) from None
    function.restype = restype
    function.argtypes = [
        c_type(annotation) for parameter, annotation in annotations.items() if parameter != "return"
    ]
    return function


def c_type(annotation: str) -> Any:
    """How C takes a parameter. An annotation that is neither pointer nor number names an enum."""
    if annotation.endswith(("]", "Address", "Descriptor_t", "Handle_t")):
        return ctypes.c_void_p
    return _NUMBERS.get(annotation, ctypes.c_int)


def forget_message() -> None:
    """Drop this thread's last message: it outlives its call, and would explain the wrong one."""
    unchecked("cudnnGetLastErrorString")(_FORGOTTEN, 8)


def failure(call: str, status: int) -> CudnnError:
    """The exception for a call that has just failed on this thread."""
    text = ctypes.create_string_buffer(_MESSAGE_SIZE)
    unchecked("cudnnGetLastErrorString")(text, _MESSAGE_SIZE)
    name = unchecked("cudnnGetErrorString")(status).decode()
    reason = text.value.decode(errors="replace").strip()
    return CudnnError(call, status, f"{name}: {reason}" if reason else name)
