"""Train a PyTorch ResNet-50 twice: as it is, and with its norms and its pool swapped for anydnn's.

Batch norm, the shortcut's sum and the ReLU become one call. The parameters, the `state_dict`, the
optimizer and the training loop stay PyTorch's. Both models start from the same weights and take
turns on the same batches, which are stripes at ten angles under noise. On a GPU they run in
bfloat16, channels-last, and from CUDA graphs.

The gain is in GPU time. Where Python sets the pace, as it does with --no-graphs on a fast GPU and a
small batch, and on a CPU, PyTorch's own layers are the faster.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from tqdm import trange

import anydnn.torch as dnn

CLASSES, WARM_UP = 10, 3


class Norm(nn.BatchNorm2d):
    """``relu(norm(x) + residual)``, in PyTorch."""

    def forward(self, x: Tensor, residual: Tensor | None = None, relu: bool = True) -> Tensor:
        y = super().forward(x)
        y = y if residual is None else y.add_(residual)
        return y.relu_() if relu else y


class SwappedNorm(nn.BatchNorm2d):
    def forward(self, x: Tensor, residual: Tensor | None = None, relu: bool = True) -> Tensor:
        if self.training:
            self.num_batches_tracked.add_(1)
        return dnn.batch_norm(
            x,
            self.weight,
            self.bias,
            running_mean=self.running_mean,
            running_var=self.running_var,
            training=self.training,
            momentum=self.momentum,
            eps=self.eps,
            residual=residual,
            activation="relu" if relu else None,
        )


class SwappedPool(nn.MaxPool2d):
    def forward(self, x: Tensor) -> Tensor:
        return dnn.max_pool(x, self.kernel_size, stride=self.stride, padding=self.padding)


def conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, norm: type[nn.Module]) -> None:
        super().__init__()
        self.body = nn.Sequential(conv(inputs, width, 1), norm(width))
        self.body.extend([conv(width, width, 3, stride), norm(width), conv(width, 4 * width, 1)])
        self.norm, self.shortcut = norm(4 * width), None
        nn.init.zeros_(self.norm.weight)
        if inputs != 4 * width:
            self.shortcut, self.shortcut_norm = conv(inputs, 4 * width, 1, stride), norm(4 * width)

    def forward(self, x: Tensor) -> Tensor:
        kept = x if self.shortcut is None else self.shortcut_norm(self.shortcut(x), relu=False)
        return self.norm(self.body(x), kept)


def resnet50(width: int, norm: type[nn.Module], pool: type[nn.Module]) -> nn.Module:
    torch.manual_seed(0)
    layers, inputs = [conv(3, width, 7, 2), norm(width), pool(3, 2, 1)], width
    for stage, depth in enumerate((3, 4, 6, 3)):
        for index in range(depth):
            layers.append(Block(inputs, width << stage, 2 if stage and not index else 1, norm))
            inputs = 4 * width << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, CLASSES))


def stripes(count: int, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Images, and the number of each one's angle."""
    labels = torch.randint(CLASSES, (count,), device=device)
    angle, place = labels.view(-1, 1, 1, 1) * math.pi / CLASSES, torch.arange(size, device=device)
    phase = place * angle.cos() + place[:, None] * angle.sin() + 7 * torch.rand_like(angle)
    images = phase.sin() + torch.randn(count, 3, size, size, device=device)
    return images.contiguous(memory_format=torch.channels_last), labels


def autocast(images: Tensor) -> torch.autocast:
    # A CUDA graph has to cast the weights again in each replay.
    return torch.autocast(images.device.type, torch.bfloat16, images.is_cuda, cache_enabled=False)


def trainer(model: nn.Module) -> Callable[[Tensor, Tensor], float]:
    """A function that takes one step, waits for it, and returns the loss."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)

    def step(images: Tensor, labels: Tensor) -> float:
        with autocast(images):
            loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def main(argv: Sequence[str] | None = None) -> None:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda" if has_gpu else "cpu", help="default: %(default)s")
    add("--steps", type=int, default=60, help="default: %(default)s")
    add("--batch", type=int, default=128 if has_gpu else 16, help="default: %(default)s")
    add("--size", type=int, default=224 if has_gpu else 64, help="in pixels; default: %(default)s")
    add("--width", type=int, default=64 if has_gpu else 16, help="channels; default: %(default)s")
    add("--no-graphs", action="store_true", help="launch each kernel from Python")
    args = parser.parse_args(argv)
    if args.steps <= WARM_UP or min(args.batch - 1, args.size, args.width) < 1:
        parser.error(f"it takes {WARM_UP + 1} steps or more, 2 images, 1 pixel and 1 channel")
    device, torch.backends.cudnn.benchmark = torch.device(args.device), True

    steps = {}
    for name, *layers in ("PyTorch", Norm, nn.MaxPool2d), ("swapped", SwappedNorm, SwappedPool):
        model = resnet50(args.width, *layers).to(device, memory_format=torch.channels_last)
        if device.type == "cuda" and not args.no_graphs:
            images, _ = stripes(args.batch, args.size, device)
            with torch.cuda.device(images.device), autocast(images):
                model = torch.cuda.make_graphed_callables(model, (images,))
        steps[name] = trainer(model)
    losses, times = {name: [] for name in steps}, {name: [] for name in steps}
    for _ in trange(args.steps, desc=f"training on {device}", unit="step"):
        images, labels = stripes(args.batch, args.size, device)
        torch.get_device_module(device).synchronize(device)
        for name, step in steps.items():
            start = time.perf_counter()
            losses[name].append(step(images, labels))
            times[name].append(time.perf_counter() - start)

    medians = {name: statistics.median(each[WARM_UP:]) for name, each in times.items()}
    for name, (first, *_, last) in losses.items():
        print(f"{name}: loss {first:.4f} to {last:.4f}, {medians[name] * 1e3:.1f} ms a step")
    print(f"speed of the swapped model: {medians['PyTorch'] / medians['swapped']:.2f}x PyTorch's")


if __name__ == "__main__":
    main()
