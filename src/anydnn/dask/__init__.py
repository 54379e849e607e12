"""Convolution, its adjoints and pooling on Dask arrays, whose chunks are NumPy or CuPy arrays.

Each function gives what the op of its name would give on the whole array, and computes nothing
until asked. A chunk of the result is that op on the part of the input that it reads, which may
come from any number of chunks, under the `anydnn.options` that held when the graph was built.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

import anydnn as dnn
from anydnn.arrays.operands import prefixed
from anydnn.arrays.view import Shape
from anydnn.dask._adjoints import conv_backward_bias, conv_backward_data, conv_backward_filter
from anydnn.dask._graph import SHARED, as_dask, assembled
from anydnn.dask._spans import Span, divided, unchanged, whole
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph.op import plain
from anydnn.ops.arguments import ActivationName, Ints, LayoutName, Padding, PadMode
from anydnn.problems import pool
from anydnn.problems.layout import Layout
from anydnn.problems.window import Window

__all__ = [
    "avg_pool",
    "conv",
    "conv_backward_bias",
    "conv_backward_data",
    "conv_backward_filter",
    "max_pool",
]

_BATCHED = ("x", "residual")


def conv(
    x: da.Array,
    w: object,
    bias: object = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    padding_mode: PadMode = "zeros",
    dilation: Ints = 1,
    groups: int = 1,
    flip: bool = False,
    residual: da.Array | None = None,
    activation: ActivationName | None = None,
    coef: float | None = None,
    layout: LayoutName = "channels_first",
) -> da.Array:
    """`anydnn.conv` of a Dask array. The result has its channels in one chunk.

    `w` and `bias` are NumPy or CuPy arrays, as the chunks are, or Dask arrays. Every task reads
    the whole of them.

    Examples
    --------
    >>> x = da.arange(6.0, chunks=2).reshape(1, 1, 6)
    >>> y = conv(x, np.array([[[1.0, 10.0]]]), padding="same")
    >>> y.chunks
    ((1,), (1,), (2, 2, 2))
    >>> y.compute()
    array([[[10., 21., 32., 43., 54.,  5.]]])
    """
    return _lazily(dnn.conv, locals())


def max_pool(
    x: da.Array,
    window: Ints,
    *,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    layout: LayoutName = "channels_first",
) -> Any:
    """`anydnn.max_pool` of a Dask array. Indices count the cells of the whole of it."""
    return _lazily(dnn.max_pool, locals())


def avg_pool(
    x: da.Array,
    window: Ints,
    *,
    stride: Ints | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    layout: LayoutName = "channels_first",
) -> da.Array:
    """`anydnn.avg_pool` of a Dask array."""
    return _lazily(dnn.avg_pool, locals())


def _lazily(op: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    given = {name: a for name, a in arguments.items() if name in _BATCHED + SHARED}
    keywords = {name: plain(value) for name, value in arguments.items() if name not in given}
    try:
        arrays = {n: as_dask(n, a) for n, a in given.items() if a is not None or n in ("x", "w")}
        x, layout = arrays["x"], Layout.parse(keywords["layout"])
        spatial = layout.inner("x", x.shape)[2:]
    except (ArgumentError, DTypeError) as error:
        raise prefixed(error, f"{op.__name__}: ") from None
    sample, indices = _sample(op, arrays, keywords), None
    if keywords.pop("return_indices", False):
        sample, indices = sample
    _, channels, *counts = layout.inner("y", sample.shape)

    order = layout.inner("x", tuple(range(x.ndim)))
    batch_chunks, channel_chunks, *chunks = (x.chunks[axis] for axis in order)
    window = _window(layout, spatial, arrays, keywords)
    mode = keywords.get("padding_mode", "zeros")
    axes = [
        unchanged(batch_chunks),
        [Span(channels, whole(channel_chunks))] if "w" in arrays else unchanged(channel_chunks),
        *(divided(window, a, chunks[a], count, mode) for a, count in enumerate(counts)),
    ]
    axes = [axes[order.index(axis)] for axis in range(x.ndim)]
    y = assembled(op, arrays, keywords, axes, order, sample)
    if indices is None:
        return y
    local = assembled(_winners, arrays, keywords, axes, order, indices)
    return y, local.map_blocks(partial(_renumbered, x.chunks, axes, order[2:]), meta=indices)


def _winners(x: Any, **keywords: Any) -> Any:
    return dnn.max_pool(x, return_indices=True, **keywords)[1]


def _renumbered(
    chunks: Sequence[Shape],
    axes: list[list[Span]],
    spatial: Shape,
    local: Any,
    block_id: Shape = (),
) -> Any:
    """From indices among the cells that a chunk of the result has read, to those among all."""
    rest, indices, pitch = local, 0, 1
    for axis in reversed(spatial):
        parts = axes[axis][block_id[axis]].parts
        chunk, _, cells = parts[0]
        assert isinstance(cells, slice)
        start = sum(chunks[axis][:chunk]) + cells.start
        size = sum(part.size for part in parts)
        rest, indices = rest // size, indices + (start + rest % size) * pitch
        pitch *= sum(chunks[axis])
    return np.where(local < 0, local, indices)


def _sample(op: Callable[..., Any], arrays: dict[str, da.Array], keywords: dict[str, Any]) -> Any:
    """On an empty batch the op checks the arguments, and shows the type and sizes of its result."""
    stand_ins = {name: _stand_in(name, a) for name, a in arrays.items()}
    if "residual" in arrays:
        # The op would miss a wrong batch, and quote shapes that the caller never gave.
        _, *sizes = op(**stand_ins | {"residual": None}, **keywords).shape
        shape, given = (len(arrays["x"]), *sizes), arrays["residual"].shape
        if given != shape:
            raise ArgumentError(
                f"conv: residual must have shape {shape}, the result's; got {given}"
            )
    return op(**stand_ins, **keywords)


def _stand_in(name: str, array: da.Array) -> Any:
    shape = (0, *array.shape[1:]) if name in _BATCHED else array.shape
    return np.empty_like(array._meta, shape=shape)


def _window(
    layout: Layout, spatial: Shape, arrays: dict[str, da.Array], keywords: dict[str, Any]
) -> Window:
    stride, padding, dilation = keywords["stride"], keywords["padding"], keywords.get("dilation", 1)
    if "w" in arrays:
        size = layout.inner("w", arrays["w"].shape)[2:]
        return Window.parse(size, spatial, stride, dilation, padding, full=True)
    size, ceil_mode = keywords["window"], keywords["ceil_mode"]
    return pool.parse((0, 0, *spatial), size, stride, padding, dilation, ceil_mode)[0]
