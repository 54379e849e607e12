"""One call of the sweep, as plain data that can be planned, or sent to another process."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import anydnn as dnn
from anydnn.arrays.view import packed_strides

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Operand:
    """An array that has no data yet.

    Attributes
    ----------
    values
        How `data.py` fills it.
    scale
        The standard deviation of normal values, the mean of positive ones, or the bound of
        integers.
    order
        Its axes from the outermost in memory to the innermost, if it is not row-major.
    dtype
        If it is not the call's.
    is_constant
        Whether it has no gradient in training.
    """

    shape: Shape
    values: Literal["normal", "positive", "integers", "prefix", "grid", "log_probs"] = "normal"
    scale: float = 1
    order: Shape | None = None
    dtype: str | None = None
    is_constant: bool = False

    @property
    def strides(self) -> Shape:
        return packed_strides(self.shape, self.order)


def integers(shape: Shape, below: int) -> Operand:
    return Operand(shape, "integers", below, dtype="int64", is_constant=True)


@dataclass(frozen=True)
class Case:
    """``op(**operands, **keywords)``, and if it is to `train` all its gradients too.

    For `concat` the operands together are its list. For `rnn`, the keyword ``network`` holds the
    arguments of `RNNWeights`, and the operand ``weights`` is their flat array.
    """

    id: str
    model: str
    """Where a layer like this is found."""
    op: str
    operands: Mapping[str, Operand]
    keywords: Mapping[str, Any]
    dtype: str
    train: bool
    tf32: bool

    def __str__(self) -> str:
        shapes = [f"{name}={'x'.join(map(str, a.shape))}" for name, a in self.operands.items()]
        keywords = [
            f"{name}={value}"
            for name, value in self.keywords.items()
            if value not in (None, False) and not name.endswith(("lengths", "rng"))
        ]
        flags = {"tf32": self.tf32, "channels_last": self.channels_last, "train": self.train}
        return " ".join([self.op, self.dtype, *shapes, *keywords, *filter(flags.get, flags)])

    @property
    def family(self) -> str:
        return self.id.rpartition("-")[0]

    @property
    def function(self) -> Callable[..., Any]:
        return getattr(dnn, self.op)

    @property
    def channels_last(self) -> bool:
        """Whether its first operand has channels, or heads, inside its other axes in memory."""
        return next(iter(self.operands.values())).order is not None

    @property
    def wrt(self) -> tuple[str, ...]:
        """The operands whose gradients are computed."""
        return tuple(name for name, a in self.operands.items() if self.train and not a.is_constant)

    def arguments(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `function`, given an array for each operand."""
        if self.op == "concat":
            return {"arrays": list(arrays.values()), **self.keywords}
        arguments = {**arrays, **self.keywords}
        if arguments.pop("network", None):
            arguments["weights"] = self._weights.with_flat(arrays["weights"])
        return arguments

    @cached_property
    def _weights(self) -> dnn.RNNWeights:
        return dnn.RNNWeights(**self.keywords["network"], rng=0)
