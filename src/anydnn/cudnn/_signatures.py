"""What each function of `api` takes and gives, worked out once from its annotations."""

import collections
import ctypes
import difflib
import functools
import re
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from anydnn.cudnn import api
from anydnn.cudnn._calls import c_type, declared
from anydnn.errors import ArgumentError

# C does not say how long an array is, or what a void pointer points to. The names do.
_ROLES = re.compile(
    r"(?P<length>nbDims|arrayLength|batchSize|seqLengthArraySize|returnedAlgoCount)"
    r"|(?P<room>\w+Requested|requestedAlgoCount)"
    r"|(?P<factor>alpha\w*|beta\w*|valuePtr)"  # cudnnSetTensor reads a float for half and int8 too
    r"|(?P<element>paddingFill)"
)
_TYPED = ("cudnnTensorDescriptor_t", "cudnnFilterDescriptor_t")


@dataclass(frozen=True, slots=True)
class Parameter:
    at: int
    name: str
    what: str
    annotation: str
    role: str | None
    stored: Any  # How C takes it.
    item: Any  # The ctypes type that it points to, where the header says.
    enum: type[IntEnum] | None
    is_output: bool
    is_array: bool
    ready: range  # The integers that go to C as they are.


@dataclass(frozen=True, slots=True)
class Signature:
    inputs: list[Parameter]
    outputs: list[Parameter]
    scalars: list[tuple[Parameter, list[Parameter]]]
    """Those whose type follows the data, each with the inputs that can tell it, best first."""
    result: Any  # The class of a named tuple.


@functools.cache
def signature(function: str) -> Signature:
    if function not in declared:
        close = " or ".join(difflib.get_close_matches(str(function), declared, 2))
        raise ArgumentError(f"cuDNN has no function {function!r}" + f"; try {close}" * bool(close))
    annotations = enumerate(declared[function][0].items())
    parameters = [_parse(function, at, *pair) for at, pair in annotations if pair[0] != "return"]
    inputs = [p for p in parameters if not p.is_output]
    outputs = [p for p in parameters if p.is_output]
    scalars = [(p, _sources(p, inputs)) for p in inputs if p.role in ("factor", "element")]
    result = collections.namedtuple("Outputs", [p.name for p in outputs])  # type: ignore[misc]
    return Signature(inputs, outputs, scalars, result)


def _parse(function: str, at: int, name: str, annotation: str) -> Parameter:
    words = re.findall(r"\w+", annotation)
    types = [getattr(ctypes if word[:2] == "c_" else api, word, None) for word in words]
    item = next((t for t in types if hasattr(t, "from_param")), None)
    enum = next((t for t in types if hasattr(t, "__members__")), None)
    role = match.lastgroup if (match := _ROLES.fullmatch(name)) else None
    stored, is_array = c_type(annotation), "OutArray" in words
    count = 1 << 8 * ctypes.sizeof(stored)
    ready = range(-count // 2, count // 2) if stored(-1).value < 0 else range(count)
    return Parameter(
        *(at, name, f"{name} of {function}", annotation, role, stored, item, enum),
        is_output=is_array or "Out" in words,
        is_array=is_array,
        ready=range(0) if item or role else ready,
    )


def _sources(scalar: Parameter, inputs: list[Parameter]) -> list[Parameter]:
    """A data type that is given outright, else the next tensor, else the one before."""
    at = inputs.index(scalar)
    tensors = [p for p in inputs[at:] + inputs[at::-1] if p.annotation in _TYPED]
    return [p for p in inputs if p.name == "dataType"] or tensors
