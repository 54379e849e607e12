"""What anydnn needs from an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from anydnn.arrays.view import Shape, View, row_major
from anydnn.cuda import streams
from anydnn.cuda.device import Device

Allocator = Callable[[int], tuple[Any, int]]
"""From a stream to a new array and its address."""
Recognizer = Callable[[Sequence[Any]], bool]
Watch = Callable[[], Any]
"""Gives a holder of the values that an array had when the watch began, or None if they are lost."""


class Library(ABC):
    """The adapter for one array library.

    `read` turns the user's array into a *holder*: the array itself where the adapter knows its
    type, otherwise a NumPy array or an `Array` over the same memory. The other methods take
    holders. Their errors are phrases, such as "is read-only", to follow the argument's name.
    """

    row_major = False
    """Whether its arrays know no other memory order."""
    immutable = False
    """Whether its arrays never change, so that `deliver` needs memory that nothing writes again."""
    on_host = False
    """Whether its arrays are small data that stays on the host, whatever the call's device."""
    stream_per_array = False
    """Whether each array has its own stream, rather than the library a current one."""
    counts = False
    """Whether it counts the writes to its arrays, and so needs `count_write`."""
    memory_errors: tuple[type[Exception], ...] = (MemoryError,)
    protected: set[int] | frozenset[int] = frozenset()
    """The addresses of arrays that need no `protect` on the default stream."""

    @abstractmethod
    def read(self, array: Any) -> tuple[Any, int, Hashable]:
        """The holder, its address, and a key that is equal only if `describe` would be.

        Every call runs this for every operand.
        """

    def recognizer(self, arrays: Sequence[Any]) -> Recognizer | None:
        """A test, quicker than `read`, for other arrays that would read exactly as these do.

        It keeps none of them, and is for a library whose arrays are their own holders.
        """
        return None

    @abstractmethod
    def describe(self, holder: Any) -> tuple[View, Device]: ...

    def layout(self, holder: Any) -> tuple[Shape, Shape, Hashable]:
        """The shape and strides of `describe`, and a key for all else that `read`'s key holds."""
        view, device = self.describe(holder)
        return view.shape, view.strides, (self, view.dtype, device)

    @abstractmethod
    def allocator(self, view: View, device: Device) -> Allocator:
        """A function that makes holders with this packed `view`."""

    def empty(self, like: View, device: Device) -> Any:
        """One holder, packed in the memory order of `like` if the library can have that."""
        packed = like.packed(row_major(like.ndim) if self.row_major else like.order)
        with device.active():
            return self.allocator(packed, device)(self.stream(None, device))[0]

    def borrowed(self, holder: Any) -> Any:
        """A holder that a backward pass can read later, in any thread."""
        return holder

    def watch(self, holder: Any) -> Watch:
        """Borrow an array, and look out for the library's own writes if they can be seen."""
        borrowed = self.borrowed(holder)
        return lambda: borrowed

    def deliver(self, holder: Any) -> Any:
        """The array that the user gets for a holder that `allocator` made."""
        return holder

    def stream(self, holder: Any, device: Device) -> int:
        """The stream on which work for this array is queued."""
        return 0

    def will_write(self, holder: Any) -> None:  # noqa: B027
        """Refuse an array that must not change. This changes nothing itself."""

    def count_write(self, holder: Any) -> None:  # noqa: B027
        """Tell the library that anydnn is about to write this array."""

    def protect(self, holders: Sequence[Any], device: Device, stream: int) -> None:
        """Keep their memory from being reused before `stream` has run what is queued."""
        streams.hold(holders, stream)

    def viewed(self, holder: Any, view: View) -> Any | None:
        """An array over the holder's memory, if the library can have one with these strides.

        The offset of `view` counts from the holder's first element.
        """
        return None

    def base(self, array: Any) -> Any | None:
        """What keeps the memory of the user's array alive, if it is a view."""
        return getattr(array, "base", None)

    def stays(self, arrays: Sequence[Any]) -> Callable[[], bool] | None:
        """A test that these arrays still have their memory and layout, if those can change."""
        return None

    def side_stream(self, device: Device) -> AbstractContextManager[int | None]:
        """Make a new stream the library's current one, if it has such a thing."""
        return nullcontext()

    def moved(self, array: Any, device: Device) -> Any | None:
        """A copy of the user's `array` on another device, if the library has arrays there."""
        return None
