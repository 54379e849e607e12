"""The tasks that cut out halos, join them to their chunk, and run an op on that."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise, product
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

import anydnn as dnn
from anydnn import settings
from anydnn.arrays.view import Shape
from anydnn.dask._spans import Part, Span
from anydnn.errors import ArgumentError, DTypeError

SHARED = ("w", "bias")
"""The operands that every task reads whole."""


def as_dask(name: str, array: Any) -> da.Array:
    if not isinstance(array, da.Array):
        if name in SHARED and hasattr(array, "__array_function__"):
            return da.from_array(array, chunks=-1, asarray=False)
        kind = "NumPy, CuPy or Dask array" if name in SHARED else "Dask array (see da.from_array)"
        raise DTypeError(f"{name} must be a {kind}; got {type(array).__name__}")
    if np.isnan(array.shape).any():
        raise ArgumentError(f"{name} has chunks of unknown size; call its compute_chunk_sizes()")
    return array


def assembled(
    op: Callable[..., Any],
    arrays: dict[str, da.Array],
    keywords: dict[str, Any],
    axes: list[list[Span]],
    order: Shape,
    sample: Any,
) -> da.Array:
    """`order` says which of `axes` are the batch, the channels and the spatial ones."""
    x, chunks = arrays["x"], tuple(tuple(span.size for span in spans) for spans in axes)
    others = {n: a.rechunk(-1 if n in SHARED else chunks) for n, a in arrays.items() if n != "x"}
    options = settings.current()._asdict()
    # Dask takes arrays of one name to be equal, and some calls differ only in their spans.
    name = f"{op.__name__}-{tokenize(x, others, keywords, options, axes)}"
    tasks = []
    for index in np.ndindex(*map(len, axes)):
        spans = [axis[i] for axis, i in zip(axes, index, strict=True)]
        pieces = []
        for number, parts in enumerate(product(*(span.parts for span in spans))):
            source = TaskRef((x.name, *(part.chunk for part in parts)))
            shape = tuple(axis[part.chunk] for axis, part in zip(x.chunks, parts, strict=True))
            if not all(map(_is_whole, parts, shape)):
                # A task of its own, so that a halo travels between workers without its chunk.
                cut = partial(_cut, shape, [part.cells for part in parts])
                tasks.append(Task((f"halo-{name}", *index, number), cut, source))
                source = tasks[-1].ref()
            pieces.append(source)
        sizes = [[part.size for part in span.parts] for span in spans]
        padding = tuple(spans[axis].padding for axis in order[2:])
        run = partial(_run, op, options, keywords | {"padding": padding}, sizes)
        operands = {
            n: TaskRef((a.name, *((0,) * a.ndim if n in SHARED else index)))
            for n, a in others.items()
        }
        tasks.append(Task((name, *index), run, List(*pieces), **operands))
    layer = {task.key: task for task in tasks}
    graph = HighLevelGraph.from_collections(name, layer, [x, *others.values()])
    return da.Array(graph, name, chunks, meta=sample)


def _is_whole(part: Part, size: int) -> bool:
    return isinstance(part.cells, slice) and part.size == size


def _check(chunk: Any, shape: Shape) -> None:
    """Dask takes chunks on trust. Joining them would broadcast a wrong size, or drop a mask."""
    if isinstance(chunk, np.ma.MaskedArray):
        raise DTypeError("a chunk is a masked array, and masks are not read; use da.ma.filled")
    if chunk.shape != shape:
        raise ArgumentError(
            f"a chunk of x has shape {chunk.shape} where x.chunks says {shape}; a map_blocks that "
            "changes shapes must be given chunks="
        )


def _cut(shape: Shape, cells: list[Any], chunk: Any) -> Any:
    """A copy, because a view would keep the whole chunk in memory."""
    _check(chunk, shape)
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
    for piece, shape in zip(pieces, product(*sizes), strict=True):
        _check(piece, shape)
    x = pieces[0]
    if len(pieces) > 1:
        x = np.empty_like(x, shape=tuple(map(sum, sizes)), order="C")
        runs = ([slice(*ends) for ends in pairwise([0, *accumulate(axis)])] for axis in sizes)
        for box, piece in zip(product(*runs), pieces, strict=True):
            x[box] = piece
    with dnn.options(**options):
        return op(x, **operands, **keywords)
