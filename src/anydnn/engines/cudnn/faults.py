"""The cases on which some versions of cuDNN are known to give wrong results."""

from collections.abc import Callable
from typing import Any, NamedTuple

from anydnn import cudnn
from anydnn.errors import UnsupportedError
from anydnn.problems.attention import Attention, AttentionBackward
from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter, ConvPass
from anydnn.problems.problem import Problem


class Fault(NamedTuple):
    versions: range
    kinds: tuple[type[Problem], ...]
    applies: Callable[[Any], bool]
    what: str


def _is_16_bit_volume(problem: ConvPass) -> bool:
    size = problem.geometry.window.size
    return len(size) == 3 and max(size) > 1 and problem.roles[0].dtype.itemsize == 2


_UNFIXED = range(100000)
"""No version is trusted until it has been seen to be right."""

FAULTS = (
    # Reported on 9.8 and 9.10 for large volumes; PyTorch avoids these versions at every size.
    Fault(
        range(90800, 91500),
        (Conv, ConvBackwardData, ConvBackwardFilter),
        _is_16_bit_volume,
        "16-bit 3-D convolution",
    ),
    # Seen on 9.19 in float32 and float64, where nearly every element was wrong.
    Fault(
        _UNFIXED,
        (ConvBackwardFilter,),
        lambda problem: not problem.geometry.pads_evenly_with_zeros,
        "the gradient of a filter with uneven padding",
    ),
    # Until 9.15.1 the gradient read outside its arrays, and earlier ones mishandled -inf.
    Fault(range(91501), (Attention, AttentionBackward), lambda problem: True, "attention"),
)


def scores_padding(problem: AttentionBackward) -> bool:
    """Whether the graph has to hide the keys past the end itself.

    The gradient kernel works on 128 keys but checks the end in steps of 64, so 64 keys of padding
    can get a score of 0. Their weight ``exp(0 - log-sum-exp)`` overflows where a query's real
    scores are all below about -88, and makes its gradient NaN. Seen on 9.19, even with no mask.
    """
    return problem.k.shape[2] % 128 == 64


def refuse_known(problem: Problem) -> None:
    version = cudnn.version()
    for fault in FAULTS:
        if (
            version in fault.versions
            and isinstance(problem, fault.kinds)
            and fault.applies(problem)
        ):
            raise UnsupportedError(f"version {version} has given wrong results for {fault.what}")
