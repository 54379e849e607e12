"""One numbered case: its call, its candidates in random order, and a check of each."""

import random
import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import anydnn as dnn
from anydnn.cuda.device import Device
from anydnn.engines.engine import Target
from anydnn.engines.onednn import threads
from anydnn.problems.problem import Problem
from anydnn.select import adapters
from anydnn.select.routes import Route, Search
from benchmarks.soak import geometry, hooks
from tests.catalogue.draw import Draw, arrays
from tests.samples import DTYPES
from tests.trials import MANNERS, SpreadError, Trial

Facts = dict[str, Any]
RIGHT = ("right", "right but ill-conditioned")
TUNED = "tune=True"

_F16, _BF16, _F32, _F64 = DTYPES
_GPU_DTYPES = (*[_F16] * 4, *[_BF16] * 2, *[_F32] * 3, _F64)
_CPU_DTYPES = (*[_F32] * 9, _F16, _BF16, _F64)
_WEIGHTS = {
    "conv": 16,
    "conv_backward_data": 7,
    "conv_backward_filter": 9,
    "conv_transpose": 4,
    "conv_transpose_backward_filter": 2,
    "batch_norm": 4,
    "attention": 3,
    "dense": 2,
    "max_pool": 2,
    "avg_pool": 2,
}
_USUAL_ARGUMENTS = {"groups": 1, "padding_mode": "zeros", "flip": False, "ceil_mode": False}


@dataclass(frozen=True)
class Candidate:
    name: str
    """As the planner spells it, or `TUNED`."""
    is_forced: bool = True
    backward: tuple[str, str] | None = None
    """The kind of problem in the backward pass, and the candidate to force on it."""
    geometry: Facts = field(default_factory=dict, compare=False)
    """Of the problem that its engine is given, which a form may have restated."""

    def __str__(self) -> str:
        forward = self.name if self.is_forced or self.name == TUNED else f"default {self.name}"
        return " by ".join(self.backward) + f" after {forward}" if self.backward else forward


class Check(NamedTuple):
    candidate: Candidate
    outcome: str
    """One of `RIGHT`, "wrong", "spread a NaN", "failed" or "lost process"."""
    detail: str = ""
    is_compiled: bool = False
    """By cuDNN, at run time."""
    seconds: float = 0.0

    @property
    def is_fault(self) -> bool:
        """Some of cuDNN's engines are known to spread a NaN. That is reported, and fails no run."""
        is_known = self.outcome == "spread a NaN" and "cudnn:" in f"{self.candidate} {self.detail}"
        return self.outcome not in RIGHT and not is_known

    @property
    def engine(self) -> str:
        """Without its knobs and its form."""
        name = self.candidate.backward[1] if self.candidate.backward else self.candidate.name
        return without_knobs(re.split(r"[+,]", name)[0])


def without_knobs(name: str) -> str:
    return re.sub(r"_k\d+=-?\d+", "", name)


def routes(problems: Sequence[Problem], target: Target) -> list[tuple[Search, Route]]:
    """Every form on every engine, unbuilt. Once it has built one, a search hides other forms."""
    searches = [Search(p, target) for p in problems if adapters.without_empty(p) is None]
    with target.device.active():
        return [(search, route) for search in searches for route in search.routes()]


class Case:
    def __init__(
        self, seed: int, number: int, ops: Sequence[str], device: Device, values: int = 0
    ) -> None:
        """Another `values` gives the same call on other data."""
        dtypes = _GPU_DTYPES if device.is_gpu else _CPU_DTYPES
        draw = Draw(seed << 32 | number, values, large=0.3, empty=0.01, far=0.7, dtypes=dtypes)
        name = draw.one_of(*(op for op in ops for _ in range(_WEIGHTS.get(op, 1))))
        # The gradients of a convolution are ops of their own, whose candidates can be forced.
        self._is_convolution = name.startswith("conv")
        manner = draw.one_of(*MANNERS, *["call" if self._is_convolution else "vjp"] * 4)
        self.number, self.device = number, device
        self.options: dict[str, Any] = {}
        if draw.chance(0.05):
            self.options["workspace_limit"] = draw.one_of(0, 1 << 20)
        if draw.chance(0.05):
            self.options["deterministic"] = True
        if draw.chance(0.4) and device.is_gpu and draw.dtype == _F32:
            self.options["tf32"] = True
        if self._is_convolution and number % 8 == 0:  # few filters are large enough without it
            self.options["fft"] = True
        self._tunes = draw.chance(0.25) and "deterministic" not in self.options
        self._threads = 1 if device.is_gpu else draw.one_of(1, 1, 1, 2, 3, 4, 7)
        self.trial = Trial(name, draw, manner, views=0.2, nans=0.1, extreme=0.25)
        self._tolerance = _F16 if "tf32" in self.options and self.trial.dtype == _F32 else None
        self.facts: Facts = {
            "seed": seed,
            "case": number,
            "op": name,
            "dtype": draw.dtype.name,
            "values": self.trial.values.name,
            "options": self.options,
            "call": str(self),
        }
        self._default_is_compiled = False
        self._held: list[object] = []
        """Every kernel lives as long as the case, since one may disturb another."""

    def __str__(self) -> str:
        trial, given = self.trial, arrays(self.trial.arguments)
        words = [trial.draw.dtype.name, trial.op.__name__, trial.manner]
        words += [f"{name}{a.shape}" for name, a in given.items()]
        for key, value in (trial.arguments | self.options).items():
            is_array = any(name.partition("[")[0] == key for name in given)
            if not is_array and value is not None and value != _USUAL_ARGUMENTS.get(key):
                words.append(f"{key}={value}")
        words += [f"threads={self._threads}"] * (self._threads > 1)
        text = " ".join(words).replace(", ", ",").replace("layout=", "")
        return f"{text} [{trial.values.name}]" if trial.values.name else text

    def place(self, streams: Sequence[Any] = (None,)) -> None:
        self.trial.place(str(self.device), streams)

    def checks(
        self,
        ration: hooks.Ration,
        done: Collection[Candidate],
        announce: Callable[[Candidate], None],
    ) -> Iterator[Check]:
        """Of every candidate that does not decline, and is not `done`.

        `announce` hears of each before it is built.
        """
        ration.start_case()
        order, refusals = random.Random(self.number), ration.refusals
        try:
            offers = self._offers(ration)
        except dnn.UnsupportedError:
            if ration.refusals == refusals:
                raise
            ration.left_out += 1
            return
        queue, compiled = list(offers), set()
        order.shuffle(queue)
        for candidate in queue:
            engine, builds = without_knobs(candidate.name), ration.cudnn_builds
            if candidate in done:
                continue
            if engine in compiled and candidate.is_forced and not candidate.backward:
                ration.left_out += 1
                continue
            announce(candidate)
            refusals = ration.refusals
            watch = hooks.Watch(self.trial.manner != "capture", candidate.backward)
            check = self._check(candidate, ration, watch, offers.get(candidate))
            if ration.is_limited and ration.cudnn_builds > builds:
                compiled.add(engine)  # one setting of its knobs has to do
            if check:
                yield check
            else:
                ration.left_out += ration.refusals > refusals
            if check and self.trial.manner == "vjp" and not self._is_convolution:
                known = {other.backward for other in queue}
                found = [
                    c for c in _backward_candidates(candidate, watch) if c.backward not in known
                ]
                order.shuffle(found)
                queue += found

    def check(self, candidate: Candidate, ration: hooks.Ration) -> Check | None:
        """None if it declines."""
        return self._check(candidate, ration, hooks.Watch(self.trial.manner != "capture"))

    def _offers(self, ration: hooks.Ration) -> dict[Candidate, tuple[Search, Route] | None]:
        """The default stands for the candidate that it is."""
        builds = ration.cudnn_builds
        with dnn.options(**self.options), self._on_threads():
            plan = dnn.plan(self.trial.op, **self.trial.given)
        trace = plan._planned.trace
        self._default_is_compiled = ration.cudnn_builds > builds
        found = routes(trace.contested, trace.target)
        seen = {route.name: geometry.of(route.form.main) for _, route in found}
        asked = geometry.of(trace.contested[0]) if trace.contested else {}
        default = Candidate(plan.engine, False, geometry=seen.get(plan.engine, asked))
        offers: dict[Candidate, tuple[Search, Route] | None] = {default: None}
        for search, route in found:
            if route.name != plan.engine:
                offers[Candidate(route.name, geometry=seen[route.name])] = search, route
        if self._tunes and len(offers) > 1:
            offers[Candidate(TUNED, False, geometry=asked)] = None
        return offers

    def _check(
        self,
        candidate: Candidate,
        ration: hooks.Ration,
        watch: hooks.Watch,
        offer: tuple[Search, Route] | None = None,
    ) -> Check | None:
        start, refusals, builds = time.monotonic(), ration.refusals, ration.cudnn_builds
        tunes, detail = candidate.name == TUNED, ""
        engine = candidate.name if candidate.is_forced else None
        if candidate.backward:
            dnn.cache.clear()  # no key holds what is forced on a backward pass
        self._held.append(watch)
        try:
            with (
                ration.spending("tuning") if tunes else nullcontext(),
                dnn.options(**self.options, engine=engine, tune=tunes),
                self._on_threads(),
                hooks.watching(watch),
            ):
                if offer and not self._builds(*offer):
                    return None
                self.trial.check(self._tolerance)
            outcome = RIGHT[self.trial.needed_sensitivity]
        except Exception as error:
            may_decline = engine or candidate.backward or ration.refusals > refusals
            if isinstance(error, dnn.UnsupportedError) and may_decline:
                return None
            outcome, detail = judged(error)
        if tunes and detail:
            detail += f"; it chose {', '.join(watch.tuned)}"
        is_compiled = ration.cudnn_builds > builds or (not engine and self._default_is_compiled)
        return Check(candidate, outcome, detail, is_compiled, time.monotonic() - start)

    def _builds(self, search: Search, route: Route) -> bool:
        """A call would find out too, but only after it has asked cuDNN's heuristics again."""
        with search.target.device.active():
            self._held.append(search.build(route))
        return self._held[-1] is not None

    def _on_threads(self) -> AbstractContextManager[None]:
        return threads.exactly(self._threads) if self._threads > 1 else nullcontext()


def judged(error: Exception) -> tuple[str, str]:
    """The outcome, and a line about it."""
    if isinstance(error, SpreadError):
        return "spread a NaN", str(error)
    if type(error) is AssertionError and str(error):
        return "wrong", str(error)
    return "failed", " ".join(f"{type(error).__name__}: {error}".split())


def _backward_candidates(after: Candidate, watch: hooks.Watch) -> list[Candidate]:
    """The others that could have run the backward pass which `watch` saw."""
    if after.backward or after.name == TUNED:
        return []
    found = [
        replace(after, backward=(kind, route.name), geometry=geometry.of(route.form.main))
        for problem, target, chosen in watch.choices
        if "Backward" in (kind := type(problem).__name__)
        for _, route in routes([problem], target)
        if route.name != chosen.name
    ]
    return list(dict.fromkeys(found))
