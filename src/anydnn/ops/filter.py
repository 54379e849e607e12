"""The one op behind `anydnn.ndimage`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.view import Shape
from anydnn.graph.op import Arguments, op
from anydnn.graph.pointwise import evaluate
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.complex import conjugated
from anydnn.ops.filter_passes import Chain
from anydnn.problems.elementwise import Apply, Fill
from anydnn.problems.expression import inputs
from anydnn.problems.filter import EXTREMES, Stage
from anydnn.problems.problem import Tensor

Fields = tuple[str, Shape, Shape, str]
"""Those of a `Stage`, for the last axes of an array."""
Terms = tuple[tuple[Fields, ...], ...]


@dataclass(frozen=True)
class Recipe:
    """All of a call but its arrays. See `Filter` for `arithmetic` and `nonzeros`."""

    terms: Terms
    """Chains of stages, whose results are added."""
    cval: tuple[float, float]
    """Its real and imaginary parts."""
    dtype: str
    arithmetic: str
    flip: bool
    """Whether the weights are reversed."""
    nonzeros: int | None
    may_transform: bool = False
    """Whether a single stage may go through an FFT, whose errors follow the largest result."""
    conjugates: bool = False


def _tangent(arguments: Arguments, changes: Arguments) -> Any:
    recipe = arguments["recipe"]
    recipes = {"x": replace(recipe, cval=(0.0, 0.0)), "w": replace(recipe, nonzeros=None)}
    parts = [
        _ndimage.call(arguments | {name: change, "recipe": recipes[name], "out": None})
        for name, change in changes.items()
    ]
    return parts[0] if len(parts) == 1 else evaluate(parts, add(*inputs(2)), parts[0].dtype)


def _is_linear(arguments: Arguments) -> bool:
    return arguments["recipe"].terms[0][0][0] not in EXTREMES


@op(tangent=_tangent, is_linear=_is_linear)
def _ndimage(t: Trace, x: Tensor, w: Tensor | None, *, recipe: Recipe) -> Rule | None:
    y = t.result(x.shape, dtypes.parse(recipe.dtype), x.order).at_least_1d()
    x, weights = x.at_least_1d(), conjugated(t, w) if w and recipe.conjugates else w
    _add_up(t, y, [partial(chain.forward, t, x) for chain in _chains(x, weights, recipe)])

    def rule(t: Trace, dy: Tensor) -> None:
        dy = dy.at_least_1d()
        if t.wants("x"):
            adjoint = w
            if w and w.dtype.kind == "c" and not recipe.conjugates:
                adjoint = conjugated(t, t.on_device(w))
            dx, chains = t.gradient("x").at_least_1d(), _chains(x, adjoint, recipe)
            _add_up(t, dx, [partial(c.backward, t, x, dy) for c in chains])
        if t.wants("w"):
            dw = _window(t.gradient("w"), _stage(recipe.terms[0][0], x).size, recipe.flip)
            passes = [chain.backward_weights for chain in _chains(x, w, recipe)]
            _add_up(t, dw, [partial(each, t, x, dy, recipe.conjugates) for each in passes])

    return None if y.dtype.kind in "biu" else rule


@_ndimage.public
def ndimage(x: Any, recipe: Recipe, w: Any = None, out: Any = None) -> Any:
    """The caller has checked the arguments.

    `w` has the weights or footprints of all stages in a row, or those of a single one in any shape.
    """


def _chains(x: Tensor, w: Tensor | None, recipe: Recipe) -> Iterator[Chain]:
    """There is none for an empty array."""
    start, arithmetic = 0, np.dtype(recipe.arithmetic)
    for term in recipe.terms if x.size else ():
        stages, ws = tuple(_stage(fields, x) for fields in term), []
        for stage in stages:
            own = w and (w.slice(0, start, start + stage.taps) if w.ndim == 1 else w)
            ws.append(own and _window(own, stage.size, recipe.flip))
            start += stage.taps
        cval = complex(*recipe.cval) if recipe.cval[1] else recipe.cval[0]
        cval = cval if any(stage.mode == "zeros" for stage in stages) else 0.0
        yield Chain(stages, tuple(ws), cval, arithmetic, recipe.nonzeros, recipe.may_transform)


def _stage(fields: Fields, x: Tensor) -> Stage:
    kind, size, before, mode = fields
    more = x.ndim - len(size)
    return Stage(kind, (1,) * more + size, (0,) * more + before, mode)


def _window(w: Tensor, size: Shape, flip: bool) -> Tensor:
    view = w.reshape(size)
    assert view
    return view.flip(range(view.ndim)) if flip else view


def _add_up(t: Trace, y: Tensor, writers: Sequence[Callable[[Tensor], None]]) -> None:
    """Each writes one term to any tensor."""
    if not writers:
        t.assist(Fill(y))
    elif len(writers) == 1:
        writers[0](y)
    else:
        dtype = y.dtype if y.dtype.kind in "biu" else dtypes.accumulator(y.dtype)
        terms = tuple(y.like(dtype=dtype) for _ in writers)
        for write, term in zip(writers, terms, strict=True):
            write(term)
        t.assist(Apply.of(reduce(add, inputs(len(terms))), terms, y))
