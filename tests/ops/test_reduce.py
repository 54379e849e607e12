import ml_dtypes
import numpy as np
import pytest
from hypothesis import given

import anydnn as dnn
from tests.cases import draws, examples
from tests.reference import check, torch
from tests.samples import DTYPES, assert_close, assert_equal, channels_last, on, random


def _prod(x, axes, keepdim):
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x if keepdim else x.squeeze(axes)


REFERENCES = {
    "sum": torch.sum,
    "mean": torch.mean,
    "min": torch.amin,
    "max": torch.amax,
    "prod": _prod,
    "max_abs": lambda x, *rest: x.abs().amax(*rest),
    "norm1": lambda x, *rest: torch.linalg.vector_norm(x, 1, *rest),
    "norm2": lambda x, *rest: torch.linalg.vector_norm(x, 2, *rest),
}
each = pytest.mark.parametrize("kind", REFERENCES)


def reference(x, kind, axis=None, keepdims=False):
    axes = range(x.ndim) if axis is None else np.atleast_1d(axis).tolist()
    return REFERENCES[kind](x, tuple(axes), keepdims)


def sample(kind, shape, dtype=np.float32):
    """A product's factors are 1 or -1 but for some tens, so that it keeps its size and digits."""
    x = random(shape)
    if kind == "prod":
        x = np.sign(x) * np.exp(random(shape, scale=0.2) * (abs(x) < 50 / x.size))
    return x.astype(dtype)


@each
@examples(5)
@given(draw=draws())
def test_any_axes_and_form(kind, draw):
    rank = draw.between(1, 4)
    shape = draw.each(rank, 1, 2, 3, 8, (300, 72, 17, 5)[rank - 1])
    several = tuple({draw.between(0, rank - 1) for _ in range(3)})
    axis = draw.one_of(None, draw.between(-rank, rank - 1), several)
    arrays = {"x": sample(kind, shape, draw.one_of(*DTYPES))}
    arrays, keywords = draw.placed(arrays, has_layout=False, has_blend=False)
    keepdims = draw.one_of(False, True)
    check(dnn.reduce, reference, arrays, kind=kind, axis=axis, keepdims=keepdims, **keywords)


@each
@pytest.mark.parametrize(("shape", "axis"), [((300_001,), None), ((40_000, 8), 0)])
def test_few_results_of_many_terms(kind, shape, axis):
    def exact(x, kind, axis):
        """PyTorch's own norm drifts with this many terms, and its sum does not."""
        return x.square().sum(axis).sqrt() if kind == "norm2" else reference(x, kind, axis)

    check(dnn.reduce, exact, {"x": sample(kind, shape, np.float64)}, kind=kind, axis=axis)


@each
def test_ties_and_zeros_in_each_dtype(kind, dtype):
    rows = [[2, 0, 3, -3], [0, 2, 0, 2], [0, 0, 0, 0], [-1, -1, -1, 4], [1, 2, 3, 0.5]]
    check(dnn.reduce, reference, {"x": np.array(rows, dtype)}, kind=kind, axis=1)


@each
def test_nan_and_infinities_are_as_in_pytorch(kind):
    x = np.array([[1, np.nan, 2, 3], [np.inf, 1, 2, 3], [-np.inf] * 4, [1, 2, 3, 4]], np.float32)
    check(dnn.reduce, reference, {"x": x}, kind=kind, axis=1, wrt=() if kind == "norm1" else None)


@each
def test_an_array_with_no_axes(kind):
    check(dnn.reduce, reference, {"x": np.array(-2, np.float32)}, kind=kind)


@each
def test_empty_axes(kind, device):
    x = on(device, np.empty((0, 3), np.float32))
    assert dnn.reduce(x, kind, axis=1).shape == (0,)
    if kind in ("min", "max", "max_abs"):
        with pytest.raises(dnn.ArgumentError, match=f"no {kind} of no elements"):
            dnn.reduce(x, kind, axis=0)
    else:
        check(dnn.reduce, reference, {"x": np.empty((0, 3), np.float32)}, kind=kind, axis=0)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(np.float16, 2.0**12), (ml_dtypes.bfloat16, 2.0**100), (np.float32, 2.0**-100)],
)
def test_the_squares_in_a_norm_may_be_out_of_range(dtype, scale, device):
    assert_equal(dnn.reduce(on(device, [3 * scale, 4 * scale], dtype=dtype), "norm2"), 5 * scale)


def test_a_norm_too_large_for_float16_still_has_its_gradient(device):
    y, backward = dnn.vjp(dnn.reduce, on(device, [60_000] * 4, dtype=np.float16), "norm2")
    assert_equal(y, np.inf)
    assert_equal(backward()["x"], [0.5] * 4)


def test_more_terms_and_ties_than_float16_can_count(device):
    x = on(device, np.ones(1 << 17, np.float16))
    assert_equal(dnn.reduce(x, "mean"), 1)
    _, backward = dnn.vjp(dnn.reduce, x, "max")
    assert_equal(backward(1 << 17)["x"], np.ones(1 << 17))


def test_no_workspace_is_needed(device):
    x = random(300_000)
    with dnn.options(workspace_limit=0):
        assert_close(dnn.reduce(on(device, x), "norm2"), np.linalg.norm(x.astype(np.float64)))


def test_the_result_keeps_the_memory_order():
    assert dnn.reduce(channels_last(random((2, 3, 4, 5))), "sum", axis=2).strides == (60, 4, 12)


def test_plan_and_capture(device):
    x, other = on(device, [[0, 0]], [[3, -4]])
    assert_equal(dnn.plan(dnn.reduce, x, "norm1", axis=1)(other), [7])
    step = dnn.capture(lambda x: dnn.vjp(dnn.reduce, x, "max_abs")[1]()["x"], x)
    assert_equal(step(other), [[0, -1]])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"kind": "avg"}, "kind must be one of 'sum', 'mean'"),
        ({"axis": 2}, r"axis must lie in \[-2, 2\)"),
        ({"axis": (0, -2)}, "each once"),
        ({"axis": ()}, "one axis or more"),
        ({"keepdims": "no"}, "keepdims must be True or False"),
    ],
)
def test_bad_arguments(keywords, message):
    with pytest.raises(dnn.ArgumentError, match=message):
        dnn.reduce(random((2, 3)), **{"kind": "sum"} | keywords)


@pytest.mark.cpu
def test_a_long_column_of_equal_float64_values_does_not_drift():
    row = 1 + abs(random((1, 6), np.float64))
    assert_close(dnn.reduce(np.repeat(row, 20_000, axis=0), "mean", axis=0), row[0])
