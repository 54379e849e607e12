"""`anydnn.ndimage` on Dask arrays. A chunk is filtered with its halo, and then cropped."""

import math
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any

import dask.array as da
import numpy as np

from anydnn.arrays.host import HostData
from anydnn.arrays.view import Shape
from anydnn.dask._graph import as_dask, assembled
from anydnn.dask._spans import Span, divided, unchanged, whole
from anydnn.ops import filter
from anydnn.problems.window import Padding, Window


def lazily(x: da.Array, recipe: filter.Recipe, w: Any) -> da.Array:
    """As the op. Each term is an array of its own, since their modes may differ."""
    x = as_dask("input", x)
    results, start, is_known = [], 0, isinstance(w, HostData)
    for stages in recipe.terms:
        stop = start + sum(math.prod(size) for _, size, _, _ in stages)
        keywords = {"w": w.values[start:stop] if is_known else w, "is_known": is_known}
        results.append(_term(x, stages, keywords | {"recipe": replace(recipe, terms=(stages,))}))
        start = stop
    return reduce(add, results)


def _term(x: da.Array, stages: tuple[filter.Fields, ...], keywords: dict[str, Any]) -> da.Array:
    # Where Dask adds terms, it would broadcast an axis of one cell over its empty chunks.
    axes = [[span for span in unchanged(sizes) if span.size or not x.size] for sizes in x.chunks]
    reaches = [0] * x.ndim
    for _, size, before, mode in stages if x.size else ():
        for axis, taps in enumerate(size):
            if taps == 1:
                continue
            if taps >= x.shape[axis]:
                axes[axis] = [Span(x.shape[axis], whole(x.chunks[axis]))]
                continue
            # A halo on both sides gives a chunk at an edge all the cells that it mirrors.
            reaches[axis] = reach = max(before[axis], size[axis] - 1 - before[axis])
            window = Window((2 * reach + 1,), (1,), (1,), ((reach, reach),))
            copied = mode if mode == "circular" else "zeros"
            axes[axis] = divided(window, 0, x.chunks[axis], x.shape[axis], copied)
    keywords |= {"reaches": tuple(reaches)}
    empty = np.empty_like(x._meta, shape=(0,) * x.ndim)
    sample = ndimage(empty, padding=tuple((n, n) for n in reaches), **keywords)
    return assembled(ndimage, {"x": x}, keywords, axes, (0, 0, *range(x.ndim)), sample)


def ndimage(
    x: Any, w: Any, is_known: bool, recipe: filter.Recipe, reaches: Shape, padding: Padding
) -> Any:
    """One chunk. `padding` says how much of each halo lies beyond the array, and so is missing."""
    y = filter.ndimage(x, recipe, HostData(w, w.dtype) if is_known else w)
    halos = zip(y.shape, reaches, padding, strict=True)
    kept = [slice(reach - a, n - reach + b) for n, reach, (a, b) in halos]
    return y[*kept, ...]
