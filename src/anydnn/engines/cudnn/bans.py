"""The engines that cuDNN offers for a convolution, and that are not used.

An engine keeps its index from one version of cuDNN 9 to the next. Each pass has its own indices,
and so has a forward pass with an epilogue.
"""

import math

from anydnn import cudnn
from anydnn.arrays import dtypes
from anydnn.cuda import cublas
from anydnn.cuda.device import Device
from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter, ConvPass

_MOST_WINOGRAD_TERMS = 1 << 14


def notes(problem: ConvPass) -> frozenset[str]:
    """Whole kinds of engine, by cuDNN's notes on them."""
    # In 9.19 one in ten of the kernels that it compiles is wrong or crashes, on plain shapes too.
    banned = {"runtime_compilation"}
    if not problem.geometry.pads_evenly_with_zeros:
        banned.add("fft")  # it writes outside its result
    return frozenset(banned)


def indices(problem: ConvPass, device: Device) -> set[int]:
    return _faulty(problem) | _banned_by_pytorch(problem, device)


def _faulty(problem: ConvPass) -> set[int]:
    """As they behave in 9.19."""
    if isinstance(problem, ConvBackwardFilter):
        if problem.dy.dtype.itemsize == 2:
            # All are too coarse: 61 by a part in 300 in long depthwise sums, and 47 because it adds
            # up to dozens of partial sums in the 16-bit result itself.
            return {17, 47, 61}
        # Winograd's method, though no note says so. It is within float32's tolerance only for short
        # sums and 3x3 filters; for 5x5 it is off by a part in 500.
        dy, size = problem.dy, problem.geometry.window.size
        is_short = dy.shape[0] * math.prod(dy.shape[2:]) <= _MOST_WINOGRAD_TERMS
        return set() if size == (3, 3) and is_short else {17}
    if isinstance(problem, ConvBackwardData):
        # It is made for strides. Without one, it is wrong with a dilation and wide padding.
        return {73} if max(problem.geometry.window.stride) == 1 else set()
    if not problem.has_epilogue:
        return {47}  # writes 0 for -inf, as 32 does with an epilogue
    # The relu of 39 makes 0 of NaN. With odd sizes it may round, and overflow, before the bias.
    is_odd = problem.y.dtype == dtypes.FLOAT16 and any(n % 8 for n in problem.w.shape[:2])
    return {32, 39} if problem.activation or is_odd else {32}


def _banned_by_pytorch(problem: ConvPass, device: Device) -> set[int]:
    banned = set()
    if isinstance(problem, ConvBackwardData):
        banned.add(23)  # wrong values in NVIDIA's own tests
    if isinstance(problem, Conv) and cudnn.version() in range(92301, 92400):
        banned.add(5)  # results that change from run to run
    if cublas_strays(device):
        banned |= {58, 63}  # they call cuBLAS
    return banned


def cublas_strays(device: Device) -> bool:
    """Whether a tensor-core kernel of cuBLAS is known to leave its arrays on this GPU."""
    return device.capability == 120 and cublas.version() < 130601
