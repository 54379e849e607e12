"""Everyday ops at the sizes of models, on the CPU in float32, against PyTorch on the same cores."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import anydnn as dnn
from benchmarks.accuracy import TOLERANCE, check
from benchmarks.cpu_timing import Case, mean_of
from benchmarks.row import Outcome, Row, Timing

_CALLS = 15
"""In a row, so that the allocator has settled for most of them."""


def _forward(name: str, ours: "partial[Any]", theirs: Callable[..., Tensor]) -> Case:
    expected = theirs(*map(_doubled, ours.args))
    error = check(name, ours(), expected, TOLERANCE[torch.float32])
    return Case(name, ours, partial(theirs, *ours.args), error)


def _train(name: str, ours: "partial[Any]", theirs: Callable[..., Tensor]) -> Case:
    dy = torch.randn_like(ours())

    def gradients(*arrays: Tensor) -> list[Tensor]:
        return list(dnn.vjp(ours.func, *arrays, **ours.keywords)[1](dy).values())

    def eager(*arrays: Tensor) -> Sequence[Tensor]:
        given = [a.detach().requires_grad_(a.is_floating_point()) for a in arrays]
        y = theirs(*given)
        return torch.autograd.grad(y, [a for a in given if a.requires_grad], dy.to(y.dtype))

    pairs = zip(gradients(*ours.args), eager(*map(_doubled, ours.args)), strict=True)
    error = max(check(name, found, wanted, TOLERANCE[torch.float32]) for found, wanted in pairs)
    return Case(name, partial(gradients, *ours.args), partial(eager, *ours.args), error)


def _doubled(array: Tensor) -> Tensor:
    return array.double() if array.is_floating_point() else array


def _dropout(x: Tensor, p: float) -> Case:
    """The masks differ, so ours is checked by its survivors and their share."""
    ours = partial(dnn.dropout, x, p, rng=0)
    is_kept = ours() != 0
    check("the share that dropout keeps", is_kept.double().mean(), torch.tensor(1 - p), 1e-3)
    error = check("dropout", ours(), x.double() * is_kept / (1 - p), TOLERANCE[torch.float32])
    return Case("dropout", ours, partial(F.dropout, x, p), error)


def cases() -> Iterator[Case]:
    torch.manual_seed(0)
    randn, sdpa = torch.randn, F.scaled_dot_product_attention
    one_row = partial(dnn.dense, randn(1, 768), randn(3072, 768), randn(3072))
    yield _forward("dense", one_row, F.linear)
    attention = partial(dnn.attention, *randn(3, 8, 12, 197, 64))
    yield _forward("attention", attention, sdpa)
    yield _train("attention-train", attention, sdpa)
    yield _train(
        "batch-norm-train",
        partial(dnn.batch_norm, randn(16, 64, 56, 56), *randn(2, 64), training=True),
        lambda x, scale, bias: F.batch_norm(x, None, None, scale, bias, training=True),
    )
    softmax = partial(dnn.softmax, randn(8, 12, 197, 197))
    yield _train("softmax-train", softmax, partial(F.softmax, dim=-1))
    loss = partial(dnn.cross_entropy, randn(128, 32000), torch.randint(32000, (128,)))
    yield _train("cross-entropy-train", loss, F.cross_entropy)
    resize = partial(dnn.resize, randn(8, 64, 56, 56), size=112, mode="linear")
    yield _forward("resize", resize, partial(F.interpolate, size=112, mode="bilinear"))
    images = randn(8, 3, 224, 224)
    grid = F.affine_grid(torch.eye(2, 3) + randn(8, 2, 3) / 10, [*images.shape], False)
    sample = partial(dnn.grid_sample, images, grid)
    yield _forward("grid_sample", sample, partial(F.grid_sample, align_corners=False))
    yield _dropout(randn(8, 197, 768), 0.1)
    yield _forward("add", partial(dnn.add, *randn(2, 8, 64, 56, 56)), torch.add)


def measure(outcome: Outcome, compiled: bool) -> Timing:
    return mean_of(list(cases()), "untuned", _CALLS)


ROWS = [Row("cpu-ops", 0.6, measure, needs_gpu=False)]
