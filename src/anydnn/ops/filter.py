"""The one op behind `anydnn.ndimage`."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial, reduce
from itertools import product
from operator import add
from typing import Any, NamedTuple

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.view import Shape
from anydnn.graph.op import Arguments, op
from anydnn.graph.pointwise import evaluate
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.filter_passes import Chain
from anydnn.problems.elementwise import Apply, Fill
from anydnn.problems.expression import inputs
from anydnn.problems.filter import EXTREMES, Stage
from anydnn.problems.problem import Tensor

Fields = tuple[str, Shape, Shape, str]
"""Those of a `Stage`, for the last axes of an array."""
Terms = tuple[tuple[Fields, ...], ...]
_Writer = Callable[[Tensor], None]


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
    """Whether the weights are reversed. If not, complex ones are conjugated."""
    nonzeros: int | None
    may_transform: bool = False
    """Whether a single stage may go through an FFT, whose errors follow the largest result."""


class _Product(NamedTuple):
    """A real filter. The numbers say which part, real or imaginary, it has of each tensor."""

    chain: Chain
    x: int
    w: int
    y: int
    sign: int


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
    y = t.result(x.shape, dtypes.parse(recipe.dtype), x.order)
    products, xs = list(_products(x, w, recipe)) if x.size else [], _parts(x)
    _add_up(t, y, [(p.y, p.sign, partial(p.chain.forward, t, xs[p.x])) for p in products])

    def rule(t: Trace, dy: Tensor) -> None:
        dys = _parts(dy)
        if t.wants("x"):
            writers = [partial(p.chain.backward, t, xs[p.x], dys[p.y]) for p in products]
            shares = [(p.x, p.sign, write) for p, write in zip(products, writers, strict=True)]
            _add_up(t, t.gradient("x"), shares)
        if t.wants("w"):
            dw = _window(t.gradient("w"), _stage(recipe.terms[0][0], x).size, recipe.flip)
            writers = [partial(p.chain.backward_weights, t, xs[p.x], dys[p.y]) for p in products]
            shares = [(p.w, p.sign, write) for p, write in zip(products, writers, strict=True)]
            _add_up(t, dw, shares)

    return None if y.dtype.kind in "biu" else rule


@_ndimage.public
def ndimage(x: Any, recipe: Recipe, w: Any = None, out: Any = None) -> Any:
    """The caller has checked the arguments.

    `w` has the weights or footprints of all stages in a row, or those of a single one in any shape.
    """


def _products(x: Tensor, w: Tensor | None, recipe: Recipe) -> Iterator[_Product]:
    terms, cval, _, arithmetic, flip, nonzeros, may_transform = astuple(recipe)
    for x_part, (w_part, row) in product(range(len(_parts(x))), enumerate(_parts(w) if w else [w])):
        sign = -1 if w_part and bool(x_part) == flip else 1
        start = 0
        for term in terms:
            stages, ws = tuple(_stage(fields, x) for fields in term), []
            for stage in stages:
                own = row and (row.slice(0, start, start + stage.taps) if row.ndim == 1 else row)
                ws.append(own and _window(own, stage.size, flip))
                start += stage.taps
            fill = cval[x_part] if any(stage.mode == "zeros" for stage in stages) else 0.0
            chain = Chain(stages, tuple(ws), fill, np.dtype(arithmetic), nonzeros, may_transform)
            yield _Product(chain, x_part, w_part, x_part ^ w_part, sign)


def _stage(fields: Fields, x: Tensor) -> Stage:
    kind, size, before, mode = fields
    more = max(x.ndim, 1) - len(size)
    return Stage(kind, (1,) * more + size, (0,) * more + before, mode)


def _window(w: Tensor, size: Shape, flip: bool) -> Tensor:
    view = w.reshape(size)
    assert view
    return view.flip(range(view.ndim)) if flip else view


def _parts(x: Tensor) -> list[Tensor]:
    """Real views with one axis or more: itself, or its real and imaginary parts."""
    x = x if x.ndim else x.unsqueeze(0)
    if x.dtype.kind != "c":
        return [x]
    half = dtypes.real_of(x.dtype)
    real = replace(x, dtype=half, strides=tuple(2 * stride for stride in x.strides))
    return [real, replace(real, offset=real.offset + half.itemsize)]


def _add_up(t: Trace, y: Tensor, shares: Sequence[tuple[int, int, _Writer]]) -> None:
    """Each share has a part of `y`, a sign, and a function that writes it to any tensor."""
    by_part = defaultdict(list)
    for index, sign, write in shares:
        by_part[index].append((sign, write))
    for index, part in enumerate(_parts(y)):
        signs = [sign for sign, _ in by_part[index]]
        if not signs:
            t.assist(Fill(part))
        elif signs == [1]:
            by_part[index][0][1](part)
        else:
            dtype = part.dtype if part.dtype.kind in "biu" else dtypes.accumulator(part.dtype)
            terms = tuple(part.like(dtype=dtype) for _ in signs)
            for (_, write), term in zip(by_part[index], terms, strict=True):
                write(term)
            signed = [
                v if sign > 0 else -v for sign, v in zip(signs, inputs(len(signs)), strict=True)
            ]
            t.assist(Apply.of(reduce(add, signed), terms, part))
