"""A filter's stages, in as few launches as pay."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from anydnn.arrays import dtypes
from anydnn.cuda.device import Device
from anydnn.engines.engine import Candidate, Kernel, Rank, Target, offers
from anydnn.engines.kernels.filter import cellwise, stencil
from anydnn.engines.kernels.filter.windows import Pass
from anydnn.engines.kernels.indexing import Walk, coordinate
from anydnn.engines.kernels.launches import Launch, assemble, blocks
from anydnn.problems.filter import Filter
from anydnn.problems.problem import Tensor

_MOST_PRODUCTS, _MOST_UNSEEN = 400, 768
"""For each cell. With more, an FFT is faster. Weights that cannot be counted may be mostly 0."""
_SEGMENT = 16
_WIDE, _WIDE_INNERMOST = 512, 1536
"""Longer windows without weights go by segments, whose loads are apart on the innermost axis."""


@offers(Filter, rank=Rank.FIRST)
def _offer(problem: Filter, target: Target) -> list[Candidate]:
    most = _MOST_UNSEEN if problem.nonzeros is None else _MOST_PRODUCTS
    rank = Rank.FIRST if problem.work <= most else Rank.USUAL
    return [
        Candidate("stencil", partial(_build, problem, target), rank),
        Candidate("cellwise", partial(_by_definition, problem, target), Rank.LAST),
    ]


def _by_definition(problem: Filter, target: Target) -> Kernel:
    return assemble(problem, target, *map(cellwise.filtering, _passes(problem)))


def _build(problem: Filter, target: Target) -> Kernel:
    passes = _passes(problem)
    launches: list[Launch] = []
    while passes:
        both = stencil.joined(passes[0], passes[1], target.device) if passes[1:] else None
        launches += [both] if both else _alone(passes[0], target.device)
        del passes[: 2 if both else 1]
    return assemble(problem, target, *launches)


def _passes(problem: Filter) -> list[Pass]:
    x, y, arithmetic = problem.x, problem.y, problem.arithmetic
    if arithmetic.itemsize < 4:
        arithmetic = dtypes.INT32
    stages = list(zip(problem.stages, problem.ws, strict=True))
    if problem.commutes:  # the innermost axis comes last, where it can join the one before
        stages.sort(key=lambda pair: int(np.argmax([pair[0].size[a] for a in y.order] or [0])))
    between = [Tensor.empty(y.shape, problem.between, y.order) for _ in stages[1:]]
    return [
        Pass(source, w, result, stage, problem.cval, arithmetic, problem.nonzeros)
        for (stage, w), source, result in zip(stages, [x, *between], [*between, y], strict=True)
    ]


def _alone(work: Pass, device: Device) -> Iterator[Launch]:
    is_innermost = any(abs(work.y.strides[a]) == 1 for a in work.filtered)
    is_short = work.stage.taps <= (_WIDE_INNERMOST if is_innermost else _WIDE)
    if (work.w or is_short) and (launch := stencil.single(work, device)):
        yield launch
    elif work.w:
        yield cellwise.filtering(work)
    else:
        yield from _by_segments(work, device)


def _by_segments(work: Pass, device: Device) -> Iterator[Launch]:
    """On wide.cu."""
    x, y, stage, (a,) = work.x, work.y, work.stage, work.filtered
    segments, whole = blocks(y.shape[a], _SEGMENT), stage.taps // _SEGMENT

    def along(items: tuple[int, ...], item: int) -> tuple[int, ...]:
        return (*items[:a], item, *items[a + 1 :])

    def walk(cells: Tensor, *others: Tensor) -> Walk:
        lines = [coordinate(cells, dict(enumerate(along(t.strides, 0)))) for t in others]
        return Walk.of([lines[0], cells, *lines[1:], coordinate(cells, {a: 1})], y.order)

    totals = y.like(along(y.shape, segments + whole - 1), work.arithmetic)
    cores = y.like(along(y.shape, segments), work.arithmetic)
    axis, index = work.axis(a).encoded(), work.index_type(totals)
    steps = walk(totals, x)
    yield Launch(
        "filter/wide.totals",
        (x.dtype, work.arithmetic, work.kind, steps.rank, index),
        (x, totals),
        (work.constant(), axis, steps.encoded()),
        (blocks(steps.size),),
    )
    shorter = stage._replace(size=along(stage.size, whole - 1), before=along(stage.before, 0))
    after_first = totals.slice(a, 1, None)
    yield from _alone(replace(work, x=after_first, y=cores, stage=shorter, divides=False), device)
    steps = walk(cores, x, y)
    yield Launch(
        "filter/wide.ends",
        (x.dtype, y.dtype, work.arithmetic, work.kind, steps.rank, index),
        (x, cores, y),
        (work.constant(), axis, work.finish(), steps.encoded()),
        (blocks(steps.size),),
    )
