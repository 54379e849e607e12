"""Attention."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import anydnn as dnn
from benchmarks import sdpa
from benchmarks.accuracy import SAME_FUNCTION, TOLERANCE, check
from benchmarks.op import Op
from benchmarks.row import Outcome, Row, Timing
from benchmarks.sweep.case import Case, Operand, Shape
from benchmarks.sweep.trial import Trial
from benchmarks.timing import medians, queued

ROUNDS, WARM_UP = 41, 10


def _causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def _pytorch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.dtype == torch.float64:  # the reference holds all its scores, so it takes items singly
        items = zip(q, k, v, strict=True)
        return torch.stack([checkpoint(_causal, *item, use_reentrant=False) for item in items])
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return _causal(q, k, v)


class _Attention(Op):
    def floor(self) -> float:
        """Two products forward and four backward, each over half of the scores."""
        batch, heads, length, width = self.shapes["q"]
        return 6 * batch * heads * length**2 * width / self.rate


@dataclass(frozen=True)
class Training:
    """Untuned, against PyTorch's default and each of its back ends that takes the call."""

    case: Case
    device: str = "cuda"

    def measure(self, outcome: Outcome, compiled: bool) -> Timing:
        trial = Trial(self.case, self.device)
        with trial.settings():
            error, engine, times = trial.check(), trial.engine(), trial.times()
            if "dropout" not in self.case.keywords:  # each back end draws its own mask
                y = trial.ours()[0]
                for name, step in trial.peers().items():
                    check(f"{name}'s y", step()[0], y, SAME_FUNCTION)
        return Timing(times.pop("ours"), times, error, engine)


def training(
    shape: Shape,
    dtype: str = "bfloat16",
    key_heads: int | None = None,
    mask: Operand | None = None,
    **keywords: Any,
) -> Training:
    """`shape` is that of the queries: batch, heads, length and width."""
    batch, heads, *rest = shape
    keys = Operand((batch, key_heads or heads, *rest))
    operands = {"q": Operand(shape), "k": keys, "v": keys} | ({"mask": mask} if mask else {})
    keywords = {"causal": False} | keywords
    return Training(Case("attention-0", "", "attention", operands, keywords, dtype, True, False))


@dataclass(frozen=True)
class Growing:
    """The wall time of one query over a cache that is a key longer at each call.

    A check beforehand would make the length a known one, so each result is checked afterwards.
    PyTorch's default shares its plans with a back end, so each contender has lengths of its own.
    Ours has the longest.
    """

    heads: int
    width: int
    start: int
    device: str = "cuda"

    def measure(self, outcome: Outcome, compiled: bool) -> Timing:
        torch.manual_seed(0)
        calls, theirs = WARM_UP + ROUNDS, functional.scaled_dot_product_attention
        capacity = self.start + calls * (len(sdpa.BACKENDS) + 2)
        q, k, v = (
            torch.randn(1, self.heads, n, self.width, dtype=torch.bfloat16, device=self.device)
            for n in (1, capacity, capacity)
        )
        lengths, errors = iter(range(self.start, capacity)), {}

        def time(name: str, attend: Callable[..., Tensor]) -> float:
            caches = [
                (k[:, :, :n], v[:, :, :n]) for _, n in zip(range(calls), lengths, strict=False)
            ]
            results: list[Tensor] = []

            def advance(rest: Iterator[tuple[Tensor, Tensor]]) -> None:
                results.append(attend(q, *next(rest)))

            sampler = queued(partial(advance, iter(caches)), 1)
            found = medians({name: sampler}, ROUNDS, WARM_UP)[name]
            with sdpa_kernel(SDPBackend.MATH):
                expected = [theirs(q.double(), k.double(), v.double()) for k, v in caches]
            tolerance = TOLERANCE[q.dtype] if name == "ours" else SAME_FUNCTION
            pairs = zip(results, expected, strict=True)
            errors[name] = max(check(f"y of {name}", *pair, tolerance) for pair in pairs)
            return found

        peers = {"eager": time("eager", theirs)}
        for name in sdpa.accepting(partial(theirs, q, k, v)):
            with outcome.attempt(name):
                peers[name] = sdpa.on(name, partial(time, name, theirs))
        ours = time("ours", dnn.attention)
        return Timing(ours, peers, errors["ours"], str(dnn.plan(dnn.attention, q, k, v).engine))


_PADDING = Operand((16, 1, 1, 512), "prefix", dtype="bool", is_constant=True)
WORK = {
    "attention-padded-train": (1.0, training((16, 12, 512, 64), mask=_PADDING)),
    "attention-dropout-train": (0.9, training((8, 12, 1024, 64), causal=True, dropout=0.1, rng=0)),
    "attention-mqa-train": (0.95, training((4, 16, 2048, 128), key_heads=1, causal=True)),
    "attention-bias-train": (1.0, training((1024, 4, 49, 32), mask=Operand((1, 4, 49, 49)))),
    "attention-f32-train": (1.2, training((8, 8, 1024, 64), "float32")),
    "attention-decode": (0.6, Growing(12, 64, 512)),
}
ROWS = [
    _Attention(
        dnn.attention,
        {"causal": True},
        dict.fromkeys("qkv", (4, 16, 4096, 128)),
        _pytorch,
        channels_last=False,
        train=True,
        compiled=False,
    ).row("attention-train", 0.97),
    *(Row(id, target, work.measure) for id, (target, work) in WORK.items()),
]
