"""Scaled dot-product attention.

`q` is (B, H, L, D), `k` is (B, H / G, S, D) and `v` is (B, H / G, S, E): each G neighbouring query
heads share a key head. The scores are (B, H, L, S), and a mask broadcasts to them.

An item has ``n = lengths[b]`` valid keys, or S. Its query at position ``p`` sees key ``j`` if
``j < n`` and, when causal, ``p - window < j <= p``. Keys, values and a mask's values from ``n`` on
reach no result or gradient, even as NaN, and their own gradients are 0.

Each family of engines has its own form of the statistics and its own dropout mask. So one family
runs both passes, and it takes a forward pass with statistics only if it would take the backward.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from types import MappingProxyType
from typing import Any

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.view import Shape
from anydnn.errors import ArgumentError, DTypeError
from anydnn.problems import checks
from anydnn.problems.dropout import Rate
from anydnn.problems.problem import Problem, Tensor

FAR = 128.0
"""Added to a float32 score, a larger number would round off digits that count.

So an engine takes a peak off each query's row of an additive mask, which does not change its
softmax: the largest value among the keys that the query sees, if that is finite and beyond this.
"""
PER_QUERY = 4
"""The numbers that each query has in `statistics`, and in `sums`."""


class Causal(IntEnum):
    """Where the queries stand among the keys."""

    NONE = 0
    START = 1
    """Query ``i`` has position ``i``."""
    END = 2
    """Query ``i`` has position ``i + n - L``: the last query is at the last valid key."""


@dataclass(frozen=True)
class AttentionPass(Problem):
    """What both passes have. `key` is the seed and the count, if there is dropout."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    lengths: Tensor | None
    """(B,), int32 or int64. On a GPU, one outside [0, S] makes all of its item's outputs NaN."""
    key: Tensor | None
    y: Tensor
    statistics: Tensor | None
    """A flat array, from which each query's softmax can be redone."""
    scale: float
    causal: Causal
    window: int | None
    """At least 1, and only if causal."""
    rate: Rate

    private = ("statistics", "sums")

    @property
    def is_plain(self) -> bool:
        """Whether nothing is hidden or dropped, unless by ``causal=True``."""
        hides = self.mask or self.lengths or self.window or self.causal is Causal.END
        return not (hides or self.rate)

    @property
    def matrices(self) -> dict[str, Tensor]:
        """The tensors of shape (batch, heads, length, width)."""
        return self.among(("q", "k", "v", "y", "dy", "dq", "dk", "dv"))

    @property
    def scores_shape(self) -> Shape:
        return (*self.q.shape[:3], self.k.shape[2])

    def when_empty(self) -> None:
        return None


@dataclass(frozen=True)
class Attention(AttentionPass):
    """``y = dropout(softmax(scale * q @ k.T + mask)) @ v``, and 0 for a query that sees no key."""

    outputs = ("y", "statistics")
    growing = MappingProxyType({"k": -2, "v": -2, "mask": -1})

    def backward(
        self, dy: Tensor, lengths: Tensor | None, key: Tensor | None, gradients: dict[str, Tensor]
    ) -> "AttentionBackward":
        """For the gradients of the inputs that `gradients` names."""
        given = (self.q, self.k, self.v, self.mask, lengths, key, self.y)
        parameters = self.scale, self.causal, self.window, self.rate
        wanted = (gradients.get(name) for name in ("q", "k", "v", "mask"))
        return AttentionBackward(
            *given, self.statistics, *parameters, dy, per_query(self.q), *wanted
        )


@dataclass(frozen=True)
class AttentionBackward(AttentionPass):
    dy: Tensor
    sums: Tensor
    """Flat scratch for each query's ``sum(dy * y)`` and the like, in the place of a workspace."""
    dq: Tensor | None = None
    dk: Tensor | None = None
    dv: Tensor | None = None
    dmask: Tensor | None = None

    outputs = ("sums", "dq", "dk", "dv", "dmask")

    def forward(self, y: Tensor) -> Attention:
        """The pass that writes these `statistics`."""
        given = (self.q, self.k, self.v, self.mask, self.lengths, self.key, y, self.statistics)
        return Attention(*given, self.scale, self.causal, self.window, self.rate)


def per_query(q: Tensor) -> Tensor:
    """A new tensor for `statistics` or `sums`."""
    return Tensor.empty((PER_QUERY * math.prod(q.shape[:3]),), dtypes.accumulator(q.dtype))


def check_operands(q: Tensor, k: Tensor, v: Tensor) -> None:
    checks.floats(q=q, k=k, v=v)
    for name, tensor in {"q": q, "k": k, "v": v}.items():
        if tensor.ndim != 4:
            raise ArgumentError(
                f"{name} must have shape (batch, heads, length, width); got {tensor.shape}"
            )
    (batch, heads, _, width), (_, key_heads, keys, _) = q.shape, k.shape
    if not width:
        raise ArgumentError(f"q must have a width of 1 or more; got shape {q.shape}")
    checks.shaped("k", k, (batch, key_heads, keys, width), "with q's batch and width")
    checks.shaped("v", v, (*k.shape[:3], v.shape[3]), "with k's batch, heads and length")
    if heads % key_heads if key_heads else heads:
        raise ArgumentError(
            f"k's {key_heads} heads must divide q's {heads}; shapes are "
            f"(batch, heads, length, width), and got {q.shape} and {k.shape}"
        )


def parse_causal(causal: Any, window: Any, queries: int, keys: int) -> tuple[Causal, int | None]:
    """Without what would hide nothing, however many keys there were."""
    if isinstance(causal, str) and causal == "end":
        kind = Causal.END
    elif isinstance(causal, int | np.bool_ | np.integer) and causal in (0, 1):
        kind = Causal(int(causal))
    else:
        raise ArgumentError(f"causal must be True, False or 'end'; got {causal!r}")
    if kind is Causal.START and queries == 1 < keys:
        raise ArgumentError(
            f"causal=True would let the one query see only the first of the {keys} keys. To "
            'decode, pass causal="end", which lines the last query up with the last key'
        )
    if window is None:
        return Causal.NONE if kind is Causal.END and queries == 1 else kind, None
    window = checks.integer("window", window, 1)
    if not kind:
        raise ArgumentError(
            f'window={window} counts the keys up to each query, so it needs causal=True or "end"'
        )
    return kind, None if kind is Causal.START and window >= queries else window


def parse_mask(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """With four axes, of size 1 wherever it repeats, so that no copy of it expands it."""
    if mask.dtype not in (np.bool_, q.dtype, dtypes.FLOAT32):
        raise DTypeError(
            f"mask has dtype {mask.dtype}; convert it to bool, True where a query may see a key, "
            f"or to {q.dtype} to have it added to the scores"
        )
    scores = (*q.shape[:3], k.shape[2])
    checks.broadcasts("mask", mask, scores, "the batch, heads, queries and keys")
    mask = mask.unsqueeze(0, 4 - mask.ndim)
    for axis, stride in enumerate(mask.strides):
        mask = mask if stride else mask.slice(axis, 0, 1)
    return mask
