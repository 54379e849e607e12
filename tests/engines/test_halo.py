"""The kernels for convolutions between a few dozen channels, which fetch each patch once."""

import numpy as np
import pytest

import anydnn as dnn
from anydnn.arrays.dtypes import BFLOAT16, FLOAT16
from tests import formulas
from tests.cases import filters
from tests.reference import check
from tests.samples import assert_close, assert_equal, channels_last, on, random, values
from tools import op_table

HALO = "kernels:halo"


def _operands(x, w, dtype):
    return channels_last(random(x, dtype)), channels_last(filters((w[0], x[1], *w[1:]), dtype))


def _passes(x, w, dy, padding):
    return [
        dnn.conv(x, w, padding=padding),
        dnn.conv_backward_data(dy, w, x.shape, padding=padding),
        dnn.conv_backward_filter(dy, x, w.shape, padding=padding),
    ]


def _check_passes(device, x, w, dy, padding):
    """Against float64 on the same device, which other kernels compute."""
    exact = _passes(*on(device, *(a.astype(float) for a in (x, w, dy))), padding)
    with dnn.options(engine=HALO):
        first, second = (_passes(*on(device, x, w, dy), padding) for _ in range(2))
    for name, found, again, expected in zip(("y", "dx", "dw"), first, second, exact, strict=True):
        assert_close(found, values(expected), name=name)
        assert_equal(again, values(found))


@pytest.mark.parametrize(
    ("x", "w", "dtype", "padding"),
    [
        ((40, 64, 70, 48), (64, 3, 3), BFLOAT16, 1),
        ((2, 32, 23, 44, 40), (32, 3, 3, 3), BFLOAT16, 1),
        ((1, 24, 3, 38, 10), (120, 2, 3, 3), FLOAT16, 0),
        ((3, 72, 12, 16), (24, 3, 3), FLOAT16, 1),
    ],
)
def test_all_three_passes_are_right_and_repeat_their_bits(x, w, dtype, padding, hopper):
    sides = (n + 2 * padding - taps + 1 for n, taps in zip(x[2:], w[1:], strict=True))
    dy = channels_last(random((x[0], w[0], *sides), dtype, scale=0.1))
    _check_passes(hopper, *_operands(x, w, dtype), dy, padding)


def test_odd_sizes_with_an_epilogue_and_uneven_padding(hopper):
    x, w = _operands((5, 24, 13, 21), (40, 5, 2), FLOAT16)
    residual = channels_last(random((5, 40, 12, 23), FLOAT16))
    arrays = {"x": x, "w": w, "bias": random(40, FLOAT16), "residual": residual}
    keywords = {"padding": ((0, 3), (2, 1)), "activation": "swish", "form": channels_last}
    check(dnn.conv, formulas.conv, arrays, wrt=(), on=[(hopper, HALO)], **keywords)


@pytest.mark.usefixtures("cudnn_library")
@pytest.mark.parametrize(("pitch", "is_taken"), [(64, True), (512, False)])
def test_a_residual_beyond_32_bit_offsets_is_declined(pitch, is_taken):
    shapes = (72, 256, 256, 32), (32, 3, 3, 32), (72, 256, 256, pitch)
    x, w, residual = (op_table.placeholder(shape, BFLOAT16, op_table.h100()) for shape in shapes)
    residual.view = residual.view.slice(3, 0, 32)
    plan = dnn.plan(dnn.conv, x, w, residual=residual, padding=1, layout="channels_last")
    assert (plan.engine == HALO) == is_taken


def test_an_infinity_reaches_only_the_cells_and_the_taps_that_meet_it(hopper):
    x, w = map(np.abs, _operands((2, 32, 5, 20, 16), (32, 3, 3, 3), BFLOAT16))
    x[1, 5, -1, -1, -1] = np.inf
    expected = _passes(values(x), values(w), np.ones(x.shape), 1)
    with dnn.options(engine=HALO):
        found = _passes(*on(hopper, x, w, channels_last(np.ones(x.shape, BFLOAT16))), 1)
    for result, exact in zip(found, expected, strict=True):
        assert_close(result, exact)
