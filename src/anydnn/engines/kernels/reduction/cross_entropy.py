"""Cross-entropy, on cross_entropy.cu and weighted_mean.cu."""

from collections.abc import Sequence
from dataclasses import replace

from anydnn.arrays import dtypes
from anydnn.cuda.device import Device
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.kernels.indexing import index_type, width_along
from anydnn.engines.kernels.launches import (
    WARP,
    WARPS,
    Launch,
    Operand,
    assemble,
    blocks,
    instance,
)
from anydnn.engines.kernels.teams import Teams, power_of_two
from anydnn.problems.loss import CrossEntropy, CrossEntropyBackward, CrossEntropyPass, WeightedMean
from anydnn.problems.problem import Tensor

_FEW = 1 << 18
"""The logits below which idle lanes cost nothing."""
_CLASSES_PER_ITEM = 8
"""A pack holds one more item for each so many classes. With fewer, the time goes to the labels and
results of its items, which are moved singly."""
_BLOCKS_TO_FILL = 4
"""For each multiprocessor."""
_CLASSES_PER_PART = 128
"""With fewer, to write and merge the sums of a part takes longer than to read its logits."""
_BATCHES_PER_LAUNCH = 3
"""A lane gets through so many in the time that `merge` adds."""


def _teams(
    p: CrossEntropyPass, device: Device, whole: Sequence[Tensor], item: Tensor, widest: int = 16
) -> Teams:
    """`whole` are shaped as the logits, and `item` is not. They stand in for what is absent."""
    probabilities, labels = (p.labels, item) if p.has_probabilities else (p.logits, p.labels)
    tensors, results = [p.logits, probabilities, *whole], [item, labels, p.peak or item]
    if Teams.of(tensors, [p.axis], device).across:
        widest = min(widest, power_of_two(blocks(p.logits.shape[p.axis], _CLASSES_PER_ITEM)))
    elif p.weight and p.spreads:
        widest = min(widest, width_along([p.weight], 0))
    teams = Teams.of(tensors, [p.axis], device, results, widest=widest)
    if not teams.across and p.logits.size > _FEW:
        lanes = power_of_two(blocks(teams.reduced.size, _unroll(p, teams)))
        teams = replace(teams, lanes=min(lanes, teams.lanes))
    return replace(teams, index=index_type(*p.tensors.values(), reach=p.logits.size))


def _unroll(p: CrossEntropyPass, teams: Teams) -> int:
    """The packs that a lane loads and works on at a time, whether or not the row has them."""
    most = 2 if p.has_probabilities and teams.width > 4 else 4 if teams.width > 2 else 8
    return min(most, power_of_two(teams.reduced.size))


def _batches(p: CrossEntropyPass, teams: Teams) -> int:
    """Those of each lane, if a single team has an item."""
    return blocks(teams.reduced.size, teams.lanes * _unroll(p, teams))


def _parts(p: CrossEntropyPass, teams: Teams, device: Device) -> int:
    """The teams that can share an item before the GPU is full."""
    return min(blocks(_BLOCKS_TO_FILL * device.multiprocessors, teams.blocks), _batches(p, teams))


def _launch(
    p: CrossEntropyPass,
    name: str,
    template: Sequence[object],
    operands: Sequence[Operand],
    constants: Sequence[object],
    grid: tuple[int, ...],
    block: tuple[int, ...],
) -> Launch:
    """It adds what all the kernels take first."""
    weights, flags = p.weight.dtype if p.weight else "float", (p.has_probabilities, p.spreads)
    targets = instance("Targets", p.labels.dtype, weights, *flags, bool(p.weight))
    strides = p.logits.strides[p.axis], p.weight.strides[0] if p.weight else 0
    classes = p.logits.shape[p.axis], p.ignored is not None, p.ignored or 0, *strides
    return Launch(
        f"reduction/cross_entropy.{name}",
        (p.logits.dtype, targets, *template),
        (p.logits, [p.labels, p.weight], *operands),
        ((*classes, p.factor, 1 - p.smoothing, p.even_share), *constants),
        grid,
        block,
        starts_early=True,
    )


def _pass(
    p: CrossEntropyPass,
    name: str,
    template: Sequence[object],
    operands: Sequence[Operand],
    teams: Teams,
    parts: int,
) -> Launch:
    shape = _unroll(p, teams), teams.across, teams.width, teams.kept.rank, teams.index
    grid = teams.blocks, parts
    return _launch(p, name, (*template, *shape), operands, teams.walks, grid, teams.block)


@solves(CrossEntropy, name="teams")
def _forward(p: CrossEntropy, target: Target) -> Kernel:
    teams, out = _teams(p, target.device, [], p.losses), p.losses.dtype
    results: Operand = [p.losses, p.counts, p.peak, p.log_sum, p.mass]
    most = max(p.logits.shape[p.axis] // _CLASSES_PER_PART, 1)
    batches, parts = _batches(p, teams), min(_parts(p, teams, target.device), most)
    if batches - blocks(batches, parts) <= _BATCHES_PER_LAUNCH:
        return assemble(p, target, _pass(p, "forward", [out], [results, None], teams, 1))
    kept, per_block = _teams(p, target.device, [], p.losses, widest=1).kept, WARPS
    operands = results, Tensor.empty((kept.size, parts, 4), dtypes.accumulator(p.logits.dtype))
    grid, block = (blocks(kept.size, per_block),), (WARP, per_block)
    merge = _launch(p, "merge", (out, kept.rank), operands, (kept.encoded(), parts), grid, block)
    return assemble(p, target, _pass(p, "forward", [out], operands, teams, parts), merge)


@solves(CrossEntropyBackward, name="teams", blends=True)
def _backward(p: CrossEntropyBackward, target: Target) -> Kernel:
    teams = _teams(p, target.device, [p.dx], p.dy)
    operands = p.count, p.peak, p.log_sum, p.mass, p.dy, p.dx
    parts = _parts(p, teams, target.device)
    return assemble(
        p, target, _pass(p, "backward", (p.dy.dtype, p.dx.blend), operands, teams, parts)
    )


@solves(WeightedMean, name="block")
def _mean(p: WeightedMean, target: Target) -> Kernel:
    launch = Launch(
        "reduction/weighted_mean.weighted_mean",
        (p.terms.dtype, p.y.dtype),
        (p.terms, p.y, p.count),
        p.terms.shape[1:],
        (1,),
        starts_early=True,
    )
    return assemble(p, target, launch)
