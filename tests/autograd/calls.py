"""The `Peer` of each op in the catalogue, bound to PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest

from tests import catalogue

torch = pytest.importorskip("torch")
torch.set_num_threads(1)
F = torch.nn.functional
ours = pytest.importorskip("anydnn.torch")


class Call(NamedTuple):
    shapes: list
    """Of the tensors that have gradients, which both functions take."""
    ours: Callable
    theirs: Callable
    autocast: str | None

    def inputs(self, device, dtype=torch.float64):
        generator = torch.Generator().manual_seed(0)
        made = [torch.randn(shape, generator=generator).to(device, dtype) for shape in self.shapes]
        return [tensor.requires_grad_() for tensor in made]


def results(value):
    return [item for item in value if item is not None] if isinstance(value, tuple) else [value]


def with_gradients(function, inputs):
    torch.manual_seed(0)
    outputs = results(function(*inputs))
    return outputs, torch.autograd.grad(sum(y.square().sum() for y in outputs), inputs)


def _bound(name, peer):
    op = getattr(ours, name)
    function = op if peer.ours is None else lambda *tensors: peer.ours(op, *tensors)
    return Call(peer.shapes, function, partial(peer.theirs, torch), peer.autocast)


CALLS = {
    name: _bound(name, peer) for name in catalogue.OPS if (peer := catalogue.RECORDS[name].peer)
}
