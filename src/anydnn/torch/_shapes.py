"""The shapes of each op's results, as expressions of symbolic sizes.

An op's definition runs on integers, so it cannot give these. They are checked against it, both
for the call being compiled and for each new size that the graph then meets.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anydnn.arrays.torch_private import hint
from anydnn.arrays.view import Shape
from anydnn.graph.op import Arguments, Op, plain
from anydnn.problems import checks
from anydnn.problems.layout import Layout
from anydnn.problems.window import Window

Sizes = Sequence[Any]
Rule = Callable[[Any, Shape], Sizes]
"""From the arguments, as attributes, and the result's shape in the call being compiled."""

SHAPE_PARAMETERS = ("shape", "size", "w_shape", "x_shape")
"""A sequence of such a name stays symbolic. Every other number is fixed in the graph."""


def results(op: Op, arguments: Arguments, examples: list[Shape]) -> list[Sizes] | None:
    """None if the op has no rule."""
    a = SimpleNamespace(**arguments)
    if op.traits.get("pointwise"):
        return [torch.broadcast_shapes(*(_shape(arguments[name]) for name in op.inputs))]
    if op.name == "rnn":
        batch = a.x.shape[0 if a.batch_first else 1]
        return [(*a.x.shape[:2], examples[0][2]), *((n, batch, m) for n, _, m in examples[1:])]
    return [_RULES[op.name](a, example) for example in examples] if op.name in _RULES else None


def _shape(value: object) -> Sizes:
    if isinstance(value, Tensor):
        return tuple(value.shape)
    return np.shape(value) if isinstance(value, list | tuple) else ()


def _fixed(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_fixed, value))
    return int(value) if isinstance(value, torch.SymInt) else plain(value)


def _inner(a: Any, shape: Sizes) -> Any:
    return Layout.parse(a.layout).inner("x", tuple(shape), fewest_spatial=0)


def _outer(a: Any, *shape: Any) -> Sizes:
    return Layout.parse(a.layout).outer(shape)


def _positions(a: Any, size: Shape, stride: Any, ceil_mode: bool = False) -> list[Any]:
    """Written as PyTorch writes them, so that the compiler sees when two sizes are equal."""
    spatial = _inner(a, a.x.shape)[2:]
    stride, dilation, padding = _fixed((stride, getattr(a, "dilation", 1), a.padding))
    window = Window.parse(size, tuple(map(hint, spatial)), stride, dilation, padding, full=True)
    counts = []
    for n, extent, step, (before, after) in zip(
        spatial, window.extent, window.stride, window.padding, strict=True
    ):
        slack = before + after - extent
        if a.padding == "same":
            slack = -1
        elif ceil_mode:  # a last window may hang over the end, if it starts within the input
            slack = max(slack, min(slack + step - 1, before - 1))
        counts.append((n + slack) // step + 1)
    return counts


def _conv(a: Any, y: Shape) -> Sizes:
    filters, _, *taps = _inner(a, a.w.shape)
    return _outer(a, a.x.shape[0], filters, *_positions(a, _fixed(taps), a.stride))


def _pool(a: Any, y: Shape) -> Sizes:
    size = checks.integers("window", _fixed(a.window), len(y) - 2, 1)
    counts = _positions(a, size, size if a.stride is None else a.stride, a.ceil_mode)
    return _outer(a, *_inner(a, a.x.shape)[:2], *counts)


def _grown(a: Any, y: Shape, stride: Any) -> list[Any]:
    """Spatial sizes that gain `stride` cells with each cell of the input."""
    steps = checks.integers("stride", _fixed(stride), len(y) - 2, 1)
    axes = zip(_inner(a, a.x.shape)[2:], _inner(a, y)[2:], steps, strict=True)
    return [n * step + (size - hint(n) * step) for n, size, step in axes]


def _conv_transpose(a: Any, y: Shape) -> Sizes:
    _, filters, *taps = _inner(a, a.w.shape)
    _fixed(taps)  # `_grown` takes them for constants, so the compiler must guard on them
    return _outer(a, a.x.shape[0], filters * int(a.groups), *_grown(a, y, a.stride))


def _adaptive(a: Any, y: Shape) -> Sizes:
    batch, channels, *spatial = _inner(a, a.x.shape)
    size = a.size if isinstance(a.size, list | tuple) else [_fixed(a.size)] * len(spatial)
    axes = zip(spatial, size, strict=True)
    return _outer(a, batch, channels, *(n if m is None else m for n, m in axes))


def _resize(a: Any, y: Shape) -> Sizes:
    if a.scale is None:
        return _adaptive(a, y)
    batch, channels, *spatial = _inner(a, a.x.shape)
    scale = _fixed(a.scale)
    axes = zip(spatial, scale if isinstance(scale, tuple) else [scale] * len(spatial), strict=True)
    size = (torch.sym_int(n * factor) if factor % 1 else n * int(factor) for n, factor in axes)
    return _outer(a, batch, channels, *size)


def _matmul(a: Any, y: Shape) -> Sizes:
    left, right = a.a.shape, a.b.shape
    columns = right[-1:] if len(right) > 1 else ()
    return (*torch.broadcast_shapes(left[:-2], right[:-2]), *left[-2:-1], *columns)


def _replaced(shape: Sizes, axis: Any, *sizes: Any) -> Sizes:
    along = int(axis) % len(shape)
    return (*shape[:along], *sizes, *shape[along + 1 :])


def _concat(a: Any, y: Shape) -> Sizes:
    return _replaced(a.arrays[0].shape, a.axis, sum(part.shape[a.axis] for part in a.arrays))


def _reduce(a: Any, y: Shape) -> Sizes:
    every = range(a.x.ndim)
    axes = every if a.axis is None else checks.axes("axis", _fixed(a.axis), a.x.ndim)
    return [1 if i in axes else a.x.shape[i] for i in every if a.keepdims or i not in axes]


def _like_x(a: Any, y: Shape) -> Sizes:
    return tuple(a.x.shape)


_RULES: dict[str, Rule] = {
    "adaptive_avg_pool": _adaptive,
    "adaptive_max_pool": _adaptive,
    "affine_grid": lambda a, y: (a.theta.shape[0], *_inner(a, a.shape)[2:], y[-1]),
    "attention": lambda a, y: (*a.q.shape[:3], a.v.shape[3]),
    "avg_pool": _pool,
    "batch_norm": _like_x,
    "binary_cross_entropy": lambda a, y: y and a.logits.shape,
    "broadcast_to": lambda a, y: a.shape if isinstance(a.shape, list | tuple) else y,
    "concat": _concat,
    "conv": _conv,
    "conv_backward_bias": lambda a, y: _inner(a, a.dy.shape)[1:2],
    "conv_backward_data": lambda a, y: a.x_shape,
    "conv_backward_filter": lambda a, y: a.w_shape,
    "conv_transpose": _conv_transpose,
    "conv_transpose_backward_data": lambda a, y: a.x_shape,
    "conv_transpose_backward_filter": lambda a, y: a.w_shape,
    "cross_entropy": lambda a, y: y and _replaced(a.logits.shape, a.axis),
    "ctc_loss": lambda a, y: y and a.log_probs.shape[1:2],
    "dense": lambda a, y: (*a.x.shape[:-1], a.w.shape[0]),
    "dropout": _like_x,
    "embedding": lambda a, y: (*_shape(a.indices), a.w.shape[1]),
    "grid_sample": lambda a, y: _outer(a, *_inner(a, a.x.shape)[:2], *a.grid.shape[1:-1]),
    "group_norm": _like_x,
    "instance_norm": _like_x,
    "l1_loss": lambda a, y: y and a.x.shape,
    "layer_norm": _like_x,
    "local_response_norm": _like_x,
    "log_softmax": _like_x,
    "matmul": _matmul,
    "max_pool": _pool,
    "mse_loss": lambda a, y: y and a.x.shape,
    "pad": lambda a, y: _outer(a, *_inner(a, a.x.shape)[:2], *_grown(a, y, 1)),
    "reduce": _reduce,
    "resize": _resize,
    "rms_norm": _like_x,
    "softmax": _like_x,
    "take": lambda a, y: _replaced(a.x.shape, a.axis or 0, *_shape(a.indices)),
    "transform": _like_x,
}
