"""Connectionist temporal classification."""

from functools import partial
from typing import Any, SupportsIndex

from anydnn.arrays import dtypes
from anydnn.errors import ArgumentError
from anydnn.graph.op import op
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.arguments import A
from anydnn.ops.loss import Reduction, total
from anydnn.problems import checks, ctc
from anydnn.problems.ctc import Ctc, CtcBackward, Rules
from anydnn.problems.indices import integral, within
from anydnn.problems.loss import parse_reduction
from anydnn.problems.problem import Tensor


def _check(
    t: Trace, log_probs: Tensor, targets: Tensor, inputs: Tensor, lengths: Tensor, blank: int
) -> None:
    if log_probs.ndim != 3 or not log_probs.shape[0]:
        raise ArgumentError(
            f"log_probs must have shape (T, N, C), with one step or more; got {log_probs.shape}"
        )
    steps, batch, classes = log_probs.shape
    if blank >= classes:
        raise ArgumentError(f"blank must be one of the {classes} classes of log_probs; got {blank}")
    integral("targets", targets)
    if targets.ndim != 1 and targets.shape[:-1] != (batch,):
        raise ArgumentError(
            f"targets must have shape ({batch}, S), or one axis if they are concatenated, as "
            f"log_probs has (T, N, C) = {log_probs.shape}; got {targets.shape}"
        )
    for name, tensor in (("input_lengths", inputs), ("target_lengths", lengths)):
        integral(name, tensor)
        checks.shaped(name, tensor, (batch,), f"as log_probs has (T, N, C) = {log_probs.shape}")
    meaning = f"as log_probs has {steps} steps"
    t.check(inputs, lambda values: within("input_lengths", values, steps + 1, meaning))
    t.check(lengths, partial(ctc.check_target_lengths, targets=targets))
    t.check((targets, lengths), partial(ctc.check_targets, classes=classes, blank=blank))


@op(from_host=("targets", "input_lengths", "target_lengths"))
def _ctc_loss(
    t: Trace,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    *,
    blank: Any,
    reduction: Any,
    zero_infinity: Any,
) -> Rule:
    checks.floats(log_probs=log_probs)
    blank, reduction = checks.integer("blank", blank, 0), parse_reduction(reduction)
    rules = Rules(blank, reduction == "mean", checks.flag("zero_infinity", zero_infinity))
    _check(t, log_probs, targets, input_lengths, target_lengths, blank)
    steps, batch, _ = log_probs.shape
    states = 2 * targets.size + batch
    make = t.saved if t.wants() else Tensor.empty
    paths = make(((1 + t.wants()) * steps * states,), dtypes.FLOAT64)
    tables = paths, make((batch,), dtypes.FLOAT64), make((states,), dtypes.INT64)

    def inputs(t: Trace) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        labels = t.on_device(targets) if targets.size else None
        return log_probs, labels, t.on_device(input_lengths), t.on_device(target_lengths)

    y = t.result((batch,) if reduction == "none" else (), log_probs.dtype, None)
    losses = y if y.ndim else Tensor.empty((batch,), dtypes.accumulator(y.dtype))
    t.emit(Ctc(*inputs(t), *tables, losses, rules))
    if losses is not y:
        total(t, losses, y, reduction)
    return lambda t, dy: t.emit(
        CtcBackward(dy.broadcast((batch,)), *inputs(t), *tables, t.gradient("log_probs"), rules)
    )


@_ctc_loss.public
def ctc_loss(
    log_probs: A,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    *,
    blank: SupportsIndex = 0,
    reduction: Reduction = "mean",
    zero_infinity: bool = False,
    out: A | None = None,
) -> A:
    """``-log P(target)``, where P sums over every alignment of the target to the steps.

    An alignment has a class at each step, and gives the target once its repeats are merged and
    its blanks dropped. The gradient is the true one for any `log_probs`. PyTorch's is larger by
    ``exp(log_probs)``, a term that the gradient of a `log_softmax` before the loss cancels.

    `targets` and the lengths are lists, host arrays, or arrays on the device of `log_probs`. A
    value out of range is an error if it is on the host. On a GPU, where a check would wait for the
    device, it makes the loss of its sequence NaN.

    Parameters
    ----------
    log_probs : array, shape (T, N, C)
    targets : integers, shape (N, S) or (sum(target_lengths),)
        Padded with anything, or concatenated. No label is the blank.
    input_lengths, target_lengths : integers, shape (N,)
    blank : int
    reduction : "mean", "sum" or "none"
        The mean first divides each loss by the length of its target, or by 1 if that is empty.
    zero_infinity : bool
        Give a target that has no alignment a loss and a gradient of 0, rather than inf and NaN.
    out : array, optional

    Examples
    --------
    >>> log_probs = np.log(np.full((2, 2, 2), 0.5))
    >>> dnn.ctc_loss(log_probs, [1, 1, 1], [2, 2], [1, 2], reduction="none")
    array([0.28768207,        inf])
    """
