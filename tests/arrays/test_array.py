"""`Array`, `to_device` and `to_numpy`."""

import copy
import gc
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import anydnn as dnn
from anydnn.arrays.array import wrap
from anydnn.arrays.view import View, packed_strides
from anydnn.cuda.device import CPU
from tests.samples import FORMS, assert_equal, broadcast, random


def _over(host):
    """An Array over host memory: its views are only arithmetic, and so need no GPU."""
    return wrap(
        host.ctypes.data, View(host.shape, packed_strides(host.shape), host.dtype), CPU, 0, host
    )


def _elements(array):
    return array._view.at(array._pointer, array)


@settings(max_examples=200)
@given(st.data(), array_shapes(min_dims=0, max_dims=4, max_side=6))
def test_views_are_numpys(data, shape):
    expected = random(shape)
    array = _over(expected)
    for _ in range(2):
        key = data.draw(basic_indices(expected.shape, allow_newaxis=True))
        array, expected = array[key], np.asarray(expected[key])
        axes = data.draw(st.permutations(range(expected.ndim)))
        array, expected = array.transpose(axes), expected.transpose(axes)
        assert (array.ndim, array.size, array.nbytes) == (
            expected.ndim,
            expected.size,
            expected.nbytes,
        )
        assert_equal(_elements(array), expected)


@pytest.mark.parametrize("key", np.s_[:, ::2, :, ::-1, 1:], ids=str)
@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("shape", [(-1,), (2, -1), (-1, 1, 2), (-1, 4), (1, 2, 2, -1)], ids=str)
def test_reshape_is_a_view_wherever_numpys_is(shape, axis, key):
    host, key = random((4, 4, 4)), (*[slice(None)] * axis, key)
    expected = host[key].reshape(shape)
    if np.shares_memory(expected, host):
        assert_equal(_elements(_over(host)[key].reshape(shape)), expected)
    else:
        with pytest.raises(dnn.ArgumentError, match="cannot be viewed"):
            _over(host)[key].reshape(*shape)


@pytest.mark.parametrize(
    ("error", "act"),
    [
        (IndexError, lambda a: a[2]),
        (IndexError, lambda a: a[0, -4]),
        (IndexError, lambda a: a[0, 0, 0]),
        (IndexError, lambda a: a[..., ...]),
        (dnn.DTypeError, lambda a: a[[0, 1]]),
        (dnn.DTypeError, lambda a: a[True]),
        (dnn.DTypeError, lambda a: a[1.0]),
        (dnn.DTypeError, lambda a: a[0.5:]),
        (dnn.ArgumentError, lambda a: a[::0]),
        (dnn.DTypeError, lambda a: a.reshape(2.5)),
        (dnn.DTypeError, lambda a: a.reshape(np.array([2.0, 3.0]))),
        (dnn.DTypeError, lambda a: a.transpose("x", 0)),
        (dnn.DTypeError, lambda a: len(a[0, 0])),
        (dnn.ArgumentError, lambda a: a.reshape(4, -1)),
        (dnn.ArgumentError, lambda a: a.reshape(-1, -1)),
        (dnn.ArgumentError, lambda a: a.transpose(0, 0)),
        (dnn.DTypeError, np.asarray),
        (dnn.DTypeError, pickle.dumps),
        (dnn.DTypeError, copy.deepcopy),
        (dnn.DTypeError, lambda a: dnn.Array()),
    ],
)
def test_what_an_array_refuses(error, act):
    with pytest.raises(error):
        act(_over(random((2, 3))))


@pytest.mark.parametrize("form", [*FORMS, broadcast])
def test_a_round_trip_keeps_values_and_memory_order(form, dtype, gpu):
    host = form(random((2, 3, 4, 5), dtype))
    array = dnn.to_device(host, "cuda")
    assert (array.shape, array.dtype, array.device, len(array)) == (host.shape, dtype, gpu, 2)
    for back in (dnn.to_numpy(array), dnn.to_device(array, "cpu")):
        assert back.dtype == dtype
        assert_equal(back, host)
        if form is not broadcast:
            assert back.strides == array.strides == np.empty_like(host).strides


@pytest.mark.parametrize(
    "host",
    [
        np.arange(5),
        np.array([True, False]),
        np.float32(3),
        np.ones((0, 3)),
        np.arange(3, dtype=">f4"),
    ],
    ids=["integers", "booleans", "scalar", "empty", "big-endian"],
)
def test_other_arrays_travel_too(host, gpu):
    assert_equal(dnn.to_device(host, gpu), host)


def test_a_view_outlives_its_array_and_shares_its_memory(gpu):
    host = random((4, 6))
    array = dnn.to_device(host, gpu)
    view = array[::-2, 1:].transpose()
    dnn.activation(array, "relu", out=array)
    del array
    gc.collect()
    litter = dnn.to_device(np.zeros_like(host), gpu)
    assert_equal(view, np.maximum(host, 0)[::-2, 1:].T)
    assert_equal(litter, 0 * host)


def test_an_array_that_is_there_already_is_returned(device):
    array = dnn.to_device(random(3), device)
    assert dnn.to_device(array, device) is array


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", 0, None])
def test_an_unknown_device_is_refused(name):
    with pytest.raises(dnn.ArgumentError, match="to_device: device must be 'cpu', 'cuda'"):
        dnn.to_device(random(3), name)


def test_a_gpu_that_is_not_there_is_explained():
    error = dnn.ArgumentError if len(dnn.devices()) > 1 else dnn.LibraryError
    with pytest.raises(error, match=r"no cuda:99|NVIDIA driver|not installed"):
        dnn.to_device(random(3), "cuda:99")


def test_only_arrays_travel():
    with pytest.raises(dnn.DTypeError, match=r"to_numpy: a must be an array.*got list"):
        dnn.to_numpy([1.0])
