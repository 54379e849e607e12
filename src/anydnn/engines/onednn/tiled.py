"""The NumPy family's kernels on oneDNN's threads and matrix product, for what no primitive takes.

NumPy's own BLAS has a second pool of threads. Each pool spins for a while after its last call, so
a model that went back and forth between them would be slower than on either alone.
"""

from collections.abc import Sequence
from contextvars import Context
from dataclasses import replace

from anydnn import engines
from anydnn.arrays import dtypes
from anydnn.engines.engine import Call, Engine, Kernel, Target, solves
from anydnn.engines.numpy.products import MATMUL
from anydnn.engines.numpy.sharing import EACH
from anydnn.engines.numpy.tiles import LEAST_SCALE, budget
from anydnn.engines.onednn import sgemm, team, threads
from anydnn.engines.onednn.pipeline import admit
from anydnn.errors import UnsupportedError
from anydnn.problems import (
    attention,
    conv,
    dropout,
    elementwise,
    local_response,
    loss,
    matmul,
    norm,
    pad,
    pool,
    recurrence,
    reduce,
    resize,
    sampling,
    softmax,
)
from anydnn.problems.problem import Problem

_SCALE = 8
"""Of shared tiles. It does not depend on the count of threads, so neither does a result."""

_MULTIPLYING = (
    *(attention.Attention, attention.AttentionBackward),
    *(conv.Conv, conv.ConvBackwardData, conv.ConvBackwardFilter),
    matmul.Matmul,
    *(recurrence.Recurrence, recurrence.RecurrenceBackward),
)
_SHARING = (
    dropout.Dropout,
    *(elementwise.Apply, elementwise.Copy),
    *(local_response.LocalResponse, local_response.LocalResponseBackward),
    *(loss.CrossEntropy, loss.CrossEntropyBackward),
    *(norm.Normalize, norm.NormalizeFixed, norm.NormalizeBackward),
    *(pad.Pad, pad.PadBackward),
    *(pool.MaxPool, pool.MaxPoolBackward, pool.AvgPool, pool.AvgPoolBackward),
    *(pool.AdaptiveMaxPool, pool.AdaptiveMaxPoolBackward),
    reduce.Reduce,
    *(resize.Resize, resize.ResizeBackward),
    *(sampling.GridSample, sampling.GridSampleBackwardData, sampling.GridSampleBackwardGrid),
    *(softmax.Softmax, softmax.SoftmaxBackward),
)
"""Those whose kernels go through `sharing.each`, and gain nothing else here."""


def _tiled(problem: Problem, target: Target) -> Kernel:
    context = Context()
    context.run(MATMUL.set, sgemm.matmul)
    context.run(EACH.set, team.each)
    if isinstance(problem, _SHARING):
        sizes = (t.size for t in problem.tensors.values() if t.dtype == dtypes.FLOAT32)
        if max(sizes, default=0) < budget(2 * _SCALE):
            raise UnsupportedError("has too little float32 work here to share among threads")
        context.run(LEAST_SCALE.set, _SCALE)
    admit(problem)
    (candidate,) = _numpy(type(problem)).offer(problem, target)
    inner, is_serial = context.run(candidate.build), target.options.deterministic

    def launch(pointers: Sequence[int], call: Call) -> None:
        with threads.exactly(1 if is_serial else threads.allowed()):
            context.copy().run(inner.launch, pointers, call)

    return replace(inner, launch=launch)


def _numpy(kind: type[Problem]) -> Engine:
    (engine,) = (engine for engine in engines.registered("numpy", kind) if not engine.leads)
    return engine


# `engines.load` imports this file after those of the primitives, so they are asked first.
for _kind in *_MULTIPLYING, *_SHARING:
    solves(_kind, name="tiled", blends=_numpy(_kind).blends)(_tiled)
