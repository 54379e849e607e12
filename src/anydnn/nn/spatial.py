"""Layers that change an image's size, and have no parameters."""

from collections.abc import Sequence
from typing import Any

import anydnn as dnn
from anydnn.errors import ArgumentError
from anydnn.graph.op import plain
from anydnn.nn.layer import Layer
from anydnn.ops.arguments import AdaptiveSize, Ints, LayoutName, Padding
from anydnn.ops.resize import ResizeMode
from anydnn.problems.layout import Layout


class MaxPool(Layer):
    """`anydnn.max_pool`."""

    def __init__(
        self,
        window: Ints,
        *,
        stride: Ints | None = None,
        padding: Padding = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        layout: LayoutName = "channels_first",
    ) -> None:
        self._keywords = {
            "window": window,
            "stride": stride,
            "padding": padding,
            "dilation": dilation,
            "ceil_mode": ceil_mode,
            "layout": layout,
        }

    def forward(self, x: Any) -> Any:
        return dnn.max_pool(x, **self._keywords)


class AvgPool(Layer):
    """`anydnn.avg_pool`."""

    def __init__(
        self,
        window: Ints,
        *,
        stride: Ints | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_padding: bool = True,
        layout: LayoutName = "channels_first",
    ) -> None:
        self._keywords = {
            "window": window,
            "stride": stride,
            "padding": padding,
            "ceil_mode": ceil_mode,
            "count_padding": count_padding,
            "layout": layout,
        }

    def forward(self, x: Any) -> Any:
        return dnn.avg_pool(x, **self._keywords)


class GlobalAvgPool(Layer):
    """The mean over the spatial axes, of shape (N, C) unless `keepdims` is set."""

    def __init__(self, *, keepdims: bool = False, layout: LayoutName = "channels_first") -> None:
        self._keywords = {"keepdims": keepdims, "layout": layout}

    def forward(self, x: Any) -> Any:
        layout = Layout.parse(self._keywords["layout"])
        rank = len(layout.inner("GlobalAvgPool: x", tuple(x.shape)))
        axes = tuple(axis - layout.channels_last for axis in range(2, rank))
        return dnn.reduce(x, "mean", axis=axes, keepdims=self._keywords["keepdims"])


class AdaptiveAvgPool(Layer):
    """`anydnn.adaptive_avg_pool`."""

    def __init__(self, size: AdaptiveSize, *, layout: LayoutName = "channels_first") -> None:
        self._keywords = {"size": plain(size), "layout": layout}

    def forward(self, x: Any) -> Any:
        return dnn.adaptive_avg_pool(x, **self._keywords)


class Upsample(Layer):
    """`anydnn.resize`, with `factor` as its ``scale``, or else to `size`."""

    def __init__(
        self,
        factor: float | Sequence[float] | None = None,
        *,
        size: Ints | None = None,
        mode: ResizeMode = "nearest",
        align_corners: bool = False,
        antialias: bool = False,
        layout: LayoutName = "channels_first",
    ) -> None:
        if (factor is None) == (size is None):
            raise ArgumentError(
                f"Upsample: pass either factor or size; got factor={factor!r} and size={size!r}"
            )
        self._keywords = {
            "factor": plain(factor),
            "size": plain(size),
            "mode": mode,
            "align_corners": align_corners,
            "antialias": antialias,
            "layout": layout,
        }

    def forward(self, x: Any) -> Any:
        keywords = dict(self._keywords)
        return dnn.resize(x, scale=keywords.pop("factor"), **keywords)
