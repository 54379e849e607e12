"""The kernel for 1x1 layers with many rows and a small matrix."""

from dataclasses import replace

import numpy as np
import pytest

import anydnn as dnn
from anydnn.arrays.dtypes import BFLOAT16, FLOAT16
from tests import formulas
from tests.cases import filters
from tests.reference import check
from tests.samples import assert_close, channels_last, on, random, values
from tools import op_table


@pytest.mark.parametrize(
    ("inputs", "outputs", "dtype", "activation", "has_residual"),
    [
        (16, 96, FLOAT16, "clipped_relu", False),
        (144, 24, BFLOAT16, None, True),
        (64, 2, BFLOAT16, None, False),
        (21, 12, FLOAT16, "swish", True),
    ],
)
def test_both_directions_match_pytorch(inputs, outputs, dtype, activation, has_residual, ampere):
    x, w = (
        channels_last(random((3, inputs, 77, 73), dtype)),
        filters((outputs, inputs, 1, 1), dtype),
    )
    assert dnn.plan(dnn.conv, *on(ampere, x, w)).engine == "kernels:thin"
    arrays = {"x": x, "w": w, "bias": random(outputs, dtype)}
    if has_residual:
        arrays["residual"] = channels_last(random((3, outputs, 77, 73), dtype))
    keywords = {"activation": activation, "form": channels_last, "on": [(ampere, None)]}
    check(dnn.conv, formulas.conv, arrays, wrt=("x",), **keywords)


def test_warps_that_take_many_turns_keep_to_their_own_rows_and_columns(ampere):
    """Both matrices are parts of wider ones, and a NaN reaches only its own row."""
    wide, w = random((300_001, 32), BFLOAT16), filters((24, 24), BFLOAT16)
    wide[:, 24:] = wide[1000, 5] = np.nan
    out = on(ampere, np.ones((len(wide), 40), BFLOAT16))
    with dnn.options(engine="kernels:thin"):
        dnn.dense(on(ampere, wide)[:, :24], on(ampere, w), out=out[:, 8:32])
    expected = np.ones(out.shape)
    expected[:, 8:32] = values(wide[:, :24]) @ values(w).T
    assert_close(out, expected)


@pytest.mark.usefixtures("cudnn_library")
@pytest.mark.parametrize(
    ("capability", "shape", "is_taken"),
    [
        (80, (100_000, 24, 144), True),
        (75, (100_000, 24, 144), False),
        (80, (100, 24, 144), False),
        (80, (100_000, 24, 2048), False),
    ],
)
def test_it_is_taken_for_many_rows_and_a_small_matrix(capability, shape, is_taken):
    device, (rows, inputs, outputs) = replace(op_table.h100(), capability=capability), shape
    x, w = (op_table.placeholder((n, inputs), FLOAT16, device) for n in (rows, outputs))
    assert (dnn.plan(dnn.dense, x, w).engine == "kernels:thin") == is_taken
