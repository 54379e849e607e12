"""The index of the largest element, on argmax.cu."""

from collections.abc import Iterator
from functools import partial

from anydnn.engines.engine import Candidate, Target, offers
from anydnn.engines.kernels.launches import BLOCK, Launch, assemble, blocks
from anydnn.engines.kernels.reduction.batches import Batches
from anydnn.engines.kernels.teams import Teams, power_of_two
from anydnn.problems.argmax import ArgMax
from anydnn.problems.problem import Tensor

_WIDEST = 4
"""Each item of a pack has a value and an index in registers."""
_FEW = 1 << 18


@offers(ArgMax)
def _argmax(p: ArgMax, target: Target) -> Iterator[Candidate]:
    x, device = p.x, target.device
    teams = Teams.of([x], [p.axis], device, [p.y], widest=_WIDEST)
    # Short batches spread a few rows, such as one token's logits, over more of the GPU.
    batches = Batches.of(teams, x.dtype.itemsize, most=4 * teams.width if x.size < _FEW else 64)
    teams, parts = batches.teams, batches.parts(device)

    def search(y: Tensor, parts: int) -> Launch:
        shape = teams.across, teams.width, teams.kept.rank, teams.index
        template, grid = (x.dtype, batches.unroll, *shape), (teams.blocks, parts)
        given = (x, y), teams.walks, grid, teams.block
        return Launch("reduction/argmax.argmax", template, *given, starts_early=True)

    if parts > 1:
        found = Tensor.empty((parts, p.y.size), p.y.dtype)
        items = Teams.of([x], [p.axis], device, [p.y], widest=1).kept
        lanes = min(power_of_two(parts), BLOCK)
        choice = Launch(
            "reduction/argmax.choose",
            (x.dtype, items.rank, teams.index),
            (x, found, p.y),
            (items.encoded(), parts, x.strides[p.axis]),
            (blocks(items.size, BLOCK // lanes),),
            (lanes, BLOCK // lanes),
            starts_early=True,
        )
        yield Candidate("two_pass", partial(assemble, p, target, search(found, parts), choice))
    yield Candidate("one_pass", partial(assemble, p, target, search(p.y, 1)))
