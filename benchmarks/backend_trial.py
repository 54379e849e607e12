"""One unchanged PyTorch model under ``backend="anydnn"``, checked and timed beside plain Inductor.

Inference is in float16 with ``freezing``. Training is a forward and a backward pass under bfloat16
autocast, without an optimizer. Both compilers get channels-last data and, on a GPU, CUDA graphs.
"""

import copy
import importlib
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor, nn
from torch._dynamo.utils import counters

import anydnn.torch
from benchmarks.accuracy import TOLERANCE, plain_float32
from benchmarks.timing import medians, queued, wall_time

# Roundings add up over the layers, so each tensor may be this many times as far from the float32
# reference as it is in eager PyTorch or Inductor, and one op's tolerance further.
SLACK = 3.0
_STEPS = 3
"""A CUDA graph is warmed up, then recorded, and only then replayed."""

Tensors = dict[str, Tensor]


def build(name: str, training: bool) -> nn.Module:
    """From "torchvision:NAME", "timm:NAME" or "MODULE:FUNCTION", with random weights."""
    source, _, function = name.partition(":")
    module = importlib.import_module("torchvision.models" if source == "torchvision" else source)
    torch.manual_seed(0)
    model = module.create_model(function) if source == "timm" else getattr(module, function)()
    for layer in model.modules():
        if type(layer).__name__.startswith(("Dropout", "StochasticDepth")):
            layer.p = 0.0
        if type(layer).__name__ == "DropPath":
            layer.drop_prob = 0.0
    with torch.no_grad():
        # A weight that starts at zero would hide every error in the layers before it.
        for key, weight in model.named_parameters():
            if not key.endswith("bias") and weight.abs().max() < 1e-4:
                weight.normal_(0, 0.02) if weight.squeeze().ndim > 1 else weight.fill_(0.2)
        # Ones and zeros would hide a lost scale or bias. In training the biases keep most values
        # clear of relu's corner: otherwise rounding flips so many that any gradient would pass.
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm2d | nn.GroupNorm) and norm.affine:
                norm.bias.normal_(1.5 * training, 0.2).mul_(norm.weight)
                norm.weight.mul_(torch.empty_like(norm.weight).uniform_(0.5, 1.0))
    return model


def _clear_of_zero(layer: nn.Conv2d, _: object, y: Tensor) -> Tensor:
    """Moves the bias of a gate, which has one value for each image and channel.

    One relu that rounding flips there is most of that bias's gradient.
    """
    if layer.bias is None or y.shape[2:] != (1, 1):
        return y
    values, margin = y.flatten(1), y.abs().mean() / 8
    up, down = (margin - values.amin(0)).relu(), -(margin + values.amax(0)).relu()
    layer.bias += (shift := torch.where(values.mean(0) > 0, up, down))
    return y + shift[:, None, None]


def _calibrate(model: nn.Module, x: Tensor) -> None:
    """With running statistics that fit, values stay within float16's range."""
    convs = [m for m in model.modules() if isinstance(m, nn.Conv2d)]
    hooks = [conv.register_forward_hook(_clear_of_zero) for conv in convs]
    norms = {m: m.momentum for m in model.modules() if isinstance(m, nn.BatchNorm2d)}
    for norm in norms:
        norm.momentum = 1.0
    with torch.no_grad():
        model.train()(x)
    for norm, momentum in norms.items():
        norm.momentum = momentum
    for hook in hooks:
        hook.remove()


@contextmanager
def _decisions() -> Iterator[list[str]]:
    """The backend's log."""
    lines: list[str] = []
    logger, handler = logging.getLogger("anydnn.torch"), logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


class _Stepper:
    """A copy of the model, whose step can be repeated."""

    def __init__(
        self, model: nn.Module, x: Tensor, dtype: torch.dtype, **compiling: object
    ) -> None:
        self._model, self._x, self._dtype, self._dy = copy.deepcopy(model), x, dtype, None
        if not model.training:
            self._model, self._x = self._model.to(dtype), x.to(dtype)
        self._parameters = list(self._model.parameters())
        self._run = self._model
        if compiling:
            self._run = torch.compile(self._model, dynamic=False, **compiling)

    def __call__(self) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        if not self._model.training:
            with torch.no_grad():
                return self._run(self._x)
        for parameter in self._parameters:
            parameter.grad = None
        with torch.autocast(self._x.device.type, torch.bfloat16, self._dtype == torch.bfloat16):
            y = self._run(self._x)
        if self._dy is None:
            self._dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
        y.backward(self._dy)
        return y.detach()

    def results(self) -> Tensors:
        """The output, gradients and buffers after the first steps, on the host."""
        for _ in range(_STEPS - 1):
            self()
        found = {"output": self()}
        if self._model.training:
            named = self._model.named_parameters()
            found |= {f"gradient of {name}": p.grad for name, p in named if p.grad is not None}
            found |= {f"buffer {name}": buffer for name, buffer in self._model.named_buffers()}
        return {name: tensor.to("cpu", torch.float32, copy=True) for name, tensor in found.items()}


def wrong(ours: Tensors, peers: list[Tensors], exact: Tensors, tolerance: float) -> list[str]:
    """What is too far from `exact`, in the 2-norm: a flipped relu moves one value far."""
    faults = [f"{name} is missing or extra" for name in ours.keys() ^ exact.keys()]
    for name in [name for name in exact if name in ours]:
        error, *usual = (float((found[name] - exact[name]).norm()) for found in (ours, *peers))
        size = float(exact[name].norm())
        if not error <= SLACK * max(usual) + tolerance * size:
            faults.append(
                f"{name} is off by {error:.2e} in {size:.2e}, PyTorch by {max(usual):.2e}"
            )
    return faults


def _errors(found: Tensors, exact: Tensors) -> dict[str, float]:
    """The relative error of all the tensors of each kind."""
    sums: dict[str, Tensor] = {}
    for name in exact.keys() & found.keys():
        pair = torch.stack([(found[name] - exact[name]).norm(), exact[name].norm()]).double()
        kind = name.split()[0]
        sums[kind] = sums.get(kind, 0) + pair.square()
    return {kind: float((error / size).sqrt()) for kind, (error, size) in sorted(sums.items())}


@dataclass(frozen=True)
class Trial:
    model: str
    training: bool
    batch: int
    size: int = 224
    device: str = "cuda"
    take: str = "faster"

    def prepare(
        self, much_memory: AbstractContextManager[object] | None = None
    ) -> tuple[dict[str, Any], Callable[[], dict[str, float]]]:
        """Compile and check. Returns the findings, and a function that gives the times in µs.

        The references, which take the most memory, are computed inside `much_memory`.
        """
        torch.compiler.reset()
        dtype = torch.bfloat16 if self.training else torch.float16
        model = build(self.model, self.training).to(self.device, memory_format=torch.channels_last)
        x = torch.randn(self.batch, 3, self.size, self.size)
        x = x.to(self.device, memory_format=torch.channels_last)
        with much_memory or nullcontext():
            _calibrate(model, x)
            model.train(self.training)
            with plain_float32():
                exact = _Stepper(model, x, torch.float32).results()
            eager = _Stepper(model, x, dtype).results()
            torch.cuda.empty_cache()

        graphs = {"triton.cudagraphs": x.is_cuda}
        ours = graphs | {"anydnn.take": self.take}
        steppers = {
            "ours": _Stepper(model, x, dtype, backend=anydnn.torch.backend, options=ours),
            "inductor": _Stepper(model, x, dtype, backend="inductor", options=graphs),
        }
        found, ungraphed = {}, []
        with torch._inductor.config.patch(freezing=not self.training), _decisions() as log:
            for name, stepper in steppers.items():
                counters["inductor"]["cudagraph_skips"] = 0
                found[name] = stepper.results()
                ungraphed += [name] if counters["inductor"]["cudagraph_skips"] else []
        findings = {
            "wrong": wrong(found["ours"], [eager, found["inductor"]], exact, TOLERANCE[dtype]),
            "errors": {who: _errors(f, exact) for who, f in (found | {"eager": eager}).items()},
            "took": sum(line.startswith("took") and "(" in line for line in log),
            "left": sum(line.startswith("left") for line in log),
            "ungraphed": ungraphed,
            "log": log,
        }

        def time() -> dict[str, float]:
            samplers = {
                name: queued(step, 4) if x.is_cuda else lambda step=step: wall_time(step)
                for name, step in steppers.items()
            }
            return medians(samplers, rounds=41 if self.training else 21, warm_up=2)

        return findings, time
