"""One tile of a convolution with one channel and one filter in each group.

No unfolded window would be used twice, so the taps are summed straight from the patch, with the
inner loop along the longest run of memory: a row of pixels if they are interleaved, else a plane.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import as_strided

from anydnn.arrays.view import Shape
from anydnn.engines.numpy.gemm import Gemm
from anydnn.engines.numpy.host import widen
from anydnn.engines.numpy.sliding import slide
from anydnn.engines.numpy.sums import sum_over

_MANY_ROWS = 8
"""From this many rows on, it pays to keep a copy of a tap's weights for each pixel of a row."""


@dataclass(frozen=True)
class Depthwise(Gemm):
    """Unless it is `interleaved`, the stride must be 1."""

    def arrange(self, w: np.ndarray) -> np.ndarray:
        """As (*taps, groups)."""
        return np.ascontiguousarray(widen(w)[:, 0, 0].transpose(*range(1, w.ndim - 2), 0))

    def forward(
        self, patch: np.ndarray, w: np.ndarray, taps: Shape, y: np.ndarray, direct: bool
    ) -> np.ndarray:
        outputs = y.shape[3:]
        tap_axes, image = _labels(len(taps))
        n, group, *cells = image
        # Taps lie as close as outputs do, so name the loop order: Fortran's, innermost first.
        if self.interleaved:
            seen = slide(patch[:, :, 0], self.window, outputs, taps)
            w = w[..., None, :].repeat(_row_length(y), -2)
            kept = [group, *cells[::-1], n]
            z = y if direct else np.empty_like(y, patch.dtype)
            out = z[:, :, 0].transpose([image.index(axis) for axis in kept])
            row = [*tap_axes, cells[-1], group]
            np.einsum(seen, [*tap_axes, *image], w, row, kept, out=out, order="F")
            return z
        patch = np.ascontiguousarray(patch)
        planes, kept = self._planes(patch, outputs, taps), [cells[0], group, n]
        z = np.einsum(planes, [*tap_axes, *kept[::-1]], w, [*tap_axes, group], kept, order="F")
        return _without_gaps(z.T, patch, y.shape)

    def backward_filter(self, patch: np.ndarray, dy: np.ndarray, taps: Shape) -> np.ndarray:
        rank, outputs = len(taps), dy.shape[3:]
        if self.interleaved:
            tap_axes, image = _labels(rank)
            seen = slide(patch[:, :, 0], self.window, outputs, taps)
            row = [image[-1]] if _row_length(dy) > 1 else []
            kept = [*tap_axes, *row, image[1]]
            sums = np.einsum(seen, [*tap_axes, *image], dy[:, :, 0], image, kept)
        else:
            patch = np.ascontiguousarray(patch)
            planes = self._planes(patch, outputs, taps)
            spaced = np.zeros(planes.shape[rank:], dy.dtype)
            _without_gaps(spaced, patch, dy.shape)[...] = dy
            sums = np.vecdot(planes, spaced)
            if np.isnan(sums).any():  # it may come from a cell that met only the zero in a gap
                return super().backward_filter(patch, dy, taps)
        dw = sum_over(sums.reshape(math.prod(taps), -1, dy.shape[1]), (1,))
        return dw.T.reshape(-1, 1, 1, *taps)

    def backward_data(self, dy: np.ndarray, w: np.ndarray, taps: Shape) -> np.ndarray:
        pixels = dy.transpose(0, *range(3, dy.ndim), 2, 1)
        seen: np.ndarray = np.multiply(
            w.reshape(*taps, *[1] * (dy.ndim - 1), -1), pixels, order="C"
        )
        rank = len(taps)
        return seen.transpose(*range(rank + 1), -1, -2, *range(rank + 1, seen.ndim - 2))

    def _planes(self, patch: np.ndarray, outputs: Shape, taps: Shape) -> np.ndarray:
        """What each tap sees of each packed plane, as one run with gaps between the rows."""
        seen = slide(patch[:, :, 0], self.window, outputs, taps)
        lead, size = len(taps) + 2, patch.itemsize
        reach = sum((n - 1) * step for n, step in zip(outputs, seen.strides[lead:], strict=True))
        return as_strided(
            seen, (*seen.shape[:lead], reach // size + 1), (*seen.strides[:lead], size)
        )


def _labels(rank: int) -> tuple[list[int], list[int]]:
    """For einsum: the axes of the taps, and those of (N, groups, *outputs)."""
    return list(range(rank)), list(range(rank, 2 * rank + 2))


def _row_length(image: np.ndarray) -> int:
    """How many pixels the inner loop should take at once."""
    return image.shape[-1] if len(image) * math.prod(image.shape[3:-1]) >= _MANY_ROWS else 1


def _without_gaps(runs: np.ndarray, patch: np.ndarray, shape: Shape) -> np.ndarray:
    """The image of `shape` within `runs`, whose rows are spaced as those of `patch`."""
    return as_strided(runs, shape, (*runs.strides[:2], 0, *patch.strides[3:]))
