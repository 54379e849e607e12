"""Connectionist temporal classification, on ctc.cu."""

from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.kernels.launches import WARP, WARPS, Launch, assemble, blocks
from anydnn.problems.ctc import Ctc, CtcBackward, paths_shape
from anydnn.problems.problem import Tensor

_MOST_THREADS = 1024


def _batch(p: Ctc | CtcBackward) -> object:
    targets: tuple[int, ...] = (True, 0, 0, 0)
    if p.targets:
        strides = p.targets.strides
        targets = (p.targets.ndim == 2, p.targets.shape[-1], strides[0], strides[-1])
    lengths = p.input_lengths.strides, p.target_lengths.strides
    return p.log_probs.shape, p.log_probs.strides, targets, lengths, p.notes.size, p.rules


def _types(p: Ctc | CtcBackward) -> list[object]:
    labels = p.targets or p.target_lengths
    return [t.dtype for t in (p.log_probs, labels, p.input_lengths, p.target_lengths)]


def _operands(p: Ctc | CtcBackward) -> list[Tensor | None]:
    return [p.log_probs, p.targets, p.input_lengths, p.target_lengths, p.paths, p.totals, p.notes]


@solves(Ctc, name="states")
def _forward(p: Ctc, target: Target) -> Kernel:
    batch, (directions, _, states) = p.losses.size, paths_shape(p)
    # Of concatenated targets only the mean length is known. Few are over twice as long.
    longest = states // batch * (2 if p.targets and p.targets.ndim == 1 else 1)
    launch = Launch(
        "reduction/ctc.forward",
        (*_types(p), p.losses.dtype),
        (*_operands(p), p.losses),
        (_batch(p), p.losses.strides[0]),
        (batch, 3 if directions == 2 else 1),
        (min(32 * blocks(longest, 32), _MOST_THREADS),),
    )
    return assemble(p, target, launch)


@solves(CtcBackward, name="states")
def _backward(p: CtcBackward, target: Target) -> Kernel:
    steps, batch, _ = p.dx.shape
    launch = Launch(
        "reduction/ctc.backward",
        _types(p),
        (p.dy, *_operands(p), p.dx),
        (_batch(p), p.dy.strides[0], p.dx.strides),
        (blocks(steps * batch, WARPS),),
        (WARP, WARPS),
    )
    return assemble(p, target, launch)
