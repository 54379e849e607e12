"""Reductions."""

from dataclasses import dataclass

from anydnn.problems.problem import Problem, Tensor


@dataclass(frozen=True)
class Reduce(Problem):
    """Sums `x` over the axes on which `y`, of the same rank, has size 1."""

    x: Tensor
    y: Tensor

    outputs = ("y",)

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, n in enumerate(self.y.shape) if n == 1)
