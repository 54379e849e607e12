"""Where each op's batch lies. `vmap` folds its own axis into that one, and sharding divides it.

A call that has no rule here is still right: `vmap` loops, and each device does all the work.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from anydnn.jax._call import Call, Key


class Batch(NamedTuple):
    """A result that is not among `axes` is the sum over the batch, or its mean."""

    axes: dict[Key, int]
    is_mean: bool = False

    def size(self, call: Call) -> int:
        return next(shape[self.axes[n]] for n, shape in call.shapes.items() if n in self.axes)

    def resized(self, call: Call, size: int) -> Call:
        shapes = {
            name: (*shape[: self.axes[name]], size, *shape[self.axes[name] + 1 :])
            for name, shape in call.shapes.items()
            if name in self.axes
        }
        given = {name: call.parameters.get(name) for name in ("shape", "x_shape")}
        return call.reshaped(
            shapes, **{n: (size, *shape[1:]) for n, shape in given.items() if shape}
        )


def of(call: Call) -> Batch | None:
    """None if the items of the batch depend on each other, or on their places, as masks do."""
    rule = _pointwise if "pointwise" in call.op.traits else _RULES.get(call.op.name)
    return rule(call) if rule and "rng" not in call.shapes else None


def stacked(call: Call, names: Collection[str], size: int) -> tuple[Call, Batch] | None:
    """The call with a new first axis on at least these operands, for ops that take any rank."""
    op, shapes = call.op.name, call.shapes
    parameters: dict[str, Any] = {}
    if "pointwise" in call.op.traits or (op == "matmul" and min(map(len, shapes.values())) > 1):
        (result,) = call.results
        shapes = {n: (1,) * (len(result.shape) - len(shapes[n])) + shapes[n] for n in names}
        parameters = {"shape": (size, *result.shape)} if "shape" in call.parameters else {}
    elif op in _ANY_RANK and set(names) <= set(data := _data(call)):
        shapes = {name: shapes[name] for name in data}
        if "axis" in call.parameters:
            axis, rank = call.parameters["axis"], len(shapes[data[0]])
            if not rank or (axis is None and op != "reduce"):
                return None
            moved = tuple(a + 1 for a in _axes(axis, rank))
            parameters = {"axis": moved[0] if isinstance(axis, int) else moved}
    else:
        return None
    wider = call.reshaped({name: (size, *shape) for name, shape in shapes.items()}, **parameters)
    return wider, _first(*shapes)


def _first(*names: str) -> Batch:
    return Batch(dict.fromkeys((*names, 0), 0))


def _axes(axis: Any, rank: int) -> list[int]:
    named = range(rank) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    return [a % rank for a in named]


def _data(call: Call) -> list[str]:
    """The operands that are not weights."""
    return [name for name in call.shapes if name not in ("w", "scale", "bias")]


def _images(call: Call) -> Batch:
    images = [name for name in _data(call) if call.shapes[name]]
    return Batch(dict.fromkeys((*images, *range(len(call.results))), 0))


def _summed(call: Call) -> Batch:
    return Batch(dict.fromkeys(call.shapes, 0))


def _rows(call: Call) -> Batch | None:
    """The op works along `axis`, or on the last axis, or on each element."""
    data = _data(call)
    rank = len(call.shapes[data[0]])
    if not rank:
        return None
    along = _axes(call.parameters.get("axis", -1 if call.op.name == "dense" else ()), rank)
    if 0 not in along:
        return _first(*data)
    kind = call.parameters.get("kind")
    return Batch({"x": 0}, kind == "mean") if kind in ("sum", "mean") else None


def _whole(call: Call, shape: tuple[int, ...]) -> list[str]:
    """The operands that have the first axis of `shape`, to which they broadcast."""
    return [
        n for n, s in call.shapes.items() if shape and (len(s), *s[:1]) == (len(shape), shape[0])
    ]


def _pointwise(call: Call) -> Batch | None:
    whole = _whole(call, call.results[0].shape)
    return _first(*whole) if whole else None


def _batch_norm(call: Call) -> Batch | None:
    return None if call.parameters["training"] else _first("x", "residual")


def _attention(call: Call) -> Batch:
    mask, q = call.shapes.get("mask", ()), call.shapes["q"]
    return _first("q", "k", "v", "lengths", *["mask"] * (len(mask) == 4 and mask[0] == q[0]))


def _rnn(call: Call) -> Batch:
    axis = int(not call.parameters["batch_first"])
    return Batch({"x": axis, "h0": 1, "c0": 1, "lengths": 0, 0: axis, 1: 1, 2: 1})


def _matmul(call: Call) -> Batch | None:
    a, b = call.shapes["a"], call.shapes["b"]
    if len(a) > 1 and len(b) <= 2:
        return _first("a")
    return _pointwise(call) if len(call.results[0].shape) > 2 and min(len(a), len(b)) > 1 else None


def _ndimage(call: Call) -> Batch | None:
    windows = [size for stages in call.parameters["recipe"].terms for _, size, *_ in stages]
    rank = len(call.shapes["x"])
    return _first("x") if rank and all(len(s) < rank or s[0] == 1 for s in windows) else None


def _take(call: Call) -> Batch | None:
    if (call.parameters["axis"] or 0) % len(call.shapes["x"]):
        return _first("x")
    return _first("indices") if call.shapes["indices"] else None


def _loss(call: Call, axes: dict[Key, int]) -> Batch:
    reduction = call.parameters["reduction"]
    return Batch(axes | {0: 0}) if reduction == "none" else Batch(axes, reduction == "mean")


def _cross_entropy(call: Call) -> Batch | None:
    """The pieces of a batch may count for different parts of a mean over integer labels."""
    parameters, shapes = call.parameters, call.shapes
    is_uneven = parameters["ignore_index"] is not None or "weight" in shapes
    is_counted = is_uneven and parameters["reduction"] == "mean"
    if is_counted and shapes["labels"] != shapes["logits"]:
        return None
    if not parameters["axis"] % len(shapes["logits"]):
        return None
    return _loss(call, {"logits": 0, "labels": 0})


def _pointwise_loss(call: Call) -> Batch | None:
    whole = _whole(call, call.shapes["target"])
    return _loss(call, dict.fromkeys(whole, 0)) if whole else None


def _ctc_loss(call: Call) -> Batch | None:
    axes: dict[Key, int] = {"log_probs": 1, "targets": 0, "input_lengths": 0, "target_lengths": 0}
    return _loss(call, axes) if len(call.shapes["targets"]) == 2 else None


_ANY_RANK = (
    "argmax",
    "concat",
    "dense",
    "embedding",
    "filled",
    "layer_norm",
    "log_softmax",
    "ndimage",
    "ones_like",
    "reduce",
    "rms_norm",
    "softmax",
    "transform",
    "zeros_like",
)
_ON_IMAGES = (
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "affine_grid",
    "avg_pool",
    "conv",
    "conv_backward_data",
    "conv_transpose",
    "conv_transpose_backward_data",
    "grid_sample",
    "group_norm",
    "instance_norm",
    "local_response_norm",
    "max_pool",
    "pad",
    "resize",
)
_RULES: dict[str, Callable[[Call], Batch | None]] = {
    **dict.fromkeys(_ANY_RANK, _rows),
    **dict.fromkeys(_ON_IMAGES, _images),
    **dict.fromkeys(("binary_cross_entropy", "l1_loss", "mse_loss"), _pointwise_loss),
    "attention": _attention,
    "batch_norm": _batch_norm,
    "conv_backward_bias": _summed,
    "conv_backward_filter": _summed,
    "conv_transpose_backward_filter": _summed,
    "cross_entropy": _cross_entropy,
    "ctc_loss": _ctc_loss,
    "matmul": _matmul,
    "ndimage": _ndimage,
    "rnn": _rnn,
    "take": _take,
}
