"""One call out of the catalogue, on views and in some manner, against packed float64 on the CPU."""

import inspect
from functools import cached_property

import ml_dtypes
import numpy as np

import anydnn as dnn
from anydnn.planning import op as definitions
from tests import catalogue, samples
from tests.cases import BLENDS
from tests.catalogue.draw import arrays, mapped
from tests.samples import DTYPES, TOLERANCES, Placed, values

MANNERS = ("vjp", "call", "plan", "capture")
_WRITTEN = ("out", "running_mean", "running_var")
_KINKED = ("relu", "leaky_relu", "elu", "clipped_relu")
_REPEATS = 20
"""Calls on the same memory after which a plan runs as a graph."""
_NUDGE, _JUMP, _FEW = 2.0**-50, 1e7, 16


def odd_strides(a):
    """Axes of size 1 may have any stride."""
    strides = [s if n > 1 else 999 * a.itemsize for n, s in zip(a.shape, a.strides, strict=True)]
    return np.lib.stride_tricks.as_strided(a, strides=strides)


VIEWS = (*samples.FORMS, odd_strides)


class Trial:
    """Draws a call of the op `name`.

    `views` is the share of calls whose arrays lie at random. `nans` is the share whose first
    floating-point array holds a NaN; it may spread further than in the reference, but not be lost.
    """

    def __init__(self, name, draw, manner, views=1.0, nans=0.0):
        self.op, self.draw = getattr(dnn, name), draw
        self._parameters = inspect.signature(self.op).parameters
        self._definition = definitions.of(name, self.op)
        usual = draw.one_of(samples.row_major, samples.channels_last)
        self._usual = None if draw.chance(views) else usual
        arguments = catalogue.arguments(name, draw)
        # In a gradient it may or may not be multiplied by a zero, such as that of the padding.
        self._has_nan = draw.chance(nans) and manner != "vjp" and not name.endswith("_filter")
        first = next(a for a in arrays(arguments).values() if a.dtype in DTYPES)
        if self._has_nan and first.size:
            first.flat[draw.values.integers(first.size)] = np.nan
        self.arguments = mapped(self._viewed, arguments)
        has_gradient = name != "fill" and "_backward_" not in name
        self.manner = manner if has_gradient or manner != "vjp" else "call"
        self.dtype = max(draw.dtype, self._result_dtype, key=TOLERANCES.get)
        self.needed_sensitivity = False

    def __str__(self):
        def brief(value):
            if isinstance(value, np.ndarray):
                return f"{value.dtype}{value.shape}/{value.strides}"
            return [*map(brief, value)] if isinstance(value, list) else value

        given = (f"{k}={brief(v)}" for k, v in self.arguments.items() if v is not None)
        return f"{self.manner} of {self.op.__name__}({', '.join(given)})"

    def run(self, device, streams=(None,), dtype=None):
        """Raise an AssertionError unless all is right. `dtype` names another tolerance."""
        self._device, self._streams, self._placed = device, streams, {}
        self._outs, self._blend = {}, (1, 0)
        arguments = mapped(self._place, self.arguments)
        got = self._differentiate(arguments) if self.manner == "vjp" else self._forward(arguments)
        assert got.keys() == self._expected.keys() - {*_WRITTEN}, f"it gave {list(got)}"
        for name, placed in self._placed.items():
            if name in self._outs or name in self._expected:
                got[name] = placed.read()
            else:
                assert placed.is_unchanged, f"{name} was changed"
        for name, array in got.items():
            self._compare(name, dnn.to_numpy(array), dtype or self.dtype)

    @property
    def _result_dtype(self):
        return np.dtype(self.arguments.get("dtype") or self.draw.dtype)

    def _viewed(self, name, a):
        """Results, whose names start with "y" or "gradient", cannot be broadcast."""
        may_repeat = name not in _WRITTEN and not name.startswith(("y", "gradient"))
        forms = (*VIEWS, samples.broadcast) if may_repeat else VIEWS
        return (self._usual or self.draw.one_of(*forms))(a)

    def _place(self, name, a):
        stream = self._streams[0] if self.draw.chance(0.9) else self.draw.one_of(*self._streams)
        is_written = name in _WRITTEN or name in self._outs
        self._placed[name] = Placed(a, self._device, stream, is_written or self.draw.flag())
        return self._placed[name].array

    def _out(self, name, dtype):
        """An array for a result to go into. It holds NaN unless it is read."""
        old = self.draw.floats(*self._expected[name].shape, dtype=dtype)
        self._outs[name] = self._viewed(name, old if self._blend[1] else np.full_like(old, np.nan))
        return self._place(name, self._outs[name])

    def _forward(self, arguments):
        first = next(iter(arrays(arguments)))
        if "out" in self._parameters and "out" not in arguments and self.draw.flag():
            if self._definition.blends and self.draw.flag():
                self._blend = arguments["alpha"], arguments["beta"] = self.draw.one_of(*BLENDS)
            arguments["out"] = self._out("y", self._result_dtype)
        if self.manner == "capture" and first in arguments.keys() - {"out"}:
            step = dnn.capture(lambda a: self.op(**arguments | {first: a}), arguments[first])
            return _named(step(arguments[first]))
        run = dnn.plan(self.op, **arguments) if self.manner == "plan" else self.op
        if run is not self.op and self._outs and not self._blend[1] and self._updates_nothing:
            for _ in range(_REPEATS):
                run(**arguments)
            dnn.fill(arguments["out"], np.nan)
        return _named(run(**arguments))

    @property
    def _updates_nothing(self):
        return not self._expected.keys() & _WRITTEN

    def _differentiate(self, arguments):
        results, backward = dnn.vjp(self.op, **arguments, wrt=self._wrt)
        dys = {name: self._place(f"d{name}", dy) for name, dy in self._dys.items()}
        keywords = {}
        if self.draw.chance(0.3):
            self._blend = alpha, beta = self.draw.one_of((1, 0), *BLENDS)
            inputs = {name: self.arguments[name] for name in self._wrt}
            out = mapped(lambda name, a: self._out(f"gradient of {name}", a.dtype), inputs)
            keywords = {"out": out, "alpha": alpha, "beta": beta}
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
            if name not in _WRITTEN:
                dy = dys[name] = self._viewed(
                    "dy", self.draw.floats(*z.shape, dtype=self._result_dtype)
                )
                if kind in _KINKED:
                    top = self.arguments["coef"] or 6 if kind == "clipped_relu" else 0
                    reach = 2 * TOLERANCES[np.dtype(np.float16)] + TOLERANCES[self.dtype]
                    is_near = np.minimum(abs(z), abs(z - top)) <= reach * abs(z).max(initial=1)
                    dys[name] = self._viewed("y", np.where(is_near, np.zeros_like(dy), dy))
        return dys

    def _reference(self, dys=None, nudge=lambda a: a, **changes):
        def widened(name, a):
            return np.asarray(nudge(values(a)), order="C") if a.dtype in DTYPES else a.copy()

        changes = {k: v for k, v in (changes | {"dtype": None}).items() if k in self.arguments}
        arguments = mapped(widened, self.arguments) | changes
        with dnn.options(engine="numpy", tune=False, workspace_limit=None):
            if dys is None:
                found = _named(self.op(**arguments))
            else:
                results, backward = dnn.vjp(self.op, **arguments, wrt=self._wrt)
                found = _named(results) | _gradients(backward, results, mapped(widened, dys))
        return found | {name: a for name, a in arrays(arguments).items() if name in _WRITTEN}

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
            most = np.max(slopes, initial=most, where=slopes < _JUMP)
        return most

    def _compare(self, name, actual, dtype):
        expected, (alpha, beta) = self._expected[name], self._blend
        source = arrays(self.arguments).get(name.removeprefix("gradient of "))
        form = expected.shape, self._result_dtype if source is None else source.dtype
        assert (actual.shape, actual.dtype) == form, f"{name} is {actual.dtype}{actual.shape}"
        scale = _largest(expected)
        if name in self._outs:
            old = beta * values(self._outs[name]) if beta else 0
            expected, scale = alpha * expected + old, abs(alpha) * scale + _largest(old)
        limits = ml_dtypes.finfo(actual.dtype)
        got, expected = (
            np.clip(a, -float(limits.max), float(limits.max)) for a in (values(actual), expected)
        )
        is_excused = np.isnan(got) & (np.isnan(expected) | self._has_nan)
        errors = 2 * np.where(is_excused, 0, abs(got / 2 - expected / 2))
        worst, least = errors.max(initial=0), float(limits.smallest_subnormal)
        if not worst <= TOLERANCES[dtype] * scale + least:
            self.needed_sensitivity, scale = True, max(scale, self._sensitivity(name))
        bound = TOLERANCES[dtype] * scale + least
        if not worst <= bound:
            at = np.unravel_index(np.argmax(errors), errors.shape)
            raise AssertionError(
                f"{name} is off by {worst:.3g}, where {bound:.3g} is allowed, in "
                f"{np.count_nonzero(~(errors <= bound))} of {errors.size} elements: "
                f"{got[at]:.9g} for {expected[at]:.9g} at {tuple(map(int, at))}"
            )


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
