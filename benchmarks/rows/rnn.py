"""Recurrent networks: the wall time of one call, until the GPU has finished it.

The peer is eager PyTorch, as its users run it. Beside it stands PyTorch in a hand-made CUDA graph.
The case "8 calls queued" has the times per call in a loop, where the host runs ahead of the GPU.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import anydnn as dnn
from benchmarks.accuracy import SAME_FUNCTION, TOLERANCE, check
from benchmarks.row import Outcome, Row, Timing
from benchmarks.timing import hand_graphed, medians, queued


@dataclass(frozen=True)
class Recurrent:
    cell: Any
    dtype: torch.dtype
    steps: int
    batch: int
    size: int
    """Of the input and of the state."""
    layers: int
    train: bool = False
    tf32: bool = False
    bidirectional: bool = False
    against_graph: bool = False
    """Whether PyTorch in a CUDA graph counts as a peer."""

    def operands(self, device: str) -> tuple[torch.nn.Module, dnn.RNNWeights, Tensor, Tensor]:
        """PyTorch's module, the same weights for us, x and dy."""
        torch.manual_seed(0)
        kind = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}[self.cell]
        place = {"device": device, "dtype": self.dtype}
        module = kind(self.size, self.size, self.layers, bidirectional=self.bidirectional, **place)
        widths = self.size, self.size * (1 + self.bidirectional)
        x, dy = (torch.randn(self.steps, self.batch, width, **place) for width in widths)
        weights = dnn.RNNWeights.from_state_dict(self.cell, module.state_dict())
        return module.train(self.train), weights, x, dy

    def ours(self, weights: dnn.RNNWeights, x: Tensor, dy: Tensor) -> Sequence[Any]:
        """The result, then in training the gradients of x and of the weights."""
        if not self.train:
            return dnn.rnn(x, weights)[:1]
        (y, _, _), backward = dnn.vjp(dnn.rnn, x, weights)
        return y, *backward((dy, None, None)).values()

    def theirs(self, module: torch.nn.Module, x: Tensor, dy: Tensor) -> Sequence[Tensor]:
        if not self.train:
            with torch.no_grad():
                return [module(x)[0]]
        x = x.detach().requires_grad_()
        y = module(x)[0]
        return [y.detach(), *torch.autograd.grad(y, [x, *module.parameters()], dy)]

    def check(
        self, module: torch.nn.Module, weights: dnn.RNNWeights, x: Tensor, dy: Tensor
    ) -> float:
        """Our largest error against float64 without cuDNN."""
        with torch.backends.cudnn.flags(enabled=False):
            expected = self.theirs(copy.deepcopy(module).double(), x.double(), dy.double())
        results = self.ours(weights, x, dy)
        named = dict(zip(("y", "dx"), results, strict=False))
        if self.train:
            named |= {f"d{name}": part for name, part in results[2].state_dict().items()}
        tolerance = TOLERANCE[torch.float16 if self.tf32 else self.dtype]  # they round alike
        pairs = zip(named.items(), expected, strict=True)
        return max(check(name, result, exact, tolerance) for (name, result), exact in pairs)

    def measure(self, outcome: Outcome, compiled: bool) -> Timing:
        module, weights, x, dy = self.operands("cuda")
        ours, eager = partial(self.ours, weights, x, dy), partial(self.theirs, module, x, dy)
        theirs = torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=self.tf32)
        with dnn.options(tf32=self.tf32), theirs:
            error = self.check(module, weights, x, dy)
            calls: dict[str, Callable[[], object]] = {"ours": ours}
            with outcome.attempt("eager"):
                check("eager's y", eager()[0], ours()[0], SAME_FUNCTION)
                calls["eager"] = eager
            with outcome.attempt("graphed"):
                calls["graphed"] = hand_graphed(eager)
            times = medians({n: queued(f, 1) for n, f in calls.items()}, rounds=30, warm_up=10)
            loop = medians({n: queued(f, 8) for n, f in calls.items()}, rounds=3, warm_up=0)
            # Training chooses for both passes at once, which a plan for the forward one would miss.
            planned = dnn.vjp(dnn.rnn, x, weights)[1]._call.planned.program if self.train else None
            engine = (planned or dnn.plan(dnn.rnn, x, weights)).engine
        mine = times.pop("ours")
        graphed = None if self.against_graph else times.pop("graphed", None)
        return Timing(mine, times, error, engine, cases={"8 calls queued": loop}, graphed=graphed)


GRU_F32 = Recurrent(
    "gru", torch.float32, 300, 32, 128, 1, True, bidirectional=True, against_graph=True
)

ROWS = [
    Row("lstm-small", 1.35, Recurrent("lstm", torch.float16, 256, 16, 512, 1).measure),
    Row("lstm-train", 5.2, Recurrent("lstm", torch.float16, 100, 64, 512, 2, True).measure),
    Row(
        "lstm-f32-train", 3.8, Recurrent("lstm", torch.float32, 100, 64, 512, 2, True, True).measure
    ),
    Row("gru", 11, Recurrent("gru", torch.bfloat16, 256, 16, 256, 1).measure),
    Row("gru-f32-train", 1.5, GRU_F32.measure),
]
