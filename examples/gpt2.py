"""GPT-2, which reads new tokens and keeps the keys and values of earlier ones in caches."""

from collections.abc import Mapping, Sequence
from typing import Any

import anydnn as dnn
from anydnn import nn


class Block(nn.Layer):
    def __init__(self, width: int, hidden: int, eps: float) -> None:
        self.ln_1, self.ln_2 = nn.LayerNorm(width, eps=eps), nn.LayerNorm(width, eps=eps)
        self.attn = {"c_attn": nn.Dense(width, 3 * width), "c_proj": nn.Dense(width, width)}
        self.mlp = nn.Sequential(
            c_fc=nn.Dense(width, hidden),
            act=nn.Activation("gelu_tanh"),
            c_proj=nn.Dense(hidden, width),
        )

    def forward(self, x: Any, cache: Any, positions: Any, lengths: Any) -> Any:
        """`cache` has the keys and the values: (2, batch, heads, capacity, head width)."""
        qkv = self.attn["c_attn"](self.ln_1(x))
        qkv = qkv.reshape(*x.shape[:2], 3, cache.shape[2], -1).transpose(2, 0, 3, 1, 4)
        dnn.put(cache, positions, qkv[1:], axis=3)
        y = dnn.attention(qkv[0], cache[0], cache[1], causal="end", lengths=lengths)
        x = x + self.attn["c_proj"](y.transpose(0, 2, 1, 3).reshape(x.shape))
        return x + self.mlp(self.ln_2(x))


class GPT2(nn.Layer):
    """The config and the names of the weights are those of the `transformers` library."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        width, eps = config["n_embd"], config["layer_norm_epsilon"]
        self.heads = config["n_head"]
        self.wte = nn.Embedding(config["vocab_size"], width)
        self.wpe = nn.Embedding(config["n_positions"], width)
        hidden = config.get("n_inner") or 4 * width
        self.h = [Block(width, hidden, eps) for _ in range(config["n_layer"])]
        self.ln_f = nn.LayerNorm(width, eps=eps)

    def forward(self, tokens: Any, positions: Any, caches: Sequence[Any]) -> Any:
        """The logits of the token after `tokens`. The call's `lengths` counts these tokens too."""
        x = self.wte(tokens) + self.wpe(positions)
        for block, cache in zip(self.h, caches, strict=True):
            x = block(x, cache, positions)
        return dnn.dense(self.ln_f(x[:, -1]), self.wte.weight)
