"""`resize` and `adaptive_avg_pool`."""

from functools import partial

import anydnn as dnn
from tests.conformance.op_db.entries import batched, entry

_MODES = {
    "nearest-exact": "nearest_exact",
    "bilinear": "linear",
    "trilinear": "linear",
    "bicubic": "cubic",
}


def _variants(*modes):
    return (f"nn.functional.interpolate.{mode}" for mode in modes)


@entry(*_variants("linear", "bilinear", "trilinear", "bicubic", "area"))
def interpolate(
    x,
    size=None,
    scale_factor=None,
    mode="nearest",
    align_corners=None,
    recompute_scale_factor=None,
    antialias=False,
):
    if recompute_scale_factor:
        size, scale_factor = [int(n * scale_factor) for n in x.shape[2:]], None
    flags = {"align_corners": bool(align_corners), "antialias": antialias}
    return dnn.resize(x, size, scale=scale_factor, mode=_MODES.get(mode, mode), **flags)


@entry(
    *_variants("nearest", "nearest-exact"),
    "nn.functional.upsample_nearest",
    dtypes=("float32", "float64", "uint8"),
)
def interpolate_nearest(x, *args, **kwargs):
    return interpolate(x, *args, **kwargs)


@entry("_upsample_bilinear2d_aa")
def interpolate_antialiased(
    x, output_size, align_corners, scale_factors=None, scales_h=None, scales_w=None
):
    resize = partial(dnn.resize, x, mode="linear", align_corners=align_corners, antialias=True)
    if scales_h and not align_corners:  # a size beside a scale only crops the result
        return resize(scale=(scales_h, scales_w))[..., : output_size[0], : output_size[1]]
    return resize(output_size, scale=scale_factors)


@entry("nn.functional.adaptive_avg_pool1d")
def adaptive_avg_pool1d(x, size):
    return batched(dnn.adaptive_avg_pool, 1, x, size)


@entry("nn.functional.adaptive_avg_pool2d")
def adaptive_avg_pool2d(x, size):
    return batched(dnn.adaptive_avg_pool, 2, x, size)


@entry("nn.functional.adaptive_avg_pool3d")
def adaptive_avg_pool3d(x, size):
    return batched(dnn.adaptive_avg_pool, 3, x, size)
