"""Indexing, reshaping and transposing, as steps that can be taken from any `View` of one shape."""

import math
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from anydnn.arrays.dtypes import UINT8
from anydnn.arrays.view import Shape, View
from anydnn.errors import ArgumentError, DTypeError

V = TypeVar("V", bound=View)
Step = tuple[Any, ...]
"""The name of a method of `View`, and its arguments."""
Steps = tuple[Step, ...]


def follow(view: V, steps: Sequence[Step]) -> V | None:
    """None if a reshape on the way takes a copy."""
    for method, *arguments in steps:
        view = getattr(view, method)(*arguments)
        if view is None:
            return None
    return view


def shape_after(shape: Shape, steps: Steps) -> Shape:
    for method, *arguments in steps:
        if method == "reshape":
            (shape,) = arguments
        else:
            shape = getattr(View(shape, (0,) * len(shape), UINT8), method)(*arguments).shape
    return shape


def inverse(shape: Shape, steps: Steps) -> Steps | None:
    """The way back to `shape`. There is none if the steps leave elements out, or reverse them."""
    back: list[Step] = []
    for step in steps:
        after = shape_after(shape, (step,))
        if math.prod(after) != math.prod(shape) or (step[0] == "slice" and step[-1] < 0):
            return None
        if step[0] == "permute":
            back.append(("permute", tuple(sorted(range(len(shape)), key=step[1].__getitem__))))
        elif after != shape:
            back.append(("reshape", shape))
        shape = after
    return tuple(reversed(back))


def indexed(shape: Shape, key: Any) -> Steps:
    """By integers, slices, ``...`` and ``None``."""
    items = list(key) if isinstance(key, tuple) else [key]
    spare = len(shape) - sum(item is not None and item is not ... for item in items)
    if spare < 0 or sum(item is ... for item in items) > 1:
        raise IndexError(f"too many indices for shape {shape}")
    steps: list[Step] = []
    source = axis = 0
    for item in items:
        if item is ...:
            source, axis = source + spare, axis + spare
        elif item is None:
            steps.append(("unsqueeze", axis))
            axis += 1
        elif isinstance(item, slice):
            if (bounds := _bounds(item)) != (None, None, 1):
                steps.append(("slice", axis, *bounds))
            source, axis = source + 1, axis + 1
        elif (
            isinstance(item, bool)
            or getattr(item, "shape", ()) != ()
            or not hasattr(item, "__index__")
        ):
            raise DTypeError(
                f"an index takes integers, slices, ... and None; got {_named(item)}. To pick by an "
                "array or a list, call anydnn.take, or anydnn.where for a mask"
            )
        elif not -shape[source] <= operator.index(item) < shape[source]:
            raise IndexError(f"index {item} is out of range for axis {source} of shape {shape}")
        else:
            steps.append(("select", axis, range(shape[source])[item]))
            source += 1
    return tuple(steps)


def reshaped(shape: Shape, given: tuple[Any, ...]) -> Steps:
    """One of the sizes may be -1."""
    sizes = given = _integers("reshape: shape", given)
    known = math.prod(n for n in sizes if n != -1)
    if sizes.count(-1) == 1 and known > 0:
        sizes = tuple(math.prod(shape) // known if n == -1 else n for n in sizes)
    if min(sizes, default=0) < 0 or math.prod(sizes) != math.prod(shape):
        raise ArgumentError(f"reshape: shape {shape} cannot become {given}")
    return (("reshape", sizes),)


def transposed(shape: Shape, axes: tuple[Any, ...]) -> Steps:
    """With no axes, they are reversed."""
    ndim = len(shape)
    axes = () if len(axes) == 1 and axes[0] is None else axes
    order = _integers("transpose: axes", axes) or tuple(reversed(range(ndim)))
    order = tuple(axis + ndim if axis < 0 else axis for axis in order)
    if sorted(order) != list(range(ndim)):
        raise ArgumentError(
            f"transpose: axes must be a new order of all {ndim} axes, as for PyTorch's permute; "
            f"got {axes}"
        )
    return (("permute", order),)


def _named(item: Any) -> str:
    return (
        f"an array of shape {tuple(item.shape)}"
        if hasattr(item, "ndim") and item.ndim
        else repr(item)
    )


def _bounds(item: slice) -> tuple[int | None, int | None, int]:
    parts = item.start, item.stop, item.step
    try:
        start, stop, step = (None if n is None else operator.index(n) for n in parts)
    except TypeError:
        raise DTypeError(f"a slice must be made of integers; got {item!r}") from None
    if step == 0:
        raise ArgumentError(f"the step of a slice must not be 0; got {item!r}")
    return start, stop, step or 1


def _integers(name: str, values: tuple[Any, ...]) -> Shape:
    """Given one by one or as a sequence, as NumPy's methods take them."""
    is_sequence = len(values) == 1 and isinstance(values[0], tuple | list | np.ndarray)
    spread = np.atleast_1d(np.array(values[0], object)) if is_sequence else values
    try:
        return tuple(map(operator.index, spread))
    except TypeError:
        raise DTypeError(f"{name} must be made of integers; got {list(spread)}") from None
