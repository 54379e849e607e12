"""Where cuDNN's attention is worth its plan.

On large 16-bit problems that hide nothing but the future, it is up to 1.4 times as fast as
flash.py. But it takes 40 ms or more to plan each new size, so plain calls get it only for a layer's
first few sizes.
"""

import math

from anydnn.arrays.view import Shape
from anydnn.engines import precedents
from anydnn.engines.engine import Target
from anydnn.problems.attention import Attention

_SHORTEST, _FEWEST_SCORES = 65, 1 << 22
_FEW_SIZES, _MOST_LAYERS = 4, 4096

_first_sizes: dict[object, dict[int, Shape]] = {}
"""Never forgotten: the bridges plan the two passes of a call apart, and must get one answer."""


def cudnn_goes_first(problem: Attention, target: Target) -> bool:
    """Never under `deterministic`, where nothing may depend on earlier calls."""
    q, sizes = problem.q, problem.scores_shape
    is_large = min(sizes[2:]) >= _SHORTEST and math.prod(sizes) >= _FEWEST_SCORES
    if (
        not (is_large and problem.is_plain and q.dtype.itemsize == 2)
        or target.options.deterministic
    ):
        return False
    if precedents.are_ignored.get():
        return True
    heads = q.shape[1], problem.k.shape[1], q.shape[3], problem.v.shape[3]
    layer = target.device, q.dtype, heads, problem.causal, bool(problem.statistics)
    if layer not in _first_sizes and len(_first_sizes) >= _MOST_LAYERS:
        return False
    known = _first_sizes.setdefault(layer, {})
    return any(known.setdefault(place, sizes) == sizes for place in range(_FEW_SIZES))
