"""Softmax and its logarithm, over any set of axes."""

from dataclasses import dataclass

from anydnn.problems.problem import Problem, Tensor


@dataclass(frozen=True)
class Softmax(Problem):
    """`y` may be `x` itself."""

    x: Tensor
    y: Tensor
    axes: tuple[int, ...]
    log: bool

    outputs = ("y",)


@dataclass(frozen=True)
class SoftmaxBackward(Problem):
    """``dx = y * (dy - sum(dy * y))``, or for the logarithm ``dy - exp(y) * sum(dy)``."""

    dy: Tensor
    y: Tensor
    dx: Tensor
    axes: tuple[int, ...]
    log: bool

    outputs = ("dx",)
