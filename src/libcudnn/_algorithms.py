"""Choose a convolution's algorithm, by preference or by timing, and size its workspace."""

import ctypes
import math
from typing import TypeVar

from anydnn import cudnn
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


_Result = TypeVar("_Result", bound=_Perf)


def _preferred(
    step: cudnn.Pass, handle: Pointer, preference: Integer, limit: Integer
) -> ctypes.c_int:
    most = {0: 0, 1: math.inf, 2: plain(limit)}.get(plain(preference))
    if most is None:
        raise cudnnStatusBadParam(f"preference must be 0, 1 or 2, not {preference!r}")
    address = find(Handle, handle).address
    for algorithm in step.algorithms(address):
        if step.workspace_size(address, algorithm.number) <= most:
            return ctypes.c_int(algorithm.number)
    raise cudnnStatusNotSupported(
        f"no algorithm runs this convolution in {most} bytes of workspace"
    )


def _size(step: cudnn.Pass, handle: Pointer, algo: Integer) -> ctypes.c_size_t:
    return ctypes.c_size_t(step.workspace_size(find(Handle, handle).address, plain(algo)))


def _timed(
    kind: type[_Result], direction: str, handle: Pointer, *arguments: object
) -> list[_Result]:
    _, results = launch(f"cudnnFindConvolution{direction}Algorithm", handle, *arguments)
    return [kind(result.algo, result.status, result.time, result.memory) for result in results]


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
        return _preferred(conv.forward, handle, preference, memoryLimitInbytes)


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
        return _size(conv.forward, handle, algo)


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
        arguments = handle, conv.x, conv.w, conv.settings, conv.y, requestedAlgoCount
        return _timed(cudnnConvolutionFwdAlgoPerf, "Forward", *arguments)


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
        return _preferred(conv.backward_data, handle, preference, memoryLimitInbytes)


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
        return _size(conv.backward_data, handle, algo)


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
        arguments = handle, conv.w, conv.y, conv.settings, conv.x, requestedAlgoCount
        return _timed(cudnnConvolutionBwdDataAlgoPerf, "BackwardData", *arguments)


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
        return _preferred(conv.backward_filter, handle, preference, memoryLimitInbytes)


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
        return _size(conv.backward_filter, handle, algo)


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
        arguments = handle, conv.x, conv.y, conv.settings, conv.w, requestedAlgoCount
        return _timed(cudnnConvolutionBwdFilterAlgoPerf, "BackwardFilter", *arguments)
