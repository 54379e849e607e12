"""Call any function of `api` with Python values, as its annotations direct."""

import collections
import ctypes
import difflib
import functools
import re
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from anydnn.cudnn import _enums, _values, api
from anydnn.cudnn._calls import c_type, declared
from anydnn.cudnn._owner import Owner
from anydnn.errors import ArgumentError, CudnnError, DTypeError

# C does not say how long an array is, or what a void pointer points to. The names do.
_ROLES = re.compile(
    r"(?P<length>nbDims|arrayLength|batchSize|seqLengthArraySize|returnedAlgoCount)"
    r"|(?P<room>\w+Requested|requestedAlgoCount)"
    r"|(?P<factor>alpha\w*|beta\w*|valuePtr)"  # cudnnSetTensor reads a float for half and int8 too
    r"|(?P<element>paddingFill)"
)
_DTYPE_GETTERS = {
    "cudnnTensorDescriptor_t": "cudnnGetTensorNdDescriptor",
    "cudnnFilterDescriptor_t": "cudnnGetFilterNdDescriptor",
}


class _Parameter(NamedTuple):
    name: str
    what: str
    annotation: str
    role: str | None
    stored: Any  # How C takes it.
    item: Any  # The ctypes type that it points to, where the header says.
    enum: type[IntEnum] | None
    is_output: bool

    @classmethod
    def parse(cls, function: str, name: str, annotation: str) -> "_Parameter":
        words = re.findall(r"\w+", annotation)
        types = [getattr(ctypes if word[:2] == "c_" else api, word, None) for word in words]
        item = next((t for t in types if hasattr(t, "from_param")), None)
        enum = next((t for t in types if hasattr(t, "__members__")), None)
        role = match.lastgroup if (match := _ROLES.fullmatch(name)) else None
        what, is_output = f"{name} of {function}", "Out" in words or "OutArray" in words
        return cls(name, what, annotation, role, c_type(annotation), item, enum, is_output)


class Signature(NamedTuple):
    parameters: list[_Parameter]
    inputs: list[str]
    outputs: Any  # The class of a named tuple.


@functools.cache
def signature(function: str) -> Signature:
    if function not in declared:
        close = " or ".join(difflib.get_close_matches(str(function), declared, 2))
        raise ArgumentError(f"cuDNN has no function {function!r}" + f"; try {close}" * bool(close))
    annotations = declared[function][0].items()
    parameters = [_Parameter.parse(function, *pair) for pair in annotations if pair[0] != "return"]
    outputs = collections.namedtuple("Outputs", [p.name for p in parameters if p.is_output])  # type: ignore[misc]
    return Signature(parameters, [p.name for p in parameters if not p.is_output], outputs)


def call(function: str, /, *arguments: object, **keywords: object) -> Any:
    """Call a function of cuDNN with Python values, and return what it writes to the host.

    Parameters
    ----------
    function : str
        Its C name.
    *arguments, **keywords
        Its inputs, in C's order or by C's names. Outputs on the host are left out.

        - A descriptor is its object. It, a handle or a pointer can also be an integer, ``None``
          or a ``ctypes`` pointer.
        - An enum is a member, a number, or a short name such as ``"nchw"`` or ``"float16"``.
        - An array on the host is a sequence, whose length is checked against the count before it.
        - ``alpha``, ``beta`` and fill values are numbers, sent in the type that the data needs.

    Returns
    -------
    object
        ``None``, the one output, or a named tuple of the outputs under their C names.

    Raises
    ------
    CudnnError
        With cuDNN's reason, and every argument.
    """
    inputs = signature(function).inputs
    given = dict(zip(inputs, arguments, strict=False), **keywords)
    if len(arguments) + len(keywords) != len(inputs) or given.keys() != set(inputs):
        raise DTypeError(
            f"{function} takes ({', '.join(inputs)}), not {len(arguments)} arguments"
            + f" and {', '.join(keywords)}" * bool(keywords)
        )
    try:
        return invoke(function, given)
    except CudnnError as error:
        shown = [p for p in signature(function).parameters if not p.is_output]
        lines = "".join(f"\n  {p.name} = {_show(p, given[p.name])}" for p in shown)
        raise CudnnError(error.call, error.status, error.message + lines) from None


def invoke(function: str, given: Mapping[str, object]) -> Any:
    """`call`, without the account of its arguments, which itself takes calls."""
    parameters, _, outputs = signature(function)
    sent: list[Any] = []
    length = room = None
    for parameter in parameters:
        if parameter.annotation.startswith("OutArray"):
            size = (length if room is None else room) or 0
            sent.append((parameter.item * size)() if size > 0 else None)
        elif parameter.is_output:
            sent.append((parameter.item * 1)())
        else:
            sent.append(_convert(function, parameter, given, length))
            length = sent[-1] if parameter.role == "length" else length
            room = sent[-1] if parameter.role == "room" else room
    result = getattr(api, function)(*sent)
    if not outputs._fields:
        return result
    results, length = [], None
    for parameter, written in zip(parameters, sent, strict=True):
        if parameter.is_output:
            results.append(_read(parameter, written or [], length))
            length = results[-1] if parameter.role == "length" else length
    return outputs(*results) if len(results) > 1 else results[0]


def _convert(
    function: str, parameter: _Parameter, given: Mapping[str, Any], length: int | None
) -> Any:
    name, what, annotation, role, stored, item, enum, _ = parameter
    value = given[name]
    if enum:
        return _enums.member(what, enum, _values.plain(value))
    if stored is not ctypes.c_void_p:
        return _values.number(what, stored, value)
    if isinstance(value, Owner):
        if annotation not in ("Address", value._c_name):
            raise DTypeError(f"{what} must be a {annotation}, not {value!r}")
        if "Destroy" in function:
            raise ArgumentError(f"{value!r} would be freed twice: call its close()")
        return value.address
    if item and isinstance(value, ctypes.Structure):
        return ctypes.byref(value)
    if item and isinstance(value, list | tuple | range | np.ndarray):
        return _values.numbers(what, item, value, length)
    if role in ("factor", "element") and not _values.is_pointer(value):
        dtype = _dtype(function, parameter, given)
        real = _values.number(what, ctypes.c_double, value)
        if role == "element" and dtype.endswith("float16"):
            return ctypes.create_string_buffer(np.array(real, dtype).tobytes(), 8)
        return ((ctypes.c_double if dtype == "float64" else ctypes.c_float) * 1)(real)
    return _values.pointer(what, value)


def _dtype(function: str, scalar: _Parameter, given: Mapping[str, Any]) -> str:
    """Of the data that a scalar meets: the next tensor among the arguments, else the one before."""
    code = given.get("dataType")
    if code is None:
        parameters = signature(function).parameters
        at = parameters.index(scalar)
        nearest = (p for p in parameters[at:] + parameters[at::-1] if given.get(p.name))
        tensor = next((p for p in nearest if p.annotation in _DTYPE_GETTERS), None)
        if tensor is None:
            raise ArgumentError(f"{scalar.what} has no tensor to take its type from")
        getter = _DTYPE_GETTERS[tensor.annotation]
        values = _convert(function, tensor, given, None), api.CUDNN_DIM_MAX
        code = invoke(getter, dict(zip(signature(getter).inputs, values, strict=True))).dataType
    member = _enums.member(f"dataType of {function}", api.cudnnDataType_t, _values.plain(code))
    return _enums.short_name(member)


def _read(parameter: _Parameter, written: Any, length: int | None) -> Any:
    if parameter.annotation.startswith("OutArray"):
        return tuple(written[:length])
    return _enums.known(parameter.enum, written[0]) if parameter.enum else written[0]


def _show(parameter: _Parameter, value: Any) -> str:
    value = _values.plain(value)
    if parameter.enum:
        member = _enums.member(parameter.what, parameter.enum, value)
        return str(getattr(member, "name", member))
    is_address = parameter.stored is ctypes.c_void_p and parameter.role is None
    return hex(value) if is_address and isinstance(value, int) else repr(value)
