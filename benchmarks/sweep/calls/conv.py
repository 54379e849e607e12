"""Convolutions of every kind."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from benchmarks.sweep.case import Case, Operand, Shape
from benchmarks.sweep.draw import Draw


class Layer(NamedTuple):
    model: str
    inputs: int
    outputs: int
    sides: Shape
    kernel: int | Shape
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    activation: str | None = None
    padding_mode: str = "zeros"


def _depthwise(model: str, channels: int, sides: Shape, kernel: int, **more: object) -> Layer:
    return Layer(model, channels, channels, sides, kernel, groups=channels, **more)


_IMAGES = [
    Layer("ResNet", 64, 64, (56, 56), 3, activation="relu"),
    Layer("ResNet", 128, 128, (56, 56), 3, stride=2, activation="relu"),
    Layer("ResNet", 256, 256, (14, 14), 3, activation="relu"),
    Layer("ResNet", 512, 512, (7, 7), 3, activation="relu"),
    Layer("EfficientNetV2", 48, 192, (56, 56), 3, activation="swish"),
    Layer("ConvNeXt", 96, 192, (56, 56), 2, stride=2),
    Layer("U-Net", 128, 64, (256, 256), 3, activation="relu"),
    Layer("U-Net", 1024, 512, (32, 32), 3, activation="relu"),
    Layer("diffusion U-Net", 320, 320, (64, 64), 3),
    Layer("diffusion U-Net", 320, 4, (64, 64), 3),
    Layer("DeepLab", 2048, 256, (33, 33), 3, dilation=12, activation="relu"),
    Layer("Inception", 160, 192, (17, 17), (1, 7), activation="relu"),
    Layer("AlexNet", 64, 192, (27, 27), 5, activation="relu"),
    Layer("CycleGAN", 256, 256, (64, 64), 3, padding_mode="reflect"),
]
_POINTWISE = [
    Layer("ResNet", 64, 256, (56, 56), 1, activation="relu"),
    Layer("ResNet", 1024, 256, (14, 14), 1, activation="relu"),
    Layer("ResNet", 512, 1024, (28, 28), 1, stride=2),
    Layer("MobileNetV2", 16, 96, (112, 112), 1, activation="clipped_relu"),
    Layer("MobileNetV2", 144, 24, (56, 56), 1),
    Layer("MobileNetV3", 112, 672, (14, 14), 1, activation="hardswish"),
    Layer("EfficientNet", 40, 240, (28, 28), 1, activation="swish"),
    Layer("EfficientNet", 672, 28, (1, 1), 1, activation="swish"),
    Layer("U-Net", 64, 2, (256, 256), 1),
    Layer("YOLO", 256, 255, (40, 40), 1),
]
_VOLUMES = [
    Layer("3-D U-Net", 32, 32, (96, 96, 96), 3, activation="leaky_relu"),
    Layer("3-D U-Net", 64, 128, (48, 48, 48), 3, stride=2),
    Layer("3-D U-Net", 256, 256, (12, 12, 12), 3, activation="leaky_relu"),
    Layer("3-D U-Net", 32, 3, (96, 96, 96), 1),
    Layer("V-Net", 32, 32, (32, 64, 64), 5),
    Layer("R(2+1)D", 64, 144, (16, 56, 56), (1, 3, 3), activation="relu"),
    Layer("R(2+1)D", 144, 64, (16, 56, 56), (3, 1, 1)),
]
_AUDIO = [
    Layer("Whisper", 80, 512, (3000,), 3, activation="gelu"),
    Layer("Whisper", 768, 768, (3000,), 3, stride=2, activation="gelu"),
    Layer("wav2vec 2", 512, 512, (16000,), 3, stride=2, activation="gelu"),
    Layer("HiFi-GAN", 128, 128, (8192,), 11, dilation=5, activation="leaky_relu"),
    Layer("HiFi-GAN", 32, 1, (32768,), 7, activation="tanh"),
    Layer("WaveNet", 64, 128, (16000,), 3, dilation=256),
    Layer("Demucs", 48, 96, (40000,), 8, stride=4, activation="relu"),
    Layer("EnCodec", 256, 512, (600,), 16, stride=8),
]
_FIRST = [
    Layer("ResNet", 3, 64, (224, 224), 7, stride=2, activation="relu"),
    Layer("MobileNetV2", 3, 32, (224, 224), 3, stride=2, activation="clipped_relu"),
    Layer("ConvNeXt", 3, 96, (224, 224), 4, stride=4),
    Layer("ViT", 3, 768, (224, 224), 16, stride=16),
    Layer("DINOv2", 3, 1024, (518, 518), 14, stride=14),
    Layer("U-Net", 1, 64, (256, 256), 3, activation="relu"),
    Layer("3-D U-Net", 4, 32, (96, 96, 96), 3),
    Layer("diffusion U-Net", 4, 320, (64, 64), 3),
    Layer("wav2vec 2", 1, 512, (80000,), 10, stride=5),
    Layer("STFT", 1, 514, (160000,), 512, stride=160),
]
_DEPTHWISE = [
    _depthwise("MobileNetV2", 32, (112, 112), 3, activation="clipped_relu"),
    _depthwise("MobileNetV2", 144, (56, 56), 3, stride=2, activation="clipped_relu"),
    _depthwise("MobileNetV2", 960, (7, 7), 3, activation="clipped_relu"),
    _depthwise("EfficientNet", 240, (28, 28), 5, activation="swish"),
    _depthwise("EfficientNet", 672, (14, 14), 5, stride=2, activation="swish"),
    _depthwise("ConvNeXt", 96, (56, 56), 7),
    _depthwise("ConvNeXt", 384, (14, 14), 7),
    _depthwise("RepLKNet", 128, (56, 56), 31),
    _depthwise("DeepLab", 728, (33, 33), 3, dilation=2),
    _depthwise("Conformer", 512, (400,), 31),
    _depthwise("Conv-TasNet", 512, (3200,), 3, dilation=64),
    _depthwise("X3D", 108, (16, 28, 28), 3),
]
_GROUPED = [
    Layer("ResNeXt", 128, 128, (56, 56), 3, groups=32, activation="relu"),
    Layer("ResNeXt", 512, 512, (28, 28), 3, stride=2, groups=32, activation="relu"),
    Layer("RegNet", 208, 208, (14, 14), 3, groups=26, activation="relu"),
    Layer("RegNet", 432, 432, (14, 14), 3, groups=9, activation="relu"),
    Layer("ShuffleNet", 240, 60, (28, 28), 1, groups=3, activation="relu"),
    Layer("wav2vec 2", 768, 768, (500,), 128, groups=16, activation="gelu"),
    Layer("MelGAN", 64, 256, (4096,), 41, stride=4, groups=16, activation="leaky_relu"),
]
_FILTERS = [
    Layer("image gradient", 1, 2, (1024, 1024), 3),
    Layer("SSIM", 3, 3, (512, 512), 11, groups=3),
    Layer("blur", 1, 1, (1024, 1024), (1, 25), padding_mode="reflect"),
    Layer("deconvolution", 1, 1, (512, 512), 15),
    Layer("stencil", 1, 1, (128, 128, 128), 3, padding_mode="circular"),
    Layer("FIR filter", 1, 1, (480000,), 127),
]
_TRANSPOSED = [
    Layer("U-Net", 128, 64, (128, 128), 2, stride=2),
    Layer("U-Net", 1024, 512, (16, 16), 2, stride=2),
    Layer("3-D U-Net", 64, 32, (48, 48, 48), 2, stride=2),
    Layer("DCGAN", 256, 128, (16, 16), 4, stride=2, activation="relu"),
    Layer("DCGAN", 64, 3, (32, 32), 4, stride=2, activation="tanh"),
    Layer("CycleGAN", 256, 128, (64, 64), 3, stride=2, activation="relu"),
    Layer("FCN", 21, 21, (64, 64), 16, stride=8),
    Layer("HiFi-GAN", 512, 256, (128,), 16, stride=8),
    Layer("Demucs", 96, 48, (10000,), 8, stride=4, activation="relu"),
]


def _conv(op: str, layers: Sequence[Layer], draw: Draw) -> Case:
    """Half are bare, as before a norm. The others have a bias and the model's activation."""
    layer = draw.deal(layers)
    c, k, groups, rank = layer.inputs, layer.outputs, layer.groups, len(layer.sides)
    if groups == c > 1:
        c = k = groups = draw.width(c)
    elif groups == 1:
        c, k = draw.width(c), draw.width(k)
    kernel = (layer.kernel,) * rank if isinstance(layer.kernel, int) else layer.kernel
    reach = [(size - 1) * layer.dilation + 1 for size in kernel]
    is_transposed = op == "conv_transpose"
    growth = layer.stride ** (rank if is_transposed else -rank)
    terms = c // groups * math.prod(kernel)
    batch, *sides = draw.positions(
        layer.sides, max(c, k * growth), k * terms * min(growth, 1), least=max(*reach, 4)
    )
    order = draw.order(rank + 2)
    w = (c, k // groups) if is_transposed else (k, c // groups)
    operands = {
        "x": Operand((batch, c, *sides), order=order),
        "w": Operand((*w, *kernel), scale=(terms / max(growth, 1)) ** -0.5, order=order),
    }
    keywords = {"padding": tuple(max(n - layer.stride + 1, 0) // 2 for n in reach)}
    for name in ("stride", "dilation", "groups", "padding_mode"):
        value = groups if name == "groups" else getattr(layer, name)
        if value != Layer._field_defaults[name]:
            keywords[name] = value
    if draw.chance(0.5):
        operands["bias"], keywords["activation"] = Operand((k,)), layer.activation
        if layer.model == "ResNet" and layer.stride == 1 and k >= c:
            operands["residual"] = Operand((batch, k, *sides), order=order)
    return draw.case(layer.model, op, operands, **keywords)


FAMILIES = {
    "conv-2d": (partial(_conv, "conv", _IMAGES), 24),
    "conv-1x1": (partial(_conv, "conv", _POINTWISE), 14),
    "conv-3d": (partial(_conv, "conv", _VOLUMES), 8),
    "conv-1d": (partial(_conv, "conv", _AUDIO), 10),
    "first-layer": (partial(_conv, "conv", _FIRST), 12),
    "depthwise": (partial(_conv, "conv", _DEPTHWISE), 18),
    "grouped": (partial(_conv, "conv", _GROUPED), 8),
    "filter": (partial(_conv, "conv", _FILTERS), 6),
    "transposed": (partial(_conv, "conv_transpose", _TRANSPOSED), 12),
}
