"""One tile of a convolution as matrix products, one for each group.

Images are shaped (N, groups, channels, *spatial), and filters (groups, K, C, *taps). A patch is
the cells under a tile's outputs, with their padding.
"""

import math
from dataclasses import dataclass

import numpy as np

from anydnn.arrays.view import Order, Shape
from anydnn.engines.numpy.host import widen
from anydnn.engines.numpy.products import matmul
from anydnn.engines.numpy.sliding import slide
from anydnn.problems.problem import Tensor
from anydnn.problems.window import Window


@dataclass(frozen=True)
class Gemm:
    window: Window
    interleaved: bool
    """Whether unfolded windows keep their channels together in memory, rather than their rows."""

    def arrange(self, w: np.ndarray) -> np.ndarray:
        """Filters as matrices, which many tiles can share."""
        axes = (0, 1, *range(3, w.ndim), 2) if self.interleaved else range(w.ndim)
        return _matrices(widen(w).transpose(axes), 1)

    def forward(
        self, patch: np.ndarray, w: np.ndarray, taps: Shape, y: np.ndarray, direct: bool
    ) -> np.ndarray:
        """A result with the shape and the order of `y`. If `direct`, it may be written there."""
        n, groups, k, *outputs = y.shape
        columns = self._columns(patch, tuple(outputs), taps)
        by_position = _is_interleaved(y)
        if direct:
            moved = _channels_last(y) if by_position else _channels_first(y)
            out = _matrices_in_place(moved, moved.ndim - 2 if by_position else 1)
            if out is not None:
                multiply(w, columns, by_position, out.mT if by_position else out)
                return y
        z = multiply(w, columns, by_position).reshape(groups, k, n, *outputs)
        return z.transpose(2, 0, 1, *range(3, z.ndim))

    def backward_filter(self, patch: np.ndarray, dy: np.ndarray, taps: Shape) -> np.ndarray:
        groups, c = patch.shape[1:3]
        dw = multiply(_rows(dy), self._columns(patch, dy.shape[3:], taps).mT)
        if self.interleaved:
            return dw.reshape(groups, -1, *taps, c).transpose(0, 1, -1, *range(2, 2 + len(taps)))
        return dw.reshape(groups, -1, c, *taps)

    def backward_data(self, dy: np.ndarray, w: np.ndarray, taps: Shape) -> np.ndarray:
        """The gradient of what the window sees."""
        n, groups, _, *outputs = dy.shape
        columns = multiply(w.mT, _rows(dy), self.interleaved)
        window = (*taps, -1) if self.interleaved else (-1, *taps)
        seen = columns.reshape(groups, *window, n, *outputs)
        return seen.transpose(np.argsort(self._column_axes(len(taps))))

    def _column_axes(self, rank: int) -> Order:
        """The axes of what the window sees, as (group, *one window, *its position)."""
        taps, (n, group, c), outputs = (
            range(rank),
            range(rank, rank + 3),
            range(rank + 3, 2 * rank + 3),
        )
        return (group, *((*taps, c) if self.interleaved else (c, *taps)), n, *outputs)

    def _columns(self, patch: np.ndarray, outputs: Shape, taps: Shape) -> np.ndarray:
        """Matrices with a column for each position of the window."""
        rank = len(taps)
        if self.interleaved != _is_interleaved(patch) and math.prod(taps) > 1:
            # Transpose once, not once for each tap.
            end = patch.ndim - 1 if self.interleaved else 2
            patch = np.moveaxis(np.ascontiguousarray(np.moveaxis(patch, 2, end)), end, 2)
        seen = slide(patch, self.window, outputs, taps).transpose(self._column_axes(rank))
        if self.interleaved:
            moved = seen.transpose(0, *range(rank + 2, seen.ndim), *range(1, rank + 2))
            return _matrices(moved, rank + 1).mT
        return _matrices(seen, rank + 1)


def _is_interleaved(image: np.ndarray) -> bool:
    return image.shape[2] > 1 and image.strides[2] == image.itemsize


def _channels_first(image: np.ndarray) -> np.ndarray:
    return image.transpose(1, 2, 0, *range(3, image.ndim))


def _channels_last(image: np.ndarray) -> np.ndarray:
    return image.transpose(1, 0, *range(3, image.ndim), 2)


def _rows(image: np.ndarray) -> np.ndarray:
    """Matrices with a row for each channel."""
    if _is_interleaved(image):
        return _matrices(_channels_last(image), image.ndim - 2).mT
    return _matrices(_channels_first(image), 1)


def _matrices_in_place(array: np.ndarray, row_axes: int) -> np.ndarray | None:
    """`array` as a stack of matrices along its first axis, if BLAS can take it as it lies."""
    rows = math.prod(array.shape[1 : 1 + row_axes])
    try:
        stack = array.reshape(len(array), rows, -1, copy=False)
    except ValueError:
        return None
    return stack if is_blas_matrix(stack.shape[1:], stack.strides[1:], stack.itemsize) else None


def suits_blas(tensor: Tensor) -> bool:
    """Whether BLAS can take the matrices on its last two axes. NumPy would copy any other whole."""
    size = tensor.dtype.itemsize
    is_plain = size > 2 and tensor.alignment >= size and not tensor.blend
    return is_plain and is_blas_matrix(tensor.shape[-2:], tensor.strides[-2:])


def is_blas_matrix(shape: Shape, strides: Shape, unit: int = 1) -> bool:
    """Whether its rows, or else its columns, are packed and in order. An element takes `unit`."""
    (rows, columns), (down, across) = shape, strides
    by_row = (across == unit or columns == 1) and (down >= columns * unit or rows == 1)
    return by_row or ((down == unit or rows == 1) and (across >= rows * unit or columns == 1))


def _matrices(array: np.ndarray, row_axes: int) -> np.ndarray:
    stack = _matrices_in_place(array, row_axes)
    if stack is None:
        return array.copy().reshape(len(array), math.prod(array.shape[1 : 1 + row_axes]), -1)
    return stack


def multiply(
    a: np.ndarray, b: np.ndarray, by_column: bool = False, out: np.ndarray | None = None
) -> np.ndarray:
    """``a @ b``, which lies in memory row by row, or `by_column`."""
    if by_column:
        return multiply(b.mT, a.mT, False, None if out is None else out.mT).mT
    # NumPy's matmul leaves BLAS for a slow loop when there is nothing to sum.
    product: np.ndarray = (np.multiply if a.shape[-1] == 1 else matmul)(a, b, out=out)
    return product
