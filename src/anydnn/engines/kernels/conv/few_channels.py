"""Convolutions with few channels to a group, on few_channels.cu."""

import math
from collections.abc import Iterator
from functools import partial

from anydnn.arrays import dtypes
from anydnn.arrays.view import Shape
from anydnn.cuda.device import Device
from anydnn.engines.engine import Candidate, Kernel, Rank, Target, offers
from anydnn.engines.kernels.conv.few_channels_conv3d import Conv3d, split
from anydnn.engines.kernels.conv.few_channels_tiling import NEAR, Tiling
from anydnn.engines.kernels.expression import kind
from anydnn.engines.kernels.indexing import divisor
from anydnn.engines.kernels.launches import WARP, Launch, assemble, blocks, instance
from anydnn.engines.kernels.pointwise.elementwise import copying
from anydnn.engines.kernels.reduction.reduce import adding_parts
from anydnn.errors import UnsupportedError
from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter, ConvPass
from anydnn.problems.problem import Tensor

_THREADS, _CACHE_LINE = 128, 128
_FEW, _SEVERAL, _MANY = 4, 8, 128
"""Channels to a group."""
_LARGEST_FILTER = 1 << 24
_ACCESSES_PER_LAUNCH = 5000
"""The cache lines that a multiprocessor reads in the time that one more launch costs."""
_MOST_TILES_PER_THREAD = 256
"""It bounds the rounding error of a thread's sums."""


@offers(Conv, ConvBackwardData, ConvBackwardFilter, rank=Rank.FIRST, blends=True, mixes=True)
def _offer(problem: ConvPass, target: Target) -> Iterator[Candidate]:
    if problem.geometry.padding_mode != "zeros":
        raise UnsupportedError("pads only with zeros")
    filters, inputs, *_ = problem.roles[1].shape
    is_wide = min(inputs, filters // problem.geometry.groups) > _SEVERAL
    if is_wide or not (conv := Conv3d.of(problem)).rank:
        raise UnsupportedError("is for images with few channels to a group")
    if conv.y.widens:
        raise UnsupportedError("writes images only in the dtype that it reads")
    if conv.step > NEAR or any(a.spread > 1 and a.dilation > NEAR for a in conv.axes):
        raise UnsupportedError("takes no such stride")
    if max(conv.w.size, *problem.geometry.window.extent) > _LARGEST_FILTER:
        raise UnsupportedError("takes no filter so large")
    tilings = [("tiled", Tiling.of(conv, is_fine=False))]
    if not conv.makes_filter:
        is_small = tilings[0][1].count < _THREADS * target.device.multiprocessors
        tilings.insert(0 if is_small else 1, ("tiled_fine", Tiling.of(conv, is_fine=True)))
    for name, tiling in tilings:
        rank = Rank.FIRST if _beats_cudnn(tiling, target) else Rank.SECOND
        yield Candidate(name, partial(_build, problem, target, tiling), rank)


def comes_first(problem: ConvPass, target: Target) -> bool:
    try:
        return any(candidate.rank is Rank.FIRST for candidate in _offer(problem, target))
    except UnsupportedError:
        return False


def _beats_cudnn(tiling: Tiling, target: Target) -> bool:
    """As measured on Hopper. cuDNN wins where it has enough channels to fill its tensor cores.

    So this kernel takes groups with few channels on both sides, as in depthwise layers, and some
    more where cuDNN has no tensor cores. With few on one side only, it takes 1x1 layers and short
    sums. It loses if its tiles are mostly empty, or its threads read far apart in memory.
    """
    conv = tiling.conv
    x, y, is_half = conv.x, conv.y, conv.x.dtype.itemsize == 2
    used = y.size / (tiling.count * tiling.channels * math.prod(tiling.tile))
    if used < 0.25 or not (_is_coalesced(conv, x) and _is_coalesced(conv, y)):
        return False
    fewer, more = sorted((conv.inputs, conv.outputs))
    if more <= _FEW:
        return True
    has_tensor_cores = is_half or (target.options.tf32 and x.dtype == dtypes.FLOAT32)
    if more <= _SEVERAL:
        return not has_tensor_cores or (used > 0.8 and not conv.channels_last)
    if fewer > _FEW or conv.step > 2:
        return False
    hides_latency = tiling.count >= max(_THREADS, 4 * more) * target.device.multiprocessors
    if conv.taps == 1 and conv.inputs == fewer:  # it takes no longer than writing the result
        return not conv.makes_filter
    if conv.taps == 1:
        # cuDNN takes the forward pass for a matrix product, but only of flat images.
        is_faster = hides_latency and (conv.rank == 3 or not has_tensor_cores)
        return abs(x.strides[4]) == 1 and more <= _MANY and (is_faster or conv.makes_filter)
    if conv.inputs == more:  # a thread waits for them one by one
        if abs(x.strides[4]) > 1 or not (hides_latency or conv.makes_filter):
            return False
    elif is_half:  # a first layer, which stem.py runs on the tensor cores
        return False
    is_short = fewer * conv.taps <= 27 * conv.spread
    return is_short or not (has_tensor_cores or (conv.channels_last and conv.makes_filter))


def _is_coalesced(conv: Conv3d, image: Tensor) -> bool:
    """Whether neighbouring threads, which follow the output's memory order, stay close in it."""
    if conv.channels_last and image.shape[1] > _FEW:
        return abs(image.strides[1]) == 1
    return abs(image.strides[4]) <= _FEW


def _build(problem: ConvPass, target: Target, tiling: Tiling) -> Kernel:
    if isinstance(problem, ConvBackwardFilter):
        return assemble(problem, target, *_filter_sums(tiling, target.device))
    return assemble(problem, target, *_image_sums(problem, tiling, target.device))


def _image_sums(
    problem: Conv | ConvBackwardData, tiling: Tiling, device: Device
) -> Iterator[Launch]:
    conv, bias, activation = tiling.conv, problem.bias, problem.activation
    x, w, y, residual = conv.x, conv.w, conv.y, conv.residual
    pack, strides = 1, w.strides
    if _repacks(tiling, device):
        pack = tiling.channels
        w, strides, copy = _repacked(conv, pack)
        yield copy
    tiles, encoded = tiling.tiles(tiling.shape)
    types = (
        tiles,
        *tiling.images(),
        instance("Filter", pack, strides[-1] if abs(strides[-1]) == pack else 0),
        instance("Epilogue", bool(bias), bool(residual), kind(activation)),
    )
    epilogue = (activation.coef, bias.strides[1] if bias else 0, (residual or y).strides)
    yield Launch(
        "conv/few_channels.conv",
        (x.dtype, w.dtype, y.blend, *types, tiling.resident_blocks),
        (x, w, bias, residual, y),
        (encoded, (x.shape[2:], x.strides), (y.shape[2:], y.strides), strides, epilogue),
        (blocks(tiling.count, _THREADS),),
        (_THREADS,),
    )


def _repacks(tiling: Tiling, device: Device) -> bool:
    """Whether it pays to copy the filter, so that one access reads a thread's channels."""
    conv, channels = tiling.conv, tiling.channels
    if channels.bit_count() > 1:
        return False
    weights = channels * conv.inputs * conv.taps
    filters = min(tiling.shape[1], WARP) if conv.channels_last else 1
    lines = min(filters, blocks(filters * weights * conv.w.dtype.itemsize, _CACHE_LINE))
    saved = blocks(tiling.count, WARP) * (weights * lines - weights // channels)
    return saved > _ACCESSES_PER_LAUNCH * device.multiprocessors


def _repacked(conv: Conv3d, channels: int) -> tuple[Tensor, Shape, Launch]:
    """The filter in the type of arithmetic, its strides for the kernel, and the copy."""
    w, wide = conv.w, dtypes.accumulator(conv.w.dtype)
    if conv.channels_last:
        copy = Tensor.empty(w.shape, wide, (2, 3, 4, 5, 0, 1))
        return copy, copy.strides, copying(w, copy)
    w = split(w, 1, channels)
    copy = Tensor.empty(w.shape, wide, (0, 1, 3, 4, 5, 6, 2))
    group, tile, _, *rest = copy.strides
    return copy, (group, tile // channels, *rest), copying(w, copy)


def _filter_sums(tiling: Tiling, device: Device) -> Iterator[Launch]:
    conv = tiling.conv
    x, dy, dw, wide = conv.x, conv.y, conv.w, dtypes.accumulator(conv.x.dtype)
    batch, channels, *spatial = tiling.shape
    places, chunks = tiling.count // channels, list(map(blocks, dw.shape[3:], tiling.chunk))
    count = channels * conv.inputs * math.prod(chunks)
    per_block = _shares_per_block(count, channels) if conv.channels_last else 1
    per_block = min(max(per_block, _THREADS // places), count)
    lanes, across = _THREADS // per_block, blocks(count, per_block)
    one_wave = max(tiling.resident_blocks * device.multiprocessors // across, 1)
    part_size = lanes * min(blocks(places, lanes * one_wave), _MOST_TILES_PER_THREAD)
    parts = blocks(places, part_size)

    order = (0, 3, 4, 5, 6, 1, 2) if conv.channels_last else None
    partials = Tensor.empty((parts, *dw.shape), wide, order)
    shares = (
        (count, lanes, part_size, partials.strides[0]),
        list(map(divisor, (per_block, across, channels, conv.inputs, *chunks))),
        partials.strides[2:],
    )
    tiles, encoded = tiling.tiles((batch, 1, *spatial))
    yield Launch(
        "conv/few_channels.filter_sums",
        (x.dtype, tiles, *tiling.images(), tiling.resident_blocks),
        (dy, x, partials),
        (encoded, (x.shape[2:], x.strides), (dy.shape[2:], dy.strides), shares),
        (across * parts,),
        (_THREADS,),
    )
    yield adding_parts(partials, dw, device)


def _shares_per_block(count: int, channels: int) -> int:
    """Enough neighbouring channels for whole sectors of memory, and few threads left idle."""

    def cost(shares: int) -> float:
        return blocks(count, shares) / (_THREADS // shares) * (1.1 if shares % 8 else 1)

    return min(range(min(channels, 16), min(count, _THREADS // 2) + 1), key=cost)
