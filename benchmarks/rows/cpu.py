"""Wall time on the CPU in float32, against PyTorch on the same cores."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor

import anydnn as dnn
from benchmarks.accuracy import TOLERANCE, check
from benchmarks.op import Op
from benchmarks.row import Outcome, Row, Timing
from benchmarks.rows.conv import layer
from benchmarks.timing import medians, wall_time

LAYERS = {
    "3x3": layer((8, 64, 56, 56), 64, 3),
    "1x1": layer((8, 256, 56, 56), 64, 1),
    "stem": layer((8, 3, 224, 224), 64, 7, stride=2),
    "depthwise": layer((8, 96, 56, 56), 96, 3, groups=96),
}


@dataclass(frozen=True)
class Case:
    name: str
    ours: "partial[Any]"
    eager: Callable[[], Tensor]
    error: float


def passes(name: str, op: Op) -> Iterator[Case]:
    """The three passes of a layer's bare convolution, in both memory orders, each checked."""
    geometry = {key: op.keywords[key] for key in ("stride", "padding", "groups")}
    stride, padding, groups = geometry.values()

    def pytorch(index: int, x: Tensor, w: Tensor, dy: Tensor | None) -> Tensor:
        if index == 0:
            return torch.conv2d(x, w, None, stride, padding, 1, groups)
        wanted = [index == 1, index == 2, False]
        return torch.ops.aten.convolution_backward(
            dy, x, w, None, [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], groups, wanted
        )[index - 1]

    torch.manual_seed(0)
    x, w = torch.randn(op.shapes["x"]), torch.randn(op.shapes["w"])
    dy = torch.randn_like(pytorch(0, x, w, None))
    references = [pytorch(index, x.double(), w.double(), dy.double()) for index in range(3)]
    for order, memory in ("first", torch.contiguous_format), ("last", torch.channels_last):
        x, w, dy = (tensor.clone(memory_format=memory) for tensor in (x, w, dy))
        calls: list[partial[Any]] = [
            partial(dnn.conv, x, w, **geometry),
            partial(dnn.conv_backward_data, dy, w, tuple(x.shape), **geometry),
            partial(dnn.conv_backward_filter, dy, x, tuple(w.shape), **geometry),
        ]
        for index, result in enumerate(("y", "dx", "dw")):
            case = f"{name} {result} channels-{order}"
            error = check(case, calls[index](), references[index], TOLERANCE[torch.float32])
            yield Case(case, calls[index], partial(pytorch, index, x, w, dy), error)


def sweep(calls: Sequence[Callable[[], object]]) -> list[float]:
    # The other contender's threads spin for a while after its last call, and would take the cores.
    time.sleep(0.2)
    return [wall_time(call) for call in calls]


def conv(engine: str | None, outcome: Outcome, compiled: bool) -> Timing:
    """The geometric mean over every layer, pass and memory order."""
    with dnn.options(engine=engine):
        cases = [case for name, op in LAYERS.items() for case in passes(name, op)]
        ours = [case.ours for case in cases]
        engines = {str(dnn.plan(f.func, *f.args, **f.keywords).engine) for f in ours}
        eager = [case.eager for case in cases]
        samplers = {"ours": partial(sweep, ours), "eager": partial(sweep, eager)}
        times = medians(samplers, rounds=5, warm_up=1)
    return Timing(
        geometric_mean(times["ours"]),
        {"eager": geometric_mean(times["eager"])},
        max(case.error for case in cases),
        ", ".join(sorted(engines)),
        cases={case.name: {who: times[who][i] for who in times} for i, case in enumerate(cases)},
    )


ROWS = [Row("cpu-conv-numpy", 0.55, partial(conv, "numpy"), needs_gpu=False)]
