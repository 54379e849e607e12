"""cuDNN for any array: deep-learning primitives on NumPy, CuPy, PyTorch and JAX arrays.

The names in ``__all__`` are public, as are `anydnn.nn`, `anydnn.ndimage`, `anydnn.signal`,
`anydnn.torch`, `anydnn.jax`, `anydnn.dask`, `anydnn.cudnn` and `anydnn.compat`. The other modules
are not.

Each name is imported when it is first used, so that a program waits only for what it calls.
"""

from typing import TYPE_CHECKING

from anydnn import lazy
from anydnn.engines.onednn import threads as _threads  # noqa: F401  it has to see every fork
from anydnn.errors import (
    ArgumentError,
    CudaError,
    CudnnError,
    DTypeError,
    Error,
    LibraryError,
    OutOfMemoryError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from anydnn.arrays.array import Array
    from anydnn.cuda.device import devices
    from anydnn.ops.activation import activation
    from anydnn.ops.argmax import argmax
    from anydnn.ops.arithmetic import (
        add,
        clip,
        divide,
        maximum,
        minimum,
        multiply,
        pow,
        subtract,
        where,
    )
    from anydnn.ops.attention import attention
    from anydnn.ops.broadcast import broadcast_to
    from anydnn.ops.complex import conj, imag, real
    from anydnn.ops.concat import concat
    from anydnn.ops.conv import conv, conv_backward_bias, conv_backward_data, conv_backward_filter
    from anydnn.ops.conv_transpose import (
        conv_transpose,
        conv_transpose_backward_data,
        conv_transpose_backward_filter,
    )
    from anydnn.ops.creation import ones_like, zeros_like
    from anydnn.ops.cross_entropy import cross_entropy
    from anydnn.ops.ctc import ctc_loss
    from anydnn.ops.dense import dense
    from anydnn.ops.dropout import dropout
    from anydnn.ops.elementary import abs, cos, exp, log, negative, sin, sqrt
    from anydnn.ops.embedding import embedding
    from anydnn.ops.fill import fill
    from anydnn.ops.local_response import local_response_norm
    from anydnn.ops.matmul import matmul
    from anydnn.ops.norm import batch_norm, group_norm, instance_norm, layer_norm, rms_norm
    from anydnn.ops.pad import pad
    from anydnn.ops.pointwise_losses import binary_cross_entropy, l1_loss, mse_loss
    from anydnn.ops.pool import adaptive_max_pool, avg_pool, max_pool
    from anydnn.ops.random import Generator
    from anydnn.ops.reduce import reduce
    from anydnn.ops.resize import adaptive_avg_pool, resize
    from anydnn.ops.rnn import rnn
    from anydnn.ops.rnn_weights import RNNWeights
    from anydnn.ops.sampling import affine_grid, grid_sample
    from anydnn.ops.softmax import log_softmax, softmax
    from anydnn.ops.take import put, take
    from anydnn.ops.transfer import to_device, to_numpy
    from anydnn.ops.transform import transform
    from anydnn.runtime import cache
    from anydnn.settings import configure, options
    from anydnn.transforms.backward import Backward
    from anydnn.transforms.capture import capture
    from anydnn.transforms.grad import grad, stop_gradient, value_and_grad
    from anydnn.transforms.plan import Plan, plan
    from anydnn.transforms.vjp import vjp
else:
    _HOMES = {
        "arrays.array": "Array",
        "cuda.device": "devices",
        "ops.activation": "activation",
        "ops.argmax": "argmax",
        "ops.arithmetic": "add clip divide maximum minimum multiply pow subtract where",
        "ops.attention": "attention",
        "ops.broadcast": "broadcast_to",
        "ops.complex": "conj imag real",
        "ops.concat": "concat",
        "ops.conv": "conv conv_backward_bias conv_backward_data conv_backward_filter",
        "ops.conv_transpose": (
            "conv_transpose conv_transpose_backward_data conv_transpose_backward_filter"
        ),
        "ops.creation": "ones_like zeros_like",
        "ops.cross_entropy": "cross_entropy",
        "ops.ctc": "ctc_loss",
        "ops.dense": "dense",
        "ops.dropout": "dropout",
        "ops.elementary": "abs cos exp log negative sin sqrt",
        "ops.embedding": "embedding",
        "ops.fill": "fill",
        "ops.local_response": "local_response_norm",
        "ops.matmul": "matmul",
        "ops.norm": "batch_norm group_norm instance_norm layer_norm rms_norm",
        "ops.pad": "pad",
        "ops.pointwise_losses": "binary_cross_entropy l1_loss mse_loss",
        "ops.pool": "adaptive_max_pool avg_pool max_pool",
        "ops.random": "Generator",
        "ops.reduce": "reduce",
        "ops.resize": "adaptive_avg_pool resize",
        "ops.rnn": "rnn",
        "ops.rnn_weights": "RNNWeights",
        "ops.sampling": "affine_grid grid_sample",
        "ops.softmax": "log_softmax softmax",
        "ops.take": "put take",
        "ops.transfer": "to_device to_numpy",
        "ops.transform": "transform",
        "runtime.cache": "cache",
        "settings": "configure options",
        "transforms.backward": "Backward",
        "transforms.capture": "capture",
        "transforms.grad": "grad stop_gradient value_and_grad",
        "transforms.plan": "Plan plan",
        "transforms.vjp": "vjp",
    }
    _ADVICE = {
        "relu leaky_relu elu gelu silu sigmoid tanh softplus": "Use activation(x, {!r})",
        "conv1d conv2d conv3d": "Use conv, for any number of spatial axes",
        "max_pool1d max_pool2d max_pool3d": "Use max_pool, for any number of spatial axes",
        "avg_pool1d avg_pool2d avg_pool3d": "Use avg_pool, for any number of spatial axes",
        "linear": "Use dense",
        "interpolate": "Use resize",
        "cat concatenate": "Use concat",
        "stack": "Use concat([a[None], b[None]], axis=0)",
        "one_hot": "Use embedding(labels, an identity matrix)",
        "sum mean max min reshape transpose": "Use the array's own {}()",
        "array asarray tensor zeros ones full arange": "Make it with NumPy, and call to_device",
        "nn ndimage signal": "Import it first: from anydnn import {}",
        "jit compile": "Use capture",
    }
    __getattr__, __dir__ = lazy.exports(globals(), _HOMES, _ADVICE)

__version__ = "0.2.0"

__all__ = [
    "ArgumentError",
    "Array",
    "Backward",
    "CudaError",
    "CudnnError",
    "DTypeError",
    "Error",
    "Generator",
    "LibraryError",
    "OutOfMemoryError",
    "Plan",
    "RNNWeights",
    "UnsupportedError",
    "abs",
    "activation",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "add",
    "affine_grid",
    "argmax",
    "attention",
    "avg_pool",
    "batch_norm",
    "binary_cross_entropy",
    "broadcast_to",
    "cache",
    "capture",
    "clip",
    "concat",
    "configure",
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
    "devices",
    "divide",
    "dropout",
    "embedding",
    "exp",
    "fill",
    "grad",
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
    "ones_like",
    "options",
    "pad",
    "plan",
    "pow",
    "put",
    "real",
    "reduce",
    "resize",
    "rms_norm",
    "rnn",
    "sin",
    "softmax",
    "sqrt",
    "stop_gradient",
    "subtract",
    "take",
    "to_device",
    "to_numpy",
    "transform",
    "value_and_grad",
    "vjp",
    "where",
    "zeros_like",
]
