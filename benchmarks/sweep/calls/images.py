"""Pooling, resizing, sampling and padding."""

import math
from functools import partial

from benchmarks.sweep.case import Case, Operand, Shape
from benchmarks.sweep.draw import Draw

# The model, channels, sides, and the window, stride and padding.
_MAXIMA = [
    ("ResNet", 64, (112, 112), 3, 2, 1),
    ("U-Net", 64, (256, 256), 2, 2, 0),
    ("3-D U-Net", 32, (96, 96, 96), 2, 2, 0),
    ("Inception", 192, (71, 71), 3, 2, 0),
    ("YOLO", 256, (20, 20), 5, 1, 2),
    ("YOLO", 512, (19, 19), 13, 1, 6),
    ("I3D", 192, (16, 28, 28), 3, 1, 1),
    ("M5", 128, (8000,), 4, 4, 0),
]
_MEANS = [
    ("DenseNet", 128, (56, 56), 2, 2, 0),
    ("Inception", 288, (35, 35), 3, 1, 1),
    ("PoolFormer", 64, (56, 56), 3, 1, 1),
    ("ResNet", 2048, (8, 8), 6, 1, 0),
    ("PSPNet", 512, (60, 60), 10, 10, 0),
    ("3-D DenseNet", 64, (32, 32, 32), 2, 2, 0),
    ("MelGAN", 1, (32768,), 4, 2, 1),
]
# The model, channels, sides, and the sides of the result.
_ADAPTIVE_MAXIMA = [
    ("CBAM", 512, (28, 28), (1, 1)),
    ("spatial pyramid", 256, (13, 13), (4, 4)),
    ("spatial pyramid", 512, (45, 60), (6, 6)),
    ("Libra R-CNN", 256, (100, 168), (50, 84)),
    ("VGG head", 512, (19, 25), (7, 7)),
    ("text CNN", 128, (500,), (8,)),
    ("3-D classifier", 64, (20, 28, 28), (3, 5, 5)),
]
# The model, channels, sides, the mode and the factor.
_RESIZES = [
    ("diffusion U-Net", 640, (32, 32), "nearest", 2),
    ("feature pyramid", 256, (50, 68), "nearest", 2),
    ("3-D U-Net", 64, (48, 48, 48), "nearest", 2),
    ("vocoder", 80, (400,), "nearest", 4),
    ("U-Net", 128, (128, 128), "linear", 2),
    ("DeepLab", 21, (65, 65), "linear", 7.9),
    ("3-D U-Net", 32, (48, 48, 48), "linear", 2),
    ("preprocessing", 3, (480, 640), "linear", 0.47),
    ("depth map", 1, (480, 640), "linear", 0.6),
    ("super-resolution", 3, (128, 128), "cubic", 4),
    ("position embeddings", 384, (37, 37), "cubic", 0.43),
    ("photos", 3, (768, 1024), "antialiased cubic", 0.29),
    ("FID", 3, (512, 512), "antialiased linear", 0.58),
    ("StyleGAN", 3, (1024, 1024), "area", 0.22),
]
# The model, channels, sides, and the side of the result.
_ADAPTIVE_MEANS = [
    ("ResNet", 2048, (7, 7), 1),
    ("VGG", 512, (12, 16), 7),
    ("PSPNet", 2048, (65, 65), 6),
    ("SlowFast", 256, (8, 14, 14), 3),
    ("audio tagger", 128, (1000,), 64),
]
# The model, channels, sides, and the cells along an axis for each point.
_WARPS = [
    ("spatial transformer", 3, (224, 224), 1),
    ("optical flow", 64, (96, 128), 1),
    ("deformable attention", 32, (100, 134), 1),
    ("registration", 1, (256, 256), 1),
    ("glimpses", 3, (512, 512), 12),
    ("keypoint descriptors", 128, (120, 160), 6),
]
# The model, channels, sides, the cells added to each edge, and the mode.
_BORDERS = [
    ("CycleGAN", 256, (64, 64), 1, "reflect"),
    ("MelGAN", 128, (8192,), 9, "reflect"),
    ("EfficientNet", 96, (112, 112), 1, "zeros"),
    ("BiT", 64, (112, 112), 1, "constant"),
    ("WaveNet", 64, (16000,), 128, "zeros"),
    ("weather model", 64, (128, 256), 2, "circular"),
    ("3-D U-Net", 16, (64, 64, 64), 1, "replicate"),
]


def _pool(op: str, layers: list[tuple[str, int, Shape, int, int, int]], draw: Draw) -> Case:
    model, channels, sides, window, stride, padding = draw.deal(layers)
    channels = draw.width(channels)
    batch, *sides = draw.positions(sides, channels, least=max(window, 4))
    x = Operand((batch, channels, *sides), order=draw.order(len(sides) + 2))
    return draw.case(model, op, {"x": x}, window=window, stride=stride, padding=padding)


def _adaptive_max_pool(draw: Draw) -> Case:
    model, channels, sides, size = draw.deal(_ADAPTIVE_MAXIMA)
    x = draw.image(draw.width(channels), sides)
    return draw.case(model, "adaptive_max_pool", {"x": x}, size=size)


def _resize(draw: Draw) -> Case:
    model, channels, sides, mode, factor = draw.deal(_RESIZES)
    x = draw.image(draw.width(channels), sides, factor ** len(sides))
    size = tuple(math.ceil(side * factor) for side in x.shape[2:])
    aligned = draw.chance(0.3) and mode in ("linear", "cubic")
    way = {"mode": mode.removeprefix("antialiased "), "antialias": mode.startswith("antialiased")}
    return draw.case(model, "resize", {"x": x}, size=size, align_corners=aligned, **way)


def _adaptive_avg_pool(draw: Draw) -> Case:
    model, channels, sides, size = draw.deal(_ADAPTIVE_MEANS)
    x = draw.image(draw.width(channels), sides)
    return draw.case(model, "adaptive_avg_pool", {"x": x}, size=size)


def _grid_sample(draw: Draw) -> Case:
    model, channels, sides, apart = draw.deal(_WARPS)
    x = draw.image(channels, sides, len(sides) / channels)
    points = (math.ceil(side / apart) for side in x.shape[2:])
    grid = Operand((x.shape[0], *points, len(sides)), "grid")
    return draw.case(model, "grid_sample", {"x": x, "grid": grid}, align_corners=draw.chance(0.5))


def _pad(draw: Draw) -> Case:
    model, channels, sides, padding, mode = draw.deal(_BORDERS)
    x = draw.image(draw.width(channels), sides)
    value = {"value": -1.0} if mode == "constant" else {}
    return draw.case(model, "pad", {"x": x}, padding=padding, mode=mode, **value)


FAMILIES = {
    "max-pool": (partial(_pool, "max_pool", _MAXIMA), 10),
    "adaptive-max-pool": (_adaptive_max_pool, 7),
    "avg-pool": (partial(_pool, "avg_pool", _MEANS), 8),
    "adaptive-avg-pool": (_adaptive_avg_pool, 5),
    "resize": (_resize, 14),
    "grid-sample": (_grid_sample, 6),
    "pad": (_pad, 6),
}
