"""Random calls of each function in `anydnn.ndimage`, and their comparison with SciPy's."""

import numpy as np
import scipy.ndimage

import anydnn as dnn
from anydnn import ndimage
from tests import samples

MODES = ("reflect", "constant", "nearest", "mirror", "wrap")
ALIASES = ("grid-mirror", "grid-constant", "grid-wrap")
FLOATS = ("float32", "float64")
INTEGERS = ("uint8", "int8", "uint16", "int16", "int32", "uint32", "int64", "uint64", "bool")
EXTREMES = ("maximum_filter", "minimum_filter")


class Case:
    """A call, with its input on the host."""

    def __init__(self, name, seed, dtypes, most_cells=3000):
        self.name, self.seed, self.rng = name, seed, np.random.default_rng([seed, *name.encode()])
        self.ndim = self.pick([1, 2, 2, 3, 3, 4])
        longest = most_cells ** (1 / self.ndim)
        sizes = (
            self.pick([1, 2, 3, 5]) if self.maybe(0.25) else self.between(4, 2 * longest)
            for _ in range(self.ndim)
        )
        shape, dtype = tuple(sizes), np.dtype(self.pick(dtypes))
        form = self.pick([samples.row_major] * 3 + list(samples.FORMS))
        self.input = form(self.values(shape, dtype))
        self.passes = 1
        self.keywords = getattr(self, name)()
        if self.maybe():
            self.keywords["cval"] = self.pick(
                [1.0, 3, 0.0] if dtype.kind in "bu" else [-2.0, 3, 1.5]
            )
        if self.maybe(0.25) and dtype.kind != "c":
            self.keywords["output"] = np.dtype(
                self.pick([d for d in dtypes if d in FLOATS] or [dtype])
            )
        if dtype.kind == "c" and self.maybe():
            self.keywords["cval"] = 1.5 - 2j

    def __repr__(self):
        x = self.input
        return f"{self.name}, seed {self.seed}: {x.dtype} {x.shape} {x.strides} {self.keywords}"

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def maybe(self, chance=0.5):
        return self.rng.random() < chance

    def between(self, low, high):
        return int(self.rng.integers(low, int(high) + 1))

    def values(self, shape, dtype):
        if dtype.kind in "biu":
            low, high = (0, 2) if dtype.kind == "b" else (-100 * (dtype.kind == "i"), 120)
            return self.rng.integers(low, high, shape).astype(dtype)
        real, imaginary = self.rng.standard_normal((2, *shape))
        return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)

    def each(self, count, draw):
        return [draw() for _ in range(count)] if self.maybe() else draw()

    def mode(self):
        return self.pick(ALIASES if self.maybe(0.15) else MODES)

    def axis(self):
        return self.between(-self.ndim, self.ndim - 1)

    def axes(self, most=4):
        """The keyword, and how many it names."""
        if self.ndim <= most and self.maybe():
            return {}, self.ndim
        chosen = self.rng.permutation(self.ndim)[: self.between(1, min(most, self.ndim))]
        return {"axes": [int(a) - self.ndim * self.maybe(0.3) for a in chosen]}, len(chosen)

    def size(self, count):
        return self.between(1, self.pick({1: [5, 40, 300], 2: [4, 7, 20]}.get(count, [3, 4, 7])))

    def origin(self, size):
        return self.between(-(size // 2), (size - 1) // 2) if self.maybe() else 0

    def weights(self, shape):
        """Integers are smoothed, or else get whole weights: a wrap would magnify one unit."""
        kind = self.input.dtype.kind
        if kind in "biu" and self.maybe():
            return self.rng.integers(-3, 4, shape)
        weights = self.values(shape, np.dtype(complex if kind == "c" and self.maybe() else float))
        weights *= self.rng.random(shape) < self.pick([1, 1, 0.7, 0.2])
        return abs(weights) / max(abs(weights).sum(), 1) if kind in "biu" else weights

    def window(self):
        axes, count = self.axes(3)
        shape = [self.size(count) for _ in range(count)]
        origin = (
            [self.origin(min(shape)) for _ in shape] if self.maybe() else self.origin(min(shape))
        )
        return shape, {"mode": self.mode(), "origin": origin, **axes}

    def correlate(self):
        shape, keywords = self.window()
        return {"weights": self.weights(shape), **keywords}

    def correlate1d(self):
        size = self.size(1)
        return {
            "weights": self.weights([size]),
            "axis": self.axis(),
            "mode": self.mode(),
            "origin": self.origin(size),
        }

    convolve, convolve1d = correlate, correlate1d

    def sigma(self):
        return self.pick([0.1, 0.6, 1, 1.7, 2.5, 9.0])

    def order(self):
        return 0 if self.input.dtype.kind in "bu" or self.maybe() else self.between(1, 3)

    def reach(self):
        return self.pick([{}, {}, {"truncate": 2.5}, {"radius": self.between(0, 9)}])

    def gaussian_filter(self):
        axes, self.passes = self.axes()
        sigma = self.each(self.passes, lambda: self.sigma() * self.maybe(0.9))
        is_smooth = self.input.dtype.kind in "biu"
        order = 0 if is_smooth else self.each(self.passes, self.order)
        return {
            "sigma": sigma,
            "order": order,
            "mode": self.each(self.passes, self.mode),
            **axes,
            **self.reach(),
        }

    def gaussian_filter1d(self):
        order = self.order()
        sigma = max(self.sigma(), order)
        return {
            "sigma": sigma,
            "axis": self.axis(),
            "order": order,
            "mode": self.mode(),
            **self.reach(),
        }

    def gaussian_laplace(self):
        axes, count = self.axes()
        self.passes = count * count
        if self.input.dtype.kind in "bu":  # negative values would wrap between the passes
            axes, count = {"axes": self.axis()}, 1
        sigma = self.each(count, lambda: max(self.sigma(), 1))
        return {"sigma": sigma, "mode": self.each(count, self.mode), **axes, **self.reach()}

    def laplace(self):
        axes, self.passes = self.axes()
        return {"mode": self.each(self.passes, self.mode), **axes}

    def sobel(self):
        return {"axis": self.axis(), "mode": self.each(self.ndim, self.mode)}

    prewitt = sobel

    def uniform_filter(self):
        axes, self.passes = self.axes()
        size = self.each(self.passes, lambda: self.size(1))
        origin = [self.origin(k) for k in size] if isinstance(size, list) else self.origin(size)
        return {"size": size, "origin": origin, "mode": self.each(self.passes, self.mode), **axes}

    def maximum_filter(self):
        if self.maybe():
            return self.uniform_filter()
        shape, keywords = self.window()
        footprint = self.rng.random(shape) < self.pick([1, 0.97, 0.7, 0.2])
        footprint.flat[self.rng.integers(footprint.size)] = True
        return {"footprint": footprint, **keywords}

    minimum_filter = maximum_filter

    def ours(self, x, **changes):
        return getattr(ndimage, self.name)(x, **self.keywords | changes)

    def scipys(self, x):
        function, keywords = getattr(scipy.ndimage, self.name), self.keywords
        window = keywords.get("weights", keywords.get("footprint"))
        if (
            window is None
            or "axis" in keywords
            or keywords["mode"] not in ("reflect", "grid-mirror")
        ):
            return function(x, **keywords)
        # SciPy reads outside the array if such a window spans several reflections of an axis.
        along = sorted(a % x.ndim for a in keywords.get("axes", range(x.ndim)))
        margins = np.zeros(x.ndim, int)
        margins[along] = [
            k * (k > 2 * x.shape[a]) for a, k in zip(along, window.shape, strict=True)
        ]
        y = function(np.pad(x, margins[:, None].repeat(2, 1), "symmetric"), **keywords)
        return y[*(slice(m, m + n) for m, n in zip(margins, x.shape, strict=True))]

    def check(self, device):
        changes = {}
        if "weights" in self.keywords and self.maybe(0.4):
            changes["weights"] = samples.Placed(self.keywords["weights"], device).array
        expected = self.scipys(self.input)
        x = samples.Placed(self.input, device).array
        if self.maybe(0.3):
            out = samples.Placed(self.pick(samples.FORMS)(np.full_like(expected, 77)), device)
            assert self.ours(x, **changes, output=out.array) is out.array
            self.compare(out.read(), expected)
        else:
            self.compare(dnn.to_numpy(self.ours(x, **changes)), expected)

    def compare(self, found, expected):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), self
        if self.name in EXTREMES:
            np.testing.assert_array_equal(found, expected, err_msg=repr(self))
        elif found.dtype.kind in "biu":
            signed = f"i{found.itemsize}"
            gaps = abs((found.astype(signed) - expected.astype(signed)).astype(np.int64))
            assert gaps.max() <= self.passes, self
        else:
            rounding = np.finfo(found.dtype).eps
            scale = max(abs(expected).max(), abs(self.input.astype(expected.dtype)).max(), 1)
            np.testing.assert_allclose(
                found, expected, 0, 128 * rounding * scale, err_msg=repr(self)
            )
