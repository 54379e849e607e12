"""How conv_tiles.cu cuts a convolution into tiles and chunks, and when it beats cuDNN."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from anydnn.arrays.view import Shape
from anydnn.cuda.device import Device
from anydnn.engines.engine import Rank, Target
from anydnn.engines.kernels.images import Cells
from anydnn.engines.kernels.indexing import divisor, index_type, pack_width
from anydnn.engines.kernels.launches import blocks, instance
from anydnn.errors import UnsupportedError
from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter
from anydnn.problems.problem import Tensor

Pass = Conv | ConvBackwardData | ConvBackwardFilter

THREADS = 128
_MOST_CHANNELS = 8
_LONGEST_STEP = 4
_LONGEST_SPAN = 48
_MOST_WEIGHTS = 1 << 24


class Axis(NamedTuple):
    """Output o and tap k meet input ``(o * stride + k * dilation - before) / spread``."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    spread: int = 1
    before: int = 0


class Tiling(NamedTuple):
    """What a thread holds in registers."""

    tile: Shape
    """The outputs along each axis."""
    channels: int
    """And along the channels."""
    chunk: Shape
    """The taps along each axis."""
    columns: int
    """The inputs that one access moves along a row."""
    blocks: int = 3
    waves: int = 1
    per: int = 0


class Layout(NamedTuple):
    """A tiling as the kernels take it: three types, the fields of the first, and how many tiles."""

    tiles: str
    x: str
    y: str
    encoded: list[object]
    count: int


@dataclass(frozen=True)
class Sweep:
    """Any pass, in the terms of a forward one with three spatial axes."""

    x: Tensor
    w: Tensor
    """Shaped (groups, outputs, inputs, *taps)."""
    y: Tensor
    residual: Tensor | None
    axes: tuple[Axis, ...]
    makes_filter: bool

    @classmethod
    def of(cls, problem: Pass) -> "Sweep":
        geometry, window = problem.geometry, problem.geometry.window
        units = 3 - len(window.size)
        x, w, y = (tensor.unsqueeze(2, units) for tensor in problem.roles)
        w = split(w, 0, w.shape[0] // geometry.groups)
        axes = [
            Axis(taps, stride, dilation if taps > 1 else 1, 1, before)
            for taps, stride, dilation, before in zip(
                window.size, window.stride, window.dilation, window.before, strict=True
            )
        ]
        if isinstance(problem, ConvBackwardData):
            x, w, y = y, w.moveaxis(1, 2).flip((3, 4, 5)), x
            axes = [
                Axis(a.taps, 1, a.dilation, a.stride, (a.taps - 1) * a.dilation - a.before)
                for a in axes
            ]
        residual = problem.residual if isinstance(problem, Conv) else None
        if geometry.padding_mode != "zeros":
            raise UnsupportedError("pads only with zeros")
        if min(w.shape[1:3]) > _MOST_CHANNELS or w.size > _MOST_WEIGHTS:
            raise UnsupportedError("is for few channels to a group")
        if max(window.stride) > _LONGEST_STEP:
            raise UnsupportedError(f"takes strides up to {_LONGEST_STEP}")
        return cls(
            x,
            w,
            y,
            residual and residual.unsqueeze(2, units),
            (*[Axis()] * units, *axes),
            isinstance(problem, ConvBackwardFilter),
        )

    @property
    def outputs(self) -> int:
        return self.w.shape[1]

    @property
    def inputs(self) -> int:
        return self.w.shape[2]

    @property
    def channels_last(self) -> bool:
        return self.y.shape[1] > 1 and abs(self.y.strides[1]) == 1

    @property
    def is_depthwise(self) -> bool:
        return self.outputs == self.inputs == 1

    @property
    def products(self) -> int:
        spread = math.prod(axis.spread for axis in self.axes)
        return self.y.size * math.prod(self.w.shape[2:]) // spread

    def layout(self, tiling: Tiling, channels: int) -> Layout:
        """With `channels` tiles along the channels."""
        x, y = self.x, self.y
        results = [y, self.residual] if self.residual else [y]
        names, starts, reach = [], [], 0
        for a, (axis, tile, chunk) in enumerate(
            zip(self.axes, tiling.tile, tiling.chunk, strict=True)
        ):
            phase = -axis.before % (axis.spread * (tiling.columns if a == 2 else 1))
            starts.append((-axis.before - phase) // axis.spread)
            names.append(instance("Axis", *axis[:-1], phase, tile, chunk))
            farthest = (y.shape[2 + a] + tile) * axis.stride + (axis.taps + chunk) * axis.dilation
            reach += (farthest + abs(axis.before) + phase) * max(abs(x.strides[2 + a]), 1)
            reach += tile * max(abs(t.strides[2 + a]) for t in results)
        index = index_type(x, self.w, *results, reach=reach + max(t.span for t in (x, *results)))
        shape = (y.shape[0], channels, *map(blocks, y.shape[2:], tiling.tile))
        cells = Cells.of(shape, self.channels_last, 1, index)
        packs = (
            (math.gcd(width(results, 1), tiling.channels), 1)
            if self.channels_last
            else (1, math.gcd(width(results, 4), tiling.tile[2]))
        )
        return Layout(
            instance("Tiles", *names, tiling.channels, self.inputs == 1, cells.type),
            _image([x], tiling.channels if self.is_depthwise else 1, tiling.columns),
            _image(results, *packs),
            [cells.encoded, starts, self.inputs, divisor(self.outputs)],
            math.prod(shape),
        )


def split(tensor: Tensor, axis: int, size: int) -> Tensor:
    """With `axis` cut into pieces of `size`."""
    shape, strides = list(tensor.shape), list(tensor.strides)
    shape[axis : axis + 1] = shape[axis] // size, size
    strides.insert(axis, strides[axis] * size)
    return replace(tensor, shape=tuple(shape), strides=tuple(strides))


def width(tensors: list[Tensor], axis: int) -> int:
    return pack_width(tensors, tensors[0].shape[axis], [t.strides[axis] for t in tensors])


def _image(tensors: list[Tensor], channels: int, columns: int) -> str:
    return instance("Image", channels, columns * all(t.strides[4] == 1 for t in tensors))


def tilings(sweep: Sweep, device: Device) -> dict[str, Tiling]:
    """By name, the likeliest first."""
    taps = math.prod(axis.taps for axis in sweep.axes)
    if not sweep.is_depthwise:
        channels = next(n for n in (4, 3, 2, 1) if sweep.outputs % n == 0)
    else:
        channels = math.gcd(width([sweep.x], 1), 2) if sweep.channels_last else 1
    rows, columns, budget = (8, 4, 49) if channels == 1 else (4, 4, 9)
    if channels == 1 and taps > budget:
        budget = 32
    if channels == 2:
        budget = 28
    if channels > 2 and sweep.makes_filter:
        budget = 14
    has_gaps = not sweep.channels_last and not sweep.makes_filter and width([sweep.y], 4) == 1
    if sweep.axes[1] == Axis() and sweep.y.shape[3] == 1:
        rows, columns = 1, 8
    if has_gaps and taps * sweep.inputs <= 27:
        columns //= 2
    if sweep.x.dtype.itemsize == 8:
        columns, budget = max(columns // 2, 2), min(budget, 27 // channels)
    tiling = fitted(sweep, (1, rows, columns), channels, budget)
    held = channels * (math.prod(tiling.tile) + math.prod(tiling.chunk))
    return {
        "tiled": tiling._replace(blocks=4 if held * max(sweep.x.dtype.itemsize, 4) <= 330 else 3)
    }


def fitted(sweep: Sweep, tile: Shape, channels: int, taps: int) -> Tiling:
    """With a tile as near to this as the strides allow, and chunks of about `taps` taps."""
    tile = tuple(blocks(n, a.spread) * a.spread for n, a in zip(tile, sweep.axes, strict=True))
    last = sweep.axes[2]
    columns = math.gcd(width([sweep.x], 4), tile[2] * last.stride // last.spread)
    if last.dilation > _LONGEST_STEP:
        columns = math.gcd(columns, last.dilation)
    if sweep.is_depthwise and channels > 1:
        columns = 1
    chunk: list[int] = []
    for axis, pack in zip(reversed(sweep.axes), (columns, 1, 1), strict=True):
        # Each chunk must meet its inputs as the first does.
        unit = math.lcm(axis.spread * pack, axis.dilation) // axis.dilation
        most = min(
            taps, 1 + (_LONGEST_SPAN if axis.dilation <= _LONGEST_STEP else 0) // axis.dilation
        )
        count = blocks(axis.taps, max(most // unit, 1) * unit)
        size = (
            axis.taps
            if axis.taps <= max(most, unit)
            else blocks(blocks(axis.taps, count), unit) * unit
        )
        if (size - 1) * axis.dilation > 4 * _LONGEST_SPAN:
            raise UnsupportedError("takes no such dilation with a stride")
        chunk.insert(0, size)
        taps = max(taps // size, 1)
    return Tiling(tile, channels, tuple(chunk), columns)


def rank(sweep: Sweep, target: Target) -> Rank:
    return Rank.FIRST if sweep.outputs * sweep.inputs <= 16 else Rank.SECOND
