"""A call outside ``torch.compile``."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from anydnn import settings
from anydnn.graph.op import UNBLENDED, Arguments, Op, _types, plain
from anydnn.ops.random import Generator
from anydnn.runtime import cache
from anydnn.runtime.program import Program
from anydnn.torch._adjoint import Adjoint
from anydnn.torch._alike import recognizer
from anydnn.torch._autograd import Recorded, record, seed, tracked


class _Default(Generator):
    def _draw(self) -> NDArray[np.uint64]:
        return np.array((seed().item(), 0), np.uint64)


GENERATOR = _Default(0)


def recorded(op: Op, arguments: Arguments) -> Any:
    """The result, as a node of autograd's graph. None, and nothing has run, if it needs none."""
    key = None
    if (op.is_plain or op.is_plain_on(arguments)) and op.blend(arguments) is UNBLENDED:
        arrays, values = op._arrays(arguments), op._parameters(arguments)
        shapes = [array if array is None else getattr(array, "shape", 0) for array in arrays]
        key = (recorded, op, settings.current(), values, _types(values), *shapes)
        if known := cache._find(key):
            addresses, launch, wanted = known
            tensors = [array for array in arrays if array is not None]
            if pointers := addresses(tensors):
                inputs = [tensors[index] for index in wanted]
                return record(op, partial(launch, tensors, pointers), inputs)
    wrt, inputs = tracked(op, arguments)
    return record(op, partial(_forward, op, arguments, wrt, key), inputs) if wrt else None


def _forward(op: Op, arguments: Arguments, wrt: tuple[str, ...], key: Hashable) -> Recorded:
    """With a `key`, it leaves what lets the next such call skip reading its tensors."""
    reading = op.read(arguments)
    blend, alpha, beta = op.blend(arguments)
    planned = op.planned(arguments, reading, blend, wrt)
    adjoint = cache._find((planned, Adjoint))
    if adjoint is None:
        cache._keep((planned, Adjoint), adjoint := Adjoint(planned, blend))
    # cuDNN's launches cost the host most. An RNN, whose graphs can be huge, decides for itself.
    backward = partial(adjoint, alpha, repeats="convolves" in op.traits and not adjoint.reads_host)
    launch = partial(_launch, planned.program, adjoint, backward, alpha, beta)
    # An array in the place of a number could change under the same key.
    values = op._parameters(arguments)
    is_literal = key and _types(values) == _types(tuple(map(plain, values)))
    if is_literal and (addresses := recognizer(reading.holders)):
        wanted = [index for index, name in enumerate(planned.operands.tensors) if name in wrt]
        cache._keep(key, (addresses, launch, wanted))
    return launch(reading.holders, reading.pointers)


def _launch(
    program: Program,
    adjoint: Adjoint,
    backward: Callable[..., Any],
    alpha: float,
    beta: float,
    holders: list[Any],
    pointers: list[int],
) -> Recorded:
    program.run(holders, pointers, alpha, beta)
    adjoint.catch_up()
    result, kept = program.results(holders, None), [holders[s] for s in adjoint.borrowed]
    if not adjoint.reads_host:
        return result, kept, backward

    # Autograd saves tensors only, so seeds and lengths wait here.
    hosted = [None if isinstance(holder, Tensor) else holder for holder in kept]

    def with_hosted(saved: Sequence[Any], dys: Sequence[Tensor | None]) -> Any:
        return backward([a or b for a, b in zip(hosted, saved, strict=True)], dys)

    return result, [holder if isinstance(holder, Tensor) else None for holder in kept], with_hosted
