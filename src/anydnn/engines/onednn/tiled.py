"""The NumPy family's kernels with oneDNN's matrix product, for what no primitive takes.

NumPy's own BLAS has a second pool of threads. Each pool spins for a while after its last call, so
a model that went back and forth between them would be slower than on either alone.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from anydnn import engines
from anydnn.engines.engine import Call, Candidate, Kernel, Target, offers
from anydnn.engines.numpy.gemm import is_blas_matrix
from anydnn.engines.numpy.products import MATMUL
from anydnn.engines.onednn import threads
from anydnn.engines.onednn.library import load
from anydnn.engines.onednn.pipeline import admit
from anydnn.problems.attention import Attention, AttentionBackward
from anydnn.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter
from anydnn.problems.problem import Problem
from anydnn.problems.recurrence import Recurrence, RecurrenceBackward

_SERIAL_PRODUCTS = 1 << 18
"""Up to this many, NumPy's BLAS leaves its threads asleep."""


@offers(Conv, ConvBackwardData, ConvBackwardFilter, Attention, AttentionBackward, blends=True)
@offers(Recurrence, RecurrenceBackward)
def _tiled(problem: Problem, target: Target) -> Iterator[Candidate]:
    admit(problem)
    (engine,) = engines.registered("numpy", type(problem))
    (candidate,) = engine.offer(problem, target)
    yield Candidate("tiled", partial(_build, candidate.build, target.options.deterministic))


def _build(build: Callable[[], Kernel], is_serial: bool) -> Kernel:
    inner = build()

    def launch(pointers: Sequence[int], call: Call) -> None:
        token = MATMUL.set(_matmul)
        try:
            with threads.exactly(1 if is_serial else threads.allowed()):
                inner.launch(pointers, call)
        finally:
            MATMUL.reset(token)

    return Kernel(launch, inner.workspace_size)


def _matmul(a: np.ndarray, b: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    (rows, terms), columns = a.shape[-2:], b.shape[-1]
    if rows * terms * columns <= _SERIAL_PRODUCTS or not a.dtype == b.dtype == np.float32:
        product: np.ndarray = np.matmul(a, b, out=out)
        return product
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if out is None:
        out = np.empty((*stack, rows, columns), np.float32)
    elif _is_by_column(out):
        return _matmul(b.mT, a.mT, out.mT).mT
    a, b = (np.broadcast_to(_for_blas(m), stack + m.shape[-2:]) for m in (a, b))
    flags = [b"T" if _is_by_column(m) else b"N" for m in (a, b)]
    lda, ldb, ldc = map(_leading, (a, b, out))
    for index in np.ndindex(stack):
        left, right, result = (m[index].ctypes.data for m in (a, b, out))
        load().sgemm(*flags, rows, columns, terms, 1, left, lda, right, ldb, 0, result, ldc)
    return out


def _for_blas(m: np.ndarray) -> np.ndarray:
    return m if is_blas_matrix(m.shape[-2:], m.strides[-2:], m.itemsize) else m.copy()


def _is_by_column(m: np.ndarray) -> bool:
    return m.shape[-1] > 1 and m.strides[-1] != m.itemsize


def _leading(m: np.ndarray) -> int:
    """The distance between rows, or columns if it lies by those."""
    m = m.mT if _is_by_column(m) else m
    return m.strides[-2] // m.itemsize if m.shape[-2] > 1 else m.shape[-1]
