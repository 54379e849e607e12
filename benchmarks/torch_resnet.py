"""ResNet-50 in plain PyTorch: the peer and the reference of the whole-model rows."""

import copy
from collections import OrderedDict
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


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


def resnet50(device: str) -> nn.Module:
    """Float32 and channels-last, with random weights and the running statistics that they give."""
    torch.manual_seed(0)
    layers = OrderedDict(conv1=_conv(3, 64, 7, 2), bn1=nn.BatchNorm2d(64))
    layers.update(relu=nn.ReLU(inplace=True), maxpool=nn.MaxPool2d(3, 2, 1))
    inputs = 64
    for stage, (width, depth) in enumerate([(64, 3), (128, 4), (256, 6), (512, 3)], 1):
        first = _Bottleneck(inputs, width, 1 if stage == 1 else 2)
        inputs = 4 * width
        rest = [_Bottleneck(inputs, width, 1) for _ in range(depth - 1)]
        layers[f"layer{stage}"] = nn.Sequential(first, *rest)
    layers.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(inputs, 1000))
    model = nn.Sequential(layers).to(device, memory_format=torch.channels_last)

    for name, norm in model.named_modules():
        if isinstance(norm, nn.BatchNorm2d):
            # At full scale, random blocks amplify rounding until no two implementations agree.
            scale = 0.1 if name.endswith("bn3") else 1
            nn.init.uniform_(norm.weight, 0.5 * scale, 1.5 * scale)
            nn.init.normal_(norm.bias, std=0.2 * scale)
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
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
