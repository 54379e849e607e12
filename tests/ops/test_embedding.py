import numpy as np
import pytest
from hypothesis import given

import anydnn as dnn
from tests.cases import draws, examples
from tests.reference import check, torch
from tests.samples import DTYPES, assert_close, assert_equal, on, random, values


def embedding(indices, w):
    return torch.nn.functional.embedding(indices.long(), w)


def picks(shape, rows, dtype=np.int64):
    return np.asarray(np.random.default_rng(0).integers(0, rows, shape, dtype))


def words(count, rows):
    """As in a text: a few are very common, and most are rare."""
    return np.random.default_rng(0).zipf(1.3, count) * 7919 % rows


def gradient(device, indices, dy, rows, **blend):
    indices, dy, w = on(device, indices, dy, np.zeros((rows, dy.shape[-1]), dy.dtype))
    return dnn.vjp(dnn.embedding, indices, w)[1](dy, **blend)["w"]


@examples(30)
@given(draw=draws())
def test_any_shape_and_form(draw):
    dtype = draw.one_of(*DTYPES)
    rows, kind = draw.one_of(1, 5, 200), draw.one_of(np.int64, np.int64, np.int32, np.uint8)
    indices = picks(draw.each(draw.between(0, 2), 1, 4, 45), rows, kind)
    w = random((rows, draw.one_of(1, 7, 40)), dtype)
    arrays, keywords = draw.placed({"indices": indices, "w": w}, False, False)
    check(dnn.embedding, embedding, arrays, **keywords)


@pytest.mark.parametrize("rows", [1, 255, 256, 70_000])
def test_many_repeats(rows):
    check(dnn.embedding, embedding, {"indices": words(20_000, rows), "w": random((rows, 4))})


@pytest.mark.parametrize(("count", "beta"), [(1, 0), (900, 0.5), (4096, 0), (4097, 0)])
def test_few_indices_into_a_long_table(count, beta, device):
    indices, dy, old = words(count, 70_000), random((count, 4)), random((70_000, 4))
    expected = beta * values(old)
    np.add.at(expected, indices, 2 * values(dy))
    dw = gradient(device, indices, dy, 70_000, out={"w": on(device, old)}, alpha=2, beta=beta)
    assert_close(dw, expected)


def test_an_index_out_of_range_leaves_a_long_table_without_a_gradient(gpu):
    dw = gradient(gpu, np.array([-1, 7, 50_000, 7]), np.ones((4, 1), np.float32), 50_000)
    assert_equal(dw, 2 * (np.arange(50_000) == 7)[:, None])


def test_a_16_bit_sum_does_not_stall(device):
    dw = gradient(device, np.ones(4096, np.int32), np.ones((4096, 8), np.float16), 2)
    assert_equal(dw, [[0] * 8, [4096] * 8])


@pytest.mark.parametrize("limit", [None, 0])
def test_the_gradient_blends_and_repeats_its_bits(device, limit):
    indices, dy, old = words(3000, 50), random((3000, 132)), random((50, 132))
    expected = 0.5 * values(old)
    np.add.at(expected, indices, 2 * values(dy))
    with dnn.options(workspace_limit=limit):
        first, *others = (
            gradient(device, indices, dy, 50, out={"w": on(device, old)}, alpha=2, beta=0.5)
            for _ in range(3)
        )
    assert_close(first, expected)
    for other in others:
        assert_equal(other, values(first))


@pytest.mark.parametrize("index", [3, -1, 1 << 32])
def test_an_index_out_of_range_is_refused_on_the_cpu(index):
    with pytest.raises(dnn.ArgumentError, match=rf"indices must lie in \[0, 3\).*got {index} at"):
        dnn.embedding(np.array([0, index]), random((3, 2)))


@pytest.mark.parametrize("repeats", [1, 100])
def test_an_index_out_of_range_gives_nan_on_a_gpu_and_no_gradient(gpu, repeats):
    indices = np.tile([1, 2, -1, 1 << 32, -(1 << 63)], repeats)
    y = dnn.embedding(*on(gpu, indices, [[1, 2], [3, 4]]))
    assert_equal(y, np.tile([[3, 4], *[[np.nan] * 2] * 4], (repeats, 1)))
    assert_equal(gradient(gpu, indices, np.ones(y.shape), 2), [[0, 0], [repeats] * 2])


def test_no_indices_give_a_gradient_of_zeros(device):
    assert_equal(gradient(device, picks((2, 0), 3), random((2, 0, 4)), 3), np.zeros((3, 4)))


def test_plans_and_graphs_see_new_indices(device):
    w, dy, first, second = on(device, [[1], [2]], [[10], [20]], *np.array([[0, 1], [1, 1]]))
    assert_equal(dnn.plan(dnn.embedding, first, w)(second, w), [[2], [2]])
    step = dnn.capture(lambda indices: dnn.vjp(dnn.embedding, indices, w)[1](dy)["w"], first)
    assert_equal(step(second), [[0], [30]])


@pytest.mark.parametrize(
    ("indices", "w", "error", "words"),
    [
        (random(2), random((3, 2)), dnn.DTypeError, "indices has dtype float32"),
        (picks(2, 3), picks((3, 2), 3), dnn.DTypeError, "w has dtype int64"),
        (picks(2, 3), random(3), dnn.ArgumentError, r"w must have shape \(rows, features\)"),
        (picks(2, 3), random((0, 2)), dnn.ArgumentError, "w has shape .* no row"),
    ],
)
def test_bad_arguments_are_named(indices, w, error, words):
    with pytest.raises(error, match=f"embedding: {words}"):
        dnn.embedding(indices, w)
