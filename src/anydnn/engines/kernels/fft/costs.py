"""Estimates, in seconds, of a convolution's time through an FFT and as a direct sum.

The factors were fitted on Hopper. Other cards differ by their rates of arithmetic and of memory.
"""

import math

from anydnn.arrays import dtypes
from anydnn.cuda.device import Device
from anydnn.engines.correlation import Correlation
from anydnn.engines.engine import Target
from anydnn.engines.kernels.fft.blocking import MOST, RUN, TAPS, Blocking, blockings, runs
from anydnn.engines.kernels.launches import blocks
from anydnn.errors import UnsupportedError
from anydnn.problems.conv import ConvBackwardData, ConvBackwardFilter, ConvPass

_CLOCK = 1.6e9
_BYTES_PER_CYCLE = {80: 8, 90: 15, 100: 24, 103: 24}
"""For each multiprocessor, on the cards that have stacked memory and fast float64."""
_PLAIN_BYTES_PER_CYCLE = 4
_LAUNCH, _LATENCY = 3e-6, 0.4e-6
_Passes = dict[bool, tuple[tuple[float, float], ...]]
_ROWS: _Passes = {
    True: ((32 << 10, 1), (64 << 10, 1.3), (128 << 10, 1.8), (256 << 10, 3), (math.inf, 4)),
    False: ((1 << 10, 1.3), (4 << 10, 1.9), (256 << 10, 2.8), (math.inf, 5)),
}
_COLUMNS: _Passes = {
    True: ((4 << 10, 1.25), (16 << 10, 1.9), (math.inf, 3)),
    False: ((4 << 10, 1.4), (math.inf, 2.7)),
}
"""cuFFT's time along an axis of up to so many bytes, in passes through memory. The key says whether
its length is a power of two."""
_FEW_CHANNELS, _MANY_FILTERS, _FULL_TILE, _CYCLES_PER_TERM = 8, 32, 64, 22


def cheapest(problem: ConvPass, device: Device) -> Blocking:
    correlation = Correlation.of(problem)
    fitting = []
    if max(max(axis.length, abs(axis.before), axis.cells) for axis in correlation.axes) < MOST // 2:
        fitting = [
            blocking
            for blocking in blockings(correlation)
            if blocking.frequencies < MOST
            and sum(blocking.transforms) * blocks(blocking.frequencies, 8) < 4 * MOST
        ]
    if not fitting:
        raise UnsupportedError("takes no image so large")
    return min(fitting, key=lambda blocking: fft_time(blocking, device))


def fft_time(blocking: Blocking, device: Device) -> float:
    correlation, (*columns, row) = blocking.correlation, blocking.shape
    wide = dtypes.accumulator(correlation.signal.dtype)
    bandwidth, rate = _bandwidth(device), _rate(device, wide)
    signals, kernels, results = blocking.transforms
    size = blocking.frequencies * 2 * wide.itemsize

    passes = sum(
        next(cost for most, cost in table[n.bit_count() == 1] if n * wide.itemsize <= most)
        for table, n in [(_ROWS, row), *((_COLUMNS, n) for n in columns)]
    )
    arithmetic = 4 * blocking.frequencies * math.log2(2 * blocking.frequencies) / rate
    transforms = (signals + kernels + results) * max(2 * passes * size / bandwidth, arithmetic)

    all_cuts = blocking.cuts, blocking.kernel_cuts, blocking.result_cuts
    warps = sum(n * runs(cuts) for n, cuts in zip(correlation.planes, all_cuts, strict=True))
    copies = warps * RUN * 8 / bandwidth + 2 * (signals + kernels + results) * size / bandwidth
    if abs(correlation.signal.strides[-1]) > 4:
        copies *= 3

    depth, tile = blocking.depth(blocking.result_cuts), blocking.tile
    rounded = blocks(depth, tile) * tile / depth if blocking.sums_first_axis else 1
    operations = blocking.steps * (8 * TAPS if blocking.sums_first_axis else 64)
    product = (signals + kernels + results) * size / bandwidth + max(
        results * rounded * 32 * blocks(blocking.frequencies, 32) * operations / rate,
        blocking.steps * _LATENCY,
    )
    return transforms + copies + product + (11 + passes) * _LAUNCH


def direct_time(problem: ConvPass, target: Target) -> float:
    (x, w, y), (device, options) = problem.roles, target
    rate = _rate(device, dtypes.accumulator(x.dtype))
    channels = min(w.shape[1], w.shape[0] // problem.geometry.groups)
    if channels > _FEW_CHANNELS:
        has_tensor_cores = x.dtype.itemsize == 2 or options.tf32
        gain = 8 if has_tensor_cores else 2 if device.capability in (80, 90) else 0.9
        return _LAUNCH + problem.products / (gain * rate * min(channels / _FULL_TILE, 1))
    # However few the results are, a thread takes the terms of its own one after another.
    one_sum = 0 if isinstance(problem, ConvBackwardFilter) else problem.products / y.size
    share = 0.55 if x.ndim == 3 or isinstance(problem, ConvBackwardFilter) else 0.75
    is_bank = w.shape[0] // problem.geometry.groups >= _MANY_FILTERS
    if is_bank and not isinstance(problem, ConvBackwardData):  # a product of taps by filters
        share = 1.75 if x.dtype.itemsize == 2 else 1
    return _LAUNCH + problem.products / (share * rate) + one_sum * _CYCLES_PER_TERM / _CLOCK


def _bandwidth(device: Device) -> float:
    per_cycle = _BYTES_PER_CYCLE.get(device.capability, _PLAIN_BYTES_PER_CYCLE)
    return per_cycle * device.multiprocessors * _CLOCK


def _rate(device: Device, dtype: dtypes.DType) -> float:
    """Multiply-adds in a second."""
    lanes = 64 if device.capability <= 80 else 128
    if dtype == dtypes.FLOAT64:
        lanes = lanes // 2 if device.capability in _BYTES_PER_CYCLE else 2
    return lanes * device.multiprocessors * _CLOCK
