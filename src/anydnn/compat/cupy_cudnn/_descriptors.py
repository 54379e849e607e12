"""Descriptors, for code that goes on to call cuDNN itself. Those of `anydnn.cudnn` do the work."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from anydnn import cudnn
from anydnn.arrays.view import Shape, packed_strides
from anydnn.compat.cupy_cudnn._arguments import LAYOUTS, NCHW, Array, array, meaning
from anydnn.cudnn import api
from anydnn.errors import ArgumentError, DTypeError
from anydnn.problems import checks
from anydnn.problems.layout import Layout

_CROSS_CORRELATION = api.cudnnConvolutionMode_t.CUDNN_CROSS_CORRELATION
_IS_FLIPPED = {mode: mode is not _CROSS_CORRELATION for mode in api.cudnnConvolutionMode_t}
_REDUCE = api.cudnnReduceTensorOp_t


class Descriptor:
    """A raw descriptor, `value`, which is passed to `destroyer` when this object is collected."""

    def __init__(self, descriptor: int, destroyer: Callable[[int], object] | None) -> None:
        self.value = descriptor
        if descriptor and destroyer:
            weakref.finalize(self, destroyer, descriptor).atexit = False


def holding(made: Any, referent: object = None) -> Descriptor:
    """Over a descriptor of `anydnn.cudnn`. `referent`, which it points to, lives as long."""
    return Descriptor(made.address, lambda _, referent=referent: made.close())  # type: ignore[misc]


def get_data_type(dtype: DTypeLike) -> int:
    """The ``cudnnDataType_t`` of float32, float64 or float16: 0, 1 or 2."""
    name = np.dtype(dtype).name
    if name not in ("float16", "float32", "float64"):
        raise DTypeError(f"dtype must be float16, float32 or float64; got {name}")
    return int(cudnn.data_type(name))


def _compute_type(dtype: DTypeLike) -> int:
    return get_data_type("float32" if get_data_type(dtype) == get_data_type("float16") else dtype)


def _channels_first(arr: Array, format: int) -> Shape:
    if not array("arr", arr).flags.c_contiguous:
        raise ArgumentError(f"arr must be C-contiguous; got strides {arr.strides}")
    layout = Layout.parse(meaning("format", format, LAYOUTS))
    shape: Shape = layout.inner("arr", arr.shape) if layout.channels_last else arr.shape
    return shape


def create_tensor_descriptor(arr: Array, format: int = NCHW) -> Descriptor:
    """Describe a C-contiguous array. With ``CUDNN_TENSOR_NHWC``, its channels are last."""
    shape, dtype = _channels_first(arr, format), get_data_type(arr.dtype)
    if format == NCHW:  # With strides, cuDNN takes fewer axes.
        return holding(cudnn.TensorDescriptor(shape, dtype, packed_strides(shape)))
    return holding(cudnn.TensorDescriptor(shape, dtype, format=format))


def create_tensor_nd_descriptor(arr: Array) -> Descriptor:
    """Describe a C-contiguous array. An empty one has the null descriptor."""
    return create_tensor_descriptor(arr) if array("arr", arr).size else Descriptor(0, None)


def create_uninitialized_tensor_descriptor() -> Descriptor:
    """A tensor descriptor for cuDNN to fill in."""
    return holding(cudnn.TensorDescriptor.empty())


def create_filter_descriptor(arr: Array, format: int = NCHW) -> Descriptor:
    """Describe C-contiguous filters. With ``CUDNN_TENSOR_NHWC``, their channels are last."""
    shape = _channels_first(arr, format)
    return holding(cudnn.FilterDescriptor(shape, get_data_type(arr.dtype), format=format))


def create_convolution_descriptor(
    pad: Sequence[int],
    stride: Sequence[int],
    dtype: DTypeLike,
    mode: int = _CROSS_CORRELATION,
    dilation: Sequence[int] | None = None,
    use_tensor_core: bool = False,
    groups: int = 1,
) -> Descriptor:
    """Describe a convolution. float16 is computed in float32."""
    made = cudnn.ConvolutionDescriptor(
        padding=pad,
        stride=stride,
        dilation=1 if dilation is None else dilation,
        groups=groups,
        flip=meaning("mode", mode, _IS_FLIPPED),
        compute=_compute_type(dtype),
        math="tensor_op" if use_tensor_core else "default",
    )
    return holding(made)


def create_pooling_descriptor(
    ksize: Sequence[int], stride: Sequence[int], pad: Sequence[int], mode: int
) -> Descriptor:
    """Describe pooling that does not propagate NaN."""
    made = cudnn.PoolingDescriptor(mode, ksize, stride=stride, padding=pad, propagate_nan=False)
    return holding(made)


def create_activation_descriptor(
    mode: int, relu_nan_opt: int = api.cudnnNanPropagation_t.CUDNN_PROPAGATE_NAN, coef: float = 0.0
) -> Descriptor:
    """Describe an activation."""
    propagates = checks.flag("relu_nan_opt", relu_nan_opt)
    return holding(cudnn.ActivationDescriptor(mode, coef=coef, propagate_nan=propagates))


def create_spatial_transformer_descriptor(
    sampler_type: int, dtype: DTypeLike, nb_dims: int, dim_A: int
) -> Descriptor:
    """Describe bilinear sampling. `dim_A` is the host address of the result's int32 shape."""
    meaning("sampler_type", sampler_type, dict.fromkeys(api.cudnnSamplerType_t))
    sizes = ctypes.c_int * checks.integer("nb_dims", nb_dims, 1)
    shape = tuple(sizes.from_address(checks.integer("dim_A", dim_A, 1)))
    return holding(cudnn.SpatialTransformerDescriptor(shape, get_data_type(dtype)))


def create_op_tensor_descriptor(op_type: int, dtype: DTypeLike) -> Descriptor:
    """Describe an elementwise op that does not propagate NaN. float16 is computed in float32."""
    made = cudnn.OpTensorDescriptor(op_type, compute=_compute_type(dtype), propagate_nan=False)
    return holding(made)


def create_reduce_tensor_descriptor(reduce_type: int, dtype: DTypeLike) -> Descriptor:
    """Describe a reduction, likewise. A minimum or a maximum also writes 32-bit indices."""
    indices = reduce_type in (_REDUCE.CUDNN_REDUCE_TENSOR_MIN, _REDUCE.CUDNN_REDUCE_TENSOR_MAX)
    made = cudnn.ReduceTensorDescriptor(
        reduce_type, compute=_compute_type(dtype), indices=indices, propagate_nan=False
    )
    return holding(made)
