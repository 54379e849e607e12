"""Scaled dot-product attention."""

from typing import Any, Literal

import numpy as np

from anydnn.arrays.dtypes import INT64
from anydnn.arrays.host import HostData, LiveData
from anydnn.graph.op import Arguments, op
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.arguments import A
from anydnn.ops.random import Rng, key
from anydnn.problems import checks, indices
from anydnn.problems.attention import (
    Attention,
    check_operands,
    parse_causal,
    parse_mask,
    per_query,
)
from anydnn.problems.dropout import Rate
from anydnn.problems.elementwise import Copy
from anydnn.problems.problem import Tensor

_SPREAD = 0x9E3779B97F4A7C15  # odd, so no two counts give one seed


def _prepare(arguments: Arguments) -> dict[str, HostData | None]:
    rate = arguments["dropout"]
    if arguments["rng"] is None and type(rate) is float and not rate:  # as in most calls
        return {}
    data = key(arguments["rng"])
    if not Rate.parse("dropout", rate):
        return {"rng": None}
    if not isinstance(data, LiveData):
        return {"rng": data}

    def draw() -> tuple[int, int]:
        """The count goes into the seed. Saved generators resume their masks by this rule."""
        seed, count = np.asarray(data.draw()).tolist()
        return (seed + count * _SPREAD) % 2**64, 0

    return {"rng": LiveData(draw, 2, data.values.dtype)}


def _check_lengths(t: Trace, lengths: Tensor, k: Tensor) -> None:
    batch, _, keys, _ = k.shape
    indices.integral("lengths", lengths)
    checks.shaped("lengths", lengths, (batch,), "one for each item of the batch")

    def check(values: np.ndarray, keys: int = keys) -> None:
        indices.within("lengths", values, keys + 1, f"that is from 0 to the {keys} keys")

    t.check(lengths, check)


def _for_engines(
    t: Trace, lengths: Tensor | None, rng: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    if lengths and lengths.dtype not in (np.int32, np.int64):
        t.assist(Copy(lengths, lengths := lengths.like(dtype=INT64)))
    return lengths and t.on_device(lengths), rng and t.on_device(rng)


@op(prepare=_prepare, from_host=("lengths",), grows=Attention.growing)
def _attention(
    t: Trace,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    lengths: Tensor | None,
    rng: Tensor | None,
    *,
    causal: Any,
    window: Any,
    scale: Any,
    dropout: Any,
) -> Rule:
    check_operands(q, k, v)
    mask = mask and parse_mask(mask, q, k)
    scale = q.shape[3] ** -0.5 if scale is None else checks.number("scale", scale)
    causal, window = parse_causal(causal, window, q.shape[2], k.shape[2])
    parameters = scale, causal, window, Rate.parse("dropout", dropout)
    if lengths:
        _check_lengths(t, lengths, k)
    y = t.result((*q.shape[:3], v.shape[3]), q.dtype, q.order)
    statistics = t.keep(per_query(q)) if t.wants() else None
    operands = q, k, v, mask, *_for_engines(t, lengths, rng), y, statistics
    forward, family = t.emit_forward(Attention(*operands, *parameters))

    def rule(t: Trace, dy: Tensor) -> None:
        gradients = {name: t.gradient(name) for name in ("q", "k", "v", "mask") if t.wants(name)}
        gradients = {name: d.unsqueeze(0, 4 - d.ndim) for name, d in gradients.items()}
        t.emit(forward.backward(dy, *_for_engines(t, lengths, rng), gradients), family)

    return rule


@_attention.public
def attention(
    q: A,
    k: A,
    v: A,
    *,
    mask: A | None = None,
    causal: bool | Literal["end"] = False,
    lengths: object = None,
    window: int | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    rng: Rng = None,
    out: A | None = None,
) -> A:
    """``dropout(softmax(scale * q @ k.T + mask)) @ v`` for each head, of shape (B, H, L, E).

    The scores are never held whole, so memory grows with the length and not with its square.
    A query that may see no key gives zeros. A key is seen only if `mask`, `causal`, `lengths` and
    `window` all allow it. The last three also save the work on the keys that they hide.

    Parameters
    ----------
    q : array (B, H, L, D)
        The result has its memory order, so a transposed (B, L, H, D) array needs no copy.
    k : array (B, H / G, S, D)
    v : array (B, H / G, S, E)
        Each G neighbouring heads of `q` share one head of `k` and `v`.
    mask : array that broadcasts to (B, H, L, S), optional
        If boolean, True where a query may see a key. If float32, or of `q`'s dtype, it is added to
        the scores. Only differences within a row count, so a row that holds nothing but -1e9
        hides nothing. Unless the mask is learnt, pass ``wrt=("q", "k", "v")`` to `vjp`, which
        saves the work on its gradient.
    causal : bool or "end"
        A query sees no key after its own place. True lines the first query up with the first key,
        and is an error for one query over several keys. "end" lines the last query up with the
        last valid key, as decoding from a cache needs.
    lengths : list or integer array, shape (B,), optional
        How many keys of each item are valid, from 0 to S. Later keys and values reach no result,
        even as NaN, and their gradients are 0. On the host, or on the device of `q`. Queries are
        not counted: each one gets a result, and passes its gradient on.
    window : int, optional
        A causal query sees only its last `window` keys, its own among them.
    scale : float, optional
        By default ``1 / sqrt(D)``.
    dropout : float, from 0 to 1
    rng : int or Generator, optional
        As for `dropout`, but a seed repeats its mask only on the same engine.
    out : array, optional

    Examples
    --------
    >>> q = k = np.zeros((1, 1, 3, 4))
    >>> v = np.array([2.0, 4.0, 9.0]).reshape(1, 1, 3, 1)
    >>> dnn.attention(q, k, v, causal=True).ravel()
    array([2., 3., 5.])
    >>> dnn.attention(q, k, v, causal=True, window=2).ravel()
    array([2. , 3. , 6.5])

    The newest token, over a cache that has two of its three places filled:

    >>> dnn.attention(q[:, :, :1], k, v, causal="end", lengths=[2]).ravel()
    array([3.])
    """
