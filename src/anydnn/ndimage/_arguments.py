"""SciPy's arguments, checked and put into our terms. Sequences have become tuples by now."""

import math
from collections.abc import Sequence
from contextlib import suppress
from numbers import Complex
from typing import Any

from anydnn.arrays import dtypes
from anydnn.arrays.dtypes import DType
from anydnn.arrays.view import Shape
from anydnn.errors import ArgumentError, DTypeError, UnsupportedError
from anydnn.ops.filter import Fields
from anydnn.problems import checks

MOST_AXES = 3
_MODES = {
    "reflect": "symmetric",
    "constant": "zeros",
    "nearest": "replicate",
    "mirror": "reflect",
    "wrap": "circular",
    "grid-mirror": "symmetric",
    "grid-constant": "zeros",
    "grid-wrap": "circular",
}


def number_type(name: str, dtype: Any) -> DType:
    with suppress(DTypeError):
        found = dtypes.parse(dtype)
        found = found if found.isnative else found.newbyteorder("=")
        if found.kind in "biu" or found.char in "FD" or found in dtypes.FLOATS:
            return found
    raise DTypeError(f"{name} must hold bool, integers, floats or complex numbers; got {dtype}")


def axis(value: Any, ndim: int) -> int:
    (found,) = checks.axes("axis", checks.integer("axis", value), ndim)
    return found


def axes(value: Any, ndim: int) -> Sequence[int]:
    """In the order given."""
    if value is None:
        return range(ndim)
    given = value if isinstance(value, tuple) else (value,)
    if given:
        checks.axes("axes", given, ndim)
    return [item % ndim for item in given]


def each(name: str, value: Any, count: int) -> tuple[Any, ...]:
    """One value for all `count` axes, or one for each."""
    items = value if isinstance(value, tuple) else (value,) * count
    if len(items) != count:
        raise ArgumentError(
            f"{name} must be one value, or one for each of the {count} filtered axes; got {value!r}"
        )
    return items


def mode(value: Any) -> str:
    return _MODES[checks.choice("mode", value, _MODES)]


def modes(value: Any, count: int) -> list[str]:
    return list(map(mode, each("mode", value, count)))


def cval(value: Any) -> tuple[float, float]:
    """Its real and imaginary parts. There is just one NaN, so that it finds its plan again."""
    if not isinstance(value, Complex):
        raise ArgumentError(f"cval must be a number; got {value!r}")
    number = complex(value)
    first, second = (math.nan if math.isnan(part) else part for part in (number.real, number.imag))
    return first, second


def stage(
    kind: str,
    ndim: int,
    along: Sequence[int],
    sizes: Sequence[int],
    origins: Sequence[Any],
    boundary: str,
    flip: bool = False,
) -> Fields:
    """A window with these `sizes` and `origins` `along` some axes, and one tap on the others."""
    size, before = [1] * ndim, [0] * ndim
    for a, taps, origin in zip(along, sizes, origins, strict=True):
        shift = checks.integer("origin", origin)
        if not -(taps // 2) <= shift <= (taps - 1) // 2:
            raise ArgumentError(
                f"origin must lie in [{-(taps // 2)}, {(taps - 1) // 2}] for a window of {taps}; "
                f"got {shift}"
            )
        size[a], before[a] = taps, (taps - 1) // 2 - shift if flip else taps // 2 + shift
    return kind, tuple(size), tuple(before), boundary


def window(
    kind: str,
    name: str,
    shape: Shape,
    ndim: int,
    chosen: Any,
    origin: Any,
    boundary: Any,
    flip: bool = False,
) -> Fields:
    """For the weights or the footprint called `name`, on the `chosen` axes."""
    along = axes(chosen, ndim)
    if len(shape) != len(along) or 0 in shape:
        raise ArgumentError(
            f"{name} must have {len(along)} axes, one for each filtered axis, and none empty; got "
            f"shape {shape}. To filter only some axes of the input, name them in axes"
        )
    if sum(n > 1 for n in shape) > MOST_AXES:
        raise UnsupportedError(
            f"{name} may be longer than 1 on at most {MOST_AXES} axes; got shape {shape}"
        )
    if isinstance(boundary, tuple):
        raise ArgumentError(f"mode must be one name for all axes of {name}; got {boundary!r}")
    origins = each("origin", origin, len(along))
    # SciPy takes the window's axes in ascending order. Its origins follow `axes`, unless those
    # are all the input's.
    if len(along) < ndim:
        origins = tuple(origins[along.index(a)] for a in sorted(along))
    return stage(kind, ndim, sorted(along), shape, origins, mode(boundary), flip)
