"""`anydnn.signal` on Dask arrays. Every task reads the whole of the array that slides."""

from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from anydnn.dask._graph import assembled
from anydnn.dask._spans import divided
from anydnn.ops.signal import correlate
from anydnn.problems.window import Padding, Window


def lazy(op: Callable[..., Any]) -> Callable[..., da.Array]:
    """The op of `anydnn.ops.signal`, for Dask arrays."""
    return partial(_lazily, op)


def _lazily(op: Callable[..., Any], in1: Any, in2: Any, padding: Padding, swaps: bool) -> da.Array:
    x, w = (
        a if isinstance(a, da.Array) else da.from_array(a, chunks=-1, asarray=False)
        for a in ((in2, in1) if swaps else (in1, in2))
    )
    x = _oriented(x, op, swaps)
    ones, keywords = (1,) * x.ndim, {"op": op, "swaps": swaps}
    window = Window(w.shape, ones, ones, padding)
    counts = enumerate(window.outputs(x.shape))
    axes = [divided(window, axis, x.chunks[axis], count, "zeros") for axis, count in counts]
    single = [np.zeros_like(a._meta, shape=ones) for a in (x, w)]
    sample = _slide(single[0], single[1], op, swaps, ((0, 0),) * x.ndim)
    return assembled(_slide, {"x": x, "w": w}, keywords, axes, (0, 0, *range(x.ndim)), sample)


def _slide(x: Any, w: Any, op: Callable[..., Any], swaps: bool, padding: Padding) -> Any:
    return op(*((w, _oriented(x, op, swaps)) if swaps else (x, w)), padding, swaps)


def _oriented(x: Any, op: Callable[..., Any], swaps: bool) -> Any:
    """A correlation reads its second array backwards, so the chunks are taken in that order."""
    return x[(slice(None, None, -1),) * x.ndim] if swaps and op is correlate else x
