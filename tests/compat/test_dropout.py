import numpy as np
import pytest

import anydnn as dnn
from anydnn.compat import cupy_cudnn as cudnn
from tests.samples import assert_close, assert_equal, random, values


def test_each_backward_pass_has_the_mask_of_its_forward_pass(xp, dtype):
    states, ones = cudnn.DropoutStates(None, np.uint64(5)), xp.ones((50, 80), dtype)
    passes = [states.forward(None, ones, 0.25) for _ in range(2)]
    for reserve, y in passes:
        mask, dy = values(y) != 0, random(y.shape, dtype)
        assert mask.mean() == pytest.approx(0.75, abs=0.03)
        assert_close(y, mask / 0.75)
        assert_close(states.backward(None, xp.asarray(dy), 0.25, reserve), values(dy) * mask / 0.75)
    assert (values(passes[0][1]) != values(passes[1][1])).any()
    assert_equal(cudnn.DropoutStates(None, 5).forward(None, ones, 0.25)[1], values(passes[0][1]))


def test_bad_arguments_are_named():
    states, x = cudnn.DropoutStates(None, 0), np.ones(4)
    reserve, _ = states.forward(None, x, 0.5)
    with pytest.raises(ValueError, match=r"dropout_ratio must be 0\.5, as in forward"):
        states.backward(None, x, 0.25, reserve)
    with pytest.raises(TypeError, match="reserve_space must be the first result of forward"):
        states.backward(None, x, 0.5, x)
    with pytest.raises(ValueError, match="dropout_ratio must"):
        states.set_dropout_ratio(1.5)


def test_the_descriptor_of_the_states_shares_their_ratio(cupy):
    states, handle = cudnn.DropoutStates(None, 7), cudnn.get_handle()
    for ratio in (0.25, 0.5):
        states.set_dropout_ratio(ratio)
        fields = dnn.cudnn.call("cudnnGetDropoutDescriptor", states._desc.value, handle)
        assert fields == (ratio, states._states.ptr, 7)
    cudnn.set_dropout_descriptor(states._desc, handle, 0.75)
    assert states._ratio == 0.75


def test_a_descriptor_drives_cudnn_and_keeps_its_state_when_the_ratio_changes(cupy):
    handle, x = cudnn.get_handle(), cupy.ones((1, 1, 100, 100), "f")
    with pytest.deprecated_call():
        states = cudnn.create_dropout_states(handle)
    assert states.dtype == np.int8
    desc = cudnn.create_dropout_descriptor(handle, 0.5, states.data.ptr, states.size, 3)
    tensor = cudnn.create_tensor_descriptor(x)
    size = dnn.cudnn.call("cudnnDropoutGetReserveSpaceSize", tensor.value)

    def drop(ratio):
        cudnn.set_dropout_descriptor(desc, handle, ratio)
        y, reserve = cupy.full_like(x, np.nan), cupy.empty(size, "b")
        operands = tensor.value, x.data.ptr, tensor.value, y.data.ptr, reserve.data.ptr, size
        dnn.cudnn.call("cudnnDropoutForward", handle, desc.value, *operands)
        return y.get()

    first, second = drop(0.25), drop(0.25)
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert (first != second).any()
