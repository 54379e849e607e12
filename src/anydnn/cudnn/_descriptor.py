"""One class for every kind of backend descriptor."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping
from enum import IntEnum
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any, Self, TypeVar

from anydnn.cudnn import api
from anydnn.cudnn._owner import Owner
from anydnn.errors import ArgumentError, DTypeError

_T = TypeVar("_T")
_Enum = TypeVar("_Enum", bound=IntEnum)
_Attribute = api.cudnnBackendAttributeName_t
_Type = api.cudnnBackendAttributeType_t

# Python type: (cuDNN's name for it, how C stores it).
_TYPES: dict[type, tuple[str, Any]] = {
    bool: ("boolean", ctypes.c_bool),
    int: ("int64", ctypes.c_int64),
    float: ("double", ctypes.c_double),
    str: ("char", ctypes.c_char),
    ctypes.c_int32: ("int32", ctypes.c_int32),
    ctypes.c_float: ("float", ctypes.c_float),
    ctypes.c_void_p: ("void_ptr", ctypes.c_void_p),
    api.cudnnFraction_t: ("fraction", api.cudnnFraction_t),
} | {
    enum: (name, ctypes.c_int)
    for name, enum in {
        "attrib_name": api.cudnnBackendAttributeName_t,
        "behavior_note": api.cudnnBackendBehaviorNote_t,
        "bn_finalize_stats_mode": api.cudnnBnFinalizeStatsMode_t,
        "convolution_mode": api.cudnnConvolutionMode_t,
        "cuda_graph_retention": api.cudnnCudaGraphRetention_t,
        "data_type": api.cudnnDataType_t,
        "genstats_mode": api.cudnnGenStatsMode_t,
        "heur_mode": api.cudnnBackendHeurMode_t,
        "knob_type": api.cudnnBackendKnobType_t,
        "layout_type": api.cudnnBackendLayoutType_t,
        "moe_grouped_matmul_mode": api.cudnnMoeGroupedMatmulMode_t,
        "nan_propogation": api.cudnnNanPropagation_t,
        "norm_fwd_phase": api.cudnnBackendNormFwdPhase_t,
        "norm_mode": api.cudnnBackendNormMode_t,
        "numerical_note": api.cudnnBackendNumericalNote_t,
        "operationgraph_mode": api.cudnnBackendOperationGraphMode_t,
        "padding_mode": api.cudnnPaddingMode_t,
        "pointwise_mode": api.cudnnPointwiseMode_t,
        "reduction_operator_type": api.cudnnReduceTensorOp_t,
        "resample_mode": api.cudnnResampleMode_t,
        "reshape_mode": api.cudnnBackendReshapeMode_t,
        "rng_distribution": api.cudnnRngDistribution_t,
        "signal_mode": api.cudnnSignalMode_t,
        "tensor_reordering_mode": api.cudnnBackendTensorReordering_t,
    }.items()
}

# Kinds whose attributes go by another name.
_PREFIXES = {
    "operation_bn_finalize_statistics": "operation_bn_finalize",
    "operation_convolution_backward_data": "operation_convolution_bwd_data",
    "operation_convolution_backward_filter": "operation_convolution_bwd_filter",
    "operation_gen_stats": "operation_genstats",
    "operation_norm_backward": "operation_norm_bwd",
    "operation_norm_forward": "operation_norm_fwd",
}

# The kinds that attributes hold, if not tensors. An operation's "desc" has the operation's name.
_HELD = {
    "conv_desc": "convolution",
    "deviceprop": "deviceprop",
    "engine": "engine",
    "engine_config": "enginecfg",
    "intermediate_info": "intermediate_info",
    "is_enginecfg_kernel_cached": "enginecfg",
    "kernel_cache": "kernel_cache",
    "knob_choices": "knob_choice",
    "knob_info": "knob_info",
    "layout_info": "layout_info",
    "operation_graph": "operationgraph",
    "ops": "operation_*",
    "pw_descriptor": "pointwise",
    "results": "enginecfg",
    "softmax_desc": "operation_softmax",
    "subgraph": "operationgraph",
}


def members(enum: type[_Enum], prefix: str, suffix: str = "") -> dict[str, _Enum]:
    """The members of an enum that start with `prefix`, by the rest of their name in lower case."""
    return {
        name.removeprefix(prefix).removesuffix(suffix).lower(): member
        for name, member in enum.__members__.items()
        if name.startswith(prefix)
    }


def choose(what: str, name: str, choices: Mapping[str, _T]) -> _T:
    if name not in choices:
        raise ArgumentError(f"{name!r} is no {what}; choose from {', '.join(sorted(choices))}")
    return choices[name]


_KINDS = members(api.cudnnBackendDescriptorType_t, "CUDNN_BACKEND_", "_DESCRIPTOR")
_TYPE_CODES = members(_Type, "CUDNN_TYPE_")


@functools.cache
def _attributes(kind: str) -> dict[str, _Attribute]:
    return members(_Attribute, f"CUDNN_ATTR_{_PREFIXES.get(kind, kind).upper()}_")


@functools.cache
def _by_value(enum: type[IntEnum]) -> dict[int, Any]:
    return {member.value: member for member in enum}


class Descriptor(Owner):
    """A ``cudnnBackendDescriptor_t``, freed by `close`, by ``with`` or by the collector.

    Parameters
    ----------
    kind : str
        The middle of ``CUDNN_BACKEND_*_DESCRIPTOR`` in lower case, such as ``"tensor"``.
    **attributes
        Given to `set`, in order. Call `finalize` once all are set.
    """

    _c_name = "cudnnBackendDescriptor_t"

    def __init__(self, kind: str, /, **attributes: object) -> None:
        self.kind = kind
        address = ctypes.c_void_p()
        code = choose("kind of descriptor", kind, _KINDS)
        api.cudnnBackendCreateDescriptor(code, ctypes.byref(address))
        self._own(address.value, api.cudnnBackendDestroyDescriptor)
        for name, value in attributes.items():
            self.set(name, value)

    def set(self, name: str, value: object) -> None:
        """Set an attribute to a value, or to a list or tuple of values of one type.

        `name` is what follows the kind in ``CUDNN_ATTR_*``, in lower case. The C type follows
        from the value: ``bool``, ``int`` (64 bits), ``float`` (double), ``str``, an enum or
        fraction from `api`, a `Descriptor`, which is kept alive, or a ``ctypes.c_float``,
        ``c_int32`` or ``c_void_p``. The attribute ``"handle"`` takes a handle.
        """
        attribute = self._attribute(name)
        items: Any = value if isinstance(value, list | tuple) else [value]
        types = {_type_of(item) for item in items}
        if len(types) != 1:
            raise DTypeError(f"{self.kind}.{name} takes values of one type, not {value!r}")
        (item_type,) = types
        if item_type is Descriptor:
            for item in items:
                self._require_kind(name, item.kind)
            code, array = _Type.CUDNN_TYPE_BACKEND_DESCRIPTOR, _addresses(items)
        else:
            code, stored = self._c_type(name, item_type)
            items = value.encode() if isinstance(value, str) else items
            array = (stored * len(items))(*items)
            if item_type is int and array[:] != list(items):
                raise ArgumentError(f"{self.kind}.{name}: {value} does not fit 64 signed bits")
        api.cudnnBackendSetAttribute(self.address, attribute, code, len(array), array)
        if item_type is Descriptor:
            self._point_to(name, items)

    def finalize(self) -> Self:
        """Have cuDNN check the attributes and freeze them. Returns the descriptor."""
        api.cudnnBackendFinalize(self.address)
        return self

    def get(self, name: str, item_type: type[_T]) -> list[_T]:
        """Read an attribute's values, as one of the types that `set` takes.

        Text comes as a list of one string. An enum value newer than `api` comes as an ``int``.
        cuDNN lets only some attributes be read.
        """
        code, stored = self._c_type(name, item_type)
        array = (stored * self._read(name, code, None))()
        count = self._read(name, code, array) if array else 0
        values = [array.value.decode()] if item_type is str else array[:count]
        if issubclass(item_type, IntEnum):
            known = _by_value(item_type)
            return [known.get(value, value) for value in values]
        if item_type in (ctypes.c_int32, ctypes.c_float, ctypes.c_void_p):
            return [stored(value) for value in values]
        return values

    def descriptors(self, name: str, kind: str) -> list[Descriptor]:
        """Read an attribute that holds descriptors of the given kind."""
        self._require_kind(name, kind)
        code = _Type.CUDNN_TYPE_BACKEND_DESCRIPTOR
        promised = self._read(name, code, None)
        room = promised or 8  # Asked only to count knob choices, cuDNN always answers 0.
        while True:
            found = [Descriptor(kind) for _ in range(room)]
            count = self._read(name, code, _addresses(found))
            if promised or count < room:
                break
            room *= 2
        for descriptor in found:
            descriptor._point_to("source", [self])
        return found[:count]

    def __repr__(self) -> str:
        return f"<Descriptor {self.kind} {hex(self._address) if self._address else 'closed'}>"

    def _attribute(self, name: str) -> _Attribute:
        return choose(f"attribute of {self.kind}", name, _attributes(self.kind))

    def _require_kind(self, name: str, given: str) -> None:
        """cuDNN does not check the kind of a descriptor, and crashes on a wrong one."""
        self._attribute(name)
        wanted = self.kind.split("_")[1] if name == "desc" else _HELD.get(name, "tensor")
        if not fnmatchcase(given, wanted):
            raise DTypeError(f"{self.kind}.{name} holds descriptors of kind {wanted}, not {given}")

    def _c_type(self, name: str, item_type: type) -> tuple[_Type, Any]:
        if name == "handle":
            return _Type.CUDNN_TYPE_HANDLE, ctypes.c_void_p
        if item_type not in _TYPES:
            raise DTypeError(f"{self.kind}.{name}: cuDNN has no type for {item_type.__name__}")
        code, stored = _TYPES[item_type]
        return _TYPE_CODES[code], stored

    def _read(self, name: str, code: _Type, array: ctypes.Array[Any] | None) -> int:
        """Fill `array` and say with how many values; with no array, say how many there are."""
        count = ctypes.c_int64()
        room = 0 if array is None else len(array)
        api.cudnnBackendGetAttribute(
            self.address, self._attribute(name), code, room, ctypes.byref(count), array
        )
        return count.value


def _type_of(value: object) -> type:
    if type(value) in _TYPES or isinstance(value, IntEnum):
        return type(value)
    # NumPy's scalars count as Python's.
    matches = ((Descriptor, Descriptor), (Integral, int), (float, float))
    return next((plain for base, plain in matches if isinstance(value, base)), type(value))


def _addresses(descriptors: list[Descriptor]) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(descriptors))(*(item.address for item in descriptors))
