"""Handles for code that goes on to call cuDNN itself, and what they need of CuPy's state."""

import importlib
import threading
from typing import Any

import numpy as np

from anydnn import cudnn
from anydnn.cuda.device import gpu
from anydnn.cudnn import api

# Not the handles of our ops, because the caller may destroy these or change their stream.
_handles: dict[tuple[int, int], int] = {}


def cupy() -> Any:
    """CuPy, which the functions that take NumPy arrays can do without."""
    return importlib.import_module("cupy")


def get_handle() -> int:
    """This thread's ``cudnnHandle_t`` for CuPy's current device, set to its current stream."""
    device = cupy().cuda.runtime.getDevice()
    key = (device, threading.get_ident())
    if key not in _handles:
        with gpu(device).active():
            _handles[key] = cudnn.call("cudnnCreate")
    return on_current_stream(_handles[key])


def reset_handles() -> None:
    """Destroy the handles that `get_handle` has given to any thread."""
    while _handles:
        (device, _), handle = _handles.popitem()
        with gpu(device).active():
            api.cudnnDestroy(handle)


def on_current_stream(handle: int) -> int:
    api.cudnnSetStream(handle, cupy().cuda.get_current_stream().ptr)
    return handle


def is_tensor_core_available(dtype: Any) -> bool:
    """Whether `dtype` is float16, and CuPy's current device has tensor cores."""
    return np.dtype(dtype) == np.float16 and gpu(cupy().cuda.runtime.getDevice()).capability >= 70


def add_tensor(
    handle: int,
    alpha: int,
    biasDesc: int,
    biasData: int,
    beta: int,
    srcDestDesc: int,
    srcDestData: int,
) -> None:
    """``cudnnAddTensor`` on CuPy's current stream. `alpha` and `beta` are host addresses."""
    api.cudnnAddTensor(
        on_current_stream(handle), alpha, biasDesc, biasData, beta, srcDestDesc, srcDestData
    )
