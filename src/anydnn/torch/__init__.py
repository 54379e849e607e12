"""Every op that has a gradient, under PyTorch's autograd, autocast and ``torch.compile``.

Each function takes the arguments of its namesake in `anydnn`. Besides those, `backend` is what
``torch.compile(model, backend="anydnn")`` calls, and `swap_rnns` serves ``nn.LSTM`` and its kin.

Examples
--------
>>> import torch
>>> import anydnn.torch as F
>>> x = torch.tensor([[[1.0, 2.0, 3.0]]], requires_grad=True)
>>> F.conv(x, torch.tensor([[[1.0, 10.0]]])).sum().backward()
>>> x.grad
tensor([[[ 1., 11., 10.]]])
"""

import anydnn as _dnn
from anydnn.torch._autocast import float32_on as _float32_on
from anydnn.torch._autocast import lower as _lower
from anydnn.torch._autocast import widest as _widest
from anydnn.torch._backend import backend as backend
from anydnn.torch._dispatch import differentiable as _twin
from anydnn.torch._recurrent import rnn
from anydnn.torch._recurrent import swap_rnns as swap_rnns

__all__ = [
    "abs",
    "activation",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "add",
    "affine_grid",
    "attention",
    "avg_pool",
    "batch_norm",
    "binary_cross_entropy",
    "broadcast_to",
    "clip",
    "concat",
    "conj",
    "conv",
    "conv_backward_bias",
    "conv_backward_data",
    "conv_backward_filter",
    "conv_transpose",
    "conv_transpose_backward_data",
    "conv_transpose_backward_filter",
    "cos",
    "cross_entropy",
    "ctc_loss",
    "dense",
    "divide",
    "dropout",
    "embedding",
    "exp",
    "grid_sample",
    "group_norm",
    "imag",
    "instance_norm",
    "l1_loss",
    "layer_norm",
    "local_response_norm",
    "log",
    "log_softmax",
    "matmul",
    "max_pool",
    "maximum",
    "minimum",
    "mse_loss",
    "multiply",
    "negative",
    "pad",
    "pow",
    "real",
    "reduce",
    "resize",
    "rms_norm",
    "rnn",
    "sin",
    "softmax",
    "sqrt",
    "subtract",
    "take",
    "transform",
    "where",
]

# The second argument is what autocast does to PyTorch's op of the same kind.
_float32, _float32_on_gpu = _float32_on("cpu", "cuda"), _float32_on("cuda")
_AFFINE = ("scale", "bias")

abs = _twin(_dnn.abs, _widest)
activation = _twin(_dnn.activation, _float32_on("cuda", kind=["softplus"]))
adaptive_avg_pool = _twin(_dnn.adaptive_avg_pool, _widest)
adaptive_max_pool = _twin(_dnn.adaptive_max_pool, _widest)
add = _twin(_dnn.add, _widest)
affine_grid = _twin(_dnn.affine_grid, _widest)
attention = _twin(_dnn.attention, _lower)
avg_pool = _twin(_dnn.avg_pool, _widest)
batch_norm = _twin(_dnn.batch_norm, _widest, wide=_AFFINE)
binary_cross_entropy = _twin(_dnn.binary_cross_entropy, _float32)
broadcast_to = _twin(_dnn.broadcast_to, _widest)
clip = _twin(_dnn.clip, _widest)
concat = _twin(_dnn.concat, _widest)
conj = _twin(_dnn.conj, _widest)
conv = _twin(_dnn.conv, _lower)
conv_backward_bias = _twin(_dnn.conv_backward_bias, _float32_on_gpu)
conv_backward_data = _twin(_dnn.conv_backward_data, _lower)
conv_backward_filter = _twin(_dnn.conv_backward_filter, _lower)
conv_transpose = _twin(_dnn.conv_transpose, _lower)
conv_transpose_backward_data = _twin(_dnn.conv_transpose_backward_data, _lower)
conv_transpose_backward_filter = _twin(_dnn.conv_transpose_backward_filter, _lower)
cos = _twin(_dnn.cos, _widest)
cross_entropy = _twin(_dnn.cross_entropy, _float32)
ctc_loss = _twin(_dnn.ctc_loss, _float32)
dense = _twin(_dnn.dense, _lower)
divide = _twin(_dnn.divide, _widest)
dropout = _twin(_dnn.dropout, _widest)
embedding = _twin(_dnn.embedding, _widest)
exp = _twin(_dnn.exp, _float32_on_gpu)
grid_sample = _twin(_dnn.grid_sample, _float32_on("cpu"))
group_norm = _twin(_dnn.group_norm, _float32_on_gpu, wide=_AFFINE)
imag = _twin(_dnn.imag, _widest)
instance_norm = _twin(_dnn.instance_norm, _widest, wide=_AFFINE)
l1_loss = _twin(_dnn.l1_loss, _float32)
layer_norm = _twin(_dnn.layer_norm, _float32_on_gpu, wide=_AFFINE)
local_response_norm = _twin(_dnn.local_response_norm, _float32)
log = _twin(_dnn.log, _float32_on_gpu)
log_softmax = _twin(_dnn.log_softmax, _float32_on_gpu)
matmul = _twin(_dnn.matmul, _lower)
max_pool = _twin(_dnn.max_pool, _widest)
maximum = _twin(_dnn.maximum, _widest)
minimum = _twin(_dnn.minimum, _widest)
mse_loss = _twin(_dnn.mse_loss, _float32)
multiply = _twin(_dnn.multiply, _widest)
negative = _twin(_dnn.negative, _widest)
pad = _twin(_dnn.pad, _float32_on("cpu", mode=["reflect", "symmetric", "replicate"]))
pow = _twin(_dnn.pow, _float32_on_gpu)
real = _twin(_dnn.real, _widest)
reduce = _twin(_dnn.reduce, _float32_on("cuda", kind=["sum", "prod", "norm1", "norm2"]))
resize = _twin(_dnn.resize, _float32_on_gpu)
rms_norm = _twin(_dnn.rms_norm, _float32_on_gpu, wide=_AFFINE)
sin = _twin(_dnn.sin, _widest)
softmax = _twin(_dnn.softmax, _float32_on_gpu)
sqrt = _twin(_dnn.sqrt, _widest)
subtract = _twin(_dnn.subtract, _widest)
take = _twin(_dnn.take, _widest)
transform = _twin(_dnn.transform, _widest)
where = _twin(_dnn.where, _widest)
