"""A batch norm whose statistics come from the convolution before it."""

import numpy as np
import pytest

import anydnn as dnn
from anydnn.arrays.dtypes import BFLOAT16, FLOAT16
from anydnn.problems.conv_norm import ConvAndNormalize
from tests.captures import prepared
from tests.cases import filters
from tests.samples import assert_close, assert_equal, channels_last, on, random, values


def _run(device, x, w, bias, eps=1e-5, is_joined=True, **geometry):
    """Checks the norm against float64 on the stored result of the convolution, and returns it."""

    def layer(x, w, bias, mean, variance):
        z = dnn.conv(x, w, bias, **geometry)
        running = {"running_mean": mean, "running_var": variance, "momentum": 1.0}
        return z, dnn.batch_norm(z, **running, training=True, eps=eps)

    step, running = dnn.capture(layer), on(device, *np.zeros((2, len(w)), np.float32))
    z, y = step(*on(device, channels_last(x), channels_last(w), bias), *running)
    kinds = [type(s.problem) for s in prepared(step).replay.schedule.steps]
    assert (ConvAndNormalize in kinds) == is_joined
    z, axes = values(z), (0, *range(2, x.ndim))
    deviation = np.sqrt(z.var(axes, keepdims=True) + eps)
    assert_close(y, (z - z.mean(axes, keepdims=True)) / deviation)
    return z, values(y), *map(values, running)


@pytest.mark.parametrize(
    ("x", "w", "dtype", "geometry"),
    [
        ((7, 64, 83, 75), (64, 1, 1), BFLOAT16, {}),
        ((5, 64, 53, 51), (376, 1, 1), BFLOAT16, {}),
        ((37, 64, 23, 21), (64, 3, 3), BFLOAT16, {"padding": 1}),
        ((9, 64, 75, 83), (256, 1, 1), FLOAT16, {"stride": 2}),
    ],
)
def test_statistics_are_accurate_beside_a_large_mean(x, w, dtype, geometry, hopper):
    x, w = random(x, dtype), filters((w[0], x[1], *w[1:]), dtype)
    bias = random(len(w), dtype, scale=100)
    z, _, mean, variance = _run(hopper, x, w, bias, **geometry)
    wide = [a.astype(np.float32) for a in (x, w, bias)]
    assert_close(z, dnn.conv(*wide, **geometry), dtype=dtype)
    np.testing.assert_allclose(mean, z.mean((0, 2, 3)), rtol=1e-6, atol=1e-5)
    np.testing.assert_allclose(variance, z.var((0, 2, 3), ddof=1), rtol=1e-4)


def test_channels_of_any_range_stay_apart_and_repeat_their_bits(hopper):
    x, w = random((7, 64, 83, 75), BFLOAT16), filters((64, 64, 1, 1), BFLOAT16)
    bias = np.zeros(64, BFLOAT16)
    w[0] *= BFLOAT16.type(1e30)
    w[2], bias[2], bias[4] = 0, 1e38, np.nan
    with dnn.options(deterministic=True):
        first, second = (_run(hopper, x, w, bias)[1] for _ in range(2))
    assert_equal(first, second)


def test_without_eps_the_norm_measures_tiny_data_itself(hopper):
    x, w = (
        random((7, 64, 83, 75), BFLOAT16),
        filters((64, 64, 1, 1), BFLOAT16) * BFLOAT16.type(1e-30),
    )
    _run(hopper, x, w, np.zeros(64, BFLOAT16), eps=0.0, is_joined=False)
