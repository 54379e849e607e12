"""Attention with its projections."""

import math
from types import EllipsisType
from typing import Any, Literal

import numpy as np

import anydnn as dnn
from anydnn.arrays.indexing import indexed
from anydnn.arrays.operands import is_array, prefixed
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph.traced import view_of
from anydnn.nn.layer import Layer
from anydnn.nn.linear import Dense
from anydnn.nn.seeds import advancing, sampler
from anydnn.ops.random import Rng
from anydnn.problems import checks
from anydnn.problems.attention import parse_causal
from anydnn.problems.dropout import Rate

_NAME = "MultiHeadAttention"
_OF_PYTORCH = {
    "attn_mask": "pass mask=, which is True where a query may see a key: ~attn_mask if that is "
    "boolean, and attn_mask itself if it is added",
    "key_padding_mask": "pass lengths=, or a mask that is True where a query may see a key: "
    "mask=~key_padding_mask[:, None, None]",
    "is_causal": "pass causal=",
    "need_weights": "the weights are never held whole, and the result is one array",
}
"""What to do in the place of its keywords. Its boolean masks mean the opposite of ours."""


class MultiHeadAttention(Layer):
    """`anydnn.attention` between projections, on (batch, length, embed_dim).

    ``layer(x)`` is self-attention. ``layer(x, memory)`` takes its keys and values from `memory`,
    and ``layer(x, key, value)`` from two arrays. The result has the shape of `x`.

    The call's ``lengths``, its own or inherited, counts the valid keys. So where `memory` has other
    lengths than `x`, pass those, or None.

    Parameters
    ----------
    embed_dim, num_heads : int
        Each head has a width of ``embed_dim / num_heads``.
    kdim, vdim : int, optional
        The widths of `key` and `value`, if they are not `embed_dim`.
    bias : bool
        Whether the projections have biases.
    causal, window
        As for `anydnn.attention`. A call may give others.
    dropout : float
        Of the attention's weights, in training only.
    batch_first : bool
        If False, which is PyTorch's default, arrays are (length, batch, width).
    rng : int or Generator, optional
        Seeds the first values, and the dropout.

    Attributes
    ----------
    in_proj_weight : array, shape (3 * embed_dim, embed_dim)
        For the queries, keys and values. With another `kdim` or `vdim` it is None, and
        ``q_proj_weight``, ``k_proj_weight`` and ``v_proj_weight`` take its place.
    in_proj_bias : array, shape (3 * embed_dim,), or None
    out_proj : Dense

    Examples
    --------
    >>> from anydnn import nn
    >>> layer = nn.MultiHeadAttention(16, 4, causal=True)
    >>> layer(np.ones((2, 5, 16), np.float32), lengths=[5, 3]).shape
    (2, 5, 16)
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        bias: bool = True,
        causal: bool | Literal["end"] = False,
        window: int | None = None,
        dropout: float = 0.0,
        batch_first: bool = True,
        rng: Rng = None,
    ) -> None:
        width = checks.integer(f"{_NAME}: embed_dim", embed_dim, 1)
        heads = checks.integer(f"{_NAME}: num_heads", num_heads, 1)
        if width % heads:
            raise ArgumentError(f"{_NAME}: num_heads must divide embed_dim, {width}; got {heads}")
        key_width, value_width = (
            width if given is None else checks.integer(f"{_NAME}: {name}", given, 1)
            for name, given in {"kdim": kdim, "vdim": vdim}.items()
        )
        has_bias = checks.flag(f"{_NAME}: bias", bias)
        drops = Rate.parse(f"{_NAME}: dropout", dropout)
        try:
            parse_causal(causal, window, 1, 1)
        except ArgumentError as error:
            raise prefixed(error, f"{_NAME}: ") from None
        self._widths = width, key_width, value_width
        self._keywords = {
            "num_heads": heads,
            "causal": causal,
            "window": window,
            "dropout": dropout,
            "batch_first": checks.flag(f"{_NAME}: batch_first", batch_first),
        }
        source = sampler(rng)

        def spread(*shape: int) -> np.ndarray:
            """Glorot's uniform distribution, as in PyTorch."""
            bound = math.sqrt(6 / sum(shape))
            return source.uniform(-bound, bound, shape).astype(np.float32)

        is_joined = width == key_width == value_width
        self.in_proj_weight: Any = spread(3 * width, width) if is_joined else None
        apart: list[Any] = [None if is_joined else spread(width, n) for n in self._widths]
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = apart
        self.in_proj_bias: Any = np.zeros(3 * width, np.float32) if has_bias else None
        self.out_proj = Dense(width, width, bias=has_bias, rng=int(source.integers(1 << 63)))
        if has_bias:
            self.out_proj.bias[:] = 0
        self.rng = advancing(rng) if drops else None

    def forward(
        self,
        x: Any,
        key: Any = None,
        value: Any = None,
        *,
        mask: Any = None,
        causal: bool | Literal["end"] | EllipsisType = ...,
        window: int | EllipsisType | None = ...,
        **refused: object,
    ) -> Any:
        """`key` is `x` by default, and `value` is `key`.

        `mask` is (queries, keys), or has four axes and broadcasts to (batch, heads, queries, keys).
        If it is boolean, it is **True where a query may see a key**, as in `anydnn.attention` and
        unlike the masks of PyTorch's module. Otherwise it is added to the scores.

        `causal` and `window` are the layer's by default. ``causal=False`` turns off both.
        """
        for name in refused:
            advice = f"; {_OF_PYTORCH[name]}" if name in _OF_PYTORCH else ""
            raise DTypeError(f"{_NAME}: there is no keyword {name!r}{advice}")
        if key is None and value is not None:
            raise ArgumentError(f"{_NAME}: value needs a key")
        key = x if key is None else key
        inputs, own = (x, key, key if value is None else value), self._keywords
        self._check(inputs, mask)
        causal = own["causal"] if causal is ... else causal
        if window is ...:
            window = own["window"] if causal else None
        y = dnn.attention(
            *self._projected(inputs),
            mask=mask,
            causal=causal,
            lengths=self.lengths,
            window=window,
            dropout=own["dropout"] if self.training else 0.0,
            rng=self.rng,
        )
        order = (0, 2, 1, 3) if own["batch_first"] else (2, 0, 1, 3)
        return self.out_proj(view_of(y, (("permute", order), ("reshape", tuple(x.shape)))))

    def _check(self, inputs: tuple[Any, ...], mask: Any) -> None:
        axes = "batch, length" if self._keywords["batch_first"] else "length, batch"
        for name, array, width in zip(("x", "key", "value"), inputs, self._widths, strict=True):
            if not is_array(array):
                raise DTypeError(f"{_NAME}: {name} must be an array; got {type(array).__name__}")
            if len(array.shape) != 3 or array.shape[2] != width:
                raise ArgumentError(
                    f"{_NAME}: {name} must have shape ({axes}, {width}); got {tuple(array.shape)}"
                )
        x, key, value = (tuple(array.shape) for array in inputs)
        batch = 0 if self._keywords["batch_first"] else 1
        if key[batch] != x[batch] or value[:2] != key[:2]:
            raise ArgumentError(
                f"{_NAME}: x, key and value must have one batch size, and the last two one length; "
                f"their axes are ({axes}, width), and got {x}, {key} and {value}"
            )
        if is_array(mask) and len(mask.shape) not in (2, 4):
            # Three axes could begin with the batch, the heads, or both as in PyTorch.
            raise ArgumentError(
                f"{_NAME}: mask must have the axes (queries, keys), or (batch, heads, queries, "
                f"keys) with 1 for those that repeat; got shape {tuple(mask.shape)}"
            )

    def _projected(self, inputs: tuple[Any, ...]) -> list[Any]:
        """The queries, keys and values by head. Those of one array are views of one product."""
        width, heads, joined = self._widths[0], self._keywords["num_heads"], self.in_proj_weight
        order = (2, 0, 3, 1, 4) if self._keywords["batch_first"] else (2, 1, 3, 0, 4)
        starts = [i for i in range(3) if not i or joined is None or inputs[i] is not inputs[i - 1]]
        found = []
        for start, stop in zip(starts, [*starts[1:], 3], strict=True):
            rows, bias = slice(start * width, stop * width), self.in_proj_bias
            if joined is None:
                weight = getattr(self, f"{'qkv'[start]}_proj_weight")
            else:
                weight = _part(joined, rows)
            y = dnn.dense(inputs[start], weight, None if bias is None else _part(bias, rows))
            shape = (*y.shape[:2], stop - start, heads, width // heads)
            y = view_of(y, (("reshape", shape), ("permute", order)))
            found += [view_of(y, indexed(tuple(y.shape), i)) for i in range(stop - start)]
        return found


def _part(array: Any, rows: slice) -> Any:
    is_whole = rows.stop - rows.start == array.shape[0]
    return array if is_whole else view_of(array, indexed(tuple(array.shape), rows))
