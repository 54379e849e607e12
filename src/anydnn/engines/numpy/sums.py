"""Sums that do not drift with their length."""

import math
from collections.abc import Iterable

import numpy as np

_SHORT = 128
"""The most terms that are added one after another in float32."""


def sum_over(values: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """The sum of a tile, keeping its rank and dtype."""
    long = [axis for axis in axes if values.shape[axis] > 1]
    # NumPy adds pairwise only along the axis on which memory runs.
    pairwise = len(long) == 1 and values.strides[long[0]] == values.itemsize
    is_short = math.prod(values.shape[a] for a in long) <= _SHORT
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
