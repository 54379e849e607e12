"""16-bit 1x1 convolutions and `dense` layers with many rows and a small matrix, on thin.cu."""

from collections.abc import Iterator
from functools import partial

from anydnn.engines.engine import Candidate, Kernel, Rank, Target, offers
from anydnn.engines.kernels.expression import kind
from anydnn.engines.kernels.indexing import pack_width
from anydnn.engines.kernels.launches import BLOCK, Launch, assemble, blocks
from anydnn.errors import UnsupportedError
from anydnn.problems.conv import Conv, ConvBackwardData
from anydnn.problems.problem import Tensor

Pass = Conv | ConvBackwardData

_SPAN, _OWN = 32, 8
"""As ``kSpan`` and ``kOwn``."""
_MOST_CHUNKS = 8
_NARROWED = 160
"""From more inputs than these, cuDNN is as fast."""
_SHARED = 48 << 10
_FEW_ROWS = 1 << 14
"""With fewer, loading the matrix into every block takes too much of the time."""


@offers(Conv, ConvBackwardData, rank=Rank.FIRST, leads=True)
def _thin(problem: Pass, target: Target) -> Iterator[Candidate]:
    if not problem.is_product or problem.w.dtype.itemsize != 2 or target.device.capability < 80:
        raise UnsupportedError("is for 16-bit matrix products, from compute capability 8.0 on")
    source, *_, out = problem.tensors.values()
    inputs, outputs = source.shape[1], out.shape[1]
    if inputs > _MOST_CHUNKS * _SPAN or _shared(inputs, outputs) > _SHARED:
        raise UnsupportedError("needs a matrix that fits in shared memory")
    residual = problem.residual if isinstance(problem, Conv) else None
    matrices = _matrix(source), residual and _matrix(residual), _matrix(out)
    rank = Rank.FIRST if _beats_others(problem, matrices[0], matrices[2]) else Rank.SECOND
    yield Candidate("thin", partial(_build, problem, *matrices, target), rank)


def _matrix(image: Tensor) -> Tensor:
    view = image.moveaxis(1, -1).reshape((image.size // image.shape[1], image.shape[1]))
    if view is None or (view.strides[1] != 1 and view.shape[1] > 1):
        raise UnsupportedError("needs channels-last images, with the cells evenly spaced")
    return view


def _width(*matrices: Tensor) -> int:
    return pack_width(matrices, matrices[0].shape[1], [1] * len(matrices))


def _beats_others(problem: Pass, x: Tensor, y: Tensor) -> bool:
    """Where their tiles would be half empty, or they would need a second pass."""
    (rows, inputs), outputs = x.shape, y.shape[1]
    # A long row that is not in whole packs is slow to write.
    if rows < max(_FEW_ROWS, 64 * outputs) or (outputs > _SPAN and _width(y) < _OWN):
        return False
    needs_pass = problem.activation or _width(x) < _OWN
    is_narrow = inputs <= _SPAN or (outputs <= _SPAN and inputs <= _NARROWED)
    return is_narrow or (inputs < 2 * _SPAN and bool(needs_pass))


def _shared(inputs: int, outputs: int) -> int:
    return blocks(outputs, _SPAN) * _SPAN * (4 + 2 * blocks(inputs, _SPAN) * _SPAN)


def _shape(chunks: int) -> tuple[int, int]:
    """The slabs of 16 rows that a warp takes at a time, and the blocks of a multiprocessor."""
    return (2, 3) if chunks == 1 else (1, 3 if chunks <= 4 else 2)


def _build(problem: Pass, x: Tensor, residual: Tensor | None, y: Tensor, target: Target) -> Kernel:
    (rows, inputs), outputs, bias = x.shape, y.shape[1], problem.bias
    w = problem.w if isinstance(problem, Conv) else problem.w.moveaxis(0, 1)
    has_packs = pack_width([w], inputs, [w.strides[1]]) == _OWN
    chunks, added = blocks(inputs, _SPAN), residual or y
    slabs, resident = _shape(chunks)
    widths, epilogue = (_width(x), _width(added, y)), (bool(residual), kind(problem.activation))
    images = [(t.shape[1], t.strides[0]) for t in (x, added, y)]
    weights = *w.strides[:2], has_packs, bias.strides[1] if bias else 0
    launch = Launch(
        "conv/thin.thin",
        (y.dtype, chunks, slabs, *widths, *epilogue, resident),
        (x, w, bias, residual, y),
        (problem.activation.coef, rows, *images, weights),
        (min(blocks(rows, BLOCK // 2 * slabs), resident * target.device.multiprocessors),),
        shared=_shared(inputs, outputs),
        starts_early=True,
    )
    return assemble(problem, target, launch)
