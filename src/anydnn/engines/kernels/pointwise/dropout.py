"""Dropout, on dropout.cu."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

from anydnn.engines.engine import Call, Kernel, Target, solves
from anydnn.engines.kernels.indexing import Walk, index_type, pack_width
from anydnn.engines.kernels.inputs import sources
from anydnn.engines.kernels.launches import Launch, assemble, blocks
from anydnn.problems.dropout import Dropout, Rate
from anydnn.problems.problem import Problem, Tensor

_WIDEST = 8
_IN_FLIGHT = 32
"""The bytes that a thread must ask for at once, to keep a GPU's memory busy."""


@dataclass(frozen=True)
class _Inline(Problem):
    """The operands of a launch that carries the two words of its key."""

    x: Tensor
    words: tuple[Tensor, ...]
    y: Tensor

    outputs = ("y",)


def encoded(rate: Rate) -> tuple[int, float]:
    """A ``Rate`` of philox.cuh."""
    return rate.threshold, rate.gain


def _length(size: int, pack_bytes: int) -> int:
    """Of a thread's run along an axis of `size`, if it has a pack at each place of the run."""
    # A run that starts between two Philox calls takes one call more, so such runs are longer.
    length = 8 if size % 4 else 4
    while 0 < length * pack_bytes < _IN_FLIGHT and 2 * length <= size:
        length *= 2
    return length


def _dropping(x: Tensor, key: list[Tensor], y: Tensor, rate: Rate) -> Launch:
    positions = Tensor.empty(y.shape, y.dtype)
    *outer, (size, strides) = Walk.of([x, y, positions], range(y.ndim)).axes
    fastest = min([(size, strides), *outer], key=lambda axis: abs(axis[1][1]))
    # Along a single axis, elements after the last whole pack are taken singly.
    whole = fastest[0] if outer or size < _WIDEST else size - size % _WIDEST
    width = pack_width([x, y], whole, fastest[1][:2])
    along = fastest not in outer
    length = max(width, _length(size, 0)) if along else _length(size, width * y.dtype.itemsize)
    ragged = along and size % width > 0
    axes = [(blocks(size, length), (*(stride * length for stride in strides), length))]
    for n, steps in outer:
        pack = width if (n, steps) == fastest else 1
        axes.append((n // pack, (*(step * pack for step in steps), 0)))
    walk = Walk(tuple(sorted(axes, key=lambda axis: -abs(axis[1][1]))))
    index = index_type(x, y, reach=length * max(map(abs, strides)))
    words = sources(key, (0, 0))
    return Launch(
        "pointwise/dropout.dropout",
        (y.dtype, words, y.blend, width, along, ragged, length, walk.rank, index),
        (x, key, y),
        (encoded(rate), (size, *strides[:2], fastest[1][2]), walk.encoded()),
        (blocks(walk.size),),
    )


@solves(Dropout, name="philox", blends=True)
def _dropout(p: Dropout, target: Target) -> Kernel:
    if not p.key.on_host:
        return assemble(p, target, _dropping(p.x, [p.key] * 2, p.y, p.rate))
    inline = _Inline(p.x, (p.key, p.key), p.y).detached()
    kernel = assemble(inline, target, _dropping(inline.x, list(inline.words), inline.y, p.rate))
    words = ctypes.c_uint64 * 2

    def launch(pointers: Sequence[int], call: Call) -> None:
        x, key, *rest = pointers
        kernel.launch([x, *words.from_address(key), *rest], call)

    return Kernel(launch)
