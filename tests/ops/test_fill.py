import numpy as np
import pytest

import anydnn as dnn
from tests.samples import FORMS, Placed, assert_equal, on, random


@pytest.mark.parametrize("form", FORMS)
def test_any_value_and_form(form, dtype, device):
    out = Placed(form(random((3, 8, 5), dtype)), device)
    for value in (0.1, np.nan, -np.inf, -3, np.float16(2)):
        assert dnn.fill(out.array, value) is out.array
        assert_equal(out.read(), np.full((3, 8, 5), value, np.float64).astype(dtype))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32, np.int64, np.uint64])
def test_integers_are_exact_or_refused(dtype, device):
    out, limits = Placed(np.ones(48, dtype), device), np.iinfo(dtype)
    for value in (limits.min, limits.max, 7.0):
        dnn.fill(out.array, value)
        assert out.read().tolist() == [value] * 48
    for value in (limits.min - 1, limits.max + 1, 0.5, np.nan, np.inf):
        with pytest.raises(dnn.ArgumentError, match=f"one that {limits.dtype} can hold"):
            dnn.fill(out.array, value)
    assert out.read().tolist() == [7] * 48


def test_masks_scalars_and_empty_arrays(device):
    assert_equal(dnn.fill(on(device, np.zeros(3, bool)), True), [1, 1, 1])
    assert_equal(dnn.fill(on(device, np.zeros(())), 2), 2)
    assert dnn.fill(on(device, np.zeros((0, 3))), 2).shape == (0, 3)


def test_a_new_value_needs_no_new_plan(device):
    out = on(device, [0, 0])
    run = dnn.plan(dnn.fill, out, 1)
    size = dnn.cache.info().size
    assert_equal(out, [0, 0])
    assert_equal(run(out, 0.5), [0.5, 0.5])
    assert_equal(dnn.fill(out, 2.5), [2.5, 2.5])
    assert dnn.cache.info().size == size


def test_capture(device):
    out = on(device, [0, 0])
    step = dnn.capture(lambda: dnn.fill(out, 4))
    dnn.fill(out, 1)
    step()
    assert_equal(out, [4, 4])


def test_bad_arguments():
    for value in ("1", None, 1j, [1.0]):
        with pytest.raises(dnn.DTypeError, match=r"fill: value must be a (real )?number"):
            dnn.fill(np.zeros(2), value)
    with pytest.raises(dnn.DTypeError, match="out must hold numbers"):
        dnn.fill(np.zeros(2, "V4"), 1)
    with pytest.raises(dnn.ArgumentError, match="share memory"):
        dnn.fill(np.broadcast_to(np.zeros(1), (2,)), 1)
    with pytest.raises(dnn.ArgumentError, match="no gradient"):
        dnn.vjp(dnn.fill, np.zeros(2), 1)
