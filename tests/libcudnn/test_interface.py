"""Names, enums, exceptions and descriptors, against the real library. None needs a GPU."""

import ctypes
import inspect
import pickle

import pytest

import anydnn
import libcudnn
from anydnn.cudnn import api
from tests.libcudnn.describe import convolution

KINDS = ["Tensor", "Filter", "Convolution", "Pooling"]
GONE = {  # The values of the names that cuDNN 9 has dropped.
    **{"CUDNN_ADD_IMAGE": 0, "CUDNN_ADD_SAME_HW": 0, "CUDNN_ADD_FEATURE_MAP": 1},
    **{"CUDNN_ADD_SAME_CHW": 1, "CUDNN_ADD_SAME_C": 2, "CUDNN_ADD_FULL_TENSOR": 3},
    "CUDNN_POOLING_AVERAGE": 1,
    **{
        f"CUDNN_CONVOLUTION_{direction}_{name}": value
        for direction in ("FWD", "BWD_DATA", "BWD_FILTER")
        for value, name in enumerate(["NO_WORKSPACE", "PREFER_FASTEST", "SPECIFY_WORKSPACE_LIMIT"])
    },
}
PUBLIC = {name: getattr(libcudnn, name) for name in libcudnn.__all__}


def test_every_enum_has_the_values_of_the_headers():
    enums = {n: v for n, v in PUBLIC.items() if type(v) is dict and n != "cudnnExceptions"}
    assert (len(enums), sum(map(len, enums.values()))) == (15, 67)
    for name, values in enums.items():
        for key, value in values.items():
            assert value == (GONE[key] if key in GONE else getattr(api, f"{name}_t")[key]), key


def test_every_function_is_there_and_has_no_defaults():
    functions = [value for value in PUBLIC.values() if inspect.isfunction(value)]
    assert len(functions) == 39 + 8 + 1
    for function in functions:
        assert all(p.default is p.empty for p in inspect.signature(function).parameters.values())
    assert libcudnn.cudnnGetVersion() // 10000 == 9


@pytest.mark.parametrize(
    ("name", "statuses"),
    {
        "StatusNotInitialized": [1, 1001],
        "StatusAllocFailed": [2, 4003, 4004],
        "StatusBadParam": [3, 2000, 2002, 2012, 2999],
        "StatusInternalError": [4, 4000, 4001],
        "StatusInvalidValue": [5, 2001],
        "StatusArchMismatch": [6, 3007],
        "StatusMappingError": [7, 4006],
        "StatusExecutionFailed": [8, 5000, 5003],
        "StatusNotSupported": [9, 3000, 3004],
        "StatusLicenseError": [10, 1005],
        "Error": [11, 1002, 1008, -1],
    }.items(),
)
def test_statuses_of_both_ranges_raise_their_class(name, statuses):
    kind = PUBLIC[f"cudnn{name}"]
    assert libcudnn.cudnnExceptions.get(statuses[0], libcudnn.cudnnError) is kind
    assert str(kind()).startswith("CUDNN_STATUS") or name == "Error"
    for status in statuses:
        with pytest.raises(libcudnn.cudnnError, match=str(status)) as caught:
            libcudnn.cudnnCheckStatus(status)
        error = pickle.loads(pickle.dumps(caught.value))
        assert (type(error), error.status, str(error)) == (kind, status, str(caught.value))
    assert libcudnn.cudnnCheckStatus(0) is None


def test_an_error_has_the_status_and_the_reason():
    assert (libcudnn.cudnnError(3).args, libcudnn.cudnnStatusBadParam().args) == ((3,), ())
    with pytest.raises(libcudnn.cudnnStatusBadParam):
        libcudnn.cudnnCheckStatus(ctypes.c_int(3))
    assert str(libcudnn.cudnnError(3)) == "CUDNN_STATUS_BAD_PARAM (3)"
    with pytest.raises(libcudnn.cudnnStatusBadParam, match="pad_h = -1") as caught:
        convolution(-1, 0, 1, 1, 1, 1, 1)
    assert caught.value.status == 2000
    assert isinstance(caught.value, anydnn.Error)


def test_import_raises_an_os_error_without_cudnn(python, tmp_path):
    code = """
        try:
            import libcudnn
        except OSError as error:
            print(error)
    """
    assert "leads to no cuDNN 9" in python(code, ANYDNN_CUDNN_PATH=tmp_path)


def test_a_tensor_descriptor_reads_back_as_plain_integers():
    x = libcudnn.cudnnCreateTensorDescriptor()
    libcudnn.cudnnSetTensor4dDescriptor(ctypes.c_void_p(x), ctypes.c_int(1), 1, 2, 3, 4, w=5)
    found = libcudnn.cudnnGetTensor4dDescriptor(x)
    assert found == (1, 2, 3, 4, 5, 60, 1, 15, 3)
    assert {type(value) for value in (x, *found)} == {int}
    libcudnn.cudnnSetTensor4dDescriptorEx(x, 2, 2, 3, 4, 5, 1000, 100, 10, 2)
    assert libcudnn.cudnnGetTensor4dDescriptor(tensorDesc=x) == (2, 2, 3, 4, 5, 1000, 100, 10, 2)


def test_a_filter_reads_back_in_the_dialect_that_set_it():
    w = libcudnn.cudnnCreateFilterDescriptor()
    for name in ("filterDesc", "wDesc"):
        libcudnn.cudnnSetFilter4dDescriptor(**{name: w}, dataType=1, k=8, c=3, h=5, w=4)
        assert libcudnn.cudnnGetFilter4dDescriptor(**{name: w}) == (1, 8, 3, 5, 4)
        libcudnn.cudnnSetFilter4dDescriptor(**{name: w}, dataType=2, format=1, k=8, c=3, h=5, w=4)
        assert libcudnn.cudnnGetFilter4dDescriptor(w) == (2, 1, 8, 3, 5, 4)
    with pytest.raises(TypeError, match=r"takes \(filterDesc, .*\) or \(wDesc, .*\), not 2"):
        libcudnn.cudnnSetFilter4dDescriptor(w, 0)


def test_a_convolution_reads_back_in_the_dialect_that_set_it():
    conv = convolution(1, 2, 3, 4, 1, 1, 0)
    assert libcudnn.cudnnGetConvolution2dDescriptor(conv) == (1, 2, 3, 4, 1, 1, 0)
    libcudnn.cudnnSetConvolutionNdDescriptor(
        conv, [6, 5], (4, 3), upscaleA=[1, 2], mode=1, dataType=1
    )
    assert libcudnn.cudnnGetConvolution2dDescriptor(conv) == (6, 5, 4, 3, 1, 2, 1, 1)
    values = (1, 2, 3, 4, 5, 6, 1, 2)
    assert libcudnn.cudnnGetConvolution2dDescriptor(convolution(*values)) == values
    with pytest.raises(libcudnn.cudnnStatusBadParam, match=r"filterStrideA .* 3 entries"):
        libcudnn.cudnnSetConvolutionNdDescriptor(conv, [0, 0, 0], [1, 1], [1, 1, 1], 1, 0)


def test_upscaling_is_not_taken_for_dilation():
    with pytest.raises(libcudnn.cudnnStatusNotSupported, match="upscale"):
        convolution(0, 0, 1, 1, 2, 1, 1)


def test_the_shape_of_a_convolution():
    x, w = libcudnn.cudnnCreateTensorDescriptor(), libcudnn.cudnnCreateFilterDescriptor()
    libcudnn.cudnnSetTensor4dDescriptor(x, 0, 1, 100, 10, 20, 20)
    libcudnn.cudnnSetFilter4dDescriptor(w, 1, 8, 10, 5, 5)
    conv = convolution(4, 0, 1, 2, 1, 1, 1)
    assert libcudnn.cudnnGetConvolution2dForwardOutputDim(conv, x, filterDesc=w) == (100, 8, 24, 8)


def test_pooling_reads_back_all_seven_values():
    pool = libcudnn.cudnnCreatePoolingDescriptor()
    libcudnn.cudnnSetPooling2dDescriptor(pool, 2, 7, 6, 1, 3, 5, 4)
    assert libcudnn.cudnnGetPooling2dDescriptor(pool) == (2, 7, 6, 1, 3, 5, 4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_stale_or_mistaken_descriptor_is_an_error_and_no_crash(kind):
    made = {name: PUBLIC[f"cudnnCreate{name}Descriptor"]() for name in KINDS}
    destroy, own = PUBLIC[f"cudnnDestroy{kind}Descriptor"], made.pop(kind)
    for other in made.values():
        with pytest.raises(libcudnn.cudnnStatusBadParam, match=f"expected a {kind}Descriptor"):
            destroy(other)
    destroy(ctypes.c_void_p(own))
    destroy(None)
    with pytest.raises(libcudnn.cudnnStatusBadParam, match="has been destroyed"):
        destroy(own)
    with pytest.raises(libcudnn.cudnnStatusBadParam, match="expected a Handle"):
        libcudnn.cudnnGetStream(own)


def test_a_bias_must_have_the_shape_of_its_mode():
    bias, y = libcudnn.cudnnCreateTensorDescriptor(), libcudnn.cudnnCreateTensorDescriptor()
    libcudnn.cudnnSetTensor4dDescriptor(bias, 0, 0, 1, 3, 1, 1)
    libcudnn.cudnnSetTensor4dDescriptor(y, 0, 0, 2, 3, 4, 5)
    with pytest.raises(libcudnn.cudnnStatusBadParam, match=r"bias of shape \(1, 1, 4, 5\)"):
        libcudnn.cudnnAddTensor(None, 0, 1, bias, None, 1, y, None)
    with pytest.raises(libcudnn.cudnnStatusBadParam, match="no value of cudnnAddMode"):
        libcudnn.cudnnAddTensor(None, 4, 1, bias, None, 1, y, None)


def test_without_a_gpu_there_is_no_handle(python):
    code = """
        import libcudnn
        try:
            libcudnn.cudnnCreate()
        except libcudnn.cudnnStatusNotInitialized as error:
            print(error.status)
    """
    assert python(code, CUDA_VISIBLE_DEVICES="") == "1001"
