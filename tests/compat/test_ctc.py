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
    exact = tensor(probs)
    integers = (torch.tensor(a) for a in (LABELS, STEPS, COUNTS))
    expected = F.ctc_loss(exact.log(), *integers, reduction="none")
    expected.sum().backward()
    # PyTorch's gradient of the logarithms has the probabilities added, at each step that is read.
    true = exact.grad.numpy() - (np.arange(7)[:, None] < STEPS)[..., None]
    loss, gradients = cudnn.ctc_loss(xp.asarray(probs), LABELS, COUNTS, STEPS, ALGORITHM)
    assert_result(xp, loss, expected.detach().numpy(), np.float32)
    assert_result(xp, gradients, true, np.float32)


def test_what_is_impossible_gives_zeros(xp):
    probs = _probabilities()
    probs[0, 1, 4] = 0
    steps = np.int32([3, 5, 6])
    loss, gradients = map(dnn.to_numpy, cudnn.ctc_loss(xp.asarray(probs), LABELS, COUNTS, steps, 0))
    assert (loss > 0).tolist() == gradients.any(axis=(0, 2)).tolist() == [False, True, True]
    assert loss[0] == gradients[0, 1, 4] == 0
    assert np.isfinite(gradients).all()


def test_a_label_out_of_range_is_refused():
    with pytest.raises(ValueError, match="targets"):
        cudnn.ctc_loss(_probabilities(), LABELS + 1, COUNTS, STEPS, ALGORITHM)


def _classic(cupy, probs, labels, counts, steps):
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


def test_the_results_are_those_of_cudnn_wherever_an_alignment_passes(cupy):
    """Elsewhere cuDNN leaves the probability itself, where the gradient is 0."""
    probs = _probabilities()
    arguments = cupy.asarray(probs), LABELS, COUNTS, np.int32([7, 5, 1])
    loss, gradients = cudnn.ctc_loss(*arguments, ALGORITHM)
    their_loss, theirs = _classic(cupy, *arguments)
    assert_close(loss, their_loss)
    assert_close(gradients, theirs.clip(max=0))
