"""Filter and convolution descriptors. Each remembers which dialect set it."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from anydnn import cudnn
from libcudnn._dialects import compatible, or_in_r2
from libcudnn._errors import cudnnStatusNotSupported
from libcudnn._registry import Integer, Pointer, destroy, find, keep, plain
from libcudnn._tensors import tensor


class FilterDescriptor(cudnn.FilterDescriptor):
    is_r2 = False


class ConvolutionDescriptor(cudnn.ConvolutionDescriptor):
    is_r2 = False
    lock: threading.Lock
    _settled_for: str | None = None

    def set(self, function: str, *values: object) -> None:
        self._settled_for = None
        cudnn.call(function, self, *values)
        self.is_r2 = False

    def settle(self, dtype: str) -> None:
        """Take the arithmetic that the old libraries had for tensors of a dtype.

        None of them rounded float32 to TF32, and R2 took the compute type from the tensors.
        """
        if dtype != self._settled_for:
            if self.is_r2:
                *same, _ = cudnn.call("cudnnGetConvolution2dDescriptor", self)
                compute = "float64" if dtype == "float64" else "float32"
                cudnn.call("cudnnSetConvolution2dDescriptor", self, *same, compute)
            self.math = "fma" if dtype == "float32" else "default"
            self._settled_for = dtype


@contextmanager
def settled(x: Pointer, w: Pointer, settings: Pointer, y: Pointer) -> Iterator[cudnn.Convolution]:
    """The convolution of these descriptors, with the arithmetic that suits its tensors."""
    described = find(ConvolutionDescriptor, settings)
    with described.lock:  # Threads may share it between tensors of different types.
        described.settle(tensor(x).dtype)
        yield cudnn.Convolution(tensor(x), find(FilterDescriptor, w), described, tensor(y))


@compatible
def cudnnCreateFilterDescriptor() -> int:
    """Make a filter descriptor."""
    return keep(FilterDescriptor.empty())


def _set_filter_nchw(
    filterDesc: Pointer, dataType: Integer, k: Integer, c: Integer, h: Integer, w: Integer
) -> None:
    cudnnSetFilter4dDescriptor(filterDesc, dataType, "nchw", k, c, h, w)
    find(FilterDescriptor, filterDesc).is_r2 = True


@or_in_r2(_set_filter_nchw)
def cudnnSetFilter4dDescriptor(
    wDesc: Pointer,
    dataType: Integer,
    format: Integer,
    k: Integer,
    c: Integer,
    h: Integer,
    w: Integer,
) -> None:
    """Describe `k` filters of `c` channels."""
    described = find(FilterDescriptor, wDesc)
    cudnn.call("cudnnSetFilter4dDescriptor", described, dataType, format, k, c, h, w)
    described.is_r2 = False


@compatible
def cudnnGetFilter4dDescriptor(wDesc: Pointer) -> tuple[int, ...]:
    """``(dataType, format, k, c, h, w)``, without the format if it was set without one."""
    described = find(FilterDescriptor, wDesc)
    dtype, format, *shape = map(int, cudnn.call("cudnnGetFilter4dDescriptor", described))
    return (dtype, *shape) if described.is_r2 else (dtype, format, *shape)


@compatible
def cudnnDestroyFilterDescriptor(wDesc: Pointer) -> None:
    """Free a filter descriptor."""
    destroy(FilterDescriptor, wDesc)


@compatible
def cudnnCreateConvolutionDescriptor() -> int:
    """Make a convolution descriptor."""
    described = ConvolutionDescriptor.empty()
    described.lock = threading.Lock()
    return keep(described)


def _set_untyped_convolution(
    convDesc: Pointer,
    pad_h: Integer,
    pad_w: Integer,
    u: Integer,
    v: Integer,
    upscalex: Integer,
    upscaley: Integer,
    mode: Integer,
) -> None:
    if (upscale := (plain(upscalex), plain(upscaley))) != (1, 1):
        raise cudnnStatusNotSupported(
            f"cuDNN cannot upscale its input by {upscale}. For dilation, add a computeType"
        )
    cudnnSetConvolution2dDescriptor(convDesc, pad_h, pad_w, u, v, 1, 1, mode, "float32")
    find(ConvolutionDescriptor, convDesc).is_r2 = True


@or_in_r2(_set_untyped_convolution)
def cudnnSetConvolution2dDescriptor(
    convDesc: Pointer,
    pad_h: Integer,
    pad_w: Integer,
    u: Integer,
    v: Integer,
    dilation_h: Integer,
    dilation_w: Integer,
    mode: Integer,
    computeType: Integer,
) -> None:
    """Describe a 2-D convolution, with the vertical stride `u` and the horizontal stride `v`."""
    described = find(ConvolutionDescriptor, convDesc)
    geometry = pad_h, pad_w, u, v, dilation_h, dilation_w
    described.set("cudnnSetConvolution2dDescriptor", *geometry, mode, computeType)


@compatible
def cudnnSetConvolutionNdDescriptor(
    convDesc: Pointer,
    padA: Sequence[int],
    filterStrideA: Sequence[int],
    dilationA: Sequence[int],
    mode: Integer,
    dataType: Integer,
) -> None:
    """Describe a convolution over ``len(padA)`` axes."""
    described = find(ConvolutionDescriptor, convDesc)
    axes = map(tuple, (padA, filterStrideA, dilationA))
    described.set("cudnnSetConvolutionNdDescriptor", len(padA), *axes, mode, dataType)


@compatible
def cudnnGetConvolution2dDescriptor(convDesc: Pointer) -> tuple[int, ...]:
    """``(pad_h, pad_w, u, v, dilation_h, dilation_w, mode)``, then any `computeType` given."""
    described = find(ConvolutionDescriptor, convDesc)
    values = tuple(map(int, cudnn.call("cudnnGetConvolution2dDescriptor", described)))
    return values[:-1] if described.is_r2 else values


@compatible
def cudnnGetConvolution2dForwardOutputDim(
    convDesc: Pointer, inputTensorDesc: Pointer, wDesc: Pointer
) -> tuple[int, ...]:
    """The ``(n, c, h, w)`` of the convolution's result."""
    described = find(ConvolutionDescriptor, convDesc)
    operands = tensor(inputTensorDesc), find(FilterDescriptor, wDesc)
    return tuple(cudnn.call("cudnnGetConvolution2dForwardOutputDim", described, *operands))


@compatible
def cudnnDestroyConvolutionDescriptor(convDesc: Pointer) -> None:
    """Free a convolution descriptor."""
    destroy(ConvolutionDescriptor, convDesc)
