"""The three passes of a convolution, and the cap on their workspace."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from anydnn import settings
from anydnn.compat.cupy_cudnn._arguments import LAYOUTS, NCHW, Array, array, meaning, per_axis
from anydnn.errors import ArgumentError
from anydnn.ops.conv import conv, conv_backward_filter
from anydnn.ops.conv_transpose import conv_transpose
from anydnn.problems import checks

_max_workspace_size = 8 << 20


def get_max_workspace_size() -> int:
    """The most bytes of scratch that a convolution of this module may take; 8 MiB at first."""
    return _max_workspace_size


def set_max_workspace_size(size: int) -> None:
    """Set that cap, for every thread."""
    global _max_workspace_size
    _max_workspace_size = checks.integer("size", size, 0)


def convolution_forward(
    x: Array,
    W: Array,
    b: Array | None,
    y: Array,
    pad: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    *,
    auto_tune: bool,
    tensor_core: str,
    d_layout: int = NCHW,
    w_layout: int = NCHW,
) -> None:
    """Write the cross-correlation of `x` with `W`, plus `b`, into `y`.

    Parameters
    ----------
    auto_tune : bool
        Time the candidates, as ``anydnn.options(tune=True)`` does.
    tensor_core : "always", "auto" or "never"
        Whether float32 may be rounded to TF32. "auto" follows `anydnn.options`.
    d_layout, w_layout : ``CUDNN_TENSOR_NCHW`` or ``CUDNN_TENSOR_NHWC``
        The order of the axes of the data, and of the filter.

    Examples
    --------
    >>> x, W, y = np.array([[[1.0, 2.0, 3.0]]]), np.array([[[1.0, 10.0]]]), np.empty((1, 1, 2))
    >>> convolution_forward(x, W, None, y, (0,), (1,), (1,), 1, auto_tune=False, tensor_core="auto")
    >>> y
    array([[[21., 32.]]])
    """
    W, geometry = _read(array("W", W), pad, stride, dilation, groups, d_layout, w_layout)
    with _options(False, auto_tune, tensor_core):
        conv(x, W, _flat(b), out=array("y", y), **geometry)


def convolution_backward_filter(
    x: Array,
    gy: Array,
    gW: Array,
    pad: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    *,
    deterministic: bool,
    auto_tune: bool,
    tensor_core: str,
    d_layout: int = NCHW,
    w_layout: int = NCHW,
) -> None:
    """Write the gradient of the filter into `gW`. `deterministic` turns off tuning and TF32."""
    gW, geometry = _read(array("gW", gW), pad, stride, dilation, groups, d_layout, w_layout)
    with _options(deterministic, auto_tune, tensor_core):
        conv_backward_filter(gy, x, gW.shape, out=gW, **geometry)


def convolution_backward_data(
    W: Array,
    x: Array,
    b: Array | None,
    y: Array,
    pad: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    *,
    deterministic: bool,
    auto_tune: bool,
    tensor_core: str,
    d_layout: int = NCHW,
    w_layout: int = NCHW,
) -> None:
    """Write the transposed convolution of `x` with `W`, plus `b`, into `y`.

    For the gradient of a convolution's input, `x` is the gradient of its result.
    """
    W, geometry = _read(array("W", W), pad, stride, dilation, groups, d_layout, w_layout)
    if array("y", y).ndim != W.ndim:
        raise ArgumentError(f"y must have {W.ndim} axes, as W has; got shape {y.shape}")
    spatial = slice(1, -1) if geometry["layout"] == "channels_last" else slice(2, None)
    steps = (geometry[name] for name in ("padding", "stride", "dilation"))
    # The cells at the end of `y` that the last stride does not reach.
    axes = zip(y.shape[spatial], W.shape[spatial], *steps, strict=True)
    unreached = tuple((n + 2 * p - (k - 1) * d - 1) % s for n, k, p, s, d in axes)
    with _options(deterministic, auto_tune, tensor_core):
        conv_transpose(x, W, _flat(b), output_padding=unreached, out=y, **geometry)


def _read(
    w: Array,
    pad: object,
    stride: object,
    dilation: object,
    groups: object,
    d_layout: object,
    w_layout: object,
) -> tuple[Array, dict[str, Any]]:
    """A view of the filter in the layout of the data, and the keywords of our ops."""
    layout = meaning("d_layout", d_layout, LAYOUTS)
    geometry = {
        "padding": per_axis("pad", pad, w, 0),
        "stride": per_axis("stride", stride, w),
        "dilation": per_axis("dilation", dilation, w),
        "groups": groups,
        "layout": layout,
    }
    if meaning("w_layout", w_layout, LAYOUTS) != layout:
        w = np.moveaxis(w, 1, -1) if layout == "channels_last" else np.moveaxis(w, -1, 1)
    return w, geometry


def _flat(b: Array | None) -> Array | None:
    return b if b is None else array("b", b).reshape(-1)


def _options(
    deterministic: bool, auto_tune: bool, tensor_core: str
) -> AbstractContextManager[None]:
    """The call's wishes, on top of the options in force."""
    current = settings.current()
    tf32 = {"always": True, "auto": current.tf32, "never": False}
    limit = current.workspace_limit
    return settings.options(
        deterministic=bool(deterministic or current.deterministic),
        tune=bool(auto_tune or current.tune),
        tf32=tf32[checks.choice("tensor_core", tensor_core, tf32)] and not deterministic,
        workspace_limit=_max_workspace_size if limit is None else min(limit, _max_workspace_size),
    )
