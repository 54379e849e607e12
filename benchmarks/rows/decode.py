"""The wall time of one token of a language model, until the GPU has picked the next.

The token takes the cache's last place, so attention reads all of it. Ours is the model of
examples/gpt2.py, captured and untuned. The peers are PyTorch in a hand-made CUDA graph: as it
comes, on each back end of its attention, and after ``torch.compile``.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import anydnn as dnn
from benchmarks import sdpa
from benchmarks.accuracy import SAME_FUNCTION, check
from benchmarks.models import gpt2
from benchmarks.row import Outcome, Row, Timing
from benchmarks.rows.models import SLACK
from benchmarks.timing import Step, hand_graphed, medians, queued
from examples.gpt2 import GPT2


def _step(model: torch.nn.Module, token: Tensor, position: Tensor, *caches: Tensor) -> list[Tensor]:
    logits = model(token, position, caches)
    return [logits, logits.argmax(1)]


@dataclass(frozen=True)
class Decoding:
    config: Mapping[str, Any]
    device: str = "cuda"

    def operands(self, dtype: torch.dtype) -> list[Any]:
        """The arguments of `_step`. In any dtype, their values are those of float16."""
        torch.manual_seed(0)
        capacity, heads = self.config["n_positions"], self.config["n_head"]
        with torch.device(self.device):
            model = gpt2.TorchGPT2(self.config).half().to(dtype)
            shape = (2, 1, heads, capacity, self.config["n_embd"] // heads)
            caches = [torch.randn(shape).half().to(dtype) for _ in model.h]
            return [model, torch.tensor([[7]]), torch.tensor([capacity - 1]), *caches]

    def compiled(self, operands: list[Any]) -> Step:
        """With the option under which Inductor writes its own products for one row."""
        torch.compiler.reset()
        options = {"coordinate_descent_tuning": True}
        step = torch.compile(_step, fullgraph=True, dynamic=False, options=options)
        return partial(step, *operands)

    @torch.no_grad()
    def precompile(self) -> None:
        self.compiled(self.operands(torch.float16))()

    def ours(self, module: torch.nn.Module, *tensors: Tensor) -> tuple[Any, Tensor]:
        """A step, and its logits. It writes its results in place, as a hand-made graph does."""
        model = GPT2(self.config)
        model.load_state_dict({name: t.cpu().numpy() for name, t in module.state_dict().items()})
        model.to(self.device, dtype="float16")
        token, position, *caches = (
            dnn.to_device(t.cpu().numpy().copy(), self.device) for t in tensors
        )
        lengths = dnn.to_device(dnn.to_numpy(position) + 1, self.device)
        logits = dnn.to_device(np.zeros((1, self.config["vocab_size"]), np.float16), self.device)
        following = dnn.to_device(np.array([-1]), self.device)

        @dnn.capture
        def step() -> None:
            dnn.transform(model(token, position, caches, lengths=lengths), out=logits)
            dnn.argmax(logits, axis=1, out=following)

        step()
        picked, found = (dnn.to_numpy(array).copy() for array in (following, logits))
        check("the token", torch.tensor(picked + 1), torch.tensor(found.argmax(1) + 1), 0)
        return step, torch.tensor(found, device=self.device)

    @torch.no_grad()
    def measure(self, outcome: Outcome, compiled: bool) -> Timing:
        expected, _ = _step(*self.operands(torch.float64))
        operands = self.operands(torch.float16)
        step, logits = self.ours(*operands)
        eager = partial(_step, *operands)
        usual = check("eager's logits", eager()[0], expected, SAME_FUNCTION)
        error = check("logits", logits, expected, SLACK * usual)

        samplers = {"ours": queued(step, 1)}
        peers = {"graphed": eager} | {f"graphed, {n}": s for n, s in sdpa.accepting(eager).items()}
        if compiled:
            peers["compiled, graphed"] = self.compiled(operands)
        record = hand_graphed if expected.is_cuda else lambda step: step
        for name, peer in peers.items():
            with outcome.attempt(name):
                check(f"the logits of {name}", peer()[0], expected, SAME_FUNCTION)
                samplers[name] = queued(record(peer), 1)
        times = medians(samplers, rounds=50, warm_up=5)
        return Timing(times.pop("ours"), times, error, "captured, untuned")


GPT2_SMALL = Decoding(gpt2.SMALL)
ROWS = [Row("gpt2-decode", 1.5, GPT2_SMALL.measure, GPT2_SMALL.precompile)]
