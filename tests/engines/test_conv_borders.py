"""Convolutions of planes whose padding is found inside the kernel."""

import numpy as np
import pytest
import scipy.signal

import anydnn as dnn
from tests import formulas
from tests.samples import assert_close, on, random


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "replicate", "circular"])
@pytest.mark.parametrize(
    ("shape", "size", "padding"),
    [
        ((2, 3, 70, 65), (4, 5), [(1, 2), (3, 0)]),
        ((1, 1, 9, 20, 33), (3, 1, 2), [(11, 0), (0, 1), (1, 1)]),
        ((2, 2, 5000), (6,), [(2, 2)]),
    ],
)
def test_planes_need_no_padded_copy(shape, size, padding, mode, gpu):
    x, w = random(shape), random((shape[1], 1, *size))
    w.flat[1], x.flat[777] = 0, np.nan  # as in any convolution, that zero spreads the NaN
    keywords = {"padding": padding, "padding_mode": mode, "groups": shape[1]}
    assert dnn.plan(dnn.conv, *on(gpu, x, w), **keywords).engine == "kernels:stencil"
    wide = np.pad(x.astype(float), [(0, 0), (0, 0), *padding], formulas.NUMPY_MODES[mode])
    expected = [
        [
            scipy.signal.correlate(*pair, "valid", "direct")
            for pair in zip(item, w[:, 0], strict=True)
        ]
        for item in wide
    ]
    assert_close(dnn.conv(*on(gpu, x, w), **keywords), expected)
