import numpy as np
import pytest
from hypothesis import given

import anydnn as dnn
from tests import formulas
from tests.cases import draws, examples, extents
from tests.reference import check, torch
from tests.samples import assert_equal, channels_last, on, random, row_major

F = torch.nn.functional


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
@pytest.mark.brief_without("bfloat16")
@examples(20)
@given(draw=draws())
def test_any_geometry_and_form(name, dtype, draw):
    rank = draw.one_of(1, 2, 2, 3)
    window, dilation = draw.each(rank, 1, 2, 3, 3, 4), (1,) * rank
    geometry = {"stride": draw.one_of(None, draw.each(rank, 1, 2, 3))}
    geometry["ceil_mode"] = draw.one_of(False, True)
    if name == "max_pool":
        dilation = geometry["dilation"] = draw.each(rank, 1, 1, 2)
    else:
        geometry["count_padding"] = draw.one_of(False, True)
    reach = extents(window, dilation)
    geometry["padding"] = draw.padding([n - 1 for n in reach], "same", "valid")
    shape = (draw.between(1, 3), draw.one_of(1, 3, 8, 20), *draw.spatial(reach))
    arrays, keywords = draw.placed({"x": random(shape, dtype)})
    op, formula = getattr(dnn, name), getattr(formulas, name)
    check(op, formula, arrays, window=window, **geometry, **keywords)


@pytest.mark.parametrize("form", [row_major, channels_last])
@pytest.mark.parametrize(
    ("window", "stride", "padding", "ceil_mode"),
    [(3, 2, 1, False), (2, 2, 0, False), (3, 2, 1, True), ((18, 24), 1, 0, False)],
    ids=["resnet", "halving", "ceil", "global"],
)
@pytest.mark.brief_without("bfloat16")
def test_usual_pools_are_pytorchs(window, stride, padding, ceil_mode, form, dtype):
    def largest(x, window, **keywords):
        return F.max_pool2d(x, window, **keywords)

    def mean(x, window, count_padding, **keywords):
        return F.avg_pool2d(x, window, count_include_pad=count_padding, **keywords)

    arrays = {"x": form(random((2, 32, 18, 24), dtype))}
    keywords = {"window": window, "stride": stride, "padding": padding, "ceil_mode": ceil_mode}
    check(dnn.max_pool, largest, arrays, **keywords)
    check(dnn.avg_pool, mean, arrays, count_padding=ceil_mode, **keywords)


@pytest.mark.parametrize("form", [row_major, channels_last])
@pytest.mark.parametrize("window", [3, (18, 20)], ids=str)
def test_the_gradient_goes_to_the_first_of_equal_values(window, form):
    x = form(random((2, 8, 20, 20)).round().clip(-1, 1))
    check(dnn.max_pool, formulas.max_pool, {"x": x}, window=window, stride=1, padding=1)


def test_nan_and_infinities_take_the_gradient_as_in_pytorch():
    x = random((2, 3, 8, 8))
    x[x > 1.2], x[x < -1.5], x[abs(x) < 0.1] = np.nan, -np.inf, np.inf
    x[0, 0] = -np.inf
    check(dnn.max_pool, formulas.max_pool, {"x": x}, window=3, stride=2)


def test_a_window_that_misses_the_input_gives_minus_infinity(device):
    y, backward = dnn.vjp(dnn.max_pool, on(device, [[[5]]]), 2, padding=1, dilation=2)
    assert_equal(y, [[[-np.inf]]])
    assert_equal(backward(on(device, [[[1]]]))["x"], [[[0]]])
