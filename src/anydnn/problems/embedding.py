"""Looking rows up in a table."""

from dataclasses import dataclass

from anydnn.problems.problem import Problem, Tensor


@dataclass(frozen=True)
class Embed(Problem):
    """``y[..., :] = w[indices[...], :]``. An index out of range gives a row of NaN."""

    indices: Tensor
    w: Tensor
    y: Tensor

    outputs = ("y",)


@dataclass(frozen=True)
class EmbedBackward(Problem):
    """``dw[r]`` is the sum of the rows of `dy` whose index is r. `indices` has one axis.

    A row has two axes, so that the middle axis of an array can be the one that is indexed.
    """

    indices: Tensor
    dy: Tensor
    dw: Tensor

    outputs = ("dw",)
