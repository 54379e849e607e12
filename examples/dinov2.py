"""DINOv2, a vision transformer. Its config and weights are those of the `transformers` library."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

import anydnn as dnn
from anydnn import nn

Config = Mapping[str, Any]

# A config that says otherwise is for a variant that this file does not compute.
USUAL = {"model_type": "dinov2", "hidden_act": "gelu", "qkv_bias": True, "use_swiglu_ffn": False}


class Embeddings(nn.Layer):
    def __init__(self, width: int, patch: int, side: int) -> None:
        self.cls_token = np.zeros((1, 1, width), np.float32)
        self.position_embeddings = np.zeros((1, 1 + side**2, width), np.float32)
        self.patch_embeddings = {"projection": nn.Conv(3, width, (patch, patch), stride=patch)}

    def forward(self, images: Any) -> Any:
        x = self.patch_embeddings["projection"](images).transpose(0, 2, 3, 1)
        (batch, *grid, width), positions = x.shape, self.position_embeddings
        side = math.isqrt(positions.shape[1] - 1)
        square = positions[:, 1:].reshape(1, side, side, width)
        x = x + dnn.resize(square, grid, mode="cubic", layout="channels_last")
        first = dnn.broadcast_to(self.cls_token + positions[:, :1], (batch, 1, width))
        return dnn.concat([first, x.reshape(batch, -1, width)], axis=1)


class Attention(nn.Layer):
    def __init__(self, width: int, heads: int) -> None:
        self.heads = heads
        self.attention = {name: nn.Dense(width, width) for name in ("query", "key", "value")}
        self.output = {"dense": nn.Dense(width, width)}

    def forward(self, x: Any) -> Any:
        split = *x.shape[:2], self.heads, -1
        q, k, v = (f(x).reshape(split).transpose(0, 2, 1, 3) for f in self.attention.values())
        return self.output["dense"](dnn.attention(q, k, v).transpose(0, 2, 1, 3).reshape(x.shape))


class LayerScale(nn.Layer):
    def __init__(self, width: int) -> None:
        self.lambda1 = np.ones(width, np.float32)

    def forward(self, x: Any) -> Any:
        return x * self.lambda1


class Block(nn.Layer):
    def __init__(self, config: Config, rng: dnn.Generator) -> None:
        width, eps = config["hidden_size"], config["layer_norm_eps"]
        hidden = int(width * config["mlp_ratio"])
        self.norm1, self.norm2 = nn.LayerNorm(width, eps=eps), nn.LayerNorm(width, eps=eps)
        self.attention = Attention(width, config["num_attention_heads"])
        self.mlp = nn.Sequential(
            fc1=nn.Dense(width, hidden, activation="gelu"), fc2=nn.Dense(hidden, width)
        )
        self.layer_scale1, self.layer_scale2 = LayerScale(width), LayerScale(width)
        self.drop_path = nn.DropPath(config["drop_path_rate"], rng=rng)

    def forward(self, x: Any) -> Any:
        x = x + self.drop_path(self.layer_scale1(self.attention(self.norm1(x))))
        return x + self.drop_path(self.layer_scale2(self.mlp(self.norm2(x))))


class DINOv2(nn.Layer):
    """Maps images, (N, 3, height, width), to features: the class token's, then each patch's."""

    def __init__(self, config: Config, rng: dnn.Generator) -> None:
        width, self.patch = config["hidden_size"], config["patch_size"]
        self.embeddings = Embeddings(width, self.patch, config["image_size"] // self.patch)
        blocks = [Block(config, rng) for _ in range(config["num_hidden_layers"])]
        self.encoder = nn.Sequential(layer=nn.Sequential(*blocks))
        self.layernorm = nn.LayerNorm(width, eps=config["layer_norm_eps"])

    def forward(self, images: Any) -> Any:
        return self.layernorm(self.encoder(self.embeddings(images)))


class Classifier(nn.Layer):
    """Maps images to logits, as ``Dinov2ForImageClassification`` does."""

    def __init__(self, dinov2: DINOv2, classes: int, rng: dnn.Generator) -> None:
        self.dinov2 = dinov2
        self.classifier = nn.Dense(2 * len(dinov2.layernorm.weight), classes, rng=rng)

    def forward(self, images: Any) -> Any:
        x = self.dinov2(images)
        return self.classifier(dnn.concat([x[:, 0], x[:, 1:].mean(1)], axis=1))
