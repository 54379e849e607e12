"""Arrays of over 2**31 elements. They are made on the GPU, and only their ends are copied back."""

import math

import ml_dtypes
import numpy as np
import pytest

import anydnn as dnn
from anydnn.cuda.device import parse
from tests.samples import assert_close, assert_equal, channels_last, on, values


@pytest.fixture(autouse=True)
def _room(gpu):
    if parse(gpu).memory < 64 << 30:
        pytest.skip("needs a GPU with 64 GiB")


def _ones(shape, gpu, dtype=np.float16):
    one = on(gpu, np.ones(1, dtype))
    repeated = one._viewed(one._view.broadcast((math.prod(shape),)))
    return dnn.activation(repeated, "identity").reshape(shape)


def _filled(shape, value, gpu):
    return on(gpu, np.full(shape, value, np.float16))


def test_one_image(gpu):
    x = _ones((1, 514, 2048, 2048), gpu)
    y = dnn.conv(x, _filled((1, 514, 3, 3), 1 / 512, gpu), padding=1)
    y = values(y)[0, 0]
    assert np.abs(y[1:-1, 1:-1] - 9.035).max() < 0.005
    assert np.abs(y[::2047, ::2047] - 4.016).max() < 0.005

    dnn.activation(x[:, -1], "identity", out=x[:, -1], alpha=-3)  # beyond what 32 bits reach
    for pool in (dnn.max_pool, dnn.avg_pool):
        pooled = pool(x, 2)
        assert_equal(pooled[0, -2, -1], np.ones(1024))
        assert_equal(pooled[0, -1, -1], np.full(1024, -3))
    assert_equal(dnn.conv_backward_bias(x, alpha=2.0**-22), [1] * 513 + [-3])
    dnn.activation(x, "leaky_relu", coef=0.5, out=x)
    assert_equal(x[0, -1, -1], np.full(2048, -1.5))
    dnn.softmax(x, out=x)
    assert_equal(x[0, -1, -1], np.full(2048, 1 / 2048))


def test_a_batch_is_split(gpu):
    x = _ones((33, 1024, 1024, 64), gpu).transpose(0, 3, 1, 2)
    dnn.activation(x[-1], "identity", out=x[-1], alpha=2)
    w = on(gpu, channels_last(np.full((8, 64, 1, 1), 1 / 64, np.float16)))
    y, backward = dnn.vjp(dnn.conv, x, w, wrt="w")
    assert_equal(y[0, :, 0, 0], np.full(8, 1))
    assert_equal(y[-1, :, -1, -1], np.full(8, 2))
    dy = dnn.activation(y, "identity", alpha=2.0**-14)
    assert_close(backward(dy)["w"], np.full(w.shape, 64 * (32 + 4)))


def test_the_volume_that_some_cudnn_versions_get_wrong(gpu):
    x = _ones((1, 16, 124, 1282, 722), gpu, ml_dtypes.bfloat16)
    y = dnn.conv(x, on(gpu, np.full((16, 16, 1, 3, 3), 1 / 16, ml_dtypes.bfloat16)))
    for channel, depth in [(0, 0), (7, 61), (15, 123)]:
        assert_equal(y[0, channel, depth], np.full((1280, 720), 9))


@pytest.mark.parametrize("limit", [0, 64 << 20])
def test_the_workspace_stays_within_its_limit(limit, gpu):
    x, w = _ones((1024, 1, 1024, 1024), gpu), _filled((1, 1, 1, 1), 3, gpu)
    with dnn.options(deterministic=True, workspace_limit=limit):
        run = dnn.plan(dnn.conv_transpose, x, w)
    assert run.workspace_size <= limit
    assert_equal(run(x, w)[-1, 0], np.full((1024, 1024), 3))
