"""From a formula to an op whose operands broadcast, and to its gradient."""

import inspect
from collections.abc import Callable

import numpy as np

from anydnn.arrays import dtypes
from anydnn.arrays.host import HostData
from anydnn.arrays.view import Shape
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph.op import Arguments, Op, Traits
from anydnn.graph.pointwise import define
from anydnn.graph.trace import Rule, Trace
from anydnn.ops.scalars import COMPLEX_NUMBERS, as_float, is_number
from anydnn.problems import checks
from anydnn.problems.expression import Expression, inputs
from anydnn.problems.problem import Tensor


def pointwise(
    formula: Callable[..., Expression],
    masks: tuple[str, ...] = (),
    result: dtypes.DType | None = None,
    of_complex: Callable[..., Expression] | bool = False,
    is_real: bool = False,
) -> Op:
    """The op whose inputs are the parameters of `formula`. One that is None gets its default there.

    Those named in `masks` hold bool. The others are floats of one dtype, and all but one of them
    may be numbers. The result has that dtype too. If `result` gives another, it has no gradient.

    `of_complex` is the formula where some are complex, or True if that is the same. The others may
    then be real, with the same precision. The result is complex unless it `is_real`.
    """
    parameters = inspect.signature(formula).parameters
    floats = tuple(name for name in parameters if name not in masks)

    def state(t: Trace, *tensors: Tensor | None) -> Rule | None:
        given = {name: x for name, x in zip(parameters, tensors, strict=True) if x is not None}
        dtype = _checked_dtype(given, masks, bool(of_complex))
        chosen = of_complex if dtype.kind == "c" and callable(of_complex) else formula
        dtype = result or (dtypes.real_of(dtype) if is_real else dtype)
        symbols = dict(zip(given, inputs(len(given)), strict=True))
        rule = define(t, chosen(**symbols), given, broadcast_shape(given), dtype)
        return None if result else rule

    def numbers(arguments: Arguments) -> Arguments:
        found = {}
        for name in floats:
            if is_number(value := arguments[name]):
                found[name] = HostData(as_float(name, value), dtypes.FLOAT64)
            elif type(value) in COMPLEX_NUMBERS:
                found[name] = HostData(value, dtypes.COMPLEX128)
        return found

    trace = inspect.signature(state).parameters["t"]
    state.__signature__ = inspect.Signature([trace, *parameters.values()])  # type: ignore[attr-defined]
    traits = Traits(in_place=floats, pointwise=True, constants=floats if result else ())
    if len(floats) > 1:
        traits["prepare"] = numbers
    return Op(state, traits)


def _checked_dtype(
    given: dict[str, Tensor], masks: tuple[str, ...], takes_complex: bool
) -> dtypes.DType:
    """That in which the operands meet."""
    floats = {name: x for name, x in given.items() if name not in masks}
    arrays = {name: x for name, x in floats.items() if not x.on_host}
    if not arrays:
        raise ArgumentError(
            f"{' or '.join(floats)} must be an array; got only numbers. anydnn.zeros_like makes one"
        )
    dtype = next(iter(arrays.values())).dtype
    if not any(x.dtype.kind == "c" for x in floats.values()):
        checks.floats(**arrays)
    elif not takes_complex:
        checks.floats(**{name: x for name, x in floats.items() if x.dtype.kind == "c"})
    else:
        dtype = dtypes.complex_of(dtype)
        if any(dtypes.real_of(x.dtype) != dtypes.real_of(dtype) for x in arrays.values()):
            checks.floats_or_complex(**arrays)
    for name in masks:
        if given[name].dtype.kind != "b":
            raise DTypeError(f"{name} has dtype {given[name].dtype}; convert it to bool")
    return dtype


def broadcast_shape(given: dict[str, Tensor]) -> Shape:
    try:
        return np.broadcast_shapes(*(x.shape for x in given.values()))
    except ValueError:
        (first, lead), *others = ((name, x) for name, x in given.items() if not x.on_host)
        rest = " and ".join(f"{name} has {x.shape}" for name, x in others)
        raise ArgumentError(
            f"{first} has shape {lead.shape} and {rest}, which do not broadcast; counting from "
            "the last axis, sizes must be equal or 1"
        ) from None
