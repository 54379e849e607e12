"""Resizing: in one launch or an axis at a time, and by which kernel."""

import math
from collections.abc import Iterator
from functools import partial

from anydnn.cuda.device import Device
from anydnn.engines.engine import Candidate, Target, offers
from anydnn.engines.kernels.gather.resize_scatter import by_scatter
from anydnn.engines.kernels.gather.resize_tables import by_tables
from anydnn.engines.kernels.gather.resize_teams import by_teams, has_rows
from anydnn.engines.kernels.gather.stretch import Pass
from anydnn.engines.kernels.indexing import width_along
from anydnn.engines.kernels.launches import Launch, assemble
from anydnn.problems.resize import Resize, ResizeBackward, Stretch

_TERMS_PER_LAUNCH = 5 << 20
_TERMS_PER_TEMPORARY = 16
"""A GPU sums so many terms in the time of a launch, and in that of writing and reading a number."""
_MANY_TERMS, _MANY_ALONG = 64, 16
"""A thread that has more, in all or along an axis, mostly waits for one load after another."""
_FEW_THREADS = 512
"""For each multiprocessor."""
_FAR_APART = 8
"""The cells between the reads of neighbouring threads, from which they share no memory sector."""
_SPARSE = 8
"""A gradient is mostly zeros if no more than one cell in so many was read."""


@offers(Resize, ResizeBackward, blends=True)
def _offer(p: Resize | ResizeBackward, target: Target) -> Iterator[Candidate]:
    source, result = p.tensors.values()
    whole = Pass(source, result, p.stretches, p.weighting, isinstance(p, ResizeBackward))
    ways = [(name, [launch]) for name, launch in _launches(whole, target.device).items()]
    if sum(count > 1 for count in whole.terms) > 1:
        passes = list(_by_axis(whole))
        launches = [next(iter(_launches(one, target.device).values())) for one in passes]
        ways.insert(0 if _cost(passes) < _cost([whole]) else len(ways), ("by_axis", launches))
    elif whole.is_gradient and max(whole.terms) == 1 and not result.blend:
        ways.insert(0 if _is_filled_faster(whole) else len(ways), ("scatter", by_scatter(whole)))
    for name, launches in ways:
        yield Candidate(name, partial(assemble, p, target, *launches))


def _launches(p: Pass, device: Device) -> dict[str, Launch]:
    """Those that can do the work, the faster first."""
    terms, tables = math.prod(p.terms), by_tables(p, device)
    if tables is None:
        return {"teams": by_teams(p, device)}
    if terms == 1:
        return {"tables": tables}
    is_long = terms > _MANY_TERMS or max(p.terms) > _MANY_ALONG
    is_idle = math.prod((*tables.grid, *tables.block)) < _FEW_THREADS * device.multiprocessors
    spacing = min(p.source.shape[-1] // p.result.shape[-1], p.terms[-1])
    if (is_long and is_idle) or (has_rows(p.source) and spacing > _FAR_APART):
        return {"teams": by_teams(p, device), "tables": tables}
    return {"tables": tables, "teams": by_teams(p, device)}


def _by_axis(p: Pass) -> Iterator[Pass]:
    """Axes that shrink go first. Rows are resized where they are fewest, since that is slowest."""
    shrinking = [a for a in p.resized if p.result.shape[a] < p.source.shape[a]]
    axes = shrinking + [a for a in reversed(p.resized) if a not in shrinking]
    source = p.source
    for axis in axes:
        shape = (*source.shape[:axis], p.result.shape[axis], *source.shape[axis + 1 :])
        result = p.result if axis == axes[-1] else p.result.like(shape, p.weight_dtype)
        stretches = [Stretch.kept(n) for n in shape[2:]]
        stretches[axis - 2] = p.stretches[axis - 2]
        yield p._replace(source=source, result=result, stretches=tuple(stretches))
        source = result


def _cost(passes: list[Pass]) -> int:
    """In terms. Those of a sum that is too long to be unrolled count half as much again."""
    cost = _TERMS_PER_TEMPORARY * sum(p.result.size for p in passes[:-1])
    for p in passes:
        terms = math.prod(p.terms)
        cost += p.result.size * (terms + terms // 2 * (terms > _MANY_TERMS)) + _TERMS_PER_LAUNCH
    return cost


def _is_filled_faster(p: Pass) -> bool:
    """Whether a gradient is mostly zeros, in rows that a gather could not store in wide packs."""
    dy, dx = p.source, p.result
    read = dy.size * math.prod(s.most_terms for s in p.stretches)
    stored = max(width_along([dx], axis) for axis in (1, dx.ndim - 1)) * dx.dtype.itemsize
    return _SPARSE * read <= dx.size and stored <= 4 and dx.size > _TERMS_PER_LAUNCH // 4
