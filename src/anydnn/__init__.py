"""cuDNN for any array: deep-learning primitives on NumPy, CuPy, PyTorch and JAX arrays.

The names in ``__all__``, and `anydnn.cudnn`, are public. The other modules are not.
"""

from anydnn.arrays.array import Array
from anydnn.arrays.transfer import to_device, to_numpy
from anydnn.cuda.device import devices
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
from anydnn.ops.activation import activation
from anydnn.ops.conv import conv, conv_backward_bias, conv_backward_data, conv_backward_filter
from anydnn.ops.conv_transpose import (
    conv_transpose,
    conv_transpose_backward_data,
    conv_transpose_backward_filter,
)
from anydnn.ops.dense import dense
from anydnn.ops.pad import pad
from anydnn.ops.pool import avg_pool, max_pool
from anydnn.ops.softmax import log_softmax, softmax
from anydnn.planning import cache
from anydnn.planning.capture import capture
from anydnn.planning.plan import Plan, plan
from anydnn.planning.vjp import Backward, vjp
from anydnn.settings import configure, options

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "Array",
    "Backward",
    "CudaError",
    "CudnnError",
    "DTypeError",
    "Error",
    "LibraryError",
    "OutOfMemoryError",
    "Plan",
    "UnsupportedError",
    "activation",
    "avg_pool",
    "cache",
    "capture",
    "configure",
    "conv",
    "conv_backward_bias",
    "conv_backward_data",
    "conv_backward_filter",
    "conv_transpose",
    "conv_transpose_backward_data",
    "conv_transpose_backward_filter",
    "dense",
    "devices",
    "log_softmax",
    "max_pool",
    "options",
    "pad",
    "plan",
    "softmax",
    "to_device",
    "to_numpy",
    "vjp",
]
