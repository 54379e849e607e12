"""Checked calls into the CUDA driver, which is started on first use."""

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from anydnn.errors import CudaError, LibraryError

OUT_OF_MEMORY = 2
INSTALL = 'pip install "anydnn[cu13]" (or "anydnn[cu12]" with a driver older than 580)'
_NOT_INITIALIZED = 3
_FORKED = (
    "CUDA was started before this process was forked, and does not survive a fork. "
    "Start workers with multiprocessing's 'spawn' method"
)
_forked = False


@cache
def api() -> Any:
    """The module ``cuda.bindings.driver``, initialised."""
    if _forked:
        raise CudaError(_FORKED)
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise LibraryError(
            f"GPU support is not installed: no cuda-bindings in {sys.prefix}. Run {INSTALL}"
        ) from error
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        raise LibraryError(
            "no NVIDIA driver was found on the system's library path. Install one, with a GPU, "
            "from https://www.nvidia.com/drivers"
        ) from error
    if status == _NOT_INITIALIZED:
        raise CudaError(_FORKED)
    if status:
        raise LibraryError(f"the NVIDIA driver found no usable GPU: {status.name}")
    return driver


def call(name: str, *arguments: object) -> Any:
    """Call a driver function, and return its first result if it has one."""
    status, *results = getattr(api(), name)(*arguments)
    if status:
        raise failure(name, status)
    return results[0] if results else None


def failure(name: str, status: Any) -> CudaError:
    """The error for a status that a driver function returned."""
    text = api().cuGetErrorString(status)[1] or b""
    return CudaError(f"{name} failed with {status.name}: {text.decode()}")


@contextmanager
def relaxed() -> Iterator[None]:
    """Allow allocation and waiting here, although some stream may be under capture."""
    mode = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = call("cuThreadExchangeStreamCaptureMode", mode)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", previous)


def release_with(owner: object, release: Callable[..., object], *arguments: object) -> None:
    """Call `release` once `owner` is gone, but not at exit or after a fork, when CUDA is too."""
    process = os.getpid()

    def finalize() -> None:
        if os.getpid() == process:
            release(*arguments)

    weakref.finalize(owner, finalize).atexit = False


def _after_fork() -> None:
    global _forked
    _forked = _forked or api.cache_info().currsize > 0
    api.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
