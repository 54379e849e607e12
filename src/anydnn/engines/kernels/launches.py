"""Turning descriptions of launches into a kernel that the planner can run."""

import ctypes
import math
import operator
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from anydnn.arrays.operands import ALIGNMENT
from anydnn.arrays.view import Shape
from anydnn.cuda import tensor_maps
from anydnn.cuda.compiler import compile_kernel
from anydnn.cuda.launch import CooperativeLauncher, EarlyLauncher, Launcher
from anydnn.engines.engine import Call, Kernel, Target
from anydnn.errors import UnsupportedError
from anydnn.problems.problem import Blend, Problem, Tensor

BLOCK, WARP = 256, 32
WARPS = BLOCK // WARP
_OLDEST, _STARTS_EARLY = 75, 90
_MOST_EARLY = 4096
"""Blocks. Those of a kernel that starts early are slower to start, which more would not make up."""
_NULL = -3
"""The slot of the null pointer in a launch's key, which ends in it, alpha and beta. The extents
come before it."""
_TYPES = {"float32": "float", "float64": "double", "int32": "int"}

P = TypeVar("P", bound=Problem)


@dataclass(frozen=True)
class TmaDescriptor:
    """A ``TensorMap`` of a view with its innermost axis first: `box` elements, `steps` apart."""

    tensor: Tensor
    box: Shape
    steps: Shape = (1,) * 5

    def mapped(self) -> tensor_maps.TensorMap:
        axes = zip(self.tensor.shape, self.tensor.byte_strides, strict=True)
        _, *strides = (stride if n > 1 else ALIGNMENT for n, stride in axes)
        return tensor_maps.TensorMap(self.tensor.shape, strides, self.box, self.steps)


@dataclass(frozen=True)
class Late:
    """An ``int64`` that follows `Call.extents`: a multiple of one stride, or else the length."""

    planned: int
    name: str | None = None
    axis: int = 0
    factor: int = 1

    def __mul__(self, factor: int) -> "Late":
        return replace(self, planned=self.planned * factor, factor=self.factor * factor)

    __rmul__ = __mul__


def with_late_strides(problem: P) -> P:
    """Its `growing` tensors get strides that are `Late`, and so serve only to make a constant."""

    def marked(name: str, tensor: Tensor) -> Tensor:
        axes = enumerate(zip(tensor.shape, tensor.strides, strict=True), -tensor.ndim)
        strides: Any = tuple(Late(s, name, axis) if n > 1 else s for axis, (n, s) in axes)
        return replace(tensor, strides=strides)

    growing = problem.among(tuple(problem.growing))
    return problem.replacing({name: marked(name, tensor) for name, tensor in growing.items()})


@dataclass(frozen=True)
class ByValue:
    """A parameter of `size` bytes, which start with those that a tensor on the host spans."""

    tensor: Tensor
    size: int


Operand = Tensor | list[Tensor] | list[Tensor | None] | ByValue | None


@dataclass(frozen=True)
class Launch:
    """One launch of ``kernel<*template>(*operands, Scale, *constants)``.

    `kernel` names a file and a function in it, as in "pool/any_window.max_pool".

    Each operand is a pointer: to a view of one of the problem's tensors, to any other tensor,
    which is then placed in the workspace, or null. A list of them is one array of pointers.
    A `ByValue` is read from the host at each launch.

    Each constant is one parameter: an int (``int64``), a float (``Real``), bytes, or a sequence
    of these for a struct. The first may also hold numbers that are `Late`.

    A kernel that has `maps` takes them before its operands. One that `starts_early` waits for the
    kernels before it by itself, as in ptx_launch.cuh, and may have a `cluster` of so many blocks
    along x. The blocks of one that `is_cooperative` may wait for each other.
    """

    kernel: str
    template: Sequence[object]
    operands: Sequence[Operand]
    constants: Sequence[object]
    grid: tuple[int, ...]
    block: tuple[int, ...] = (BLOCK,)
    shared: int = 0
    maps: Sequence[TmaDescriptor] = ()
    starts_early: bool = False
    cluster: int = 1
    is_cooperative: bool = False


@dataclass(frozen=True)
class LibraryCall:
    """Another library's work between launches: ``run(*addresses of operands, stream)``."""

    run: Callable[..., None]
    operands: Sequence[Tensor]
    maps = ()


def assemble(problem: Problem, target: Target, *launches: Launch | LibraryCall) -> Kernel:
    """Compile the launches, which together solve `problem`."""
    if target.device.capability < _OLDEST:
        raise UnsupportedError("needs compute capability 7.5 or later")
    places = {t.storage: (slot, 0) for slot, t in enumerate(problem.tensors.values())}
    workspace, size = len(places), 0
    steps: list[Callable[[tuple[Any, ...], int], None]] = []
    spans = {}
    for launch in launches:
        addresses = []
        for tensor in [descriptor.tensor for descriptor in launch.maps] + _flat(launch.operands):
            if tensor is not None and tensor.storage not in places:
                places[tensor.storage] = (workspace, size)
                size += -(-tensor.storage.nbytes // ALIGNMENT) * ALIGNMENT
            slot, start = (_NULL, 0) if tensor is None else places[tensor.storage]
            addresses.append((slot, 0 if tensor is None else start + tensor.offset))
        for item in launch.operands:
            if isinstance(item, ByValue):
                low, high = spans[places[item.tensor.storage][0]] = item.tensor.extent
                assert high - low <= item.size
        if isinstance(launch, LibraryCall):
            steps.append(partial(_call, launch.run, addresses))
        else:
            steps.append(_launcher(launch, addresses, target).launch)

    def run(pointers: Sequence[int], call: Call) -> None:
        stream, alpha, beta, extents = call
        key = (*pointers, extents, 0, alpha, beta)
        for step in steps:
            step(key, stream)

    def run_with_values(pointers: Sequence[int], call: Call) -> None:
        items: list[Any] = list(pointers)
        for slot, (low, high) in spans.items():
            items[slot] = ctypes.string_at(pointers[slot] + low, high - low)
        run(items, call)

    return Kernel(run_with_values if spans else run, size)


def blocks(count: int, per_block: int = BLOCK) -> int:
    return -(-count // per_block)


def ints(*numbers: int) -> bytes:
    """Constants that are each an ``int``, where a bare number would be an ``int64``."""
    return struct.pack(f"{len(numbers)}i", *numbers)


def instance(name: str, *arguments: object) -> str:
    """The C++ for a template with these arguments."""
    return f"{name}<{', '.join(map(_spelt, arguments))}>"


def _spelt(argument: object) -> str:
    if isinstance(argument, np.dtype):
        return _TYPES.get(argument.name, argument.name)
    if isinstance(argument, Blend):
        return "Blend::" + ("accumulate" if argument & Blend.ADD else argument.name.lower())
    return str(argument).lower() if isinstance(argument, bool) else str(argument)


def _launcher(launch: Launch, addresses: list[tuple[int, int]], target: Target) -> Launcher:
    stem, name = launch.kernel.split(".")
    source = Path(__file__).parent / f"{stem}.cu"
    is_late = launch.starts_early and launch.cluster == 1 and math.prod(launch.grid) > _MOST_EARLY
    macros = ["STARTS_LATE"] if is_late else []
    expression, capability = instance(name, *launch.template), target.device.capability
    binary = compile_kernel(source, expression, capability, *macros)
    pointers = list(map(_codes, launch.operands))
    first = _with_late_numbers(launch.constants[:1])
    late = [(index - len(first), x) for index, x in enumerate(first) if isinstance(x, Late)]
    planned = [x.planned if isinstance(x, Late) else x for x in first]
    codes = ["".join("q" if isinstance(x, Late) else f"{len(x)}s" for x in first)] * bool(late)
    rest = map(_encoded, launch.constants[len(codes) :])
    fields: list[str | bytes] = [*pointers, "dd", *codes, *rest]
    grid, block = ((*sizes, 1, 1)[:3] for sizes in (launch.grid, launch.block))
    fields = [*[f"{tensor_maps.SIZE}s"] * len(launch.maps), *fields]
    maps = [descriptor.mapped().at for descriptor in launch.maps if target.device.has_context]

    def arguments(key: tuple[Any, ...]) -> list[float | bytes]:
        values = [key[slot] + offset if offset else key[slot] for slot, offset in addresses]
        if maps:
            values[: len(maps)] = map(operator.call, maps, values)
        values += key[-2:]
        if late:
            values += planned
            if extents := key[_NULL - 1]:
                length, strides = extents
                for place, x in late:
                    values[place] = strides[x.name][x.axis] * x.factor if x.name else length
        return values

    given = binary, target.device, grid, block, launch.shared, fields, arguments
    if launch.starts_early and not is_late and capability >= _STARTS_EARLY:
        return EarlyLauncher(*given, cluster=launch.cluster)
    return (CooperativeLauncher if launch.is_cooperative else Launcher)(*given)


def _call(
    run: Callable[..., None], addresses: list[tuple[int, int]], key: tuple[Any, ...], stream: int
) -> None:
    run(*[key[slot] + offset for slot, offset in addresses], stream)


def _codes(operand: Operand) -> str:
    if isinstance(operand, ByValue):
        return f"{operand.size}s"
    return "Q" * (len(operand) if isinstance(operand, list) else 1)


def _flat(operands: Iterable[Operand]) -> list[Tensor | None]:
    items = (item.tensor if isinstance(item, ByValue) else item for item in operands)
    return [t for item in items for t in (item if isinstance(item, list) else [item])]


def _with_late_numbers(value: Any) -> list[Late | bytes]:
    """Those of a constant, and the bytes between them. Empty if it has none."""

    def leaves(value: Any) -> Iterator[Any]:
        if isinstance(value, Late | bytes | int | float):
            yield value
        else:
            for part in value:
                yield from leaves(part)

    found = list(leaves(value))
    if not any(isinstance(leaf, Late) for leaf in found):
        return []
    parts: list[Late | bytes] = []
    for is_late, run in groupby(found, lambda leaf: isinstance(leaf, Late)):
        members = list(run)
        parts += members if is_late else [_encoded(members)]
    return parts


def _encoded(value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, int):
        return struct.pack("q", value)
    if isinstance(value, float):
        return struct.pack("d", value) + bytes(ctypes.c_float(value)) + bytes(4)
    return b"".join(map(_encoded, value))
