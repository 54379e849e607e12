"""The ways to cut a correlation into blocks that are transformed: overlap-save."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from anydnn.arrays.view import Shape
from anydnn.engines.correlation import Axis, Correlation, block_sizes
from anydnn.engines.kernels.launches import blocks

RUN = 256
"""The cells of a row that a warp takes."""
TAPS = 8
"""Those along the summed axis that ``multiply`` takes in one step."""
MOST = 1 << 30
"""Of positions along an axis, warps in a launch, and frequencies in a transform."""
_TILE, _FREQUENCIES = 8, 4
_SHORT_ROW = 32
_SHORTEST_BLOCK = 64


@dataclass(frozen=True)
class Cut:
    """`count` blocks of `size` positions along an axis, which start `step` apart."""

    size: int
    step: int
    count: int = 1
    first: int = 0

    @classmethod
    def single(cls, size: int, first: int = 0) -> "Cut":
        return cls(size, size, 1, first)


Cuts = tuple[Cut, ...]


@dataclass(frozen=True)
class Blocking:
    """How the three axes of a correlation are cut."""

    correlation: Correlation
    cuts: Cuts
    """Of the signal."""
    sums_first_axis: bool
    """Whether the first axis is not transformed, and its taps are summed as spectra are multiplied.
    For tens of taps that costs less than three more passes through memory."""
    cuts_kernel: bool
    """Whether the kernel is cut with the signal, and the blocks' results add up to one. Otherwise
    the whole kernel meets each block, and the result is cut."""

    @property
    def shape(self) -> Shape:
        """Of one transform."""
        return tuple(cut.size for cut in self.cuts[self.sums_first_axis :] if cut.size > 1)

    @property
    def frequencies(self) -> int:
        *outer, row = self.shape
        return math.prod(outer) * (row // 2 + 1)

    @property
    def kernel_cuts(self) -> Cuts:
        return self._like_signal(self.cuts_kernel, self.correlation.axes[0].extent)

    @property
    def result_cuts(self) -> Cuts:
        return self._like_signal(not self.cuts_kernel, self.correlation.axes[0].span)

    def _like_signal(self, is_cut: bool, depth: int) -> Cuts:
        cuts = [cut if is_cut else Cut.single(cut.size) for cut in self.cuts]
        return (Cut.single(depth), *cuts[1:]) if self.sums_first_axis else tuple(cuts)

    def depth(self, cuts: Cuts) -> int:
        """The transforms in one block."""
        return cuts[0].size if self.sums_first_axis else 1

    @property
    def transforms(self) -> Shape:
        """How many the signal, the kernel and the result each take."""
        all_cuts = self.cuts, self.kernel_cuts, self.result_cuts
        pairs = zip(self.correlation.planes, all_cuts, strict=True)
        return tuple(planes * count(cuts) * self.depth(cuts) for planes, cuts in pairs)

    @property
    def tile(self) -> int:
        """The products that a thread keeps: along the summed axis, or else by frequency."""
        return _TILE if self.sums_first_axis else _FREQUENCIES

    @property
    def steps(self) -> int:
        """Of each thread that multiplies."""
        return self.terms * blocks(self.depth(self.kernel_cuts), TAPS)

    @property
    def terms(self) -> int:
        """The pairs of blocks in each block of the result."""
        return self.correlation.kernel.shape[2] * count(self.kernel_cuts)


def count(cuts: Cuts) -> int:
    return math.prod(cut.count for cut in cuts)


def runs(cuts: Cuts) -> int:
    """The warps that one plane takes."""
    return count(cuts) * cuts[0].size * cuts[1].size * blocks(cuts[2].size, RUN)


def blockings(correlation: Correlation) -> Iterator[Blocking]:
    axes, mode = correlation.axes, correlation.mode
    order = sorted(range(len(axes)), key=lambda a: -abs(correlation.signal.strides[3 + a]))
    if axes[order[-1]].length < _SHORT_ROW:
        order.sort(key=lambda a: axes[a].length)
    *outer, inner = order
    volume = correlation.arranged((*(*outer, None, None)[:2], inner))
    first, second, row = volume.axes
    for cuts_kernel in (False, True)[: 1 + correlation.is_kernel_longer]:
        rest = list(_cuts(second, mode, cuts_kernel)), list(_cuts(row, mode, cuts_kernel, True))
        if first.extent > 1:
            filled = first.filled(mode)
            for cuts in product([Cut.single(len(filled), filled.start)], *rest):
                yield Blocking(volume, cuts, True, cuts_kernel)
        for cuts in product(_cuts(first, mode, cuts_kernel), *rest):
            yield Blocking(volume, cuts, False, cuts_kernel)


def _cuts(axis: Axis, mode: str, cuts_kernel: bool, is_row: bool = False) -> Iterator[Cut]:
    short, long = (axis.span, axis.extent) if cuts_kernel else (axis.extent, axis.span)
    if short == 1 and not is_row:
        yield Cut(1, 1, long)
        return
    for size, step in block_sizes(axis, mode, cuts_kernel, RUN if is_row else _SHORTEST_BLOCK):
        yield Cut(size, step, blocks(long, step))
