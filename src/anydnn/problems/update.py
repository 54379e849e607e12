"""An optimizer's step, and a moving average, on all of a model's parameters at once.

Whatever changes from step to step is a tensor, the counts too. So one program serves every step,
and the host never has to know whether a step was skipped.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from anydnn.problems.problem import Problem, Tensor

CHUNK = 4096
"""The elements of a gradient for which `SumGradients` has one sum of squares."""
SHRINK = 2.0**-600
"""Times this, no finite gradient has a square that overflows, even in float64."""
COUNTS = ("accumulated", "finite_steps", "has_updated")
"""The calls since an update was last due, the updates since the loss scale last changed, and
whether the last call changed the parameters."""
FIRST_SCALE, LEAST_SCALE, MOST_SCALE = 2.0**16, 2.0**-24, 2.0**127
PATIENCE = 2000
"""After so many finite updates in a row the loss scale doubles. One that is not halves it."""


@dataclass(frozen=True)
class Method:
    """What all parameters share. The formulas are PyTorch's."""

    kind: Literal["SGD", "Adam", "AdamW"]
    moments: int
    """How many running averages each parameter has."""
    clip_norm: float | None = None
    accumulate: int = 1
    nesterov: bool = False


class Setting(NamedTuple):
    """What a group of parameters may have of its own."""

    share: float
    """Its learning rate is the optimizer's times this."""
    weight_decay: float
    momentum: float
    """Adam's first beta, too."""
    beta2: float = 0.0
    eps: float = 0.0


@dataclass(frozen=True)
class SumGradients(Problem):
    """Adds each gradient to its sum, if it has one, and sums the squares of the results.

    A missing gradient counts as zero, and so does a sum whose entry in `summed` is 0.
    """

    gradients: tuple[Tensor | None, ...]
    sums: tuple[Tensor | None, ...]
    summed: Tensor | None
    squares: Tensor | None
    """float64: its first row adds up to the squares. The second adds up to those of the values
    times `SHRINK`, and so is finite if and only if all the values are."""
    places: tuple[int, ...]

    outputs, updated = ("sums", "squares"), ("sums",)


@dataclass(frozen=True)
class Update(Problem):
    """One call of a step. Each tuple has an item for each parameter, with its shape.

    Every `Method.accumulate` calls an update is due. Its gradients are divided by that number and
    by `scale`, and then clipped. With a `scale`, it is skipped unless they are all finite.

    A 16-bit parameter is the rounded copy of a float32 master. Where it is not, something else
    has written it, and the master takes its value. Masters and moments have the dtype of the
    arithmetic, and gradients may have it too.
    """

    parameters: tuple[Tensor, ...]
    gradients: tuple[Tensor, ...]
    masters: tuple[Tensor | None, ...]
    first: tuple[Tensor | None, ...]
    second: tuple[Tensor | None, ...]
    lr: Tensor
    squares: Tensor | None
    """float64: the totals of the two rows of `SumGradients`, for clipping or for a `scale`."""
    steps: Tensor
    """int32: how often each parameter of the model has been updated."""
    summed: Tensor | None
    """int32: how many gradients each has in its sum. One that has none is not updated."""
    counts: Tensor
    """int32: the `COUNTS`."""
    scale: Tensor | None
    """float32: what the loss was multiplied by."""
    places: tuple[int, ...]
    """Of these parameters, in `steps` and `summed`."""
    are_given: tuple[bool, ...]
    """Whether this call has brought a gradient."""
    settings: tuple[Setting, ...]
    method: Method

    outputs = updated = (
        *("parameters", "masters", "first", "second"),
        *("steps", "summed", "counts", "scale"),
    )


@dataclass(frozen=True)
class Average(Problem):
    """``average = decay * average + (1 - decay) * value``, with masters as in `Update`."""

    values: tuple[Tensor, ...]
    masters: tuple[Tensor | None, ...]
    averages: tuple[Tensor, ...]
    decay: Tensor
    gate: Tensor | None
    """One int32. If it is 0, nothing changes."""

    outputs = updated = ("averages",)
