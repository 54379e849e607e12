"""Choosing the route for a problem: the forced one, the tuned one, or the first that builds."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress
from typing import NamedTuple
from weakref import WeakValueDictionary

from anydnn import engines
from anydnn.cuda.device import Device
from anydnn.engines.engine import Kernel, Rank, Target
from anydnn.errors import UnsupportedError
from anydnn.problems.conv import ConvPass
from anydnn.problems.problem import Problem
from anydnn.runtime.schedule import Step
from anydnn.runtime.work import Task
from anydnn.select import adapters, winners
from anydnn.select.form import Form
from anydnn.select.joins import joined
from anydnn.select.routes import Route, Search

_BUILDERS = 8
_MOST_PLAIN_PRODUCTS = 1 << 37
"""A convolution or a matrix product by its definition takes seconds for more."""


class Choice(NamedTuple):
    name: str
    steps: list[Step]


@dataclass(frozen=True, eq=False)
class Settled:
    """A choice made early. While it is held, `choose` gives it again for this very problem."""

    problem: Problem
    choice: Choice


_settled: WeakValueDictionary[tuple[int, Target], Settled] = WeakValueDictionary()


def settle(problem: Problem, target: Target) -> Settled:
    with target.device.active():
        settled = Settled(problem, choose(problem, target))
    named = target._replace(options=target.options._replace(engine=settled.choice.name))
    _settled[id(problem), target] = _settled[id(problem), named] = settled
    return settled


def choose(problem: Problem, target: Target, prefer: str | None = None) -> Choice:
    """The steps that solve `problem`. `prefer` names a route to try before the others."""
    if settled := _settled.get((id(problem), target)):
        return settled.choice
    rest = adapters.without_empty(problem)
    if rest is not None:
        return Choice("none", [step for p in rest for step in assist(p, target)])
    if problem.is_complex:
        return _of_complex(problem, target)
    search = Search(problem, target)
    options = target.options
    routes: Iterable[Route] = search.routes()
    if options.engine and options.engine != options.family:
        routes = search.named(options.engine)
    elif prefer:
        routes = chain(search.named(prefer), routes)
    elif not (options.deterministic or (options.fft and isinstance(problem, ConvPass))):
        remembered = winners.recall(search)
        choice = next(_viable(search, search.named(remembered)), None) if remembered else None
        if choice:
            return choice
        if options.tune and (choice := _tuned(search)):
            return choice
    choice = next(_viable(search, routes), None)
    if choice is None:
        raise search.failure()
    return choice


def steps(tasks: Iterable[Task], device: Device, shortage: int | None = None) -> Choice:
    """For tasks in a row, under the names of the main ones.

    `shortage` is the most workspace that there is memory for. A deterministic task ignores it.
    """
    chosen: list[Choice] = []
    with device.active():
        for task, parts in joined(tasks) if device.is_gpu else ((t, [t]) for t in tasks):
            try:
                chosen.append(_for_task(task, device, shortage))
            except UnsupportedError:
                if len(parts) == 1:
                    raise
                chosen += [_for_task(part, device, shortage) for part in parts]
    names = ", ".join(choice.name for choice in chosen if choice.name)
    return Choice(names, [step for choice in chosen for step in choice.steps])


def _for_task(task: Task, device: Device, shortage: int | None) -> Choice:
    """Only a main one has a name."""
    problem, options, is_main, scalars = task
    if shortage is not None and not options.deterministic:
        own = options.workspace_limit
        limit = shortage if own is None else min(own, shortage)
        options = options._replace(workspace_limit=limit, tune=False)
    target = Target(device, options)
    name, found = choose(problem, target) if is_main else ("", assist(problem, target))
    return Choice(name, [step._replace(scalars=scalars) for step in found])


def assist(problem: Problem, target: Target) -> list[Step]:
    """The steps for a copy or the like beside the main work, on any engine and untimed."""
    options = target.options._replace(engine=None, tune=False)
    return choose(problem, Target(target.device, options)).steps


def candidates(problem: Problem, target: Target) -> list[str]:
    """The name of every route that builds, whichever is forced."""
    if adapters.without_empty(problem) is not None:
        return []
    if problem.is_complex:
        problem = real_form(problem).main
    search = Search(problem, Target(target.device, target.options._replace(engine=None)))
    return [route.name for route in search.routes() if search.build(route)]


def real_form(problem: Problem) -> Form:
    from anydnn.select import complex

    return Form.of("", problem, complex.in_real_terms(problem))


def _of_complex(problem: Problem, target: Target) -> Choice:
    form = real_form(problem)
    name, main = choose(form.main, target)
    found = [main if part is form.main else assist(part, target) for part in form.problems]
    return Choice(name, list(chain(*found)))


def _tuned(search: Search) -> Choice | None:
    from anydnn.select import tuning  # with its bench, it would lengthen every first call

    rivals = _rivals(search)
    if len(rivals) < 2 or search.target.device.profile:
        return None
    trusted = _plainest(search) or Choice(*next(iter(rivals.items())))
    winner = tuning.run(search, rivals, trusted, partial(assist, target=search.target))
    if winner is None:
        return None
    if winner in rivals:
        return Choice(winner, rivals[winner])
    afresh = Search(search.problem, search.target)
    if choice := next(_viable(afresh, afresh.named(winner)), None):
        return choice
    raise UnsupportedError(
        f"tuning found that every candidate which the options allow gives wrong results; {winner} "
        "is right"
    )


def _plainest(search: Search) -> Choice | None:
    """The most general route of our own, where there is one that can stand as a reference.

    Elsewhere tuning compares its winner with the untuned choice.
    """
    problem, (device, options) = search.problem, search.target
    if problem.among(problem.private).keys() - problem.written.keys():
        return None  # another family would read them differently
    if device.is_gpu and problem.products > _MOST_PLAIN_PRODUCTS:
        return None
    own = options._replace(engine=engines.families(device)[-1], workspace_limit=None)
    search = Search(problem, Target(device, own))
    routes = (r for r in search.routes(*reversed(Rank)) if r.form.rank is Rank.FIRST)
    return next(_viable(search, routes), None)


def _rivals(search: Search) -> dict[str, list[Step]]:
    """What tuning times. Routes of the second rank may compile, so they are built side by side."""

    def build(route: Route) -> Kernel | None:
        with search.target.device.active():
            return search.build(route)

    rivals = dict(_viable(search, search.routes(Rank.FIRST, Rank.USUAL)))
    slow = list(search.routes(Rank.SECOND))
    if slow:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(min(os.cpu_count() or 1, _BUILDERS)) as pool:
            kernels = list(pool.map(build, slow))
        rivals |= dict(_viable(search, compress(slow, kernels)))
    if search.target.device.is_gpu or not rivals:
        return rivals
    # Each CPU family has a pool of threads, which spin after a call and slow the other's.
    family = next(iter(rivals)).partition(":")[0]
    return {name: found for name, found in rivals.items() if name.startswith(family)}


def _viable(search: Search, routes: Iterable[Route]) -> Iterator[Choice]:
    for route in routes:
        kernel = search.build(route)
        if kernel is None:
            continue
        form, found = route.form, []
        device, options = form.under(search.target)
        for problem in form.problems:
            if problem is form.main:
                found.append(Step(problem, kernel))
            elif id(problem) in form.pieces:
                name = route.name.removesuffix(form.label) + form.pieces[id(problem)]
                target = Target(device, options._replace(engine=options.family))
                found += choose(problem, target, prefer=name).steps
            else:
                found += assist(problem, search.target)
        yield Choice(route.name, found)
