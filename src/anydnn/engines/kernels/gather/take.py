"""Reading and writing slices at indices, on take.cu."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from anydnn.engines.engine import Candidate, Kernel, Target, offers, solves
from anydnn.engines.kernels.indexing import Walk, coordinate, index_type, pack_width
from anydnn.engines.kernels.launches import Launch, assemble, blocks
from anydnn.problems.problem import Tensor
from anydnn.problems.take import Put, Take, WrapIndices, missing

_FEW = 16
"""Up to this many indices, each thread searches them for repeats, which saves two launches."""


def _axis(size: int, indices: Tensor) -> tuple[int, int, int]:
    return size, indices.size, indices.strides[0]


def _moving(
    name: str, p: Take | Put, whole: Tensor, slices: Tensor, *operands: Tensor | None
) -> Launch:
    """Between `whole`, which is indexed, and `slices`, which has one for each index."""
    first, stride = whole.slice(p.axis, 0, 1).broadcast(slices.shape), whole.strides[p.axis]
    walk = Walk.of([slices, coordinate(slices, {p.axis: 1}), first], p.y.order)
    size, (slices_stride, index_step, whole_stride) = walk.axes[-1]
    width = 1 if index_step else pack_width([slices, whole], size, [slices_stride, whole_stride])
    width = math.gcd(width, stride)
    walk = walk.in_packs(width)
    nbytes = whole.dtype.itemsize
    bits = int(missing(whole.dtype).view(f"i{nbytes}"))
    return Launch(
        f"gather/take.{name}",
        (np.dtype(f"u{nbytes}"), p.indices.dtype, width, walk.rank, index_type(whole, slices)),
        operands,
        (_axis(whole.shape[p.axis], p.indices), stride, bits, walk.encoded()),
        (blocks(walk.size),),
        starts_early=True,
    )


@solves(Take, name="gather")
def _take(p: Take, target: Target) -> Kernel:
    return assemble(p, target, _moving("take", p, p.x, p.y, p.x, p.indices, p.y))


@offers(Put)
def _put(p: Put, target: Target) -> Iterator[Candidate]:
    indices, size = p.indices, p.y.shape[p.axis]

    def write(claims: Tensor | None) -> Launch:
        return _moving("put", p, p.y, p.values, p.values, indices, claims, p.y)

    def search() -> Iterator[Launch]:
        yield write(None)

    def claim() -> Iterator[Launch]:
        claims = Tensor.empty((size,), np.dtype(np.uint64))
        for name in "clear_claims", "make_claims":
            yield Launch(
                f"gather/take.{name}",
                (indices.dtype,),
                (indices, claims),
                (_axis(size, indices),),
                (blocks(indices.size),),
            )
        yield write(claims)

    for way in (search, claim) if indices.size <= _FEW else (claim, search):
        yield Candidate(way.__name__, partial(assemble, p, target, *way()))


@solves(WrapIndices, name="map")
def _wrap(p: WrapIndices, target: Target) -> Kernel:
    launch = Launch(
        "gather/take.wrap",
        (p.indices.dtype,),
        (p.indices, p.y),
        (_axis(p.size, p.indices), p.y.strides[0]),
        (blocks(p.y.size),),
    )
    return assemble(p, target, launch)
