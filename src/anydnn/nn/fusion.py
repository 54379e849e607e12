"""`fuse`: a model rewritten for inference."""

import copy
from typing import Any, TypeVar

import numpy as np

import anydnn as dnn
from anydnn.errors import DTypeError
from anydnn.nn.containers import Residual, Sequential
from anydnn.nn.layer import Layer
from anydnn.nn.linear import Conv, ConvTranspose, Dense
from anydnn.nn.norm import BatchNorm, GroupNorm, InstanceNorm
from anydnn.nn.pointwise import Activation, Dropout, DropPath, Identity
from anydnn.nn.storage import describe, placed

L = TypeVar("L", bound=Layer)


def fuse(model: L) -> L:
    """A copy of `model` that gives the same results outside training, in fewer passes.

    In each `Sequential`, dropout is left out, a `BatchNorm` is folded into the convolution before
    it, and an `Activation` is merged into the layer before it. Under `capture`, a block of a ResNet
    then runs as convolutions alone, each with its bias, shortcut and activation. The layers that
    are left keep their names. Fuse before going to 16 bits, so that weights are rounded only once.

    Examples
    --------
    >>> from anydnn import nn
    >>> conv = nn.Conv(3, 8, (3, 3), bias=False)
    >>> nn.fuse(nn.Sequential(conv, nn.BatchNorm(8), nn.Activation("relu")))
    Sequential()  # 224 parameters
      0: Conv(weight (8, 3, 3, 3), bias (8,), activation='relu')  # 224 parameters
    """
    if not isinstance(model, Layer):
        raise DTypeError(f"fuse: model must be a layer; got {type(model).__name__}")
    arrays = {id(array): _like(path, array, array) for path, _, _, array in model._allocations()}
    fused = copy.deepcopy(model, arrays)
    for _, layer in reversed(list(fused._layers())):
        before = layer._children()
        if _behaves_as(layer, Sequential) and before.keys() <= vars(layer).keys():
            for name in before:
                delattr(layer, name)
            vars(layer).update(_shortened(before))
    return fused


def _behaves_as(layer: Layer, *kinds: type[Layer]) -> bool:
    """Whether it is of one of these kinds, and not of a subclass that computes something else."""
    return any(type(layer).forward is kind.forward for kind in kinds)


def _shortened(layers: dict[str, Layer]) -> dict[str, Layer]:
    kept: dict[str, Layer] = {}
    for name, layer in layers.items():
        last = next(reversed(kept), "")
        if last and _can_fold(kept[last], layer):
            kept[last] = _folded(last, kept[last], layer)
        elif last and _behaves_as(layer, Activation) and _can_activate(kept[last]):
            kept[last] = twin = copy.copy(kept[last])  # the model may use that layer elsewhere too
            ending = {"activation": layer._keywords["kind"], "coef": layer._keywords["coef"]}
            twin._keywords = {**twin._keywords, **ending}
        elif not _behaves_as(layer, Dropout, DropPath, Identity):
            kept[name] = layer
    return kept


def _can_activate(layer: Layer) -> bool:
    kinds = Conv, ConvTranspose, Dense, BatchNorm, GroupNorm, InstanceNorm, Residual
    return _behaves_as(layer, *kinds) and not layer._keywords["activation"]


def _can_fold(conv: Any, norm: Any) -> bool:
    if not (_behaves_as(conv, Conv, ConvTranspose) and _behaves_as(norm, BatchNorm)):
        return False
    shape, keywords = conv.weight.shape, conv._keywords
    channels = shape[0] if _behaves_as(conv, Conv) else shape[1] * keywords["groups"]
    agrees = (channels, keywords["layout"]) == (len(norm.running_mean), norm._keywords["layout"])
    return agrees and not keywords["activation"]


def _folded(name: str, conv: Any, norm: Any) -> Layer:
    scale = _exact(norm.weight, 1) / np.sqrt(_exact(norm.running_var) + norm._keywords["eps"])
    bias = (_exact(conv.bias) - _exact(norm.running_mean)) * scale + _exact(norm.bias)
    weight = _exact(conv.weight)
    if _behaves_as(conv, ConvTranspose):  # an input's row holds the outputs of its own group
        groups = conv._keywords["groups"]
        scale = np.repeat(scale.reshape(groups, -1), len(weight) // groups, axis=0)
    weight *= scale.reshape(*scale.shape, *[1] * (weight.ndim - scale.ndim))
    twin: Any = copy.copy(conv)  # the model may use this convolution elsewhere too
    twin.weight = _like(f"{name}.weight", weight, conv.weight)
    twin.bias = _like(f"{name}.bias", bias, conv.weight)
    twin._keywords = conv._keywords | {key: norm._keywords[key] for key in ("activation", "coef")}
    folded: Layer = twin
    return folded


def _exact(array: Any, absent: float = 0) -> Any:
    return absent if array is None else dnn.to_numpy(array).astype(np.float64)


def _like(name: str, values: Any, array: Any) -> Any:
    view, device = describe(array, name)
    order = view.order if values.ndim == view.ndim else None
    return placed(f"fuse: {name}", values, device, view.dtype, order)
