"""From operations to launches: heuristics, engine configurations and execution plans."""

from __future__ import annotations

import contextlib
import ctypes
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any

from anydnn.cudnn import api
from anydnn.cudnn._calls import failure, forget_message, unchecked
from anydnn.cudnn._descriptor import Descriptor, choose, members
from anydnn.cudnn._handles import handle, planning_handle
from anydnn.cudnn._tensor import Tensor
from anydnn.errors import ArgumentError, CudnnError, UnsupportedError

_MODES = {
    "a": api.cudnnBackendHeurMode_t.CUDNN_HEUR_MODE_A,
    "b": api.cudnnBackendHeurMode_t.CUDNN_HEUR_MODE_B,
    "fallback": api.cudnnBackendHeurMode_t.CUDNN_HEUR_MODE_FALLBACK,
}
_NOTES = {
    "numerical_note": api.cudnnBackendNumericalNote_t,
    "behavior_note": api.cudnnBackendBehaviorNote_t,
}
_NOTE_NAMES = {
    (kind, int(note)): name
    for kind, enum in _NOTES.items()
    for name, note in members(enum, f"CUDNN_{kind.upper()}_").items()
    if name != "type_count"
}

# Enough for the addresses that a caching allocator cycles through, in layers of one shape.
_PACKS_KEPT = 64
_PACK = int(api.cudnnBackendDescriptorType_t.CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
_UIDS = int(api.cudnnBackendAttributeName_t.CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS)
_POINTERS = int(api.cudnnBackendAttributeName_t.CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS)
_WORKSPACE = int(api.cudnnBackendAttributeName_t.CUDNN_ATTR_VARIANT_PACK_WORKSPACE)
_INT64 = int(api.cudnnBackendAttributeType_t.CUDNN_TYPE_INT64)
_VOID_PTR = int(api.cudnnBackendAttributeType_t.CUDNN_TYPE_VOID_PTR)

_mode_b_lock = threading.Lock()  # Mode B is not thread-safe.


@contextlib.contextmanager
def declining() -> Iterator[None]:
    """Turn the "not supported" statuses, and no others, into `UnsupportedError`."""
    try:
        yield
    except CudnnError as error:
        if error.status // 1000 != 3:
            raise
        raise UnsupportedError(error.message) from error


class Finalized:
    """A graph as cuDNN holds it, for one device."""

    def __init__(
        self,
        operations: list[Descriptor],
        tensors: tuple[Tensor, ...],
        device: int,
        profile: str | None,
    ) -> None:
        self.tensors, self.device = tensors, device
        self.descriptor = Descriptor("operationgraph", ops=operations)
        self.properties: dict[str, object] = {}
        """The attribute that describes a device which is not here."""
        if profile is None:
            self.descriptor.set("handle", planning_handle(device))
        else:
            described = Descriptor("deviceprop", json_representation=profile)
            self.properties["deviceprop"] = described.finalize()
        self.descriptor.finalize()

    def propose(self, mode: str) -> list[Config]:
        heuristics = Descriptor("engineheur", mode=choose("heuristics mode", mode, _MODES))
        for name, value in (self.properties | {"operation_graph": self.descriptor}).items():
            heuristics.set(name, value)
        with _mode_b_lock if mode == "b" else contextlib.nullcontext():
            results = heuristics.finalize().descriptors("results", "enginecfg")
        forget_message()  # Even a successful query leaves its reasons for rejecting engines.
        return [Config(result, self) for result in results]

    def named(self, name: str) -> Config:
        index, knobs = _parse(name)
        engine = Descriptor(
            "engine", operation_graph=self.descriptor, global_index=index, **self.properties
        )
        descriptor = Descriptor("enginecfg", engine=engine.finalize())
        if knobs:
            descriptor.set("knob_choices", knobs)
        config = Config(descriptor.finalize(), self)
        config.name, config._engine = name, engine
        return config


@lru_cache(256)
def _parse(name: str) -> tuple[int, list[Descriptor]]:
    """The engine's index and its knobs, which belong to no graph."""
    # An index has one spelling, since engines are banned by name.
    pattern = r"eng(0|[1-9]\d{0,8})((?:_k\d{1,4}=-?\d{1,9})*)"
    if not (match := re.fullmatch(pattern, name, re.ASCII)):
        raise ArgumentError(f"{name!r} is not the name of a configuration, such as 'eng28_k2=3'")
    kinds = {int(kind): kind for kind in api.cudnnBackendKnobType_t}
    knobs = []
    for kind, value in re.findall(r"_k(\d+)=(-?\d+)", match[2]):
        if int(kind) not in kinds:
            raise UnsupportedError(f"{name} has a knob that anydnn.cudnn.api does not know")
        knob = Descriptor("knob_choice", knob_type=kinds[int(kind)], knob_value=int(value))
        knobs.append(knob.finalize())
    return int(match[1]), knobs


class Config:
    """An engine and a setting of its knobs: one way to run a graph. From `Graph.configs`."""

    def __init__(self, descriptor: Descriptor, graph: Finalized) -> None:
        self._descriptor = descriptor
        self._graph = graph

    @cached_property
    def name(self) -> str:
        """The engine's index and its knobs, such as ``"eng28_k2=3_k5=1"``.

        It identifies the configuration for one graph, device model and cuDNN version.
        """
        knobs = sorted(
            (int(*knob.get("knob_type", api.cudnnBackendKnobType_t)), *knob.get("knob_value", int))
            for knob in self._descriptor.descriptors("knob_choices", "knob_choice")
        )
        (index,) = self._engine.get("global_index", int)
        return f"eng{index}" + "".join(f"_k{knob}={value}" for knob, value in knobs)

    @cached_property
    def notes(self) -> frozenset[str]:
        """The engine's numerical and behaviour notes, such as ``"tensor_core"``."""
        return frozenset(
            _NOTE_NAMES.get((kind, note), f"{kind}_{note:d}")
            for kind, enum in _NOTES.items()
            for note in self._engine.get(kind, enum)
        )

    def build(self) -> Plan:
        """Make the plan, which may compile a kernel. The device's context must be current.

        Raises
        ------
        UnsupportedError
            If the engine turns out not to support the graph.
        """
        graph = self._graph
        with declining():
            place = graph.properties or {"handle": planning_handle(graph.device)}
            plan = Descriptor("execution_plan", **place, engine_config=self._descriptor)
            return Plan(plan.finalize(), graph.tensors, graph.device)

    @cached_property
    def _engine(self) -> Descriptor:
        return self._descriptor.descriptors("engine", "engine")[0]

    def __repr__(self) -> str:
        return f"<Config {self.name}>"


class Plan:
    """A graph that is ready to launch. From `Config.build`.

    Attributes
    ----------
    tensors : tuple of Tensor
        The real tensors, in the order in which `Graph.tensor` and `Graph.output` declared them.
    workspace_size : int
        The bytes of device scratch that `execute` needs.
    """

    def __init__(self, descriptor: Descriptor, tensors: tuple[Tensor, ...], device: int) -> None:
        self._packs: dict[tuple[int, ...], int] = {}
        self.tensors = tensors
        (self.workspace_size,) = descriptor.get("workspace_size", int)
        self._descriptor = descriptor
        self._address = descriptor.address
        self._device = device
        self._lock = threading.Lock()  # Some engines cannot run one plan from two threads at once.
        self._alignments = [1 if tensor.by_value else tensor.alignment for tensor in tensors]
        self._uids = (ctypes.c_int64 * len(tensors))(*(tensor.uid for tensor in tensors))
        self._pointers: Any = (ctypes.c_void_p * len(tensors))()
        self._slot: Any = (ctypes.c_void_p * 1)()
        self._create = unchecked("cudnnBackendCreateDescriptor")
        self._set = unchecked("cudnnBackendSetAttribute")
        self._finalize = unchecked("cudnnBackendFinalize")
        self._destroy = unchecked("cudnnBackendDestroyDescriptor")
        self._execute = unchecked("cudnnBackendExecute")

    def execute(self, pointers: Sequence[int], workspace: int, stream: int) -> None:
        """Queue the graph on a stream, from any thread. The device's context must be current.

        Parameters
        ----------
        pointers : sequence of int
            An address for each of `tensors`.
        workspace : int
            The address of `workspace_size` bytes, or 0 if that is 0.
        stream : int
            A ``cudaStream_t``.
        """
        key = (*pointers, workspace)
        with self._lock:
            pack = self._packs.get(key) or self._pack(key)
            status = self._execute(handle(self._device, stream), self._address, pack)
        if status:
            raise failure("cudnnBackendExecute", status)

    def _pack(self, key: tuple[int, ...]) -> int:
        """Make and remember a variant pack, bypassing `Descriptor` for speed."""
        pointers, workspace, count = key[:-1], key[-1], len(self.tensors)
        if len(pointers) != count:
            raise ArgumentError(f"the plan takes {count} pointers, not {len(pointers)}")
        # A kernel that faults takes the whole CUDA context with it.
        for pointer, alignment in zip(pointers, self._alignments):  # noqa: B905
            if not pointer or pointer % alignment:
                raise ArgumentError(f"pointer {pointer:#x} is null or not aligned to {alignment}")
        if self.workspace_size and not workspace:
            raise ArgumentError(f"the plan needs a workspace of {self.workspace_size} bytes")
        self._pointers[:] = pointers
        slot = self._slot
        if status := self._create(_PACK, slot):
            raise failure("cudnnBackendCreateDescriptor", status)
        pack: int = slot[0]
        slot[0] = workspace
        if status := (
            self._set(pack, _UIDS, _INT64, count, self._uids)
            or self._set(pack, _POINTERS, _VOID_PTR, count, self._pointers)
            or self._set(pack, _WORKSPACE, _VOID_PTR, 1, slot)
        ):
            error = failure("cudnnBackendSetAttribute", status)
        elif status := self._finalize(pack):
            error = failure("cudnnBackendFinalize", status)
        if status:
            self._destroy(pack)
            raise error
        if len(self._packs) == _PACKS_KEPT:
            self._destroy(self._packs.pop(next(iter(self._packs))))
        self._packs[key] = pack
        return pack

    def __del__(self, exiting: Any = sys.is_finalizing) -> None:
        if not exiting():
            for pack in self._packs.values():
                self._destroy(pack)
