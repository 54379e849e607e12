"""A chain of filters and its gradients, stated as direct filters or as convolutions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from anydnn.arrays.dtypes import FLOAT64, INT32, DType
from anydnn.arrays.view import Shape
from anydnn.graph.trace import Trace
from anydnn.ops.complex import conjugated
from anydnn.problems.conv import Conv, ConvBackwardFilter, Geometry
from anydnn.problems.elementwise import Copy
from anydnn.problems.filter import (
    EXTREMES,
    MOST_HOST_BYTES,
    ExtremeBackward,
    Filter,
    FilterRepair,
    Stage,
)
from anydnn.problems.pad import PadBackward
from anydnn.problems.problem import Tensor
from anydnn.problems.window import Window, padded

_FEW = 64
"""With no more products for each cell, a convolution is never the faster."""


@dataclass(frozen=True)
class Chain:
    """The fields are those of `Filter` and `Recipe`."""

    stages: tuple[Stage, ...]
    ws: tuple[Tensor | None, ...]
    cval: complex
    arithmetic: DType
    nonzeros: int | None
    may_transform: bool

    def forward(self, t: Trace, x: Tensor, y: Tensor) -> None:
        if not self.may_transform or self._filter(x, y).work <= _FEW:
            self._directly(t, x, y)
        else:
            # In float32 the error of a transform could truncate a count of 1 to 0.
            wide = replace(self, arithmetic=FLOAT64) if y.dtype.kind in "biu" else self
            t.either(partial(self._directly, x=x, y=y), partial(wide._convolved, x=x, y=y))

    def backward(self, t: Trace, x: Tensor, dy: Tensor, dx: Tensor) -> None:
        if self.stages[0].kind in EXTREMES:
            self._through_extremes(t, x, dy, dx)
        else:
            self._through_sums(t, dy, dx)

    def backward_weights(
        self, t: Trace, x: Tensor, dy: Tensor, conjugates: bool, dw: Tensor
    ) -> None:
        """For a single stage, whose weights are the conjugates of the caller's if it says so."""
        images = _Images.of(self.stages[0], dy)
        x, geometry = self._as_input(t, images, x, dy)
        dy, result = images.reading(t, self._widened(t, dy)), dw.like(dtype=self.arithmetic)
        t.emit(ConvBackwardFilter(dy, conjugated(t, x), images.filter(result), geometry))
        t.assist(Copy(conjugated(t, result) if conjugates else result, dw))

    def _filter(self, x: Tensor, y: Tensor) -> Filter:
        return Filter(x, self.ws, y, self.stages, self.cval, self.arithmetic, self.nonzeros)

    def _links(self) -> list["Chain"]:
        pairs = zip(self.stages, self.ws, strict=True)
        return [replace(self, stages=(stage,), ws=(w,)) for stage, w in pairs]

    def _directly(self, t: Trace, x: Tensor, y: Tensor) -> None:
        t.emit(replace(self._filter(x, y), ws=tuple(_readable(t, w) for w in self.ws)))

    def _convolved(self, t: Trace, x: Tensor, y: Tensor) -> None:
        (stage,), (given,) = self.stages, self.ws
        assert given
        images, w = _Images.of(stage, y), self._widened(t, t.on_device(given))
        source, geometry = self._as_input(t, images, x, y)
        is_final = self.nonzeros == w.size and y.dtype == self.arithmetic
        result = y if is_final else images.empty(y.shape, self.arithmetic)
        t.emit(Conv(source, images.filter(w), None, None, images.writing(t, result), geometry))
        if not is_final:
            t.assist(FilterRepair(x, w, result, y, stage, self.cval))

    def _as_input(
        self, t: Trace, images: "_Images", x: Tensor, y: Tensor
    ) -> tuple[Tensor, Geometry]:
        """For a convolution. It is padded here if it has to be copied anyway."""
        (stage,), ones = self.stages, (1,) * len(images.spatial)
        sizes = zip(x.shape, y.shape, stage.size, stage.before, strict=True)
        padding = tuple((before, m + k - 1 - n - before) for n, m, k, before in sizes)
        size, pairs = ([items[a] for a in images.spatial] for items in (stage.size, padding))
        window = Window(tuple(size), ones, ones, tuple(pairs))  # type: ignore[arg-type]
        if x.dtype == self.arithmetic and not self.cval:
            return images.reading(t, x), Geometry(
                window, 1, stage.mode if stage.taps > 1 else "zeros"
            )
        wide = images.empty(padded(x.shape, padding), self.arithmetic)
        copying = Stage("mean", (1,) * x.ndim, stage.before, stage.mode)
        t.assist(Filter(x, (None,), wide, (copying,), self.cval, self.arithmetic))
        return images.reading(t, wide), Geometry(window.unpadded())

    def _widened(self, t: Trace, x: Tensor) -> Tensor:
        if x.dtype != self.arithmetic or x.on_host:
            t.assist(Copy(x, x := x.like(dtype=self.arithmetic)))
        return x

    def _through_sums(self, t: Trace, dy: Tensor, dx: Tensor) -> None:
        flipped = tuple(w and w.flip(range(w.ndim)) for w in self.ws)
        turned = [s._replace(before=tuple(after for _, after in s.padding)) for s in self.stages]
        adjoint = replace(self, stages=tuple(turned), ws=flipped, cval=0.0)
        is_real_part = dx.dtype.kind != self.arithmetic.kind == "c"
        if not is_real_part and all(stage.mode in ("zeros", "circular") for stage in turned):
            adjoint.forward(t, dy, dx)
            return
        for stage, link in zip(self.stages, adjoint._links(), strict=True):
            full = stage._replace(before=tuple(k - 1 for k in stage.size), mode="zeros")
            spread = dx.like(padded(dx.shape, stage.padding), self.arithmetic)
            replace(link, stages=(full,)).forward(t, dy, spread)
            dy = _folded(t, spread, stage, dx, is_last=stage is self.stages[-1])

    def _through_extremes(self, t: Trace, x: Tensor, dy: Tensor, dx: Tensor) -> None:
        links, inputs = self._links(), [x]
        for link in links[:-1]:
            link.forward(t, inputs[-1], result := x.like(dtype=self.arithmetic))
            inputs.append(result)
        for link, source in zip(links[::-1], inputs[::-1], strict=True):
            (stage,), (w,) = link.stages, link.ws
            spread = dx.like(padded(dx.shape, stage.padding), self.arithmetic)
            winners = dx.like(dtype=INT32)
            t.emit(ExtremeBackward(source, _readable(t, w), dy, spread, winners, stage, self.cval))
            dy = _folded(t, spread, stage, dx, is_last=link is links[0])


@dataclass(frozen=True)
class _Images:
    """Plain arrays as the (N, 1, *spatial) of a convolution."""

    others: Sequence[int]
    spatial: Sequence[int]

    @classmethod
    def of(cls, stage: Stage, y: Tensor) -> "_Images":
        spatial = [a for a in y.order if stage.size[a] > 1] or y.order[-1:]
        return cls([a for a in y.order if a not in spatial], spatial)

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        return Tensor.empty(shape, dtype, (*self.others, *self.spatial))

    def reading(self, t: Trace, x: Tensor) -> Tensor:
        return t.reading(*self._permuted(x))

    def writing(self, t: Trace, y: Tensor) -> Tensor:
        return t.writing(*self._permuted(y))

    def filter(self, w: Tensor) -> Tensor:
        return w.permute(self.spatial).unsqueeze(0, 2)

    def _permuted(self, x: Tensor) -> tuple[Tensor, Shape]:
        batch = math.prod(x.shape[a] for a in self.others)
        shape = (batch, 1, *(x.shape[a] for a in self.spatial))
        return x.permute((*self.others, *self.spatial)), shape


def _folded(t: Trace, spread: Tensor, stage: Stage, dx: Tensor, is_last: bool) -> Tensor:
    """Add the gradient of the padding to that of its sources. The last stage writes `dx`."""
    result = dx if is_last and dx.dtype == spread.dtype else dx.like(dtype=spread.dtype)
    t.assist(PadBackward(spread.unsqueeze(0, 2), result.unsqueeze(0, 2), stage.padding, stage.mode))
    if is_last and result is not dx:
        t.assist(Copy(result, dx))
    return result


def _readable(t: Trace, w: Tensor | None) -> Tensor | None:
    """As a direct filter takes its weights."""
    return t.on_device(w) if w and w.span * w.dtype.itemsize > MOST_HOST_BYTES else w
