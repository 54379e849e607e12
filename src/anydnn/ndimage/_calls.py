"""From a call's arrays to the op. All that does not depend on their data is worked out once."""

import sys
import warnings
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from importlib import import_module
from typing import Any

import numpy as np

from anydnn import settings
from anydnn.arrays import tracers
from anydnn.arrays.operands import LIBRARIES, Opened, Reading, is_array
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph import primitives, trees
from anydnn.graph.lines import users_line
from anydnn.graph.op import BY_FUNCTION, NAMED_ERRORS, A, current, plain
from anydnn.graph.traced import Traced, described
from anydnn.ndimage import _arguments
from anydnn.ndimage._designs import Design
from anydnn.ndimage._recipes import COPY_OF_MASK, Window, prepare
from anydnn.ops.filter import ndimage
from anydnn.ops.transfer import to_numpy
from anydnn.problems.problem import Blend
from anydnn.runtime import cache

_LITERALS = frozenset([int, float, complex, str, bool, type(None)])
_SCIPYS = {"x": "input", "w": "weights", "out": "output"}
"""For the names of the op's operands, with which an error begins."""
_KEPT, _LARGEST_KEPT = 256, 1 << 16
"""How many kinds of call are remembered, and the most bytes of weights in one."""

_OP = BY_FUNCTION[ndimage]
_remembered = lru_cache(_KEPT, typed=True)(prepare)
_on_gpu: dict[Hashable, Window] = {}
"""Weights, by the key that their library reads from them."""


def run(
    name: str,
    describe: Callable[..., Design],
    input: A,
    output: Any,
    *arguments: Any,
    weights: Any = None,
    footprint: Any = None,
) -> A:
    """`arguments` are cval, and then those of `describe`."""
    try:
        x: Any = input
        key = None
        if type(weights) is type(x) is not np.ndarray and current.get() is None:
            key, found = _warm(describe, input, weights, output, arguments)
            if found is not None:
                return found
        try:
            ndim, dtype, _ = x.ndim, x.dtype, x.__dlpack__
        except AttributeError:
            x, ndim, dtype = _described("input", x)
        out = window = None
        if output is not None:
            out, output = _output(output)
        if weights is not None:
            window = _weights(weights, x)
        elif footprint is not None:
            window = _read("footprint", footprint)
        is_kept = not window or len(window[2] or b"") <= _LARGEST_KEPT
        if not _LITERALS.issuperset(map(type, arguments)):
            arguments = tuple(map(_frozen, arguments))
            is_kept = is_kept and _is_literal(arguments)
        recipe, w, is_promoted, is_mask = (_remembered if is_kept else prepare)(
            describe, ndim, dtype, output, out is not None, window, *arguments
        )
        if is_promoted:
            warnings.warn("promoting specified output dtype to complex", stacklevel=3)
        result: A = _call(x, recipe, w or weights, out, is_mask)
        if key and not (w or is_promoted):
            arrays = {"x": x, "recipe": recipe, "w": weights, "out": out}
            planned = _OP.planned(arrays, _OP.read(arrays), Blend.NONE)
            cache._keep(key, planned.program, is_new=False)
    except NAMED_ERRORS as error:
        message = str(error).removeprefix("ndimage: ").removeprefix("assignment: ")
        first, space, rest = message.partition(" ")
        message = f"{name}: {_SCIPYS.get(first, first)}{space}{rest}"
        raise type(error)(message).with_traceback(error.__traceback__) from None
    return result


def _warm(
    describe: object, x: A, w: Any, output: Any, arguments: tuple[Any, ...]
) -> tuple[Hashable, A | None]:
    """A key for the call's program, and the result if that has been kept.

    It is for weights on the GPU, where a small filter would spend most of its time on the host.
    """
    out, types = output if type(output) is type(x) else None, tuple(map(type, arguments))
    if out is not output or out is x or not _LITERALS.issuperset(types):
        return None, None
    try:
        reading = Reading((x, w, out), _OP.array_names)
    except Exception:  # JAX traces them, or the longer way will say what is wrong
        return None, None
    key = describe, reading.key, arguments, types, settings.current()
    if (program := cache._find(key)) is None:
        return key, None
    try:
        program.run(reading.holders, reading.pointers, 1.0, 0.0)
    except ArgumentError:  # `out` overlaps an operand, and nothing has run
        return None, None
    result: A = program.results(reading.holders, out)
    return key, result


def _call(x: Any, recipe: Any, w: Any, out: Any, is_mask: bool) -> Any:
    if is_mask:
        mask = _call(x, recipe, w, None, False) != 0
        return mask if out is None else _call(mask, COPY_OF_MASK, None, out, False)
    dask = sys.modules.get("dask.array")
    if dask and isinstance(x, dask.Array):
        if out is not None:
            raise ArgumentError("cannot write to output for a Dask array; use the result")
        return import_module("anydnn.dask._filters").lazily(x, recipe, w)
    if out is None:
        return ndimage(x, recipe, w)
    if out is not x and current.get() is None:
        try:
            return ndimage(x, recipe, w, out)
        except ArgumentError:  # it may overlap an operand, which takes long to find out beforehand
            if tracers.are_among({"": (x, w, out)}):
                raise
    elif tracers.are_among({"": (x, w, out)}):
        return ndimage(x, recipe, w, out)  # it says why it cannot write
    shape, wanted = described("output", out)[0].shape, described("input", x)[0].shape
    if shape != wanted:
        raise ArgumentError(f"output must have the input's shape {wanted}; got {shape}")
    is_packed = isinstance(out, np.ndarray) and not (out.dtype.isnative and out.flags.aligned)
    if isinstance(out, Traced) or (is_packed and out.flags.writeable):
        out[...] = ndimage(x, recipe, w)
    else:
        primitives.assignment(out, ndimage(x, recipe, w), ())
    return out


def _described(name: str, value: Any) -> tuple[Any, int, Any]:
    """With its rank and dtype. As in SciPy, what is no array becomes a NumPy array."""
    dask = sys.modules.get("dask.array")
    if dask and isinstance(value, dask.Array):
        return value, value.ndim, value.dtype
    array = value if is_array(value) else _as_numpy(name, value)
    view, _ = described(name, array)
    return array, view.ndim, view.dtype


def _output(output: Any) -> tuple[Any, Any]:
    """The array, if it is one, and the dtype."""
    if hasattr(output, "__getitem__") and hasattr(output, "dtype") and not isinstance(output, type):
        return output, output.dtype
    if is_array(output):
        return output, described("output", output)[0].dtype
    return None, output if isinstance(output, Hashable) else repr(output)


def _weights(value: Any, x: Any) -> Window:
    """Those on the host are read now, unless a gradient or a later replay may need them."""
    scope = current.get()
    if type(value) is not np.ndarray and is_array(value):
        try:
            key = LIBRARIES[type(value)].read(value)[2]
        except Exception:
            if not (isinstance(value, Traced) or tracers.are_among({"": value})):
                Opened.of("weights", value)  # for its error
            return value.shape, value.dtype, None
        if window := _on_gpu.get(key):
            return window
        view, device = described("weights", value)
        if device.is_gpu:
            if len(_on_gpu) >= _KEPT:
                _on_gpu.clear()
            return _on_gpu.setdefault(key, (view.shape, view.dtype, None))
    if scope is not None and is_array(value) and not tracers.are_among({"": x}):
        is_parameter = id(value) in getattr(scope, "parameters", ())
        if is_parameter or (_graph() and not described("input", x)[1].is_gpu):
            view, _ = described("weights", value)
            return view.shape, view.dtype, None
    return _read("weights", value)


def _read(name: str, value: Any) -> Window:
    if current.get() is None:
        return _contents(name, value)
    return _guarded(value, partial(_contents, name))  # type: ignore[no-any-return]


def _contents(name: str, value: Any) -> Window:
    if type(value) is not np.ndarray:
        value = _as_numpy(name, value)
    return value.shape, value.dtype, value.tobytes()


def _as_numpy(name: str, value: Any) -> np.ndarray:
    if tracers.are_among({"": value}):
        raise ArgumentError(f"{name} must be one array or known numbers, but JAX traces it")
    if is_array(value) and not isinstance(value, np.ndarray):
        return to_numpy(value)
    try:
        # A wrapper's own array may be replaced, which a capture would not see.
        array = np.array(value, copy=True if _graph() else None, subok=True)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(
            f"{name} must be an array or nested lists of numbers: {error}"
        ) from None
    if isinstance(array, np.ma.MaskedArray):
        raise DTypeError(f"{name} is a masked array, and masks are not read; use its filled()")
    _arguments.number_type(name, array.dtype)
    return np.asarray(array)


def _frozen(value: Any) -> Any:
    if _is_literal(value):
        return value
    if tracers.are_among({"": value}):
        raise ArgumentError("JAX may trace only the input and the weights; make the rest static")
    leaves = () if current.get() is None else trees.leaves(value).values()
    if any(isinstance(leaf, Traced) for leaf in leaves):
        raise ArgumentError(
            f"only the input and the weights may be traced ({users_line()}), so pass the rest as "
            "Python numbers. To fit a parameter such as sigma, compute weights from it and call "
            "convolve1d"
        )
    return plain(value) if isinstance(value, np.generic) else _guarded(value, _numbers)


def _numbers(value: Any) -> Any:
    """As `plain`, and for the likes of xarray's and pandas' arrays too."""
    if isinstance(value, list | tuple):
        return tuple(map(_numbers, value))
    is_wrapper = hasattr(value, "__array__") and not is_array(value)
    return plain(np.asanyarray(value) if is_wrapper else value)


def _guarded(value: Any, read: Callable[[Any], Any]) -> Any:
    """``read(value)``. A capture is traced again once that has changed."""
    then = read(value)
    if graph := _graph():
        graph.guards[id(value)] = lambda: read(value) == then
    return then


def _is_literal(value: Any) -> bool:
    return all(map(_is_literal, value)) if type(value) is tuple else type(value) in _LITERALS


def _graph() -> Any:
    """That of a capture. Inside JAX's transformations, what is current may have none."""
    graph = getattr(current.get(), "graph", None)
    return graph if graph and graph.is_symbolic else None
