"""From an op's arguments, some of them tracers, to a call of the primitive."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anydnn import settings
from anydnn.arrays import dtypes, tracers
from anydnn.arrays.host import HostData, LiveData
from anydnn.arrays.jax import is_key, seed_words
from anydnn.arrays.operands import is_array, prefixed
from anydnn.errors import ArgumentError, DTypeError, UnsupportedError
from anydnn.graph.op import NAMED_ERRORS, Arguments, Op, current, plain
from anydnn.jax._call import Call, Operand, Pass, run_checks, used
from anydnn.jax._primitive import bind
from anydnn.nn import calling


@dataclass(frozen=True)
class RandomState:
    """An `rng` that is already the operand of a call, so that a second call has the same mask."""

    words: Any


def call(op: Op, arguments: Arguments) -> Any:
    """What the op's public function returns."""
    return call_purely(op, arguments, refuses_writes=True)[0]


def call_purely(op: Op, arguments: Arguments, refuses_writes: bool) -> tuple[Any, list[Any]]:
    """The op's result, and new values for the operands that it would write."""
    try:
        described, arrays = _described(op, arguments)
        if refuses_writes and (written := described.outline.written):
            raise ArgumentError(
                f"would write {' and '.join(written)} in place, which JAX does not allow; call "
                f"anydnn.jax.{op.name}, which returns the new values"
            )
    except NAMED_ERRORS as error:
        raise prefixed(error, f"{op.name}: ") from None
    outputs, count = bind(Pass(described), arrays), len(described.results)
    return described.outline.trace.packed(outputs[:count]), outputs[count:]


@contextmanager
def taking_every_call() -> Iterator[None]:
    """Calls on concrete arrays come here too, so that they may be sharded."""
    token = current.set(SimpleNamespace(call=call))
    try:
        yield
    finally:
        current.reset(token)


def _described(op: Op, arguments: Arguments) -> tuple[Call, list[Any]]:
    _refuse(op, arguments)
    rng = arguments.get("rng")
    key = rng if is_key(rng) or isinstance(rng, RandomState) else None
    if key is not None:
        arguments = arguments | {"rng": 0}
    bundled = op.traits.get("bundles", ())
    for name in op.inputs:
        value = arguments[name]
        if name not in bundled and isinstance(value, list | tuple) and _is_traced(value):
            arguments = arguments | {name: jnp.asarray(value)}
    given, descriptions = op.arrays(arguments, keeps_arrays=True)
    operands, arrays = [], {}
    for name, value in given.items():
        if name == "rng" and value is not None:
            arrays[name] = _random_state(value, key)
            operands.append(Operand(name, value.values.shape, value.values.dtype))
        elif _is_number(value):
            operands.append(Operand(name, (), value.values.dtype, value.values.item()))
        elif value is not None:
            arrays[name] = _array(name, value, op, given)
            operands.append(Operand(name, tuple(arrays[name].shape), arrays[name].dtype))
    described = Call(
        op,
        {name: plain(arguments[name]) for name in op.parameter_names},
        tuple(operands),
        dict(zip(bundled, descriptions, strict=True)),
        op.blend(arguments)[1],
        settings.current(),
    )
    _check(described, arrays, isinstance(given.get("rng"), LiveData))
    return described, [jnp.asarray(array) for array in arrays.values()]


def _refuse(op: Op, arguments: Arguments) -> None:
    if arguments.get("out") is not None:
        advice = "use the result" if "out" in op.defaults else "use JAX's x.at[...].set(...)"
        raise ArgumentError(f"cannot write to out inside JAX's transformations; {advice}")
    for name in (*op.parameter_names, *("alpha", "beta") * op.blends):
        if _is_traced(arguments[name]):
            raise ArgumentError(
                f"{name} is traced by JAX, but must be known when the call is compiled; make it a "
                "static argument or a constant"
            )
    if _is_traced(rng := arguments.get("rng")) and not is_key(rng):
        raise ArgumentError(f"rng must be one key, such as jax.random.key(seed); got {rng!r}")


def _check(described: Call, arrays: dict[str, Any], is_drawn: bool) -> None:
    planned = described.outline
    tensors = planned.operands.tensors
    if is_drawn and tensors["rng"].storage in used(planned.trace):
        raise ArgumentError(tracers.FROZEN_MASK)
    for _, _, dtype in described.results:
        if dtypes.real_of(dtype) == dtypes.FLOAT64 and not jax.config.jax_enable_x64:
            raise DTypeError(f"the result would be {dtype}, which needs JAX's jax_enable_x64")
    known = {tensors[n].storage: a for n, a in arrays.items() if isinstance(a, np.ndarray)}
    run_checks(planned.trace, known)


def _array(name: str, value: Any, op: Op, others: dict[str, Any]) -> Any:
    """A JAX array, or a NumPy array with the dtype that JAX will give it."""
    value = value.values if isinstance(value, HostData) else value
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind != "i" and calling.mode.get() is not None:
            raise DTypeError(
                f"{name} belongs to a layer, which may change it where a compiled function would "
                "not see that. Inside JAX's transformations, call the ops with JAX arrays"
            )
        if value.dtype.kind not in "biufc" and value.dtype not in dtypes.FLOATS:
            raise DTypeError(f"{name} must hold numbers; got {value.dtype}")
        narrowed = np.asarray(value, jax.dtypes.canonicalize_dtype(value.dtype), order="C")
        if value.dtype.kind in "iu" and not np.array_equal(narrowed, value):
            raise ArgumentError(f"{name} does not fit {narrowed.dtype}; set JAX's jax_enable_x64")
        return narrowed
    if not isinstance(value, jax.Array):
        kind = type(value).__name__
        if is_array(value):
            raise DTypeError(
                f"{name} is a {kind}, whose later changes a compiled function would miss. Inside "
                "JAX's transformations, call the ops with JAX arrays"
            )
        raise DTypeError(f"{name} must be an array; got {kind}")
    if not isinstance(value.dtype, np.dtype):
        raise DTypeError(f"{name} must hold numbers; got {value.dtype}")
    if not all(isinstance(n, int) for n in value.shape):
        raise UnsupportedError(f"{name} has the symbolic shape {value.shape}; export a fixed one")
    if "pointwise" in op.traits and value.weak_type and value.dtype != np.bool_:
        # It stands for a Python number, so it takes the dtype of the others.
        arrays = (a for a in others.values() if isinstance(a, jax.Array | np.ndarray))
        strong = (a for a in arrays if not getattr(a, "weak_type", False))
        dtype = next((a.dtype for a in strong if dtypes.has_gradient(a.dtype)), value.dtype)
        like = dtypes.complex_of if value.dtype.kind == "c" else dtypes.real_of
        return value.astype(like(dtype))
    return value


def _random_state(data: HostData, key: Any) -> Any:
    """Pairs of a seed and a count, as 32-bit words, which JAX has in every mode.

    With a key, `data` was made for the seed 0, and the key's seed is added to each of its seeds.
    """
    if isinstance(key, RandomState):
        return key.words
    words = data.values.view(np.uint32).reshape(-1, 4)
    if key is None:
        return words.reshape(-1)
    high, low = seed_words(key)
    lows = low + words[:, 0]
    highs = high + words[:, 1] + (lows < low).astype(np.uint32)
    return jnp.stack([lows, highs, words[:, 2], words[:, 3]], 1).reshape(-1)


def _is_number(value: Any) -> bool:
    return isinstance(value, HostData) and value.values.dtype.kind in "fc" and not value.values.ndim


def _is_traced(value: Any) -> bool:
    return tracers.are_among({"": value})
