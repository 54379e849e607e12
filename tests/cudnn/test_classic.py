"""Each kind of classic descriptor at work on a GPU, through `cudnn.call`."""

import numpy as np
import pytest

from anydnn import cudnn
from anydnn.cudnn import call
from tests.cudnn.memory import Buffer, reference

SHAPE = (2, 6, 5, 7)


def operand(buffer):
    return cudnn.TensorDescriptor(buffer.shape, buffer.dtype), buffer.address


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_scalars_take_the_type_that_the_tensors_need(handle, dtype):
    a, b, c = (Buffer.random(SHAPE, dtype) for _ in range(3))
    op = cudnn.OpTensorDescriptor("max", compute="float32" if dtype == "float16" else dtype)
    call("cudnnOpTensor", handle, op, 2, *operand(a), -0.3, *operand(b), 0.1, *operand(c))
    c.check(np.maximum(2 * a.initial, -0.3 * b.initial), beta=0.1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int8"])
def test_a_tensor_of_any_type_is_filled(handle, dtype):
    x = Buffer(np.zeros(SHAPE, dtype))
    call("cudnnSetTensor", handle, *operand(x), -7)
    assert (x.read() == -7).all()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_recurrent_network_pads_its_output_with_the_fill_value(handle, dtype):
    x, w, y = (
        Buffer.random((2, 2, 8), dtype),
        Buffer.random((2, 8, 8), dtype),
        Buffer.nans((2, 2, 8), dtype),
    )
    network = cudnn.RNNDescriptor("tanh", 8, 8, bias="no", dtype=dtype, math="fma")
    data = cudnn.RNNDataDescriptor([2, 1], 8, dtype, fill=-1.5)
    size, _ = call("cudnnGetRNNTempSpaceSizes", handle, network, 0, data)
    weights = call("cudnnGetRNNWeightSpaceSize", handle, network), w.address
    state, scratch = (cudnn.TensorDescriptor((1, 2, 8), dtype), None, None), Buffer.scratch(size)
    call(
        "cudnnRNNForward",
        *(handle, network, 0, None, data, x.address, data, y.address, *state, *state),
        *(*weights, size, scratch.address, 0, None),
    )
    expected = x.initial @ w.initial[0].T
    expected[1] += np.tanh(expected[0]) @ w.initial[1].T
    expected = np.tanh(expected)
    expected[1, 1] = -1.5
    y.check(expected)


def test_swish_and_pooling_in_three_dimensions(handle):
    x, y = Buffer.random((*SHAPE, 4)), Buffer.nans((*SHAPE, 4))
    swish = cudnn.ActivationDescriptor("swish", swish_beta=1.5)
    call("cudnnActivationForward", handle, swish, 1, *operand(x), 0, *operand(y))
    y.check(x.initial / (1 + np.exp(-1.5 * x.initial)))
    pool = cudnn.PoolingDescriptor("max", (2, 3, 2), stride=(1, 2, 2), padding=(0, 1, 0))
    y = Buffer.nans(pool.output_shape(operand(x)[0]))
    call("cudnnPoolingForward", handle, pool, 1, *operand(x), 0, *operand(y))
    y.check(reference(lambda t, x: t.max_pool3d(x, (2, 3, 2), (1, 2, 2), (0, 1, 0)), x))


def test_local_response_normalisation(handle):
    x, y = Buffer.random(SHAPE), Buffer.nans(SHAPE)
    lrn = cudnn.LRNDescriptor(3, alpha=0.5, beta=0.6, k=2)
    call("cudnnLRNCrossChannelForward", handle, lrn, 0, 1, *operand(x), 0, *operand(y))
    y.check(reference(lambda t, x: t.nn.functional.local_response_norm(x, 3, 0.5, 0.6, 2), x))


def test_a_reduction_with_indices(handle):
    x, y, at = Buffer.random(SHAPE), Buffer.nans((2, 1, 5, 7)), Buffer(np.zeros(70, np.int32))
    op = cudnn.ReduceTensorDescriptor("max", indices=True)
    size = call("cudnnGetReductionWorkspaceSize", handle, op, operand(x)[0], operand(y)[0])
    scratch = Buffer.scratch(size)
    spaces = at.address, 70 * 4, scratch.address, size
    call("cudnnReduceTensor", handle, op, *spaces, 1, *operand(x), 0, *operand(y))
    y.check(x.initial.max(1, keepdims=True))
    assert at.read().tolist() == x.initial.argmax(1).ravel().tolist()


def test_a_spatial_transformer(handle):
    x, theta = Buffer.random(SHAPE), Buffer.random((2, 2, 3))
    grid, y = Buffer.nans((2, 4, 3, 2)), Buffer.nans((2, 6, 4, 3))
    sampler = cudnn.SpatialTransformerDescriptor(y.shape)
    call("cudnnSpatialTfGridGeneratorForward", handle, sampler, theta.address, grid.address)
    call(
        "cudnnSpatialTfSamplerForward",
        handle,
        sampler,
        1,
        *operand(x),
        grid.address,
        0,
        *operand(y),
    )

    def expected(torch, x, theta):
        grid = torch.nn.functional.affine_grid(theta, y.shape, align_corners=True)
        return torch.nn.functional.grid_sample(x, grid, align_corners=True)

    y.check(reference(expected, x, theta))


def test_dropout(handle):
    x, y = Buffer.random((10, 10, 10, 10)), Buffer.nans((10, 10, 10, 10))
    size = call("cudnnDropoutGetStatesSize", handle)
    reserved = call("cudnnDropoutGetReserveSpaceSize", operand(x)[0])
    states, reserve = Buffer.scratch(size), Buffer.scratch(reserved)
    with cudnn.DropoutDescriptor(handle, 0.25, states.address, size, seed=1 << 40) as dropout:
        assert (
            repr(dropout) == f"DropoutDescriptor(p=0.25, states={states.address}, seed={1 << 40})"
        )
        call(
            "cudnnDropoutForward",
            handle,
            dropout,
            *operand(x),
            *operand(y),
            reserve.address,
            reserved,
        )
    kept = y.read() != 0
    assert 0.72 < kept.mean() < 0.78
    y.check(x.initial * kept / 0.75)


def test_the_ctc_loss(handle):
    logits, gradient, loss = Buffer.random((9, 2, 5)), Buffer.nans((9, 2, 5)), Buffer.nans((2,))
    host = [1, 2, 2, 4, 3], [3, 2], [9, 9]
    ctc, described = cudnn.CTCLossDescriptor(), operand(logits)[0]
    size = call("cudnnGetCTCLossWorkspaceSize", handle, described, described, *host, 0, ctc)
    scratch = Buffer.scratch(size)
    outputs = loss.address, *operand(gradient)
    call("cudnnCTCLoss", handle, *operand(logits), *host, *outputs, 0, ctc, scratch.address, size)

    def expected(t, x):
        labels, label_lengths, lengths = map(t.tensor, host)
        return t.nn.functional.ctc_loss(x.log_softmax(2), labels, lengths, label_lengths, 0, "none")

    loss.check(reference(expected, logits))
    gradient.check(*reference(expected, logits, dy=Buffer(np.ones(2))))
