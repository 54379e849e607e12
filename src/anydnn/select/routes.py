"""The ways to run a problem, in order of preference: each form of it on each engine."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from itertools import product, tee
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
        self._forms = list(adapters.forms(problem, target.device))
        self._offers: dict[tuple[int, Engine], Iterator[Candidate]] = {}
        self._detached: dict[int, Problem] = {}
        self._served: dict[Engine, Form] = {}
        self._reasons: dict[str, str] = {}

    def routes(self, *ranks: Rank) -> Iterator[Route]:
        """Those of these ranks, or of all."""
        pairs = list(product(enumerate(self._forms), self.engines))
        pairs.sort(key=lambda pair: pair[0][1].main is not self.problem or not pair[1].leads)
        for rank, ((index, form), engine) in product(ranks or Rank, pairs):
            is_served = not engine.tries_forms and self._served.get(engine, form) is not form
            if max(engine.rank, form.rank) <= rank and not is_served:
                for candidate in self._offered(index, engine):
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

    def _offered(self, index: int, engine: Engine) -> Iterator[Candidate]:
        if (index, engine) not in self._offers:
            (self._offers[index, engine],) = tee(self._ask(index, engine), 1)
        return copy(self._offers[index, engine])  # the copy of a tee starts at the beginning

    def _ask(self, index: int, engine: Engine) -> Iterator[Candidate]:
        form = self._forms[index]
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
