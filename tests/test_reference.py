"""`check` and its arrays notice the faults that they are there to find."""

import numpy as np
import pytest

import anydnn as dnn
from tests import formulas
from tests.cases import filters
from tests.reference import check, torch
from tests.samples import TOLERANCES, Placed, random, sliced


def test_rounding_to_tf32_is_noticed():
    def rounded(x, w):
        return formulas.dense(x + (x.to(torch.float16) - x).detach(), w)  # also 11 bits

    with pytest.raises(AssertionError, match="result"):
        check(dnn.dense, rounded, {"x": random((8, 64)), "w": filters((8, 64), np.float32)})


def test_a_gradient_that_is_slightly_off_is_noticed(dtype):
    def steeper(x, kind):
        return x + (x - x.detach()) * 2 * TOLERANCES[dtype]

    with pytest.raises(AssertionError, match="gradient of x"):
        check(dnn.activation, steeper, {"x": random(100, dtype)}, kind="identity")


def test_a_write_between_the_elements_is_noticed():
    placed = Placed(sliced(random(4)), "cpu")
    np.lib.stride_tricks.as_strided(placed.array, (2,), (4,))[1] = 0
    assert not placed.is_unchanged
    with pytest.raises(AssertionError, match="outside the array"):
        placed.read()
