"""Convolutions with few channels to a group, on conv_tiles.cu."""

import math
from collections.abc import Iterator
from functools import partial

from anydnn.arrays import dtypes
from anydnn.arrays.view import Shape
from anydnn.cuda.device import Device
from anydnn.engines.engine import Candidate, Kernel, Rank, Target, offers
from anydnn.engines.kernels.conv_tiling import THREADS, Pass, Sweep, Tiling, rank, split, tilings
from anydnn.engines.kernels.elementwise import copying, kind
from anydnn.engines.kernels.indexing import divisor
from anydnn.engines.kernels.launches import Launch, assemble, blocks, instance
from anydnn.engines.kernels.reduce import reduction
from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter
from anydnn.problems.problem import Tensor
from anydnn.problems.reduce import Reduce

_FEW_FILTERS = 4
"""A warp reads from this many filters at once about as fast as from one."""
_WORTH_A_LAUNCH = 1 << 28
_MOST_TILES_PER_THREAD = 64
"""It bounds the rounding error of a thread's sums."""


@offers(Conv, ConvBackwardData, ConvBackwardFilter, rank=Rank.FIRST, blends=True)
def _offer(problem: Pass, target: Target) -> Iterator[Candidate]:
    sweep = Sweep.of(problem)
    for name, tiling in tilings(sweep, target.device).items():
        yield Candidate(name, partial(_build, problem, target, sweep, tiling), rank(sweep, target))


def _build(problem: Pass, target: Target, sweep: Sweep, tiling: Tiling) -> Kernel:
    if isinstance(problem, ConvBackwardFilter):
        return assemble(problem, target, *_filter_sums(sweep, tiling, target.device))
    return assemble(problem, target, *_conv(problem, sweep, tiling))


def _conv(problem: Conv | ConvBackwardData, sweep: Sweep, tiling: Tiling) -> Iterator[Launch]:
    x, w, y, bias, residual = sweep.x, sweep.w, sweep.y, problem.bias, sweep.residual
    together, strides = 1, w.strides
    if _repacks(sweep, tiling.channels):
        together = tiling.channels
        w, strides, copy = _repacked(sweep, together)
        yield copy
    layout = sweep.layout(tiling, y.shape[1] // tiling.channels)
    epilogue = instance("Epilogue", bool(bias), bool(residual), kind(problem.activation))
    filter_ = instance("Filter", together, strides[-1] if abs(strides[-1]) == together else 0)
    yield Launch(
        "conv_tiles.conv",
        (
            x.dtype,
            w.dtype,
            y.blend,
            layout.tiles,
            layout.x,
            filter_,
            layout.y,
            epilogue,
            tiling.blocks,
        ),
        (x, w, bias, residual, y),
        (
            layout.encoded,
            (x.shape[2:], x.strides),
            strides,
            (y.shape[2:], y.strides),
            (problem.activation.coef, bias.strides[1] if bias else 0, (residual or y).strides),
        ),
        (blocks(layout.count, THREADS),),
        (THREADS,),
    )


def _repacks(sweep: Sweep, channels: int) -> bool:
    """Whether it pays to copy the filter, so that one access reads a thread's channels."""
    if channels & channels - 1:
        return False
    if sweep.channels_last and sweep.y.shape[1] > _FEW_FILTERS * channels:
        return True
    return channels > 1 and sweep.products > _WORTH_A_LAUNCH


def _repacked(sweep: Sweep, channels: int) -> tuple[Tensor, Shape, Launch]:
    """The filter in the type of arithmetic, its strides for the kernel, and the copy."""
    w, wide = sweep.w, dtypes.accumulator(sweep.w.dtype)
    if sweep.channels_last:
        copy = Tensor.empty(w.shape, wide, (2, 3, 4, 5, 0, 1))
        return copy, copy.strides, copying(w, copy)
    w = split(w, 1, channels)
    copy = Tensor.empty(w.shape, wide, (0, 1, 3, 4, 5, 6, 2))
    group, tile, _, *rest = copy.strides
    return copy, (group, tile // channels, *rest), copying(w, copy)


def _filter_sums(sweep: Sweep, tiling: Tiling, device: Device) -> Iterator[Launch]:
    x, dy = sweep.x, sweep.y
    layout = sweep.layout(tiling, 1)
    channels, inputs, taps = dy.shape[1] // tiling.channels, sweep.inputs, sweep.w.shape[3:]
    chunks = list(map(blocks, taps, tiling.chunk))
    count = channels * inputs * math.prod(chunks)
    per_block = tiling.per or (_shares_per_block(count, channels) if sweep.channels_last else 1)
    per_block = min(max(per_block, THREADS // layout.count), count)
    lanes, across = THREADS // per_block, blocks(count, per_block)
    wanted = max(tiling.waves * tiling.blocks * device.multiprocessors // across, 1)
    part_size = lanes * min(blocks(layout.count, lanes * wanted), _MOST_TILES_PER_THREAD)
    parts = blocks(layout.count, part_size)

    wide = dtypes.accumulator(x.dtype)
    order = (0, 3, 4, 5, 6, 1, 2) if sweep.channels_last else None
    partials = Tensor.empty((parts, *sweep.w.shape), wide, order)
    part_stride, _, output_stride, *strides = partials.strides
    shares = (
        (count, lanes, part_size, part_stride),
        list(map(divisor, (per_block, across, channels, inputs, *chunks))),
        (output_stride, *strides),
    )
    yield Launch(
        "conv_tiles.filter_sums",
        (x.dtype, layout.tiles, layout.x, layout.y, tiling.blocks),
        (dy, x, partials),
        (layout.encoded, shares, (x.shape[2:], x.strides), (dy.shape[2:], dy.strides)),
        (across * parts,),
        (THREADS,),
    )
    yield reduction(Reduce(partials, sweep.w.unsqueeze(0)), wide, device)


def _shares_per_block(count: int, channels: int) -> int:
    """Enough neighbouring channels for whole sectors of memory, and few threads left idle."""

    def cost(shares: int) -> float:
        return blocks(count, shares) / (THREADS // shares) * (1.1 if shares % 8 else 1)

    return min(range(min(channels, 16), min(count, THREADS // 2) + 1), key=cost)
