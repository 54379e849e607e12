"""One token of GPT-2 in PyTorch, from a cache of fixed size. Ours is in examples/gpt2.py."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

SMALL = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "layer_norm_epsilon": 1e-5,
}


class TorchBlock(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)
        self.attn = nn.ModuleDict(
            {"c_attn": nn.Linear(width, 3 * width), "c_proj": nn.Linear(width, width)}
        )
        self.mlp = nn.ModuleDict(
            {"c_fc": nn.Linear(width, 4 * width), "c_proj": nn.Linear(4 * width, width)}
        )

    def forward(self, x: Tensor, cache: Tensor, position: Tensor, mask: Tensor) -> Tensor:
        qkv = self.attn.c_attn(self.ln_1(x))
        qkv = qkv.reshape(*x.shape[:2], 3, cache.shape[2], -1).permute(2, 0, 3, 1, 4)
        cache.index_copy_(3, position, qkv[1:])
        y = functional.scaled_dot_product_attention(qkv[0], cache[0], cache[1], mask)
        x = x + self.attn.c_proj(y.transpose(1, 2).reshape(x.shape))
        return x + self.mlp.c_proj(functional.gelu(self.mlp.c_fc(self.ln_2(x)), approximate="tanh"))


class TorchGPT2(nn.Module):
    """A mask hides the empty part of the cache, so that one CUDA graph serves every position."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        width, eps = config["n_embd"], config["layer_norm_epsilon"]
        self.wte = nn.Embedding(config["vocab_size"], width)
        self.wpe = nn.Embedding(config["n_positions"], width)
        self.h = nn.ModuleList(TorchBlock(width, eps) for _ in range(config["n_layer"]))
        self.ln_f = nn.LayerNorm(width, eps)
        for table in self.wte, self.wpe:  # as large ones would drown what the blocks add
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, token: Tensor, position: Tensor, caches: Sequence[Tensor]) -> Tensor:
        x = self.wte(token) + self.wpe(position)
        places = torch.arange(caches[0].shape[3], device=x.device).view(1, 1, 1, -1)
        mask = torch.where(places <= position, 0, -torch.inf).to(x.dtype)
        for block, cache in zip(self.h, caches, strict=True):
            x = block(x, cache, position, mask)
        return functional.linear(self.ln_f(x[:, -1]), self.wte.weight)
