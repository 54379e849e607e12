"""Real FFTs in place, through cuFFT. The caller makes the device current."""

import ctypes
import threading
from contextlib import suppress
from ctypes import byref, c_int, c_longlong, c_size_t, c_void_p
from functools import cache
from weakref import WeakValueDictionary

from anydnn.cuda import driver, streams
from anydnn.cuda.device import Device
from anydnn.errors import CudaError, LibraryError, UnsupportedError

_KINDS = {
    ("float32", False): ("R2C", 0x2A),
    ("float32", True): ("C2R", 0x2C),
    ("float64", False): ("D2Z", 0x6A),
    ("float64", True): ("Z2D", 0x6C),
}
_ALIGNMENT = 256

_plans: WeakValueDictionary[object, "Transform"] = WeakValueDictionary()
_captured: set["Transform"] = set()
"""A graph points to the tables of the plans in it, and we cannot know when it is gone."""


class Transform:
    """`count` transforms of `shape`, one after another in memory, and not normalized.

    A row of n real numbers takes the room of its n / 2 + 1 complex ones.
    """

    def __init__(
        self, shape: tuple[int, ...], count: int, dtype: str, is_inverse: bool, device: Device
    ) -> None:
        name, kind = _KINDS[dtype, is_inverse]
        self._execute, self._lock = f"Exec{name}", threading.Lock()
        self._plan, size = c_int(), c_size_t()
        if device.has_context:
            if not streams.is_usable(streams.LEGACY):
                raise UnsupportedError("cuFFT cannot plan while a blocking stream is captured")
            try:
                _call("Create", byref(self._plan))
                driver.release_with(self, _destroy, self._plan, device)
                _call("SetAutoAllocation", self._plan, 0)
                sizes = len(shape), (c_longlong * len(shape))(*shape)
                usual = None, c_longlong(1), c_longlong(0)
                batch = kind, c_longlong(count), byref(size)
                _call("MakePlanMany64", self._plan, *sizes, *usual, *usual, *batch)
            except (CudaError, LibraryError) as error:
                raise UnsupportedError(str(error)) from error
        self.workspace_size = size.value + _ALIGNMENT

    def launch(self, data: int, workspace: int, stream: int) -> None:
        queue, place = c_void_p(stream or streams.LEGACY), c_void_p(data)
        if streams.is_capturing(stream):
            _captured.add(self)
        with self._lock:  # the plan holds the stream and the workspace until the work is queued
            _call("SetStream", self._plan, queue)
            _call("SetWorkArea", self._plan, c_void_p(workspace + -workspace % _ALIGNMENT))
            _call(self._execute, self._plan, place, place)


def transform(
    shape: tuple[int, ...], count: int, dtype: str, is_inverse: bool, device: Device
) -> Transform:
    """A `Transform` that equal requests share."""
    key = shape, count, dtype, is_inverse, device
    return _plans.get(key) or _plans.setdefault(key, Transform(*key))


def version() -> int:
    """As 12000 for 12.0.0."""
    number = c_int()
    _call("GetVersion", byref(number))
    return number.value


@cache
def path() -> str:
    try:
        from cuda import pathfinder

        return str(pathfinder.load_nvidia_dynamic_lib("cufft").abs_path)
    except (ImportError, RuntimeError) as error:
        raise LibraryError(f"cuFFT was not found. Run {driver.INSTALL}") from error


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(path())


def _destroy(plan: c_int, device: Device) -> None:
    with suppress(CudaError), device.active():  # any thread may drop it, in any context
        _call("Destroy", plan)


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), f"cufft{name}")(*arguments):
        raise CudaError(f"cufft{name} failed with status {status}")
