import numpy as np
import pytest
from hypothesis import given

import anydnn as dnn
from tests import formulas
from tests.cases import draws, examples, filters
from tests.reference import check
from tests.samples import random


@examples(15)
@given(draw=draws())
def test_any_leading_axes_form_and_epilogue(dtype, draw):
    inputs, outputs = draw.one_of(1, 7, 16, 72), draw.one_of(1, 10, 32)
    x = (*draw.each(draw.between(0, 3), 1, 2, 5, 8), inputs)
    arrays = {"x": random(x, dtype), "w": filters((outputs, inputs), dtype)}
    if draw.one_of(False, True):
        arrays["bias"] = random(outputs, dtype, 0.5)
    if draw.one_of(False, True):
        arrays["residual"] = random((*x[:-1], outputs), dtype, 0.5)
    arrays, keywords = draw.placed(arrays, has_layout=False, has_blend=False)
    check(dnn.dense, formulas.dense, arrays, **keywords, **draw.activation())


@pytest.mark.parametrize("rows", [1, 130])
def test_a_classifier(rows, dtype):
    arrays = {"x": random((rows, 512), dtype), "w": filters((200, 512), dtype)}
    check(dnn.dense, formulas.dense, arrays | {"bias": random(200, dtype)})


@pytest.mark.parametrize("sizes", [(64, 2048, 72), (40, 4001, 30), (300, 63, 256), (1, 520, 24)])
@pytest.mark.parametrize("activation", [None, "relu"])
def test_a_bias_and_a_residual_on_a_gpu(sizes, activation, dtype, gpu):
    rows, inputs, outputs = sizes
    arrays = {"x": random((rows, inputs), dtype), "w": filters((outputs, inputs), dtype)}
    arrays |= {"bias": random(outputs, dtype), "residual": random((rows, outputs), dtype)}
    check(dnn.dense, formulas.dense, arrays, activation=activation, on=[(gpu, "cudnn")])


@pytest.mark.parametrize("sizes", [(16, 20000, 30), (16, 20000, 32), (7, 33, 21), (300, 64, 256)])
def test_every_route_keeps_nan_and_adds_the_bias_before_it_rounds(sizes, gpu):
    rows, inputs, outputs = sizes
    x, w = np.zeros((rows, inputs), np.float16), np.zeros((outputs, inputs), np.float16)
    x[:, 0], w[:, 0], x[0, 1] = 300, 300, np.nan
    arrays = [dnn.to_device(a, gpu) for a in (x, w, np.full(outputs, -60000, np.float16))]
    expected = np.where(np.arange(rows)[:, None], np.full(outputs, 30000), np.nan)
    for activation in None, "relu":
        for engine in dnn.plan(dnn.dense, *arrays, activation=activation).candidates:
            with dnn.options(engine=engine):
                y = dnn.to_numpy(dnn.dense(*arrays, activation=activation))
            np.testing.assert_array_equal(y, expected, engine)
