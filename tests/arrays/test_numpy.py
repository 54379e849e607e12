"""NumPy arrays as files and other programs hand them over."""

import numpy as np
import pytest

import anydnn as dnn
from tests.samples import assert_equal, random


def _big_endian(a):
    return a.astype(a.dtype.newbyteorder(">"))


def _record_field(a):
    records = np.zeros(a.shape, [("flag", "u1"), ("value", a.dtype)])
    records["value"] = a
    return records["value"]


def _odd_address(a):
    return np.frombuffer(bytearray(b"x" + a.tobytes()), a.dtype, offset=1).reshape(a.shape)


@pytest.mark.parametrize("form", [_big_endian, _record_field, _odd_address])
def test_memory_that_no_engine_can_address_is_read_but_not_written(form):
    x = random((3, 4))
    assert_equal(dnn.activation(form(x), "relu"), np.maximum(x, 0))
    out = form(x)
    with pytest.raises(dnn.ArgumentError, match="activation: out must have the machine's byte"):
        dnn.activation(x, "relu", out=out)
    assert_equal(out, x)


def test_memory_mapped_files(tmp_path):
    x = random((3, 4))
    np.save(tmp_path / "x.npy", x)
    out = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", x.dtype, x.shape)
    dnn.activation(np.load(tmp_path / "x.npy", mmap_mode="r"), "relu", out=out).flush()
    assert_equal(np.load(tmp_path / "y.npy"), np.maximum(x, 0))


def test_a_scalar_gives_an_array_without_axes():
    y = dnn.activation(np.float32(-2), "leaky_relu", coef=0.5)
    assert (type(y), y.shape, y.dtype, float(y)) == (np.ndarray, (), np.float32, -1)


def test_a_masked_array_is_refused():
    with pytest.raises(dnn.DTypeError, match="softmax: x is a masked array"):
        dnn.softmax(np.ma.masked_less(random(4), 0))


def test_a_window_view_that_overlaps_itself():
    x = np.lib.stride_tricks.sliding_window_view(np.arange(5.0), 3)
    assert_equal(dnn.dense(x, np.array([[1.0, 10, 100]])), [[210], [321], [432]])


def test_a_scalar_cannot_be_out():
    with pytest.raises(dnn.ArgumentError, match="read-only"):
        dnn.activation(np.array(1.0), "relu", out=np.float64(5))
