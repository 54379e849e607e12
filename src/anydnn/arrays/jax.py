"""JAX arrays. JAX cannot allocate for us, so results are handed over through DLPack."""

from collections.abc import Hashable
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np

from anydnn.arrays.protocols import Protocols
from anydnn.arrays.view import View
from anydnn.cuda.device import Device
from anydnn.errors import ArgumentError, DTypeError, LibraryError


class Jax(Protocols):
    row_major = True
    immutable = True

    def read(self, array: Any) -> tuple[Any, int, Hashable]:
        if isinstance(array, jax.core.Tracer):
            raise DTypeError(
                "is a JAX tracer, which has no data. Inside JAX's transformations only ops and "
                "layers take it: use jax.grad and jax.jit in the place of anydnn's grad, vjp, "
                "capture and plan"
            )
        if array.is_deleted():
            raise ArgumentError("is a JAX array that has been deleted or donated")
        if len(array.devices()) > 1:
            raise ArgumentError("is spread over several devices; pass one shard, or use jax.jit")
        holder, pointer, key = super().read(array)
        if isinstance(holder, np.ndarray):
            holder.flags.writeable = False
        return holder, pointer, key

    def deliver(self, holder: Any) -> Any:
        # Outside its enable_x64 block, JAX would round a result of 64-bit parts without a word.
        with jax.enable_x64(True) if holder.dtype.itemsize >= 8 else nullcontext():
            if isinstance(holder, np.ndarray):
                return jax.device_put(holder, jax.devices("cpu")[0])
            return jax.dlpack.from_dlpack(holder)

    def viewed(self, holder: Any, view: View) -> None:
        return None

    def will_write(self, holder: Any) -> None:
        raise ArgumentError("is a JAX array, and those never change; use the returned result")

    def moved(self, array: Any, device: Device) -> Any:
        try:
            place = jax.devices("cuda")[device.index] if device.is_gpu else jax.devices("cpu")[0]
        except RuntimeError as error:
            raise LibraryError(f"JAX cannot use {device} ({error}); move to_numpy(a)") from None
        return jax.device_put(array, place)


def is_key(value: Any) -> bool:
    """Whether it is one key of ``jax.random``, typed or raw."""
    if not isinstance(value, jax.Array):
        return False
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return not value.shape
    return bool(value.shape == (2,) and value.dtype == np.uint32)


def seed_words(key: Any) -> Any:
    """The high and the low 32 bits of a key's seed. ``jax.random.key(7)`` has the seed 7."""
    words = jax.random.key_data(key)
    return words if words.shape == (2,) else jax.random.bits(key, (2,), np.uint32)


LIBRARY = Jax()
