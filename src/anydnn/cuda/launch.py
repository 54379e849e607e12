"""Loading a compiled kernel, and launching it cheaply."""

import ctypes
import operator
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from typing import Any

from anydnn.cuda import driver
from anydnn.cuda.compiler import Binary
from anydnn.cuda.device import Device
from anydnn.cuda.graphs import Chain
from anydnn.cuda.streams import LEGACY


@cache
def _load(binary: Binary, device: Device) -> Any:
    """Modules stay loaded: queued launches and other people's graphs point into them."""
    module = driver.call("cuModuleLoadData", binary.image)
    function = driver.call("cuModuleGetFunction", module, binary.symbol)
    if device.capability == 90:  # clusters of up to 16 blocks, not 8
        wide = driver.api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        driver.call("cuFuncSetAttribute", function, wide, 1)
    return function


def _check(binary: Binary, given: list[int]) -> None:
    """The driver reads as many arguments and bytes as the kernel declares, whatever is there."""
    wanted = [size + -size % 8 for size in binary.parameter_sizes]
    if given != wanted:
        raise TypeError(f"{binary.symbol.decode()} takes arguments of {wanted} bytes; got {given}")


class Launcher:
    """A kernel with its grid and its arguments. The caller makes the device current.

    `fields` gives each kernel parameter in turn: the `struct` codes of one that comes with each
    launch, or the bytes of one that never changes. Those that change come first, and `arguments`
    works them out from a launch's key. They stay as they are while the key does.
    """

    def __init__(
        self,
        binary: Binary,
        device: Device,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        shared: int,
        fields: Sequence[str | bytes],
        arguments: Callable[[Any], Iterable[float | bytes]],
    ) -> None:
        self._arguments, self._device = arguments, device
        self._key: object = None
        self._codes = struct.Struct("".join(f + "0q" for f in fields if isinstance(f, str)))
        blobs = [bytes(struct.calcsize(f)) if isinstance(f, str) else f for f in fields]
        blobs = [blob + bytes(-len(blob) % 8) for blob in blobs]
        _check(binary, [len(blob) for blob in blobs])
        self._values = ctypes.create_string_buffer(b"".join(blobs))
        self._table = (ctypes.c_void_p * len(blobs))()
        address = ctypes.addressof(self._values)
        for index, blob in enumerate(blobs):
            self._table[index] = address
            address += len(blob)
        self._lock = threading.Lock()
        if device.has_context:
            function = _load(binary, device)
            if shared > 48 << 10:
                limit = driver.api().CUfunction_attribute
                limit = limit.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                most = max(shared, driver.call("cuFuncGetAttribute", limit, function))
                driver.call("cuFuncSetAttribute", function, limit, most)
            self._fixed = (function, *grid, *block, shared)
            self._table_address = ctypes.addressof(self._table)

    def _pack(self, key: object) -> None:
        self._key = None  # in case this is interrupted
        self._codes.pack_into(self._values, 0, *self._arguments(key))
        self._key = key

    def launch(self, key: object, stream: int | Chain) -> None:
        with self._lock:  # the driver reads the values during the call
            if key != self._key:
                self._pack(key)
            if type(stream) is Chain:
                stream.add(self._fixed, self._table_address)
                return
            stream = stream or LEGACY
            (status,) = driver.api().cuLaunchKernel(*self._fixed, stream, self._table_address, 0)
        if status:
            raise driver.failure("cuLaunchKernel", status)


class CooperativeLauncher(Launcher):
    """For blocks that wait for each other, and so must all be on the GPU at once.

    It fails on a `Chain`, as another library's launch does.
    """

    def launch(self, key: object, stream: int | Chain) -> None:
        with self._lock:
            if key != self._key:
                self._pack(key)
            place = operator.index(stream) or LEGACY  # type: ignore[arg-type]
            driver.call("cuLaunchCooperativeKernel", *self._fixed, place, self._table_address)


class EarlyLauncher(Launcher):
    """For a kernel that may start before the one ahead of it has ended, and waits for that itself.

    So many blocks along x form a `cluster`. Both need compute capability 9.0.
    """

    def __init__(self, *arguments: Any, cluster: int) -> None:
        super().__init__(*arguments)
        self._cluster = cluster

    @cached_property
    def _config(self) -> Any:
        api = driver.api()
        early, cluster = api.CUlaunchAttribute(), api.CUlaunchAttribute()
        early.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        # The launch may be captured, and graphs know an early start only from CUDA 12.3.
        early.value.programmaticStreamSerializationAllowed = int(self._device.cuda_version >= 12030)
        cluster.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = cluster.value.clusterDim
        size.x, size.y, size.z = self._cluster, 1, 1
        config = api.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = self._fixed[1:4]
        config.blockDimX, config.blockDimY, config.blockDimZ = self._fixed[4:7]
        config.sharedMemBytes = self._fixed[7]
        attributes = [early, cluster] if self._cluster > 1 else [early]
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config

    def launch(self, key: object, stream: int | Chain) -> None:
        with self._lock:
            if key != self._key:
                self._pack(key)
            if type(stream) is Chain:  # a node starts once the one ahead of it has ended
                stream.add(self._fixed, self._table_address, self._cluster)
                return
            config, function = self._config, self._fixed[0]
            config.hStream = stream or LEGACY
            (status,) = driver.api().cuLaunchKernelEx(config, function, self._table_address, 0)
        if status:
            raise driver.failure("cuLaunchKernelEx", status)
