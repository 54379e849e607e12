"""The classic convolution passes on raw pointers, against PyTorch in float64."""

import pytest

from anydnn import cudnn
from anydnn.errors import ArgumentError, CudnnError
from tests.cudnn.memory import TOLERANCES, Buffer, reference

PASSES = ["forward", "backward_data", "backward_filter"]


def describe(kind, x, w, y=None, dtype="float32", format="nchw", math=None, **geometry):
    compute = "float64" if dtype == "float64" else "float32"
    math = math or ("fma" if dtype == "float32" else "default")
    return kind(
        cudnn.TensorDescriptor(x, dtype, format=format),
        cudnn.FilterDescriptor(w, dtype, format=format),
        cudnn.ConvolutionDescriptor(compute=compute, math=math, **geometry),
        y and cudnn.TensorDescriptor(y, dtype, format=format),
    )


class Case:
    def __init__(self, conv, function):
        self.conv, self.form = conv, (conv.x.dtype, conv.w.format == "nhwc")
        x, w, dy = (Buffer.random(d.shape, *self.form) for d in (conv.x, conv.w, conv.y))
        dx, dw = reference(function, x, w, dy=dy)
        self.dy = dy
        self.passes = {
            "forward": (x, w, reference(function, x, w)),
            "backward_data": (dy, w, dx),
            "backward_filter": (dy, x, dw),
        }

    def check(self, handle, name, algorithm, size, alpha=1, beta=0, tolerance=None):
        first, second, expected = self.passes[name]
        out = (Buffer.random if beta else Buffer.nans)(expected.shape, *self.form)
        scratch = Buffer.scratch(size)
        getattr(self.conv, name).run(
            *(handle, first.address, second.address, out.address),
            algorithm=algorithm,
            workspace=scratch.address,
            workspace_size=size,
            alpha=alpha,
            beta=beta,
        )
        out.check(expected, alpha, beta, tolerance, f"{name} by {algorithm}")


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize(
    ("dtype", "format"), [("float32", "nchw"), ("float16", "nhwc"), ("float64", "nchw")]
)
def test_every_algorithm_that_is_listed_or_timed_can_be_forced(handle, name, dtype, format):
    conv = describe(
        cudnn.Convolution, (4, 16, 12, 12), (8, 16, 3, 3), dtype=dtype, format=format, padding=1
    )
    case, step = Case(conv, lambda t, x, w: t.conv2d(x, w, padding=1)), getattr(conv, name)
    listed, timed = step.algorithms(handle), step.time(handle)
    assert listed
    assert {algorithm.seconds for algorithm in listed} == {None}
    seconds = [algorithm.seconds for algorithm in timed]
    assert 1e-6 < seconds[0] < 0.1
    assert seconds == sorted(seconds)
    assert len({algorithm.name for algorithm in timed}) >= (3 if dtype == "float32" else 1)
    if dtype == "float32":  # Any other math would let TF32 in.
        assert {algorithm.math for algorithm in listed + timed} == {"fma"}
    for algorithm in listed + timed:
        # Winograd's transforms are rounded in the type of the data.
        tolerance = TOLERANCES[dtype] * (5 if "winograd" in algorithm.name else 1)
        case.check(handle, name, algorithm, algorithm.workspace_size, tolerance=tolerance)


@pytest.mark.parametrize("name", PASSES)
def test_an_algorithm_is_forced_by_name_with_groups_a_flip_and_a_blend(handle, name):
    geometry = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}
    conv = describe(cudnn.Convolution, (3, 6, 9, 8), (4, 3, 3, 2), flip=True, **geometry)
    case = Case(conv, lambda t, x, w: t.conv2d(x, w.flip(2, 3), **geometry))
    algorithm = "implicit_gemm" if name == "forward" else "0"
    size = getattr(conv, name).workspace_size(handle, algorithm)
    case.check(handle, name, algorithm, size, alpha=0.5, beta=-2)


@pytest.mark.parametrize(
    ("x", "w", "extra", "options"),
    [
        ((2, 4, 5, 6), (4, 3, 3, 2), 0, {}),
        ((2, 8, 5, 6), (8, 8, 3, 2), 1, {"format": "nhwc", "dtype": "float16"}),
        ((2, 4, 3, 4, 5), (4, 3, 2, 3, 2), 1, {"dtype": "float64"}),
    ],
)
def test_a_transposed_convolution_has_all_four_gradients(handle, x, w, extra, options):
    geometry = {"stride": (2, 3, 2)[: len(x) - 2], "padding": 1, "dilation": 2, "groups": 2}
    conv = describe(cudnn.TransposedConvolution, x, w, **geometry, **options)
    if extra:
        y = (*conv.y.shape[:2], *(size + extra for size in conv.y.shape[2:]))
        conv = describe(cudnn.TransposedConvolution, x, w, y, **geometry, **options)
    function = f"conv_transpose{len(x) - 2}d"
    case = Case(conv, lambda t, *a: getattr(t, function)(*a, output_padding=extra, **geometry))
    for name in PASSES:
        step = getattr(conv, name)
        algorithm = step.algorithms(handle)[0]
        case.check(handle, name, algorithm, step.workspace_size(handle, algorithm), 2, 0.5)
    db = Buffer.nans(conv.bias.shape, conv.y.dtype)
    conv.backward_bias(handle, case.dy.address, db.address)
    db.check(case.dy.initial.sum((0, *range(2, len(x))), keepdims=True))


def test_a_failure_shows_the_descriptors_the_algorithm_and_the_workspace(handle):
    conv = describe(cudnn.Convolution, (4, 16, 12, 12), (8, 16, 3, 3), padding=1)
    x, w, y, small = (Buffer.nans(s) for s in (conv.x.shape, conv.w.shape, conv.y.shape, (4,)))
    pointers, needed = (x.address, w.address, y.address), conv.forward.workspace_size(handle, "fft")
    with pytest.raises(CudnnError) as caught:
        conv.forward.run(
            handle, *pointers, algorithm="fft", workspace=small.address, workspace_size=16
        )
    for part in (conv.x, conv.w, conv.settings, conv.y, "CUDNN_CONVOLUTION_FWD_ALGO_FFT"):
        assert str(part) in str(caught.value)
    assert f"workspace: 16 bytes given, {needed:,} needed" in str(caught.value)
    with pytest.raises(CudnnError, match=f"0 bytes given, {needed:,} needed"):
        conv.forward.run(handle, *pointers, algorithm="fft", workspace_size=needed)
    with pytest.raises(CudnnError, match="no amount lets this algorithm run"):
        conv.forward.run(handle, *pointers, algorithm="direct")


def test_a_result_of_the_wrong_shape_is_an_error(handle):
    conv = describe(cudnn.Convolution, (4, 16, 12, 12), (8, 16, 3, 3), (4, 8, 12, 12))
    x, w, y = (Buffer.nans(d.shape) for d in (conv.x, conv.w, conv.y))
    with pytest.raises(CudnnError, match="BAD_PARAM"):
        conv.forward.run(handle, x.address, w.address, y.address, algorithm="implicit_gemm")


def test_an_algorithm_of_another_pass_is_refused():
    conv = describe(cudnn.Convolution, (4, 16, 12, 12), (8, 16, 3, 3))
    with pytest.raises(ArgumentError, match=r"'gemm' is no value for algo.*0, 1, fft"):
        conv.backward_data.workspace_size(0, cudnn.Algorithm("gemm", 2, "fma", 0, True, None))


@pytest.mark.parametrize("kind", [cudnn.Convolution, cudnn.TransposedConvolution])
def test_filters_must_divide_into_the_groups(kind):
    x = (1, 2 if kind is cudnn.Convolution else 3, 5, 5)
    with pytest.raises(ArgumentError, match="3 filters do not divide into 2 groups"):
        describe(kind, x, (3, 1, 3, 3), groups=2)


def test_transposed_shapes_count_the_groups():
    geometry = {"stride": (2, 3), "padding": (1, 0), "dilation": (1, 2), "groups": 2}
    conv = describe(cudnn.TransposedConvolution, (2, 4, 5, 6), (4, 3, 3, 2), format=1, **geometry)
    assert (conv.y.shape, conv.y.strides) == ((2, 6, 9, 18), (972, 1, 108, 6))
    assert conv.bias.shape == (1, 6, 1, 1)


@pytest.mark.parametrize(
    ("w", "y", "padding", "text"),
    [
        ((3, 4, 3, 3), None, 0, "start with the input's 4 channels"),
        ((4, 3, 3, 3), None, (0, 0, 0), "number of spatial axes"),
        ((4, 3, 3, 3), None, 4, "leaves nothing"),
        ((4, 3, 3, 3), (2, 3, 8, 8), 0, r"of shape \(2, 4, 6, 6\), not of \(2, 4, 5, 6\)"),
    ],
)
def test_shapes_that_form_no_transposed_convolution_are_refused(w, y, padding, text):
    with pytest.raises(ArgumentError, match=text):
        describe(cudnn.TransposedConvolution, (2, 4, 5, 6), w, y, padding=padding)
