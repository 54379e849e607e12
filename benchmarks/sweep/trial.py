"""A case with its data: both sides, the check of ours, and the clock."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial

import torch
from torch import Tensor

import anydnn as dnn
from benchmarks import sdpa
from benchmarks.accuracy import TOLERANCE, check
from benchmarks.sweep import data, planning, pytorch, reference
from benchmarks.sweep.case import Case
from benchmarks.sweep.report import Result
from benchmarks.timing import Replayed, Step, medians, queued, wall_time

_LOSS_SCALE = 2.0**14
"""The `dy` of a scalar, without which the gradient of a mean would underflow float16."""
_BY_THE_WALL = ("rnn", "ctc_loss")
"""PyTorch's loops over steps are bound by the host, and its CTC cannot be put in a CUDA graph."""
_CPU_PATIENCE = 200_000
"""Microseconds. A CPU call that takes longer is timed once."""


class Trial:
    def __init__(self, case: Case, device: str) -> None:
        self.case, self.device = case, device
        self.tensors = data.tensors(case, device)
        self._arguments = case.arguments(self.tensors)
        self._dy: Tensor | None = None

    def ours(self, tensors: reference.Tensors | None = None) -> list[Tensor]:
        """The result, then in training the gradients."""
        case = self.case
        arguments = self._arguments if tensors is None else case.arguments(tensors)
        if not case.train:
            y = case.function(**arguments)
            return [y[0] if case.op == "rnn" else y]
        y, backward = dnn.vjp(case.function, wrt=case.wrt, **arguments)
        if case.op == "rnn":
            gradients = backward((self._dy_for(y[0]), None, None))
            return [y[0], gradients["x"], gradients["weights"]]
        gradients = backward(self._dy_for(y))
        return [y, *(gradients[name] for name in case.wrt)]

    def eager(self) -> Sequence[Tensor]:
        forward, leaves = self._peer
        y = forward()
        return [y.detach(), *torch.autograd.grad(y, leaves, self._dy_for(y))] if leaves else [y]

    @contextmanager
    def settings(self) -> Iterator[None]:
        """Neither side is tuned, and both have the case's TF32 setting."""
        tf32, matmul = self.case.tf32 and self.device != "cpu", torch.backends.cuda.matmul
        theirs = torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=tf32)
        before, matmul.allow_tf32 = matmul.allow_tf32, tf32
        try:
            with dnn.options(tune=False, tf32=self.case.tf32), theirs:
                yield
        finally:
            matmul.allow_tf32 = before

    def engine(self) -> str:
        """Those of the forward pass, and after a semicolon those of the backward pass."""
        return "; ".join(choice.name for choice in planning.choices(self.case, self.tensors))

    def check(self) -> float:
        """Our largest error against float64. Outputs at a kink lose their `dy` for good."""
        case = self.case
        is_tf32 = case.tf32 and self.device != "cpu"  # it keeps as many bits as float16
        tolerance = TOLERANCE[torch.float16 if is_tf32 else getattr(torch, case.dtype)]
        if case.train and (kinks := reference.kinks(case, self.tensors, tolerance)) is not None:
            self._dy_for(self.ours()[0]).masked_fill_(kinks, 0)
        found: dict[str, Tensor] = {}
        for name, result in zip(["y", *(f"d{n}" for n in case.wrt)], self.ours(), strict=True):
            found |= result.state_dict() if isinstance(result, dnn.RNNWeights) else {name: result}
        expected = reference.results(case, self.tensors, self._dy, self.ours)
        pairs = zip(found.items(), expected, strict=True)
        return max(check(name, result, exact, tolerance) for (name, result), exact in pairs)

    def peers(self) -> dict[str, Step]:
        """PyTorch as it comes, and for attention each of its back ends that takes the call."""
        backends = sdpa.accepting(self.eager) if self.case.op == "attention" else {}
        return {"eager": self.eager, **backends}

    def times(self) -> dict[str, float]:
        steps = {"ours": self.ours, **self.peers()}
        if self.device == "cpu":
            samplers = {name: partial(wall_time, step) for name, step in steps.items()}
            first = medians(samplers, rounds=1, warm_up=0)
            return first if max(first.values()) > _CPU_PATIENCE else medians(samplers, 5, 0)
        if self.case.op in _BY_THE_WALL:
            return medians({name: queued(step, 1) for name, step in steps.items()}, 9, 10)
        # PyTorch draws new dropout masks, and adds some 16-bit gradients in no fixed order.
        replays = {name: Replayed(step, repeats=name == "ours") for name, step in steps.items()}
        return medians(replays, rounds=15, warm_up=2)

    @cached_property
    def _peer(self) -> tuple[pytorch.Forward, list[Tensor]]:
        case = self.case
        is_narrow = self.device == "cpu" and case.dtype != "float32"
        if is_narrow and case.op == "grid_sample" and case.train:
            raise NotImplementedError("in 2.13 this gradient corrupts the heap in 16 bits")
        return pytorch.forward(case, self.tensors)

    def _dy_for(self, y: Tensor) -> Tensor:
        """The same tensor in every call, in the memory order of the first result."""
        if self._dy is None:
            self._dy = torch.randn_like(y) if y.ndim else torch.full_like(y, _LOSS_SCALE)
        return self._dy


def warm_up(case: Case, device: str) -> None:
    """Compile and plan both sides. `measure` meets any failure again, and reports it."""
    with suppress(Exception):
        trial = Trial(case, device)
        with trial.settings():
            trial.ours()
            trial.engine()
            trial.eager()
            trial.peers()


def measure(case: Case, device: str) -> Result:
    """All that could be found before a failure, if there is one."""
    result, stage = Result(case.id, case.family, case.model, str(case)), "ours"
    try:
        trial = Trial(case, device)
        with trial.settings():
            result.engine = trial.engine()
            stage = "check"
            result.error = trial.check()
            stage = "eager"
            try:
                trial.eager()
            except NotImplementedError as error:
                result.skipped = f"PyTorch: {error}"
                return result
            stage = "timing"
            times = trial.times()
        result.ours, result.eager = times.pop("ours"), times.pop("eager")
        result.backends = times
    except Exception as error:
        result.failure = f"{stage}: {type(error).__name__}: {error}"
    return result


def tidy() -> None:
    """Give memory back. It fails after an illegal access, which spoils the whole process."""
    gc.collect()  # nor may an old graph be destroyed in the middle of the next capture
    if torch.cuda.is_initialized():
        torch.randn(1, device="cuda").item()
        torch.cuda.empty_cache()
