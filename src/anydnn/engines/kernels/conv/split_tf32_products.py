"""A pass of a convolution, or a batch of matrices, restated as the products of split_tf32.cu."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from anydnn.errors import UnsupportedError
from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter, ConvPass
from anydnn.problems.matmul import Matmul
from anydnn.problems.problem import Tensor
from anydnn.problems.window import padded

RANK = 4
"""The most axes in an index."""
_MASK_BITS = 30
_MOST_PHASES = 64


class Strides(NamedTuple):
    """In elements."""

    a: int = 0
    b: int = 0
    y: int = 0
    bias: int = 0

    @property
    def swapped(self) -> "Strides":
        return self._replace(a=self.b, b=self.a)


class Border(NamedTuple):
    """Cell ``i`` and tap ``k`` read padding unless ``i * step + k * dilation + origin`` is in
    ``range(limit)``. The axis of the taps has only the first two fields.
    """

    first_bit: int = 0
    taps: int = 0
    step: int = 0
    dilation: int = 0
    origin: int = 0
    limit: int = 0


class Axis(NamedTuple):
    size: int
    strides: Strides
    border: Border = Border()


Index = tuple[Axis, ...]
"""Axes that are counted as one, the innermost first."""


def size(index: Index) -> int:
    return math.prod(axis.size for axis in index)


@dataclass(frozen=True)
class Product:
    """``y[row, column]`` sums ``a[row, k] * b[column, k]`` over the `depth`."""

    rows: Index
    columns: Index
    depth: Index
    origins: Strides


@dataclass(frozen=True)
class Products:
    """One product for each phase and each item of the batch. They write different parts of `y`."""

    a: Tensor
    b: Tensor
    y: Tensor
    batch: Index
    phases: tuple[Product, ...]
    bias: Tensor | None = None
    has_bias_in_rows: bool = False

    @property
    def swapped(self) -> "Products":
        """The same sums, with the operands in each other's place."""

        def swap(index: Index) -> Index:
            return tuple(axis._replace(strides=axis.strides.swapped) for axis in index)

        phases = tuple(
            Product(swap(p.columns), swap(p.rows), swap(p.depth), p.origins.swapped)
            for p in self.phases
        )
        in_rows = not self.has_bias_in_rows
        return Products(self.b, self.a, self.y, swap(self.batch), phases, self.bias, in_rows)

    @property
    def ordered(self) -> "Products":
        """With indices that follow `a` through memory, and columns that follow `y`."""
        phases = tuple(
            Product(_merged(p.rows, "a"), _merged(p.columns, "y"), _merged(p.depth, "a"), p.origins)
            for p in self.phases
        )
        return replace(self, batch=_merged(self.batch, "a"), phases=phases)


def products(problem: ConvPass | Matmul) -> Products:
    found = _of_matrices(problem) if isinstance(problem, Matmul) else _of_convolution(problem)
    for product in found.phases:
        axes = (*found.batch, *product.rows, *product.columns, *product.depth)
        for role, origin in enumerate(product.origins):
            steps = (abs(axis.strides[role]) * _moves(axis) for axis in axes)
            if abs(origin) + sum(steps) >= 1 << 31:
                raise UnsupportedError("has 32-bit offsets")
    return found


def _moves(axis: Axis) -> int:
    """An axis of size 1 counts if it has a border, since the kernel is then given its strides."""
    return max(axis.size - 1, bool(axis.border.taps))


def _of_matrices(problem: Matmul) -> Products:
    y = problem.y
    a, b = (t.broadcast((*y.shape[:-2], *t.shape[-2:])) for t in (problem.a, problem.b))
    *batch, rows, columns = map(Axis, y.shape, map(Strides, a.strides, b.strides, y.strides))
    product = Product(
        (rows._replace(strides=rows.strides._replace(b=0)),),
        (columns._replace(strides=columns.strides._replace(a=0)),),
        (Axis(problem.terms, Strides(a.strides[-1], b.strides[-2])),),
        Strides(),
    )
    return Products(problem.a, problem.b, y, tuple(batch), (product,))


class _Line(NamedTuple):
    """One spatial axis. Cell ``i`` and tap ``k`` read ``i * step + k * dilation + origin``."""

    cells: range
    taps: range
    step: int
    dilation: int
    origin: int


def _of_convolution(problem: ConvPass) -> Products:
    """The image that is read through the window is `a`.

    The filter's gradient sums over the cells, and the other passes over the taps.
    """
    geometry, (x, w, y) = problem.geometry, problem.roles
    window, groups = geometry.window, geometry.groups
    if geometry.padding_mode != "zeros":
        raise UnsupportedError("pads only with zeros")
    if max(*padded(x.shape[2:], window.padding), *window.extent) >= 1 << 29:
        raise UnsupportedError("has 32-bit coordinates")
    settings = (window.size, window.stride, window.dilation, window.before)
    phases: Iterable[Iterable[_Line]]
    if isinstance(problem, ConvBackwardData):
        if math.prod(window.stride) > _MOST_PHASES:
            raise UnsupportedError("has too many phases at this stride")
        image, filters, plain = y, w.moveaxis(0, 1), x
        phases = itertools.product(*map(_adjoint_lines, x.shape[2:], *settings))
    else:
        image, filters, plain = x, w, y
        axes = zip(y.shape[2:], *settings, strict=True)
        phases = [[_Line(range(n), range(k), step, gap, -pad) for n, k, step, gap, pad in axes]]
    sums_cells = isinstance(problem, ConvBackwardFilter)
    bias = problem.bias if isinstance(problem, Conv | ConvBackwardData) else None
    bias_step = bias.strides[1] if bias else 0

    def strides(in_image: int, in_filters: int, in_plain: int, in_bias: int = 0) -> Strides:
        b, result = (in_plain, in_filters) if sums_cells else (in_filters, in_plain)
        return Strides(in_image, b, result, in_bias)

    def product(lines: Iterable[_Line]) -> Product:
        cells = [Axis(x.shape[0], strides(image.strides[0], 0, plain.strides[0]))]
        taps = [Axis(inputs, strides(image.strides[1], filters.strides[1], 0))]
        origins, bit = [Strides()], 0
        for axis, line in enumerate(lines, 2):
            i, f, p = (t.strides[axis] for t in (image, filters, plain))
            of_cells, of_taps = _borders(line, image.shape[axis], bit)
            along = strides(i * line.step, 0, p * line.cells.step)
            across = strides(i * line.dilation, f * line.taps.step, 0)
            cells.append(Axis(len(line.cells), along, of_cells))
            taps.append(Axis(len(line.taps), across, of_taps))
            origins.append(strides(i * line.origin, f * line.taps.start, p * line.cells.start))
            bit += of_taps.taps
        if bit > _MASK_BITS:
            raise UnsupportedError(f"takes {_MASK_BITS} taps along all padded axes together")
        columns = Axis(outputs, strides(0, filters.strides[0], plain.strides[1], bias_step))
        rows, depth = (taps, cells) if sums_cells else (cells, taps)
        origin = Strides(*map(sum, zip(*origins, strict=True)))
        return Product(tuple(rows), (columns,), tuple(depth), origin)

    inputs, outputs = image.shape[1] // groups, plain.shape[1] // groups
    group = strides(
        image.strides[1] * inputs,
        w.strides[0] * (w.shape[0] // groups),
        plain.strides[1] * outputs,
        bias_step * outputs,
    )
    found = sorted(map(product, phases), key=lambda phase: -size(phase.depth))
    b, result = (y, w) if sums_cells else (w, plain)
    return Products(image, b, result, (Axis(groups, group),), tuple(found), bias)


def _adjoint_lines(
    cells: int, taps: int, stride: int, dilation: int, before: int
) -> Iterator[_Line]:
    """The cells of dx that are a stride apart meet the same taps, and walk dy without gaps."""
    shared = math.gcd(stride, dilation)
    for phase in range(min(stride, cells)):
        reach = phase + before
        first = next((k for k in range(stride) if (reach - k * dilation) % stride == 0), 0)
        met = range(first, 0 if reach % shared else taps, stride // shared)
        origin = (reach - first * dilation) // stride
        yield _Line(range(phase, cells, stride), met, 1, -dilation // shared, origin)


def _borders(line: _Line, limit: int, first_bit: int) -> tuple[Border, Border]:
    """For the cells and for the taps. They are empty if no cell reads padding."""
    taps = len(line.taps)
    spread = (taps - 1) * line.dilation
    least = line.origin + min(spread, 0)
    most = line.origin + max(spread, 0) + (len(line.cells) - 1) * line.step
    if not taps or (least >= 0 and most < limit):
        return Border(), Border()
    of_cells = Border(first_bit, taps, line.step, line.dilation, line.origin, limit)
    return of_cells, Border(first_bit, taps)


def _merged(index: Index, role: str) -> Index:
    """In the memory order of one tensor, with neighbours joined where all can walk them as one."""
    merged: list[Axis] = []
    for axis in sorted(index, key=lambda axis: abs(getattr(axis.strides, role))):
        if axis.size == 1 and not axis.border.taps:
            continue
        last = merged[-1] if merged else None
        is_plain = last and not last.border.taps and not axis.border.taps
        if last and is_plain and axis.strides == tuple(n * last.size for n in last.strides):
            merged[-1] = last._replace(size=last.size * axis.size)
        else:
            merged.append(axis)
    if len(merged) > RANK:
        raise UnsupportedError(f"counts at most {RANK} axes as one")
    return tuple(sorted(merged, key=lambda axis: axis.size == 1))
