"""The arrays from which a record makes its calls. Each has an image `x` and filters `w`."""

import numpy as np

import anydnn as dnn

IMAGE, ROWS, HEADS = (2, 4, 4, 3), (3, 4), (1, 2, 3, 4)
"""Shapes for a `Peer`, which are tiny because gradcheck makes two calls for each element."""


class Small:
    """For calls that are planned and never run. ``make(shape, dtype)`` gives an array."""

    image, filters = (2, 16, 8, 8), (16, 16, 3, 3)

    def __init__(self, make, dtype):
        self._make, self._dtype = make, dtype
        self.x, self.w = self.array(*self.image), self.array(*self.filters)
        self.bias, self.rows = self.array(16), self.array(32, 16)
        self.heads = self.array(2, 2, 64, 64)

    def array(self, *shape, dtype=None):
        return self._make(shape, self._dtype if dtype is None else dtype)

    def channels_last(self, batch, channels, *sides):
        array = self.array(batch, *sides, channels)
        array.view = array.view.moveaxis(-1, 1)
        return array

    def integers(self, *shape):
        return self.array(*shape, dtype=np.int64)


class Scaled:
    """Of any `batch` and `length`. ``floats(*shape)`` gives an array, which may be broadcast."""

    def __init__(self, batch, length, floats):
        self.batch, self.length, self.floats = batch, length, floats
        self.x, self.w = floats(batch, 8, length, 32), floats(8, 8, 3, 3)
        self.rows, self.steps = floats(batch, length, 256), floats(length, batch, 32)
        self.labels = np.broadcast_to(np.int64(1), (batch, length))


class Odd:
    """Of sizes that fill no tile, with `c` channels. Each is an allocation of its own."""

    def __init__(self, dtype, c, channels_last, device):
        self.dtype, self.c, self.device = dtype, c, device
        self._channels_last, self._values = channels_last, np.random.default_rng(0)
        self.x, self.w = self.floats(3, c, 37, 19), self.floats(c, c, 3, 2)
        self.v, self.rows = self.floats(c), self.floats(35, 8 * c + 3)

    def floats(self, *shape):
        a = self._values.uniform(-1.2, 1.2, shape).astype(self.dtype)
        if self._channels_last and a.ndim == 4 and shape[1] == self.c:
            a = np.moveaxis(np.moveaxis(a, 1, -1).copy(), -1, 1)
        return dnn.to_device(a, self.device)

    def integers(self, below, *shape):
        return dnn.to_device(self._values.integers(0, below, shape), self.device)

    def scores(self):
        """Short, long and very long rows, which softmax has a kernel each for."""
        return [self.floats(*shape) for shape in ((67, 21), (3, 1001), (3, 20011))]
