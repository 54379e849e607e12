"""The two ways in which callers lay out a batch of sequences. `anydnn.rnn` takes the padded one."""

from typing import Any

import numpy as np

from anydnn.compat.cupy_cudnn._arguments import Array
from anydnn.errors import ArgumentError, DTypeError
from anydnn.problems import checks


class Padded:
    """With the length of each sequence."""

    ndim, form = 3, "(T, N, features)"

    def __init__(self, lengths: Any, batch: int) -> None:
        self.lengths = lengths

    def padded(self, name: str, xs: Array) -> Array:
        return xs

    def restored(self, xs: Array) -> Array:
        return xs


class Packed:
    """Step after step, with the size of the batch at each step."""

    ndim, form = 2, "(sum(lengths), features)"

    def __init__(self, lengths: Any, batch: int) -> None:
        if not np.iterable(lengths):
            raise DTypeError(f"lengths must be a sequence of integers; got {lengths!r}")
        sizes = np.array([checks.integer("lengths", size, 0) for size in lengths], int)
        if (np.diff(sizes, prepend=batch) > 0).any():
            raise ArgumentError(
                f"lengths is the size of the batch at each step, so it must not rise, nor pass the "
                f"{batch} of hx; got {sizes.tolist()}"
            )
        is_present = np.arange(batch) < sizes[:, None]
        self._shape = is_present.shape
        self._rows = np.flatnonzero(is_present)
        self.lengths = None if is_present.all() else is_present.sum(axis=0)

    def padded(self, name: str, xs: Array) -> Array:
        if xs.shape[:-1] != self._rows.shape:
            raise ArgumentError(
                f"{name} must have shape {self.form}, with {len(self._rows)} rows; got {xs.shape}"
            )
        if self.lengths is None:
            return xs.reshape(*self._shape, xs.shape[1])
        wide = np.zeros_like(xs, shape=(*self._shape, xs.shape[1]), order="C")
        wide.reshape(-1, xs.shape[1])[self._rows] = xs
        return wide

    def restored(self, xs: Array) -> Array:
        rows = xs.reshape(-1, xs.shape[2])
        return rows if self.lengths is None else rows[self._rows]
