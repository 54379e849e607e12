import numpy as np
import pytest

import anydnn as dnn
from anydnn.compat import cupy_cuda_cudnn as constants
from anydnn.compat import cupy_cudnn as cudnn
from tests.compat.oracle import F, assert_result, tensor, torch
from tests.samples import assert_close, random

ALGORITHM = constants.CUDNN_CTC_LOSS_ALGO_DETERMINISTIC
LABELS, COUNTS, STEPS = (np.int32(a) for a in ([1, 2, 2, 4, 3, 1], [3, 1, 2], [7, 5, 6]))


def _probabilities():
    return dnn.softmax(random((7, 3, 5)))


def test_the_loss_and_its_gradient(xp):
    probs = _probabilities()
    logs = tensor(np.log(probs.astype(float)))
    integers = (torch.tensor(a) for a in (LABELS, STEPS, COUNTS))
    expected = F.ctc_loss(logs.log_softmax(2), *integers, reduction="none")
    expected.sum().backward()
    loss, gradients = cudnn.ctc_loss(xp.asarray(probs), LABELS, COUNTS, STEPS, ALGORITHM)
    assert_result(xp, loss, expected.detach().numpy(), np.float32)
    assert_result(xp, gradients, logs.grad.numpy(), np.float32)


def test_a_label_out_of_range_is_refused():
    with pytest.raises(ValueError, match="targets"):
        cudnn.ctc_loss(_probabilities(), LABELS + 1, COUNTS, STEPS, ALGORITHM)


def classic(cupy, probs, labels, counts, steps):
    """The calls that CuPy made."""
    handle, desc = cudnn.get_handle(), dnn.cudnn.CTCLossDescriptor.empty()
    dnn.cudnn.call("cudnnSetCTCLossDescriptor", desc, "float32")
    shape = cudnn.create_tensor_descriptor(probs)
    integers = [a.ctypes.data for a in (labels, counts, steps)]
    size = dnn.cudnn.call(
        "cudnnGetCTCLossWorkspaceSize", handle, shape.value, shape.value, *integers, ALGORITHM, desc
    )
    loss, gradients, room = (
        cupy.zeros(len(steps), "f"),
        cupy.zeros_like(probs),
        cupy.empty(size, "b"),
    )
    dnn.cudnn.call(
        "cudnnCTCLoss",
        *(handle, shape.value, probs.data.ptr, *integers, loss.data.ptr),
        *(shape.value, gradients.data.ptr, ALGORITHM, desc, room.data.ptr, size),
    )
    return loss.get(), gradients.get()


def test_the_results_are_those_of_cudnn(cupy):
    arguments = cupy.asarray(_probabilities()), LABELS, COUNTS, STEPS
    ours = cudnn.ctc_loss(*arguments, ALGORITHM)
    for actual, expected in zip(ours, classic(cupy, *arguments), strict=True):
        assert_close(actual, expected)
