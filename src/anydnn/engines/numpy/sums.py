"""Sums that do not drift with their length."""

import math
from collections.abc import Iterable

import numpy as np

_SHORT, _SHORT_FLOAT64 = 128, 1024
"""The most terms that are added one after another in float32, and in float64 for such data."""


def sum_over(values: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """The sum of a tile, keeping its rank and dtype."""
    long = [axis for axis in axes if values.shape[axis] > 1]
    # NumPy adds pairwise only along the axis on which memory runs.
    pairwise = len(long) == 1 and values.strides[long[0]] == values.itemsize
    count = math.prod(values.shape[a] for a in long)
    if values.dtype == np.float64 and not pairwise and count > _SHORT_FLOAT64:
        outermost = max(long, key=lambda axis: abs(values.strides[axis]))
        return total(sum_over(half, axes) for half in np.array_split(values, 2, outermost))
    is_short = count <= _SHORT
    dtype = None if pairwise or is_short or values.dtype.kind in "iu" else np.float64
    sums: np.ndarray = np.add.reduce(values, axes, dtype, keepdims=True)
    return sums.astype(values.dtype, copy=False)


def total(terms: Iterable[np.ndarray]) -> np.ndarray:
    """The sum of one array or more. It may overwrite the first, and return it."""
    rest = iter(terms)
    result = next(rest)
    dtype = result.dtype
    for count, term in enumerate(rest):
        if count == _SHORT and dtype.kind not in "iu":
            result = result.astype(np.float64, copy=False)
        result += term
    return result.astype(dtype, copy=False)
