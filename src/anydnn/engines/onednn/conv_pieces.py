"""Cutting a convolution into the pieces that one primitive each takes.

A piece is a few images, so that their reordered copies stay small. For a filter's gradient it may
also be a part of them. The direct kernels add one position after another in float32, and where the
terms are alike, as on a plain background, all the roundings lean one way.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, product

from anydnn.engines.numpy.tiles import cut, fit
from anydnn.engines.onednn import threads
from anydnn.errors import UnsupportedError
from anydnn.problems.conv import ConvBackwardFilter, ConvPass

_PIECE_BYTES = 16 << 20
_SERIAL_TERMS = 1 << 12
"""The positions that a direct kernel may add in a row."""
_BLOCKED_TERMS = 1 << 16
"""The same for a matrix product, which adds in short blocks."""
_BLOCK = 16
"""The most channels that a thread takes as one."""
_LEAST_SIDE = 6
"""Of a part. Half of it is still enough to keep a padded part as long as the window."""


def batches(problem: ConvPass, name: str) -> list[ConvPass]:
    """The pass over a few images at a time, the largest batch first. `name` is the candidate's."""
    x, w, y = problem.roles
    batch = count = x.shape[0]
    least = threads.allowed()
    if name != "matmul":
        count = max(_PIECE_BYTES, 16 * w.nbytes) * batch // (x.nbytes + y.nbytes)
    if isinstance(problem, ConvBackwardFilter):
        most = _BLOCKED_TERMS
        if _is_direct(name):
            # Threads that have no block of the filter to themselves share out the images.
            least = -(-least // math.prod(-(-n // _BLOCK) for n in w.shape[:2]))
            most = _SERIAL_TERMS
        count = min(count, least * (most // math.prod(y.shape[2:])))
    count = -(-batch // -(-batch // max(count, least)))
    images = problem.among(problem.batched).items()
    return [
        problem.replacing({field: t.slice(0, part.start, part.stop) for field, t in images})
        for part in cut(0, batch, count)
    ]


def parts(problem: ConvPass, name: str) -> Iterator[ConvPass]:
    """Filter gradients over parts of the images, which add up to this one. Other passes whole."""
    outputs = problem.roles[2].shape[2:]
    if not (isinstance(problem, ConvBackwardFilter) and _is_direct(name)):
        yield problem
        return
    floors = tuple(min(n, _LEAST_SIDE) for n in outputs)
    tile = fit(outputs, range(len(outputs)), _SERIAL_TERMS, least=floors)
    counts = [-(-n // side) for n, side in zip(outputs, tile, strict=True)]
    if max(counts) > 1 and not all(t.is_packed() for t in problem.roles):
        raise UnsupportedError("needs packed operands")
    edges = [[n * i // k for i in range(k + 1)] for n, k in zip(outputs, counts, strict=True)]
    for box in product(*map(pairwise, edges)):
        part = problem
        for axis, (start, stop) in enumerate(box):
            if counts[axis] > 1:
                part = _narrowed(part, axis, start, stop)
        yield part


def _is_direct(name: str) -> bool:
    return name not in ("matmul", "channels_first")


def _narrowed(problem: ConvBackwardFilter, axis: int, start: int, stop: int) -> ConvBackwardFilter:
    """To these outputs along a spatial axis, and the cells that they see."""
    window = problem.geometry.window
    first = start * window.stride[axis] - window.before[axis]
    end = first + (stop - start - 1) * window.stride[axis] + window.extent[axis]
    padding = list(window.padding)
    padding[axis] = max(-first, 0), max(end - problem.x.shape[axis + 2], 0)
    return replace(
        problem,
        dy=problem.dy.slice(axis + 2, start, stop),
        x=problem.x.slice(axis + 2, max(first, 0), end),
        geometry=replace(problem.geometry, window=replace(window, padding=tuple(padding))),
    )
