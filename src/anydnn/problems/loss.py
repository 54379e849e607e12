"""Cross-entropy, and the reductions that every loss has."""

from dataclasses import dataclass, fields

from anydnn.problems import checks
from anydnn.problems.problem import Problem, Tensor


def parse_reduction(reduction: object) -> str:
    return checks.choice("reduction", reduction, ("mean", "sum", "none"))


@dataclass(frozen=True)
class WeightedMean(Problem):
    """``count = sum(terms[1])`` and ``y = sum(terms[0]) / count``, for two short, packed rows."""

    terms: Tensor
    y: Tensor
    count: Tensor | None

    outputs = ("y", "count")


@dataclass(frozen=True)
class CrossEntropyPass(Problem):
    """Each item gives class c the share ``weight[c] * ((1 - smoothing) * p[c] + smoothing / C)``.

    `labels` hold p if they are floating-point or bool, and are then shaped as `logits`. Integers
    give the class at which p is 1. One that is `ignored` gives no shares, and one out of range NaN.
    `weight` has one axis, and is 1 if absent.

    The other tensors are shaped as `logits` with size 1 on `axis`, unless they are its gradient.
    `peak` is the largest logit and `log_sum` is ``log(sum(exp(logits - peak)))``; they are kept
    apart because their sum would round the smaller away. `mass` is the sum of the shares, and is
    present only if the pass `spreads` them. The three lie alike.
    """

    logits: Tensor
    labels: Tensor
    weight: Tensor | None
    peak: Tensor | None
    log_sum: Tensor | None
    mass: Tensor | None
    axis: int
    ignored: int | None
    smoothing: float
    factor: float

    @property
    def has_probabilities(self) -> bool:
        return self.labels.dtype.kind not in "iu"

    @property
    def spreads(self) -> bool:
        """Whether more than one class of an item may have a share."""
        return self.has_probabilities or self.smoothing > 0

    @property
    def even_share(self) -> float:
        return self.smoothing / self.logits.shape[self.axis]


@dataclass(frozen=True)
class CrossEntropy(CrossEntropyPass):
    """``losses = factor * sum(shares * (log_sum + peak - logits))``.

    A class with no share adds nothing, even if its logit is -inf. `counts` lie as the losses do,
    and are `factor` times the weight of each integer label, or 0 if it is `ignored`.
    """

    losses: Tensor
    counts: Tensor | None

    outputs = ("losses", "counts", "peak", "log_sum", "mass")

    def backward(self, dy: Tensor, count: Tensor | None, dx: Tensor) -> "CrossEntropyBackward":
        shared = {field.name: getattr(self, field.name) for field in fields(CrossEntropyPass)}
        return CrossEntropyBackward(**shared, dy=dy, count=count, dx=dx)


@dataclass(frozen=True)
class CrossEntropyBackward(CrossEntropyPass):
    """``dx = factor / count * dy * (mass * softmax(logits) - shares)``, or 0 if `ignored`."""

    dy: Tensor
    count: Tensor | None
    """One number, which is 1 if absent."""
    dx: Tensor

    outputs = ("dx",)
