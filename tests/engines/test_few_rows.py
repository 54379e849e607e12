"""The kernel for matrix products with a few rows, alone and behind a norm."""

from functools import partial

import numpy as np
import pytest

import anydnn as dnn
from anydnn.arrays.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from anydnn.problems.norm_product import NormProduct
from anydnn.select.joins import joined
from tests import formulas
from tests.captures import prepared
from tests.cases import filters
from tests.reference import check
from tests.samples import assert_close, fortran, misaligned, on, random, row_major, values
from tools import op_table

ENGINE = "kernels:few_rows"


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "dtype", "form", "activation"),
    [
        (1, 776, 1203, FLOAT16, row_major, "gelu_tanh"),
        (7, 3080, 21, BFLOAT16, row_major, None),
        (1, 3080, 300, FLOAT16, row_major, None),
        (2, 40, 9001, FLOAT16, row_major, None),
        (1, 776, 1208, FLOAT16, fortran, None),
        (3, 9001, 37, BFLOAT16, row_major, "relu"),
        (2, 2500, 301, BFLOAT16, fortran, None),
        (7, 20, 8448, FLOAT32, fortran, "swish"),
        (4, 12, 9000, FLOAT64, misaligned, None),
        (70, 300, 1, FLOAT32, row_major, "tanh"),
    ],
)
def test_dense_matches_pytorch(rows, inputs, outputs, dtype, form, activation, gpu):
    arrays = {"x": random((rows, inputs), dtype), "w": form(filters((outputs, inputs), dtype))}
    arrays |= {"bias": random(outputs, dtype), "residual": random((rows, outputs), dtype)}
    check(dnn.dense, formulas.dense, arrays, activation=activation, wrt=(), on=[(gpu, ENGINE)])


def test_a_gradient_is_blended_in_float32(gpu):
    arrays = {"x": random((1, 256), FLOAT16), "w": filters((136, 256), FLOAT16)}
    y, backward = dnn.vjp(dnn.dense, *on(gpu, *arrays.values()), wrt=("x",))
    dy, old = random(y.shape, FLOAT16), random((1, 256), FLOAT32)
    dx = backward(dnn.to_device(dy, gpu), out={"x": dnn.to_device(old, gpu)}, alpha=0.5, beta=2)[
        "x"
    ]
    x, w = map(values, arrays.values())
    assert_close(dnn.to_numpy(y), x @ w.T, dtype=FLOAT16)
    assert_close(dnn.to_numpy(dx), 0.5 * values(dy) @ w + 2 * values(old), dtype=FLOAT32)


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
def test_infinity_stays_in_its_own_row_and_column(dtype, gpu):
    x, w = random((3, 40), dtype), random((9, 40), dtype)
    x[2, -1] = w[-1, -1] = np.inf
    with dnn.options(engine=ENGINE):
        is_finite = np.isfinite(dnn.to_numpy(dnn.dense(*on(gpu, x, w))))
    assert is_finite.tolist() == [[True] * 8 + [False]] * 2 + [[False] * 9]


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("x", "w", "is_taken"),
    [
        ((1, 768), (50257, 768), True),
        ((2, 1, 333), (177, 333), True),
        ((64, 768), (768, 768), False),
        ((1, 1 << 20), (10, 1 << 20), False),
    ],
)
def test_it_is_taken_for_few_rows_that_keep_the_gpu_busy(x, w, is_taken, cudnn_library):
    arrays = [op_table.placeholder(shape, FLOAT16, op_table.h100()) for shape in (x, w)]
    assert (dnn.plan(dnn.dense, *arrays).engine == ENGINE) == is_taken


def _normalized(x, scale, shift, centered=True):
    x = x - x.mean(-1, keepdims=True) * centered
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale + shift


def _joins(step, device):
    """Those that a GPU would be offered, or on a GPU those that the kernel has taken."""
    found = prepared(step)
    tasks = found.replay.schedule.steps
    tasks = [task for task, _ in joined(found.tasks)] if device == "cpu" else tasks
    return sum(isinstance(task.problem, NormProduct) for task in tasks)


@pytest.mark.parametrize(
    ("shape", "dtype", "is_rms"),
    [((1, 1, 776), FLOAT16, False), ((3, 195), FLOAT32, False), ((1, 200), BFLOAT16, True)],
)
def test_a_norm_joins_the_product_after_it_and_still_gives_its_result(shape, dtype, is_rms, device):
    width = shape[-1]
    arrays = random(shape, dtype), random(width, dtype), random(width, dtype)
    arrays += filters((width, width), dtype), random(width, dtype)

    @dnn.capture
    def step(x, scale, shift, w, bias):
        if is_rms:
            return (z := dnn.rms_norm(x, scale, eps=1e-5)), z @ w
        return (z := dnn.layer_norm(x, scale, shift)), x + dnn.dense(z, w, bias)

    z, y = map(dnn.to_numpy, step(*on(device, *arrays)))
    x, scale, shift, w, bias = map(values, arrays)
    assert_close(z, _normalized(x, scale, shift * (not is_rms), not is_rms), dtype=dtype)
    assert_close(y, values(z) @ w if is_rms else x + values(z) @ w.T + bias, dtype=dtype)
    assert _joins(step, device) == 1


@pytest.mark.parametrize("sharing", ["residual", "norm in place", "result over x"])
def test_they_stay_apart_where_one_block_would_read_what_another_writes(sharing, device):
    x, w = random((2, 195), FLOAT32), filters((195, 195), FLOAT32)
    array, dense = dnn.to_device(x.copy(), device), partial(dnn.dense, w=dnn.to_device(w, device))

    @dnn.capture
    def step():
        z = dnn.layer_norm(array, out=array if sharing == "norm in place" else None)
        if sharing == "residual":
            return dense(z, residual=z)
        return dense(z, out=array if sharing == "result over x" else None)

    z = _normalized(values(x), 1, 0)
    assert_close(dnn.to_numpy(step()), z @ w.T + z * (sharing == "residual"), dtype=FLOAT32)
    assert _joins(step, device) == 0
