"""A pointwise pass and the sum of its result run as one kernel."""

import numpy as np
import pytest

import anydnn as dnn
from anydnn.problems.reduce import ApplyAndSum
from tests import formulas
from tests.captures import prepared
from tests.cases import filters
from tests.reference import check
from tests.samples import assert_close, random


def _doubled_and_summed(x, axis):
    return dnn.multiply(x, 2, out=x).sum(axis)


def _joins(step):
    return sum(isinstance(s.problem, ApplyAndSum) for s in prepared(step).replay.schedule.steps)


@pytest.mark.parametrize("outputs", [7, 520])
def test_a_bias_gradient_behind_an_activation(outputs, dtype, gpu):
    arrays = {"x": random((3, 411, 16), dtype), "w": filters((outputs, 16), dtype)}
    arrays["bias"] = random(outputs, dtype)
    check(dnn.dense, formulas.dense, arrays, activation="gelu", on=[(gpu, None)])


@pytest.mark.parametrize("axis", [0, 1, (0, 2), None])
def test_terms_that_are_written_in_place(axis, gpu):
    x = random((37, 19, 72))
    array = dnn.to_device(x, gpu)
    step = dnn.capture(lambda: _doubled_and_summed(array, axis))
    assert_close(dnn.to_numpy(step()), 2 * x.astype(float).sum(axis), dtype=np.float32)
    assert (dnn.to_numpy(array) == 2 * x).all()
    assert _joins(step) == 1


def test_a_sum_that_overflows_on_its_way(gpu):
    x = np.repeat(np.float32([2.0**126, -(2.0**126), 0]), 16)[:, None] * np.ones(4096, np.float32)
    x[-1, :2] = 2.0**120, np.nan

    def summed(array):
        terms = array * 1.5
        return terms.sum(0), terms.max(0)

    step = dnn.capture(summed)
    np.testing.assert_array_equal(
        dnn.to_numpy(step(dnn.to_device(x, gpu))[0]), 1.5 * x.astype(float).sum(0)
    )
    assert _joins(step) == 1
