"""Several copies in one launch, on copies.cu."""

from itertools import accumulate

from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.kernels.indexing import Walk, index_type, pack_width
from anydnn.engines.kernels.launches import BLOCK, Launch, assemble, blocks
from anydnn.problems.elementwise import Copies

_BYTES, _MOST_WORDS = 16, 8
"""What a thread takes."""


@solves(Copies, name="copy")
def _copies(problem: Copies, target: Target) -> Kernel:
    pairs = [[x.broadcast(y.shape), y] for x, y in zip(problem.xs, problem.ys, strict=True)]
    walks = [Walk.of(pair, pair[1].order) for pair in pairs]
    width = min(pack_width(pair, *walk.axes[-1]) for pair, walk in zip(pairs, walks, strict=True))
    size, rank = width * problem.ys[0].dtype.itemsize, max(walk.rank for walk in walks)
    unroll = min(_BYTES // size, _MOST_WORDS)

    def in_words(walk: Walk) -> Walk:
        axes = [(n, (x // width, y // width)) for n, (x, y) in walk.in_packs(width).axes]
        return Walk((*[(1, (0, 0))] * (rank - walk.rank), *axes))

    walks = list(map(in_words, walks))
    *starts, count = accumulate((blocks(walk.size, BLOCK * unroll) for walk in walks), initial=0)
    launch = Launch(
        "pointwise/copies.copies",
        (size, unroll, len(walks), rank, index_type(*problem.tensors.values())),
        (list(problem.xs), list(problem.ys)),
        ([(start, walk.encoded()) for start, walk in zip(starts, walks, strict=True)],),
        (count,),
    )
    return assemble(problem, target, launch)
