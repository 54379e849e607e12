"""Each descriptor is read back through cuDNN's own getter."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from anydnn.compat import cupy_cuda_cudnn as constants
from anydnn.compat import cupy_cudnn as cudnn
from anydnn.cudnn import call
from tests.samples import assert_close, random, values

pytestmark = pytest.mark.usefixtures("cudnn_library")
NHWC = constants.CUDNN_TENSOR_NHWC
FLOAT, DOUBLE, HALF = 0, 1, 2


def read(kind, desc, *room):
    return call(f"cudnnGet{kind}", desc.value, *room)


def test_tensors(xp):
    a = xp.empty((2, 3, 4, 5), "e")
    for desc in cudnn.create_tensor_descriptor(a), cudnn.create_tensor_nd_descriptor(a):
        assert read("Tensor4dDescriptor", desc) == (HALF, 2, 3, 4, 5, 60, 20, 5, 1)
    desc = cudnn.create_tensor_descriptor(a, NHWC)
    assert read("Tensor4dDescriptor", desc) == (HALF, 2, 5, 3, 4, 60, 1, 20, 5)
    desc = cudnn.create_tensor_nd_descriptor(xp.empty((2, 3))[:, :, None])
    assert read("TensorNdDescriptor", desc, 8) == (DOUBLE, 3, (2, 3, 1), (3, 1, 1))
    assert cudnn.create_tensor_nd_descriptor(a[:0]).value == 0
    with pytest.raises(ValueError, match="C-contiguous"):
        cudnn.create_tensor_descriptor(a.T)


def test_an_uninitialised_tensor_is_for_cudnn_to_fill():
    x, derived = np.empty((2, 3, 4, 5), "e"), cudnn.create_uninitialized_tensor_descriptor()
    desc = cudnn.create_tensor_descriptor(x)
    call(
        "cudnnDeriveBNTensorDescriptor",
        derived.value,
        desc.value,
        constants.CUDNN_BATCHNORM_SPATIAL,
    )
    assert read("Tensor4dDescriptor", derived)[:5] == (FLOAT, 1, 3, 1, 1)


def test_filters(xp):
    desc = cudnn.create_filter_descriptor(xp.empty((2, 3, 4, 5), "f"), NHWC)
    assert read("Filter4dDescriptor", desc) == (FLOAT, NHWC, 2, 5, 3, 4)
    desc = cudnn.create_filter_descriptor(xp.empty((2, 3, 4, 5, 6)))
    assert read("FilterNdDescriptor", desc, 8) == (DOUBLE, 0, 5, (2, 3, 4, 5, 6))


def test_convolutions():
    desc = cudnn.create_convolution_descriptor((1, 2), (3, 4), np.float16)
    assert read("Convolution2dDescriptor", desc) == (1, 2, 3, 4, 1, 1, 1, FLOAT)
    assert read("ConvolutionMathType", desc) == constants.CUDNN_DEFAULT_MATH
    desc = cudnn.create_convolution_descriptor((0, 1, 2), (3, 2, 1), "d", 0, (2, 3, 4), True, 5)
    expected = (3, (0, 1, 2), (3, 2, 1), (2, 3, 4), constants.CUDNN_CONVOLUTION, DOUBLE)
    assert read("ConvolutionNdDescriptor", desc, 3) == expected
    assert read("ConvolutionMathType", desc) == constants.CUDNN_TENSOR_OP_MATH
    assert read("ConvolutionGroupCount", desc) == 5


def test_the_small_kinds():
    desc = cudnn.create_pooling_descriptor((5, 6), (3, 4), (1, 2), 2)
    assert read("Pooling2dDescriptor", desc) == (2, 0, 5, 6, 1, 2, 3, 4)
    desc = cudnn.create_activation_descriptor(constants.CUDNN_ACTIVATION_ELU, coef=0.3)
    assert read("ActivationDescriptor", desc) == (4, constants.CUDNN_PROPAGATE_NAN, 0.3)
    desc = cudnn.create_op_tensor_descriptor(constants.CUDNN_OP_TENSOR_MUL, np.float16)
    assert read("OpTensorDescriptor", desc) == (1, FLOAT, 0)
    for name, indices in ("ADD", 0), ("MIN", 1), ("MAX", 1):
        kind = getattr(constants, f"CUDNN_REDUCE_TENSOR_{name}")
        desc = cudnn.create_reduce_tensor_descriptor(kind, np.float64)
        assert read("ReduceTensorDescriptor", desc) == (kind, DOUBLE, 0, indices, 0)


def test_a_failure_in_cudnn_is_a_cudnn_error():
    with pytest.raises(constants.CuDNNError) as caught:
        cudnn.create_convolution_descriptor((0, 0), (0, 0), np.float32)
    assert caught.value.status // 1000 == constants.CUDNN_STATUS_BAD_PARAM // 1000


def test_a_descriptor_is_destroyed_once_when_it_is_collected():
    destroyed = []
    desc = cudnn.Descriptor(7, destroyed.append)
    assert (desc.value, destroyed) == (7, [])
    del desc
    cudnn.Descriptor(0, destroyed.append)
    gc.collect()
    assert destroyed == [7]


def test_data_types_and_versions(cudnn_library):
    assert [cudnn.get_data_type(np.dtype(code)) for code in "fde"] == [FLOAT, DOUBLE, HALF]
    with pytest.raises(TypeError, match="got int32"):
        cudnn.get_data_type(np.int32)
    assert constants.getVersion() == cudnn_library.version
    assert constants.get_build_version() // 10000 == 9


def test_a_spatial_transformer_drives_cudnn(cupy):
    shape, theta = np.int32([1, 1, 2, 3]), cupy.eye(2, 3, dtype="f")
    desc = cudnn.create_spatial_transformer_descriptor(0, theta.dtype, 4, shape.ctypes.data)
    grid = cupy.full((2, 3, 2), np.nan, "f")
    pointers = theta.data.ptr, grid.data.ptr
    call("cudnnSpatialTfGridGeneratorForward", cudnn.get_handle(), desc.value, *pointers)
    assert_close(grid, np.stack(np.meshgrid([-1, 0, 1], [-1, 1]), -1))


def test_add_tensor_runs_on_the_current_stream(cupy):
    handle, factors = cudnn.get_handle(), np.float32([2, 3])
    b, y = cupy.asarray(random((1, 3, 1, 1))), cupy.asarray(random((2, 3, 4, 5)))
    expected, descs = 2 * values(b) + 3 * values(y), [*map(cudnn.create_tensor_descriptor, (b, y))]
    alpha, beta = factors.ctypes.data, factors[1:].ctypes.data
    with cupy.cuda.Stream() as stream:
        cudnn.add_tensor(
            handle, alpha, descs[0].value, b.data.ptr, beta, descs[1].value, y.data.ptr
        )
        assert call("cudnnGetStream", handle) == stream.ptr
        assert_close(y, expected)


def test_each_thread_has_a_handle_until_they_are_reset(cupy):
    mine = cudnn.get_handle()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(cudnn.get_handle).result() != mine == cudnn.get_handle()
    cudnn.reset_handles()
    assert not call("cudnnGetStream", cudnn.get_handle())


def test_tensor_cores_are_for_float16(cupy):
    assert [cudnn.is_tensor_core_available(np.dtype(code)) for code in "efd"] == [
        True,
        False,
        False,
    ]
