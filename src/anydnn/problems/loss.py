"""Cross-entropy, and the reductions that every loss has."""

from dataclasses import dataclass

from anydnn.problems import checks
from anydnn.problems.problem import Problem, Tensor


def parse_reduction(reduction: object) -> str:
    return checks.choice("reduction", reduction, ("mean", "sum", "none"))


@dataclass(frozen=True)
class CountLabels(Problem):
    """`counts`, floating-point and on one axis, add up to the number of labels not `ignored`."""

    labels: Tensor
    counts: Tensor
    ignored: int

    outputs = ("counts",)


@dataclass(frozen=True)
class CrossEntropy(Problem):
    """``losses = factor / count * (log_sum + peak - logits[label])``, or 0 / count if `ignored`.

    `count` is one number, 1 if absent. The other tensors are shaped as `logits` with size 1 on
    `axis`. `peak` is the largest logit and `log_sum` is ``log(sum(exp(logits - peak)))``; they are
    kept apart because their sum would round the smaller away. A label out of range gives NaN.
    """

    logits: Tensor
    labels: Tensor
    count: Tensor | None
    losses: Tensor
    peak: Tensor | None
    log_sum: Tensor | None
    axis: int
    ignored: int | None
    factor: float

    outputs = ("losses", "peak", "log_sum")


@dataclass(frozen=True)
class CrossEntropyBackward(Problem):
    """``dx = factor / count * dy * (softmax(logits) - one_hot(label))``, or 0 if `ignored`."""

    dy: Tensor
    logits: Tensor
    labels: Tensor
    count: Tensor | None
    peak: Tensor
    log_sum: Tensor
    dx: Tensor
    axis: int
    ignored: int | None
    factor: float

    outputs = ("dx",)
