"""`convolve` and `correlate` of ``scipy.signal``, on arrays of any library and device.

They have SciPy's signatures, defaults and results. They also have gradients, and work inside
`anydnn.capture`, under JAX's transformations and on Dask arrays.
"""

import math
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np

from anydnn import lazy, settings
from anydnn.arrays.operands import is_array, prefixed
from anydnn.arrays.view import Shape
from anydnn.errors import ArgumentError
from anydnn.graph.op import NAMED_ERRORS, current
from anydnn.graph.traced import described
from anydnn.ops import signal
from anydnn.problems import checks
from anydnn.problems.window import Padding

__all__ = ["convolve", "correlate"]

if not TYPE_CHECKING:
    __getattr__ = lazy.absent(
        __name__,
        {"fftconvolve oaconvolve": "Use convolve, which takes an FFT where that is faster"},
        "It has only convolve and correlate, for any number of axes; call SciPy for the rest",
    )

A = TypeVar("A")
Mode = Literal["full", "valid", "same"]
Method = Literal["auto", "direct", "fft"]


def convolve(in1: A, in2: object, mode: Mode = "full", method: Method = "auto") -> A:
    """The convolution ``y[i] = sum over j of in1[j] * in2[i - j]``, with zeros beyond the edges.

    Parameters
    ----------
    in1, in2 : arrays with the same number of axes, on one device
        The smaller may be longer than 1 on up to three axes; with "same", that goes for `in2`.
    mode : "full", "valid" or "same"
        "full" gives every sum that has a term, and "valid" those that need no zeros, for which one
        array must be as large as the other on every axis. "same" gives the middle of "full", in
        the shape of `in1`.
    method : "auto", "direct" or "fft"
        "auto" takes an FFT where that is much faster. With any of them, integers are exact, and a
        NaN in the larger array reaches only the sums that it is in.

    Returns
    -------
    array
        In the library of `in1`, with NumPy's common dtype of the two.

    Examples
    --------
    >>> convolve(np.array([1, 2, 3]), np.array([1, 10]))
    array([ 1, 12, 23, 30])
    """
    return _call(signal.convolve, in1, in2, mode, method)  # type: ignore[no-any-return]


def correlate(in1: A, in2: object, mode: Mode = "full", method: Method = "auto") -> A:
    """The cross-correlation: `convolve` with `in2` reversed and conjugated.

    Examples
    --------
    >>> correlate(np.array([1.0, 2.0, 3.0]), np.array([1.0, 10j]), "valid")
    array([1.-20.j, 2.-30.j])
    """
    return _call(signal.correlate, in1, in2, mode, method)  # type: ignore[no-any-return]


def _call(op: Callable[..., Any], in1: Any, in2: Any, mode: object, method: object) -> Any:
    try:
        method = checks.choice("method", method, ("auto", "direct", "fft"))
        (in1, first), (in2, second) = _operand("in1", in1), _operand("in2", in2)
        geometry = _geometry(first, second, checks.choice("mode", mode, ("full", "valid", "same")))
    except NAMED_ERRORS as error:
        raise prefixed(error, f"{op.__name__}: ") from None
    dask = sys.modules.get("dask.array")
    if dask and (isinstance(in1, dask.Array) or isinstance(in2, dask.Array)):
        op = import_module("anydnn.dask._signal").lazy(op)
    elif _holds_integers(in1) and _holds_integers(in2) and current.get() is None:
        op = partial(op, gives=np.result_type(in1, in2).name)
        in1, in2 = _narrowed(in1), _narrowed(in2)
    if method == "auto":
        return op(in1, in2, *geometry)
    with settings.under(settings.current()._replace(fft=method == "fft")):
        return op(in1, in2, *geometry)


def _holds_integers(array: Any) -> bool:
    return type(array) is np.ndarray and array.dtype.kind in "iu"


def _narrowed(integers: np.ndarray) -> np.ndarray:
    """In 16 bits if the values fit, since wider integers take several convolutions."""
    if integers.itemsize <= 2:
        return integers
    low, high = int(integers.min()), int(integers.max())
    dtype = np.int16 if low < 0 else np.uint16
    fits = np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max
    return integers.astype(dtype) if fits else integers


def _operand(name: str, value: Any) -> tuple[Any, Shape]:
    """As in SciPy, what is no array becomes a NumPy array."""
    if hasattr(value, "__dlpack__") and hasattr(value, "shape"):
        return value, tuple(value.shape)
    if (dask := sys.modules.get("dask.array")) and isinstance(value, dask.Array):
        return value, value.shape
    if is_array(value):
        return value, described(name, value)[0].shape
    try:
        # A wrapper's own array may be replaced, which a capture would not see.
        array = np.array(value, copy=True if current.get() else None, subok=True)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"{name} must be an array or lists of numbers: {error}") from None
    return array, array.shape


@lru_cache(256)
def _geometry(first: Shape, second: Shape, mode: str) -> tuple[Padding, bool]:
    """The padding of the array that the other slides over, and whether that is the second."""
    shapes = f"in1 has shape {first} and in2 has {second}"
    if len(first) != len(second) or 0 in first + second:
        raise ArgumentError(f"{shapes}; they need the same number of axes, and none empty")
    if any(n != n for n in first + second):
        raise ArgumentError(f"{shapes}; call compute_chunk_sizes() on a Dask array first")
    if mode == "same":
        return tuple((k // 2, (k - 1) // 2) for k in second), False
    swaps = math.prod(second) > math.prod(first)
    signal, kernel = (second, first) if swaps else (first, second)
    if mode == "full":
        return tuple((k - 1, k - 1) for k in kernel), swaps
    if any(k > n for n, k in zip(signal, kernel, strict=True)):
        raise ArgumentError(f"{shapes}; for 'valid', one must be at least as large on every axis")
    return ((0, 0),) * len(first), swaps
