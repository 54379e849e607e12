"""The ways to run a problem, in order of preference: each form of it on each engine."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from itertools import tee
from weakref import WeakValueDictionary

from anydnn import engines
from anydnn.engines.engine import Candidate, Engine, Kernel, Rank, Target
from anydnn.errors import CudnnError, UnsupportedError
from anydnn.problems.problem import Problem
from anydnn.select import adapters
from anydnn.select.form import Form

_built: WeakValueDictionary[object, Kernel] = WeakValueDictionary()
"""Kernels that some program holds, so that an op, its `vjp` and its `plan` share them."""


@dataclass(frozen=True)
class Route:
    engine: Engine
    candidate: Candidate
    form: Form
    rank: Rank

    @property
    def name(self) -> str:
        return f"{self.engine.family}:{self.candidate.name}{self.form.label}"


class Search:
    """Asks the engines only as far as it is read, and notes why each one declined."""

    def __init__(self, problem: Problem, target: Target) -> None:
        self.problem = problem
        self.target = target
        self.engines = engines.allowed(type(problem), target)
        (self._forms,) = tee(enumerate(adapters.forms(problem, target.device)), 1)
        self._offers: dict[tuple[int, Engine], Iterator[Candidate]] = {}
        self._detached: dict[int, Problem] = {}
        self._served: dict[Engine, Form] = {}
        self._reasons: dict[str, str] = {}

    def routes(self, *ranks: Rank) -> Iterator[Route]:
        """Those of these ranks, or of all."""
        for rank, index, form, engine in self._meetings(ranks or tuple(Rank)):
            is_served = not engine.tries_forms and self._served.get(engine, form) is not form
            if form.rank <= rank and not is_served:
                for candidate in self._offered(index, form, engine):
                    if max(candidate.rank, form.rank) == rank:
                        yield Route(engine, candidate, form, rank)

    def named(self, name: str) -> Iterator[Route]:
        return (route for route in self.routes() if route.name == name)

    def build(self, route: Route) -> Kernel | None:
        """The kernel for the route's main problem, or None if it declines after all."""
        device, options = route.form.under(self.target)
        key = (route.form.main, device, options.tf32, options.deterministic, route.name)
        try:
            kernel = _built.get(key) or _built.setdefault(key, route.candidate.build())
        except (UnsupportedError, CudnnError) as error:
            self._reasons.setdefault(route.engine.family + route.form.label, str(error))
            return None
        size, limit = kernel.workspace_size, options.workspace_limit
        is_over = limit is not None and size > limit
        if is_over or (device.is_gpu and not device.could_hold(size)):
            bound = f"workspace_limit={limit}" if is_over else f"all the memory of {device}"
            self._reasons[route.engine.family + route.form.label] = (
                f"needs a workspace of {size:,} bytes, over {bound}"
            )
            return None
        self._served.setdefault(route.engine, route.form)
        return kernel

    def failure(self) -> UnsupportedError:
        device, options = self.target
        lines = [f"  {who}: {why}" for who, why in self._reasons.items()]
        if not self.engines:
            lines.append(f"  {options.family}: has no engine for it there")
        elif options.engine != options.family:
            lines.append(f"  {options.engine}: is not among the plan's candidates, or declined")
        forced = f" with engine={options.engine!r}" if options.engine else ""
        head = f"nothing can run {type(self.problem).__name__} on {device}{forced}"
        return UnsupportedError("\n".join([head, *lines]))

    def _meetings(self, ranks: tuple[Rank, ...]) -> Iterator[tuple[Rank, int, Form, Engine]]:
        """A form is worked out only once an engine is to see it."""
        for rank in ranks:
            ready = [engine for engine in self.engines if engine.rank <= rank]
            if not ready:
                continue
            own = next(((i, f) for i, f in copy(self._forms) if f.main is self.problem), None)
            yield from ((rank, *own, engine) for engine in ready if own and engine.leads)
            for index, form in copy(self._forms):
                for engine in ready:
                    if not engine.leads if form.main is self.problem else engine.sees_forms:
                        yield rank, index, form, engine

    def _offered(self, index: int, form: Form, engine: Engine) -> Iterator[Candidate]:
        if (index, engine) not in self._offers:
            (self._offers[index, engine],) = tee(self._ask(index, form, engine), 1)
        return copy(self._offers[index, engine])  # the copy of a tee starts at the beginning

    def _ask(self, index: int, form: Form, engine: Engine) -> Iterator[Candidate]:
        if index not in self._detached:
            # A kernel serves every equal problem, whichever tensors share memory in this one.
            self._detached[index] = form.main.detached()
        try:
            if not engine.blends and any(t.blend for t in form.main.written.values()):
                raise UnsupportedError("does not apply alpha and beta")
            if not engine.mixes and any(t.widens for t in form.main.tensors.values()):
                raise UnsupportedError("does not write float32 from 16-bit data")
            yield from engine.offer(self._detached[index], form.under(self.target))
        except (UnsupportedError, CudnnError) as error:
            self._reasons.setdefault(engine.family + form.label, str(error))
