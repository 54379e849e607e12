"""Seeing PyTorch's in-place ops, by the version counter that a tensor shares with its views."""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch

from anydnn.arrays.library import Watch
from anydnn.arrays.torch_private import base, increment_versions, version

_SMALL = 1 << 16
"""Up to this many bytes, a copy costs little more than the call that makes it."""


class _Counter:
    """A version counter, less anydnn's own writes, which may have gone to another slice."""

    def __init__(self, whole: Any) -> None:
        self.whole, self.own = whole, 0

    def others(self) -> int:
        with _lock:
            return version(self.whole) - self.own


_counters: WeakValueDictionary[int, _Counter] = WeakValueDictionary()
"""By the identity of the base whose slices are being watched."""
_lock = threading.RLock()


def count_write(tensor: Any) -> None:
    """Autograd then notices if it had saved the old values."""
    whole = base(tensor)
    counter = None if whole is None else _counters.get(id(whole))
    if counter is None:
        increment_versions((tensor,))
        return
    with _lock:
        before = version(counter.whole)
        increment_versions((tensor,))
        counter.own += version(counter.whole) - before


def watch(tensor: Any) -> Watch:
    """As `Library.watch`. Tensors made under ``torch.inference_mode`` have no counter."""
    alias = tensor.detach()  # it keeps its memory and shape, whatever is assigned to `tensor.data`
    pointer = alias.data_ptr()
    if alias.is_inference():
        return lambda: alias if alias.data_ptr() == pointer else None
    if alias.nbytes == alias.untyped_storage().nbytes() and 0 not in alias.stride():
        then = version(alias), pointer
        return lambda: alias if (version(alias), alias.data_ptr()) == then else None
    # A slice's counter also moves when another slice is written, so a small one is copied.
    whole = tensor if base(tensor) is None else base(tensor)
    with _lock:
        counter = _counters.setdefault(id(whole), _Counter(whole))
    count, old = counter.others(), _copied(alias) if alias.nbytes <= _SMALL else lambda: None
    return lambda: alias if (counter.others(), alias.data_ptr()) == (count, pointer) else old()


def _copied(tensor: Any) -> Callable[[], Any]:
    """A function that gives these values with these strides. Gaps take memory only then."""
    shape, strides = tensor.shape, tensor.stride()
    copy = tensor.clone()
    if copy.stride() == strides:
        return lambda: copy

    def laid_out() -> Any:
        spread = torch.empty_strided(shape, strides, dtype=copy.dtype, device=copy.device)
        # Elements may share memory, which `copy_` refuses only if a stride is 0.
        once = tuple(slice(None if stride else 1) for stride in strides)
        spread[once].copy_(copy[once])
        return spread

    return laid_out
