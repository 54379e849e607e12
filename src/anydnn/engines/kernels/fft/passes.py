"""The launches of one convolution through cuFFT, on the kernels in this folder."""

import math

import numpy as np

from anydnn.arrays import dtypes
from anydnn.cuda import cufft
from anydnn.engines import correlation as limits
from anydnn.engines.correlation import Correlation
from anydnn.engines.engine import Kernel, Target
from anydnn.engines.kernels.expression import kind
from anydnn.engines.kernels.fft.blocking import MOST, RUN, Blocking, Cut, Cuts, count, runs
from anydnn.engines.kernels.indexing import divisor
from anydnn.engines.kernels.launches import (
    WARPS,
    Launch,
    LibraryCall,
    assemble,
    blocks,
)
from anydnn.problems.conv import ConvPass
from anydnn.problems.pad import MODES, period_of
from anydnn.problems.problem import Tensor

_RESIDENT_WARPS = 6 * WARPS
_SHORT_SUM = 64
"""The steps of ``multiply`` that are added one after another."""
_LINE = 256
_FINDINGS = 16
"""Room for the counters of ``Findings``."""
_SAMPLED_OUTPUTS = 32
_MOST_PARTS = 256
_ITEM = 32
"""The fewest rows, or taps of a row, that a warp of ``sum_parts`` takes at a time."""
_PRODUCTS_PER_RUN = 1 << 24
"""A direct sum does so many in the time that one warp takes to mend a run's NaNs."""


def build(problem: ConvPass, target: Target, blocking: Blocking) -> Kernel:
    c = blocking.correlation
    dtype, wide = c.signal.dtype, dtypes.accumulator(c.signal.dtype)
    signals, kernels, results = blocking.transforms
    signal_planes, kernel_planes, result_planes = c.planes

    forward = cufft.transform(blocking.shape, signals + kernels, wide.name, False, target.device)
    inverse = cufft.transform(blocking.shape, results, wide.name, True, target.device)
    spectra = _scratch((signals + kernels) * 2 * blocking.frequencies, wide)
    kernel_spectra = spectra.slice(0, signals * 2 * blocking.frequencies, None)
    sums = _scratch(results * 2 * blocking.frequencies, wide)
    room = _scratch(max(forward.workspace_size, inverse.workspace_size), dtypes.UINT8)

    whole_signal = tuple(Cut.single(axis.length) for axis in c.axes)
    whole_kernel = tuple(Cut.single(axis.extent) for axis in c.axes)
    whole_result = tuple(Cut.single(axis.outputs) for axis in c.axes)
    surveyed = signal_planes * runs(whole_signal), kernel_planes * runs(whole_kernel)
    gathered = signal_planes * runs(blocking.cuts), kernel_planes * runs(blocking.kernel_cuts)
    judged = result_planes * runs(blocking.result_cuts)
    resident = _RESIDENT_WARPS * target.device.multiprocessors
    memory = [
        c.signal,
        c.kernel,
        _scratch(_FINDINGS, dtypes.INT32),
        _scratch(2 * signal_planes, wide),
        _scratch(kernel_planes, dtypes.INT64),
        *(_scratch(n, dtypes.INT32) for n in surveyed),
    ]
    geometry = _geometry(c, whole_signal, whole_kernel)
    raw = _blocks(result_planes, blocking.result_cuts, blocking)

    def launch(name: str, warps: int, operands: list[Tensor | None], *more: object) -> Launch:
        grid = (blocks(warps, WARPS),)
        return Launch(f"fft/{name}", (dtype,), (memory, *operands), (geometry, *more), grid)

    outputs, finished = _blocks(result_planes, whole_result), result_planes * runs(whole_result)
    shares = _shares(c, blocks(resident, finished))
    parts = _scratch(shares * c.result.size, wide) if shares else None
    most_runs = problem.products // _PRODUCTS_PER_RUN + 1
    noise = limits.NOISE * float(np.finfo(wide).eps)
    allowances = float(limits.HIDDEN), float(limits.CANCELLED), noise, shares, most_runs
    in_parts = launch("finish.sum_parts", shares * finished, [parts], outputs, allowances)

    return assemble(
        problem,
        target,
        launch("gather.sample", max(signal_planes, kernel_planes), [], float(limits.OUTLIER)),
        launch("gather.survey", min(sum(surveyed), resident), []),
        launch(
            "gather.gather",
            sum(gathered),
            [spectra, kernel_spectra],
            _blocks(signal_planes, blocking.cuts, blocking),
            _blocks(kernel_planes, blocking.kernel_cuts, blocking),
        ),
        LibraryCall(forward.launch, (spectra, room)),
        _multiply(blocking, spectra, kernel_spectra, sums),
        LibraryCall(inverse.launch, (sums, room)),
        launch(
            "finish.judge", min(judged + _SAMPLED_OUTPUTS, resident), [sums], raw, _SAMPLED_OUTPUTS
        ),
        *([in_parts] if parts else []),
        Launch(
            "fft/finish.finish",
            (dtype, c.result.blend, kind(problem.activation)),
            (memory, sums, parts, c.bias, c.residual, c.result),
            (
                geometry,
                raw,
                outputs,
                [t.strides for t in (c.bias or c.result, c.residual or c.result, c.result)],
                problem.activation.coef,
                allowances,
            ),
            (blocks(finished, WARPS),),
        ),
    )


def _shares(c: Correlation, wanted: int) -> int:
    """The warps that divide a run's direct sums evenly, by rows or along them; 0 if one will do."""
    if wanted == 1 or not c.is_kernel_longer:
        return 0
    *rows, taps = c.kernel.shape[2:]
    items = blocks(max(math.prod(rows), taps), _ITEM)
    return blocks(items, blocks(items, min(wanted, _MOST_PARTS)))


def _scratch(size: int, dtype: dtypes.DType) -> Tensor:
    """Whole lines of the cache, so that what follows it in the workspace starts on one."""
    return Tensor.empty((size + -size % (_LINE // dtype.itemsize),), dtype)


def _geometry(c: Correlation, whole_signal: Cuts, whole_kernel: Cuts) -> list[object]:
    """A ``Geometry``."""

    def operand(tensor: Tensor, places: list[tuple[int, int]], cuts: Cuts, mode: str) -> object:
        """`places` has the first cell's position on each axis, and the step to the next."""
        axes = []
        for cells, (before, spread) in zip(tensor.shape[3:], places, strict=True):
            period = 1 if mode in ("zeros", "replicate") else period_of(cells, mode)
            axes.append((cells, before, -before % period, divisor(period), divisor(spread)))
        sizes, planes = [divisor(n) for n in tensor.shape[1:3]], math.prod(tensor.shape[:3])
        return sizes, tensor.strides, axes, _blocks(planes, cuts), MODES.index(mode)

    taps = math.prod(axis.taps for axis in c.axes)
    # The sum of a kernel is exact in 64 bits of fixed point, which is too coarse for float64.
    is_centered = not c.has_zeros and c.signal.dtype != dtypes.FLOAT64
    row = c.axes[2]
    whole = math.lcm(row.stride, row.dilation, row.spread)
    outputs, phases, step = (min(whole // n, MOST) for n in (row.stride, row.dilation, 1))
    return [
        operand(c.signal, [(a.before, a.spread) for a in c.axes], whole_signal, c.mode),
        operand(c.kernel, [(0, a.dilation) for a in c.axes], whole_kernel, "zeros"),
        [(divisor(axis.stride), axis.span) for axis in c.axes],
        (divisor(outputs), divisor(phases), step),
        float(1 << 60 - taps.bit_length()) if is_centered else 0.0,
        math.inf if c.is_kernel_longer else float(limits.OUTLIER),
        c.most_outliers,
        c.planes,
    ]


def _blocks(planes: int, cuts: Cuts, blocking: Blocking | None = None) -> list[object]:
    """A ``Blocks``. With a `blocking`, they lie in memory as cuFFT transforms them."""
    pitch = cuts[2].size + 2 * bool(blocking)
    strides = cuts[1].size * pitch, pitch, 1
    size = cuts[0].size * strides[0]
    block_strides = cuts[1].count * cuts[2].count * size, cuts[2].count * size, size
    per_block = cuts[0].size, cuts[1].size, blocks(cuts[2].size, RUN)
    axes = [
        (divisor(cut.count), divisor(n), divisor(cut.step), cut.size, cut.first, *steps)
        for cut, n, *steps in zip(cuts, per_block, block_strides, strides, strict=True)
    ]
    return [planes * runs(cuts), count(cuts) * size, axes]


def _multiply(blocking: Blocking, signals: Tensor, kernels: Tensor, sums: Tensor) -> Launch:
    c, cuts = blocking.correlation, blocking.cuts
    depths = [blocking.depth(some) for some in (cuts, blocking.kernel_cuts, blocking.result_cuts)]
    tile, has_axis = blocking.tile, blocking.sums_first_axis
    fastest, slower = blocks(depths[2], tile), blocks(blocking.frequencies, 32)
    if not has_axis:
        fastest, slower = blocks(slower, tile), 1
    sizes = fastest, count(blocking.result_cuts), c.result.shape[2], slower, c.result.shape[1]
    warps = c.result.shape[0] * math.prod(sizes)
    shape = (
        (warps, blocking.frequencies, *depths, cuts[0].first, blocking.terms),
        [divisor(n) for n in sizes],
    )
    return Launch(
        "fft/multiply.multiply",
        (sums.dtype, tile, has_axis, blocking.steps > _SHORT_SUM),
        (signals, kernels, sums),
        (shape, 1 / math.prod(blocking.shape)),
        (blocks(warps, WARPS),),
    )
