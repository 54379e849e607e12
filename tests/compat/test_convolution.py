import numpy as np
import pytest

import anydnn as dnn
from anydnn import settings
from anydnn.compat import cupy_cuda_cudnn as constants
from anydnn.compat import cupy_cudnn as cudnn
from anydnn.compat.cupy_cudnn import _convolution
from tests.compat.oracle import F, assert_result, differentiated
from tests.samples import random

NCHW, NHWC = constants.CUDNN_TENSOR_NCHW, constants.CUDNN_TENSOR_NHWC
USUAL = {"auto_tune": False, "tensor_core": "auto"}
CASES = {
    "1-d": ((2, 3, 12), (4, 3, 3), ((2,), (3,), (2,), 1)),
    "2-d": ((2, 4, 10, 9), (6, 2, 3, 2), ((1, 0), (2, 3), (1, 2), 2)),
    "3-d": ((2, 2, 5, 6, 4), (3, 2, 2, 3, 1), ((0, 1, 2), (2, 1, 1), (1, 1, 1), 1)),
}


def _check(xp, dtype, case, d_layout=NCHW, w_layout=NCHW, **keywords):
    x_shape, w_shape, geometry = CASES[case]
    pad, stride, dilation, groups = geometry
    x, w, b, c = (random(s, dtype) for s in (x_shape, w_shape, w_shape[:1], x_shape[1:2]))
    conv = getattr(F, f"conv{len(pad)}d")
    y, gy, (gx, gw, _) = differentiated(lambda *a: conv(*a, stride, pad, dilation, groups), x, w, b)
    keywords = USUAL | {"d_layout": d_layout, "w_layout": w_layout} | keywords

    def laid(a, layout=d_layout):
        return np.ascontiguousarray(np.moveaxis(a, 1, -1) if layout == NHWC else a)

    def check(expected, run):
        out = xp.full(expected.shape, np.nan, dtype)
        assert run(out) is None
        assert_result(xp, out, expected, dtype)

    with_bias = gx + c.astype(float).reshape(-1, *[1] * len(pad))
    x, w, gy, b, c = map(xp.asarray, (laid(x), laid(w, w_layout), laid(gy), b, c))
    check(laid(y), lambda out: cudnn.convolution_forward(x, w, b, out, *geometry, **keywords))
    keywords["deterministic"] = case == "3-d"
    backward_data, backward_filter = (
        cudnn.convolution_backward_data,
        cudnn.convolution_backward_filter,
    )
    check(laid(gx), lambda out: backward_data(w, gy, None, out, *geometry, **keywords))
    check(laid(with_bias), lambda out: backward_data(w, gy, c, out, *geometry, **keywords))
    check(laid(gw, w_layout), lambda out: backward_filter(x, gy, out, *geometry, **keywords))


@pytest.mark.parametrize("case", CASES)
def test_the_three_passes(xp, dtype, case):
    _check(xp, dtype, case)


@pytest.mark.parametrize("layouts", [(NHWC, NHWC), (NHWC, NCHW), (NCHW, NHWC)])
def test_data_and_filter_each_have_their_layout(xp, layouts):
    _check(xp, np.float32, "2-d", *layouts)


def test_tuning_with_no_workspace(xp, cache_folder, monkeypatch):
    monkeypatch.setattr(_convolution, "_max_workspace_size", 0)
    _check(xp, np.float32, "2-d", auto_tune=True, tensor_core="never")


@pytest.mark.parametrize(
    ("outer", "given", "expected"),
    [
        ({}, {}, {}),
        ({}, {"auto_tune": True, "tensor_core": "always"}, {"tune": True, "tf32": True}),
        ({}, {"deterministic": True, "tensor_core": "always"}, {"deterministic": True}),
        ({"tf32": True, "deterministic": True}, {}, {"tf32": True, "deterministic": True}),
        ({"tf32": True}, {"tensor_core": "never"}, {}),
        ({"workspace_limit": 5}, {}, {"workspace_limit": 5}),
        ({"workspace_limit": 1 << 30}, {}, {}),
    ],
)
def test_the_keywords_become_options(outer, given, expected, monkeypatch):
    seen = []
    monkeypatch.setattr(
        _convolution, "conv_backward_filter", lambda *_, **__: seen.append(settings.current())
    )
    a, keywords = np.ones((1, 1, 1)), USUAL | {"deterministic": False} | given
    with dnn.options(**outer):
        cudnn.convolution_backward_filter(a, a, a, (0,), (1,), (1,), 1, **keywords)
    assert seen == [settings.Options(**{"workspace_limit": 8 << 20} | expected)]


def test_the_workspace_cap_can_be_set(monkeypatch):
    monkeypatch.setattr(_convolution, "_max_workspace_size", cudnn.get_max_workspace_size())
    cudnn.set_max_workspace_size(np.int64(123))
    with pytest.raises(ValueError, match="size must be at least 0"):
        cudnn.set_max_workspace_size(-1)
    assert cudnn.get_max_workspace_size() == 123


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.ones((1, 2, 9))}, r"out must have shape \(1, 2, 5\)"),
        ({"y": None}, "y must be a CuPy or NumPy array"),
        ({"y": np.ones((2, 5))}, "y must have 3 axes"),
        ({"b": np.ones(3)}, "bias must have shape"),
        ({"pad": (0, 0)}, "pad must be an integer, or one for each of the 1 spatial"),
        ({"stride": (0,)}, "stride must be at least 1"),
        ({"tensor_core": True}, "tensor_core must be one of 'always', 'auto', 'never'"),
        ({"d_layout": 2}, r"d_layout must be one of CUDNN_TENSOR_NCHW \(0\)"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(change, message):
    arguments = {
        "W": np.ones((1, 2, 3)),
        "x": np.ones((1, 1, 3)),
        "b": None,
        "y": np.ones((1, 2, 5)),
    }
    arguments |= {"pad": (0,), "stride": (1,), "dilation": (1,), "groups": 1} | USUAL | change
    with pytest.raises(dnn.Error, match=message):
        cudnn.convolution_backward_data(**arguments, deterministic=False)
    assert arguments["y"] is None or (arguments["y"] == 1).all()
