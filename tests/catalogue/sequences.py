"""The records of the ops on sequences and labels."""

import ml_dtypes
import numpy as np

import anydnn as dnn
from tests.catalogue.operands import HEADS, ROWS
from tests.catalogue.record import Peer, call, record

_REDUCTIONS = ("mean", "sum", "none")
LSTM = dnn.RNNWeights("lstm", 2, 3)


def _lengths(d, values):
    return values.tolist() if d.flag() else values


def _labels(like, *values):
    import torch

    return torch.tensor(values, device=like.device)


def _lstm(torch, x, flat, h, c):
    parts = flat.split([24, 36, 12, 12])
    weights = [parts[0].view(12, 2), parts[1].view(12, 3), *parts[2:]]
    return torch.lstm(x, (h, c), weights, True, 1, 0.0, True, False, False)


def _small_weights(a, cell):
    weights = dnn.RNNWeights(cell, 16, 16)
    return weights.with_flat(a.array(weights.flat.size))


def _odd_rnns(a):
    keywords = {"bidirectional": True, "dtype": a.dtype, "device": a.device}
    for cell in "lstm", "gru":
        weights = dnn.RNNWeights(cell, a.c, 13, layers=2, **keywords)
        yield call(a.floats(9, 3, a.c), weights, lengths=[9, 0, 4])
    for hidden, projection in (296, 0), (72, 0), (13, 5):  # the last is for the general kernel
        weights = dnn.RNNWeights("lstm", a.c, hidden, projection=projection, **keywords)
        yield call(a.floats(4, 5, a.c), weights, lengths=[4, 0, 2, 1, 3])
    weights = dnn.RNNWeights("gru", a.c, 200, **keywords)  # both passes run on clusters
    yield call(a.floats(3, 37, a.c), weights)


@record(
    sample=lambda a: call(a.array(8, 2, 16), _small_weights(a, "lstm")),
    scaled=lambda a: {"x": a.steps, "weights": dnn.RNNWeights("lstm", 32, 32)},
    peer=Peer(
        [(3, 2, 2), LSTM.flat.shape, (1, 2, 3), (1, 2, 3)],
        _lstm,
        lambda op, x, flat, h, c: op(x, LSTM.with_flat(flat), h, c),
        autocast="bfloat16",  # PyTorch's LSTM goes by the CPU's model
    ),
    kernels=lambda a: [
        call(a.array(8, 2, 16), _small_weights(a, "gru"), lengths=a.array(2, dtype=np.int32))
    ],
    odd=_odd_rnns,
)
def rnn(d):
    """Nothing can keep a relu inside from its kink, so only float64 is sure of the side."""
    cell = d.one_of("lstm", "lstm", "gru", "tanh", "relu" if d.dtype.itemsize == 8 else "tanh")
    hidden, skips = d.channels(), d.chance(0.1)
    inputs, layers, directions = hidden if skips else d.channels(), d.between(1, 2), d.between(1, 2)
    projection = d.between(0, hidden - 1) if cell == "lstm" and d.chance(0.2) else 0
    weights = dnn.RNNWeights(
        cell,
        inputs,
        hidden,
        layers=layers,
        bidirectional=directions == 2,
        bias=d.chance(0.8),
        projection=projection,
        skip_input=skips,
    )
    flat = d.floats(weights.flat.size, scale=0.5 * max(inputs, hidden) ** -0.5)
    steps, batch, first = d.between(1, 20 if d.is_large else 6), d.batch(), d.flag()
    states = layers * directions, batch
    return {
        "x": d.floats(*((batch, steps) if first else (steps, batch)), inputs),
        "weights": weights.with_flat(flat),
        "h0": d.maybe(d.floats(*states, projection or hidden)),
        "c0": d.maybe(d.floats(*states, hidden)) if cell == "lstm" else None,
        "lengths": d.maybe(_lengths(d, d.integers(steps + 1, batch))),
        "batch_first": first,
        "dropout": d.one_of(0.0, 0.0, 0.3),
        "rng": d.between(0, 99),
    }


def _mask(d, scores):
    """Some rows hide every key: with False, with -inf, or with a huge number that only shifts."""
    shape = [n if d.chance(0.7) else 1 for n in scores][d.one_of(0, 0, 2) :]
    seen = d.values.random(shape) < 0.8
    seen &= d.values.random((*shape[:-1], 1)) < 0.9
    if d.flag():
        return seen
    dtype = d.one_of(d.dtype, np.dtype(np.float32))
    hidden = d.one_of(-np.inf, ml_dtypes.finfo(dtype).min, -1e4)
    return np.where(seen, d.floats(*shape, dtype=dtype), np.array(hidden, dtype))


def _odd_attention(a):
    q, k = a.floats(2, 4, 67, 3 * a.c), a.floats(2, 2, 45, 3 * a.c)
    yield call(q, k, k, mask=a.floats(67, 45), causal=True, dropout=0.1)
    yield call(q, k, k, causal="end", lengths=[45, 0], window=9)
    cache = a.floats(2, 2, 1031, 3 * a.c)
    yield call(a.floats(2, 4, 1, 3 * a.c), cache, cache, mask=a.floats(2, 1, 1, 1031))
    cache = a.floats(3, 2, 1031, 24)
    yield call(a.floats(3, 2, 1, 24), cache, cache, mask=a.floats(1031), lengths=[1031, 0, 77])
    yield call(*[a.floats(1, 1, 67, 264)] * 3, mask=a.floats(67, 1), causal=True, lengths=[50])


@record(
    sample=lambda a: call(a.heads, a.heads, a.heads),
    scaled=lambda a: {
        "q": a.floats(a.batch, 2, 8 * a.length, 16),
        **dict.fromkeys("kv", a.floats(a.batch, 2, 32, 16)),
    },
    peer=Peer(
        [HEADS, HEADS, HEADS, (3, 3)],
        lambda torch, *tensors: torch.nn.functional.scaled_dot_product_attention(*tensors),
        lambda op, q, k, v, mask: op(q, k, v, mask=mask),
    ),
    kernels=lambda a: [
        call(x, x, x, mask=a.array(1, 64)) for x in (a.heads, a.array(1, 2, 64, 264))
    ],
    odd=_odd_attention,
)
def attention(d):
    """Without dropout, whose mask repeats only on one engine."""
    batch, key_heads, shared = d.batch(), d.between(1, 2), d.between(1, 2)
    queries, keys = (d.between(1, 200 if d.is_large else 20) for _ in range(2))
    keys = d.one_of(keys, queries, 64) if d.is_large else keys
    width = d.one_of(d.between(1, 20), d.one_of(8, 32, 64, 128))
    scores = batch, key_heads * shared, queries, keys
    causal = d.one_of(False, False, False, "end", "end" if queries == 1 < keys else True)
    return {
        "q": d.floats(*scores[:3], width),
        "k": d.floats(batch, key_heads, keys, width),
        "v": d.floats(batch, key_heads, keys, d.one_of(width, width, d.channels())),
        "mask": d.maybe(_mask(d, scores)),
        "causal": causal,
        "lengths": _lengths(d, d.integers(keys + 1, batch)) if d.chance(0.4) else None,
        "window": d.maybe(d.between(1, keys)) if causal else None,
        "scale": d.one_of(None, 0.1),
    }


@record(
    sample=lambda a: call(a.integers(8), a.rows),
    scaled=lambda a: {"indices": a.labels, "w": a.floats(50, 256)},
    peer=Peer(
        [ROWS],
        lambda torch, w: torch.nn.functional.embedding(_labels(w, 2, 0, 2), w),
        lambda op, w: op(_labels(w, 2, 0, 2), w),
    ),
    kernels=lambda a: [call(a.integers(5000), a.rows), call(a.integers(200), a.array(1000, 8))],
    odd=lambda a: [
        *(call(a.integers(35, count), a.rows) for count in (7, 4099)),
        call(a.integers(9001, 1031), a.floats(9001, a.c)),
    ],
)
def embedding(d):
    rows = d.between(1, 500 if d.is_large else 9)
    shape = [min(n, 2000) for n in d.shape(0)[:2]]
    return {"indices": d.integers(rows, *shape), "w": d.floats(rows, d.channels())}


def _ctc(op, x):
    return op(x.log_softmax(2), _labels(x, [1, 2], [2, 2]), [4, 3], [2, 1])


@record(
    sample=lambda a: call(a.array(8, 2, 16), a.integers(2, 3), a.integers(2), a.integers(2)),
    scaled=lambda a: {
        "log_probs": a.steps,
        "targets": a.labels[:, :4],
        "input_lengths": np.broadcast_to(a.length, a.batch),
        "target_lengths": np.broadcast_to(4, a.batch),
    },
    peer=Peer([(4, 2, 3)], lambda torch, x: _ctc(torch.nn.functional.ctc_loss, x), _ctc),
    odd=lambda a: [call(a.floats(37, 3, a.c), [[1, 2, 2]] * 3, [37, 5, 2], [3, 0, 3])],
)
def ctc_loss(d):
    steps, batch, classes = d.between(1, 60 if d.is_large else 12), d.batch(), d.between(2, 30)
    longest, blank = d.between(1, steps // 2 + 1), d.one_of(0, classes - 1)
    scores = d.values.standard_normal((steps, batch, classes))
    return {
        "log_probs": (scores - np.log(np.exp(scores).sum(2, keepdims=True))).astype(d.dtype),
        "targets": d.integers(classes - 1, batch, longest) + (blank == 0),
        "input_lengths": _lengths(d, steps - d.integers(steps // 2 + 1, batch)),
        "target_lengths": _lengths(d, d.integers(longest + 1, batch)),
        "blank": blank,
        "reduction": d.one_of(*_REDUCTIONS),
        "zero_infinity": d.flag(),
    }
