import ml_dtypes
import numpy as np
import pytest

import anydnn as dnn
from tests import libraries
from tests.samples import assert_close, assert_equal, random


@pytest.fixture(params=["jax-cpu", "jax-gpu"])
def put(request):
    return libraries.load(request.param).put


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def test_a_jax_array_is_never_written(put):
    x, out = put(np.float32([1, -1])), put(np.float32([7, 7]))
    with pytest.raises(dnn.ArgumentError, match="activation: out is a JAX array"):
        dnn.activation(x, "relu", out=out)
    assert_equal(out, [7, 7])


def test_a_deleted_array_is_refused(put):
    x = put(random(3))
    x.delete()
    with pytest.raises(dnn.ArgumentError, match="softmax: x is a JAX array that has been deleted"):
        dnn.softmax(x)


def test_bfloat16_stays_on_its_device(put):
    host = random((3, 8), ml_dtypes.bfloat16)
    x = put(host)
    y = dnn.softmax(x)
    assert (y.dtype, y.devices()) == (x.dtype, x.devices())
    assert_close(np.asarray(y), dnn.softmax(host))


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_results_keep_their_precision_outside_enable_x64(put, jax, dtype):
    host = np.array([1 + 2**-40, 3], dtype)
    with jax.enable_x64(True):
        x = put(host)
    np.testing.assert_array_equal(np.asarray(dnn.negative(x)), -host, strict=True)


def test_results_are_row_major_whatever_the_layout(put):
    x, w = random((2, 6, 5, 8)), random((4, 3, 3, 8))
    y = dnn.conv(put(x), put(w), layout="channels_last")
    assert_close(np.asarray(y + 0), dnn.conv(x, w, layout="channels_last"))


def test_a_jax_array_stays_one_between_devices(jax):
    x = libraries.load("jax-gpu").put(np.float32([1, 2]))
    on_host = dnn.to_device(x, "cpu")
    assert on_host.devices() == {jax.devices("cpu")[0]}
    assert dnn.to_device(on_host, "cuda").devices() == x.devices()
    assert_equal(on_host, [1, 2])


def test_a_tree_of_shapes_made_from_rnn_weights_can_be_printed(jax):
    weights = dnn.RNNWeights("gru", 3, 4, rng=0)
    assert f"flat={weights.flat.shape}" in repr(jax.tree.map(lambda a: a.shape, weights))
