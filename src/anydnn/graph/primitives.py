"""The ops with which the graph itself copies and adds up, through the steps of a view."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import combinations
from operator import add
from typing import Any

from anydnn.arrays.indexing import Steps, follow
from anydnn.arrays.view import Order, Shape, channels_last, row_major
from anydnn.graph.bundles import Bundle
from anydnn.graph.op import op
from anydnn.graph.trace import Rule, Trace
from anydnn.problems.elementwise import Apply, Copy, Fill
from anydnn.problems.expression import inputs
from anydnn.problems.problem import Tensor
from anydnn.runtime.footprints import overlap

_MOST_COMPARED = 16


def reached(t: Trace, x: Tensor, steps: Steps) -> Tensor:
    """The view of `x`, by way of a copy if need be."""
    for step in steps:
        x = follow(x, [step]) or t.reading(x, step[1])
    return x


def _write(t: Trace, y: Tensor, steps: Steps, problem: Callable[[Tensor], Apply | Copy]) -> None:
    """State a problem that writes the view of `y`, by way of a copy if need be."""
    for index, step in enumerate(steps):
        view = follow(y, [step])
        if view is None:
            staged = t.reading(y, step[1])
            _write(t, staged, steps[index + 1 :], problem)
            t.assist(Copy(reached(t, staged, (("reshape", y.shape),)), y))
            return
        y = view
    t.assist(problem(y))


def _sum(terms: Sequence[Tensor], y: Tensor) -> Apply | Copy:
    if len(terms) == 1:
        return Copy(terms[0], y)
    return Apply.of(reduce(add, inputs(len(terms))), tuple(terms), y)


def _added(term: Tensor, y: Tensor) -> Apply | Copy:
    return _sum([y, term], y)


def _covers(y: Tensor, places: Sequence[Steps]) -> bool:
    """Whether each element is in exactly one of these views."""
    views = [view for steps in places if (view := follow(y, steps))]
    if not len(views) == len(places) <= _MOST_COMPARED or sum(v.size for v in views) != y.size:
        return False
    return not any(overlap(a, b) for a, b in combinations(views, 2))


def _order_for(term: Tensor, steps: Steps, shape: Shape, usual: Order) -> Order:
    """The memory order for `shape` in which the view that `steps` lead to has the term's rows."""
    if all(step[0] == "slice" for step in steps):
        return term.order
    inner = [axis for axis in term.order if term.shape[axis] > 1][-1:]
    for order in (usual, row_major(len(shape)), channels_last(len(shape))):
        view = follow(Tensor.empty(shape, term.dtype, order), steps)
        if view and all(abs(view.strides[axis]) == 1 for axis in inner):
            return order
    return usual


@op()
def _gather(t: Trace, x: Tensor, *, steps: Steps) -> None:
    view = reached(t, x, steps[:-1])
    last = follow(view, steps[-1:])
    if last:
        t.assist(Copy(last, t.result(last.shape, x.dtype, last.order)))
    else:
        t.assist(Copy(view, t.writing(t.result(steps[-1][1], x.dtype, None), view.shape)))


@_gather.public
def gather(x: Any, steps: Steps) -> Any:
    """A copy of a view. Its gradient is that of the `Viewing` for which it runs."""


@op(bundles=("terms",), linear=("terms",))
def _accumulate(
    t: Trace, terms: Bundle, *, places: tuple[Steps, ...], shape: Shape, order: Order
) -> Rule:
    pairs = list(zip(terms.tensors.values(), places, strict=True))
    whole = [term for term, steps in pairs if not steps]
    parts = [(term, steps) for term, steps in pairs if steps]
    first = whole[0] if whole else parts[0][0]
    y = t.result(shape, first.dtype, first.order if whole else _order_for(*parts[0], shape, order))
    is_tiled = not whole and _covers(y, places)
    if not is_tiled:
        t.assist(_sum(whole, y) if whole else Fill(y))
    for term, steps in parts:
        _write(t, y, steps, partial(Copy if is_tiled or len(pairs) == 1 else _added, term))

    def rule(t: Trace, dy: Tensor) -> None:
        for name, steps in zip(terms.tensors, places, strict=True):
            if t.wants(name):
                t.assist(Copy(reached(t, dy, steps), t.gradient(name)))

    return rule


@_accumulate.public
def accumulate(terms: list[Any], places: tuple[Steps, ...], shape: Shape, order: Order = ()) -> Any:
    """Zeros, with each term added to the view that its place leads to."""


def copy(x: Any) -> Any:
    return accumulate([x], ((),), tuple(x.shape))


@op(bundles=("pair",), linear=("pair",))
def _scatter(t: Trace, pair: Bundle, *, steps: Steps) -> Rule:
    (old_name, old), (new_name, new) = pair.tensors.items()
    t.assist(Copy(old, y := t.result(old.shape, old.dtype, old.order)))
    _write(t, y, steps, partial(Copy, new))

    def rule(t: Trace, dy: Tensor) -> None:
        if t.wants(new_name):
            t.assist(Copy(reached(t, dy, steps), t.gradient(new_name)))
        if t.wants(old_name):
            t.assist(Copy(dy, rest := t.gradient(old_name)))
            t.assist(Fill(zero := new.like((1,) * new.ndim)))
            _write(t, rest, steps, partial(Copy, zero))

    return rule


@_scatter.public
def scatter(pair: list[Any], steps: Steps) -> Any:
    """A copy of the first array, with the second in the view that `steps` lead to."""


@op()
def _paste(t: Trace, x: Tensor, *, steps: Steps) -> None:
    out = t.operands["out"]
    _write(t, t.result(out.shape, x.dtype, None), steps, partial(Copy, x))


@_paste.public
def assignment(out: Any, x: Any, steps: Steps) -> Any:
    """Write `x` into a view of `out`. Its name is what the errors begin with."""


def paste(out: Any, x: Any, steps: Steps) -> None:
    """`assignment` on real arrays, whatever is being traced."""
    _paste.run({"out": out, "x": x, "steps": steps})


@op(in_place=("x",), linear=("x",))
def _blend(t: Trace, x: Tensor) -> Rule:
    t.assist(Copy(x, t.adjoint(x.shape, x.dtype, x.order)))
    return lambda t, dy: t.assist(Copy(dy, t.gradient("x")))


@_blend.public
def blend(x: Any, out: Any = None, alpha: float = 1, beta: float = 0) -> Any:
    """``alpha * x + beta * out``, for a gradient."""


@op(constants=("x",), in_place=("x",))
def _filled(t: Trace, x: Tensor, *, value: float) -> None:
    t.assist(Fill(t.result(x.shape, x.dtype, x.order), value))


@_filled.public
def filled(x: Any, value: float, out: Any = None) -> Any:
    """An array like `x` that holds one number."""
