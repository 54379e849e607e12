"""Cross-entropy, on cross_entropy.cu."""

from collections.abc import Sequence
from dataclasses import replace

from anydnn.cuda.device import Device
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.kernels.indexing import Walk, index_type, width_along
from anydnn.engines.kernels.launches import BLOCK, Launch, Operand, assemble, blocks, instance
from anydnn.engines.kernels.teams import Teams, power_of_two
from anydnn.problems.loss import CountLabels, CrossEntropy, CrossEntropyBackward, CrossEntropyPass
from anydnn.problems.problem import Tensor

_FEW = 1 << 18
"""The logits below which idle lanes cost nothing."""
_LONG_BLOCK = 1024
"""The threads for each of a few long rows."""
_BLOCKS_TO_FILL = 4
"""For each multiprocessor."""


def _targets(labels: Tensor, weight: Tensor | None, is_soft: bool, is_smooth: bool) -> str:
    weights = weight.dtype if weight else "float"
    return instance("Targets", labels.dtype, weights, is_soft, is_smooth, bool(weight))


def _weighting(p: CrossEntropyPass | CountLabels, classes: int, *reals: float) -> object:
    stride = p.weight.strides[0] if p.weight else 0
    return classes, p.ignored is not None, p.ignored or 0, stride, *reals


def _teams(
    p: CrossEntropyPass, device: Device, whole: Sequence[Tensor], items: Sequence[Tensor]
) -> Teams:
    """`whole` tensors are shaped as the logits. Another tensor stands in for one that is absent."""
    probabilities, labels = (p.labels, items[0]) if p.has_probabilities else (p.logits, p.labels)
    tensors, results = [p.logits, probabilities, *whole], [*items, labels, p.peak or items[0]]
    teams = Teams.of(tensors, [p.axis], device, results)
    if p.weight and p.spreads and not teams.across:
        teams = Teams.of(tensors, [p.axis], device, results, widest=width_along([p.weight], 0))
    return replace(teams, index=index_type(*p.tensors.values(), reach=p.logits.size))


def _unroll(p: CrossEntropyPass, teams: Teams) -> int:
    """The packs that a lane loads at a time, whether or not the row has them."""
    return 2 if p.has_probabilities and teams.width > 4 else 4 if teams.width > 2 else 8


def _launch(
    p: CrossEntropyPass,
    name: str,
    own: Sequence[object],
    operands: Sequence[Operand],
    teams: Teams,
    parts: int = 1,
) -> Launch:
    """`own` are the template arguments that only this pass has."""
    targets = _targets(p.labels, p.weight, p.has_probabilities, p.spreads)
    shape = (_unroll(p, teams), teams.across, teams.width, teams.kept.rank, teams.index)
    weighting = _weighting(p, p.logits.shape[p.axis], p.factor, 1 - p.smoothing, p.even_share)
    return Launch(
        f"reduction/cross_entropy.{name}",
        (p.logits.dtype, targets, *own, *shape),
        (p.logits, [p.labels, p.weight], p.count, p.peak, p.log_sum, p.mass, *operands),
        (weighting, *teams.walks),
        (teams.blocks, parts),
        teams.block,
        starts_early=True,
    )


@solves(CrossEntropy, name="teams")
def _forward(p: CrossEntropy, target: Target) -> Kernel:
    teams = _teams(p, target.device, [], [p.losses])
    batches = blocks(teams.reduced.size, _unroll(p, teams))
    if not teams.across and p.logits.size > _FEW:
        teams = replace(teams, lanes=min(power_of_two(batches), teams.lanes))
    is_few = teams.blocks <= 2 * target.device.multiprocessors
    if not teams.across and is_few and batches > 2 * BLOCK:
        teams = replace(teams, lanes=_LONG_BLOCK, threads=_LONG_BLOCK)
    own = p.losses.dtype, teams.threads
    return assemble(p, target, _launch(p, "forward", own, [p.losses], teams))


@solves(CrossEntropyBackward, name="teams", blends=True)
def _backward(p: CrossEntropyBackward, target: Target) -> Kernel:
    teams = _teams(p, target.device, [p.dx], [p.dy])
    wanted = blocks(_BLOCKS_TO_FILL * target.device.multiprocessors, teams.blocks)
    parts = min(wanted, blocks(teams.reduced.size, teams.lanes * _unroll(p, teams)))
    own = p.dy.dtype, p.dx.blend
    return assemble(p, target, _launch(p, "backward", own, [p.dy, p.dx], teams, parts))


@solves(CountLabels, name="blocks")
def _count(p: CountLabels, target: Target) -> Kernel:
    walk = Walk.of([p.labels], p.labels.order)
    targets = _targets(p.labels, p.weight, is_soft=False, is_smooth=False)
    launch = Launch(
        "reduction/cross_entropy.count",
        (targets, p.counts.dtype, walk.rank, index_type(p.labels, reach=walk.size)),
        ([p.labels, p.weight], p.counts),
        (_weighting(p, p.weight.size if p.weight else 0, 1.0, 1.0, 0.0), walk.encoded()),
        p.counts.shape,
        starts_early=True,
    )
    return assemble(p, target, launch)
