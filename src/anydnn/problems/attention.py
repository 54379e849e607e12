"""Scaled dot-product attention.

`q` is (B, H, L, D), `k` is (B, H / G, S, D) and `v` is (B, H / G, S, E): each G neighbouring query
heads share a key head. The scores are (B, H, L, S), and a mask broadcasts to them.

Each family of engines has its own form of the statistics and its own dropout mask. So one family
runs both passes, and it takes a forward pass with statistics only if it would take the backward.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.view import Shape
from anydnn.errors import ArgumentError, DTypeError
from anydnn.problems import checks
from anydnn.problems.dropout import Rate
from anydnn.problems.problem import Problem, Tensor


@dataclass(frozen=True)
class AdditiveMask(Problem):
    """``y = 0 if x else -inf``."""

    x: Tensor
    y: Tensor

    outputs = ("y",)


@dataclass(frozen=True)
class AttentionPass(Problem):
    """What both passes have. `key` is the seed and the count, if there is dropout."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    key: Tensor | None
    y: Tensor
    statistics: Tensor | None
    """Two numbers for each query, in a flat array, from which its softmax can be redone."""
    scale: float
    causal: bool
    rate: Rate

    @property
    def scores_shape(self) -> Shape:
        return (*self.q.shape[:3], self.k.shape[2])

    def when_empty(self) -> None:
        return None

    def unfused(self) -> list[Problem] | None:
        if self.mask is None or self.mask.dtype != np.bool_:
            return None
        additive = Tensor.empty(self.mask.shape, self.q.dtype)
        return [AdditiveMask(self.mask, additive), replace(self, mask=additive)]


@dataclass(frozen=True)
class Attention(AttentionPass):
    """``y = dropout(softmax(scale * q @ k.T + mask)) @ v``, and 0 for a query that sees no key."""

    learns_mask: bool
    """Whether the backward pass will have a `dmask`."""

    outputs = ("y", "statistics")

    def backward(
        self, dy: Tensor, key: Tensor | None, gradients: dict[str, Tensor]
    ) -> "AttentionBackward":
        """For the gradients of the inputs that `gradients` names."""
        sums = Tensor.empty((math.prod(self.q.shape[:3]),), dtypes.accumulator(self.q.dtype))
        given = (self.q, self.k, self.v, self.mask, key, self.y, self.statistics)
        wanted = (gradients.get(name) for name in ("q", "k", "v", "mask"))
        return AttentionBackward(*given, self.scale, self.causal, self.rate, dy, sums, *wanted)


@dataclass(frozen=True)
class AttentionBackward(AttentionPass):
    dy: Tensor
    sums: Tensor
    """Scratch for ``sum(dy * y)`` of each query, so that no workspace is needed."""
    dq: Tensor | None = None
    dk: Tensor | None = None
    dv: Tensor | None = None
    dmask: Tensor | None = None

    outputs = ("sums", "dq", "dk", "dv", "dmask")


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


def parse_mask(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """With four axes, of size 1 wherever it repeats, so that no copy of it expands it."""
    if mask.dtype not in (np.bool_, q.dtype, dtypes.FLOAT32):
        raise DTypeError(
            f"mask has dtype {mask.dtype}; convert it to bool, True where a query may see a key, "
            f"or to {q.dtype} to have it added to the scores"
        )
    scores = (*q.shape[:3], k.shape[2])
    sizes = zip(mask.shape[::-1], scores[::-1], strict=False)
    if mask.ndim > 4 or any(n not in (1, full) for n, full in sizes):
        raise ArgumentError(
            f"mask must broadcast to {scores}, the batch, heads, queries and keys; got {mask.shape}"
        )
    mask = mask.unsqueeze(0, 4 - mask.ndim)
    for axis, stride in enumerate(mask.strides):
        mask = mask if stride else mask.slice(axis, 0, 1)
    return mask
