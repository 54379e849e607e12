"""Layers, optimizers and checkpoints: enough to train and serve a network with no framework.

Examples
--------
>>> from anydnn import nn
>>> model = nn.Sequential(nn.Dense(2, 8, activation="tanh", rng=0), nn.Dense(8, 2, rng=1))
>>> optimizer = nn.Adam(model, lr=0.1)
>>> x, labels = np.float32([[0, 0], [0, 1], [1, 0], [1, 1]]), np.array([0, 1, 1, 0])
>>> for _ in range(50):
...     logits, backward = dnn.vjp(model, x, training=True, wrt=model.parameters())
...     loss, loss_backward = dnn.vjp(dnn.cross_entropy, logits, labels)
...     optimizer.step(backward(loss_backward()["logits"]))
>>> model(x).argmax(axis=1)
array([0, 1, 1, 0])
"""

from typing import TYPE_CHECKING

from anydnn import lazy
from anydnn.nn.attention import MultiHeadAttention
from anydnn.nn.checkpoint import load, save
from anydnn.nn.containers import Concat, Residual, Sequential
from anydnn.nn.ema import EMA
from anydnn.nn.fusion import fuse
from anydnn.nn.layer import Layer
from anydnn.nn.linear import Conv, ConvTranspose, Dense, Embedding
from anydnn.nn.norm import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from anydnn.nn.optimizers import SGD, Adam, AdamW
from anydnn.nn.parallel import DataParallel
from anydnn.nn.pointwise import Activation, Dropout, DropPath, Identity
from anydnn.nn.recurrent import GRU, LSTM, RNN
from anydnn.nn.shapes import Flatten, Permute, Unflatten
from anydnn.nn.spatial import AdaptiveAvgPool, AvgPool, GlobalAvgPool, MaxPool, Upsample

__all__ = [
    "EMA",
    "GRU",
    "LSTM",
    "RNN",
    "SGD",
    "Activation",
    "Adam",
    "AdamW",
    "AdaptiveAvgPool",
    "AvgPool",
    "BatchNorm",
    "Concat",
    "Conv",
    "ConvTranspose",
    "DataParallel",
    "Dense",
    "DropPath",
    "Dropout",
    "Embedding",
    "Flatten",
    "GlobalAvgPool",
    "GroupNorm",
    "Identity",
    "InstanceNorm",
    "Layer",
    "LayerNorm",
    "MaxPool",
    "MultiHeadAttention",
    "Permute",
    "RMSNorm",
    "Residual",
    "Sequential",
    "Unflatten",
    "Upsample",
    "fuse",
    "load",
    "save",
]

if not TYPE_CHECKING:
    __getattr__ = lazy.absent(
        __name__,
        {
            "Module": "Use Layer",
            "ModuleList ModuleDict": "Use a plain list or dict of layers",
            "Parameter": "Any floating-point array that is an attribute of a layer is one",
            "Linear": "Use Dense",
            "Conv1d Conv2d Conv3d": "Use Conv, with a size for each axis, as in Conv(3, 8, (5, 5))",
            "ConvTranspose1d ConvTranspose2d ConvTranspose3d": "Use ConvTranspose",
            "BatchNorm1d BatchNorm2d BatchNorm3d": "Use BatchNorm",
            "InstanceNorm1d InstanceNorm2d InstanceNorm3d": "Use InstanceNorm",
            "MaxPool1d MaxPool2d MaxPool3d": "Use MaxPool",
            "AvgPool1d AvgPool2d AvgPool3d": "Use AvgPool",
            "AdaptiveAvgPool1d AdaptiveAvgPool2d AdaptiveAvgPool3d": "Use AdaptiveAvgPool",
            "MultiheadAttention": "Use MultiHeadAttention, in which batch_first is True by default",
            "functional": "The ops are in anydnn itself, as anydnn.conv is",
            "utils": "To clip gradients, make the optimizer with clip_norm=",
            "ReLU LeakyReLU ELU GELU SiLU Sigmoid Tanh": "Use Activation, as in Activation('relu')",
            "CrossEntropyLoss": "Use anydnn.cross_entropy",
            "BCEWithLogitsLoss": "Use anydnn.binary_cross_entropy",
            "MSELoss": "Use anydnn.mse_loss",
        },
    )
