"""The part of oneDNN 3's C interface that is used here. Names are its own, without ``dnnl_``."""

from ctypes import POINTER, Structure, c_char, c_float, c_int, c_int64, c_size_t, c_uint, c_void_p
from enum import IntEnum
from typing import Any

CPU = 1
OUT_OF_MEMORY = 1
STREAM_IN_ORDER = 1
FORMAT_TAG_ANY = 1
BLOCKS_OF_8 = {3: 69, 4: 102, 5: 142}
"""The format tags aBc8b, aBcd8b and aBcde8b, by rank."""
SCRATCHPAD_MODE_USER = 1
FPMATH_MODE_STRICT = 0
RUNTIME_OMP = 2
ISA_AVX512_CORE = 0x27
ARG_ATTR_MULTIPLE_POST_OP_BASE = 32768
DATA_TYPES = {"float32": 3, "uint8": 6}


class Query(IntEnum):
    IMPL_INFO_STR = 8
    EXEC_ARG_MD = 255


class Prop(IntEnum):
    FORWARD_TRAINING = 64
    FORWARD_INFERENCE = 96
    BACKWARD = 128


class Alg(IntEnum):
    CONVOLUTION_DIRECT = 0x1
    ELTWISE_RELU = 0x20
    ELTWISE_TANH = 0x21
    ELTWISE_LOGISTIC = 0x29
    ELTWISE_GELU_TANH = 0x2B
    ELTWISE_SWISH = 0x2C
    ELTWISE_GELU_ERF = 0x31
    ELTWISE_HARDSWISH = 0x34
    POOLING_MAX = 0x1FF
    POOLING_AVG_INCLUDE_PADDING = 0x2FF
    POOLING_AVG_EXCLUDE_PADDING = 0x3FF
    BINARY_ADD = 0x1FFF0
    BINARY_MUL = 0x1FFF1
    BINARY_MAX = 0x1FFF2
    BINARY_SUB = 0x1FFF5
    BINARY_GT = 0x1FFF7
    SOFTMAX_ACCURATE = 0x30000


class Use(IntEnum):
    """The flags of a normalisation."""

    GLOBAL_STATS = 1
    SCALE = 2
    SHIFT = 4


class Direction(IntEnum):
    UNIDIRECTIONAL_LEFT2RIGHT = 1
    BIDIRECTIONAL_CONCAT = 3


class Arg(IntEnum):
    """The role of an operand. In a recurrent network, the plain names are those of the layer."""

    SRC = 1
    SRC_ITER = SRC_1 = 2
    SRC_ITER_C = 3
    DST = 17
    DST_ITER = 18
    DST_ITER_C = 19
    WEIGHTS = 33
    WEIGHTS_ITER = 34
    BIAS = 41
    MEAN = 49
    VARIANCE = 50
    SCALE = 51
    SHIFT = 52
    WORKSPACE = 64
    SCRATCHPAD = 80
    DIFF_SRC = 129
    DIFF_SRC_ITER = 130
    DIFF_SRC_ITER_C = 131
    DIFF_DST = 145
    DIFF_DST_ITER = 146
    DIFF_DST_ITER_C = 147
    DIFF_WEIGHTS = 161
    DIFF_WEIGHTS_ITER = 162
    DIFF_BIAS = 169
    DIFF_SCALE = 255
    DIFF_SHIFT = 256


class ExecArg(Structure):
    _fields_ = (("arg", c_int), ("memory", c_void_p))


class Version(Structure):
    _fields_ = (
        ("major", c_int),
        ("minor", c_int),
        ("patch", c_int),
        ("hash", c_void_p),
        ("cpu_runtime", c_uint),
        ("gpu_runtime", c_uint),
    )


Dims = c_int64 * 12

_P = c_void_p
_NEW = POINTER(c_void_p)

_PRIMITIVES: dict[str, list[Any]] = {
    "batch_normalization_backward": [c_int, _P, _P, _P, c_float, c_uint, _P],
    "batch_normalization_forward": [c_int, _P, _P, c_float, c_uint],
    "binary": [c_int, _P, _P, _P],
    "convolution_backward_data": [c_int, *[_P] * 3, *[Dims] * 4, _P],
    "convolution_backward_weights": [c_int, *[_P] * 4, *[Dims] * 4, _P],
    "convolution_forward": [c_int, c_int, *[_P] * 4, *[Dims] * 4],
    "eltwise_backward": [c_int, _P, _P, _P, c_float, c_float, _P],
    "eltwise_forward": [c_int, c_int, _P, _P, c_float, c_float],
    "layer_normalization_backward": [c_int, *[_P] * 4, c_float, c_uint, _P],
    "layer_normalization_forward": [c_int, _P, _P, _P, c_float, c_uint],
    "lbr_gru_backward": [c_int, c_int, *[_P] * 14, c_uint, _P],
    "lbr_gru_forward": [c_int, c_int, *[_P] * 7, c_uint],
    "lstm_backward": [c_int, c_int, *[_P] * 22, c_uint, _P],
    "lstm_forward": [c_int, c_int, *[_P] * 11, c_uint],
    "matmul": [_P] * 4,
    "pooling_backward": [c_int, _P, _P, *[Dims] * 5, _P],
    "pooling_forward": [c_int, c_int, _P, _P, *[Dims] * 5],
    "softmax_backward": [c_int, _P, _P, _P, c_int, _P],
    "softmax_forward": [c_int, c_int, _P, _P, c_int],
    "vanilla_rnn_backward": [c_int, c_int, c_int, *[_P] * 14, c_uint, c_float, c_float, _P],
    "vanilla_rnn_forward": [c_int, c_int, c_int, *[_P] * 7, c_uint, c_float, c_float],
}
"""What describes each kind of primitive, between the engine and the attributes."""

CHECKED: dict[str, list[Any]] = {
    "engine_create": [_NEW, c_int, c_size_t],
    "memory_create": [_NEW, _P, _P, _P],
    "memory_desc_clone": [_NEW, _P],
    "memory_desc_create_with_strides": [_NEW, c_int, Dims, c_int, Dims],
    "memory_desc_create_with_tag": [_NEW, c_int, Dims, c_int, c_int],
    "memory_desc_destroy": [_P],
    "memory_destroy": [_P],
    "memory_set_data_handle": [_P, _P],
    "post_ops_append_binary": [_P, c_int, _P],
    "post_ops_append_eltwise": [_P, c_int, c_float, c_float],
    "post_ops_create": [_NEW],
    "post_ops_destroy": [_P],
    "primitive_attr_create": [_NEW],
    "primitive_attr_destroy": [_P],
    "primitive_attr_set_fpmath_mode": [_P, c_int],
    "primitive_attr_set_post_ops": [_P, _P],
    "primitive_attr_set_scratchpad_mode": [_P, c_int],
    "primitive_create": [_NEW, _P],
    "primitive_desc_destroy": [_P],
    "primitive_desc_query": [_P, c_int, c_int, _P],
    "primitive_destroy": [_P],
    "primitive_execute": [_P, _P, c_int, POINTER(ExecArg)],
    "primitive_get_primitive_desc": [_P, _NEW],
    "reorder_primitive_desc_create": [_NEW, *[_P] * 5],
    "sgemm": [c_char, c_char, *[c_int64] * 3, c_float, *[_P, c_int64] * 2, c_float, _P, c_int64],
    "stream_create": [_NEW, _P, c_uint],
    "stream_destroy": [_P],
    "stream_wait": [_P],
    **{f"{kind}_primitive_desc_create": [_NEW, _P, *own, _P] for kind, own in _PRIMITIVES.items()},
}
"""The parameters of the functions that return a status."""

PLAIN: dict[str, tuple[Any, list[Any]]] = {
    "get_effective_cpu_isa": (c_int, []),
    "memory_desc_equal": (c_int, [_P, _P]),
    "memory_desc_get_size": (c_size_t, [_P]),
    "primitive_desc_query_md": (_P, [_P, c_int, c_int]),
    "version": (POINTER(Version), []),
}
"""The result and the parameters of the others."""
