"""Let one function take the arguments of cuDNN R2 and of v6, and raise what both did."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import anydnn
from libcudnn import _errors

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_RENAMED = {"filterDesc": "wDesc", "filterData": "w", "upscaleA": "dilationA"}
_SYNONYMS = _RENAMED | {new: old for old, new in _RENAMED.items()}


def compatible(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Accept a renamed keyword under both its names, and raise `cudnnError` for a failure."""
    names = inspect.signature(function).parameters
    renamed = {other: name for name, other in _SYNONYMS.items() if name in names}

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> _Result:
        for other in keywords and renamed.keys() & keywords.keys():
            if renamed[other] not in keywords:
                keywords[renamed[other]] = keywords.pop(other)
        try:
            return function(*arguments, **keywords)
        except anydnn.CudnnError as error:
            raise _errors.exception(error.status, str(error)) from None
        except anydnn.ArgumentError as error:
            raise _errors.cudnnStatusBadParam(str(error)) from None
        except anydnn.OutOfMemoryError as error:
            raise _errors.cudnnStatusAllocFailed(4004, str(error)) from None
        except anydnn.CudaError as error:
            raise _errors.cudnnStatusExecutionFailed(str(error)) from None

    return wrapper


def or_in_r2(r2: Callable[..., None]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a function of v6 its older form too. The number of arguments tells them apart."""

    def decorate(v6: Callable[..., None]) -> Callable[..., None]:
        names = {form: list(inspect.signature(form).parameters) for form in (r2, v6)}
        forms = {len(names[form]): compatible(form) for form in names}
        usage = " or ".join(f"({', '.join(parameters)})" for parameters in names.values())

        @functools.wraps(v6)
        def dispatch(*arguments: object, **keywords: object) -> None:
            count = len(arguments) + len(keywords)
            if count not in forms:
                raise TypeError(f"{v6.__name__} takes {usage}, not {count} arguments")
            forms[count](*arguments, **keywords)

        dispatch.__doc__ = f"{v6.__doc__}\n\nIn R2 it takes ({', '.join(names[r2])})."
        return dispatch

    return decorate
