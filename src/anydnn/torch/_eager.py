"""A call outside ``torch.compile``."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anydnn.ops.random import Generator
from anydnn.planning.op import Arguments, Op
from anydnn.torch._autograd import Adjoint, Anydnn, tracked
from anydnn.torch._passes import Passes


class _Default(Generator):
    """Seeds from PyTorch's generator, which ``manual_seed`` sets and ``checkpoint`` rewinds."""

    def _draw(self) -> NDArray[np.uint64]:
        seed = torch.empty((), dtype=torch.int64, device="cpu").random_()
        return np.array((seed.item(), 0), np.uint64)


_DEFAULT = _Default(0)


def run(op: Op, arguments: Arguments) -> Any:
    if arguments.get("rng", 0) is None:
        arguments["rng"] = _DEFAULT
    wrt, inputs = tracked(op, arguments)
    if not wrt:
        return _plain(op, arguments)
    return Anydnn.apply(op.name, partial(_forward, op, arguments, wrt), *inputs)


def _plain(op: Op, arguments: Arguments) -> Any:
    reading = op.read(arguments)
    blend, alpha, beta = op.blend(arguments)
    program = op.planned(arguments, reading, blend).program
    program.run(reading.holders, reading.pointers, alpha, beta)
    return program.results(reading.holders, arguments.get("out"))


def _forward(
    op: Op, arguments: Arguments, wrt: tuple[str, ...]
) -> tuple[Any, list[Tensor], Adjoint]:
    reading = op.read(arguments)
    blend, alpha, _ = op.blend(arguments)
    passes = Passes(op, op.planned(arguments, reading, blend, wrt), arguments, alpha)
    holders = passes.forward(reading)
    # Autograd saves tensors only, so seeds and lengths wait here.
    on_host = [holders[slot] if like.on_host else None for slot, like in passes.borrowed.items()]
    saved = [None if like.on_host else holders[slot] for slot, like in passes.borrowed.items()]

    def adjoint(saved: Sequence[Tensor], dys: Sequence[Tensor | None]) -> list[Tensor]:
        return passes.backward([a or b for a, b in zip(on_host, saved, strict=True)], dys)

    return passes.planned.program.results(holders, None), saved, adjoint
