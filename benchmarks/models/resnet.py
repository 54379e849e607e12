"""ResNet-18 and ResNet-50 in PyTorch. Ours are in examples/resnet.py."""

import copy
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from benchmarks.accuracy import plain_float32


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


class _Basic(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        stride = width // inputs
        self.conv1, self.bn1 = _conv(inputs, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _conv(width, width, 3), nn.BatchNorm2d(width)
        shortcut = _conv(inputs, width, 1, stride), nn.BatchNorm2d(width)
        self.downsample = nn.Sequential(*shortcut if stride > 1 else ())

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        return self.bn2(self.conv2(y)).add_(self.downsample(x)).relu_()


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        outputs = 4 * width
        self.conv1, self.bn1 = _conv(inputs, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _conv(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = _conv(width, outputs, 1), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if inputs != outputs:
            self.downsample.extend([_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y)).relu_()
        return self.bn3(self.conv3(y)).add_(self.downsample(x)).relu_()


def _network(stages: Iterable[nn.Module], features: int) -> nn.Module:
    """Channels-last, with torchvision's names."""
    layers = OrderedDict(conv1=_conv(3, 64, 7, 2), bn1=nn.BatchNorm2d(64))
    layers.update(relu=nn.ReLU(inplace=True), maxpool=nn.MaxPool2d(3, 2, 1))
    layers.update({f"layer{number}": stage for number, stage in enumerate(stages, 1)})
    layers.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
    layers.update(fc=nn.Linear(features, 1000))
    return nn.Sequential(layers).to(memory_format=torch.channels_last)


def _bottlenecks() -> Iterator[nn.Module]:
    inputs = 64
    for width, depth, stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
        first, inputs = _Bottleneck(inputs, width, stride), 4 * width
        yield nn.Sequential(first, *(_Bottleneck(inputs, width, 1) for _ in range(depth - 1)))


def resnet18() -> nn.Module:
    """With PyTorch's initial weights and statistics."""
    torch.manual_seed(0)
    sizes = pairwise([64, 64, 128, 256, 512])
    return _network((nn.Sequential(_Basic(n, m), _Basic(m, m)) for n, m in sizes), 512)


def resnet50(device: str) -> nn.Module:
    """With random weights, and the running statistics that they give."""
    torch.manual_seed(0)
    model = _network(_bottlenecks(), 2048).to(device)

    for name, norm in model.named_modules():
        if isinstance(norm, nn.BatchNorm2d):
            # At full scale, random blocks amplify rounding until no two implementations agree.
            scale = 0.1 if name.endswith("bn3") else 1
            nn.init.uniform_(norm.weight, 0.5 * scale, 1.5 * scale)
            nn.init.normal_(norm.bias, std=0.2 * scale)
    with plain_float32():
        torch.optim.swa_utils.update_bn([torch.randn(4, 3, 224, 224, device=device)], model)
    return model


def folded(model: nn.Module) -> nn.Module:
    """A copy for inference, with each batch norm folded into the convolution before it."""
    model = copy.deepcopy(model).eval().requires_grad_(False)
    for parent in list(model.modules()):
        children = list(parent.named_children())
        for (first, conv), (second, norm) in pairwise(children):
            if isinstance(norm, nn.BatchNorm2d):
                setattr(parent, first, fuse_conv_bn_eval(conv, norm))
                setattr(parent, second, nn.Identity())
    return model
