"""The exceptions, under the status numbers of both cuDNN R2 and cuDNN 9."""

import ctypes

import anydnn
from anydnn import cudnn


class cudnnError(anydnn.Error):
    """A call failed. `status` is its number in cuDNN 9, unless an R2 number was given."""

    status: int | None = None

    def __init__(self, status: int | str | None = None, message: str | None = None) -> None:
        super().__init__(*(given for given in (status, message) if given is not None))
        if isinstance(status, str):
            message = status
        elif status is not None:
            self.status = status
        self._message = message

    def __str__(self) -> str:
        if self._message or self.status is None:
            return self._message or ""
        current = cudnnExceptions[self.status].status if self.status in cudnnExceptions else None
        name = cudnn.call("cudnnGetErrorString", current or self.status)
        return f"{name.decode()} ({self.status})"


class cudnnStatusNotInitialized(cudnnError):
    """cuDNN could not start, most often for want of a GPU or its driver."""

    status = 1001


class cudnnStatusAllocFailed(cudnnError):
    """Memory ran out."""

    status = 4003


class cudnnStatusBadParam(cudnnError):
    """An argument is wrong."""

    status = 2000


class cudnnStatusInternalError(cudnnError):
    """cuDNN failed inside."""

    status = 4000


class cudnnStatusInvalidValue(cudnnError):
    """A value is invalid."""

    status = 2001


class cudnnStatusArchMismatch(cudnnError):
    """This GPU lacks something that the call needs."""

    status = 3007


class cudnnStatusMappingError(cudnnError):
    """A texture could not be made."""

    status = 4006


class cudnnStatusExecutionFailed(cudnnError):
    """Work on the GPU could not be launched, or failed."""

    status = 5000


class cudnnStatusNotSupported(cudnnError):
    """The arguments are valid, but cuDNN cannot run them."""

    status = 3000


class cudnnStatusLicenseError(cudnnError):
    """A licence check failed."""

    status = 1005


cudnnExceptions: dict[int, type[cudnnError]] = {
    1: cudnnStatusNotInitialized,
    2: cudnnStatusAllocFailed,
    3: cudnnStatusBadParam,
    4: cudnnStatusInternalError,
    5: cudnnStatusInvalidValue,
    6: cudnnStatusArchMismatch,
    7: cudnnStatusMappingError,
    8: cudnnStatusExecutionFailed,
    9: cudnnStatusNotSupported,
    10: cudnnStatusLicenseError,
}
_CURRENT = {kind.status: kind for kind in cudnnExceptions.values()} | {4004: cudnnStatusAllocFailed}


def exception(status: int, message: str | None = None) -> cudnnError:
    """The exception for a status, or else for its thousand."""
    kind = cudnnExceptions.get(status) or _CURRENT.get(status)
    return (kind or _CURRENT.get(status // 1000 * 1000, cudnnError))(status, message)


def cudnnCheckStatus(status: int | ctypes.c_int) -> None:
    """Raise the exception for a status of cuDNN R2 or cuDNN 9, unless it is 0."""
    if status:
        raise exception(status.value if isinstance(status, ctypes.c_int) else status)
