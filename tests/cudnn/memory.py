"""Device memory and references for the tests that work on raw pointers."""

import numpy as np
import pytest

import anydnn as dnn
from tests.samples import random

TOLERANCES = {"float16": 4e-3, "float32": 2e-5, "float64": 1e-12}


class Buffer:
    """A packed copy of a host array on the GPU, with axis 1 innermost if `nhwc`."""

    def __init__(self, array, nhwc=False):
        self.shape, self.dtype, self.nhwc = array.shape, array.dtype, nhwc
        self.initial = array.astype(np.float64)
        stored = np.moveaxis(array, 1, -1) if nhwc else array
        self._array = dnn.to_device(np.ascontiguousarray(stored), "cuda")
        self.address = self._array.__cuda_array_interface__["data"][0]

    @classmethod
    def random(cls, shape, dtype="float32", nhwc=False):
        return cls(random(shape, np.dtype(dtype)), nhwc)

    @classmethod
    def nans(cls, shape, dtype="float32", nhwc=False):
        return cls(np.full(shape, np.nan, dtype), nhwc)

    @classmethod
    def scratch(cls, size):
        return cls(np.zeros(size + 1, np.uint8))

    def read(self):
        stored = dnn.to_numpy(self._array)
        return np.moveaxis(stored, -1, 1) if self.nhwc else stored

    def check(self, expected, alpha=1, beta=0, tolerance=None, note=""):
        """It holds the blend of `expected` with what it began with, to a part of the largest."""
        blend = alpha * np.asarray(expected, np.float64) + (beta * self.initial if beta else 0)
        most = (tolerance or TOLERANCES[self.dtype.name]) * np.abs(blend).max()
        np.testing.assert_allclose(self.read(), blend, 0, most, equal_nan=False, err_msg=note)


def reference(function, *inputs, dy=None):
    """``function(torch, *inputs)`` in float64; with `dy`, the inputs' gradients instead."""
    torch = pytest.importorskip("torch")
    torch.set_num_threads(1)
    leaves = [torch.tensor(buffer.initial, requires_grad=True) for buffer in inputs]
    y = function(torch, *leaves)
    if dy is None:
        return y.detach().numpy()
    return [
        gradient.numpy() for gradient in torch.autograd.grad(y, leaves, torch.tensor(dy.initial))
    ]
