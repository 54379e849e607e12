"""The host's side of few_channels.cuh: the sizes of tiles and chunks, and their types."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from anydnn.arrays.view import Shape
from anydnn.engines.kernels.conv.few_channels_conv3d import Axis, Conv3d
from anydnn.engines.kernels.images import Cells
from anydnn.engines.kernels.indexing import divisor, index_type, width_along
from anydnn.engines.kernels.launches import blocks, instance
from anydnn.problems.problem import Tensor

NEAR = 4
"""Strides and dilations up to this leave a thread's inputs close enough to share loads."""
_LONGEST_CHUNK = 48
_MOST_SUMS = 64


@dataclass(frozen=True)
class Tiling:
    """What a thread holds in registers."""

    conv: Conv3d
    tile: Shape
    """The outputs along each axis."""
    channels: int
    """And along the channels."""
    chunk: Shape
    """The taps along each axis."""
    columns: int
    """The inputs that one access moves along a row."""

    @classmethod
    def of(cls, conv: Conv3d, is_fine: bool) -> "Tiling":
        """Fine tiles give more threads, and each of them shares fewer loads."""
        channels = _channels(conv)
        rows, columns = _tile(conv, channels)
        if is_fine:
            rows, columns = max(rows // 4, 1), columns // 2 if rows == 1 else columns
        return cls.fitted(conv, rows, columns, channels, _taps(conv, channels))

    @classmethod
    def fitted(cls, conv: Conv3d, rows: int, columns: int, channels: int, taps: int) -> "Tiling":
        """As near to these as lets every tile, and every chunk, meet its inputs in the same way."""
        z, y, x = conv.axes
        wanted = (1, blocks(rows, z.spread), columns)
        tile = tuple(blocks(n, a.spread) * a.spread for n, a in zip(wanted, conv.axes, strict=True))
        pack = math.gcd(width_along([conv.x], 4), tile[2] * x.stride // x.spread)
        if x.dilation > NEAR:
            pack = math.gcd(pack, x.dilation)
        if conv.is_depthwise and channels > 1:
            pack = 1
        across = _chunk(x, taps, pack)
        return cls(conv, tile, channels, (_chunk(z, 1), _chunk(y, taps // across), across), pack)

    @property
    def shape(self) -> Shape:
        """The number of tiles along each axis of the output."""
        y = self.conv.y
        return tuple(map(blocks, y.shape, (1, self.channels, *self.tile)))

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def resident_blocks(self) -> int:
        """On a multiprocessor. It limits the registers, which early loads would fill."""
        held = self.channels * (math.prod(self.tile) + math.prod(self.chunk))
        return 4 if held * (2 if self.conv.x.dtype.itemsize == 8 else 1) <= 84 else 3

    def tiles(self, shape: Shape) -> tuple[str, list[object]]:
        """The type and the fields of a ``Tiles`` that numbers `shape`."""
        conv, axes, starts = self.conv, [], []
        for axis, tile, chunk, pack in zip(
            conv.axes, self.tile, self.chunk, (1, 1, self.columns), strict=True
        ):
            start, phase = divmod(-axis.before, axis.spread * pack)
            starts.append(start * pack)
            axes.append(instance("Axis", *axis[:-1], phase, tile, chunk))
        cells = Cells.of(shape, conv.channels_last, 1, self._index_type())
        name = instance("Tiles", *axes, self.channels, conv.inputs == 1, cells.type)
        return name, [cells.encoded, starts, conv.inputs, divisor(conv.outputs)]

    def images(self) -> tuple[str, str]:
        """The types of ``Image`` for the input and for the output."""
        conv = self.conv
        source = _image([conv.x], self.channels if conv.is_depthwise else 1, self.columns)
        results = _results(conv)
        if conv.channels_last:
            return source, _image(results, math.gcd(width_along(results, 1), self.channels), 1)
        return source, _image(results, 1, math.gcd(width_along(results, 4), self.tile[2]))

    def _index_type(self) -> str:
        """Offsets are also worked out for the padding, and for the overhang of the last tiles."""
        conv = self.conv
        images, reach = [conv.x, *_results(conv)], 0
        for a, axis in enumerate(conv.axes, 2):
            overhang = (
                self.tile[a - 2] + self.columns
            ) * axis.stride + 2 * axis.taps * axis.dilation
            beyond = max(conv.y.shape[a] * axis.stride // axis.spread - conv.x.shape[a], 0)
            step = max(1, *(abs(image.strides[a]) for image in images))
            reach += (abs(axis.before) + beyond + overhang) * step
        return index_type(conv.w, reach=reach + max(image.span for image in images))


def _channels(conv: Conv3d) -> int:
    if conv.is_depthwise:
        return math.gcd(width_along([conv.x], 1), 2) if conv.channels_last else 1
    return max(n for n in range(1, 5) if conv.outputs % n == 0 and n * conv.spread <= _MOST_SUMS)


def _tile(conv: Conv3d, channels: int) -> tuple[int, int]:
    """Its rows and columns."""
    is_busy = conv.inputs * conv.taps > 27
    has_packs = width_along([conv.y], 4) > 1
    is_double = conv.x.dtype.itemsize == 8
    if conv.rank == 1:
        rows, columns = 1, 8
    elif channels > 1 or conv.axes[1].stride > 1:
        rows, columns = 4, 4
    elif has_packs and conv.axes[2].taps > 7 and not (conv.makes_filter or is_double):
        rows, columns = 4, 8
    else:
        rows, columns = 8, 4
    # Stores of one element leave gaps as wide as the tile, which only much arithmetic hides.
    if not (has_packs or is_busy or conv.channels_last or conv.makes_filter):
        columns //= 2
    return rows, max(columns // 2, 2) if is_double else columns


def _taps(conv: Conv3d, channels: int) -> int:
    """The most that a chunk may have."""
    if conv.x.dtype.itemsize == 8:
        return 27 // channels
    if channels > 2:
        return 14 if conv.makes_filter else 9
    is_whole = math.prod(conv.w.shape[4:]) <= 49 and not (conv.makes_filter and channels > 1)
    return 49 if is_whole else 32


def _chunk(axis: Axis, most: int, pack: int = 1) -> int:
    """The taps of a chunk, so that the last one is not much shorter."""
    unit = math.lcm(axis.spread * pack, axis.dilation) // axis.dilation
    most = min(most, 1 + _LONGEST_CHUNK // axis.dilation if axis.dilation <= NEAR else 1)
    if axis.taps <= max(most, unit):
        return axis.taps
    count = blocks(axis.taps, max(most // unit, 1) * unit)
    return blocks(axis.taps, count * unit) * unit


def _results(conv: Conv3d) -> list[Tensor]:
    return [conv.y, conv.residual] if conv.residual else [conv.y]


def _image(tensors: Sequence[Tensor], channels: int, columns: int) -> str:
    return instance("Image", channels, columns * all(t.strides[4] == 1 for t in tensors))
