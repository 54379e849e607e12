"""The memory order in which the engines convolve fastest, for a graph to keep its images in."""

from anydnn.arrays import dtypes
from anydnn.arrays.view import Order, View, channels_last, row_major
from anydnn.engines.engine import Target

_FEWEST_CHANNELS = 8
"""With fewer on both sides, the work is spread over cells and not over channels."""


def for_convolution(x: View, y: View, is_last: bool, target: Target) -> Order | None:
    """`is_last` says that the channels are the last axis. None leaves `x` as it is.

    Tensor cores and oneDNN want the channels innermost, and would reorder any other image.
    """
    (device, options), axis = target, -1 if is_last else 1
    if max(x.shape[axis], y.shape[axis]) < _FEWEST_CHANNELS:
        return None
    if device.is_gpu:
        is_faster = x.dtype.itemsize == 2 or (options.tf32 and x.dtype == dtypes.FLOAT32)
    else:
        is_faster = x.dtype == dtypes.FLOAT32 and options.family != "numpy"
    return (row_major if is_last else channels_last)(x.ndim) if is_faster else None
