import numpy as np
import pytest

from anydnn.compat import cupy_cuda_cudnn as constants
from anydnn.compat import cupy_cudnn as cudnn
from tests.compat.oracle import F, assert_result, differentiated
from tests.samples import random

MAX = constants.CUDNN_POOLING_MAX
INCLUDING = constants.CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING
EXCLUDING = constants.CUDNN_POOLING_AVERAGE_COUNT_EXCLUDE_PADDING


def _check(xp, reference, x, *arguments):
    y, gy, (gx,) = differentiated(reference, x)
    x, out = xp.asfortranarray(xp.asarray(x)), xp.full(y.shape, np.nan, x.dtype)
    assert cudnn.pooling_forward(x, out, *arguments) is out
    assert_result(xp, out, y, x.dtype)
    assert_result(xp, cudnn.pooling_backward(x, out, xp.asarray(gy), *arguments), gx, x.dtype)


@pytest.mark.parametrize("mode", [MAX, constants.CUDNN_POOLING_MAX_DETERMINISTIC])
def test_the_largest(xp, dtype, mode):
    geometry = (3, 2), (2, 2), (1, 0)
    _check(xp, lambda x: F.max_pool2d(x, *geometry), random((2, 3, 8, 7), dtype), *geometry, mode)


@pytest.mark.parametrize("mode", [INCLUDING, EXCLUDING])
def test_the_mean(xp, dtype, mode):
    geometry = (3, 2, 2), (2, 1, 2), (1, 0, 1)

    def reference(x):
        return F.avg_pool3d(x, *geometry, count_include_pad=mode == INCLUDING)

    _check(xp, reference, random((2, 3, 6, 4, 5), dtype), *geometry, mode)


@pytest.mark.parametrize(("mode", "pool"), [(MAX, F.max_pool2d), (INCLUDING, F.avg_pool2d)])
def test_a_larger_y_covers_all_of_x(xp, mode, pool):
    geometry, x = ((3, 3), (2, 2), (1, 1)), random((2, 3, 8, 7))
    _check(xp, lambda x: pool(x, *geometry, ceil_mode=True), x, *geometry, mode)


@pytest.mark.parametrize("count", [3, 5])
def test_a_y_of_another_size_is_refused(count):
    x, y, geometry = np.ones((1, 1, 8)), np.ones((1, 1, count)), ((2,), (2,), (0,), MAX)
    with pytest.raises(ValueError, match=r"^y must have shape \(1, 1, 4\)"):
        cudnn.pooling_forward(x, y, *geometry)
    with pytest.raises(ValueError, match=r"^y must have shape \(1, 1, 4\)"):
        cudnn.pooling_backward(x, y, np.ones((1, 1, 4)), *geometry)
