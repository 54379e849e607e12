"""The types of the arguments that many ops share."""

from collections.abc import Sequence
from typing import Literal, SupportsIndex

from anydnn.graph.op import A

__all__ = [
    "A",
    "ActivationName",
    "AdaptiveSize",
    "Ints",
    "LayoutName",
    "PadMode",
    "Padding",
    "Sizes",
]

Sizes = Sequence[SupportsIndex]
Ints = SupportsIndex | Sizes
AdaptiveSize = SupportsIndex | Sequence[SupportsIndex | None] | None
Padding = SupportsIndex | Sequence[Ints] | Literal["same", "valid", "full", "SAME", "VALID"]
PadMode = Literal["zeros", "reflect", "symmetric", "replicate", "circular"]
LayoutName = Literal["channels_first", "channels_last"]
ActivationName = Literal[
    "identity",
    "relu",
    "clipped_relu",
    "leaky_relu",
    "elu",
    "sigmoid",
    "tanh",
    "swish",
    "gelu",
    "gelu_tanh",
    "softplus",
    "hardsigmoid",
    "hardswish",
    "mish",
    "silu",
    "relu6",
]
