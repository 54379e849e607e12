import tracemalloc

import numpy as np
import pytest
from hypothesis import given

import anydnn as dnn
from anydnn.arrays.dtypes import BFLOAT16, FLOAT16
from anydnn.engines.numpy import tiles
from tests.cases import draws, examples
from tests.reference import check, torch
from tests.samples import assert_close, assert_equal, on, random, row_major, values
from tools import op_table


def reference(a, b):
    return torch.matmul(a, b)


def operands(a, b, dtype=np.float32):
    return {"a": random(a, dtype), "b": random(b, dtype, max(a[-1], 1) ** -0.5)}


def by_columns(x):
    return row_major(x.mT).mT if x.ndim > 1 else x


def heads_last(x):
    """As attention's heads lie, so that the two batch axes do not merge."""
    return row_major(x.swapaxes(1, 2)).swapaxes(1, 2)


@examples(24)
@given(draw=draws())
def test_any_batch_axes_and_form(dtype, draw):
    batch = draw.each(draw.between(0, 3), 2, 3)
    rows, terms, columns = draw.each(3, 1, 5, 8, 24)

    def shape(*matrix):
        own = [draw.one_of(n, n, 1) for n in batch][draw.one_of(0, 0, 1) :]
        return draw.one_of((terms,), *[(*own, *matrix)] * 5)

    arrays = operands(shape(rows, terms), shape(terms, columns), dtype)
    arrays, keywords = draw.placed(arrays, has_layout=False, has_blend=False)
    check(dnn.matmul, reference, arrays, **keywords)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((8,), (8,)),
        ((8,), (8, 5)),
        ((5, 8), (8,)),
        ((8,), (3, 8, 5)),
        ((3, 5, 8), (8,)),
        ((3, 1, 8), (3, 8, 1)),
        ((3, 5, 1), (3, 1, 4)),
        ((1, 1, 5, 8), (3, 8, 4)),
        ((2, 1, 5, 8), (3, 8, 4)),
        ((2, 3, 2, 5, 8), (2, 3, 1, 8, 4)),
        ((17, 1, 2, 3), (19, 3, 2)),
    ],
    ids=str,
)
def test_vectors_and_broadcast_batches(a, b):
    check(dnn.matmul, reference, operands(a, b))


@pytest.mark.parametrize("form", [row_major, by_columns])
@pytest.mark.parametrize("right", [row_major, by_columns])
@pytest.mark.parametrize("left", [row_major, by_columns])
@pytest.mark.parametrize("batches", [((), ()), ((3,), ()), ((), (3,)), ((3,), (3,))], ids=str)
def test_transposed_views(batches, left, right, form):
    a, b = operands((*batches[0], 8, 16), (*batches[1], 16, 24)).values()
    check(dnn.matmul, reference, {"a": left(a), "b": right(b)}, form=form)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((0,), (0,)),
        ((3, 0), (0, 4)),
        ((2, 3, 0), (2, 0, 4)),
        ((2, 0, 3), (2, 3, 4)),
        ((3, 4), (2, 4, 0)),
        ((0, 3, 4), (4, 2)),
        ((3, 4), (0, 4, 2)),
        ((2, 1, 3, 4), (0, 4, 2)),
    ],
    ids=str,
)
def test_a_sum_of_nothing_is_zero(a, b):
    check(dnn.matmul, reference, operands(a, b))


@pytest.mark.parametrize("element", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("shapes", [((2, 8), (2, 8)), ((2, 1, 8), (3, 8)), ((8,), (3, 8))], ids=str)
def test_gradients_are_blended_in_float32(shapes, element, anywhere):
    """Their terms are past the end of float16, and the old values are lost in bfloat16."""
    a, b = (np.full((*shape, 8), 256, element) for shape in shapes)
    with dnn.options(engine=None):
        y, exact = dnn.vjp(dnn.matmul, values(a), values(b))
    dy = np.full(y.shape, 512, element)
    _, backward = dnn.vjp(dnn.matmul, *on(anywhere, a, b))
    sums = {name: on(anywhere, np.ones(x.shape, np.float32)) for name, x in (("a", a), ("b", b))}
    backward(on(anywhere, dy), out=sums, alpha=0.5, beta=3)
    scaled = backward(on(anywhere, dy), alpha=2.0**-12)
    for name, expected in exact(values(dy)).items():
        assert_equal(sums[name], expected / 2 + 3)
        assert_equal(scaled[name], expected / 2**12)


@pytest.mark.parametrize("element", [FLOAT16, BFLOAT16], ids=str)
def test_16_bit_data_is_summed_in_float32(element, anywhere):
    a, b = np.ones((2, 8, 8192), element), np.ones((2, 8192, 8), element)
    assert_equal(dnn.matmul(*on(anywhere, a, b)), np.full((2, 8, 8), 8192))


def test_float32_keeps_every_bit(anywhere):
    a, identities = random((3, 64, 64)), np.tile(np.eye(64, dtype=np.float32), (3, 1, 1))
    assert_equal(dnn.matmul(*on(anywhere, a, identities)), a)


def test_a_nan_reaches_its_row_alone(anywhere):
    a, b = operands((2, 8, 8), (2, 8, 8)).values()
    a[1, 2, 3], b[1, 3] = np.nan, 0
    assert_close(dnn.matmul(*on(anywhere, a, b)), values(a) @ values(b))


def test_a_batch_longer_than_one_launch_takes(device):
    a, b = operands((70_001, 2, 3), (70_001, 3, 2)).values()
    assert_close(dnn.matmul(*on(device, a, b)), values(a) @ values(b))


def test_batches_run_on_cublas(dtype, gpu):
    a, b = operands((2, 3, 40, 72), (2, 3, 72, 24), dtype).values()
    for left, right, route in [
        (a, by_columns(b), "cudnn:cublas_bare"),
        (a, b[:, :1], "cudnn:cublas_bare"),
        (heads_last(a), b, "cudnn:cublas_bare+packed"),
        (a[..., ::-1], b, "cudnn:cublas_bare+packed"),
    ]:
        assert dnn.plan(dnn.matmul, *on(gpu, left, right)).engine == route
        check(dnn.matmul, reference, {"a": left, "b": right}, on=[(gpu, "cudnn")])


@pytest.mark.cpu
@pytest.mark.usefixtures("cudnn_library")
@pytest.mark.parametrize(
    ("a", "b", "passes"),
    [
        ((4, 32, 16), (16, 8), ["ConvBackwardData", "Conv", "ConvBackwardFilter"]),
        ((32, 16), (4, 16, 8), ["Conv", "ConvBackwardFilter", "Conv"]),
        ((4, 32, 16), (4, 16, 8), ["Matmul"] * 3),
    ],
)
def test_a_single_matrix_gets_the_engines_of_convolutions(a, b, passes):
    arrays = [op_table.placeholder(shape, FLOAT16, op_table.h100()) for shape in (a, b)]
    traces = op_table.traces((dnn.matmul, arrays, {}))
    stated = [problem for trace in traces for problem, _, is_main, _ in trace.tasks if is_main]
    assert [type(problem).__name__ for problem in stated] == passes


@pytest.mark.cpu
def test_tiles_add_up_to_the_whole(dtype, monkeypatch):
    monkeypatch.setattr(tiles, "TILE", 4)
    arrays = operands((2, 1, 9, 31), (3, 31, 11), dtype)
    check(dnn.matmul, reference, arrays | {"a": arrays["a"][..., ::-1]}, on=[("cpu", "numpy")])


@pytest.mark.cpu
def test_a_long_sum_does_not_drift():
    a = np.full((2, 1, 1 << 21), 0.1, np.float32)
    assert_close(dnn.matmul(a, a.mT), values(a) @ values(a).mT)


@pytest.mark.cpu
def test_the_cpu_widens_a_tile_at_a_time():
    a = np.ones((64, 256, 256), BFLOAT16)
    out = dnn.matmul(a, a)
    tracemalloc.start()
    dnn.matmul(a, a, out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < a.nbytes


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        ((), (3,), "each needs at least one axis"),
        ((3,), (), "each needs at least one axis"),
        ((2, 3), (4,), "b's only axis"),
        ((2, 3), (2, 3), "b's second to last axis"),
        ((2, 1), (3, 2), "b's second to last axis"),
        ((2, 4, 3), (5, 3, 4), "batch axes do not broadcast"),
    ],
)
def test_shapes_that_do_not_fit_are_named(a, b, words):
    with pytest.raises(dnn.ArgumentError, match=words) as caught:
        dnn.matmul(np.ones(a), np.ones(b))
    assert str(caught.value).startswith(f"matmul: a has shape {a} and b has {b}")


def test_two_dtypes_and_an_out_that_is_an_input_are_refused():
    a = np.ones((2, 3, 3))
    with pytest.raises(dnn.DTypeError, match="matmul: b has dtype float32 but a has float64"):
        dnn.matmul(a, a.astype(np.float32))
    with pytest.raises(dnn.ArgumentError, match=r"matmul: .*\bout\b"):
        dnn.matmul(a, a.copy(), out=a)
