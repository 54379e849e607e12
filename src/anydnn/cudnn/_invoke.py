"""Call any function of `api` with Python values, as its annotations direct."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from anydnn.cudnn import _enums, _values, api
from anydnn.cudnn._calls import failure, unchecked
from anydnn.cudnn._owner import Owner
from anydnn.cudnn._signatures import Parameter, signature
from anydnn.errors import ArgumentError, CudnnError, DTypeError

_Types = api.cudnnDataType_t
_HALVES = (_Types.CUDNN_DATA_HALF, _Types.CUDNN_DATA_BFLOAT16)
_DOUBLE = _Types.CUDNN_DATA_DOUBLE
_Int, _Float, _Double = ctypes.c_int * 1, ctypes.c_float * 1, ctypes.c_double * 1
_IGNORED = (ctypes.c_int * api.CUDNN_DIM_MAX)()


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
    if keywords or len(arguments) != len(inputs):
        rest = [parameter.name for parameter in inputs[len(arguments) :]]
        if len(arguments) > len(inputs) or keywords.keys() != set(rest):
            raise DTypeError(
                f"{function} takes ({', '.join(p.name for p in inputs)}), "
                f"not {len(arguments)} arguments" + f" and {', '.join(keywords)}" * bool(keywords)
            )
        arguments += tuple(keywords[name] for name in rest)
    try:
        return invoke(function, arguments)
    except CudnnError as error:
        pairs = zip(inputs, arguments, strict=True)
        lines = "".join(f"\n  {p.name} = {_show(p, value)}" for p, value in pairs)
        raise CudnnError(error.call, error.status, error.message + lines) from None


def invoke(function: str, arguments: Sequence[Any]) -> Any:
    """`call`, without the account of its arguments, which itself takes calls."""
    known = signature(function)
    sent: list[Any] = [None] * (len(known.inputs) + len(known.outputs))
    length = None
    counts = {}  # By position: a count holds for the arrays that follow it.
    for parameter, value in zip(known.inputs, arguments):  # noqa: B905
        if type(value) is not int or value not in parameter.ready:
            value = _convert(parameter, value, length)
            if parameter.role in ("length", "room"):
                counts[parameter.at] = length = value
                if parameter.name == "nbDims" and value > api.CUDNN_DIM_MAX:  # It would crash.
                    raise ArgumentError(f"cuDNN takes up to {api.CUDNN_DIM_MAX} axes, not {value}")
        sent[parameter.at] = value
    # These read descriptors, so they wait until every argument has been checked.
    for parameter, sources in known.scalars:
        if type(value := sent[parameter.at]) is float:
            sent[parameter.at] = _scalar(parameter, value, _data_type(parameter, sources, sent))
    for parameter in known.outputs:
        size = counts[max(at for at in counts if at < parameter.at)] if parameter.is_array else 1
        sent[parameter.at] = (parameter.item * size)() if size > 0 else None
    result = getattr(api, function)(*sent)
    if not known.outputs:
        return result
    results, length = [], None
    for parameter in known.outputs:
        written = sent[parameter.at]
        if parameter.is_array:
            value = tuple(written[:length]) if written else ()
        else:
            value = _enums.known(parameter.enum, written[0]) if parameter.enum else written[0]
            length = value if parameter.role == "length" else length
        results.append(value)
    return known.result(*results) if len(results) > 1 else results[0]


def _convert(parameter: Parameter, value: Any, length: int | None) -> Any:
    what = parameter.what
    if isinstance(value, Owner):
        if parameter.annotation != value._c_name and parameter.name != "param":
            raise DTypeError(f"{what} has the type {parameter.annotation}, but got {value!r}")
        if "Destroy" in what:
            raise ArgumentError(f"{value!r} would be freed twice: call its close()")
        return value.address
    if parameter.role in ("factor", "element") and not _values.is_pointer(value):
        return _values.number(what, ctypes.c_double, value)
    if parameter.enum:
        return _enums.member(what, parameter.enum, _values.plain(value))
    if parameter.stored is not ctypes.c_void_p:
        return _values.number(what, parameter.stored, value)
    if parameter.item:
        return _values.host_array(what, parameter.item, value, length)
    return _values.pointer(what, value)


def _data_type(scalar: Parameter, sources: list[Parameter], sent: list[Any]) -> int:
    for source in sources:
        if source.enum:
            return int(sent[source.at])
        if described := sent[source.at]:
            # Both getters take the same kinds of argument, and this is the hottest path.
            is_filter = source.annotation == "cudnnFilterDescriptor_t"
            getter = "cudnnGetFilterNdDescriptor" if is_filter else "cudnnGetTensorNdDescriptor"
            code = _Int()
            if status := unchecked(getter)(described, 1, code, _IGNORED, _IGNORED, _IGNORED):
                raise failure(getter, status)
            return int(code[0])
    raise ArgumentError(f"{scalar.what} has no tensor to take its type from")


def _scalar(parameter: Parameter, value: float, code: int) -> Any:
    if parameter.role == "element" and code in _HALVES:
        dtype = _enums.short_name(_Types(code))
        return ctypes.create_string_buffer(np.array(value, dtype).tobytes(), 8)
    return _Double(value) if code == _DOUBLE else _Float(value)


def _show(parameter: Parameter, value: Any) -> str:
    value = _values.plain(value)
    if parameter.enum:
        member = _enums.member(parameter.what, parameter.enum, value)
        return str(getattr(member, "name", member))
    is_address = parameter.stored is ctypes.c_void_p and parameter.role is None
    return hex(value) if is_address and isinstance(value, int) else repr(value)
