"""PyTorch tensors."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd import forward_ad

from anydnn.arrays import dtypes, torch_streams, torch_versions
from anydnn.arrays.library import Allocator, Library, Recognizer, Watch
from anydnn.arrays.torch_private import (
    base,
    current_gpu,
    empty_on_current_gpu,
    guard,
    has_tangents,
    is_traced,
    raw_stream,
)
from anydnn.arrays.view import Shape, View
from anydnn.cuda.device import CPU, Device, gpu
from anydnn.errors import ArgumentError, DTypeError, LibraryError, UnsupportedError

_COMPLEX = frozenset([torch.complex64, torch.complex128])
_LOW = 1 << 40
"""An address below this may be a mere offset, into a storage that is not there."""


def refuse_tracers() -> None:
    """They would see a result being allocated, and not what fills it."""
    if is_traced():
        raise UnsupportedError(
            "torch.jit.trace and make_fx would not record it; use torch.compile or torch.export"
        )


class Torch(Library):
    counts = True
    memory_errors = (torch.OutOfMemoryError, MemoryError)
    protected = torch_streams.recorded
    count_write = staticmethod(torch_versions.count_write)  # type: ignore[assignment]

    def read(self, array: Any) -> tuple[Any, int, Hashable]:
        if array.requires_grad and torch.is_grad_enabled():
            raise ArgumentError(
                "requires a gradient, which this call would cut off. Use anydnn.torch, if it has "
                "this op, or detach() the tensor, or work under torch.no_grad()"
            )
        if has_tangents() and forward_ad.unpack_dual(array).tangent is not None:
            raise ArgumentError("has a tangent, which this call would cut off; pass its primal")
        if array.is_neg():
            raise ArgumentError("is a lazily negated view; pass its resolve_neg()")
        if (dtype := array.dtype) in _COMPLEX and array.is_conj():
            raise ArgumentError("is a lazily conjugated view; pass its resolve_conj()")
        try:
            key = (self, array.shape, array.stride(), dtype, array.device)
            pointer = array.data_ptr()
        except RuntimeError as error:
            raise DTypeError(f"must be a plain strided tensor: {error}") from None
        if pointer < _LOW and array.numel() and not array.is_meta:
            self._refuse_hollow(array, pointer)
        return array, pointer, key

    def recognizer(self, arrays: Sequence[Any]) -> Recognizer:
        are_like, address = guard(arrays), torch.Tensor.data_ptr
        pointers, is_plain = list(map(address, arrays)), not any(a.requires_grad for a in arrays)
        return lambda others: (
            len(others) == len(pointers)
            and are_like(*others)
            and list(map(address, others)) == pointers
            and (is_plain or not torch.is_grad_enabled())
            and not has_tangents()
        )

    def _refuse_hollow(self, array: Any, pointer: int) -> None:
        if pointer == array.storage_offset() * array.element_size():
            raise DTypeError(
                f"must be a plain strided tensor; this {type(array).__name__} has no memory"
            )

    def borrowed(self, holder: Any) -> Any:
        return holder.detach() if holder.requires_grad else holder

    def watch(self, holder: Any) -> Watch:
        return torch_versions.watch(holder)

    def describe(self, holder: Any) -> tuple[View, Device]:
        if holder.device.type not in ("cpu", "cuda") or (holder.is_cuda and not torch.version.cuda):
            raise ArgumentError(f"is on {holder.device}; use the CPU or an NVIDIA GPU")
        view = View(tuple(holder.shape), holder.stride(), dtypes.parse(holder.dtype))
        return view, gpu(holder.device.index) if holder.is_cuda else CPU

    def layout(self, holder: Any) -> tuple[Shape, Shape, Hashable]:
        return holder.shape, holder.stride(), (self, holder.dtype, holder.device)

    def allocator(self, view: View, device: Device) -> Allocator:
        shape, strides = tuple(map(int, view.shape)), tuple(map(int, view.strides))
        dtype, place = getattr(torch, view.dtype.name), torch.device(str(device))

        def on_gpu(stream: int) -> tuple[Any, int]:
            if current_gpu() == device.index:
                tensor = empty_on_current_gpu(shape, strides, dtype)
            else:
                tensor = torch.empty_strided(shape, strides, dtype=dtype, device=place)
            return tensor, tensor.data_ptr()

        def on_host(stream: int) -> tuple[Any, int]:
            try:
                tensor = torch.empty_strided(shape, strides, dtype=dtype, device=place)
            except RuntimeError as error:
                raise MemoryError from error  # the host allocator has no error class of its own
            return tensor, tensor.data_ptr()

        return on_gpu if device.is_gpu else on_host

    def stream(self, holder: Any, device: Device) -> int:
        refuse_tracers()  # here, because every call asks once
        return raw_stream(device.index) if device.is_gpu else 0

    def protect(self, holders: Sequence[Any], device: Device, stream: int) -> None:
        if stream:
            current = torch.cuda.current_stream(device.index)
            for holder in holders:
                holder.record_stream(current)
        else:
            for holder in holders:
                torch_streams.record_default(holder, device.index)

    def viewed(self, holder: Any, view: View) -> Any | None:
        if min(view.strides, default=0) < 0:
            return None
        offset = holder.storage_offset() + view.offset // view.dtype.itemsize
        return holder.as_strided(view.shape, view.strides, offset)

    def base(self, array: Any) -> Any | None:
        return base(array)

    def stays(self, arrays: Sequence[Any]) -> Callable[[], bool]:
        distinct = list({id(array): array for array in arrays}.values())
        # Each alias holds the old memory, so `tensor.data = other` cannot bring the same address.
        aliases, recognize = [array.detach() for array in distinct], self.recognizer(distinct)
        return lambda _=aliases: recognize(distinct)  # type: ignore[misc]

    @contextmanager
    def side_stream(self, device: Device) -> Iterator[int]:
        stream = torch.cuda.Stream(device.index)
        with torch.cuda.stream(stream):
            yield stream.cuda_stream

    def moved(self, array: Any, device: Device) -> Any:
        if device.is_gpu and not torch.version.cuda:
            raise LibraryError(
                "this PyTorch has no CUDA; install one that has, or move to_numpy(a)"
            )
        return array.to(str(device))


LIBRARY = Torch()
