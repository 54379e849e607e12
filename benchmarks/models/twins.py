"""A model in both libraries, with the same random weights."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from anydnn import nn
from benchmarks.accuracy import plain_float32

_NORMS = (torch.nn.BatchNorm2d, torch.nn.InstanceNorm3d, torch.nn.LayerNorm)


@dataclass(frozen=True)
class Twins:
    """How to make each twin, and what they take.

    Attributes
    ----------
    make_ours, make_theirs
        The second takes a device, and gives a float32 model whose weights count.
    item
        The shape of one input.
    segments
        Whether it gives the logits of two classes for each position, and not of many for the item.
    """

    make_ours: Callable[[], nn.Layer]
    make_theirs: Callable[[str], torch.nn.Module]
    item: tuple[int, ...]
    segments: bool = False

    def ours(self, module: torch.nn.Module) -> nn.Layer:
        """With the weights of `module`, in float32 on the CPU."""
        model = self.make_ours()
        model.load_state_dict({name: t.cpu().numpy() for name, t in module.state_dict().items()})
        return model

    def labels(self, x: Tensor) -> Tensor:
        if self.segments:
            return (x[:, 0] > 0).long().contiguous()
        return torch.arange(len(x), device=x.device)


def twins(
    ours: Callable[[], nn.Layer],
    theirs: Callable[[], torch.nn.Module],
    item: tuple[int, ...],
    segments: bool = False,
) -> Twins:
    """Norms get random scales and biases, and the running statistics of a random batch."""

    def make_theirs(device: str) -> torch.nn.Module:
        torch.manual_seed(0)
        module = theirs().to(device)
        for norm in module.modules():
            if isinstance(norm, _NORMS):
                torch.nn.init.uniform_(norm.weight, 0.5, 1.5)
                torch.nn.init.normal_(norm.bias, std=0.2)
        with plain_float32():
            torch.optim.swa_utils.update_bn([torch.randn(4, *item, device=device)], module)
        return module

    return Twins(ours, make_theirs, item, segments)
