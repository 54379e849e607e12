"""The classic descriptors, against the real library. Only dropout needs a GPU."""

import copy
import gc

import numpy as np
import pytest

from anydnn import cudnn
from anydnn.cudnn import api
from anydnn.errors import ArgumentError, CudnnError, DTypeError

# Each kind with every field away from its default.
FIELDS = {
    "Tensor": {"shape": (2, 3, 4, 5), "dtype": "bfloat16", "strides": (100, 1, 20, 4)},
    "Filter": {"shape": (8, 4, 3, 2, 1), "dtype": "float64", "format": "nhwc"},
    "Convolution": {
        **{"padding": (1, 2, 3), "stride": (4, 5, 6), "dilation": (7, 8, 9), "groups": 2},
        **{"flip": True, "compute": "float64", "math": "fma", "reorder": "no"},
    },
    "Pooling": {
        **{"mode": "average_count_exclude_padding", "window": (5, 6), "stride": (3, 4)},
        **{"padding": (1, 2), "propagate_nan": False},
    },
    "Activation": {"mode": "elu", "coef": 0.3, "swish_beta": 2.0, "propagate_nan": False},
    "LRN": {"size": 3, "alpha": 0.1, "beta": 0.6, "k": 2.0},
    "OpTensor": {"op": "max", "compute": "float64", "propagate_nan": False},
    "ReduceTensor": {"op": "amax", "compute": "float64", "indices": True, "propagate_nan": False},
    "SpatialTransformer": {"shape": (2, 3, 4, 5), "dtype": "float64"},
    "RNN": {
        **{"cell": "lstm", "input_size": 8, "hidden_size": 8, "output_size": 4, "layers": 3},
        **{"bidirectional": True, "bias": "single_rec", "skip_input": True, "padded": False},
        **{"dtype": "float16", "compute": "float16", "math": "tensor_op"},
        "algorithm": "standard",
    },
    "RNNData": {
        **{"lengths": (3, 1, 2) * 4, "size": 7, "dtype": "float64", "steps": 5},
        "layout": "batch_major_unpacked",
    },
    "CTCLoss": {
        **{"compute": "float64", "softmax": False, "gradients": "skip_oob_gradients"},
        "max_label_length": 30,
    },
}


def make(kind):
    return getattr(cudnn, f"{kind}Descriptor")(**FIELDS[kind])


@pytest.mark.parametrize("kind", FIELDS)
def test_fields_and_repr_give_back_what_was_set(kind):
    descriptor = make(kind)
    assert {name: getattr(descriptor, name) for name in FIELDS[kind]} == FIELDS[kind]
    arguments = ", ".join(f"{name}={value!r}" for name, value in FIELDS[kind].items())
    assert repr(descriptor) == f"{kind}Descriptor({arguments})"


@pytest.mark.parametrize("kind", FIELDS)
def test_a_descriptor_is_destroyed_once_however_it_ends(kind, monkeypatch):
    gc.collect()
    destroyed, name = [], f"cudnnDestroy{kind}Descriptor"
    destroy = getattr(api, name)
    monkeypatch.setattr(api, name, lambda address: (destroyed.append(address), destroy(address)))
    first, second, third = make(kind), make(kind), make(kind)
    addresses = [first.address, second.address, third.address]
    with first:
        pass
    first.close()
    second.close()
    assert repr(second) == f"<{kind}Descriptor closed>"
    with pytest.raises(ArgumentError, match="closed"):
        second.address  # noqa: B018
    with pytest.raises(DTypeError, match="copied"):
        copy.copy(third)
    del first, second, third
    gc.collect()
    assert destroyed == addresses


def test_fields_are_read_from_the_library():
    derived, x = cudnn.TensorDescriptor.empty(), cudnn.TensorDescriptor((8, 3, 5, 7), "float16")
    api.cudnnDeriveBNTensorDescriptor(derived, x, api.cudnnBatchNormMode_t.CUDNN_BATCHNORM_SPATIAL)
    assert (derived.shape, derived.dtype) == ((1, 3, 1, 1), "float32")


def test_only_a_field_with_its_own_setter_can_be_assigned():
    settings = cudnn.ConvolutionDescriptor()
    settings.groups, settings.math = 4, api.cudnnMathType_t.CUDNN_TENSOR_OP_MATH
    assert cudnn.call("cudnnGetConvolutionGroupCount", settings.address) == 4
    assert settings.math == "tensor_op"
    with pytest.raises(AttributeError, match="padding is set once"):
        settings.padding = (1, 1)


def test_shapes_and_sizes_come_from_the_library():
    x = cudnn.TensorDescriptor((2, 6, 9, 11), np.float16, format="nhwc")
    w = cudnn.FilterDescriptor((4, 3, 3, 2), np.dtype("float16"))
    settings = cudnn.ConvolutionDescriptor(padding=1, stride=(2, 1), dilation=2, groups=2)
    assert x.strides == (594, 1, 66, 6)
    assert (x.nbytes, w.nbytes) == (2 * 6 * 9 * 11 * 2, 4 * 3 * 3 * 2 * 2)
    assert settings.output_shape(x, w) == (2, 4, 4, 11)
    assert cudnn.PoolingDescriptor("max", 2).output_shape(x) == (2, 6, 4, 5)
    assert cudnn.RNNDescriptor("gru", 3, 4, dtype=np.float64).compute == "float64"


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: cudnn.TensorDescriptor((2, 0, 3, 3)), CudnnError, r"dimA = \(2, 0, 3, 3\)"),
        (lambda: cudnn.TensorDescriptor((2, 3, 4), strides=(1, 1)), ArgumentError, "3 entries"),
        (lambda: cudnn.TensorDescriptor((1, 2), strides=(1 << 32, 1)), ArgumentError, "32 bits"),
        (lambda: cudnn.TensorDescriptor((2, 3.5)), DTypeError, "integer, not 3.5"),
        (lambda: cudnn.TensorDescriptor((2, 3), "float"), ArgumentError, "float16, float32"),
        (lambda: cudnn.TensorDescriptor((2, 3), strides=(3, 1), format=0), ArgumentError, "both"),
        (lambda: cudnn.PoolingDescriptor("mean", 2), ArgumentError, "max_deterministic"),
        (lambda: cudnn.PoolingDescriptor("max", (2, 2), stride=(1,)), ArgumentError, "2 entries"),
        (lambda: cudnn.ConvolutionDescriptor(padding=-1), CudnnError, r"padA\[i\] < 0"),
    ],
)
def test_bad_input_names_its_cause(make, error, text):
    with pytest.raises(error, match=text):
        make()


def test_the_ops_do_not_import_the_classic_api(python):
    code = """
        import sys
        from anydnn import cudnn, engines
        engines.load("cudnn")
        print("anydnn.cudnn._invoke" in sys.modules)
        print(all(getattr(cudnn, name) for name in dir(cudnn)), hasattr(cudnn, "Nothing"))
    """
    assert python(code).split() == ["False", "True", "False"]
