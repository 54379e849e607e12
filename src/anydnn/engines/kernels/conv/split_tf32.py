"""float32 convolutions and matrix products on tensor cores, through split_tf32.cu."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from anydnn.arrays import dtypes
from anydnn.arrays.operands import ALIGNMENT
from anydnn.engines.engine import Candidate, Kernel, Rank, Target, offers
from anydnn.engines.kernels.conv.split_tf32_products import (
    RANK,
    Axis,
    Index,
    Products,
    Strides,
    products,
    size,
)
from anydnn.engines.kernels.conv.split_tf32_rivals import plain_time
from anydnn.engines.kernels.conv.split_tf32_tiling import CARDS, DEPTH, PHASES, ROWS, Tiling
from anydnn.engines.kernels.expression import kind
from anydnn.engines.kernels.indexing import divisor
from anydnn.engines.kernels.launches import Launch, assemble, ints
from anydnn.errors import UnsupportedError
from anydnn.problems.activation import IDENTITY
from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter, ConvPass
from anydnn.problems.matmul import Matmul
from anydnn.problems.problem import Blend, Tensor

Pass = ConvPass | Matmul

_KINDS = (Conv, ConvBackwardData, ConvBackwardFilter, Matmul)
_STRIP, _BARRIER_BYTES = 32, 1024
_MOST_ENTRIES = 1 << 30
_LEAST_DEPTH = 32
"""The error hardly depends on the length of a sum, and plain float32 is better on shorter ones."""
_LEAST_PRODUCTS = 1 << 25
"""With fewer, the host's launches take longer than the work, and cuDNN compiles nothing."""
_FASTER, _HOPELESS = 0.9, 4
"""It goes first if its estimated time is under the first of these, as a multiple of `plain_time`,
the time without tensor cores. Tuning tries it up to the second."""


@offers(*_KINDS, rank=Rank.FIRST, blends=True, leads=True)
def _faster(problem: Pass, target: Target) -> list[Candidate]:
    return [x for x in _candidates(problem, target) if x.rank is Rank.FIRST]


@offers(*_KINDS, rank=Rank.SECOND, blends=True)
def _others(problem: Pass, target: Target) -> list[Candidate]:
    return [x for x in _candidates(problem, target) if x.rank is Rank.SECOND]


def _candidates(problem: Pass, target: Target) -> Iterator[Candidate]:
    """Either operand may be the one that is split beforehand."""
    _refuse_unsuited(problem, target)
    found, plain = products(problem), plain_time(problem, target)
    if size(found.phases[0].depth) < _LEAST_DEPTH:
        raise UnsupportedError("would be less accurate than plain float32 on sums so short")
    ways = {"split_tf32": found.ordered, "split_tf32_swapped": found.swapped.ordered}
    tilings = {name: _tilings(way, target) for name, way in ways.items()}
    times = {name: sum(tiling.time for tiling in tilings[name]) / plain for name in ways}
    for name in sorted(ways, key=times.__getitem__):
        if times[name] < _HOPELESS:
            rank = Rank.FIRST if times[name] < _FASTER else Rank.SECOND
            yield Candidate(name, partial(_build, problem, tilings[name], target), rank)


def _refuse_unsuited(problem: Pass, target: Target) -> None:
    if target.options.tf32 or any(t.dtype != dtypes.FLOAT32 for t in problem.tensors.values()):
        raise UnsupportedError("is for float32 that may not be rounded to TF32")
    # The tensor cores of an H20, as those of consumer cards, are too slow for three products.
    if target.device.capability not in CARDS or re.search(r"\bH20\b", target.device.model):
        raise UnsupportedError("needs the tensor cores of an A100 or an H100")
    if problem.products < _LEAST_PRODUCTS:
        raise UnsupportedError("is for larger problems")
    (y,) = problem.written.values()
    if y.blend and not isinstance(problem, Matmul) and problem.has_epilogue:
        raise UnsupportedError("does not apply alpha and beta after an epilogue")
    residual = problem.residual if isinstance(problem, Conv) else None
    if residual and residual.broadcast_strides != y.broadcast_strides:
        raise UnsupportedError("needs a residual that lies as the result does")


def _tilings(found: Products, target: Target) -> list[Tiling]:
    groups = (found.phases[i : i + PHASES] for i in range(0, len(found.phases), PHASES))
    return [Tiling(replace(found, phases=phases), target.device) for phases in groups]


def _build(problem: Pass, tilings: list[Tiling], target: Target) -> Kernel:
    return assemble(problem, target, *(x for tiling in tilings for x in _launches(problem, tiling)))


def _launches(problem: Pass, tiling: Tiling) -> Iterator[Launch]:
    found, columns, parts = tiling.products, tiling.columns, tiling.parts
    is_hopper, stages = tiling.card.is_hopper, tiling.card.stages
    batch, most_steps, items = size(found.batch), max(1, *tiling.steps), tiling.tiles * parts
    rows, width = tiling.row_tiles * ROWS, tiling.column_tiles * columns
    entries = (rows, most_steps * DEPTH, rows, width)
    if max(tiling.terms, tiling.sections * rows, items * ROWS) >= _MOST_ENTRIES:
        raise UnsupportedError("has 32-bit indices into its workspace")
    tables = [_scratch(2 * tiling.sections * n) for n in entries] + [_scratch(tiling.terms)]
    y, activation = found.y, getattr(problem, "activation", IDENTITY)
    residual = y if y.blend & Blend.ADD else getattr(problem, "residual", None)
    has_packs = tiling.has_packs("y", "columns") and (residual or y).alignment == ALIGNMENT
    work = [
        [divisor(n) for n in (batch, tiling.row_tiles * tiling.column_tiles, parts)],
        ints(tiling.sections, tiling.row_tiles, tiling.column_tiles, most_steps, items, has_packs),
        ints(*(tiling.steps + [0] * PHASES)[:PHASES]),
    ]
    phases = [
        [_encoded(p.rows), _encoded(p.columns), _encoded(p.depth), ints(*p.origins)]
        for p in (found.phases * PHASES)[:PHASES]
    ]
    strips = width // _STRIP
    reading = ints(columns, tiling.is_along_depth("b", "columns"))
    biases = [found.bias, None] if found.has_bias_in_rows else [None, found.bias]
    yield Launch(
        "conv/split_tf32_prepare.prepare_split",
        (is_hopper,),
        [tables, found.b, *biases],
        [work, [_encoded(found.batch), phases, divisor(most_steps), divisor(strips), reading]],
        (batch * (strips * most_steps + tiling.row_tiles), len(found.phases)),
        (ROWS,),
    )

    epilogue = ints(y.blend & Blend.SCALE, y.blend & Blend.ADD)
    results = [residual, y, _scratch(items * ROWS * columns) if parts > 1 else None]
    constants = [work, epilogue, activation.coef]
    yield Launch(
        "conv/split_tf32.split_product",
        (is_hopper, stages, columns, *tiling.gather, kind(activation)),
        [tables, found.a, *results],
        constants,
        (1, min(items, tiling.device.multiprocessors)),
        (3 * ROWS,),
        shared=stages * 4 * (2 * columns * DEPTH + ROWS * (DEPTH + 4)) + _BARRIER_BYTES,
        starts_early=is_hopper,
    )
    if parts > 1:
        yield Launch(
            "conv/split_tf32.add_parts",
            (is_hopper, columns, kind(activation)),
            [tables, *results],
            constants,
            (1, columns // 16, tiling.tiles),
            starts_early=is_hopper,
        )


def _scratch(words: int) -> Tensor:
    return Tensor.empty((words,), dtypes.FLOAT32)


def _encoded(index: Index) -> list[object]:
    axes = (*index, *[Axis(1, Strides())] * RANK)[:RANK]
    encoded = [[divisor(axis.size or 1), ints(*axis.strides, *axis.border)] for axis in axes]
    return [encoded, ints(len(index), size(index))]
