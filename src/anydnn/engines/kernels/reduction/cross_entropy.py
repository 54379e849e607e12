"""Cross-entropy, on cross_entropy.cu."""

from dataclasses import replace

from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.kernels.indexing import Walk, index_type
from anydnn.engines.kernels.launches import Launch, assemble, blocks
from anydnn.engines.kernels.teams import Teams, power_of_two
from anydnn.problems.loss import CountLabels, CrossEntropy, CrossEntropyBackward

_FEW = 1 << 18
"""The logits below which idle lanes cost nothing."""


def _launch(
    p: CrossEntropy | CrossEntropyBackward, name: str, last: object, teams: Teams
) -> Launch:
    weighting = (p.logits.shape[p.axis], p.ignored is not None, p.ignored or 0, p.factor)
    shape = (teams.across, teams.width, teams.kept.rank, teams.index)
    if isinstance(p, CrossEntropy):
        operands = [p.logits, p.labels, p.count, p.losses, p.peak, p.log_sum]
    else:
        operands = [p.dy, p.logits, p.labels, p.count, p.peak, p.log_sum, p.dx]
    return Launch(
        f"reduction/cross_entropy.{name}",
        (p.logits.dtype, p.labels.dtype, last, *shape),
        operands,
        (weighting, *teams.walks),
        (teams.blocks,),
        teams.block,
        starts_early=True,
    )


@solves(CrossEntropy, name="teams")
def _forward(p: CrossEntropy, target: Target) -> Kernel:
    teams = Teams.of([p.logits], [p.axis], target.device, [p.labels, p.losses, p.peak or p.losses])
    if not teams.across and p.logits.size > _FEW:
        # A lane loads this many packs at a time, whether or not the row has them.
        lanes = power_of_two(blocks(teams.reduced.size, 4 if teams.width > 2 else 8))
        teams = replace(teams, lanes=min(lanes, teams.lanes))
    return assemble(p, target, _launch(p, "forward", p.losses.dtype, teams))


@solves(CrossEntropyBackward, name="teams", blends=True)
def _backward(p: CrossEntropyBackward, target: Target) -> Kernel:
    teams = Teams.of([p.logits, p.dx], [p.axis], target.device, [p.dy, p.labels, p.peak])
    return assemble(p, target, _launch(p, "backward", p.dx.blend, teams))


@solves(CountLabels, name="blocks")
def _count(p: CountLabels, target: Target) -> Kernel:
    walk = Walk.of([p.labels], p.labels.order)
    template = (p.labels.dtype, p.counts.dtype, walk.rank, index_type(p.labels))
    constants = (p.ignored, walk.encoded())
    launch = Launch(
        "reduction/cross_entropy.count",
        template,
        (p.labels, p.counts),
        constants,
        p.counts.shape,
        starts_early=True,
    )
    return assemble(p, target, launch)
