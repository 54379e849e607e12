"""ResNets with the names of timm and torchvision, so that their checkpoints load as they are."""

from collections.abc import Mapping

import anydnn as dnn
from anydnn import nn

Shapes = Mapping[str, tuple[int, ...]]


class NotAResNetError(ValueError):
    """The shapes describe some other network."""


def resnet50() -> nn.Sequential:
    """A ResNet-50 for 1000 classes, with random weights."""
    shapes: dict[str, tuple[int, ...]] = {"conv1.weight": (64, 3, 7, 7), "fc.weight": (1000, 2048)}
    channels = 64
    for stage, (width, depth) in enumerate([(64, 3), (128, 4), (256, 6), (512, 3)], 1):
        shapes[f"layer{stage}.0.downsample.0.weight"] = (4 * width, channels, 1, 1)
        for index in range(depth):
            shapes[f"layer{stage}.{index}.conv1.weight"] = (width, channels, 1, 1)
            shapes[f"layer{stage}.{index}.conv2.weight"] = (width, width, 3, 3)
            shapes[f"layer{stage}.{index}.conv3.weight"] = (4 * width, width, 1, 1)
            channels = 4 * width
    return resnet(shapes)


def resnet(shapes: Shapes) -> nn.Sequential:
    """The network whose filters and last layer have these shapes, by name, with random weights.

    It maps images, (N, 3, height, width), to logits. Any depth and width will do, and groups too.
    """
    rng = dnn.Generator(0)

    def shape(name: str, rank: int) -> tuple[int, ...]:
        if len(shapes.get(name, ())) != rank:
            raise NotAResNetError(f"not a ResNet: it has no {rank}-D tensor named {name}")
        return shapes[name]

    def conv(name: str, channels: int, stride: int) -> nn.Conv:
        filters, per_group, *kernel = shape(f"{name}.weight", 4)
        if not per_group or channels % per_group:
            raise NotAResNetError(f"not a ResNet: {name} does not take {channels} channels")
        geometry = {"stride": stride, "padding": kernel[0] // 2, "groups": channels // per_group}
        return nn.Conv(channels, filters, kernel, bias=False, rng=rng, **geometry)

    def block(name: str, inputs: int, stride: int) -> tuple[nn.Residual, int]:
        # The stride belongs to the first 3x3 convolution, which a bottleneck has second.
        strides = (1, stride, 1) if f"{name}.conv3.weight" in shapes else (stride, 1)
        body: dict[str, nn.Layer] = {}
        channels, shortcut = inputs, None
        for i, step in enumerate(strides, 1):
            body[f"conv{i}"] = layer = conv(f"{name}.conv{i}", channels, step)
            channels = len(layer.weight)
            body[f"bn{i}"] = nn.BatchNorm(channels, activation="relu" if i < len(strides) else None)
        if f"{name}.downsample.0.weight" in shapes:
            layer = conv(f"{name}.downsample.0", inputs, stride)
            shortcut = nn.Sequential(layer, nn.BatchNorm(channels))
        return nn.Residual(nn.Sequential(**body), activation="relu", downsample=shortcut), channels

    stem = conv("conv1", 3, stride=2)
    channels = len(stem.weight)
    layers: dict[str, nn.Layer] = {
        "conv1": stem,
        "bn1": nn.BatchNorm(channels, activation="relu"),
        "maxpool": nn.MaxPool(3, stride=2, padding=1),
    }
    for stage in ("layer1", "layer2", "layer3", "layer4"):
        blocks: list[nn.Layer] = []
        while not blocks or f"{stage}.{len(blocks)}.conv1.weight" in shapes:
            stride = 1 if blocks or stage == "layer1" else 2
            residual, channels = block(f"{stage}.{len(blocks)}", channels, stride)
            blocks.append(residual)
        layers[stage] = nn.Sequential(*blocks)
    head = nn.Dense(channels, shape("fc.weight", 2)[0], rng=rng)
    return nn.Sequential(**layers, avgpool=nn.GlobalAvgPool(), fc=head)
