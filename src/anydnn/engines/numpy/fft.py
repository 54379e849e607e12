"""Convolution's three passes through NumPy's FFT, a block at a time."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.view import Shape
from anydnn.engines.correlation import CANCELLED, HIDDEN, Axis, Correlation, block_sizes, wants_fft
from anydnn.engines.engine import Call, Candidate, Kernel, Rank, Target, offers
from anydnn.engines.numpy import borders, conv
from anydnn.engines.numpy.activations import finish
from anydnn.engines.numpy.host import Output, kernel
from anydnn.engines.numpy.spectra import Block, Peaks
from anydnn.engines.numpy.sums import total
from anydnn.engines.numpy.tiles import Box, Grid, budget, fit, last, sizes
from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter, ConvPass

_WINS, _MAY_WIN = 1.5, 0.5
"""The estimated time of a direct sum over that of the FFT, above which the FFT is taken, and above
which tuning tries it."""
_PER_BLOCK, _PER_CELL_AND_BIT, _PER_CELL, _PER_PRODUCT = 150e-6, 0.17e-9, 1e-9, 1e-9
_PLANE_RATE, _MATRIX_RATE = 8e9, 60e9
"""Seconds, and a direct sum's products in a second, on one core with AVX-512."""
_CACHED, _LARGEST = 1 << 18, 1 << 22
"""The cells of a block that stays in the cache, and of one that bounds the memory."""
_SHORTEST_BLOCK = 64
_MOST_CHANNELS = 256
"""In one running sum."""
_SAMPLED_OUTPUTS = 16


class _RejectedError(Exception):
    """The error of the transforms is too large for these results."""


@dataclass(frozen=True)
class _Tiling:
    shape: Shape
    """Of a transform."""
    planes: Grid
    """Over the groups, the filters, the batch and the channels."""
    outputs: Grid
    taps: Grid
    """Both count positions, as if there were no stride and no dilation."""

    @property
    def seconds(self) -> float:
        groups, filters, batch, channels = self.planes.tile
        cells, count = math.prod(self.shape), len(self.planes) * len(self.outputs) * len(self.taps)
        is_shared = len(self.taps) == len(self.planes.cuts[3]) == 1
        kernels = filters * channels / (count if is_shared else 1) * (0.6 if is_shared else 1)
        transform = _PER_CELL + _PER_CELL_AND_BIT * math.log2(cells) * (1 + (cells > _CACHED) / 2)
        each = (batch * (channels + filters) + kernels) * transform
        each += batch * filters * channels * _PER_PRODUCT
        return count * (_PER_BLOCK + groups * cells * each)


@offers(Conv, ConvBackwardData, ConvBackwardFilter, rank=Rank.FIRST, mixes=True, leads=True)
def _offer(problem: ConvPass, target: Target) -> Iterator[Candidate]:
    is_forced = wants_fft(problem, target.options)
    correlation = Correlation.of(problem)
    tiling = min(_tilings(correlation), key=lambda tiling: tiling.seconds)
    gain = _direct_seconds(problem, target) / tiling.seconds
    if is_forced or gain > _MAY_WIN:
        rank = Rank.FIRST if is_forced or gain > _WINS else Rank.SECOND
        yield Candidate("fft", partial(_build, problem, target, correlation, tiling), rank)


def _direct_seconds(problem: ConvPass, target: Target) -> float:
    """Unlike the FFT, a convolution of many channels uses every core."""
    (filters, channels, *_), groups = problem.roles[1].shape, problem.geometry.groups
    rate = _PLANE_RATE * math.sqrt(filters // groups * channels) * (3 if groups > 4 else 1)
    is_shared = filters * channels > 4 and not target.options.deterministic
    cores = max((os.cpu_count() or 1) // 2, 1) if is_shared else 1
    return problem.products / (min(rate, _MATRIX_RATE) * cores)


def _tilings(c: Correlation) -> Iterator[_Tiling]:
    spans, extents = tuple(a.span for a in c.axes), tuple(a.extent for a in c.axes)
    planes = (*c.kernel.shape[:2], c.signal.shape[0], c.signal.shape[2])
    cuts_kernel = c.is_kernel_longer
    short = spans if cuts_kernel else extents
    least = max(round(_CACHED ** (1 / len(c.axes))) // 16, _SHORTEST_BLOCK)
    for cuts in product(*(block_sizes(axis, c.mode, cuts_kernel, least) for axis in c.axes)):
        shape, steps = zip(*cuts, strict=True)
        cells = math.prod(shape)
        if cells > max(_LARGEST, math.prod(max(4 * n, least) for n in short)):
            continue

        def held(tile: Shape, cells: int = cells) -> int:
            groups, filters, batch, channels = tile
            return groups * cells * max(filters * channels, batch * max(filters, channels))

        tile = fit((*planes[:3], min(planes[3], _MOST_CHANNELS)), (0, 2, 1, 3), budget(8), held)
        outputs, taps = (spans, steps) if cuts_kernel else (steps, extents)
        yield _Tiling(shape, Grid(planes, tile), Grid(spans, outputs), Grid(extents, taps))


def _build(problem: ConvPass, target: Target, c: Correlation, tiling: _Tiling) -> Kernel:
    tap_axes = tuple(Axis(a.taps, outputs=a.extent, spread=a.dilation) for a in c.axes)
    group_cuts, filter_cuts, batch_cuts, channel_cuts = tiling.planes.cuts
    most_outliers = 8 + c.most_outliers // (len(tiling.planes) * len(tiling.outputs))

    def run(signal: np.ndarray, kernel: np.ndarray, result: Output, **addends: np.ndarray) -> None:
        peaks = Peaks()

        @lru_cache(1)
        def kernel_block(*ranges: tuple[int, int]) -> Block:
            g, k, channels, *taps = (slice(*pair) for pair in ranges)
            read = partial(_read, box=tuple(taps), axes=tap_axes, mode="zeros")
            return Block(kernel[g, k, channels][None], read, tiling.shape)

        def terms(g: slice, k: slice, n: slice, outputs: Box) -> Iterator[np.ndarray]:
            kept = tuple(
                slice(-run.start % axis.stride, run.stop - run.start, axis.stride)
                for run, axis in zip(outputs, c.axes, strict=True)
            )
            for channels, taps in product(channel_cuts, tiling.taps):
                box = tuple(
                    slice(o.start + t.start, min(o.stop + t.stop - 1, o.start + t.start + size))
                    for o, t, size in zip(outputs, taps, tiling.shape, strict=True)
                )
                read = partial(_read, box=box, axes=c.axes, mode=c.mode)
                block = Block(signal[n, g, None, channels], read, tiling.shape)
                block.center(not c.has_zeros, most_outliers)
                weights = kernel_block(*((run.start, run.stop) for run in (g, k, channels, *taps)))
                yield block.correlated(weights, kept, peaks)

        for g, k, n, outputs in product(group_cuts, filter_cuts, batch_cuts, tiling.outputs):
            box = tuple(
                slice(-(-run.start // axis.stride), -(-run.stop // axis.stride))
                for run, axis in zip(outputs, c.axes, strict=True)
            )
            if all(sizes(box)):
                z = total(terms(g, k, n, outputs))
                finish(z, list(addends.values()), problem.activation, result, (n, g, k, *box), True)
        if peaks.all > HIDDEN * peaks.kept and peaks.all > CANCELLED * _terms(c, signal, kernel):
            raise _RejectedError

    slots = {tensor.storage: slot for slot, tensor in enumerate(problem.tensors.values())}
    addresses = [(slots[tensor.storage], tensor.offset) for tensor in c.tensors.values()]
    transformed = kernel(c, run).launch

    def launch(pointers: Sequence[int], call: Call) -> None:
        try:
            transformed([pointers[slot] + offset for slot, offset in addresses], call)
        except _RejectedError:
            _direct(problem, target).launch(pointers, call)

    return Kernel(launch)


def _direct(problem: ConvPass, target: Target) -> Kernel:
    if isinstance(problem, Conv):
        return conv.conv(problem, target)
    if isinstance(problem, ConvBackwardData):
        return conv.backward_data(problem, target)
    return conv.backward_filter(problem, target)


def _read(array: np.ndarray, box: Box, axes: Sequence[Axis], mode: str) -> np.ndarray:
    """The positions in `box`, in the dtype of arithmetic."""
    cells = tuple(
        slice(-((a.before - run.start) // a.spread), -((a.before - run.stop) // a.spread))
        for run, a in zip(box, axes, strict=True)
    )
    values = borders.read(array, cells, mode)
    if all(axis.spread == 1 for axis in axes):
        return values
    spread = np.zeros(array.shape[: -len(box)] + sizes(box), values.dtype)
    pairs = zip(box, axes, strict=True)
    spread[last([slice((a.before - r.start) % a.spread, None, a.spread) for r, a in pairs])] = (
        values
    )
    return spread


def _terms(c: Correlation, signal: np.ndarray, kernel: np.ndarray) -> float:
    """The largest sum of absolute terms among a few results."""
    random, found = np.random.default_rng(0), 0.0
    taps = last([slice(None, None, axis.dilation) for axis in c.axes])
    for n, g, k, *at in random.integers(c.result.shape, size=(_SAMPLED_OUTPUTS, c.result.ndim)):
        pairs = zip(at, c.axes, strict=True)
        box = tuple(slice(o * axis.stride, o * axis.stride + axis.extent) for o, axis in pairs)
        cells = _read(signal[n, g], box, c.axes, c.mode)[taps].astype(dtypes.FLOAT64)
        terms = abs(cells * kernel[g, k].astype(dtypes.FLOAT64))
        found = max(found, float(terms.sum(where=np.isfinite(terms))))
    return found
