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
    arrays, keywords = draw.placed(arrays, has_layout=False, has_blend=False)
    check(dnn.dense, formulas.dense, arrays, **keywords, **draw.activation())


@pytest.mark.parametrize("rows", [1, 130])
def test_a_classifier(rows, dtype):
    arrays = {"x": random((rows, 512), dtype), "w": filters((200, 512), dtype)}
    check(dnn.dense, formulas.dense, arrays | {"bias": random(200, dtype)})
