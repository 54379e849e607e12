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


def _dropping(x: Tensor, key: list[Tensor], y: Tensor, rate: Rate) -> Launch:
    positions = Tensor.empty(y.shape, y.dtype)
    *outer, (size, strides) = Walk.of([x, y, positions], range(y.ndim)).axes
    fastest = min([(size, strides), *outer], key=lambda axis: abs(axis[1][1]))
    width = pack_width([x, y], fastest[0], fastest[1][:2])
    along = fastest not in outer
    # A run that starts between two Philox calls takes one call more, so such runs are longer.
    length = 8 if size % 4 or (along and width == 8) else 4
    axes = [(blocks(size, length), (*(stride * length for stride in strides), length))]
    for n, steps in outer:
        pack = width if (n, steps) == fastest else 1
        axes.append((n // pack, (*(step * pack for step in steps), 0)))
    walk = Walk(tuple(sorted(axes, key=lambda axis: -abs(axis[1][1]))))
    index = index_type(x, y, reach=length * max(map(abs, strides)))
    return Launch(
        "pointwise/dropout.dropout",
        (y.dtype, sources(key, (0, 0)), y.blend, width, along, length, walk.rank, index),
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
