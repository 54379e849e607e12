"""One call out of the catalogue, on views and in some manner, against packed float64 on the CPU."""

import inspect
from functools import cached_property

import ml_dtypes
import numpy as np

import anydnn as dnn
from anydnn.graph import op as definitions
from tests import catalogue, samples
from tests.cases import BLENDS, kinks
from tests.catalogue import extremes
from tests.catalogue.draw import arrays, mapped
from tests.samples import DTYPES, TOLERANCES, Placed, values

MANNERS = ("vjp", "call", "plan", "capture")
_WRITTEN = ("out", "running_mean", "running_var")
_REPEATS = 20
"""Calls on the same memory after which a plan runs as a graph."""
_NUDGE, _JUMP, _FEW = 2.0**-50, 1e7, 16
_ORDINARY = 100
"""Among values of mixed sizes, a larger one sets the tolerance of no element but itself."""


def odd_strides(a):
    """Axes of size 1 may have any stride."""
    strides = [s if n > 1 else 999 * a.itemsize for n, s in zip(a.shape, a.strides, strict=True)]
    return np.lib.stride_tricks.as_strided(a, strides=strides)


VIEWS = (*samples.FORMS, odd_strides)


class SpreadError(AssertionError):
    """All is right, except that a NaN in the data reached more elements than in the reference."""


class Trial:
    """Draws a call of the op `name`.

    `views` is the share of calls whose arrays lie at random. `nans` is the share with a NaN in the
    data. It must not be lost, and in a convolution or `dense` it must not spread either. `extreme`
    is the share with values out of `extremes`, if the op has any there.
    """

    def __init__(self, name, draw, manner, views=1.0, nans=0.0, extreme=0.0):
        self.op, self.draw = getattr(dnn, name), draw
        self._parameters = inspect.signature(self.op).parameters
        self._definition = definitions.of(name, self.op)
        usual = draw.one_of(samples.row_major, samples.channels_last)
        self._usual = None if draw.chance(views) else usual
        arguments = catalogue.arguments(name, draw)
        self._record = catalogue.RECORDS[name]
        self._unwritten = -1 if self._record.dtype else np.nan
        self.manner = manner if self._record.peer or manner != "vjp" else "call"
        self.values = extremes.ORDINARY
        # In a gradient it may or may not be multiplied by a zero, such as that of the padding.
        if draw.chance(nans) and manner != "vjp":
            self.values = extremes.with_nan(name, draw, arguments)
        elif extreme and draw.chance(extreme):
            self.values = extremes.applied(name, draw, arguments, manner == "vjp")
        self.arguments = mapped(self._viewed, arguments)
        self.dtype = max(draw.dtype, self._result_dtype, key=lambda d: TOLERANCES.get(d, 0))
        self.needed_sensitivity = False
        self._sensitivities = {}

    def __str__(self):
        def brief(value):
            if isinstance(value, np.ndarray):
                return f"{value.dtype}{value.shape}/{value.strides}"
            return [*map(brief, value)] if isinstance(value, list) else value

        given = (f"{k}={brief(v)}" for k, v in self.arguments.items() if v is not None)
        return f"{self.manner} of {self.op.__name__}({', '.join(given)})"

    def run(self, device, streams=(None,), dtype=None):
        """`place`, then `check`."""
        self.place(device, streams)
        self.check(dtype)

    def place(self, device, streams=(None,)):
        """Put the arrays on the device, and settle the rest of the call."""
        self._device, self._streams = device, streams
        self._placed, self._sources, self._spent = {}, {}, ()
        self._outs, self._blend = {}, (1, 0)
        self._call = mapped(self._place, self.arguments)
        if self.manner == "vjp":
            self._place_gradients()
        elif self._takes_out and self.draw.flag():
            if self._definition.blends and self.values.may_blend and self.draw.flag():
                self._blend = self._call["alpha"], self._call["beta"] = self.draw.one_of(*BLENDS)
            self._call["out"] = self._out("y", self._result_dtype)

    @property
    def _takes_out(self):
        is_free = "out" in self._parameters and "out" not in self._call
        return is_free and not self.arguments.get("return_indices")

    @property
    def given(self):
        """The arguments on the device."""
        return mapped(lambda name, _: self._placed[self._name(name)].array, self._call)

    def check(self, dtype=None):
        """Make the call, and raise an AssertionError unless all is right.

        It may be made again, under other options. `dtype` names another tolerance.
        """
        for name in self._spent:
            self._placed[name] = Placed(*self._sources[name])
        self._spent, self.needed_sensitivity = [*self._placed], False
        got = self._differentiate(self.given) if self.manner == "vjp" else self._forward(self.given)
        assert got.keys() == self._expected.keys() - {*_WRITTEN}, f"it gave {list(got)}"
        for name, placed in self._placed.items():
            if name in self._outs or name in self._expected:
                got[name] = placed.read()
            else:
                assert placed.is_unchanged, f"{name} was changed"
                self._spent.remove(name)
        for name, array in got.items():
            self._compare(name, dnn.to_numpy(array), dtype or self.dtype)

    def _name(self, argument):
        return "y" if argument == "out" and "y" in self._outs else argument

    @property
    def _result_dtype(self):
        return np.dtype(self._record.dtype or self.arguments.get("dtype") or self.draw.dtype)

    def _viewed(self, name, a):
        """Results, whose names start with "y" or "gradient", cannot be broadcast."""
        may_repeat = name not in _WRITTEN and not name.startswith(("y", "gradient"))
        forms = (*VIEWS, samples.broadcast) if may_repeat and self.values.may_repeat else VIEWS
        return (self._usual or self.draw.one_of(*forms))(a)

    def _place(self, name, a):
        stream = self._streams[0] if self.draw.chance(0.9) else self.draw.one_of(*self._streams)
        is_written = name in _WRITTEN or name in self._outs
        self._sources[name] = a, self._device, stream, is_written or self.draw.flag()
        self._placed[name] = Placed(*self._sources[name])
        return self._placed[name].array

    def _out(self, name, dtype):
        """An array for a result to go into. It holds NaN, or -1, unless it is read."""
        old = self.draw.floats(*self._expected[name].shape, dtype=dtype)
        blank = np.full_like(old, self._unwritten)
        self._outs[name] = self._viewed(name, old if self._blend[1] else blank)
        return self._place(name, self._outs[name])

    def _forward(self, arguments):
        first = next(iter(arrays(arguments)))
        if self.manner == "capture" and first in arguments.keys() - {"out"}:
            op = self.op  # capture searches all that a closure reaches, and `self` reaches far
            step = dnn.capture(lambda a: op(**arguments | {first: a}), arguments[first])
            return _named(step(arguments[first]))
        run = dnn.plan(self.op, **arguments) if self.manner == "plan" else self.op
        if run is not self.op and self._outs and not self._blend[1] and self._updates_nothing:
            for _ in range(_REPEATS):
                run(**arguments)
            dnn.fill(arguments["out"], self._unwritten)
        return _named(run(**arguments))

    @property
    def _updates_nothing(self):
        return not self._expected.keys() & _WRITTEN

    def _place_gradients(self):
        self._inputs = {name: self.arguments[name] for name in self._wrt}
        for name, dy in self._dys.items():
            self._place(f"slope of {name}", dy)
        if self.values.may_blend and self.draw.chance(0.3):
            self._blend = self.draw.one_of((1, 0), *BLENDS)
            mapped(lambda name, a: self._out(f"gradient of {name}", a.dtype), self._inputs)

    def _differentiate(self, arguments):
        results, backward = dnn.vjp(self.op, **arguments, wrt=self._wrt)
        dys = {name: self._placed[f"slope of {name}"].array for name in self._dys}
        keywords = {}
        if self._outs:
            out = mapped(lambda name, _: self._placed[f"gradient of {name}"].array, self._inputs)
            keywords = {"out": out, "alpha": self._blend[0], "beta": self._blend[1]}
        return _named(results) | _gradients(backward, results, dys, **keywords)

    @cached_property
    def _wrt(self):
        floats = [name for name, a in arrays(self.arguments).items() if a.dtype in DTYPES]
        names = [*dict.fromkeys(n.partition("[")[0] for n in floats if n not in _WRITTEN)]
        wanted = [name for name in names if self.draw.chance(0.2 if name == "mask" else 0.8)]
        return wanted or names[:1]

    @cached_property
    def _dys(self):
        """Zero where a fused activation is so near its kink that rounding picks the side."""
        kind, shapes = self.arguments.get("activation"), self._reference(activation=None, coef=None)
        dys = {}
        for name, z in shapes.items():
            if name not in _WRITTEN and z.dtype in DTYPES:
                dy = dys[name] = self._viewed(
                    "dy", self.draw.floats(*z.shape, dtype=self._result_dtype)
                )
                if jumps := kinks(kind, self.arguments.get("coef")):
                    reach = 2 * TOLERANCES[np.dtype(np.float16)] + TOLERANCES[self.dtype]
                    distance = np.min([abs(z - jump) for jump in jumps], 0)
                    is_near = distance <= reach * abs(z).max(initial=1)
                    dys[name] = self._viewed("y", np.where(is_near, np.zeros_like(dy), dy))
        return dys

    def _reference(self, dys=None, nudge=lambda a: a, **changes):
        def widened(name, a):
            if a.dtype not in DTYPES:
                return a.copy()
            return np.asarray(nudge(self.values.for_reference(values(a))), order="C")

        changes = {k: v for k, v in (changes | {"dtype": None}).items() if k in self.arguments}
        arguments = mapped(widened, self.arguments) | changes
        with dnn.options(engine="numpy", fft=False, tune=False, workspace_limit=None):
            if dys is None:
                found = _named(self.op(**arguments))
            else:
                results, backward = dnn.vjp(self.op, **arguments, wrt=self._wrt)
                found = _named(results) | _gradients(backward, results, mapped(widened, dys))
        found |= {name: a for name, a in arrays(arguments).items() if name in _WRITTEN}
        return {name: self.values.from_reference(a) for name, a in found.items()}

    @cached_property
    def _expected(self):
        return self._reference(self._dys if self.manner == "vjp" else None)

    def _sensitivity(self, name):
        """How far the reference moves, jumps aside, when all inputs change in their last bits.

        As a multiple of that change, it tells how large the terms are that cancel in a result.
        """

        def nudge(a):
            with np.errstate(over="ignore"):
                return a * (1 + _NUDGE * self.draw.values.uniform(-1, 1, a.shape))

        dys, most = self._dys if self.manner == "vjp" else None, 0.0
        if name.startswith("gradient"):
            dy = max(_largest(values(dy)) for dy in dys.values())
            if not self._expected[
                name
            ].any():  # the terms cancel exactly, as in a norm of one value
                most = dy / self.arguments.get("eps", 1) ** 0.5
            elif self._expected[name].size < _FEW:  # all may be saturated
                most = dy
        for _ in range(4):
            with np.errstate(invalid="ignore"):
                slopes = abs(self._reference(dys, nudge)[name] - self._expected[name]) / _NUDGE
            most = np.max(slopes, initial=most, where=slopes < _JUMP * self.values.magnitude)
        return most

    def _compare(self, name, actual, dtype):
        expected, (alpha, beta) = self._expected[name], self._blend
        source = arrays(self.arguments).get(name.removeprefix("gradient of "))
        is_index = self.arguments.get("return_indices") and name == "y1"
        own = np.int64 if is_index else self._result_dtype
        form = expected.shape, own if source is None else source.dtype
        assert (actual.shape, actual.dtype) == form, f"{name} is {actual.dtype}{actual.shape}"
        if self._record.dtype or is_index:
            assert np.array_equal(actual, expected), f"{name} is {actual}, not {expected}"
            return
        if actual.dtype == np.float32 and dtype == np.float64:  # a mask may be the narrower
            dtype = actual.dtype
        limits = ml_dtypes.finfo(actual.dtype)
        most, least = float(limits.max), float(limits.smallest_subnormal)
        scale = _largest(expected)
        if self.values.is_mixed:
            scale = np.clip(abs(expected), _largest(expected[abs(expected) < _ORDINARY]), most)
        if name in self._outs:
            old = beta * values(self._outs[name]) if beta else 0
            expected, scale = alpha * expected + old, abs(alpha) * scale + _largest(old)
        got, expected = (np.clip(a, -most, most) for a in (values(actual), expected))
        is_nan = np.isnan(got)
        with np.errstate(over="ignore"):
            errors = np.where(is_nan, 0, abs(got - expected))
        is_spread = is_nan & ~np.isnan(expected) & (not self.values.may_add_nans)
        if not self.values.has_nan:
            errors[is_spread] = np.nan
        bound = TOLERANCES[dtype] * scale + least
        if not np.all(errors <= bound):
            if name not in self._sensitivities:
                self._sensitivities[name] = self._sensitivity(name)
            self.needed_sensitivity = True
            bound = np.maximum(bound, TOLERANCES[dtype] * self._sensitivities[name] + least)
        is_wrong = ~(errors <= bound)
        if is_wrong.any():
            at = np.unravel_index(np.argmax(np.where(is_wrong, errors, 0)), errors.shape)
            raise AssertionError(
                f"{name} is off by {errors[at]:.3g}, where "
                f"{np.broadcast_to(bound, errors.shape)[at]:.3g} is allowed, in {is_wrong.sum()} "
                f"of {errors.size}: {got[at]:.9g} for {expected[at]:.9g} at {tuple(map(int, at))}"
            )
        if is_spread.any():
            raise SpreadError(f"{name} has {is_nan.sum()} NaNs for {np.isnan(expected).sum()}")


def _largest(a):
    return np.max(np.abs(a), initial=0, where=np.isfinite(a))


def _named(results):
    if not isinstance(results, tuple):
        return {"y": results}
    return {f"y{index}": y for index, y in enumerate(results) if y is not None}


def _gradients(backward, results, dys, **keywords):
    is_single = not isinstance(results, tuple)
    dy = dys["y"] if is_single else tuple(dys.get(f"y{i}") for i in range(len(results)))
    return {f"gradient of {name}": a for name, a in arrays(backward(dy, **keywords)).items()}
