"""Telling PyTorch's allocator that the default stream uses a tensor.

It reuses dropped memory at once on the stream that allocated it, and does not say which that was.
``record_stream`` holds for the life of a storage, so warm calls skip it by the tensor's address.
"""

import weakref
from functools import cache, partial
from typing import Any

import torch

_MOST_VIEWS = 256

recorded: set[int] = set()
"""Addresses in living storages on which the default stream has been recorded."""
_storages: dict[int, tuple[object, list[int]]] = {}
"""By a storage's identity, the weak reference that reports its end, and its part of `recorded`."""
_default_stream = cache(torch.cuda.default_stream)


def record_default(tensor: Any, index: int) -> None:
    """Record the default stream of the GPU with this index, unless that has been done."""
    address = tensor.data_ptr()
    if address in recorded:
        return
    tensor.record_stream(_default_stream(index))
    if not tensor.is_leaf:  # it will be gone too soon to repay the bookkeeping
        return
    storage = tensor.untyped_storage()
    key = id(storage)
    _, addresses = _storages.get(key) or _storages.setdefault(
        key, (weakref.ref(storage, partial(_forget, key)), [])
    )
    if len(addresses) < _MOST_VIEWS:
        addresses.append(address)
        recorded.add(address)


def _forget(key: int, _: object) -> None:
    recorded.difference_update(_storages.pop(key)[1])
