"""Arguments as users write them give what the plainest spelling gives."""

import numpy as np
import pytest

import anydnn as dnn
from tests.samples import assert_equal, random

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("name", "plain", "others"),
    [
        ("stride", 2, [(2, 2), [2, 2], np.int64(2), np.uint8(2), np.array(2), torch.tensor(2)]),
        ("stride", (1, 2), [np.array([1, 2]), torch.Size([1, 2]), range(1, 3), (np.int32(1), 2)]),
        ("padding", 1, ["same", np.str_("same"), [1, (1, 1)], [[1, 1]] * 2, np.ones((2, 2), int)]),
        ("padding", 0, ["valid", (0, 0)]),
        ("padding", 2, ["full"]),
        ("dilation", (2, 1), [[2, 1], torch.tensor([2, 1])]),
        ("groups", 1, [np.int16(1)]),
        ("flip", True, [1, np.True_]),
        ("activation", None, ["identity"]),
        ("alpha", 2, [2.0, np.float32(2), np.float16(2), np.int64(2)]),
    ],
)
def test_keywords_of_conv(name, plain, others):
    x, w = random((2, 3, 7, 8)), random((4, 3, 3, 3))
    expected = dnn.conv(x, w, **{name: plain})
    for value in others:
        assert_equal(dnn.conv(x, w, **{name: value}), expected)
        assert_equal(dnn.plan(dnn.conv, x, w, **{name: value})(x, w), expected)
        assert_equal(dnn.vjp(dnn.conv, x, w, **{name: value})[0], expected)


@pytest.mark.parametrize("spell", [list, np.array, torch.Size])
def test_shapes_windows_and_axes(spell):
    x, w = random((2, 3, 4, 6)), random((3, 3, 1, 1))
    assert_equal(
        dnn.conv_backward_data(x, w, spell(x.shape)), dnn.conv_backward_data(x, w, x.shape)
    )
    assert_equal(dnn.avg_pool(x, spell([4, 6])), dnn.avg_pool(x, (4, 6)))
    assert_equal(dnn.softmax(x, spell([3, 1])), dnn.softmax(x, (-3, -1)))


def test_a_list_that_changes_between_calls():
    x, window = random((1, 1, 6)), [2]
    run = dnn.plan(dnn.max_pool, x, window)
    window[0] = 3
    assert dnn.max_pool(x, window).shape == (1, 1, 2)
    assert run(x).shape == run(x[..., ::-1]).shape == (1, 1, 3)
