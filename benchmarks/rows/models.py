"""Whole models: the wall time of one step, until the GPU has finished it.

Ours is plain `forward` methods in one `dnn.capture`, fed channels-first data. It is untuned: tuning
every convolution takes far longer than the row does. The peers, which do tune and get channels-last
data, are eager PyTorch, ``torch.compile`` with CUDA graphs and, for inference, a hand-made CUDA
graph. All start from the same weights, and the reference is PyTorch in float32 without TF32.
"""

import copy
import gc
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import anydnn as dnn
from anydnn import nn
from anydnn.nn.storage import overwrite
from benchmarks.accuracy import SAME_FUNCTION, TOLERANCE, WrongResultError, check, plain_float32
from benchmarks.models import resnet
from benchmarks.models.convnext import convnext
from benchmarks.models.mobilenet import mobilenet2
from benchmarks.models.twins import Twins
from benchmarks.models.unet import unet
from benchmarks.models.vit import vit
from benchmarks.row import Outcome, Row, Timing
from benchmarks.timing import hand_graphed, medians, queued
from examples.resnet import resnet50

RATE, MOMENTUM = 0.01, 0.9
ADAMW_RATE = 2e-5
_OPTIMIZERS = {"SGD": {"lr": RATE, "momentum": MOMENTUM}, "AdamW": {"lr": ADAMW_RATE}}
"""By their name in both libraries."""

# Roundings add up over the layers, so one op's tolerance does not apply. Ours may be this many
# times as far from the reference as PyTorch is in the same dtype.
SLACK = 2.0


@dataclass(frozen=True)
class TimingAndMemory(Timing):
    peak_bytes: dict[str, int] = field(default_factory=dict)


def _images(shape: tuple[int, ...], dtype: str, device: str) -> Any:
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    return dnn.transform(dnn.to_device(x, device), dtype=dtype)


def _tensor(array: Any, device: str) -> Tensor:
    return torch.from_numpy(dnn.to_numpy(array).astype(np.float32)).to(device)


def _channels_last(x: Tensor) -> torch.memory_format:
    return torch.channels_last if x.ndim == 4 else torch.channels_last_3d


def _compile(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    compiled = torch.compile(function, mode="reduce-overhead", fullgraph=True, dynamic=False)

    def call(*arguments: Tensor) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(*arguments)

    return call


@dataclass(frozen=True)
class Inference:
    twins: Twins
    batch: int
    dtype: str = "float16"
    device: str = "cuda"

    def operands(self) -> tuple[torch.nn.Module, Any, torch.nn.Module, Tensor]:
        """The float32 model with rounded weights, our input, and the peers' model and input."""
        module = self.twins.make_theirs(self.device).to(getattr(torch, self.dtype)).float()
        x = _images((self.batch, *self.twins.item), self.dtype, self.device)
        last = {"dtype": getattr(torch, self.dtype), "memory_format": torch.channels_last}
        peer = resnet.folded(module).to(**last)
        return module, x, peer, _tensor(x, self.device).to(**last)

    @torch.no_grad()
    def precompile(self) -> None:
        torch.compiler.reset()
        _, _, peer, images = self.operands()
        _compile(peer)(images)

    @torch.no_grad()
    def measure(self, outcome: Outcome, compiled: bool) -> Timing:
        torch.compiler.reset()
        module, x, peer, images = self.operands()
        with plain_float32():
            expected = module.eval()(images.float())
        step = dnn.capture(self.twins.ours(module).to(self.device, dtype=self.dtype), x)
        usual = check("eager's logits", peer(images), expected, SAME_FUNCTION)
        error = check("logits", _tensor(step(x), self.device), expected, SLACK * usual)

        samplers = {"ours": queued(partial(step, x), 1), "eager": queued(partial(peer, images), 1)}
        if images.is_cuda:
            with outcome.attempt("graphed"):
                samplers["graphed"] = queued(hand_graphed(lambda: [peer(images)]), 1)
        if compiled:
            with outcome.attempt("compiled"):
                function = partial(_compile(peer), images)
                for _ in range(3):  # it warms up, records, and only then replays
                    check("compiled logits", function(), expected, SAME_FUNCTION)
                samplers["compiled"] = queued(function, 1)
        times = medians(samplers, rounds=30, warm_up=5)
        return Timing(times.pop("ours"), times, error, "captured, untuned")


class _Trainer:
    """One step in PyTorch, on a model of its own. It returns the loss.

    With 16-bit `x` it runs under autocast, so its weights are the float32 masters.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        x: Tensor,
        labels: Tensor,
        optimizer: str,
        compiled: bool = False,
        channels_last: bool = True,
    ) -> None:
        order = _channels_last(x) if channels_last else torch.contiguous_format
        x = x.clone(memory_format=order)
        self._module = module = copy.deepcopy(module).to(memory_format=order).train()
        kind = getattr(torch.optim, optimizer)
        self._optimizer = kind(module.parameters(), **_OPTIMIZERS[optimizer], fused=True)

        def loss(x: Tensor, labels: Tensor) -> Tensor:
            with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype == torch.bfloat16):
                return functional.cross_entropy(module(x), labels)

        self._loss = partial(_compile(loss) if compiled else loss, x, labels)

    def __call__(self) -> Tensor:
        self._optimizer.zero_grad()
        loss = self._loss()
        loss.backward()
        self._optimizer.step()
        return loss.detach()

    def first_steps(self) -> tuple[dict[str, Tensor], Tensor]:
        """The gradients of the first step, and the losses of the first four."""
        losses = [float(self())]
        gradients = {
            name: p.grad.to("cpu", copy=True) for name, p in self._module.named_parameters()
        }
        return gradients, torch.tensor(losses + [float(self()) for _ in range(3)])


def _check_gradients(
    ours: Mapping[str, Tensor],
    eager: Mapping[str, Tensor],
    expected: Mapping[str, Tensor],
    least: float,
) -> None:
    """In the 2-norm alone: a relu that rounding flips moves single elements far."""
    for name, exact in expected.items():
        error, usual = (float((g[name] - exact).norm() / exact.norm()) for g in (ours, eager))
        if not error <= SLACK * max(usual, least):
            raise WrongResultError(f"d{name} is off by {error:.2e}, and eager's by {usual:.2e}")


def classification_loss(model: nn.Layer, x: Any, labels: Any) -> Any:
    return dnn.cross_entropy(model(x, training=True), labels)


def training_step(model: nn.Layer, optimizer: nn.SGD | nn.AdamW) -> Callable[[Any, Any], Any]:
    """One step, from images and labels to the loss."""

    def step(x: Any, labels: Any) -> Any:
        loss, gradients = dnn.value_and_grad(classification_loss)(model, x, labels)
        optimizer.step(gradients)
        return loss

    return step


def captured_gradients(model: nn.Layer, x: Any, labels: Any) -> dict[str, Tensor]:
    """On the host, from a capture of their own, which is then dropped."""
    gradients = dnn.capture(dnn.grad(classification_loss))(model, x, labels)
    return {name: _tensor(gradient, "cpu") for name, gradient in gradients.items()}


def _bytes_held(step: Any, model: nn.Layer, optimizer: nn.SGD | nn.AdamW, *inputs: Any) -> int:
    """A capture holds its peak for good. The driver's own count would take in other processes."""
    arrays = [*model.state_dict().values(), *optimizer._state.values(), *inputs]
    buffers = [scratch.buffer for scratch in step._scratches.values()]
    buffers += [prepared.replay.constants for prepared, _ in step._kinds.values()]
    held = sum(buffer.size for buffer in buffers if buffer)
    return held + sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


@dataclass(frozen=True)
class Training:
    twins: Twins
    batch: int
    optimizer: str = "AdamW"
    least_error: float = TOLERANCE[torch.bfloat16]
    """What PyTorch's gradients count as being off by, at least. Around a layer norm, autocast keeps
    float32 where we have 16 bits."""
    device: str = "cuda"

    def operands(self) -> tuple[torch.nn.Module, Tensor, Tensor]:
        x = _tensor(self._images(), self.device).bfloat16()
        return self.twins.make_theirs(self.device), x, self.twins.labels(x)

    def peers(self, compiled: bool) -> dict[str, dict[str, bool]]:
        """Volumes come in both orders, as PyTorch's instance norm has only channels-first."""
        kinds = {"eager": {}, "compiled": {"compiled": True}} if compiled else {"eager": {}}
        if len(self.twins.item) < 4:
            return kinds
        first = {"channels_last": False}
        return kinds | {f"{name} channels-first": kind | first for name, kind in kinds.items()}

    def precompile(self) -> None:
        torch.compiler.reset()
        operands = self.operands()
        for keywords in self.peers(compiled=True).values():
            if "compiled" in keywords:
                _Trainer(*operands, self.optimizer, **keywords)()

    def ours(
        self, module: torch.nn.Module, labels: Tensor
    ) -> tuple[dict[str, Tensor], Callable[[], Any], int]:
        """The first gradients, a step that returns the loss, and the memory that it takes."""
        model = self.twins.ours(module).to(self.device, dtype="bfloat16")
        batch = self._images(), dnn.to_device(labels.cpu().numpy(), self.device)
        gradients = captured_gradients(model, *batch)
        gc.collect()
        optimizer = getattr(nn, self.optimizer)(model, **_OPTIMIZERS[self.optimizer])
        # As the peers' do, the masters start unrounded. From rounded ones, small steps are late.
        weights = {f"master/{n}": t.cpu().numpy() for n, t in module.state_dict().items()}
        overwrite(optimizer._state, weights)
        step = dnn.capture(training_step(model, optimizer), *batch)
        held = _bytes_held(step, model, optimizer, *batch) if labels.is_cuda else 0
        return gradients, partial(step, *batch), held

    def measure(self, outcome: Outcome, compiled: bool) -> Timing:
        torch.compiler.reset()
        module, images, labels = self.operands()
        trainer = partial(_Trainer, module, labels=labels, optimizer=self.optimizer)
        with plain_float32():
            expected, losses = trainer(images.float()).first_steps()

        before = torch.cuda.memory_allocated()
        eager = trainer(images)
        usual, eager_losses = eager.first_steps()
        check("eager's losses", eager_losses, losses, SAME_FUNCTION)
        if images.is_cuda:
            torch.cuda.reset_peak_memory_stats()  # cudnn.benchmark's trials are not part of a step
        eager()
        peak = {"eager": torch.cuda.max_memory_allocated() - before}

        gradients, step, peak["ours"] = self.ours(module, labels)
        _check_gradients(gradients, usual, expected, self.least_error)
        found = [_tensor(step(), "cpu") for _ in losses]
        error = check("the losses", torch.stack(found), losses, TOLERANCE[torch.bfloat16])

        samplers = {"ours": queued(step, 1), "eager": queued(eager, 1)}
        for name, keywords in self.peers(compiled).items():
            if name not in samplers:
                with outcome.attempt(name):
                    peer = trainer(images, **keywords)
                    check(f"{name} losses", peer.first_steps()[1], losses, SAME_FUNCTION)
                    samplers[name] = queued(peer, 1)
        times = medians(samplers, rounds=15, warm_up=3)
        sizes = ", ".join(f"{who} {peak[who] / 2**30:.2f}" for who in ("ours", "eager"))
        engine = f"captured, untuned; peak GiB: {sizes}"
        return TimingAndMemory(times.pop("ours"), times, error, engine, peak_bytes=peak)

    def _images(self) -> Any:
        return _images((self.batch, *self.twins.item), "bfloat16", self.device)


RESNET50 = Twins(resnet50, resnet.resnet50, (3, 224, 224))
WORK = {
    "resnet50-b1": (1.6, Inference(RESNET50, 1)),
    "resnet50-b128": (1.5, Inference(RESNET50, 128)),
    "resnet50-train": (1.4, Training(RESNET50, 128, "SGD", least_error=0)),
    "vit-infer": (1.25, Inference(vit(), 64, "bfloat16")),
    "vit-train": (1.15, Training(vit(), 64)),
    "convnext-train": (1.25, Training(convnext(), 64)),
    "unet2d-train": (1.3, Training(unet((3, 256, 256), (64, 128, 256, 512, 1024)), 16)),
    "unet3d-train": (1.7, Training(unet((1, 96, 96, 96), (32, 64, 128, 256)), 2)),
    "mobilenet2-infer": (1.85, Inference(mobilenet2(), 128)),
}
ROWS = [Row(id, target, work.measure, work.precompile) for id, (target, work) in WORK.items()]
