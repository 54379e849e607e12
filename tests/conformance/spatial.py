"""ONNX's operators over spatial axes, as calls to anydnn."""

from functools import partial

import numpy as np

from tests.conformance.cases import exclude_if, operator


def _pairs(pads):
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def _geometry(x, kernel, auto_pad="NOTSET", pads=None, strides=1, dilations=1):
    padding = "same" if auto_pad == "SAME_UPPER" else _pairs(pads) if pads else 0
    if auto_pad == "SAME_LOWER":
        sizes, steps = np.array(x.shape[2:]), np.array(strides)
        reach = (np.array(kernel) - 1) * dilations + 1
        totals = np.maximum((-(-sizes // steps) - 1) * steps + reach - sizes, 0).tolist()
        padding = [(total - total // 2, total // 2) for total in totals]
    return {"padding": padding, "stride": strides, "dilation": dilations}


@operator("Conv", "conv")
def _conv(ops, x, w, bias=None, *, group=1, kernel_shape=None, **window):
    return ops.conv(x, w, bias, groups=group, **_geometry(x, w.shape[2:], **window))


@operator("ConvTranspose", "conv_transpose")
def _conv_transpose(
    ops, x, w, bias=None, *, group=1, kernel_shape=None, output_padding=0, output_shape=(), **window
):
    geometry = _geometry(x, w.shape[2:], **window)
    if output_shape:
        reach = (np.array(w.shape[2:]) - 1) * geometry["dilation"] + 1
        whole = (np.array(x.shape[2:]) - 1) * geometry["stride"] + reach
        output_padding = (output_shape - whole).tolist()
    return ops.conv_transpose(x, w, bias, groups=group, output_padding=output_padding, **geometry)


@operator("CausalConvWithState", "conv")
def _causal_conv(ops, x, w, bias=None, state=None, *, activation="none", dilation=1):
    reach = (w.shape[2] - 1) * dilation
    exclude_if(not x.shape[2], "A convolution needs an input as large as its kernel")
    x = ops.pad(x, [(reach, 0)]) if state is None else ops.concat([state, x], axis=2)
    kind = {"none": None, "silu": "swish", "swish": "swish"}[activation]
    y = ops.conv(x, w, bias, groups=x.shape[1], dilation=dilation, activation=kind)
    return [y, x[..., x.shape[2] - reach :]]


@operator("MaxPool", "max_pool", any_dtype=True)
def _max_pool(ops, x, *, kernel_shape, ceil_mode=0, storage_order=0, **window):
    geometry = _geometry(x, kernel_shape, **window) | {"ceil_mode": bool(ceil_mode)}
    y = ops.max_pool(x, kernel_shape, **geometry)
    _, indices = ops.max_pool(x, kernel_shape, return_indices=True, **geometry)
    # ONNX numbers the cells of all channels together, and those of one in either order.
    cells = np.arange(x.size).reshape(*x.shape[:2], *x.shape[2:][:: -1 if storage_order else 1])
    cells = cells.transpose(0, 1, *range(x.ndim - 1, 1, -1)) if storage_order else cells
    planes = (a.reshape(*x.shape[:2], -1) for a in (cells, indices))
    return [y, np.take_along_axis(*planes, 2).reshape(y.shape)]


@operator("AveragePool", "avg_pool")
def _avg_pool(ops, x, *, kernel_shape, ceil_mode=0, count_include_pad=0, **window):
    geometry = _geometry(x, kernel_shape, **window)
    exclude_if(np.max(geometry.pop("dilation")) > 1, "`avg_pool` has no dilation")
    flags = {"ceil_mode": bool(ceil_mode), "count_padding": bool(count_include_pad)}
    return ops.avg_pool(x, kernel_shape, **flags, **geometry)


operator("GlobalMaxPool", "max_pool")(lambda ops, x: ops.max_pool(x, x.shape[2:]))
operator("GlobalAveragePool", "avg_pool")(lambda ops, x: ops.avg_pool(x, x.shape[2:]))


@operator("Pad", "pad", any_dtype=True)
def _pad(ops, x, pads, value=None, axes=None, *, mode="constant"):
    pairs = [(0, 0)] * x.ndim
    for axis, pair in zip(
        range(x.ndim) if axes is None else axes, _pairs(pads.tolist()), strict=True
    ):
        pairs[axis] = pair
    exclude_if(np.min(pairs) < 0, "`pad` takes no negative padding")
    mode = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    assert pairs[0] == (0, 0)
    return ops.pad(x[:, None], pairs[1:], mode=mode, value=value)[:, 0]


@operator("Resize", "resize")
def _resize(
    ops,
    x,
    roi=None,
    scales=None,
    sizes=None,
    *,
    mode="nearest",
    coordinate_transformation_mode="half_pixel",
    nearest_mode="round_prefer_floor",
    keep_aspect_ratio_policy="stretch",
    antialias=0,
    axes=None,
    cubic_coeff_a=-0.75,
    exclude_outside=0,
    extrapolation_value=None,
):
    coordinates = coordinate_transformation_mode
    exclude_if(coordinates == "tf_crop_and_resize", "`resize` does not crop")
    old = np.array(x.shape)
    new, axes = old.astype(np.float64), axes or slice(None)
    new[axes] = old[axes] * scales if sizes is None else sizes
    if keep_aspect_ratio_policy != "stretch":
        pick = min if keep_aspect_ratio_policy == "not_larger" else max
        new[axes] = old[axes] * pick(new[axes] / old[axes])
        exclude_if((new % 1 >= 0.5).any(), "`resize` rounds a scaled size down")
    is_whole = not (new % 1).any()
    exclude_if(
        not is_whole and coordinates in ("align_corners", "half_pixel_symmetric"),
        "`resize` lines up no output of a fractional size with the input's far end",
    )
    extent = (
        {"size": new[2:].astype(int).tolist()} if is_whole else {"scale": (new / old)[2:].tolist()}
    )
    if mode == "nearest":
        return _nearest(ops, x, extent, coordinates, nearest_mode)
    is_cornered = coordinates == "pytorch_half_pixel" and (new[2:] == 1).any()
    exclude_if(is_cornered, "Linear `resize` to one cell reads the centre, not the first cell")
    exclude_if(coordinates == "asymmetric", "Cubic `resize` lines up the centres or the corners")
    if (new >= old).all():  # a filter is widened only where an axis shrinks
        antialias = exclude_outside
    exclude_if(
        antialias != exclude_outside or (mode == "cubic" and (cubic_coeff_a == -0.5) != antialias),
        "`resize` leaves outside cells out, and takes a = -0.5, just when it antialiases",
    )
    flags = {"align_corners": coordinates == "align_corners", "antialias": bool(antialias)}
    return ops.resize(x, **extent, mode=mode, **flags)


def _nearest(ops, x, extent, *rounding):
    if rounding == ("asymmetric", "floor"):
        return ops.resize(x, **extent, mode="nearest")
    reason = "Nearest `resize` reads at `floor(o * r)` or `floor((o + 0.5) * r)`"
    exclude_if(rounding != ("half_pixel", "round_prefer_floor"), reason)
    # Halfway between two cells ours takes the later one. In a mirror image that is the earlier one.
    mirrored = tuple(range(2, x.ndim)) if "size" in extent else ()
    return np.flip(ops.resize(np.flip(x, mirrored), **extent, mode="nearest_exact"), mirrored)


@operator("Upsample", "resize")
def _upsample(ops, x, scales, *, mode):
    resize = partial(_resize, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    return resize(ops, x, scales=scales, mode=mode)


@operator("AffineGrid", "affine_grid")
def _affine_grid(ops, theta, size, *, align_corners=0):
    return ops.affine_grid(theta, size.tolist(), align_corners=bool(align_corners))


@operator("GridSample", "grid_sample")
def _grid_sample(ops, x, grid, *, mode="linear", padding_mode="zeros", align_corners=0):
    padding = {"zeros": "zeros", "border": "replicate", "reflection": "reflect"}[padding_mode]
    aligned = bool(align_corners)
    return ops.grid_sample(x, grid, mode=mode, padding_mode=padding, align_corners=aligned)
