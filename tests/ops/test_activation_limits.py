"""Activations and their slopes at huge and infinite inputs, alone and fused."""

import ml_dtypes
import numpy as np
import pytest

import anydnn as dnn
from anydnn.arrays.dtypes import BFLOAT16, FLOAT32
from tests import formulas
from tests.cases import KINDS, filters
from tests.reference import torch
from tests.samples import TOLERANCES, channels_last, on, random, values

GATED = ["swish", "gelu", "gelu_tanh", "hardswish", "mish"]


def far_out(kind, coef, dtype):
    """Huge inputs, with their results and slopes. So far out, every activation is a line."""
    top = float(ml_dtypes.finfo(dtype).max)
    sizes = np.array([np.inf, top, top**0.9, 1.1 * top**0.52])
    x = np.r_[sizes, -sizes].astype(dtype)
    near = torch.tensor(np.sign(values(x)) * 1024, requires_grad=True)
    y = formulas.activation(near, kind, coef)
    slope = torch.autograd.grad(y.sum(), near)[0].numpy()
    offset = y.detach().numpy() - slope * near.detach().numpy()
    return x, slope * np.where(slope == 0, 0, values(x)) + offset, slope


def assert_each_close(actual, expected, dtype):
    np.testing.assert_allclose(values(actual), expected, TOLERANCES[dtype], 1e-30)


@pytest.mark.parametrize("kind", KINDS)
def test_activations_and_their_slopes_reach_their_limits(kind, dtype, anywhere):
    others = {"swish": [0.0, -2.0], "leaky_relu": [0.0]}.get(kind, [])
    for coef in [None, KINDS[kind], *others]:
        x, expected, slope = far_out(kind, coef, dtype)
        x = np.append(x, np.array(np.nan, dtype))
        y, backward = dnn.vjp(dnn.activation, on(anywhere, x), kind, coef=coef)
        assert_each_close(y, [*expected, np.nan], dtype)
        assert_each_close(values(backward(on(anywhere, np.ones_like(x)))["x"])[:-1], slope, dtype)


@pytest.mark.parametrize("kind", [*GATED, "sigmoid", "tanh", "softplus"])
def test_a_smooth_slope_keeps_nan(kind, anywhere):
    x, dy = on(anywhere, [np.nan], [1])
    assert np.isnan(values(dnn.vjp(dnn.activation, x, kind)[1](dy)["x"])).all()


@pytest.mark.parametrize("kind", GATED)
def test_activations_fused_with_a_norm_reach_their_limits(kind, anywhere):
    residual, expected, slope = (np.tile(a, (2, 2)) for a in far_out(kind, None, FLOAT32))
    x, residual, dy = on(anywhere, random((2, 16)), residual, np.ones((2, 16), FLOAT32))
    y, backward = dnn.vjp(dnn.batch_norm, x, residual=residual, training=True, activation=kind)
    assert_each_close(y, expected, FLOAT32)
    assert_each_close(backward(dy)["residual"], slope, FLOAT32)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("channels", [3, 64])
@pytest.mark.parametrize("kind", GATED)
def test_activations_fused_with_a_convolution_reach_their_limits(kind, channels, dtype, anywhere):
    bias, expected, _ = (np.tile(a, 8) for a in far_out(kind, None, dtype))
    x, w = random((2, channels, 8, 8), dtype), filters((64, channels, 3, 3), dtype)
    y = dnn.conv(*on(anywhere, channels_last(x), channels_last(w), bias), activation=kind)
    assert_each_close(y, np.broadcast_to(expected[:, None, None], y.shape), dtype)
