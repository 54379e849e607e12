"""Choose a convolution's algorithm, by preference or by timing, and size its workspace."""

import ctypes
import math
from typing import Any

from anydnn import cudnn
from libcudnn import _routes
from libcudnn._dialects import compatible
from libcudnn._errors import cudnnStatusBadParam, cudnnStatusNotSupported
from libcudnn._geometry import settled
from libcudnn._handles import Handle, launch
from libcudnn._registry import Integer, Pointer, find, plain


class _Perf(ctypes.Structure):
    _fields_ = (
        ("algo", ctypes.c_int),
        ("status", ctypes.c_int),
        ("time", ctypes.c_float),
        ("memory", ctypes.c_size_t),
    )

    def __repr__(self) -> str:
        return f"(algo={self.algo}, status={self.status}, time={self.time:f}, memory={self.memory})"


class cudnnConvolutionFwdAlgoPerf(_Perf):
    """How a forward `algo` fared: its `status`, `time` in milliseconds and `memory` in bytes."""


class cudnnConvolutionBwdDataAlgoPerf(_Perf):
    """The same for an algorithm of the data's gradient."""


class cudnnConvolutionBwdFilterAlgoPerf(_Perf):
    """The same for an algorithm of the filter's gradient."""


_SEARCHES = {
    "forward": ("cudnnFindConvolutionForwardAlgorithm", "xwy", cudnnConvolutionFwdAlgoPerf),
    "backward_data": (
        "cudnnFindConvolutionBackwardDataAlgorithm",
        "wyx",
        cudnnConvolutionBwdDataAlgoPerf,
    ),
    "backward_filter": (
        "cudnnFindConvolutionBackwardFilterAlgorithm",
        "xyw",
        cudnnConvolutionBwdFilterAlgoPerf,
    ),
}


def _preferred(
    conv: cudnn.Convolution,
    name: _routes.Name,
    handle: Pointer,
    preference: Integer,
    limit: Integer,
) -> ctypes.c_int:
    most = {0: 0, 1: math.inf, 2: plain(limit)}.get(plain(preference))
    if most is None:
        raise cudnnStatusBadParam(f"preference must be 0, 1 or 2, not {preference!r}")
    for route in _routes.ranked(conv, name, find(Handle, handle)):
        if route.workspace_size <= most:
            return ctypes.c_int(route.algorithm)
    within = "" if most == math.inf else f" within {most} bytes of workspace"
    raise cudnnStatusNotSupported(f"cuDNN has no algorithm{within} for the {name} pass of {conv}")


def _size(
    conv: cudnn.Convolution, name: _routes.Name, handle: Pointer, algo: Integer
) -> ctypes.c_size_t:
    return ctypes.c_size_t(
        _routes.forced(conv, name, find(Handle, handle), plain(algo)).workspace_size
    )


def _timed(
    given: cudnn.Convolution, name: _routes.Name, handle: Pointer, count: Integer
) -> list[Any]:
    function, operands, kind = _SEARCHES[name]
    for conv in _routes.layouts(given):
        first, second, result = (getattr(conv, operand) for operand in operands)
        _, found = launch(function, handle, first, second, conv.settings, result, count)
        if any(perf.status == 0 for perf in found):
            break
    return [kind(perf.algo, perf.status, perf.time, perf.memory) for perf in found]


@compatible
def cudnnGetConvolutionForwardAlgorithm(
    handle: Pointer,
    srcDesc: Pointer,
    wDesc: Pointer,
    convDesc: Pointer,
    destDesc: Pointer,
    preference: Integer,
    memoryLimitInbytes: Integer,
) -> ctypes.c_int:
    """The most promising algorithm for the forward pass that meets the preference."""
    with settled(srcDesc, wDesc, convDesc, destDesc) as conv:
        return _preferred(conv, "forward", handle, preference, memoryLimitInbytes)


@compatible
def cudnnGetConvolutionForwardWorkspaceSize(
    handle: Pointer,
    srcDesc: Pointer,
    wDesc: Pointer,
    convDesc: Pointer,
    destDesc: Pointer,
    algo: Integer,
) -> ctypes.c_size_t:
    """The bytes that an algorithm needs for the forward pass."""
    with settled(srcDesc, wDesc, convDesc, destDesc) as conv:
        return _size(conv, "forward", handle, algo)


@compatible
def cudnnFindConvolutionForwardAlgorithm(
    handle: Pointer,
    xDesc: Pointer,
    wDesc: Pointer,
    convDesc: Pointer,
    yDesc: Pointer,
    requestedAlgoCount: Integer,
) -> list[cudnnConvolutionFwdAlgoPerf]:
    """Time the algorithms for the forward pass, and list the fastest first."""
    with settled(xDesc, wDesc, convDesc, yDesc) as conv:
        return _timed(conv, "forward", handle, requestedAlgoCount)


@compatible
def cudnnGetConvolutionBackwardDataAlgorithm(
    handle: Pointer,
    wDesc: Pointer,
    dyDesc: Pointer,
    convDesc: Pointer,
    dxDesc: Pointer,
    preference: Integer,
    memoryLimitInbytes: Integer,
) -> ctypes.c_int:
    """The most promising algorithm for the data's gradient that meets the preference."""
    with settled(dxDesc, wDesc, convDesc, dyDesc) as conv:
        return _preferred(conv, "backward_data", handle, preference, memoryLimitInbytes)


@compatible
def cudnnGetConvolutionBackwardDataWorkspaceSize(
    handle: Pointer,
    wDesc: Pointer,
    dyDesc: Pointer,
    convDesc: Pointer,
    dxDesc: Pointer,
    algo: Integer,
) -> ctypes.c_size_t:
    """The bytes that an algorithm needs for the data's gradient."""
    with settled(dxDesc, wDesc, convDesc, dyDesc) as conv:
        return _size(conv, "backward_data", handle, algo)


@compatible
def cudnnFindConvolutionBackwardDataAlgorithm(
    handle: Pointer,
    wDesc: Pointer,
    dyDesc: Pointer,
    convDesc: Pointer,
    dxDesc: Pointer,
    requestedAlgoCount: Integer,
) -> list[cudnnConvolutionBwdDataAlgoPerf]:
    """Time the algorithms for the data's gradient, and list the fastest first."""
    with settled(dxDesc, wDesc, convDesc, dyDesc) as conv:
        return _timed(conv, "backward_data", handle, requestedAlgoCount)


@compatible
def cudnnGetConvolutionBackwardFilterAlgorithm(
    handle: Pointer,
    xDesc: Pointer,
    dyDesc: Pointer,
    convDesc: Pointer,
    dwDesc: Pointer,
    preference: Integer,
    memoryLimitInbytes: Integer,
) -> ctypes.c_int:
    """The most promising algorithm for the filter's gradient that meets the preference."""
    with settled(xDesc, dwDesc, convDesc, dyDesc) as conv:
        return _preferred(conv, "backward_filter", handle, preference, memoryLimitInbytes)


@compatible
def cudnnGetConvolutionBackwardFilterWorkspaceSize(
    handle: Pointer,
    xDesc: Pointer,
    dyDesc: Pointer,
    convDesc: Pointer,
    gradDesc: Pointer,
    algo: Integer,
) -> ctypes.c_size_t:
    """The bytes that an algorithm needs for the filter's gradient."""
    with settled(xDesc, gradDesc, convDesc, dyDesc) as conv:
        return _size(conv, "backward_filter", handle, algo)


@compatible
def cudnnFindConvolutionBackwardFilterAlgorithm(
    handle: Pointer,
    xDesc: Pointer,
    dyDesc: Pointer,
    convDesc: Pointer,
    dwDesc: Pointer,
    requestedAlgoCount: Integer,
) -> list[cudnnConvolutionBwdFilterAlgoPerf]:
    """Time the algorithms for the filter's gradient, and list the fastest first."""
    with settled(xDesc, dwDesc, convDesc, dyDesc) as conv:
        return _timed(conv, "backward_filter", handle, requestedAlgoCount)
