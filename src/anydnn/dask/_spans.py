"""Along one axis, the chunks of a result, and the cells of the input that each reads."""

from bisect import bisect_right
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np

from anydnn.arrays.view import Shape
from anydnn.problems.pad import sources_of
from anydnn.problems.window import Window


class Part(NamedTuple):
    """Cells out of one chunk, along one axis."""

    chunk: int
    size: int
    cells: slice | np.ndarray


class Span(NamedTuple):
    """One chunk of the result, along one axis: its size, and the input that it reads."""

    size: int
    parts: list[Part]
    padding: tuple[int, int] = (0, 0)


def whole(chunks: Shape) -> list[Part]:
    return [Part(index, size, slice(0, size)) for index, size in enumerate(chunks)]


def unchanged(chunks: Shape) -> list[Span]:
    return [Span(part.size, [part]) for part in whole(chunks)]


def divided(window: Window, axis: int, chunks: Shape, count: int, mode: str) -> list[Span]:
    """Divide the `count` outputs of an axis. Each goes with the chunk that has its centre."""
    stride, extent, (before, after) = window.stride[axis], window.extent[axis], window.padding[axis]
    edges = [0, *accumulate(chunks)]
    n, reach = edges[-1], (extent - 1) // 2 - before
    cuts = (min(max(-((reach - edge) // stride), 0), count) for edge in edges if 0 < edge < n)
    bounds = sorted({0, *cuts, count})
    if len(bounds) == 2:
        return [Span(count, whole(chunks), (before, after))]
    spans = []
    for first, last in pairwise(bounds):
        # Cells that ceil mode reaches beyond the padding do not count, so they stay left out.
        start, stop = first * stride - before, min((last - 1) * stride - before + extent, n + after)
        left, right = range(start, min(stop, 0)), range(max(start, n), stop)
        cells = inside(edges, max(start, 0), min(stop, n))
        if mode == "zeros":
            spans.append(Span(last - first, cells, (len(left), len(right))))
        else:
            parts = [*_copied(edges, left, mode), *cells, *_copied(edges, right, mode)]
            spans.append(Span(last - first, parts))
    return spans


def inside(edges: list[int], start: int, stop: int) -> list[Part]:
    if start >= stop:
        return [Part(0, 0, slice(0, 0))]
    parts = []
    for chunk in range(bisect_right(edges, start) - 1, bisect_right(edges, stop - 1)):
        low, high = max(start - edges[chunk], 0), min(stop, edges[chunk + 1]) - edges[chunk]
        parts.append(Part(chunk, high - low, slice(low, high)))
    return parts


def _copied(edges: list[int], positions: range, mode: str) -> list[Part]:
    """The cells of the input that the padding at `positions` repeats."""
    parts = []
    cells = sources_of(positions, edges[-1], mode).tolist()
    for chunk, run in groupby(cells, lambda cell: bisect_right(edges, cell) - 1):
        within = np.array(list(run)) - edges[chunk]
        parts.append(Part(chunk, len(within), within))
    return parts
