"""The two ops behind `anydnn.signal`: one convolution, over whichever axes have a kernel."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.dtypes import DType
from anydnn.errors import DTypeError, UnsupportedError
from anydnn.graph.op import Op, op
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.complex import conjugated
from anydnn.ops.conv_passes import Convolution
from anydnn.ops.scalars import is_real
from anydnn.problems.complex import conj
from anydnn.problems.conv import Geometry
from anydnn.problems.elementwise import Apply, Copy, Fill
from anydnn.problems.expression import X, inputs, sign
from anydnn.problems.layout import Layout
from anydnn.problems.problem import Problem, Tensor
from anydnn.problems.window import Padding, Window

_MOST_AXES = 3
_LONG_ROW = 32
_MOST_WIDE_TERMS = 1 << 15
"""Of 16 bits by 16, in a sum that float64 gives to well within a half, even through an FFT."""


class _Passes:
    """A kernel slides over a signal of the same rank, whatever their dtypes and memory orders."""

    def __init__(self, signal: Tensor, kernel: Tensor, padding: Padding, dtype: DType) -> None:
        axes = range(signal.ndim)
        spatial = [a for a in axes if kernel.shape[a] > 1 or any(padding[a])]
        if len(spatial) > _MOST_AXES:
            raise UnsupportedError(
                f"slides along at most {_MOST_AXES} axes; the kernel has shape {kernel.shape}"
            )
        # Engines are fastest along rows, so a row stays one even if the kernel has no taps on it.
        row = signal.order[-1]
        has_room = row not in spatial and len(spatial) < _MOST_AXES
        if not spatial or (has_room and signal.shape[row] >= _LONG_ROW):
            spatial.append(row)
        spatial.sort(key=signal.order.index)
        self._axes = [a for a in signal.order if a not in spatial] + spatial
        self._rank, self._dtype = len(spatial), dtype
        size, ones = tuple(kernel.shape[a] for a in spatial), (1,) * len(spatial)
        window = Window(size, ones, ones, tuple(padding[a] for a in spatial))
        self.conv = Convolution(Geometry(window), Layout(False), flip=False)

    def read(self, t: Trace, tensor: Tensor) -> Tensor:
        tensor = tensor.permute(self._axes)
        if tensor.dtype != self._dtype:
            t.assist(Copy(tensor, tensor := Tensor.empty(tensor.shape, self._dtype)))
        return t.reading(tensor, self._shape(tensor))

    def write(self, t: Trace, tensor: Tensor, problem: Callable[[Tensor], Problem]) -> None:
        tensor = tensor.permute(self._axes)
        fits = tensor.op_dtype == self._dtype
        staged = tensor if fits else Tensor.empty(tensor.shape, self._dtype)
        t.emit(problem(t.writing(staged, self._shape(tensor))))
        if not fits:
            t.assist(Copy(staged, tensor))

    def forward(self, t: Trace, signal: Tensor, kernel: Tensor, y: Tensor) -> None:
        self.write(t, y, partial(self.conv.forward, self.read(t, signal), self.read(t, kernel)))

    def _shape(self, tensor: Tensor) -> tuple[int, ...]:
        return (math.prod(tensor.shape[: -self._rank]), 1, *tensor.shape[-self._rank :])


def _sliding(correlates: bool) -> Op:
    @op(linear=("in1", "in2"))
    def define(
        t: Trace, in1: Tensor, in2: Tensor, *, padding: Padding, swaps: bool, gives: str | None
    ) -> Rule | None:
        dtype = np.dtype(gives) if gives else _common_dtype(in1, in2)
        names = ("in2", "in1") if swaps else ("in1", "in2")
        given = {"in1": in1, "in2": conjugated(t, in2) if correlates else in2}

        def oriented(name: str, tensor: Tensor) -> Tensor:
            """A kernel is reversed to convolve, and so is `in2` to correlate."""
            is_reversed = (name == names[1]) != (correlates and name == "in2")
            return tensor.at_least_1d().flip(range(tensor.ndim) if is_reversed else ())

        signal, kernel = (oriented(name, given[name]) for name in names)
        sizes = zip(signal.shape, kernel.shape, padding, strict=False)
        shape = tuple(n - k + 1 + sum(pair) for n, k, pair in sizes)
        y = t.result(shape, dtype, given[names[0]].order).at_least_1d()
        arithmetic = dtype if dtypes.has_gradient(dtype) else dtypes.FLOAT64
        passes = _Passes(signal, kernel, padding or ((0, 0),), arithmetic)
        if arithmetic != dtype:
            _whole_numbers(t, passes, signal, kernel, y)
            return None
        passes.forward(t, signal, kernel, y)

        def rule(t: Trace, dy: Tensor) -> None:
            slope, given = passes.read(t, dy.at_least_1d()), {"in1": in1, "in2": in2}
            adjoints: list[Callable[..., Problem]]
            adjoints = [passes.conv.backward_data, passes.conv.backward_filter]
            for name, other, adjoint in zip(names, names[::-1], adjoints, strict=True):
                if not t.wants(name):
                    continue
                factor = given[other]
                factor = factor if correlates and other == "in2" else conjugated(t, factor)
                problem = partial(adjoint, slope, passes.read(t, oriented(other, factor)))
                gradient = oriented(name, t.gradient(name))
                if correlates and name == "in2" and in2.dtype.kind == "c":
                    passes.write(t, before := gradient.like(), problem)
                    t.assist(Apply.of(conj(X), (before,), gradient))
                else:
                    passes.write(t, gradient, problem)

        return rule

    return define


def _common_dtype(in1: Tensor, in2: Tensor) -> DType:
    for name, tensor in {"in1": in1, "in2": in2}.items():
        if not (is_real(tensor.dtype) or tensor.dtype in dtypes.COMPLEX):
            raise DTypeError(
                f"{name} must hold bool, integers, or floats of up to 64 bits; got {tensor.dtype}"
            )
    if in1.dtype == in2.dtype:
        return in1.dtype
    kinds = [dtypes.FLOAT32 if dtypes.is_bfloat16(x.dtype) else x.dtype for x in (in1, in2)]
    return np.result_type(*kinds)


def _whole_numbers(t: Trace, passes: _Passes, signal: Tensor, kernel: Tensor, y: Tensor) -> None:
    """Exactly, and wrapping around as integers do: by long multiplication in float64."""
    width = 2 if kernel.size <= _MOST_WIDE_TERMS else 1
    total = None
    for (a, i), (b, j) in product(_digits(signal, width), _digits(kernel, width)):
        if i + j >= y.dtype.itemsize:
            continue
        passes.forward(t, a, b, sums := y.like(dtype=dtypes.FLOAT64))
        if y.dtype.kind == "b":
            return t.assist(Apply.of(X > 0.5, (sums,), y))
        t.assist(Apply.of(X + 0.5 * sign(X), (sums,), sums))
        t.assist(Copy(sums, term := y.like(dtype=dtypes.INT64)))
        if total:
            t.assist(Fill(unit := Tensor.empty((1,) * y.ndim, dtypes.INT64), 256.0 ** (i + j)))
            old, digit, weight = inputs(3)
            t.assist(Apply.of(old + digit * weight, (total, term, unit), term))
        total = term
    assert total
    return t.assist(Copy(total, y))


def _digits(tensor: Tensor, width: int) -> Iterator[tuple[Tensor, int]]:
    """Views of `width` bytes of each integer, with their places in bytes. The last has the sign."""
    size = tensor.dtype.itemsize
    if size <= width:
        yield tensor, 0
        return
    strides = tuple(stride * size // width for stride in tensor.strides)
    for place in range(0, size, width):
        dtype = np.dtype(f"{tensor.dtype.kind if place + width == size else 'u'}{width}")
        yield replace(tensor, strides=strides, dtype=dtype, offset=tensor.offset + place), place


@_sliding(correlates=False).public
def convolve(in1: Any, in2: Any, padding: Padding, swaps: bool, gives: str | None = None) -> Any:
    """`in2` slides over `in1` with `padding`, or the other way round if it `swaps`.

    `gives` names the result's dtype, if that is not the common one of the two.
    """


@_sliding(correlates=True).public
def correlate(in1: Any, in2: Any, padding: Padding, swaps: bool, gives: str | None = None) -> Any:
    """As `convolve`, with `in2` reversed and conjugated."""
