"""Convolutions with few channels to a group, on conv_tiles.cu."""

import math
from collections.abc import Iterator
from functools import partial

from anydnn.arrays import dtypes
from anydnn.cuda.device import Device
from anydnn.engines.engine import Candidate, Kernel, Rank, Target, offers
from anydnn.engines.kernels import reduce
from anydnn.engines.kernels.conv_tiling import THREADS, Pass, Sweep, Tiling, rank, tilings
from anydnn.engines.kernels.elementwise import copying, kind
from anydnn.engines.kernels.indexing import divisor
from anydnn.engines.kernels.launches import Launch, assemble, blocks, instance
from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter
from anydnn.problems.problem import Tensor
from anydnn.problems.reduce import Reduce

_FEW_FILTERS = 4
"""A warp reads from this many filters at once about as fast as from one."""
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
    together = 1
    if sweep.channels_last and y.shape[1] > _FEW_FILTERS * tiling.channels:
        w = Tensor.empty(w.shape, dtypes.accumulator(w.dtype), (2, 3, 4, 5, 0, 1))
        together = math.gcd(tiling.channels, 16 // w.dtype.itemsize)
        yield copying(sweep.w, w)
    layout = sweep.layout(tiling, y.shape[1] // tiling.channels)
    epilogue = instance("Epilogue", bool(bias), bool(residual), kind(problem.activation))
    filter_ = instance("Filter", together)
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
            w.strides,
            (y.shape[2:], y.strides),
            (problem.activation.coef, bias.strides[1] if bias else 0, (residual or y).strides),
        ),
        (blocks(layout.count, THREADS),),
        (THREADS,),
    )


def _filter_sums(sweep: Sweep, tiling: Tiling, device: Device) -> Iterator[Launch]:
    x, dy = sweep.x, sweep.y
    layout = sweep.layout(tiling, 1)
    channels, inputs, taps = dy.shape[1] // tiling.channels, sweep.inputs, sweep.w.shape[3:]
    chunks = list(map(blocks, taps, tiling.chunk))
    count = channels * inputs * math.prod(chunks)
    per_block = _shares_per_block(channels) if sweep.channels_last else 1
    per_block = min(max(per_block, THREADS // layout.count), count)
    lanes, across = THREADS // per_block, blocks(count, per_block)
    rounds = blocks(layout.count, lanes)
    wanted = max(tiling.waves * device.multiprocessors // across, 1)
    parts = blocks(rounds, min(blocks(rounds, wanted), _MOST_TILES_PER_THREAD))

    wide = dtypes.accumulator(x.dtype)
    order = (0, 3, 4, 5, 6, 1, 2) if sweep.channels_last else None
    partials = Tensor.empty((parts, *sweep.w.shape), wide, order)
    part_stride, group_stride, output_stride, *strides = partials.strides
    shares = (
        (count, lanes, parts, part_stride),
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
    yield reduce._launch(Reduce(partials, sweep.w.unsqueeze(0)), wide, device)


def _shares_per_block(channels: int) -> int:
    """Up to a warp of neighbouring channels, and so that few threads are left over."""
    return channels if channels <= 32 else 32
