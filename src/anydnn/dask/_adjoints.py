"""The adjoints of a convolution on Dask arrays."""

import math
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

import anydnn as dnn
from anydnn.arrays import dtypes
from anydnn.arrays.operands import prefixed
from anydnn.arrays.view import Shape
from anydnn.dask._graph import as_dask, assembled
from anydnn.dask._spans import Span, divided, inside, unchanged, whole
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph.op import plain
from anydnn.ops.arguments import Ints, LayoutName, Padding, PadMode, Sizes
from anydnn.ops.conv_passes import Convolution
from anydnn.problems import checks
from anydnn.problems.layout import Layout
from anydnn.problems.pad import sources_of
from anydnn.problems.window import Window


class _Parsed(NamedTuple):
    dy: da.Array
    other: da.Array
    shape: Shape
    """Of the result."""
    passes: Convolution
    order: Shape
    """Where the batch, the channels and the spatial axes are."""
    keywords: dict[str, Any]


def conv_backward_data(
    dy: da.Array,
    w: object,
    x_shape: Sizes,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    padding_mode: PadMode = "zeros",
    dilation: Ints = 1,
    groups: int = 1,
    flip: bool = False,
    layout: LayoutName = "channels_first",
) -> da.Array:
    """`anydnn.conv_backward_data` of a Dask array. `w` is as for `conv`.

    Examples
    --------
    >>> dy = da.ones((1, 1, 4), chunks=2)
    >>> conv_backward_data(dy, np.array([[[1.0, 10.0]]]), (1, 1, 5)).compute()
    array([[[ 1., 11., 11., 11., 10.]]])
    """
    parsed = _parse("conv_backward_data", "w", "x_shape", locals())
    dy, filters, shape, passes, order, keywords = parsed
    window, mode = passes.geometry.window, passes.geometry.padding_mode
    batch, channels, *spatial = order
    empty = np.empty_like(dy._meta, shape=(0, *dy.shape[1:]))
    weights = np.empty_like(filters._meta, shape=filters.shape)
    sample = dnn.conv_backward_data(empty, weights, (0, *shape[1:]), **keywords)

    # Other padding than zeros gets its sums too, which are then added to the cells that it copies.
    margins = [(0, 0) if mode == "zeros" else pair for pair in window.padding]
    axes = {batch: unchanged(dy.chunks[0])}
    axes[channels] = [Span(shape[channels], whole(dy.chunks[channels]))]
    for a, axis in enumerate(spatial):
        axes[axis] = _gathered(window, a, dy.chunks[axis], shape[axis], margins[a])
    keywords = keywords | {"padding_mode": "zeros", "window": window}
    spans = [axes[axis] for axis in range(dy.ndim)]
    dx = assembled(_backward_data, {"x": dy, "w": filters}, keywords, spans, order, sample)
    for axis, pair in zip(spatial, margins, strict=True):
        dx = _folded(dx, axis, pair, mode) if any(pair) else dx
    return dx


def conv_backward_filter(
    dy: da.Array,
    x: da.Array,
    w_shape: Sizes,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    padding_mode: PadMode = "zeros",
    dilation: Ints = 1,
    groups: int = 1,
    flip: bool = False,
    layout: LayoutName = "channels_first",
) -> da.Array:
    """`anydnn.conv_backward_filter` of two Dask arrays: the sum of those of their chunks."""
    dy, x, shape, passes, order, keywords = _parse("conv_backward_filter", "x", "w_shape", locals())
    window, mode = passes.geometry.window, passes.geometry.padding_mode
    batch, channels, *spatial = order
    keywords = keywords | {"w_shape": shape}
    empty = [np.empty_like(a._meta, shape=(0, *a.shape[1:])) for a in (dy, x)]
    dtype = dnn.conv_backward_filter(*empty, **keywords).dtype  # in the machine's byte order

    axes = {batch: unchanged(x.chunks[0])}
    axes[channels] = [Span(dy.shape[channels], whole(x.chunks[channels]))]
    for a, axis in enumerate(spatial):
        axes[axis] = divided(window, a, x.chunks[axis], dy.shape[axis], mode)
    spans = [axes[axis] for axis in range(x.ndim)]
    sample = x._meta.astype(dtypes.accumulator(dtype))
    terms = assembled(_backward_filter, {"x": x, "dy": dy}, keywords, spans, order, sample)
    chunks = [(math.prod(shape),) if a == channels else (1,) * len(axes[a]) for a in range(x.ndim)]
    terms = da.Array(terms.dask, terms.name, chunks, meta=sample)
    return terms.sum((batch, *spatial)).reshape(shape).astype(dtype)


def conv_backward_bias(dy: da.Array, *, layout: LayoutName = "channels_first") -> da.Array:
    """`anydnn.conv_backward_bias` of a Dask array."""
    try:
        dy = as_dask("dy", dy)
    except (ArgumentError, DTypeError) as error:
        raise prefixed(error, "conv_backward_bias: ") from None
    empty = np.empty_like(dy._meta, shape=(0,) * dy.ndim)
    dtype = dnn.conv_backward_bias(empty, layout=layout).dtype  # in the machine's byte order
    batch, _, *spatial = Layout.parse(layout).inner("dy", tuple(range(dy.ndim)))
    return dy.sum((batch, *spatial), dtypes.accumulator(dtype)).astype(dtype)


def _parse(op: str, operand: str, result: str, arguments: dict[str, Any]) -> _Parsed:
    keywords = {n: plain(a) for n, a in arguments.items() if n not in ("dy", operand)}
    try:
        dy, other = as_dask("dy", arguments["dy"]), as_dask(operand, arguments[operand])
        shape = checks.sizes(result, keywords.pop(result))
        pairs = [(result, shape), (operand, other.shape)]
        names, shapes = zip(*(pairs if operand == "w" else pairs[::-1]), strict=True)
        passes, expected = Convolution.plain(*shapes, names=names, **keywords)
        if dy.shape != expected:
            raise ArgumentError(
                f"dy must have shape {expected}, that of the forward result for these shapes and "
                f"keywords; got {dy.shape}"
            )
    except (ArgumentError, DTypeError) as error:
        raise prefixed(error, f"{op}: ") from None
    return _Parsed(
        dy, other, shape, passes, passes.layout.inner("dy", tuple(range(dy.ndim))), keywords
    )


def _gathered(
    window: Window, axis: int, chunks: Shape, size: int, margins: tuple[int, int]
) -> list[Span]:
    """Divide the cells of an axis, with `margins`, and find the outputs that each part feeds.

    A span's padding leads from all the cells under those outputs to its own, and may be negative.
    """
    stride, extent, before = window.stride[axis], window.extent[axis], window.before[axis]
    edges = [0, *accumulate(chunks)]
    cuts = (edge * stride - before + (extent - 1) // 2 for edge in edges[1:-1])
    bounds = sorted({-margins[0], *(cut for cut in cuts if 0 < cut < size), size + margins[1]})
    spans = []
    for start, stop in pairwise(bounds):
        first = min(max((start + before - extent) // stride + 1, 0), edges[-1] - 1)
        last = max(min((stop - 1 + before) // stride, edges[-1] - 1), first)
        padding = first * stride - before - start, stop - (last * stride - before + extent)
        spans.append(Span(stop - start, inside(edges, first, last + 1), padding))
    return spans or [Span(0, whole(chunks), (0, -(edges[-1] - 1) * stride - extent))]


def _backward_data(dy: Any, w: Any, window: Window, padding: Any, **keywords: Any) -> Any:
    layout = Layout.parse(keywords["layout"])
    (batch, _, *counts), (_, channels, *_) = (
        layout.inner("dy", dy.shape),
        layout.inner("w", w.shape),
    )
    axes = zip(counts, window.stride, window.extent, strict=True)
    covered = [(n - 1) * stride + extent for n, stride, extent in axes]
    lead = batch, channels * keywords["groups"]
    sums = dnn.conv_backward_data(dy, w, layout.outer((*lead, *covered)), **keywords)
    sizes, sources, targets = [], [slice(None)] * 2, [slice(None)] * 2
    for n, (before, after) in zip(covered, padding, strict=True):
        count = max(n + min(before, 0) + min(after, 0), 0)
        sizes.append(n + before + after)
        sources.append(slice(max(-before, 0), max(-before, 0) + count))
        targets.append(slice(max(before, 0), max(before, 0) + count))
    dx, places = np.zeros_like(sums, shape=layout.outer((*lead, *sizes))), tuple(range(dy.ndim))
    target, source = (tuple(box[a] for a in layout.outer(places)) for box in (targets, sources))
    dx[target] = sums[source]
    return dx


def _folded(padded: da.Array, axis: int, margins: tuple[int, int], mode: str) -> da.Array:
    """The adjoint of padding one axis."""
    (before, after), size = margins, padded.shape[axis] - sum(margins)

    def cut(start: int, stop: int) -> da.Array:
        return padded[(slice(None),) * axis + (slice(start, stop),)]

    cells = cut(before, before + size)
    edges = [0, *accumulate(cells.chunks[axis])]
    slabs = [cut(before + start, before + stop) for start, stop in pairwise(edges)]
    for positions in filter(None, (range(-before, 0), range(size, size + after))):
        margin = cut(before + positions.start, before + positions.stop).rechunk({axis: -1})
        sources = sources_of(positions, size, mode).tolist()
        for index, (start, stop) in enumerate(pairwise(edges)):
            if moves := [
                (i, cell - start) for i, cell in enumerate(sources) if start <= cell < stop
            ]:
                add, slab = partial(_added, axis, moves), slabs[index]
                slabs[index] = da.map_blocks(add, slab, margin, chunks=slab.chunks, meta=slab._meta)
    return da.concatenate(slabs, axis)


def _added(axis: int, moves: list[tuple[int, int]], chunk: Any, margin: Any) -> Any:
    chunk = chunk.copy()
    for source, target in moves:
        chunk.swapaxes(axis, 0)[target] += margin.swapaxes(axis, 0)[source]
    return chunk


def _backward_filter(x: Any, dy: Any, **keywords: Any) -> Any:
    """One chunk's term, in a row along the axis of the channels."""
    dtype = dtypes.accumulator(x.dtype.newbyteorder("="))
    out = np.empty_like(x, dtype, "C", shape=keywords["w_shape"])
    dnn.conv_backward_filter(dy, x, out=out, **keywords)
    return out.reshape(Layout.parse(keywords["layout"]).outer((1, -1, *[1] * (x.ndim - 2))))
