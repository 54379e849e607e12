"""Memory orders, for tensors whose sizes may be symbolic."""

import torch
from torch import Tensor

from anydnn.arrays import dtypes
from anydnn.arrays.torch_private import hint
from anydnn.arrays.view import Order, View, channels_last

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def view_of(tensor: Tensor) -> View:
    """As it is in the call being compiled. Only the layout is true, and not the dtype."""
    shape, strides = (tuple(map(hint, sizes)) for sizes in (tensor.shape, tensor.stride()))
    return View(shape, strides, dtypes.UINT8)


def packed(tensor: Tensor, order: Order) -> Tensor:
    """`tensor` without gaps and in this order. Inductor fuses a copy into what made the values."""
    if tensor.ndim in _CHANNELS_LAST and tuple(order) == channels_last(tensor.ndim):
        return tensor.contiguous(memory_format=_CHANNELS_LAST[tensor.ndim])
    if list(order) == sorted(order):
        return tensor.contiguous()
    return tensor.permute(order).contiguous().permute([order.index(a) for a in sorted(order)])


def in_order(tensor: Tensor, order: Order) -> Tensor:
    """As `packed`, but a tensor that has this order already keeps its gaps."""
    view = view_of(tensor)
    strides = [view.strides[a] for a in order if view.shape[a] > 1 and view.strides[a]]
    return tensor if strides == sorted(strides, reverse=True) else packed(tensor, order)
