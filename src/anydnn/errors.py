"""Every exception that anydnn raises. All derive from `Error` and survive pickling."""


class Error(Exception):
    """The base of every anydnn error."""


class ArgumentError(Error, ValueError):
    """An argument has a value or shape that the op cannot take. Nothing was written."""


class DTypeError(Error, TypeError):
    """An argument has a type or dtype that the op cannot take. Nothing was written."""


class UnsupportedError(Error):
    """The call is valid, but no engine can run it. The message gives each engine's reason."""


class LibraryError(Error):
    """A library or driver is missing or unusable. The message says how to install it."""


class OutOfMemoryError(Error, MemoryError):
    """An allocation failed.

    Attributes
    ----------
    size : int
        The bytes asked for.
    device : str
        Where they were asked for.
    """

    def __new__(cls, *args: object, **kwargs: object) -> "OutOfMemoryError":
        # Dask unpickles errors through this, and Python refuses the one that it would inherit.
        return Exception.__new__(cls, *args)

    def __init__(self, size: int, device: str) -> None:
        super().__init__(size, device)
        self.size = size
        self.device = device

    def __str__(self) -> str:
        return f"cannot allocate {self.size:,} bytes ({self.size / 2**30:.2f} GiB) on {self.device}"


class CudaError(Error):
    """A call to the CUDA driver, NVRTC or cuBLAS failed."""


class CudnnError(Error):
    """A call to cuDNN failed.

    Attributes
    ----------
    call : str
        The C function.
    status : int
        Its ``cudnnStatus_t``.
    message : str
        The name of the status, and cuDNN's own explanation where it gave one.
    """

    def __init__(self, call: str, status: int, message: str) -> None:
        super().__init__(call, status, message)
        self.call = call
        self.status = status
        self.message = message

    def __str__(self) -> str:
        return f"{self.call} failed with status {self.status}: {self.message}"
