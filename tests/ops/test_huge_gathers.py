"""The ops that compute where to read, on an array of over 2**31 elements."""

import numpy as np
import pytest

import anydnn as dnn
from anydnn.cuda.device import parse
from tests.samples import assert_close, assert_equal, on

ROWS, COLUMNS = 66_000, 32_768


@pytest.fixture
def table(gpu):
    """Zeros, but for ones in the last row."""
    if parse(gpu).memory < 32 << 30:
        pytest.skip("needs a GPU with 32 GiB")
    column = np.zeros((ROWS, 1), np.float16)
    column[-1] = 1
    return dnn.add(*on(gpu, column, np.zeros(COLUMNS, np.float16)))


def test_cross_entropy(gpu, table):
    dnn.fill(table[-1, -1:], 20)
    labels, dy = on(gpu, np.full(ROWS, COLUMNS - 1), np.ones(ROWS, np.float16))
    y, backward = dnn.vjp(dnn.cross_entropy, table, labels, reduction="none")
    assert_close(y[-2:], [np.log(COLUMNS), 0])
    assert_close(backward(dy)["logits"][-2:, -1], [-1, 0])


def test_embedding(gpu, table):
    y, backward = dnn.vjp(dnn.embedding, on(gpu, np.full(200, ROWS - 1, np.int32)), table)
    assert_equal(y[-1], np.ones(COLUMNS))
    assert_equal(backward(y)["w"][-2:, -1], [0, 200])


def test_resize(table):
    image = table.reshape((1, 1, ROWS, COLUMNS))
    y, backward = dnn.vjp(dnn.resize, image, 2, mode="linear", align_corners=True)
    assert_equal(y, [[[[0, 0], [1, 1]]]])
    assert_equal(backward(y)["x"][0, 0, -1, -2:], [0, 1])


def test_grid_sample(gpu, table):
    image, grid = table.reshape((1, 1, ROWS, COLUMNS)), on(gpu, np.ones((1, 1, 1, 2), np.float16))
    y, backward = dnn.vjp(dnn.grid_sample, image, grid, align_corners=True, wrt="x")
    assert_equal(y, [[[[1]]]])
    assert_equal(backward(y)["x"][0, 0, -1, -2:], [0, 1])
