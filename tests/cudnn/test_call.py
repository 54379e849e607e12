"""`cudnn.call`, against the real library."""

import ctypes
import pickle
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from anydnn import cudnn
from anydnn.cudnn import _calls, _enums, _signatures, api
from anydnn.errors import ArgumentError, CudnnError, DTypeError


def test_outputs_come_back_as_python_values(library):
    x = cudnn.TensorDescriptor.empty()
    assert cudnn.call("cudnnSetTensorNdDescriptor", x, "float64", 3, [2, 3, 4], (12, 4, 1)) is None
    found = cudnn.call("cudnnGetTensorNdDescriptor", x, nbDimsRequested=8)
    assert found == (api.cudnnDataType_t.CUDNN_DATA_DOUBLE, 3, (2, 3, 4), (12, 4, 1))
    assert found.dataType.name == "CUDNN_DATA_DOUBLE"
    assert cudnn.call("cudnnGetTensorNdDescriptor", x, 2).dimA == (2, 3)
    assert cudnn.call("cudnnGetTensorSizeInBytes", x) == 192
    assert cudnn.call("cudnnGetVersion") == library.version


@pytest.mark.parametrize(
    "nhwc",
    [
        1,
        np.int64(1),
        ctypes.c_int(1),
        "nhwc",
        "NHWC",
        "CUDNN_TENSOR_NHWC",
        api.cudnnTensorFormat_t(1),
    ],
    ids=repr,
)
@pytest.mark.parametrize(
    "hold", [lambda d: d, lambda d: d.address, lambda d: ctypes.c_void_p(d.address)]
)
def test_every_spelling_of_a_value_means_the_same(nhwc, hold):
    x = cudnn.TensorDescriptor.empty()
    cudnn.call("cudnnSetTensorNdDescriptorEx", hold(x), nhwc, 0, 4, np.array([2, 3, 4, 5]))
    assert x.strides == (60, 1, 15, 3)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_a_fill_value_is_sent_in_the_type_of_the_data(dtype):
    data, fill = cudnn.RNNDataDescriptor([2], 3, dtype, fill=-1.5), (ctypes.c_char * 8)()
    cudnn.call("cudnnGetRNNDataDescriptor", data, 0, fill)
    assert np.frombuffer(fill, dtype)[0] == -1.5


def test_a_failure_shows_every_argument():
    x, relu = cudnn.TensorDescriptor((2, 3, 4, 5)), cudnn.ActivationDescriptor("relu")
    with pytest.raises(CudnnError) as caught:
        cudnn.call("cudnnActivationForward", None, relu, 2, x, 4096, 0.5, x, 8192)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.call, error.status // 1000) == ("cudnnActivationForward", 2)
    for line in (f"activationDesc = {relu}", f"xDesc = {x}", "y = 0x2000", "beta = 0.5"):
        assert f"\n  {line}" in str(error)


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"yDesc": lambda: cudnn.FilterDescriptor((1, 1, 1, 1))}, DTypeError, "TensorDescriptor_t"),
        ({"yDesc": lambda: None}, ArgumentError, "no tensor to take its type from"),
        ({"y": lambda: np.zeros(1)}, DTypeError, "y of cudnnScaleTensor must be an address"),
        ({"y": lambda: cudnn.TensorDescriptor((1, 1, 1, 1))}, DTypeError, "has the type Address"),
        ({"y": lambda: 1.0}, DTypeError, "must be an address"),
        ({"y": lambda: -1}, ArgumentError, "unsigned 64 bits"),
        ({"alpha": lambda: "2"}, DTypeError, "alpha of cudnnScaleTensor"),
        ({"beta": lambda: 0}, DTypeError, r"takes \(handle, yDesc, y, alpha\)"),
    ],
)
def test_what_could_crash_is_refused(change, error, text):
    given = {"handle": None, "yDesc": cudnn.TensorDescriptor((1, 1, 1, 1)), "y": 0, "alpha": 1}
    with pytest.raises(error, match=text):
        cudnn.call("cudnnScaleTensor", **given | {name: make() for name, make in change.items()})


@pytest.mark.parametrize(
    ("count", "sizes", "error"),
    [
        (2, None, DTypeError),
        (2, 5, DTypeError),
        (4, (ctypes.c_int * 2)(1, 2), ArgumentError),
        (40, [1] * 40, ArgumentError),
    ],
)
def test_an_array_that_cudnn_would_overrun_is_refused(count, sizes, error):
    with pytest.raises(error):
        cudnn.call(
            "cudnnSetTensorNdDescriptorEx", cudnn.TensorDescriptor.empty(), 0, 0, count, sizes
        )


def test_an_array_with_no_count_can_be_an_address_but_not_a_lone_size(monkeypatch):
    function, labels = "cudnnGetCTCLossWorkspaceSize", np.array([1, 2], np.int32)
    sent = []
    monkeypatch.setattr(api, function, lambda *arguments: sent.extend(arguments))
    cudnn.call(function, None, None, None, labels.ctypes.data, [2], [5], 0, None)
    assert sent[3] == labels.ctypes.data
    with pytest.raises(DTypeError, match=r"labelLengths .* must be a sequence"):
        cudnn.call(function, None, None, None, labels, 2, [5], 0, None)


@pytest.mark.parametrize("item", [ctypes.c_int, ctypes.c_int64])
def test_a_ctypes_array_is_read_in_its_own_type(item):
    x = cudnn.TensorDescriptor.empty()
    cudnn.call("cudnnSetTensorNdDescriptorEx", x, 0, 0, 3, (item * 3)(2, 3, 4))
    assert x.shape == (2, 3, 4)


@pytest.mark.parametrize("kind", [cudnn.TensorDescriptor, cudnn.FilterDescriptor])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_only_float64_data_gets_double_factors(kind, dtype, monkeypatch):
    function = "cudnnTransformTensor" if kind is cudnn.TensorDescriptor else "cudnnTransformFilter"
    monkeypatch.setattr(api, function, lambda *sent: sent)
    x, first = kind((2, 3, 4, 5), dtype), [None] * (1 if kind is cudnn.TensorDescriptor else 2)
    *_, alpha, _, _, beta, _, _ = cudnn.call(function, *first, 2, x, 0, 0.5, x, 0)
    assert (alpha[0], beta[0]) == (2, 0.5)
    assert ctypes.sizeof(alpha) == ctypes.sizeof(beta) == (8 if dtype == "float64" else 4)


@pytest.mark.parametrize("fill", [np.float16(2), np.array(2.0), ctypes.c_float(2), Fraction(2)])
def test_any_real_number_is_a_scalar(fill):
    data, found = cudnn.RNNDataDescriptor([2], 3, fill=fill), (ctypes.c_float * 1)()
    cudnn.call("cudnnGetRNNDataDescriptor", data, 0, found)
    assert found[0] == 2


def test_an_object_is_not_destroyed_behind_its_back():
    with pytest.raises(ArgumentError, match="freed twice"):
        cudnn.call("cudnnDestroyLRNDescriptor", cudnn.LRNDescriptor(3))


def test_a_member_of_another_enum_is_refused():
    with pytest.raises(DTypeError, match="takes a cudnnPoolingMode_t"):
        cudnn.PoolingDescriptor(api.cudnnResampleMode_t.CUDNN_RESAMPLE_MAXPOOL, 2)


def test_a_misspelt_function_gets_a_suggestion():
    with pytest.raises(ArgumentError, match="try cudnnConvolutionForward"):
        cudnn.call("ConvolutionForward")


def test_every_array_that_a_function_writes_has_a_size():
    for function in _calls.declared:
        known = _signatures.signature(function)
        counts = [p.at for p in known.inputs if p.role in ("room", "length")]
        for parameter in known.outputs:
            assert parameter.item, parameter.what
            assert not parameter.is_array or min(counts) < parameter.at, parameter.what


def test_no_two_members_of_an_enum_share_a_short_name():
    enums = [value for name, value in vars(api).items() if name[-2:] == "_t"]
    for enum in filter(lambda value: hasattr(value, "__members__"), enums):
        assert len({_enums.short_name(member) for member in enum}) == len(enum), enum
