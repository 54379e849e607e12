"""A window sliding over the last axes of a tile, for convolution and pooling, and its adjoint.

What the window sees is shaped (*taps, *leading axes, *outputs). Taps are tiled too, so that
neither a large window nor a large dilation makes a large temporary.
"""

import math
from collections.abc import Callable, Iterator
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import as_strided

from anydnn.arrays import dtypes
from anydnn.arrays.view import Order, Shape
from anydnn.engines.numpy import borders
from anydnn.engines.numpy.sums import total
from anydnn.engines.numpy.tiles import Box, Grid, fit, sizes
from anydnn.problems.window import Window

FEW = 1024
"""A Python step for each tap costs more than its work on fewer elements than this."""


def spanned(window: Window, outputs: Shape, taps: Shape) -> int:
    """How many cells lie under a box of outputs and taps."""
    axes = zip(outputs, window.stride, taps, window.dilation, strict=True)
    return math.prod((o - 1) * s + (t - 1) * d + 1 for o, s, t, d in axes)


def reaching(window: Window, cells: Shape, taps: Shape, outputs: Shape) -> Shape:
    """The most outputs, out of `outputs`, that a box of taps can join to a box of cells."""
    axes = zip(cells, window.stride, taps, window.dilation, outputs, strict=True)
    return tuple(min((n - 1 + (t - 1) * d) // s + 1, o) for n, s, t, d, o in axes)


def fit_window(
    shape: Shape,
    order: Order,
    window: Window,
    cost: Callable[[Shape, Shape], int],
    limit: int,
    of_outputs: bool,
) -> tuple[Shape, Grid]:
    """A tile of `shape`, which counts outputs or cells, and tiles of taps, whose `cost` fits.

    Tiles stay a few windows wide, since neighbours repeat the work on their margins.
    """
    rank = len(window.size)
    steps = window.stride if of_outputs else (1,) * rank

    def least(taps: Shape) -> Shape:
        axes = zip(shape[-rank:], taps, window.dilation, steps, strict=True)
        return (1,) * (len(shape) - rank) + tuple(
            min(n, 4 * (t - 1) * d // s + 1) for n, t, d, s in axes
        )

    taps = fit(window.size, range(rank), limit, lambda taps: cost(least(taps), taps))
    tile = fit(shape, order, limit, lambda tile: cost(tile, taps), least(taps))
    return tile, Grid(window.size, taps)


def under(window: Window, outputs: Box, taps: Box) -> Box:
    """The cells under a box of outputs and taps."""
    axes = zip(outputs, window.stride, taps, window.dilation, window.padding, strict=True)
    return tuple(
        [
            slice(o.start * s + t.start * d - p, (o.stop - 1) * s + (t.stop - 1) * d - p + 1)
            for o, s, t, d, (p, _) in axes
        ]
    )


def slide(patch: np.ndarray, window: Window, outputs: Shape, taps: Shape) -> np.ndarray:
    """What the window sees of the cells under it, as a view."""
    rank = len(taps)
    steps = patch.strides[-rank:]
    # A stride or a dilation that is never taken may be too large for an address.
    by_tap = [b * d * (t > 1) for b, d, t in zip(steps, window.dilation, taps, strict=True)]
    by_output = [b * s * (o > 1) for b, s, o in zip(steps, window.stride, outputs, strict=True)]
    shape = (*taps, *patch.shape[:-rank], *outputs)
    return as_strided(patch, shape, (*by_tap, *patch.strides[:-rank], *by_output))


def unfold(
    x: np.ndarray, window: Window, outputs: Box, taps: Box, mode: str = "zeros", fill: float = 0
) -> np.ndarray:
    """What the window sees of the padded `x`. Integers keep their dtype."""
    dtype = x.dtype if x.dtype.kind in "biu" else None
    patch = borders.read(x, under(window, outputs, taps), mode, fill, dtype)
    return slide(patch, window, sizes(outputs), sizes(taps))


def fold(
    seen: Callable[[Box, Box], np.ndarray],
    window: Window,
    cells: Box,
    outputs: Shape,
    taps: Grid,
    like: np.ndarray,
) -> np.ndarray:
    """The adjoint of `unfold`: for each of `cells`, the sum of the ``seen(outputs, taps)`` on it.

    The result has the leading axes of `like`.
    """
    lead = like.shape[: -len(cells)]

    def term(pairs: tuple[tuple[slice, slice], ...]) -> np.ndarray:
        some_outputs, some_taps = zip(*pairs, strict=True)
        reach = under(window, some_outputs, some_taps)
        shares = seen(some_outputs, some_taps)
        patch = np.zeros_like(shares[(0,) * len(cells)], shape=lead + sizes(reach))
        _scatter(shares, patch, window)
        origins = zip(cells, reach, strict=True)
        return borders.read(
            patch, tuple([slice(c.start - r.start, c.stop - r.start) for c, r in origins])
        )

    axes = zip(
        cells, outputs, taps.cuts, window.stride, window.dilation, window.before, strict=True
    )
    meetings = [list(_meetings(*axis)) for axis in axes]
    if not all(meetings):
        return np.zeros_like(like, dtypes.accumulator(like.dtype), shape=lead + sizes(cells))
    return total(map(term, product(*meetings)))


def _meetings(
    cells: slice, outputs: int, tap_cuts: list[slice], stride: int, dilation: int, before: int
) -> Iterator[tuple[slice, slice]]:
    """On one axis, each run of taps with the outputs that it joins to `cells`."""
    for taps in tap_cuts:
        start = max(-((taps.stop * dilation - dilation - before - cells.start) // stride), 0)
        stop = min((cells.stop - 1 + before - taps.start * dilation) // stride + 1, outputs)
        if start < stop:
            yield slice(start, stop), taps


def _scatter(seen: np.ndarray, patch: np.ndarray, window: Window) -> None:
    """Add each element of `seen` to its cell of `patch`, which is zero."""
    rank = len(window.size)
    taps, outputs = seen.shape[:rank], seen.shape[-rank:]
    count = math.prod(taps)
    target = slide(patch, window, outputs, taps)
    axes = zip(outputs, window.stride, taps, window.dilation, strict=True)
    apart = all(o == 1 or (t - 1) * d < s for o, s, t, d in axes)
    if apart and count > 16:
        target[...] = seen
    elif count <= 16 or (count <= 128 and seen.size >= count * FEW):
        for tap in product(*map(range, taps)):
            cells = target[tap]
            cells += seen[tap]
    else:
        numbers = np.arange(patch.size).reshape(patch.shape)
        places = slide(numbers, window, outputs, taps).ravel()
        patch[...] = np.bincount(places, seen.ravel(), patch.size).reshape(patch.shape)
