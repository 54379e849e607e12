"""What the cuDNN family offers for convolutions. Planning for the recorded H100 needs no GPU."""

import numpy as np
import pytest

import anydnn as dnn
from anydnn import cudnn
from anydnn.arrays.view import channels_last as channels_last_order
from anydnn.arrays.view import row_major as row_major_order
from anydnn.cuda import memory
from anydnn.cuda.device import Device
from anydnn.engines.engine import Target
from anydnn.problems.activation import Activation
from anydnn.problems.conv import Conv, Geometry
from anydnn.problems.problem import Tensor
from anydnn.problems.window import Window
from anydnn.select.choice import choose
from anydnn.settings import Options
from tests import formulas
from tests.cases import filters
from tests.reference import check
from tests.samples import DTYPES, assert_close, fortran, on, random, row_major


@pytest.fixture
def chosen(profile, cudnn_library):
    """The untuned choice for a convolution with an epilogue, on the H100."""

    def run(x, kernel, dtype, order_of=channels_last_order, has_residual=True, **options):
        rank, channels = len(kernel), x[1]
        padding = tuple((k // 2,) * 2 for k in kernel)
        window = Window(kernel, (1,) * rank, (1,) * rank, padding)
        x, w, bias, y = (
            Tensor.empty(shape, np.dtype(dtype), order_of(rank + 2))
            for shape in (x, (channels, channels, *kernel), (1, channels, *[1] * rank), x)
        )
        residual = y.like() if has_residual else None
        problem = Conv(x, w, bias, residual, y, Geometry(window), Activation("relu"))
        return choose(problem, Target(Device.from_profile(profile), Options(**options)))

    return run


@pytest.mark.parametrize("element", ["float16", "bfloat16", "float32"])
def test_bias_residual_and_relu_are_one_cudnn_launch(element, chosen):
    name, steps = chosen((8, 64, 56, 56), (3, 3), element, engine="cudnn")
    assert name.startswith("cudnn:eng")
    assert len(steps) == 1


@pytest.mark.parametrize(
    ("element", "channels", "order_of", "is_fused"),
    [
        ("float16", 64, channels_last_order, True),
        ("float16", 71, channels_last_order, False),
        ("float16", 64, row_major_order, False),
        ("float32", 64, row_major_order, True),
    ],
)
def test_a_bias_is_not_fused_where_cudnn_would_copy_the_result_first(
    element, channels, order_of, is_fused, chosen
):
    x = (8, channels, 56, 56)
    name, _ = chosen(x, (3, 3), element, order_of, has_residual=False, engine="cudnn")
    assert name.startswith("cudnn:eng")
    assert name.endswith("+unfused") != is_fused


def test_a_workspace_limit_of_zero_holds(chosen):
    _, steps = chosen((8, 64, 56, 56), (3, 3), "float32", workspace_limit=0)
    assert [step.kernel.workspace_size for step in steps] == [0] * len(steps)


@pytest.mark.parametrize(("version", "family"), [(91000, "kernels"), (91900, "cudnn")])
def test_a_case_that_a_version_gets_wrong_goes_elsewhere(version, family, chosen, monkeypatch):
    monkeypatch.setattr(cudnn, "version", lambda: version)
    name, _ = chosen((1, 16, 12, 128, 72), (1, 3, 3), "bfloat16")
    assert name.partition(":")[0] == family


@pytest.mark.parametrize("element", DTYPES[2:], ids=str)
@pytest.mark.parametrize("limit", [None, 0])
@pytest.mark.parametrize(
    "forms", [(row_major, row_major), (fortran, row_major), (fortran, fortran)]
)
def test_dense_without_tensor_cores_runs_on_cublas(forms, limit, element, gpu):
    x, w = forms[0](random((33, 700), element)), forms[1](filters((21, 700), element))
    with dnn.options(workspace_limit=limit):
        assert "cublas" in dnn.plan(dnn.dense, *(dnn.to_device(a, gpu) for a in (x, w))).engine
        check(dnn.dense, formulas.dense, {"x": x, "w": w}, on=[(gpu, "cudnn")])


def test_a_workspace_that_does_not_fit_gives_way_to_a_smaller_one(gpu, monkeypatch):
    x, w = (dnn.to_device(np.ones(s, np.float16), gpu) for s in [(8, 64, 56, 56), (64, 64, 3, 3)])
    y = dnn.conv(x, w)
    run = dnn.plan(dnn.conv, x, w, out=y)
    wanted, allocate = run.workspace_size, memory._allocate
    assert wanted > 1 << 20  # cuDNN reorders channels-first data in its workspace

    def tight(function, size, device, *arguments):
        if size >= wanted:
            raise dnn.OutOfMemoryError(size, str(device))
        return allocate(function, size, device, *arguments)

    monkeypatch.setattr(memory, "_allocate", tight)
    dnn.fill(y, 0)
    assert (dnn.to_numpy(run(x, w, out=y)) == 576).all()
    assert run.workspace_size < wanted
    dnn.cache.clear()


def test_a_pointwise_filter_keeps_a_shift_that_output_padding_hides(device):
    x, w = on(device, [[[1, 2, 3, 4]]], [[[1]]])
    y = dnn.conv_transpose(x, w, padding=1, output_padding=2, dilation=3)
    assert dnn.to_numpy(y).tolist() == [[[2, 3, 4, 0]]]


def test_the_filter_gradient_of_dense_in_tf32_runs_on_cublas(gpu):
    dy, x = random((640, 96, 1)), random((640, 72, 1))
    arrays = [dnn.to_device(a, gpu) for a in (dy, x)]
    with dnn.options(tf32=True):
        run = dnn.plan(dnn.conv_backward_filter, *arrays, (96, 72, 1))
    assert run.engine == "cudnn:cublas"
    assert_close(run(*arrays)[..., 0], dy[..., 0].T.astype(float) @ x[..., 0], dtype=np.float16)
