"""The calls of the sweep: seeded draws from the layers and filters that people run.

The distribution was fixed before any call was timed. A slow call is a reason to change an engine,
never this file.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import anydnn as dnn
from benchmarks.op import Op

DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "tf32": torch.float32,
    "float32": torch.float32,
    "float64": torch.float64,
}
_LAYER = {"bfloat16": 7, "float16": 5, "tf32": 4, "float32": 4}
_FILTER = {"float16": 2, "float32": 6, "float64": 2}
_PLAIN = {"bfloat16": 7, "float16": 5, "float32": 7, "float64": 1}
_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda z: z,
    "relu": functional.relu_,
    "swish": functional.silu,
    "gelu": functional.gelu,
}
_WIDTHS = (16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_BATCHES = (1, 1, 2, 3, 4, 8, 8, 16, 20, 32, 32, 64, 128)
_FEWEST, _MOST = 18, 25
"""The larger of a call's input and result has about 2 ** this many elements."""
_MOST_PRODUCTS = 1 << 34


@dataclass(frozen=True)
class Case(Op):
    family: str = ""
    precision: str = "bfloat16"

    def __str__(self) -> str:
        shapes = [f"{name}={'x'.join(map(str, shape))}" for name, shape in self.shapes.items()]
        keywords = [f"{name}={value}" for name, value in self.keywords.items() if value]
        flags = ["channels_last"] * self.channels_last + ["train"] * self.train
        return " ".join([self.function.__name__, self.precision, *shapes, *keywords, *flags])


class Draw(Random):
    """The choices that families share."""

    def weighted(self, weights: dict[Any, int]) -> Any:
        return self.choices(list(weights), list(weights.values()))[0]

    def rank(self) -> int:
        return int(self.weighted({1: 2, 2: 6, 3: 2}))

    def width(self) -> int:
        return self.choice(_WIDTHS) if self.random() < 0.8 else self.randrange(9, 200)

    def elements(self) -> float:
        return float(2 ** self.uniform(_FEWEST, _MOST))

    def image(self, channels: int, rank: int, cells: float, least: int = 7) -> tuple[int, ...]:
        """A shape with about `cells` positions in all. Half are squares with a round side."""
        batch = self.choice([n for n in _BATCHES if n == 1 or n * least**rank <= cells])
        side = (cells / batch) ** (1 / rank)
        sides = [round(side * self.uniform(0.75, 1.33)) for _ in range(rank)]
        if self.random() < 0.5:
            sides = [round(side / 8) * 8] * rank
        return (batch, channels, *(max(n, least) for n in sides))

    def features(self, channels: int) -> tuple[int, ...]:
        return self.image(channels, self.rank(), self.elements() / channels)

    def case(
        self,
        function: Callable[..., Any],
        keywords: dict[str, Any],
        shapes: dict[str, Sequence[int]],
        pytorch: Callable[..., Tensor],
        precisions: dict[str, int] = _PLAIN,
    ) -> Case:
        """`pytorch` leaves out the activation, if `keywords` has one."""
        activate, precision = _ACTIVATIONS[keywords.get("activation")], self.weighted(precisions)
        is_relu = keywords.get("activation") == "relu"
        return Case(
            function,
            keywords,
            shapes,
            lambda *arrays: activate(pytorch(*arrays)),
            DTYPES[precision],
            channels_last=self.random() < 0.5 and len(shapes["x"]) > 3,
            train=self.random() < 0.4,
            ambiguous=(lambda y, expected, *_: (y > 0) != (expected > 0)) if is_relu else None,
            precision=precision,
        )

    def activation(self) -> Any:
        return self.weighted({None: 5, "relu": 3, "swish": 1, "gelu": 1})

    def conv(
        self,
        rank: int,
        channels: tuple[int, int],
        size: int,
        precisions: dict[str, int] = _LAYER,
        transposed: bool = False,
        **geometry: int,
    ) -> Case:
        (c, k), stride, groups = channels, geometry.get("stride", 1), geometry.get("groups", 1)
        reach = (size - 1) * geometry.get("dilation", 1)
        is_padded = size != stride and self.random() < 0.85
        geometry["padding"] = reach // 2 if is_padded else 0
        outputs = stride ** (rank if transposed else -rank)
        products = c * k // groups * size**rank * min(outputs, 1)
        cells = min(self.elements() / max(c, k * outputs), _MOST_PRODUCTS / products)
        w = (c, k // groups) if transposed else (k, c // groups)
        shapes: dict[str, Sequence[int]] = {
            "x": self.image(c, rank, cells, max(7, reach + 1)),
            "w": (*w, *[size] * rank),
        }
        if self.random() < 0.6:
            shapes["bias"] = (k,)
        name = "conv_transpose" if transposed else "conv"
        pytorch = partial(getattr(functional, f"{name}{rank}d"), **geometry)
        keywords = {**geometry, "activation": self.activation() if "bias" in shapes else None}
        return self.case(getattr(dnn, name), keywords, shapes, pytorch, precisions)


def _dense(draw: Draw) -> Case:
    rank, c = draw.rank(), draw.width()
    k = c if draw.random() < 0.4 else draw.width()
    size = draw.weighted({1: 3, 3: 6, 5: 1} if rank > 1 else {1: 2, 3: 4, 5: 2, 7: 2})
    stride, dilation = draw.weighted({(1, 1): 7, (2, 1): 2, (1, 2 if size > 1 else 1): 1})
    return draw.conv(rank, (c, k), size, stride=stride, dilation=dilation)


def _first_layer(draw: Draw) -> Case:
    rank, c = draw.rank(), draw.weighted({1: 3, 2: 1, 3: 5, 4: 1})
    size, stride = draw.choice([(3, 1), (3, 2), (4, 4), (5, 1), (7, 2)])
    return draw.conv(rank, (c, draw.choice((16, 24, 32, 64, 96, 128))), size, stride=stride)


def _filter(draw: Draw) -> Case:
    rank, channels = draw.rank(), draw.choice([(1, 1), (1, 1), (1, 2), (1, 4), (2, 2), (3, 3)])
    size = draw.randrange(3, (64, 16, 8)[rank - 1], 2)
    return draw.conv(rank, channels, size, _FILTER)


def _depthwise(draw: Draw) -> Case:
    rank, c = draw.rank(), draw.width()
    size = draw.choice([(4, 7, 15, 31), (3, 3, 5, 7), (3, 3, 5)][rank - 1])
    return draw.conv(rank, (c, c), size, stride=draw.weighted({1: 3, 2: 1}), groups=c)


def _grouped(draw: Draw) -> Case:
    groups = draw.choice((2, 4, 8, 32))
    c = groups * draw.choice([n for n in (4, 8, 16, 24, 32, 64) if groups * n <= 512])
    return draw.conv(draw.rank(), (c, c), 3, stride=draw.weighted({1: 3, 2: 1}), groups=groups)


def _transposed(draw: Draw) -> Case:
    c = draw.width()
    k = draw.weighted({c // 2: 6, 3: 1, c: 3})
    return draw.conv(draw.rank(), (c, k), draw.choice((2, 3, 4)), transposed=True, stride=2)


def _pool(name: str, draw: Draw) -> Case:
    x = draw.features(draw.width())
    window, stride, padding = draw.weighted(
        {(2, 2, 0): 4, (3, 2, 1): 3, (3, 1, 1): 1, (3, 2, 0): 1, (5, 1, 2): 1, (4, 4, 0): 1}
    )
    pytorch = getattr(functional, f"{name}{len(x) - 2}d")
    keywords = {"window": window, "stride": stride, "padding": padding}
    return draw.case(
        getattr(dnn, name), keywords, {"x": x}, lambda x: pytorch(x, window, stride, padding)
    )


def _batch_norm(draw: Draw) -> Case:
    x = draw.features(draw.width())
    return draw.case(
        dnn.batch_norm,
        {"training": True, "activation": draw.activation()},
        {"x": x, "scale": x[1:2], "bias": x[1:2]},
        lambda x, scale, bias: functional.batch_norm(x, None, None, scale, bias, training=True),
    )


def _group_norm(draw: Draw) -> Case:
    x = draw.features(draw.width())
    groups = draw.choice([math.gcd(x[1], 32), math.gcd(x[1], 8), x[1]])
    return draw.case(
        dnn.group_norm,
        {"groups": groups, "activation": draw.activation()},
        {"x": x, "scale": x[1:2], "bias": x[1:2]},
        lambda x, scale, bias: functional.group_norm(x, groups, scale, bias),
    )


def _rows(draw: Draw, widths: Sequence[int]) -> tuple[int, int]:
    width = draw.choice(widths) if draw.random() < 0.7 else round(2 ** draw.uniform(4, 13))
    return math.ceil(draw.elements() / width), width


def _layer_norm(draw: Draw) -> Case:
    x = _rows(draw, (96, 256, 384, 512, 768, 1024, 2048, 4096))
    if draw.random() < 0.3:
        rms_norm = partial(functional.rms_norm, normalized_shape=x[1:], eps=1e-5)
        shapes: dict[str, Sequence[int]] = {"x": x, "scale": x[1:]}
        return draw.case(dnn.rms_norm, {}, shapes, lambda x, scale: rms_norm(x, weight=scale))
    return draw.case(
        dnn.layer_norm,
        {},
        {"x": x, "scale": x[1:], "bias": x[1:]},
        lambda x, scale, bias: functional.layer_norm(x, scale.shape, scale, bias),
    )


def _softmax(draw: Draw) -> Case:
    rows = _rows(draw, (10, 128, 197, 512, 1000, 2048, 32000, 50257))
    x = rows if draw.random() < 0.65 else draw.features(draw.choice((2, 4, 19, 21, 150)))
    name = draw.choice(("softmax", "log_softmax"))
    return draw.case(getattr(dnn, name), {"axis": 1}, {"x": x}, lambda x: getattr(x, name)(1))


FAMILIES: dict[str, tuple[Callable[[Draw], Case], int]] = {
    "dense": (_dense, 28),
    "first-layer": (_first_layer, 8),
    "filter": (_filter, 8),
    "depthwise": (_depthwise, 10),
    "grouped": (_grouped, 6),
    "transposed": (_transposed, 10),
    "max-pool": (partial(_pool, "max_pool"), 8),
    "avg-pool": (partial(_pool, "avg_pool"), 7),
    "batch-norm": (_batch_norm, 9),
    "group-norm": (_group_norm, 8),
    "layer-norm": (_layer_norm, 8),
    "softmax": (_softmax, 10),
}
"""How to draw a call of each family, and how many to draw."""


def cases(seed: int) -> Iterator[Case]:
    for family, (make, count) in FAMILIES.items():
        draw = Draw(f"{family} {seed}")
        for _ in range(count):
            yield replace(make(draw), family=family)
