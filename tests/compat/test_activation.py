import numpy as np
import pytest

from anydnn.compat import cupy_cuda_cudnn as constants
from anydnn.compat import cupy_cudnn as cudnn
from tests.compat.oracle import F, assert_result, differentiated
from tests.samples import random

ACTIVATIONS = {
    "SIGMOID": F.sigmoid,
    "RELU": F.relu,
    "TANH": F.tanh,
    "CLIPPED_RELU": lambda x: x.clamp(0, 0.7),
    "ELU": lambda x: F.elu(x, 0.7),
    "IDENTITY": lambda x: x + 0,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_and_its_gradient(xp, dtype, name):
    mode, x = getattr(constants, f"CUDNN_ACTIVATION_{name}"), random((3, 4, 5), dtype).T
    y, gy, (gx,) = differentiated(ACTIVATIONS[name], x)
    x, gy = xp.asarray(x), xp.asarray(gy)
    result = cudnn.activation_forward(x, mode, 0.7)
    assert_result(xp, result, y, dtype)
    assert_result(xp, cudnn.activation_backward(x, result, gy, mode, coef=0.7), gx, dtype)


@pytest.mark.parametrize(("name", "axis"), [("FAST", 0), ("ACCURATE", -1), ("LOG", 1)])
def test_softmax_and_its_gradient(xp, dtype, name, axis):
    algorithm, x = getattr(constants, f"CUDNN_SOFTMAX_{name}"), random((3, 4, 5), dtype).T
    function = F.log_softmax if name == "LOG" else F.softmax
    y, gy, (gx,) = differentiated(lambda x: function(x, axis), x)
    result = cudnn.softmax_forward(xp.asarray(x), axis, algorithm)
    assert_result(xp, result, y, dtype)
    assert_result(xp, cudnn.softmax_backward(result, xp.asarray(gy), axis, algorithm), gx, dtype)


def test_bad_arguments_are_named():
    x = np.ones(3)
    with pytest.raises(ValueError, match=r"mode must be one of CUDNN_ACTIVATION_SIGMOID \(0\)"):
        cudnn.activation_forward(x, 99)
    with pytest.raises(ValueError, match=r"activation_backward: gy must have shape \(3,\)"):
        cudnn.activation_backward(x, x, x[:2], constants.CUDNN_ACTIVATION_RELU)
    with pytest.raises(ValueError, match="softmax_backward: axis must lie in"):
        cudnn.softmax_backward(x, x, 1, constants.CUDNN_SOFTMAX_LOG)
    with pytest.raises(TypeError, match="x must be a CuPy or NumPy array; got list"):
        cudnn.softmax_forward([1.0], 0, constants.CUDNN_SOFTMAX_LOG)
