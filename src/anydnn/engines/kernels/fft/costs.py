"""Estimates, in seconds, of a convolution's time through an FFT and as a direct sum.

The factors were fitted on Hopper. Other cards differ by their rates of arithmetic and of memory.
"""

import math

from anydnn.arrays import dtypes
from anydnn.cuda.device import Device
from anydnn.engines.correlation import Correlation
from anydnn.engines.engine import Target
from anydnn.engines.kernels.fft.blocking import RUN, Blocking, blockings, runs
from anydnn.engines.kernels.launches import blocks
from anydnn.errors import UnsupportedError
from anydnn.problems.conv import ConvBackwardFilter, ConvPass

_CLOCK = 1.6e9
_BYTES_PER_CYCLE = {80: 8, 90: 15, 100: 24, 103: 24}
"""For each multiprocessor, on the cards that have stacked memory and fast float64."""
_PLAIN_BYTES_PER_CYCLE = 4
_LAUNCH, _LATENCY = 3e-6, 0.15e-6
_LONGEST_PASS = 1 << 14
"""The longest row that cuFFT transforms in one pass through memory. Columns take a sixteenth."""
_FEW_CHANNELS = 8
_MOST = 1 << 30
"""Of positions along an axis, warps in a launch, and frequencies in a transform."""


def cheapest(problem: ConvPass, device: Device) -> Blocking:
    correlation = Correlation.of(problem)
    fitting = []
    if (
        max(max(axis.length, abs(axis.before), axis.cells) for axis in correlation.axes)
        < _MOST // 2
    ):
        fitting = [
            blocking
            for blocking in blockings(correlation)
            if blocking.frequencies < _MOST
            and sum(blocking.transforms) * blocks(blocking.frequencies, 8) < 4 * _MOST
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

    passes = 1 + 2 * (row * wide.itemsize > 4 * _LONGEST_PASS)
    passes += sum(1 + (n > _LONGEST_PASS // 16) for n in columns)
    passes += 0.2 * sum(n.bit_count() > 1 for n in blocking.shape)
    arithmetic = 4 * blocking.frequencies * math.log2(2 * blocking.frequencies) / rate
    transforms = (signals + kernels + results) * max(2 * passes * size / bandwidth, arithmetic)

    all_cuts = blocking.cuts, blocking.kernel_cuts, blocking.result_cuts
    warps = sum(n * runs(cuts) for n, cuts in zip(correlation.planes, all_cuts, strict=True))
    copies = warps * RUN * 4 / bandwidth + 2 * (signals + kernels + results) * size / bandwidth
    if abs(correlation.signal.strides[-1]) > 4:
        copies *= 3

    tile = blocking.tile
    steps = blocking.terms * blocks(blocking.depth(blocking.kernel_cuts), tile)
    threads = results * blocking.frequencies / blocking.depth(blocking.result_cuts)
    threads *= blocks(blocking.depth(blocking.result_cuts), tile)
    product = max(
        (signals + kernels + results) * size / bandwidth,
        threads * steps * (6 * tile**2 + 40) / rate,
        steps * _LATENCY * (4 if tile > 1 else 1),
    )
    return transforms + copies + product + (6 + 2 * passes) * _LAUNCH


def direct_time(problem: ConvPass, target: Target) -> float:
    (x, w, y), (device, options) = problem.roles, target
    rate = _rate(device, dtypes.accumulator(x.dtype))
    if min(w.shape[1], w.shape[0] // problem.geometry.groups) > _FEW_CHANNELS:
        has_tensor_cores = x.dtype.itemsize == 2 or options.tf32
        return _LAUNCH + problem.products / rate / (8 if has_tensor_cores else 1.2)
    one_sum = 0 if isinstance(problem, ConvBackwardFilter) else problem.products / y.size
    return _LAUNCH + max(problem.products / (0.65 * rate), one_sum * 16 / _CLOCK)


def _bandwidth(device: Device) -> float:
    per_cycle = _BYTES_PER_CYCLE.get(device.capability, _PLAIN_BYTES_PER_CYCLE)
    return per_cycle * device.multiprocessors * _CLOCK


def _rate(device: Device, dtype: dtypes.DType) -> float:
    """Multiply-adds in a second."""
    lanes = 64 if device.capability <= 80 else 128
    if dtype == dtypes.FLOAT64:
        lanes = lanes // 2 if device.capability in _BYTES_PER_CYCLE else 2
    return lanes * device.multiprocessors * _CLOCK
