"""Random arrays, the forms that they take in memory, and their copies on any device."""

import ml_dtypes
import numpy as np

import anydnn as dnn
from anydnn.arrays.view import View

DTYPES = tuple(map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)))
TOLERANCES = {
    dtype: float(ml_dtypes.finfo(dtype).eps) * (2 if dtype.itemsize == 2 else 128)
    for dtype in DTYPES
}
"""Errors as a part of the largest expected value. 16-bit results may be rounded four times; the
others carry the rounding of their sums. That of float32 is a thirtieth of TF32's rounding."""

_MARGIN = 256
_generator = np.random.default_rng(0)


def reseed(seed=0):
    _generator.bit_generator.state = np.random.PCG64(seed).state


def random(shape, dtype=np.float32, scale=1.0):
    """Normal values, rounded to `dtype`."""
    return np.asarray(scale * _generator.standard_normal(shape)).astype(dtype)


def row_major(a):
    return a.copy(order="C")


def channels_last(a):
    return np.moveaxis(row_major(np.moveaxis(a, 1, -1)), -1, 1) if a.ndim > 2 else row_major(a)


def fortran(a):
    return a.copy(order="F")


def sliced(a):
    """With gaps between the elements, and between the rows."""
    view = np.empty([n + 1 for n in a.shape] + [2], a.dtype)[(*[slice(1, None)] * a.ndim, ..., 0)]
    view[...] = a
    return view


def flipped(a):
    return np.flip(row_major(np.flip(a))) if a.ndim else a


def misaligned(a):
    """Starting one element into a buffer."""
    view = np.empty(a.size + 1, a.dtype)[1:].reshape(a.shape)
    view[...] = a
    return view


def broadcast(a):
    """The first item, repeated. Alone among the forms, it changes values and cannot be written."""
    return np.broadcast_to(a[:1], a.shape) if a.ndim else a


FORMS = (row_major, channels_last, fortran, sliced, flipped, misaligned)


class Placed:
    """A copy of a NumPy view on a device, with its strides and alignment.

    All around the elements lie bytes that read as NaN, which show a stray read or write.
    """

    def __init__(self, a, device, stream=None, writable=True):
        low, high = np.lib.array_utils.byte_bounds(a) if a.size else (a.ctypes.data,) * 2
        self._like, self._start = a, _MARGIN + low % 16 + a.ctypes.data - low
        self._before = np.full(high - low + 2 * _MARGIN + 16, 0xFF, np.uint8)
        self._elements(self._before)[...] = a
        self._block = dnn.to_device(self._before.copy(), device, stream=stream)
        if device == "cpu":
            self.array = self._elements(self._block)
            self.array.flags.writeable = writable
        else:
            strides = tuple(stride // a.itemsize for stride in a.strides)
            self.array = self._block._viewed(View(a.shape, strides, a.dtype, self._start))
            self.array._writable = writable

    def _elements(self, block):
        like = self._like
        return np.ndarray(like.shape, like.dtype, block, self._start, like.strides)

    @property
    def is_unchanged(self):
        return np.array_equal(dnn.to_numpy(self._block), self._before)

    def read(self):
        """The elements, once it is clear that nothing else was written."""
        after, allowed = dnn.to_numpy(self._block), self._before.copy()
        self._elements(allowed)[...] = self._elements(after)
        assert np.array_equal(after, allowed), "memory outside the array was written"
        return self._elements(allowed)


def on(device, *arrays, dtype=np.float32):
    """Each NumPy view, or nested list of `dtype`, as an array on `device`; one is not in a list."""
    hosts = [a if isinstance(a, np.ndarray) else np.array(a, dtype) for a in arrays]
    placed = [Placed(a, device).array for a in hosts]
    return placed if len(placed) > 1 else placed[0]


def values(a):
    """Any array, as float64 on the host."""
    return dnn.to_numpy(a).astype(np.float64)


def assert_equal(actual, expected):
    np.testing.assert_array_equal(values(actual), np.asarray(expected, np.float64), strict=True)


def assert_close(actual, expected, *, dtype=None, least_scale=0.0, name=""):
    """Within the tolerance of `dtype`, by default that of `actual`. NaN and inf must be equal."""
    actual, expected = dnn.to_numpy(actual), np.asarray(expected, np.float64)
    scale = np.abs(expected).max(initial=least_scale, where=np.isfinite(expected))
    bound = TOLERANCES[np.dtype(actual.dtype if dtype is None else dtype)] * scale
    np.testing.assert_allclose(values(actual), expected, 0, bound, err_msg=name, strict=True)
