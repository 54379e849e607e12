"""How long a float32 product takes without tensor cores, which split_tf32.cu has to beat.

The estimates are fitted to an H200, and err on the short side.
"""

import math

from anydnn.engines.engine import Target
from anydnn.engines.kernels.conv import few_channels
from anydnn.engines.kernels.conv.split_tf32_tiling import CARDS, Card
from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter, ConvPass
from anydnn.problems.matmul import Matmul
from anydnn.problems.problem import Tensor

_LAUNCH_TIME, _CUDNN_LAUNCH_TIME = 8, 12
_CUDNN_SLOWNESS = {Conv: 1.15, ConvBackwardData: 1.35, ConvBackwardFilter: 1.5}
_GROUPED_SLOWNESS, _VOLUME_SLOWNESS = 1.5, 3
"""Further factors: for groups, and for the gradient of a filter with three axes."""
_STRIDED_SLOWNESS = 1.8
"""Of few_channels.cu."""
_TERM_TIME = 0.02
"""cuDNN's forward pass does not divide a sum among blocks, however few its results are."""
_FEWEST_FILTERS = 32
"""cuDNN computes so many, however few there are."""
_WINOGRAD_SHARE, _MOST_WINOGRAD_CELLS = 0.37, 1 << 14


def plain_time(problem: ConvPass | Matmul, target: Target) -> float:
    """In microseconds."""
    card, count = CARDS[target.device.capability], target.device.multiprocessors
    bandwidth = card.bandwidth * count
    moving = sum(t.nbytes for t in problem.tensors.values()) / bandwidth
    multiplying = problem.products / (card.plain_rate * count)
    by_cublas = _LAUNCH_TIME + math.hypot(moving, multiplying)
    if isinstance(problem, Matmul):
        return by_cublas
    if few_channels.comes_first(problem, target):
        slowness = _STRIDED_SLOWNESS if max(problem.geometry.window.stride) > 1 else 1
        return _LAUNCH_TIME + max(moving, multiplying * slowness)
    (x, _, y), (result,) = problem.roles, problem.written.values()
    is_fused = problem.activation.kind in ("identity", "relu")
    second_pass = 0 if is_fused else 2 * result.nbytes / bandwidth
    if problem.geometry.is_one_tap and _is_matrix(x) and _is_matrix(y):
        return by_cublas + second_pass
    if _takes_winograd(problem, card):
        return _CUDNN_LAUNCH_TIME + moving + multiplying * _WINOGRAD_SHARE + second_pass
    return _cudnn_time(problem, moving, multiplying) + second_pass


def _cudnn_time(problem: ConvPass, moving: float, multiplying: float) -> float:
    w, slowness = problem.roles[1], _CUDNN_SLOWNESS[type(problem)]
    if problem.geometry.groups > 1:
        slowness *= _GROUPED_SLOWNESS
    elif not isinstance(problem, ConvBackwardData):
        multiplying *= max(_FEWEST_FILTERS / w.shape[0], 1)
    if isinstance(problem, Conv):
        multiplying = max(multiplying, math.prod(w.shape[1:]) * _TERM_TIME)
    elif isinstance(problem, ConvBackwardFilter) and w.ndim == 5:
        slowness *= _VOLUME_SLOWNESS
    is_product = isinstance(problem, Conv) and problem.is_product  # it reorders nothing for these
    return ((_LAUNCH_TIME if is_product else _CUDNN_LAUNCH_TIME) + moving + multiplying) * slowness


def _takes_winograd(problem: ConvPass, card: Card) -> bool:
    """Whether cuDNN may. On Hopper its heuristics do only for the gradient of the filter."""
    window, y = problem.geometry.window, problem.roles[2]
    if window.size != (3, 3) or max(*window.stride, *window.dilation, problem.geometry.groups) > 1:
        return False
    if isinstance(problem, ConvBackwardFilter):
        return y.size // y.shape[1] <= _MOST_WINOGRAD_CELLS
    return not card.is_hopper


def _is_matrix(image: Tensor) -> bool:
    return image.shape[0] == 1 or image.strides[1] == 1 or math.prod(image.shape[2:]) == 1
