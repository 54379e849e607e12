"""Convolution and pooling on Dask arrays, whose chunks are NumPy or CuPy arrays.

Each function gives what the op of its name would give on the whole array, and computes nothing
until asked. A chunk of the result is that op on the part of the input that it reads, which may
come from any number of chunks, under the `anydnn.options` that held when the graph was built.
"""

from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from itertools import accumulate, groupby, pairwise, product
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

import anydnn as dnn
from anydnn import settings
from anydnn.arrays.operands import is_array, prefixed
from anydnn.arrays.view import Shape
from anydnn.engines.numpy.borders import _sources
from anydnn.errors import ArgumentError, DTypeError
from anydnn.ops.arguments import ActivationName, Ints, LayoutName, Padding, PadMode
from anydnn.planning.op import plain
from anydnn.problems import pool
from anydnn.problems.layout import Layout
from anydnn.problems.window import Window

__all__ = ["avg_pool", "conv", "max_pool"]

_BATCHED = ("x", "residual")
_SHARED = ("w", "bias")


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

    `w` and `bias` are arrays on the device of the chunks, or Dask arrays. Every task reads the
    whole of them.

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
    layout: LayoutName = "channels_first",
) -> da.Array:
    """`anydnn.max_pool` of a Dask array."""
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


class _Part(NamedTuple):
    """Cells out of one chunk, along one axis."""

    chunk: int
    size: int
    cells: slice | np.ndarray


class _Span(NamedTuple):
    """One chunk of the result, along one axis: its size, and the input that it reads."""

    size: int
    parts: list[_Part]
    padding: tuple[int, int] = (0, 0)


def _lazily(op: Callable[..., Any], arguments: dict[str, Any]) -> da.Array:
    given = {name: a for name, a in arguments.items() if name in _BATCHED + _SHARED}
    keywords = {name: plain(value) for name, value in arguments.items() if name not in given}
    try:
        arrays = {n: _as_dask(n, a) for n, a in given.items() if a is not None or n in ("x", "w")}
        x, layout = arrays["x"], Layout.parse(keywords["layout"])
        spatial = layout.inner("x", x.shape)[2:]
        if "residual" in arrays and arrays["residual"].shape[:1] != x.shape[:1]:
            raise ArgumentError(
                f"residual must have the batch of x, {len(x)}; got shape {arrays['residual'].shape}"
            )
    except (ArgumentError, DTypeError) as error:
        raise prefixed(error, f"{op.__name__}: ") from None
    # On an empty batch the op checks the arguments, and shows the type and sizes of its result.
    sample = op(**{name: _stand_in(name, a) for name, a in arrays.items()}, **keywords)
    _, channels, *counts = layout.inner("y", sample.shape)

    order = layout.inner("x", tuple(range(x.ndim)))
    batch_chunks, channel_chunks, *chunks = (x.chunks[axis] for axis in order)
    window = _window(layout, spatial, arrays, keywords)
    mode = keywords.get("padding_mode", "zeros")
    axes = [
        _unchanged(batch_chunks),
        [_Span(channels, _whole(channel_chunks))] if "w" in arrays else _unchanged(channel_chunks),
        *(_spans(window, a, chunks[a], count, mode) for a, count in enumerate(counts)),
    ]
    return _graph(
        op, arrays, keywords, [axes[order.index(a)] for a in range(x.ndim)], order, sample
    )


def _as_dask(name: str, array: Any) -> da.Array:
    if name in _SHARED and is_array(array) and not isinstance(array, da.Array):
        return da.from_array(array, chunks=-1, asarray=False)
    if not isinstance(array, da.Array):
        hint = "an array" if name in _SHARED else "a Dask array, as dask.array.from_array makes"
        raise DTypeError(f"{name} must be {hint}; got {type(array).__name__}")
    if np.isnan(array.shape).any():
        raise ArgumentError(f"{name} has chunks of unknown size; call its compute_chunk_sizes()")
    return array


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


def _whole(chunks: Shape) -> list[_Part]:
    return [_Part(index, size, slice(0, size)) for index, size in enumerate(chunks)]


def _unchanged(chunks: Shape) -> list[_Span]:
    return [_Span(part.size, [part]) for part in _whole(chunks)]


def _spans(window: Window, axis: int, chunks: Shape, count: int, mode: str) -> list[_Span]:
    """Divide the `count` outputs of an axis. Each goes with the chunk that has its centre."""
    stride, extent, (before, after) = window.stride[axis], window.extent[axis], window.padding[axis]
    edges = [0, *accumulate(chunks)]
    n, reach = edges[-1], (extent - 1) // 2 - before
    cuts = (min(max(-((reach - edge) // stride), 0), count) for edge in edges if 0 < edge < n)
    bounds = sorted({0, *cuts, count})
    if len(bounds) == 2:
        return [_Span(count, _whole(chunks), (before, after))]
    spans = []
    for first, last in pairwise(bounds):
        # Cells that ceil mode reaches beyond the padding do not count, so they stay left out.
        start, stop = first * stride - before, min((last - 1) * stride - before + extent, n + after)
        left, right = range(start, min(stop, 0)), range(max(start, n), stop)
        inside = _inside(edges, max(start, 0), min(stop, n))
        if mode == "zeros":
            spans.append(_Span(last - first, inside, (len(left), len(right))))
        else:
            parts = [*_copied(edges, left, mode), *inside, *_copied(edges, right, mode)]
            spans.append(_Span(last - first, parts))
    return spans


def _inside(edges: list[int], start: int, stop: int) -> list[_Part]:
    if start >= stop:
        return [_Part(0, 0, slice(0, 0))]
    parts = []
    for chunk in range(bisect_right(edges, start) - 1, bisect_right(edges, stop - 1)):
        low, high = max(start - edges[chunk], 0), min(stop, edges[chunk + 1]) - edges[chunk]
        parts.append(_Part(chunk, high - low, slice(low, high)))
    return parts


def _copied(edges: list[int], positions: range, mode: str) -> list[_Part]:
    """The cells of the input that the padding at `positions` repeats."""
    parts = []
    cells = _sources(positions, edges[-1], mode).tolist()
    for chunk, run in groupby(cells, lambda cell: bisect_right(edges, cell) - 1):
        within = np.array(list(run)) - edges[chunk]
        parts.append(_Part(chunk, len(within), within))
    return parts


def _graph(
    op: Callable[..., Any],
    arrays: dict[str, da.Array],
    keywords: dict[str, Any],
    axes: list[list[_Span]],
    order: Shape,
    sample: Any,
) -> da.Array:
    """`order` says which of `axes` are the batch, the channels and the spatial ones."""
    x, chunks = arrays["x"], tuple(tuple(span.size for span in spans) for spans in axes)
    others = {n: a.rechunk(-1 if n in _SHARED else chunks) for n, a in arrays.items() if n != "x"}
    options = settings.current()._asdict()
    name = f"{op.__name__}-{tokenize(x, others, keywords, options)}"
    tasks = []
    for index in np.ndindex(*map(len, axes)):
        spans = [axis[i] for axis, i in zip(axes, index, strict=True)]
        pieces = []
        for number, parts in enumerate(product(*(span.parts for span in spans))):
            source = TaskRef((x.name, *(part.chunk for part in parts)))
            if not all(map(_is_whole, parts, x.chunks)):
                # A task of its own, so that a halo travels between workers without its chunk.
                cells = [part.cells for part in parts]
                tasks.append(Task((f"halo-{name}", *index, number), partial(_cut, cells), source))
                source = tasks[-1].ref()
            pieces.append(source)
        sizes = [[part.size for part in span.parts] for span in spans]
        padding = tuple(spans[axis].padding for axis in order[2:])
        run = partial(_run, op, options, keywords | {"padding": padding}, sizes)
        operands = {
            n: TaskRef((a.name, *((0,) * a.ndim if n in _SHARED else index)))
            for n, a in others.items()
        }
        tasks.append(Task((name, *index), run, List(*pieces), **operands))
    layer = {task.key: task for task in tasks}
    graph = HighLevelGraph.from_collections(name, layer, [x, *others.values()])
    return da.Array(graph, name, chunks, meta=sample)


def _is_whole(part: _Part, chunks: Shape) -> bool:
    return isinstance(part.cells, slice) and part.size == chunks[part.chunk]


def _cut(cells: list[Any], chunk: Any) -> Any:
    """A copy, because a view would keep the whole chunk in memory."""
    chunk = chunk[tuple(run if isinstance(run, slice) else slice(None) for run in cells)]
    for axis, run in enumerate(cells):
        if not isinstance(run, slice):
            chunk = chunk[(slice(None),) * axis + (run,)]
    return chunk.copy()


def _run(
    op: Callable[..., Any],
    options: dict[str, Any],
    keywords: dict[str, Any],
    sizes: list[list[int]],
    pieces: list[Any],
    **operands: Any,
) -> Any:
    x = pieces[0]
    if len(pieces) > 1:
        x = np.empty_like(x, shape=tuple(map(sum, sizes)), order="C")
        runs = ([slice(*ends) for ends in pairwise([0, *accumulate(axis)])] for axis in sizes)
        for box, piece in zip(product(*runs), pieces, strict=True):
            x[box] = piece
    with dnn.options(**options):
        return op(x, **operands, **keywords)
