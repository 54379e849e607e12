"""From a design and the dtypes of a call to the op's arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.dtypes import DType
from anydnn.arrays.host import HostData
from anydnn.arrays.view import Shape
from anydnn.errors import ArgumentError, DTypeError
from anydnn.ndimage import _arguments
from anydnn.ndimage._designs import Design, Given
from anydnn.ops.filter import Recipe
from anydnn.problems.filter import EXTREMES

Window = tuple[Shape, Any, bytes | None]
"""The shape and dtype of weights or a footprint, and their bytes if they are on the host."""

_EXACT = 1 << 20
"""Up to here float32 holds an integer result with room for the rounding of its sum."""
COPY_OF_MASK = Recipe(((("max", (), (), "replicate"),),), (0.0, 0.0), "bool", "bool", False, None)


class Prepared(NamedTuple):
    recipe: Recipe
    w: HostData | None
    is_promoted: bool
    """Whether the result is complex though a real dtype was asked for."""
    is_mask: bool
    """Whether the recipe gives bytes, and the result is true where they are not 0."""


def prepare(
    describe: Callable[..., Design],
    ndim: int,
    dtype: Any,
    output: Any,
    is_fixed: bool,
    window: Window | None,
    cval: Any,
    *arguments: Any,
) -> Prepared:
    """`output` is None or a dtype, which `is_fixed` if it is that of an array."""
    source, shape, values = _arguments.number_type("input", dtype), None, None
    has_complex_weights, fill = False, _arguments.cval(cval)
    if fill[1] and source.kind != "c":
        raise ArgumentError(f"cval must be real, as the input is; got {cval!r}")
    if window:
        shape, kind, data = tuple(window[0]), window[1], window[2]
        has_complex_weights = _arguments.number_type("weights", kind).kind == "c"
        values = None if data is None else np.frombuffer(data, kind).reshape(shape)
    is_complex = has_complex_weights or source.kind == "c"
    result = source if output is None else _arguments.number_type("output", output)
    is_promoted = is_complex and output is not None and result.kind != "c"
    if is_promoted and (is_fixed or isinstance(output, str)):
        raise DTypeError(f"output must be complex, as the result is; got {result}")
    result = _complex(result) if is_complex else result

    design = describe(Given(ndim, result, shape, values), *arguments)
    terms, values, flip, may_transform = design = design if any(design.terms) else _copy(result)
    stages = [stage for term in terms for stage in term]
    if all(mode != "zeros" for *_, mode in stages):
        fill = (0.0, 0.0)
    is_extreme = stages[0][0] in EXTREMES
    # Between passes SciPy keeps bool in bytes, so that slopes of opposite sign still cancel.
    is_mask = result.kind == "b" and not is_extreme and len(terms) == 1 < len(stages)
    result = dtypes.UINT8 if is_mask else result
    if is_extreme and values is not None and source.kind in "iu" and abs(fill[0]) < 2**63:
        fill = float(np.int64(fill[0]).astype(source)), 0.0  # as SciPy casts it for a footprint
    arithmetic = _integer_type(source, result, fill[0]) if is_extreme else None
    if arithmetic is None:
        arithmetic = _float_type(source, result, fill[0], design)
    w = nonzeros = None
    conjugates = has_complex_weights and not flip
    if values is not None:
        stored = _complex(arithmetic) if values.dtype.kind == "c" else arithmetic
        values = values.conj() if conjugates else values
        w = HostData(values.reshape(-1), dtypes.UINT8 if is_extreme else stored)
        nonzeros = int(np.count_nonzero(w.values != 0)) if len(stages) == 1 else None
    arithmetic = _complex(arithmetic) if result.kind == "c" else arithmetic
    fields = result.name, arithmetic.name, flip, nonzeros, may_transform, conjugates and w is None
    return Prepared(Recipe(terms, fill, *fields), w, is_promoted, is_mask)


def _copy(result: DType) -> Design:
    """A window of one cell. An extreme keeps every integer exact."""
    return Design(((("mean" if result.kind == "c" else "max", (), (), "replicate"),),))


def _complex(dtype: DType) -> DType:
    return np.promote_types(dtypes.FLOAT32 if dtype.itemsize == 2 else dtype, np.complex64)


def _integer_type(source: DType, result: DType, cval: float) -> DType | None:
    """One that holds the input, the result and `cval`, if there is one."""
    if source.kind not in "biu" or result.kind not in "biu":
        return None
    both = np.promote_types(source, result)
    if both.kind == "f" or not cval.is_integer():
        return None
    low, high = dtypes.limits(both)
    return both if low <= cval <= high else None


def _float_type(source: DType, result: DType, cval: float, design: Design) -> DType:
    """float32, unless a dtype or an integer result needs more."""
    if any(dtype.itemsize > {"c": 8, "f": 4}.get(dtype.kind, 2) for dtype in (source, result)):
        return dtypes.FLOAT64
    if result.kind not in "biu":
        return dtypes.FLOAT32
    stages = design.terms[0]
    if source.kind not in "biu" or (stages[0][0] == "sum" and design.values is None):
        return dtypes.FLOAT64
    if design.values is not None:
        gain = float(np.abs(design.values.astype(float)).sum())
    else:  # a sum for a mean is whole, and so float32 holds far more of it
        gain = max(max(size, default=1) for _, size, _, _ in stages) / 16
    largest = max(256.0 ** max(source.itemsize, result.itemsize), abs(cval))
    return dtypes.FLOAT32 if largest * gain <= _EXACT else dtypes.FLOAT64
