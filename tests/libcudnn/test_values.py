"""Every compute function but convolution, against NumPy or PyTorch in float64."""

import numpy as np
import pytest

import libcudnn
from tests.cudnn.memory import Buffer, reference
from tests.libcudnn.describe import TYPES, tensor

SHAPE = (3, 4, 7, 6)
BLEND = alpha, beta = 0.3, -1.7

pytestmark = pytest.mark.parametrize("dtype", TYPES)


def check_both_passes(function, forward, backward, dtype):
    """Forward onto NaN and with a blend, then backward with a blend."""
    x = Buffer.random(SHAPE, dtype)
    expected = reference(function, x)
    y, blended = Buffer.nans(expected.shape, dtype), Buffer.random(expected.shape, dtype)
    forward(1, *tensor(x), 0, *tensor(y))
    y.check(expected)
    forward(alpha, *tensor(x), beta, *tensor(blended))
    blended.check(expected, *BLEND)
    dy, dx = Buffer.random(expected.shape, dtype), Buffer.random(SHAPE, dtype)
    backward(tensor(y), tensor(dy), tensor(x), tensor(dx))
    dx.check(*reference(function, x, dy=dy), *BLEND)


@pytest.mark.parametrize("value", [-1.25, 3])
def test_set_and_scale(handle, dtype, value):
    x, y = Buffer.nans(SHAPE, dtype), Buffer.random(SHAPE, dtype)
    libcudnn.cudnnSetTensor(handle, *tensor(x), value)
    assert (x.read() == value).all()
    libcudnn.cudnnScaleTensor(handle, *tensor(y), value)
    y.check(value * y.initial)


def test_transform_changes_the_layout(handle, dtype):
    x, y = Buffer.random(SHAPE, dtype), Buffer.random(SHAPE, dtype, nhwc=True)
    libcudnn.cudnnTransformTensor(handle, alpha, *tensor(x), beta, *tensor(y))
    y.check(x.initial, *BLEND)


def test_transform_reads_a_strided_view(handle, dtype):
    x, y = Buffer.random(SHAPE, dtype), Buffer.nans((3, 2, 7, 3), dtype)
    view = libcudnn.cudnnCreateTensorDescriptor()
    libcudnn.cudnnSetTensor4dDescriptorEx(view, TYPES[dtype], *y.shape, 168, 84, 6, 2)
    libcudnn.cudnnTransformTensor(handle, 1, view, x.address, 0, *tensor(y))
    y.check(x.initial[:, ::2, :, ::2])


@pytest.mark.parametrize("nhwc", [False, True])
@pytest.mark.parametrize(
    ("mode", "shape"), list(enumerate([(1, 1, 7, 6), (1, 4, 7, 6), (1, 4, 1, 1), SHAPE]))
)
def test_add_in_every_mode_and_both_dialects(handle, dtype, mode, shape, nhwc):
    bias = Buffer.random(shape, dtype, nhwc)
    expected = np.broadcast_to(bias.initial, SHAPE)
    y, fresh = Buffer.random(SHAPE, dtype, nhwc), Buffer.nans(SHAPE, dtype, nhwc)
    libcudnn.cudnnAddTensor(handle, mode, alpha, *tensor(bias), beta, *tensor(y))
    y.check(expected, *BLEND)
    libcudnn.cudnnAddTensor(handle, alpha, *tensor(bias), 0, *tensor(fresh))
    fresh.check(expected, alpha)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("SIGMOID", lambda t, x: x.sigmoid()),
        ("RELU", lambda t, x: x.relu()),
        ("TANH", lambda t, x: x.tanh()),
        ("CLIPPED_RELU", lambda t, x: x.clamp(0, 6)),
        ("ELU", lambda t, x: t.nn.functional.elu(x)),
    ],
)
def test_activations(handle, dtype, name, function):
    mode = libcudnn.cudnnActivationMode[f"CUDNN_ACTIVATION_{name}"]
    check_both_passes(
        function,
        lambda *arguments: libcudnn.cudnnActivationForward(handle, mode, *arguments),
        lambda y, dy, x, dx: libcudnn.cudnnActivationBackward(
            handle, mode, alpha, *y, *dy, *x, beta, *dx
        ),
        dtype,
    )
    wide = Buffer(np.linspace(-9, 9, 24, dtype=dtype).reshape(1, 2, 3, 4))
    in_place = tensor(wide)
    libcudnn.cudnnActivationForward(handle, mode, 1, *in_place, 0, *in_place)
    wide.check(reference(function, wide))


@pytest.mark.parametrize("mode", ["INSTANCE", "CHANNEL"])
@pytest.mark.parametrize("algorithm", ["FAST", "ACCURATE", "LOG"])
def test_softmax(handle, dtype, algorithm, mode):
    def function(torch, x):
        logs = x - x.logsumexp((1, 2, 3) if mode == "INSTANCE" else 1, keepdim=True)
        return logs if algorithm == "LOG" else logs.exp()

    choice = (
        handle,
        libcudnn.cudnnSoftmaxAlgorithm[f"CUDNN_SOFTMAX_{algorithm}"],
        libcudnn.cudnnSoftmaxMode[f"CUDNN_SOFTMAX_MODE_{mode}"],
    )
    check_both_passes(
        function,
        lambda *arguments: libcudnn.cudnnSoftmaxForward(*choice, *arguments),
        lambda y, dy, x, dx: libcudnn.cudnnSoftmaxBackward(*choice, alpha, *y, *dy, beta, *dx),
        dtype,
    )


@pytest.mark.parametrize(
    "name", ["MAX", "MAX_DETERMINISTIC", "AVERAGE", "AVERAGE_COUNT_EXCLUDE_PADDING"]
)
def test_pooling(handle, dtype, name):
    window, padding, stride = (3, 2), (1, 0), (2, 1)

    def function(torch, x):
        if "MAX" in name:
            return torch.max_pool2d(x, window, stride, padding)
        return torch.nn.functional.avg_pool2d(x, window, stride, padding, False, name == "AVERAGE")

    pool = libcudnn.cudnnCreatePoolingDescriptor()
    mode = libcudnn.cudnnPoolingMode[f"CUDNN_POOLING_{name}"]
    libcudnn.cudnnSetPooling2dDescriptor(pool, mode, *window, *padding, *stride)
    check_both_passes(
        function,
        lambda *arguments: libcudnn.cudnnPoolingForward(handle, pool, *arguments),
        lambda y, dy, x, dx: libcudnn.cudnnPoolingBackward(
            handle, pool, alpha, *y, *dy, *x, beta, *dx
        ),
        dtype,
    )


@pytest.mark.parametrize("nhwc", [False, True])
def test_the_gradient_of_a_bias(handle, dtype, nhwc):
    dy, db = Buffer.random(SHAPE, dtype, nhwc), Buffer.random((1, 4, 1, 1), dtype)
    libcudnn.cudnnConvolutionBackwardBias(handle, alpha, *tensor(dy), beta, *tensor(db))
    db.check(dy.initial.sum((0, 2, 3), keepdims=True), *BLEND)
