"""Activations, arithmetic, dropout, reductions and copies.

Sums, `add` and `concat` never train: PyTorch's gradients for them are views, which take no time.
"""

from dataclasses import replace

from benchmarks.sweep.calls.features import either, feature_map, tokens
from benchmarks.sweep.case import Case, Operand, integers
from benchmarks.sweep.draw import Draw

_ACTIVATIONS = ("relu", "clipped_relu", "leaky_relu", "elu", "sigmoid", "tanh", "swish", "gelu")
_ACTIVATIONS += ("gelu_tanh", "softplus", "hardsigmoid", "hardswish", "mish")
_POINTWISE = ("add", "add a bias", "multiply", "gate", "divide", "maximum", "where", "clip")
_POINTWISE += ("exp", "log", "sqrt", "sin")
_REDUCTIONS = ("pool", "bias", "rows", "maximum", "norm", "whole", "argmax")


def _activation(draw: Draw) -> Case:
    model, x = either(draw)
    return draw.case(model, "activation", {"x": x}, kind=draw.deal(_ACTIVATIONS))


def _pointwise(draw: Draw) -> Case:
    kind = draw.deal(_POINTWISE)
    model, x = feature_map(draw) if kind in ("add a bias", "gate") else either(draw)
    ones = (1,) * (len(x.shape) - 2)
    match kind:
        case "add" | "add a bias":
            b = x if kind == "add" else Operand((x.shape[1], *ones))
            return draw.case(model, "add", {"a": x, "b": b}, train=False)
        case "gate":
            return draw.case(model, "multiply", {"a": x, "b": Operand((*x.shape[:2], *ones))})
        case "multiply" | "maximum":
            return draw.case(model, kind, {"a": x, "b": x})
        case "divide":
            return draw.case(model, kind, {"a": x, "b": Operand((*x.shape[:-1], 1), "positive")})
        case "where":
            condition = replace(x, values="integers", scale=2, dtype="bool", is_constant=True)
            return draw.case(model, kind, {"condition": condition, "a": x, "b": x})
        case "clip":
            return draw.case(model, kind, {"x": x}, min=-1.0, max=1.0)
        case _:
            values = "positive" if kind in ("log", "sqrt") else "normal"
            return draw.case(model, kind, {"x": replace(x, values=values)})


def _dropout(draw: Draw) -> Case:
    model, x = either(draw)
    return draw.case(model, "dropout", {"x": x}, p=draw.choice((0.1, 0.1, 0.5)), rng=0)


def _reduce(draw: Draw) -> Case:
    purpose = draw.deal(_REDUCTIONS)
    model, x = tokens(draw) if purpose in ("rows", "norm") else feature_map(draw)
    if purpose == "argmax":
        return draw.case(model, "argmax", {"x": x}, train=False, axis=1)
    spatial = tuple(range(2, len(x.shape)))
    kind, axis = {
        "pool": ("mean", spatial),
        "bias": ("sum", (0, *spatial)),
        "rows": ("mean", -1),
        "maximum": ("max", 1),
        "norm": ("norm2", -1),
        "whole": ("norm2", None),
    }[purpose]
    train = False if kind == "sum" else None
    return draw.case(model, "reduce", {"x": x}, train=train, kind=kind, axis=axis)


def _copy(draw: Draw) -> Case:
    kind = draw.deal(("concat", "concat", "reorder", "cast", "take"))
    if kind == "take":
        model, x = tokens(draw)
        indices = integers((-(-x.shape[1] // 4),), x.shape[1])
        return draw.case(model, "take", {"x": x, "indices": indices}, axis=1)
    model, x = feature_map(draw, 2)
    if kind == "concat":
        return draw.case(model, "concat", {"a": x, "b": x}, train=False, axis=1)
    if kind == "reorder":
        order = "channels_first" if x.order else "channels_last"
        return draw.case(model, "transform", {"x": x}, train=False, order=order)
    narrow = ("bfloat16", "float16")
    return draw.case(model, "transform", {"x": x}, dtypes=narrow, train=False, dtype="float32")


FAMILIES = {
    "activation": (_activation, 12),
    "pointwise": (_pointwise, 14),
    "dropout": (_dropout, 6),
    "reduce": (_reduce, 14),
    "copy": (_copy, 8),
}
