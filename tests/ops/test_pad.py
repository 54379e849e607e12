import numpy as np
import pytest
from hypothesis import given, settings

import anydnn as dnn
from tests import formulas
from tests.cases import MODES, draws
from tests.reference import check
from tests.samples import assert_equal, on, random


@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=4)
@given(draw=draws())
def test_any_padding_and_form(mode, dtype, draw):
    rank = draw.between(1, 3)
    shape = (draw.between(1, 3), draw.one_of(1, 3, 8), *draw.spatial([1] * rank))
    arrays, keywords = draw.placed({"x": random(shape, dtype)}, has_blend=False)
    check(dnn.pad, formulas.pad, arrays, padding=draw.padding([4] * rank), mode=mode, **keywords)


@pytest.mark.parametrize("mode", MODES)
def test_padding_may_be_wider_than_the_input(mode):
    check(dnn.pad, formulas.pad, {"x": random((2, 3, 3, 1))}, padding=[(8, 11), (2, 3)], mode=mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("shape", "padding"),
    [((1, 1, 301), [(7, 2)]), ((1, 3, 37, 5), [(40, 1), (0, 2)]), ((5, 7, 32), [(8, 16)])],
    ids=["one axis", "a long padded axis", "whole packs"],
)
def test_threads_that_take_several_cells(shape, padding, mode):
    check(dnn.pad, formulas.pad, {"x": random(shape, np.float16)}, padding=padding, mode=mode)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("zeros", [0, 0, 1, 2, 3, 0]),
        ("reflect", [3, 2, 1, 2, 3, 2]),
        ("symmetric", [2, 1, 1, 2, 3, 3]),
        ("replicate", [1, 1, 1, 2, 3, 3]),
        ("circular", [2, 3, 1, 2, 3, 1]),
    ],
)
def test_the_documented_meaning_of_each_mode(mode, expected, device):
    assert_equal(dnn.pad(on(device, [[[1, 2, 3]]]), [(2, 1)], mode=mode), [[expected]])
