"""A minimal GPU array."""

from typing import Any, NoReturn

from anydnn import lazy
from anydnn.arrays import dlpack
from anydnn.arrays.indexing import Steps, follow
from anydnn.arrays.operators import Operators
from anydnn.arrays.view import View, packed_strides
from anydnn.cuda import memory, streams
from anydnn.cuda.device import Device
from anydnn.errors import ArgumentError, DTypeError


@lazy.lacks(
    {
        "backward grad": "Use anydnn.grad on the function that computes the loss",
        "cpu numpy": "Use anydnn.to_numpy(x)",
    }
)
class Array(Operators):
    """A GPU array that needs no framework. It has views, operators and reductions, as NumPy's.

    It comes from `to_device`, and from ops on arrays whose library cannot allocate for us. It
    remembers the stream on which it was made, and ops on it are queued there. Other libraries
    take it without a copy, through DLPack or the CUDA array interface.
    """

    __slots__ = ("__weakref__", "_device", "_owner", "_pointer", "_stream", "_view", "_writable")

    _pointer: int
    _device: Device
    _stream: int
    _owner: object
    _writable: bool

    def __init__(self) -> None:
        raise DTypeError("an Array is not made directly; use to_device(array, 'cuda')")

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes, as NumPy's."""
        return self._view.byte_strides

    @property
    def nbytes(self) -> int:
        return self._view.nbytes

    @property
    def device(self) -> str:
        """As in "cuda:0"."""
        return str(self._device)

    @property
    def stream(self) -> int:
        """The handle of its CUDA stream; 0 is the default stream, or any thread's default one."""
        return int(self._stream)

    def __repr__(self) -> str:
        return f"Array(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"

    def _stepped(self, steps: Steps) -> "Array":
        view = follow(self._view, steps)
        if view is None:
            raise ArgumentError(
                f"reshape: shape {self.shape} with strides {self.strides} cannot be viewed as "
                f"{steps[-1][1]}; it has to be copied into row-major order first"
            )
        return self._viewed(view)

    def _viewed(self, view: View) -> "Array":
        pointer = self._pointer + view.offset
        view = View(view.shape, view.strides, view.dtype)
        return wrap(pointer, view, self._device, self._stream, self._owner, self._writable)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._lend()
        return {
            "version": 3,
            "data": (self._pointer if self.size else 0, not self._writable),
            "shape": self.shape,
            "strides": None if self._view.strides == packed_strides(self.shape) else self.strides,
            "typestr": self.dtype.str,
            "stream": self.stream or streams.LEGACY,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._device.index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()) or not self._writable:
            raise BufferError("an Array is exported in place, and only if it is writable")
        if stream != -1:
            with self._device.active():
                # The handle is the caller's, so a per-thread one is meant for this thread.
                consumer = stream if stream and stream != streams.LEGACY else 0
                streams.order(self._stream, consumer)
        self._lend()
        return dlpack.export(self._pointer, self._view, self._device, self, max_version)

    def _lend(self) -> None:
        if isinstance(self._owner, memory.Allocation):
            self._owner.lend()

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise DTypeError(f"this Array is on {self.device}; anydnn.to_numpy copies it to the CPU")

    def __reduce__(self) -> NoReturn:
        raise DTypeError("an Array cannot be pickled or copied; use anydnn.to_numpy(array)")


def wrap(
    pointer: int, view: View, device: Device, stream: int, owner: object, writable: bool = True
) -> Array:
    """An Array over memory that `owner` keeps valid."""
    array = Array.__new__(Array)
    array._pointer, array._view, array._device = pointer, view, device
    array._stream, array._owner, array._writable = stream, owner, writable
    return array


def empty(view: View, device: Device, stream: int, pooled: bool = True) -> Array:
    """A new Array with a packed `view`. The caller makes `device` current.

    Without `pooled` its memory comes from ``cuMemAlloc``, which CUDA IPC can share.
    """
    allocation = memory.Allocation(view.nbytes, device, stream, pooled)
    return wrap(allocation.pointer, view, device, stream, allocation)
