"""Tensor descriptors, and the calls that fill, scale, copy and add tensors."""

from anydnn import cudnn
from libcudnn._dialects import compatible, or_in_r2
from libcudnn._errors import cudnnStatusBadParam
from libcudnn._handles import launch
from libcudnn._registry import Integer, Pointer, destroy, find, keep, plain

# The axes of (N, C, H, W) along which the bias varies, for each value of `cudnnAddMode`.
_BIAS_AXES = {0: (2, 3), 1: (1, 2, 3), 2: (1,), 3: (0, 1, 2, 3)}


def tensor(address: Pointer) -> cudnn.TensorDescriptor:
    return find(cudnn.TensorDescriptor, address)


@compatible
def cudnnCreateTensorDescriptor() -> int:
    """Make a tensor descriptor."""
    return keep(cudnn.TensorDescriptor.empty())


@compatible
def cudnnSetTensor4dDescriptor(
    tensorDesc: Pointer,
    format: Integer,
    dataType: Integer,
    n: Integer,
    c: Integer,
    h: Integer,
    w: Integer,
) -> None:
    """Describe a packed tensor."""
    cudnn.call("cudnnSetTensor4dDescriptor", tensor(tensorDesc), format, dataType, n, c, h, w)


@compatible
def cudnnSetTensor4dDescriptorEx(
    tensorDesc: Pointer,
    dataType: Integer,
    n: Integer,
    c: Integer,
    h: Integer,
    w: Integer,
    nStride: Integer,
    cStride: Integer,
    hStride: Integer,
    wStride: Integer,
) -> None:
    """Describe a tensor by its strides, in elements."""
    strides = nStride, cStride, hStride, wStride
    cudnn.call("cudnnSetTensor4dDescriptorEx", tensor(tensorDesc), dataType, n, c, h, w, *strides)


@compatible
def cudnnGetTensor4dDescriptor(tensorDesc: Pointer) -> tuple[int, ...]:
    """``(dataType, n, c, h, w, nStride, cStride, hStride, wStride)``."""
    return tuple(map(int, cudnn.call("cudnnGetTensor4dDescriptor", tensor(tensorDesc))))


@compatible
def cudnnDestroyTensorDescriptor(tensorDesc: Pointer) -> None:
    """Free a tensor descriptor."""
    destroy(cudnn.TensorDescriptor, tensorDesc)


@compatible
def cudnnTransformTensor(
    handle: Pointer,
    alpha: float,
    srcDesc: Pointer,
    srcData: Pointer,
    beta: float,
    destDesc: Pointer,
    destData: Pointer,
) -> None:
    """``dest = alpha * src + beta * dest``, between any strides."""
    src, dest = (tensor(srcDesc), srcData), (tensor(destDesc), destData)
    launch("cudnnTransformTensor", handle, alpha, *src, beta, *dest)


def _add_in_mode(
    handle: Pointer,
    mode: Integer,
    alpha: float,
    biasDesc: Pointer,
    biasData: Pointer,
    beta: float,
    srcDestDesc: Pointer,
    srcDestData: Pointer,
) -> None:
    if (axes := _BIAS_AXES.get(plain(mode))) is None:
        raise cudnnStatusBadParam(f"{mode!r} is no value of cudnnAddMode")
    shape, given = tensor(srcDestDesc).shape, tensor(biasDesc).shape
    wanted = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
    if given != wanted:
        raise cudnnStatusBadParam(
            f"mode {plain(mode)} adds a bias of shape {wanted} to shape {shape}, not one of {given}"
        )
    cudnnAddTensor(handle, alpha, biasDesc, biasData, beta, srcDestDesc, srcDestData)


@or_in_r2(_add_in_mode)
def cudnnAddTensor(
    handle: Pointer,
    alpha: float,
    biasDesc: Pointer,
    biasData: Pointer,
    beta: float,
    srcDestDesc: Pointer,
    srcDestData: Pointer,
) -> None:
    """``srcDest = alpha * bias + beta * srcDest``, with the bias repeated along axes of size 1."""
    bias, dest = (tensor(biasDesc), biasData), (tensor(srcDestDesc), srcDestData)
    launch("cudnnAddTensor", handle, alpha, *bias, beta, *dest)


@compatible
def cudnnSetTensor(handle: Pointer, srcDesc: Pointer, srcData: Pointer, value: float) -> None:
    """Set every element to `value`."""
    launch("cudnnSetTensor", handle, tensor(srcDesc), srcData, value)


@compatible
def cudnnScaleTensor(handle: Pointer, srcDesc: Pointer, srcData: Pointer, alpha: float) -> None:
    """Multiply every element by `alpha`."""
    launch("cudnnScaleTensor", handle, tensor(srcDesc), srcData, alpha)
