"""Activations and softmax.

In a backward call `src` is the forward result y, `srcDiff` is dy, `dest` is x and `destDiff` dx.
"""

from functools import cache

from anydnn import cudnn
from libcudnn._dialects import compatible
from libcudnn._enums import cudnnActivationMode
from libcudnn._handles import launch
from libcudnn._registry import Integer, Pointer, plain
from libcudnn._tensors import tensor

# The signatures have no room for these.
_COEFFICIENTS = {
    cudnnActivationMode["CUDNN_ACTIVATION_CLIPPED_RELU"]: 6,
    cudnnActivationMode["CUDNN_ACTIVATION_ELU"]: 1,
}


@cache
def _activation(mode: int) -> cudnn.ActivationDescriptor:
    return cudnn.ActivationDescriptor(mode, coef=_COEFFICIENTS.get(mode, 0), propagate_nan=False)


@compatible
def cudnnActivationForward(
    handle: Pointer,
    mode: Integer,
    alpha: float,
    srcDesc: Pointer,
    srcData: Pointer,
    beta: float,
    destDesc: Pointer,
    destData: Pointer,
) -> None:
    """``dest = alpha * f(src) + beta * dest``. A clipped ReLU stops at 6; an ELU has scale 1."""
    x, y = (tensor(srcDesc), srcData), (tensor(destDesc), destData)
    launch("cudnnActivationForward", handle, _activation(plain(mode)), alpha, *x, beta, *y)


@compatible
def cudnnActivationBackward(
    handle: Pointer,
    mode: Integer,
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
    activation = _activation(plain(mode))
    launch("cudnnActivationBackward", handle, activation, alpha, *y, *dy, *x, beta, *dx)


@compatible
def cudnnSoftmaxForward(
    handle: Pointer,
    algorithm: Integer,
    mode: Integer,
    alpha: float,
    srcDesc: Pointer,
    srcData: Pointer,
    beta: float,
    destDesc: Pointer,
    destData: Pointer,
) -> None:
    """``dest = alpha * softmax(src) + beta * dest``, over each image or over the channels."""
    x, y = (tensor(srcDesc), srcData), (tensor(destDesc), destData)
    launch("cudnnSoftmaxForward", handle, algorithm, mode, alpha, *x, beta, *y)


@compatible
def cudnnSoftmaxBackward(
    handle: Pointer,
    algorithm: Integer,
    mode: Integer,
    alpha: float,
    srcDesc: Pointer,
    srcData: Pointer,
    srcDiffDesc: Pointer,
    srcDiffData: Pointer,
    beta: float,
    destDiffDesc: Pointer,
    destDiffData: Pointer,
) -> None:
    """From y in `src` and dy in `srcDiff`, blend dx into `destDiff`."""
    y, dy = (tensor(srcDesc), srcData), (tensor(srcDiffDesc), srcDiffData)
    dx = tensor(destDiffDesc), destDiffData
    launch("cudnnSoftmaxBackward", handle, algorithm, mode, alpha, *y, *dy, beta, *dx)
