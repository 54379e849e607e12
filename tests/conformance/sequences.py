"""ONNX's operators over sequences, as calls to anydnn."""

from functools import partial

import numpy as np

import anydnn as dnn
from tests.conformance.cases import exclude_if, operator

_GATES = {"tanh": [0], "gru": [1, 0, 2], "lstm": [0, 2, 3, 1]}
"""Where ONNX keeps each of our gates."""


def _weights(cell, w, r, bias):
    def ours(gates):
        return np.concatenate([np.split(gates, len(_GATES[cell]))[i] for i in _GATES[cell]])

    named = {"weight_ih": w, "weight_hh": r}
    if bias is not None:
        named["bias_ih"], named["bias_hh"] = np.split(bias, 2, axis=1)
    tensors = {
        f"{name}_l0{suffix}": ours(gates)
        for name, directions in named.items()
        for suffix, gates in zip(("", "_reverse"), directions, strict=False)
    }
    return dnn.RNNWeights.from_state_dict(cell, tensors)


def _recurrent(
    cell,
    ops,
    x,
    w,
    r,
    bias=None,
    lengths=None,
    h0=None,
    c0=None,
    peepholes=None,
    *,
    hidden_size,
    direction="forward",
    layout=0,
    linear_before_reset=0,
):
    exclude_if(peepholes is not None, "An LSTM has no peepholes")
    if cell == "gru" and not linear_before_reset:
        # One step from a zero state, with no bias on it, is the same in both kinds of GRU.
        is_biased = bias is not None and bias[:, -hidden_size:].any()
        exclude_if(
            x.shape[layout] > 1 or h0 is not None or is_biased,
            "A GRU applies its reset gate after the matrix, as `linear_before_reset=1` does",
        )
    time = partial(np.flip, axis=layout) if direction == "reverse" else np.asarray
    h0, c0 = (None if state is None else state.swapaxes(0, layout) for state in (h0, c0))
    weights = _weights(cell, w, r, bias).to(ops.device)
    y, *states = ops.rnn(time(x), weights, h0, c0, lengths=lengths, batch_first=bool(layout))
    y = time(y).reshape(*y.shape[:2], -1, hidden_size)
    states = [state.swapaxes(0, layout) for state in states if state is not None]
    return [y if layout else y.swapaxes(1, 2), *states]


for _name, _cell in {"RNN": "tanh", "GRU": "gru", "LSTM": "lstm"}.items():
    operator(_name, "rnn")(partial(_recurrent, _cell))


@operator("Attention", "attention")
def _attention(
    ops,
    q,
    k,
    v,
    mask=None,
    past_k=None,
    past_v=None,
    key_counts=None,
    *,
    is_causal=0,
    scale=None,
    q_num_heads=None,
    kv_num_heads=None,
    softcap=0,
    left_window_size=-1,
    right_window_size=-1,
    qk_matmul_output_mode=0,
    softmax_precision=None,
):
    exclude_if(softcap, "`attention` has no soft cap")
    is_causal = is_causal or right_window_size == 0
    has_window = max(left_window_size, right_window_size) >= 0
    exclude_if(has_window and not is_causal, "`window` is for causal attention")
    is_flat = q.ndim == 3
    if is_flat:
        heads = (q, q_num_heads), (k, kv_num_heads), (v, kv_num_heads)
        q, k, v = (a.reshape(*a.shape[:2], count, -1).swapaxes(1, 2) for a, count in heads)
    causal = bool(is_causal) and (True if past_k is None and key_counts is None else "end")
    if past_k is not None:
        if is_causal:  # ONNX puts the first query just after the past keys
            exclude_if(q.shape[2] > k.shape[2], "`causal` puts no query after the last key")
            key_counts = np.full(len(q), past_k.shape[2] + q.shape[2])
        k, v = ops.concat([past_k, k], axis=2), ops.concat([past_v, v], axis=2)
    keys = k.shape[2] if mask is None else mask.shape[-1]  # a short mask hides the other keys
    window = left_window_size + 1 or None
    keywords = {"mask": mask, "causal": causal, "lengths": key_counts, "window": window}
    y = ops.attention(q, k[:, :, :keys], v[:, :, :keys], scale=scale, **keywords)
    if is_flat:
        y = y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1)
    return [y, k, v, "`attention` never holds the scores"]
