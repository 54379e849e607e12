"""The CPU and the GPUs."""

import json
import mmap
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from anydnn.cuda import driver
from anydnn.errors import ArgumentError, CudaError, LibraryError

_SHARED_KIB, _USUAL_SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}, 99


@dataclass(frozen=True, eq=False)
class Device:
    """A place where arrays live. There is one object for each, so they compare by identity."""

    index: int
    """The CUDA ordinal; -1 for the CPU."""
    model: str
    capability: int = 0
    """The compute capability, as in 90 for 9.0."""
    multiprocessors: int = 0
    l2_size: int = 0
    memory: int = 0
    profile: str | None = None
    """cuDNN's JSON description of a GPU that is not here: plans are built for it but not run."""
    cuda_version: int = 13000
    """That of its driver, as in 12040 for 12.4."""

    def __str__(self) -> str:
        return f"cuda:{self.index}" if self.is_gpu else "cpu"

    @cached_property
    def is_gpu(self) -> bool:
        return self.index >= 0

    @cached_property
    def has_context(self) -> bool:
        return self.is_gpu and self.profile is None

    @property
    def multiplies_bfloat16(self) -> bool:
        """Whether it has tensor cores that take that dtype."""
        return self.capability >= 80

    @property
    def shared_memory(self) -> int:
        """The most bytes of it that one block may have."""
        return _SHARED_KIB.get(self.capability, _USUAL_SHARED_KIB) << 10

    @cached_property
    def context(self) -> int:
        """The primary context, which every array library shares."""
        return int(driver.call("cuDevicePrimaryCtxRetain", driver.call("cuDeviceGet", self.index)))

    def could_hold(self, size: int) -> bool:
        """False if an allocation of `size` bytes has no chance."""
        if self.is_gpu:
            return size <= self.memory
        try:
            mmap.mmap(-1, max(size, 1)).close()  # reserves addresses, and touches nothing
        except (OSError, OverflowError):
            return False
        return True

    def is_current(self) -> bool:
        return int(driver.api().cuCtxGetCurrent()[1]) == self.context

    def enter(self) -> bool:
        """Make this the thread's device. True if it was not, and `leave` has to be called."""
        if not self.has_context or self.is_current():
            return False
        driver.call("cuCtxPushCurrent", self.context)
        return True

    def leave(self) -> None:
        driver.call("cuCtxPopCurrent")

    @contextmanager
    def active(self) -> Iterator[None]:
        """`enter` and `leave` for set-up work, which must not spoil anyone's stream capture."""
        if not self.has_context:
            yield
            return
        entered = self.enter()
        try:
            with driver.relaxed():
                yield
        finally:
            if entered:
                self.leave()

    @classmethod
    def from_profile(cls, profile: str) -> "Device":
        facts = json.loads(profile)
        return cls(
            0,
            facts["deviceName"],
            facts["deviceVer"] // 10,
            facts["multiProcessorCount"],
            facts["l2CacheSize"],
            facts["totalGlobalMem"],
            profile,
        )


CPU = Device(-1, platform.machine())
_gpus: dict[int, Device] = {}


def gpu(index: int) -> Device:
    """The GPU with this CUDA ordinal."""
    return _gpus.get(index) or _gpus.setdefault(index, _query(index))


def _query(index: int) -> Device:
    count = driver.call("cuDeviceGetCount")
    if index >= count:
        raise ArgumentError(f"there is no cuda:{index}; the devices are {', '.join(devices())}")
    handle = driver.call("cuDeviceGet", index)

    def attribute(name: str) -> int:
        key = getattr(driver.api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(driver.call("cuDeviceGetAttribute", key, handle))

    return Device(
        index,
        driver.call("cuDeviceGetName", 128, handle).partition(b"\0")[0].decode(),
        10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        attribute("MULTIPROCESSOR_COUNT"),
        attribute("L2_CACHE_SIZE"),
        driver.call("cuDeviceTotalMem", handle),
        cuda_version=driver.call("cuDriverGetVersion"),
    )


def parse(name: object) -> Device:
    """The device called "cpu", "cuda" or "cuda:N". A ``torch.device`` spells itself so too."""
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", str(name).strip().lower())
    if not match:
        raise ArgumentError(f"device must be 'cpu', 'cuda' or 'cuda:N'; got {name!r}")
    return CPU if match[0] == "cpu" else gpu(int(match[1] or 0))


def devices() -> list[str]:
    """The names of the devices that can be used: "cpu", then "cuda:0" and so on.

    ``anydnn doctor`` explains a GPU that is missing from the list.

    Examples
    --------
    >>> dnn.devices()[0]
    'cpu'
    """
    try:
        count = driver.call("cuDeviceGetCount")
    except (LibraryError, CudaError):
        count = 0
    return ["cpu", *(f"cuda:{index}" for index in range(count))]
