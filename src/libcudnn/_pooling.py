"""Pooling."""

from anydnn import cudnn
from libcudnn._dialects import compatible
from libcudnn._handles import launch
from libcudnn._registry import Integer, Pointer, destroy, find, keep
from libcudnn._tensors import tensor


def _pooling(address: Pointer) -> cudnn.PoolingDescriptor:
    return find(cudnn.PoolingDescriptor, address)


@compatible
def cudnnCreatePoolingDescriptor() -> int:
    """Make a pooling descriptor."""
    return keep(cudnn.PoolingDescriptor.empty())


@compatible
def cudnnSetPooling2dDescriptor(
    poolingDesc: Pointer,
    mode: Integer,
    windowHeight: Integer,
    windowWidth: Integer,
    verticalPadding: Integer,
    horizontalPadding: Integer,
    verticalStride: Integer,
    horizontalStride: Integer,
) -> None:
    """Describe a pooling window. A maximum passes over NaN."""
    cudnn.call(
        "cudnnSetPooling2dDescriptor",
        *(_pooling(poolingDesc), mode, "not_propagate", windowHeight, windowWidth),
        *(verticalPadding, horizontalPadding, verticalStride, horizontalStride),
    )


@compatible
def cudnnGetPooling2dDescriptor(poolingDesc: Pointer) -> tuple[int, ...]:
    """The seven values that were set. The original left out the two paddings."""
    mode, _, *geometry = cudnn.call("cudnnGetPooling2dDescriptor", _pooling(poolingDesc))
    return int(mode), *geometry


@compatible
def cudnnDestroyPoolingDescriptor(poolingDesc: Pointer) -> None:
    """Free a pooling descriptor."""
    destroy(cudnn.PoolingDescriptor, poolingDesc)


@compatible
def cudnnPoolingForward(
    handle: Pointer,
    poolingDesc: Pointer,
    alpha: float,
    srcDesc: Pointer,
    srcData: Pointer,
    beta: float,
    destDesc: Pointer,
    destData: Pointer,
) -> None:
    """``dest = alpha * pool(src) + beta * dest``."""
    x, y = (tensor(srcDesc), srcData), (tensor(destDesc), destData)
    launch("cudnnPoolingForward", handle, _pooling(poolingDesc), alpha, *x, beta, *y)


@compatible
def cudnnPoolingBackward(
    handle: Pointer,
    poolingDesc: Pointer,
    alpha: float,
    srcDesc: Pointer,
    srcData: Pointer,
    srcDiffDesc: Pointer,
    srcDiffData: Pointer,
    destDesc: Pointer,
    destData: Pointer,
    beta: float,
    destDiffDesc: Pointer,
    destDiffData: Pointer,
) -> None:
    """From y in `src`, dy in `srcDiff` and x in `dest`, blend dx into `destDiff`."""
    y, dy = (tensor(srcDesc), srcData), (tensor(srcDiffDesc), srcDiffData)
    x, dx = (tensor(destDesc), destData), (tensor(destDiffDesc), destDiffData)
    launch("cudnnPoolingBackward", handle, _pooling(poolingDesc), alpha, *y, *dy, *x, beta, *dx)
