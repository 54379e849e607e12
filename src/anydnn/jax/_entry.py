"""From an op's arguments, some of them tracers, to a call of the primitive."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from anydnn import settings
from anydnn.arrays import dtypes, tracers
from anydnn.arrays.host import HostData, LiveData
from anydnn.arrays.indexing import Steps
from anydnn.arrays.jax import is_key
from anydnn.arrays.operands import is_array, prefixed
from anydnn.errors import ArgumentError, DTypeError, UnsupportedError
from anydnn.graph.op import NAMED_ERRORS, Arguments, Op, current, plain
from anydnn.jax import _random
from anydnn.jax._call import Call, Operand, Pass, run_checks, used
from anydnn.jax._primitive import bind
from anydnn.jax._random import Drawn, RandomState


class Done(NamedTuple):
    result: Any
    written: list[tuple[Any, Any]]
    """Each array that the op would have written, and its new value."""
    has_drawn: bool


def call(op: Op, arguments: Arguments) -> Any:
    """What the op's public function returns."""
    return call_purely(op, arguments, may_write=lambda _: False).result


def call_purely(op: Op, arguments: Arguments, may_write: Callable[[Any], bool]) -> Done:
    """`may_write` says whether the caller will take the new value of an array."""
    try:
        described, given, arrays = _described(op, arguments)
        written = [port.key for port in described.ports(described.outline.written)]
        if refused := [str(name) for name in written if not may_write(given[name])]:
            raise ArgumentError(
                f"would write {' and '.join(refused)} in place, which JAX does not allow; call "
                f"anydnn.jax.{op.name}, which returns the new values"
            )
    except NAMED_ERRORS as error:
        raise prefixed(error, f"{op.name}: ") from None
    outputs, count = bind(Pass(described), arrays), len(described.results)
    pairs = [(given[name], new) for name, new in zip(written, outputs[count:], strict=True)]
    return Done(described.outline.trace.packed(outputs[:count]), pairs, "rng" in described.shapes)


stop_gradient = jax.lax.stop_gradient


def viewed(array: Any, steps: Steps) -> Any:
    for step in steps:
        match step:
            case "reshape", shape:
                array = array.reshape(shape)
            case "permute", axes:
                array = array.transpose(axes)
            case "unsqueeze", axis:
                array = jnp.expand_dims(array, axis)
            case "select", axis, index:
                array = jax.lax.index_in_dim(array, index, axis, keepdims=False)
            case "slice", axis, *bounds:
                array = array[(*[slice(None)] * axis, slice(*bounds))]
            case _:
                raise NotImplementedError(step)
    return array


@contextmanager
def taking_every_call() -> Iterator[None]:
    """Calls on concrete arrays come here too, so that they may be sharded."""
    token = current.set(SimpleNamespace(call=call))
    try:
        yield
    finally:
        current.reset(token)


def _described(op: Op, arguments: Arguments) -> tuple[Call, dict[Any, Any], list[Any]]:
    """The call, its operands as they were given, and its arrays as JAX's."""
    _refuse(op, arguments)
    rng = arguments.get("rng")
    key = rng if is_key(rng) or isinstance(rng, Drawn | RandomState) else None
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
            arrays[name] = _random_state(op, arguments, value, key)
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
    return described, given, [jnp.asarray(array) for array in arrays.values()]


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


def _random_state(op: Op, arguments: Arguments, data: HostData, source: Any) -> Any:
    """The words of the pairs of a seed and a count that the op takes."""
    if isinstance(source, RandomState):
        return source.words
    if source is None:
        return data.values.view(np.uint32)
    words = source.words if isinstance(source, Drawn) else _random.seeded(source)
    return _random.operand(words, lambda rng: op.traits["prepare"](arguments | {"rng": rng})["rng"])


def _is_number(value: Any) -> bool:
    return isinstance(value, HostData) and value.values.dtype.kind in "fc" and not value.values.ndim


def _is_traced(value: Any) -> bool:
    return tracers.are_among({"": value})
