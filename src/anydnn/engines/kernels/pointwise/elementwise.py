"""Elementwise problems, on elementwise.cu."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from anydnn.arrays import dtypes
from anydnn.cuda import memory
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.kernels.expression import copies, functor
from anydnn.engines.kernels.indexing import Walk, divisor, index_type, pack_width
from anydnn.engines.kernels.inputs import sources, with_immediates
from anydnn.engines.kernels.launches import Launch, assemble, blocks, instance
from anydnn.problems.elementwise import Apply, Copy, Fill, Upload
from anydnn.problems.expression import X
from anydnn.problems.problem import Tensor

_TILE = 64
_THREADS = 128
_PACK_BYTES = 16
_FEW = 1 << 20
"""The elements below which the time is that of one thread, and so threads take little."""


def applying(work: Apply) -> Launch:
    # C++ has no empty arrays, so a constant gets an input that it does not read.
    inputs = work.inputs or work.ys[:1]
    most = copies(work.expressions, len(inputs))
    return _mapping(*functor(*work.expressions), work.arithmetic, inputs, work.ys, most)


def _converting(x: Tensor, y: Tensor) -> Launch:
    """A number from the host stays float64, so that it is rounded once."""
    wide = dtypes.FLOAT32 if y.dtype in dtypes.FLOATS or y.dtype.kind == "b" else y.dtype
    wide = dtypes.FLOAT64 if dtypes.FLOAT64 in (x.dtype, y.dtype) else wide
    return _mapping("Identity", 0, wide, [x], [y], copies([X], 1))


def _mapping(
    function: str,
    constant: object,
    arithmetic: dtypes.DType,
    inputs: Sequence[Tensor],
    ys: Sequence[Tensor],
    most: int,
) -> Launch:
    """``ys = function(inputs)``, for a functor whose fields are `constant`.

    A thread takes no more than `most` elements.
    """
    inputs = [tensor.broadcast(ys[0].shape) for tensor in inputs]
    tensors = [*inputs, *ys]
    walk = Walk.of(tensors, ys[0].order)
    size, strides = walk.axes[-1]
    # Along a single axis, elements after the last whole pack are taken singly.
    whole = size - size % _PACK_BYTES if walk.rank == 1 and size > _PACK_BYTES else size
    width = min(pack_width(tensors, whole, strides, repeats=True), most)
    unroll = 1 if walk.size < _FEW else _unroll(width, max(y.dtype.itemsize for y in ys), inputs)
    walk, unroll, rest = walk.in_packs(width), min(unroll, most // width), size % width
    sinks = instance("Outputs", *(instance("Output", y.dtype, y.blend) for y in ys))
    operands = arithmetic, sources(inputs, strides), sinks
    return Launch(
        "pointwise/elementwise.map",
        (function, *operands, width, unroll, rest > 0, walk.rank, index_type(*tensors)),
        (inputs, list(ys)),
        (constant, walk.encoded(), rest),
        (blocks(walk.size, _THREADS * unroll) + (rest > 0),),
        (_THREADS,),
        starts_early=True,
    )


def _unroll(width: int, itemsize: int, inputs: Sequence[Tensor]) -> int:
    """The packs that a thread takes. One will do if it is 16 bytes of 32-bit or wider numbers."""
    if width * itemsize < 8:
        return 4
    read = max(inputs, key=lambda x: x.span).dtype.itemsize
    return 1 if min(itemsize, read) >= 4 and width * read == _PACK_BYTES else 2


def copying(x: Tensor, y: Tensor) -> Launch:
    if x.dtype == y.dtype and x.dtype not in dtypes.FLOATS:
        x, y = as_bits(x), as_bits(y)
    x = x.broadcast(y.shape)
    axes = list(Walk.of([x, y], y.order).axes)
    fastest = min(axes, key=lambda axis: abs(axis[1][0]) or float("inf"))
    if fastest is axes[-1] or not axes[-1][1][0] or min(fastest[0], axes[-1][0]) < _TILE // 4:
        return _converting(x, y)
    sides = [fastest, axes.pop()]
    rest = Walk(tuple(axis for axis in axes if axis is not fastest) or ((1, (0, 0)),))
    tiles = [blocks(n, _TILE) for n, _ in sides]
    along, across = ((n, strides, divisor(t)) for (n, strides), t in zip(sides, tiles, strict=True))
    rows = 16 if y.size < _FEW // 2 else 4
    return Launch(
        "pointwise/elementwise.transpose",
        (x.dtype, y.dtype, y.blend, rows, rest.rank, index_type(x, y)),
        (x, y),
        (along, across, rest.encoded()),
        (tiles[0] * tiles[1] * rest.size,),
        (_TILE, rows),
    )


def filling(y: Tensor, value: float) -> Launch:
    walk = Walk.of([y], y.order)
    width = pack_width([y], *walk.axes[-1])
    walk = walk.in_packs(width)
    template = (y.dtype, y.blend, width, walk.rank, index_type(y))
    return Launch(
        "pointwise/elementwise.fill", template, (y,), (value, walk.encoded()), (blocks(walk.size),)
    )


def as_bits(tensor: Tensor) -> Tensor:
    """As unsigned integers, which a copy leaves as they are."""
    return replace(tensor, dtype=np.dtype(f"u{tensor.dtype.itemsize}"))


@solves(Copy, name="copy", blends=True, mixes=True)
def _copy(problem: Copy, target: Target) -> Kernel:
    return assemble(problem, target, copying(problem.x, problem.y))


@solves(Upload, name="memcpy")
def _upload(problem: Upload, target: Target) -> Kernel:
    size = problem.x.nbytes
    return Kernel(lambda pointers, call: memory.copy(pointers[1], pointers[0], size, call.stream))


@solves(Fill, name="fill", blends=True, mixes=True)
def _fill(problem: Fill, target: Target) -> Kernel:
    y, value = problem.y, problem.value
    if not isinstance(value, Tensor):
        return assemble(problem, target, filling(y, value))
    launch = _converting(value, y if y.dtype in dtypes.FLOATS else as_bits(y))
    return with_immediates(problem, assemble(problem, target, launch))


@solves(Apply, name="map", blends=True, mixes=True)
def _apply(problem: Apply, target: Target) -> Kernel:
    return with_immediates(problem, assemble(problem, target, applying(problem)))
