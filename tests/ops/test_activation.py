import numpy as np
import pytest
from hypothesis import given

import anydnn as dnn
from tests import formulas
from tests.cases import KINDS, draws, examples
from tests.reference import check, torch
from tests.samples import FORMS, TOLERANCES, Placed, assert_close, on, random, values


def _expected(x, kind):
    return formulas.activation(torch.tensor(values(x)), kind).numpy()


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_with_its_default_and_another_coefficient(kind, dtype):
    x = random((3, 347), dtype, 3)
    x[0, :5] = 0, 6, 0.75, -3, 3  # on a kink, the slope is PyTorch's
    for coef in {None, KINDS[kind]}:
        check(dnn.activation, formulas.activation, {"x": x}, kind=kind, coef=coef)


@examples(10)
@given(draw=draws())
def test_any_shape_and_form(dtype, draw):
    shape = draw.each(draw.between(0, 6), 1, 2, 3, 8)
    arrays, keywords = draw.placed({"x": random(shape, dtype)}, has_layout=False)
    check(dnn.activation, formulas.activation, arrays, kind=draw.one_of(*KINDS), **keywords)


@pytest.mark.parametrize("kind", KINDS)
def test_large_inputs_do_not_overflow_and_nan_stays(kind, device, dtype):
    x = np.array([-6e4, -1e3, -100, -30, 30, 100, 1e3, 6e4, np.nan]).astype(dtype)
    y, backward = dnn.vjp(dnn.activation, on(device, x), kind)
    bound = TOLERANCES[dtype]
    np.testing.assert_allclose(values(y), _expected(x, kind), rtol=bound, atol=bound)
    assert np.isfinite(values(backward(on(device, np.ones_like(x)))["x"])[:-1]).all()


@pytest.mark.parametrize(
    ("kind", "x"),
    [("elu", -1e-6), ("tanh", 1e-6), ("softplus", -30), ("sigmoid", -30), ("mish", -30)],
)
def test_small_results_keep_their_digits(kind, x, device):
    x = np.array([x], np.float32)
    assert_close(dnn.activation(on(device, x), kind), _expected(x, kind))


@pytest.mark.parametrize("kind", ["hardsigmoid", "hardswish"])
def test_the_numbers_next_to_a_kink_get_the_slope_of_their_side(kind):
    kinks = np.repeat(np.float32([-3, 3]), 16)
    x = np.r_[np.nextafter(kinks, 0 * kinks), kinks, np.nextafter(kinks, 2 * kinks)]
    check(dnn.activation, formulas.activation, {"x": x}, kind=kind)


@pytest.mark.parametrize("kind", ["silu", "relu6", "hardswish"])
def test_a_name_that_fixes_its_coefficient_refuses_another(kind):
    with pytest.raises(dnn.ArgumentError, match=f"coef is for .* with '{kind}'"):
        dnn.activation(np.ones(2), kind, coef=2)


@pytest.mark.parametrize("form", FORMS)
def test_in_place(form, device):
    x = random((2, 3, 4, 8))
    placed = Placed(form(x), device)
    assert dnn.activation(placed.array, "tanh", out=placed.array, alpha=2, beta=1) is placed.array
    assert_close(placed.read(), 2 * np.tanh(values(x)) + x)
