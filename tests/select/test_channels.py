"""Matrix products with odd sizes are padded where that pays."""

import numpy as np
import pytest

import anydnn as dnn
from anydnn.arrays import dtypes
from anydnn.select import adapters, channels
from tests import formulas
from tests.cases import filters
from tests.reference import check
from tests.samples import random
from tools import op_table


def _first_forms(rows, inputs, outputs):
    device = op_table.h100()
    shapes = (rows, inputs), (outputs, inputs)
    arrays = [op_table.placeholder(shape, dtypes.BFLOAT16, device) for shape in shapes]
    tasks = [task for t in op_table.traces((dnn.dense, arrays, {})) for task in t.tasks]
    return {next(adapters.forms(task.problem, device)).label for task in tasks if task.is_main}


@pytest.mark.parametrize(
    ("sizes", "form"),
    [
        ((2000, 1024, 30001), "+padded"),
        ((9000, 1001, 2048), "+padded"),
        ((40000, 1024, 30001), "+split+padded"),
        ((2000, 1024, 30000), ""),
        ((100, 99, 101), ""),
    ],
)
def test_only_large_odd_products_are_padded(sizes, form):
    assert _first_forms(*sizes) == {form}


@pytest.fixture
def always(monkeypatch, no_plans):
    monkeypatch.setattr(channels, "_LAUNCHES", -(1 << 40))


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize("element", [dtypes.FLOAT16, dtypes.BFLOAT16], ids=str)
@pytest.mark.parametrize("sizes", [(67, 72), (64, 131), (77, 3)])
@pytest.mark.parametrize("activation", [None, "gelu"])
def test_a_padded_product_and_its_gradients(sizes, activation, element, gpu):
    inputs, outputs = sizes
    arrays = {"x": random((5, 9, inputs), element), "w": filters((outputs, inputs), element)}
    assert (
        "+padded" in dnn.plan(dnn.dense, *(dnn.to_device(a, gpu) for a in arrays.values())).engine
    )
    arrays |= {"bias": random(outputs, element), "residual": random((5, 9, outputs), element)}
    check(dnn.dense, formulas.dense, arrays, activation=activation, on=[(gpu, None)])


@pytest.mark.usefixtures("always")
def test_padding_spreads_no_infinity(gpu):
    x, w = np.ones((4, 13), np.float16), np.ones((11, 13), np.float16)
    x[1, -1] = np.inf
    y = dnn.dense(dnn.to_device(x, gpu), dnn.to_device(w, gpu))
    np.testing.assert_array_equal(dnn.to_numpy(y), np.repeat([[13], [np.inf], [13], [13]], 11, 1))
