import numpy as np
import pytest
from hypothesis import given, settings

import anydnn as dnn
from tests.cases import draws
from tests.samples import FORMS, Placed, assert_equal, channels_last, on, random, values


@settings(max_examples=3)
@given(draw=draws())
def test_any_axis_and_form(dtype, device, draw):
    rank = draw.between(1, 4)
    shape, axis = list(draw.each(rank, 1, 3, 8, 20)), draw.between(-rank, rank - 1)
    parts = []
    for size in draw.each(draw.between(1, 3), 0, 1, 5, 16):
        shape[axis] = size
        parts.append(draw.one_of(*FORMS)(random(shape, dtype)))
    arrays = [on(device, part) for part in parts]
    expected = np.concatenate([values(part) for part in parts], axis)
    y, backward = dnn.vjp(dnn.concat, arrays, axis)
    assert_equal(y, expected)

    out = Placed(draw.one_of(*FORMS)(np.full(expected.shape, np.nan, dtype)), device)
    assert dnn.concat(tuple(arrays), axis, out=out.array) is out.array
    assert_equal(out.read(), expected)

    gradients = backward(out.array)["arrays"]
    assert type(gradients) is list
    for gradient, part in zip(gradients, parts, strict=True):
        assert_equal(gradient, values(part))


def test_gradients_blend_into_a_list(device):
    a, b, dy, da, db = on(device, [[0]], [[0, 0]], [[1, 2, 3]], [[10]], [[20, 30]])
    dnn.vjp(dnn.concat, [a, b])[1](dy, out={"arrays": [da, db]}, alpha=2, beta=1)
    assert_equal(da, [[12]])
    assert_equal(db, [[24, 36]])


def test_integers_stay_exact(device):
    labels = on(device, [2**62 + 1, -1], dtype=np.int64)
    assert dnn.to_numpy(dnn.concat([labels, labels], 0)).tolist() == [2**62 + 1, -1] * 2


def test_channels_stay_last():
    parts = [random((2, 1, 4, 5)), channels_last(random((2, 3, 4, 5)))]
    assert dnn.concat(parts).strides == (320, 4, 80, 16)


def test_plan_and_capture(device):
    a, b = on(device, [[1]], [[2]])
    assert_equal(dnn.plan(dnn.concat, [a, b])([b, a]), [[2, 1]])
    assert_equal(dnn.capture(dnn.concat, [a, b])([b, a]), [[2, 1]])


def test_bad_arguments():
    x = random((2, 3))
    with pytest.raises(dnn.ArgumentError, match="one array or more"):
        dnn.concat([], out=x)
    with pytest.raises(dnn.DTypeError, match="arrays must be a list or tuple"):
        dnn.concat(x)
    with pytest.raises(dnn.DTypeError, match=r"arrays\[1\] has dtype float64"):
        dnn.concat([x, x.astype(np.float64)])
    for other in (x.T, x[0]):
        with pytest.raises(dnn.ArgumentError, match=r"arrays\[1\] has shape .* only on axis 1"):
            dnn.concat([x, other])
    with pytest.raises(dnn.ArgumentError, match=r"axis must lie in \[-1, 1\)"):
        dnn.concat([x[0], x[1]])
    with pytest.raises(dnn.ArgumentError, match=r"out overlaps arrays\[0\]"):
        dnn.concat([x[:, 1:], random((2, 1))], out=x)
