"""What holds for the arrays of every library."""

import gc
import itertools

import numpy as np
import pytest

import anydnn as dnn
from tests import libraries
from tests.cases import filters
from tests.samples import assert_close, assert_equal, channels_last, random

X, W = (2, 8, 6, 5), (16, 8, 3, 3)


@pytest.mark.parametrize("element", [np.float16, np.float32])
def test_results_and_gradients_belong_to_the_library(element, any_library):
    hosts = random(X, element), filters(W, element), random(16, element)
    dy = random((2, 16, 6, 5), element)
    expected, expected_backward = dnn.vjp(dnn.conv, *hosts, padding=1)
    y, backward = dnn.vjp(dnn.conv, *map(any_library.put, hosts), padding=1)
    results = {"y": y} | backward(any_library.put(dy))
    for name, host in ({"y": expected} | expected_backward(dy)).items():
        assert isinstance(results[name], any_library.result_type)
        assert any_library.get(results[name]).dtype == element
        assert_close(any_library.get(results[name]), host, name=name)


def test_out_is_written_and_returned(writable_library):
    x, out = map(writable_library.put, np.float32([[-1, 2], [10, 10]]))
    assert dnn.activation(x, "relu", out=out, beta=1) is out
    assert_equal(writable_library.get(out), [10, 12])


@pytest.mark.parametrize("name", ["numpy-cpu", "torch-cpu", "array-gpu", "torch-gpu", "cupy-gpu"])
def test_results_keep_the_memory_order(name):
    library = libraries.load(name)
    host, w = channels_last(random(X)), filters(W, np.float32)
    x = library.put(np.moveaxis(host, 1, -1))
    x = x.permute(0, 3, 1, 2) if hasattr(x, "permute") else x.transpose(0, 3, 1, 2)
    y, backward = dnn.vjp(dnn.conv, x, library.put(w))
    grads = backward(y)
    assert_close(library.get(y), dnn.conv(host, w))
    others = dnn.max_pool(x, 2), dnn.pad(x, 1), dnn.softmax(x, 1), dnn.activation(x, "elu")
    for result in (y, grads["x"], *others):
        assert np.moveaxis(dnn.to_numpy(result), 1, -1).flags.c_contiguous
    assert dnn.to_numpy(grads["w"]).flags.c_contiguous


@pytest.mark.parametrize("name", ["torch-cpu", "jax-cpu", "torch-gpu", "cupy-gpu", "jax-gpu"])
def test_the_librarys_own_views(name):
    library = libraries.load(name)
    host = random((4, 6, 10))
    x = library.put(host)
    keys = [np.s_[1:, ::2, 3:], np.s_[:, 2], np.s_[1, 2, 3, ...], np.s_[:0]]
    for key in keys + [np.s_[::-1, :, ::-3]] * ("torch" not in name):
        assert_equal(library.get(dnn.activation(x[key], "relu")), np.maximum(host[key], 0))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *itertools.permutations(["numpy-cpu", "torch-cpu", "jax-cpu"], 2),
        *itertools.permutations(["array-gpu", "torch-gpu", "cupy-gpu", "jax-gpu", "numba-gpu"], 2),
    ],
)
def test_the_first_array_decides_the_library(first, second):
    first, second = libraries.load(first), libraries.load(second)
    x, w = random((3, 8)), random((4, 8))
    y = dnn.dense(first.put(x), second.put(w))
    assert isinstance(y, first.result_type)
    assert_close(first.get(y), x.astype("f8") @ w.T)


def test_results_come_from_the_librarys_pool_and_return_to_it(streamed_library):
    x = streamed_library.put(random(1 << 16))
    dnn.softmax(x)
    gc.collect()
    allocated = streamed_library.streams.allocated
    before = allocated()
    y = dnn.softmax(x)
    assert allocated() - before >= 4 << 16
    del y
    assert allocated() <= before


@pytest.mark.parametrize("name", ["array-gpu", "torch-gpu", "cupy-gpu"])
def test_a_result_that_cannot_fit_gives_its_size(name):
    library = libraries.load(name)
    x = library.put(np.ones((1, 1, 2), np.float32))
    with pytest.raises(dnn.OutOfMemoryError) as caught:
        dnn.pad(x, [(0, (1 << 38) - 2)])
    assert caught.value.size == 1 << 40
    assert_equal(library.get(dnn.pad(x, 1)), [[[0, 1, 1, 0]]])


def test_a_result_that_cannot_fit_on_the_host_is_refused_at_once(python):
    code = """
        import faulthandler, numpy as np, anydnn as dnn
        faulthandler.dump_traceback_later(10, exit=True)
        try:
            dnn.pad(np.ones((1, 1, 2), np.float32), [(0, (1 << 48) - 2)])
        except dnn.OutOfMemoryError as error:
            print(error.size, error.device)
    """
    assert python(code) == f"{1 << 50} cpu"


def test_to_numpy(any_library):
    host = random((3, 4))
    result = dnn.to_numpy(any_library.put(host))
    assert type(result) is np.ndarray
    np.testing.assert_array_equal(result, host, strict=True)
