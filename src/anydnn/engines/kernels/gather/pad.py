"""Padding, on pad.cu."""

import math
from itertools import groupby
from typing import NamedTuple

from anydnn.arrays.view import Shape
from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.kernels.indexing import Walk, divisor, index_type, pack_width
from anydnn.engines.kernels.inputs import source, with_immediates
from anydnn.engines.kernels.launches import Launch, assemble, blocks
from anydnn.problems.pad import Pad, PadBackward, period_of
from anydnn.problems.problem import Tensor

_BYTES = 16
"""What a thread takes."""


class _Axis(NamedTuple):
    size: int
    before: int
    padded: int
    strides: Shape
    """Of the tensor that is read, and of the one that is written."""

    def in_packs(self, width: int) -> "_Axis":
        size, before, padded = (n // width for n in self[:3])
        return _Axis(size, before, padded, tuple(stride * width for stride in self.strides))

    def encoded(self, mode: str, threads: int) -> list[object]:
        period = 1 if mode in ("zeros", "replicate") else period_of(self.size, mode)
        return [*self[:3], divisor(period), -self.before % period, divisor(threads), self.strides]


def _axes(problem: Pad | PadBackward, read: Tensor, written: Tensor) -> list[_Axis]:
    """In the memory order of `written`. Neighbours that have no padding are merged."""
    narrow = read if isinstance(problem, Pad) else written
    borders, axes = [(0, 0), (0, 0), *problem.padding], []
    for is_padded, group in groupby(written.order, lambda axis: any(borders[axis])):
        if is_padded:
            for a in group:
                n, strides = narrow.shape[a], (read.strides[a], written.strides[a])
                axes.append(_Axis(n, borders[a][0], n + sum(borders[a]), strides))
        else:
            axes += [_Axis(n, 0, n, strides) for n, strides in Walk.of([read, written], group).axes]
    return [axis for axis in axes if axis.padded > 1] or axes[:1]


@solves(Pad, PadBackward, name="gather", blends=True)
def _pad(problem: Pad | PadBackward, target: Target) -> Kernel:
    read, written, *value = problem.tensors.values()
    *axes, last = _axes(problem, read, written)
    width = 1
    if last.size == last.padded or problem.mode in ("zeros", "circular"):
        lengths = (last.size, last.padded)[:: 1 if isinstance(problem, Pad) else -1]
        widths = map(pack_width, ([read], [written]), lengths, zip(last.strides))
        width = math.gcd(last.before, *widths)
    axes.append(last.in_packs(width))

    cells = [axis.padded if isinstance(problem, Pad) else axis.size for axis in axes]
    count = _BYTES // (width * written.dtype.itemsize)
    # A thread's cells lie along the outermost axis that they divide with little waste.
    fitting = (a for a, n in enumerate(cells) if n % count == 0 or n > 4 * count)
    first = next(fitting, cells.index(max(cells)))
    axes.insert(0, axes.pop(first))
    cells.insert(0, blocks(cells.pop(first), count))

    outer = problem.mode if axes[0].padded > axes[0].size else "zeros"
    index = index_type(read, written, reach=4 * max(axis.padded for axis in axes))
    modes = f"Mode::{outer}", f"Mode::{problem.mode}"
    encoded = [axis.encoded(problem.mode, n) for axis, n in zip(axes, cells, strict=True)]
    template = (written.dtype, written.blend, width, *modes, count, len(axes), index)
    given = ((math.prod(cells), encoded),), (blocks(math.prod(cells)),)
    if isinstance(problem, PadBackward):
        launch = Launch("gather/pad.pad_backward", template, (read, written), *given)
    else:
        filler = source(value[0], 0) if value else "Zero"
        operands = read, written, problem.value
        launch = Launch("gather/pad.pad", (filler, *template), operands, *given)
    return with_immediates(problem, assemble(problem, target, launch))
