"""Looking rows up in a table, on embedding.cu."""

from collections.abc import Iterator
from functools import partial

from anydnn.arrays import dtypes
from anydnn.engines.engine import Candidate, Kernel, Target, offers, solves
from anydnn.engines.kernels.gather.grouping import Grouping
from anydnn.engines.kernels.indexing import Walk, divisor, index_type, pack_width
from anydnn.engines.kernels.launches import BLOCK, Launch, assemble, blocks
from anydnn.engines.kernels.pointwise.elementwise import filling
from anydnn.problems.embedding import Embed, EmbedBackward
from anydnn.problems.problem import Blend, Tensor

_FAN, _UNROLL = 16, 4
_FEW, _SEVERAL, _FEW_STEPS = 128, 768, 1 << 16
"""A step of a warp's search has `_FEW` indices. So many steps take less than a sort's launches."""
_SPARSE = 4
"""With so many rows for each index, clearing them all is quicker than looking for each one's."""


@solves(Embed, name="gather")
def _embed(p: Embed, target: Target) -> Kernel:
    y, w = p.y, p.w
    views = [
        y,
        p.indices.unsqueeze(y.ndim - 1).broadcast(y.shape),
        w.select(0, 0).broadcast(y.shape),
    ]
    walk = Walk.of(views, y.order)
    size, (y_stride, index_stride, w_stride) = walk.axes[-1]
    width = 1 if index_stride else pack_width([y, w], size, [y_stride, w_stride])
    walk = walk.in_packs(width)
    unroll = _UNROLL if walk.size > _UNROLL * BLOCK * target.device.multiprocessors else 1
    launch = Launch(
        "gather/embedding.look_up",
        (w.dtype, p.indices.dtype, width, unroll, walk.rank, index_type(p.indices, w, y)),
        (p.indices, w, y),
        (w.shape[0], w.strides[0], walk.encoded()),
        (blocks(walk.size, BLOCK * unroll),),
    )
    return assemble(p, target, launch)


@offers(EmbedBackward, blends=True)
def _embed_backward(p: EmbedBackward, target: Target) -> Iterator[Candidate]:
    dy, dw, count = p.dy, p.dw, p.indices.size
    rows, outer, inner = dw.shape
    features = outer * inner
    places = Walk(tuple((dw.shape[a], (dy.strides[a], dw.strides[a])) for a in (1, 2)))
    width = pack_width([dy, dw], *places.axes[-1])
    places = places.in_packs(width)
    packs, index = places.size, index_type(p.indices, dy, dw, reach=rows * blocks(features, 32))
    table = (count, divisor(packs), dy.strides[0], dw.strides[0], places.encoded())

    def search() -> Iterator[Launch]:
        warps = blocks(packs, 32)
        yield Launch(
            "gather/embedding.search",
            (dw.dtype, width, p.indices.dtype, index, dw.blend),
            (dy, p.indices, dw),
            (table, p.indices.strides[0], divisor(warps), rows),
            (blocks(rows * warps * 32),),
            starts_early=True,
        )

    def sort() -> Iterator[Launch]:
        launches, keys, order, starts = Grouping.of(p.indices, rows)
        is_sparse = rows >= _SPARSE * count and not dw.blend & Blend.ADD
        if is_sparse:
            launches = [filling(dw, 0.0), *launches[:-1]]
        yield from launches
        sizes = [count // _FAN**level for level in range(1, 16) if count > 4 * _FAN**level]
        nodes = Tensor.empty((sum(sizes), features), dtypes.accumulator(dw.dtype))
        template = (dw.dtype, width, order.dtype, index)
        for level, size in enumerate(sizes, 1):
            yield Launch(
                "gather/embedding.grow",
                template,
                (dy, keys, order, nodes),
                (table, level),
                (blocks(size * packs),),
                starts_early=True,
            )
        yield Launch(
            "gather/embedding.sum_few_runs" if is_sparse else "gather/embedding.sum_runs",
            (*template, dw.blend),
            (dy, keys if is_sparse else starts, order, nodes, dw),
            (table, len(sizes), rows),
            (blocks((count if is_sparse else rows) * packs),),
            starts_early=True,
        )

    # In a short table many indices are equal, and a warp adds those one after another.
    is_short = count > max(rows, min(8 * rows, _FEW))
    steps = rows * blocks(packs, 32) * blocks(count, _FEW)
    is_small = count <= _SEVERAL and steps <= _FEW_STEPS and not is_short
    for way in (search, sort) if is_small else (sort, search):
        yield Candidate(way.__name__, partial(assemble, p, target, *way()))
