"""The correlation of two blocks through their spectra, with the results of a direct sum.

The transforms see cells that are finite, scaled and centered, and no outliers or fill values. What
that leaves out is added afterwards. Arrays have the axes (batch, group, filter, channel, *spatial).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from anydnn.arrays.view import Shape
from anydnn.engines.correlation import NOISE, OUTLIER
from anydnn.engines.numpy.tiles import Box, last
from anydnn.lazy import lazy

_LEAD = 4
_SAMPLES = np.modf(np.arange(1, 33) * (1 + 5**0.5) / 2)[0]
"""Places in [0, 1) with no pattern that data would share."""
_EXACT_COUNTS = 1 << 16
"""A float32 transform gives a count up to this to within a half."""


@dataclass
class Peaks:
    """The largest results so far: of all that the transforms gave, and of those that were kept."""

    all: float = 0.0
    kept: float = 0.0


class Block:
    """The positions that `read` takes from `array`, for transforms of `shape`."""

    def __init__(
        self, array: np.ndarray, read: Callable[[np.ndarray], np.ndarray], shape: Shape
    ) -> None:
        self._array, self._read, self._shape = array, read, shape
        self._values = self._seen = read(array)
        self._peak = _peak(self._values)
        self._is_finite = math.isfinite(self._peak)
        if not self._is_finite:
            self._seen = np.where(np.isfinite(self._values), self._values, 0)
            self._peak = _peak(self._seen)
        self._centers: np.ndarray | None = None
        self._fill: np.ndarray | None = None
        self._outliers: list[tuple[Shape, np.ndarray]] = []

    def center(self, subtracts: bool, most_outliers: int) -> None:
        """Set a fill value and the outliers apart, and take off each plane's median if asked."""
        spatial = self._seen.shape[_LEAD:]
        places = last(np.unravel_index((_SAMPLES * math.prod(spatial)).astype(int), spatial))
        if self._has_fill(abs(self._seen[places])):
            self._fill = np.where(abs(self._seen) == self._peak, self._seen, 0)
            self._seen = self._seen - self._fill
            self._peak = _peak(self._seen)
        seen = self._seen
        samples = np.sort(seen[places])
        centers = samples[..., len(_SAMPLES) // 2, None]
        limits = OUTLIER * _spreads(np.sort(abs(samples - centers)))
        planes = (*seen.shape[:_LEAD], *[1] * len(spatial))
        centers, limits = centers.reshape(planes), limits.reshape(planes)
        if (self._peak + abs(centers) > limits).any():
            distances = np.where(np.isfinite(self._values), abs(seen - centers), 0)
            is_outlier = distances > limits
            count = np.count_nonzero(is_outlier)
            are_far = ((distances > OUTLIER * limits) & (limits > 0))[is_outlier].all()
            if count and (count <= most_outliers or are_far):
                self._seen = np.where(is_outlier, centers, seen)
                self._peak = _peak(self._seen)
                if count <= most_outliers:
                    found = map(tuple, np.argwhere(is_outlier).tolist())
                    self._outliers = [(at, seen[at] - self._seen[at]) for at in found]
                else:
                    self._fill = seen - self._seen + (0 if self._fill is None else self._fill)
        if subtracts:
            self._centers = centers
            if not self._is_finite:
                self._seen = np.where(np.isfinite(self._values), self._seen, centers)

    def _has_fill(self, samples: np.ndarray) -> bool:
        """Whether the largest magnitude dwarfs all others. A mask of zeros and ones has none."""

        def is_near(sizes: np.ndarray) -> bool:
            return bool(((sizes > self._peak / OUTLIER) & (sizes < self._peak)).any())

        if is_near(samples) or is_near(sizes := abs(self._seen)):
            return False
        return self._peak > OUTLIER or bool(((sizes > 0) & (sizes < self._peak)).any())

    def correlated(self, kernel: "Block", kept: Box, peaks: Peaks) -> np.ndarray:
        """The outputs in `kept`, summed over the channels."""
        everything = _correlation(self._spectrum(), kernel._weights, self._shape)
        z: np.ndarray = everything[last(kept)]
        exponent = self._exponent + kernel._exponent
        largest = _peak(everything)
        peaks.all = max(peaks.all, float(np.ldexp(largest, exponent)))
        peaks.kept = max(peaks.kept, float(np.ldexp(_peak(z), exponent)))
        if self._centers is not None:
            offsets = (np.ldexp(self._centers, -self._exponent) * kernel._sums).sum(_LEAD - 1)
            z += offsets
            largest += _peak(offsets)
        for half in exponent // 2, exponent - exponent // 2:
            z = z * 2.0**half if half else z
        for (n, g, _, c, *place), value in self._outliers:
            outputs, taps = zip(*map(_met, place, kept, kernel._seen.shape[_LEAD:]), strict=True)
            weights = kernel._seen[0, g, :, c][np.ix_(range(z.shape[2]), *taps)]
            z[n, g][last(outputs)] += value * weights
        noise = float(np.ldexp(NOISE * float(np.finfo(z.dtype).eps) * largest, exponent))
        if self._peak * kernel._least > 2 * noise:
            is_noise = abs(z) < noise
            if is_noise.any() and self._least * kernel._least > 2 * noise:
                z[is_noise] = 0
        if self._fill is not None:
            is_met = self._counted(self._fill != 0, kernel._seen != 0, kept) > 0
            terms = Block(self._fill, np.asarray, self._shape).correlated(kernel, kept, peaks)
            np.add(z, terms, out=z, where=is_met)
        if not (self._is_finite and kernel._is_finite):
            self._add_nonfinite(kernel, kept, z)
        return z

    def _add_nonfinite(self, kernel: "Block", kept: Box, z: np.ndarray) -> None:
        """A sum is infinite if all its terms that are not finite are infinite, with one sign."""
        a, b = self._values, kernel._values
        counted = partial(self._counted, kept=kept)
        terms = signs = np.zeros((), z.dtype)
        if not self._is_finite:
            terms = counted(~np.isfinite(a), kernel._cells())
            if np.isinf(a).any():
                signs = counted(_signs(a, np.isinf(a)), _signs(b, ~np.isnan(b)))
        if not kernel._is_finite:
            terms = terms + counted(self._cells() & np.isfinite(a), ~np.isfinite(b))
            if np.isinf(b).any():
                signs = signs + counted(_signs(a, np.isfinite(a)), _signs(b, np.isinf(b)))
        np.copyto(z, np.where(abs(signs) == terms, signs * np.inf, np.nan), where=terms > 0)

    def _counted(self, marks: np.ndarray, weights: np.ndarray, kept: Box) -> np.ndarray:
        """The exact correlation of two blocks that hold only 0, 1 and -1."""
        dtype = np.float32 if math.prod(weights.shape[_LEAD - 1 :]) <= _EXACT_COUNTS else np.float64
        shape, marks, weights = self._shape, marks.astype(dtype), weights.astype(dtype)
        sums = _correlation(_transformed(marks, shape), _conjugate(weights, shape), shape)
        counts: np.ndarray = np.rint(sums[last(kept)])
        return counts

    def _cells(self) -> np.ndarray:
        """Which positions hold one."""
        return self._read(np.broadcast_to(np.float32(1), self._array.shape)) > 0

    @lazy
    def _least(self) -> float:
        """The smallest magnitude other than 0. It is 0 if both signs occur, as terms may cancel."""
        if (self._values < 0).any() and (self._values > 0).any():
            return 0.0
        sizes = abs(self._values)
        return float(np.where(sizes > 0, sizes, np.inf).min())

    @lazy
    def _exponent(self) -> int:
        """The block is divided by 2 to this power, so that no spectrum overflows or underflows."""
        exponent, most = math.frexp(self._peak)[1], np.finfo(self._seen.dtype).maxexp - 2
        return 0 if abs(exponent) < 16 else min(max(exponent, -most), most)

    @lazy
    def _scaled(self) -> np.ndarray:
        return self._seen * 2.0**-self._exponent if self._exponent else self._seen

    @lazy
    def _sums(self) -> np.ndarray:
        spatial = tuple(range(_LEAD, self._seen.ndim))
        sums: np.ndarray = self._scaled.sum(spatial, np.float64, keepdims=True)
        return sums

    @lazy
    def _weights(self) -> np.ndarray:
        return _conjugate(self._scaled, self._shape)

    def _spectrum(self) -> np.ndarray:
        if self._centers is None:
            return _transformed(self._scaled, self._shape)
        return _transformed(self._scaled - np.ldexp(self._centers, -self._exponent), self._shape)


def _peak(values: np.ndarray) -> float:
    """NaN if there is one."""
    return float(np.maximum(values.max(), -values.min()))


def _spreads(distances: np.ndarray) -> np.ndarray:
    """How far ordinary cells lie, from sorted samples: all but two, or those before a wide gap."""
    own, following = distances[..., 8:-2], distances[..., 9:-1]
    is_last = (own > 0) & (following > own * OUTLIER**2)
    spreads: np.ndarray = np.where(is_last, own, own[..., -1:]).min(-1)
    return spreads


def _signs(values: np.ndarray, where: np.ndarray) -> np.ndarray:
    return np.where(where, np.sign(values), 0)


def _met(position: int, kept: slice, extent: int) -> tuple[slice, np.ndarray]:
    """Along one axis: the outputs whose windows hold a position, and the taps that meet it."""
    taps = position - np.arange(kept.start, kept.stop, kept.step)
    outputs = slice(np.count_nonzero(taps >= extent), np.count_nonzero(taps >= 0))
    return outputs, taps[outputs]


def _transformed(values: np.ndarray, shape: Shape) -> np.ndarray:
    """Each axis is padded when its turn comes, so that no row of zeros is transformed."""
    for axis in range(-1, -len(shape) - 1, -1):
        if values.shape[axis] < shape[axis]:  # NumPy's own padding takes the rows one by one
            wide = list(values.shape)
            wide[axis] = shape[axis]
            values, part = np.zeros(wide, values.dtype), values
            values[tuple(map(slice, part.shape))] = part
        # With the default norm, NumPy transforms float32 in float64.
        if axis == -1:
            values = np.fft.rfft(values, norm="ortho")
        else:
            np.fft.fft(values, axis=axis, norm="ortho", out=values)
    return values


def _conjugate(values: np.ndarray, shape: Shape) -> np.ndarray:
    """Of the spectrum, with the factor that the three transforms leave over."""
    spectrum = _transformed(values * math.sqrt(math.prod(shape)), shape)
    np.conjugate(spectrum, out=spectrum)
    return spectrum


def _correlation(signal: np.ndarray, kernel: np.ndarray, shape: Shape) -> np.ndarray:
    """From the signal's spectrum, and the `_conjugate` of the kernel."""
    if signal.shape[_LEAD - 1] == 1:
        spectrum = (signal * kernel)[:, :, :, 0]
    else:
        spectrum = np.einsum("ngc...,gkc...->ngk...", signal[:, :, 0], kernel[0])
    for axis in range(-len(shape), -1):
        np.fft.ifft(spectrum, axis=axis, norm="ortho", out=spectrum)
    return np.fft.irfft(spectrum, shape[-1], norm="ortho")
