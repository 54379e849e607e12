"""Convolution's three passes as one correlation of a signal with a kernel, for the FFT engines."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from anydnn.errors import UnsupportedError
from anydnn.problems.conv import Conv, ConvBackwardData, ConvPass
from anydnn.problems.problem import Problem, Tensor
from anydnn.settings import Options

OUTLIER = 1024
"""A cell is an outlier if it is so many times further from the median than most cells are.
A magnitude that is so many times all others is a fill value, which stands for missing data."""
HIDDEN = 16
"""An FFT's error follows the largest of all its results, those that are dropped included. That may
be so many times the largest that is kept, and the tolerance still holds."""
CANCELLED = 2
"""It may also be so many times a result's sum of absolute terms: a direct sum is no better."""
NOISE = 16
"""An FFT's error is below so many epsilons of its largest result. If all terms are 0 or over twice
that, and of one sign, as with a mask and a disk, then a smaller result is 0 in a direct sum."""
_FEW = 8
_FEWEST_TAPS = 64


class Axis(NamedTuple):
    """Output o and tap k meet position ``o * stride + k * dilation``.

    Cell i of the signal lies at position ``before + i * spread``.
    """

    cells: int = 1
    taps: int = 1
    outputs: int = 1
    stride: int = 1
    dilation: int = 1
    spread: int = 1
    before: int = 0

    @property
    def extent(self) -> int:
        """From the first tap to the last."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def span(self) -> int:
        """From the first output to the last."""
        return (self.outputs - 1) * self.stride + 1

    @property
    def length(self) -> int:
        """The positions that are read."""
        return self.span + self.extent - 1

    def filled(self, mode: str) -> range:
        """The positions outside which all is zero. There is one at least."""
        if mode != "zeros":
            return range(self.length)
        start = min(max(self.before, 0), self.length - 1)
        stop = self.before + (self.cells - 1) * self.spread + 1
        return range(start, min(max(stop, start + 1), self.length))

    def whole(self, mode: str) -> int:
        """The length of a transform that gives every output. What wraps around is padding."""
        least, filled = max(self.span, self.extent), self.filled(mode)
        if mode == "circular" and least <= self.cells == fast_length(self.cells):
            return self.cells
        return fast_length(max(least, filled.stop, self.length - filled.start))


@dataclass(frozen=True)
class Correlation(Problem):
    """``result[n, g, k] = sum over c of signal[n, g, c] * kernel[g, k, c]``, along `axes`."""

    signal: Tensor
    kernel: Tensor
    result: Tensor
    axes: tuple[Axis, ...]
    mode: str
    """What the positions outside the signal hold."""
    bias: Tensor | None = None
    residual: Tensor | None = None
    """Both are shaped as the result."""

    outputs = ("result",)

    @classmethod
    def of(cls, problem: ConvPass) -> "Correlation":
        geometry = problem.geometry
        (x, w, y), window, mode = problem.roles, geometry.window, geometry.padding_mode
        sizes = x.shape[2:], w.shape[2:], y.shape[2:]
        steps = zip(*sizes, window.stride, window.dilation, window.before, strict=True)

        def grouped(tensor: Tensor, axis: int = 1) -> Tensor:
            size = tensor.shape[axis] // geometry.groups
            split = tensor.reshape(
                (*tensor.shape[:axis], geometry.groups, size, *tensor.shape[axis + 1 :])
            )
            assert split
            return split

        if isinstance(problem, Conv):
            axes = [Axis(n, k, o, s, d, 1, p) for n, k, o, s, d, p in steps]
            terms = [t and grouped(t.broadcast(y.shape)) for t in (problem.bias, problem.residual)]
            return cls(grouped(x), grouped(w, 0), grouped(y), tuple(axes), mode, *terms)
        if isinstance(problem, ConvBackwardData):
            if mode != "zeros":
                raise UnsupportedError("pads an adjoint only with zeros")
            axes = [Axis(o, k, n, 1, d, s, (k - 1) * d - p) for n, k, o, s, d, p in steps]
            kernel = grouped(w.flip(range(2, w.ndim)), 0).moveaxis(1, 2)
            bias = problem.bias and grouped(problem.bias.broadcast(x.shape))
            return cls(grouped(y), kernel, grouped(x), tuple(axes), mode, bias)
        axes = [Axis(n, o, k, d, s, 1, p) for n, k, o, s, d, p in steps]
        signal = grouped(x).moveaxis(0, 2).moveaxis(0, 1)
        kernel, result = grouped(y).moveaxis(0, 2), grouped(w, 0).moveaxis(2, 0)
        return cls(signal, kernel, result, tuple(axes), mode)

    @property
    def planes(self) -> tuple[int, int, int]:
        """The images in the signal, the kernel and the result."""
        a, b, c = (math.prod(t.shape[:3]) for t in (self.signal, self.kernel, self.result))
        return a, b, c

    @property
    def has_zeros(self) -> bool:
        """Whether some position that is read holds no cell."""
        return any(a.spread > 1 or len(a.filled(self.mode)) < a.length for a in self.axes)

    @property
    def most_outliers(self) -> int:
        """Their terms cost about what the transforms do. More are set apart only beyond a gap."""
        cells = self.planes[0] * math.prod(axis.length for axis in self.axes)
        return min(_FEW + cells // math.prod(axis.taps for axis in self.axes), 1 << 20)

    @property
    def is_kernel_longer(self) -> bool:
        """Than the result, as in a filter's gradient. Nearly every cell is then in every sum."""
        return math.prod(a.extent for a in self.axes) > math.prod(a.span for a in self.axes)

    def arranged(self, order: tuple[int | None, ...]) -> "Correlation":
        """With the spatial axes in `order`, in which None is a new axis of one cell."""

        def moved(tensor: Tensor) -> Tensor:
            places = [tensor.ndim if a is None else 3 + a for a in order]
            return tensor.unsqueeze(tensor.ndim).permute((0, 1, 2, *places))

        turned = self.replacing({name: moved(tensor) for name, tensor in self.tensors.items()})
        axes = tuple(Axis() if a is None else self.axes[a] for a in order)
        return replace(turned, axes=axes)


def wants_fft(problem: ConvPass, options: Options) -> bool:
    """Whether the options ask for an FFT. It declines what is not worth an estimate of its time."""
    if options.fft is False:
        raise UnsupportedError("is ruled out by fft=False")
    if options.fft or ":fft" in (options.engine or ""):
        return True
    window = problem.geometry.window
    if math.prod(window.size) < _FEWEST_TAPS * math.prod(window.stride):
        raise UnsupportedError("is for large filters")
    return False


def block_sizes(axis: Axis, mode: str, cuts_kernel: bool, least: int) -> Iterator[tuple[int, int]]:
    """Lengths for the transforms along an axis, each with the step from one block to the next.

    Either the outputs are cut into blocks, or the kernel is and its blocks' results add up.
    """
    short = axis.span if cuts_kernel else axis.extent
    whole = axis.whole(mode)
    yield whole, whole
    least = max(1 << (2 * short - 2).bit_length(), least)
    for size in (least << shift for shift in range(6) if least << shift < whole):
        yield size, size - short + 1


def fast_length(least: int) -> int:
    """The first even length from `least` on whose factors are all small."""
    lengths = _fast_lengths(least.bit_length())
    return lengths[bisect_left(lengths, least)]


@cache
def _fast_lengths(bits: int) -> list[int]:
    odd = {3**a * 5**b for a in range(4) for b in range(3)}
    return sorted(n << shift for n in odd for shift in range(1, bits + 2))
