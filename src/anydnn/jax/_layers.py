"""Running a layer, or an optimizer's step, on JAX's arrays without changing anything.

The ordinary code runs on a private copy. Where an op would write into one of the copy's arrays, or
draw from one of its generators, the new value is noted. It goes into the copy that is returned.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from anydnn.arrays import dtypes, jax_private
from anydnn.arrays.operands import is_array
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph import custom
from anydnn.graph.lines import users_line
from anydnn.graph.nodes import Graph
from anydnn.graph.op import Arguments, Op, current
from anydnn.graph.scope import Scope
from anydnn.jax import _entry, _random, _trees
from anydnn.nn.layer import Layer

_CLOSED_OVER = (
    "belongs to a layer outside JAX, whose later changes a compiled function would miss. Pass the "
    "model as an argument, or take a snapshot first: model = jax.device_put(model)"
)


class Pure(Scope):
    """While it is current, every op is a call of JAX's, and arrays are JAX's own.

    Attributes
    ----------
    copy : object
        The private copy of what was given.
    """

    def __init__(self, name: str, given: Any, trained: Iterable[Any] = ()) -> None:
        """Of the arrays of `given`, a gradient reaches only those that are `trained`."""
        super().__init__(name, Graph(is_symbolic=False))
        parts, flowing = _trees.Parts(given), set(map(id, trained))
        refuse_closed_over(name, dict(zip(_trees.names(parts.form), parts.held, strict=True)))
        leaves = [
            x if id(held) in flowing else jax.lax.stop_gradient(x)
            for held, x in zip(parts.held, map(jnp.asarray, parts.leaves), strict=True)
        ]
        self.copy = _trees.unflatten(parts.form, leaves)
        self._start = _trees.Parts(self.copy)
        self._own = dict.fromkeys(self._start.places)
        """The identities of what may change. A value keeps its array alive."""
        self._next: dict[int, Any] = {}
        """What has become of each array that was written."""
        self._leaves = self._start.leaves
        self._trace = jax_private.get_opaque_trace_state()
        self._hides_gradients = False

    def finished(self) -> tuple[Any, list[str]]:
        """The copy as it is now, and the names of what has changed in it."""
        end = _trees.Parts(self.copy)
        if end.ties < self._start.ties:
            raise ArgumentError(
                f"{self.name}: the call has replaced an array, a layer or a generator that is "
                "shared, in only some of its places. Give each layer its own"
            )
        leaves = list(map(self.latest, end.leaves))
        before = dict(zip(_trees.names(self._start.form), self._leaves, strict=True))
        named = zip(_trees.names(end.form), leaves, strict=True)
        changed = [name for name, leaf in named if before.get(name) is not leaf]
        if not changed and end.form != self._start.form:
            changed = ["an attribute"]
        return _trees.unflatten(end.form, leaves), changed

    def call(self, op: Op, arguments: Arguments) -> Any:
        arguments = arguments | {name: self.latest(arguments[name]) for name in op.inputs}
        rng: Any = arguments.get("rng")
        is_drawn = isinstance(rng, _random.Keyed) and self.owns(rng)
        if is_drawn:
            arguments["rng"] = _random.Drawn(rng.words)
        done = _entry.call_purely(op, arguments, self.owns)
        if is_drawn and done.has_drawn:
            rng.words = self.adopted(_random.advanced(rng.words))
        for old, new in done.written:
            self._next[id(old)] = self.adopted(new)
        return done.result

    def lift(self, name: str, array: Any) -> None:
        return None

    def argument(self, name: str, leaf: Any) -> Any:
        return leaf

    def attribute(self, name: str, array: Any) -> Any:
        if not isinstance(array, jax.Array):
            raise DTypeError(f"{name} ({users_line()}) {_CLOSED_OVER}")
        array = self.latest(array)
        return jax.lax.stop_gradient(array) if self._hides_gradients else array

    def owns(self, value: object) -> bool:
        """Whether it is a part of the copy."""
        return id(value) in self._own

    def adopted(self, array: Any) -> Any:
        """For an array that becomes one."""
        if self._trace != jax_private.get_opaque_trace_state():
            raise ArgumentError(
                f"{self.name}: a layer cannot change inside a transformation that began in forward "
                f"({users_line()}). Call anydnn.jax.apply there, and assign the layer that it gives"
            )
        self._own[id(array)] = array
        return array

    def custom(
        self, name: str, inputs: Mapping[str, Any], forward: Callable[..., Any], arguments: Any
    ) -> Any:
        """As `custom.custom`. The backward pass is traced now, while the layer is at hand."""
        is_wanted = jax_private.is_transforming()
        given = {n: x for n, x in inputs.items() if is_wanted and dtypes.has_gradient(x.dtype)}
        with self._hiding_gradients():
            y, backward = forward(frozenset(given), *jax.lax.stop_gradient(arguments))
            custom.check_result(name, y)
            if not given or not dtypes.has_gradient(y.dtype):
                return y

            def gradients(dy: Any) -> list[Any]:
                found = backward(dy)
                custom.check_gradients(name, found, given, lambda _, x: jax.typeof(x))
                return [found[part] for part in given]

            traced = jax.make_jaxpr(gradients)(y)
        return _linked(traced.jaxpr, y, list(given.values()), traced.consts)

    def latest(self, value: Any) -> Any:
        while id(value) in self._next:
            value = self._next[id(value)]
        return value

    @contextmanager
    def _hiding_gradients(self) -> Iterator[None]:
        before, self._hides_gradients = self._hides_gradients, True
        try:
            yield
        finally:
            self._hides_gradients = before


def checked(caller: str, model: object) -> Layer:
    if not isinstance(model, Layer):
        raise DTypeError(f"{caller}: model must be a layer; got {type(model).__name__}")
    return model


def refuse_closed_over(caller: str, held: Mapping[str, Any]) -> None:
    for name, array in held.items() if jax_private.is_staging() else ():
        if is_array(array) and not isinstance(array, jax.Array):
            raise DTypeError(f"{caller}: {name} {_CLOSED_OVER}")


def check_assignment(layer: Layer, name: str, old: Any, value: Any) -> None:
    """Refuses a change that would be lost, or would leave a tracer in a layer that outlives it."""
    scope = current.get()
    if isinstance(scope, Pure) and scope.owns(layer):
        scope.adopted(value)
        return
    if isinstance(scope, Pure):
        is_safe = not is_array(old)
    else:
        is_safe = is_tracer(old) or not (is_array(old) and is_tracer(value))
    if not is_safe:
        raise ArgumentError(
            f"{type(layer).__name__}.{name} cannot be set here, as the layer is not a part of what "
            f"JAX is tracing ({users_line()}). Make a new one with anydnn.jax.replace, or let "
            "anydnn.jax.apply return it"
        )


def applied(layer: Layer, run: Callable[[Any], Any]) -> tuple[Any, Any]:
    """``run(layer)``, and the layer after it."""
    result, new, changed = _ran(layer, run)
    if changed and jax_private.is_staging():
        _refuse_constants(layer, set(changed))
    return result, new


def _refuse_constants(layer: Layer, changed: set[str]) -> None:
    parts = _trees.Parts(layer)
    for name, leaf in zip(_trees.names(parts.form), parts.leaves, strict=True):
        if name in changed and not is_tracer(leaf):
            raise ArgumentError(
                f"apply: {name} is a constant of the compiled function, so every call would start "
                "from the same state. Pass the model as an argument, and return the new one"
            )


def _ran(layer: Layer, run: Callable[[Any], Any]) -> tuple[Any, Any, list[str]]:
    """As `applied`, with the names of what has changed."""
    trained = [array for array, _ in layer._variables().values()]
    scope = Pure(type(layer).__name__, layer, trained)
    with scope.entered():
        result = run(scope.copy)
    return result, *scope.finished()


def call(layer: Layer, run: Callable[[Any], Any]) -> Any:
    """A plain call, which has no way to return a change."""
    result, _, changed = _ran(layer, run)
    if changed:
        more = f" and {len(changed) - 1} more" if changed[1:] else ""
        raise ArgumentError(
            f"{type(layer).__name__}: this call would change {changed[0]}{more} in place, which "
            "JAX does not allow. Call y, model = anydnn.jax.apply(model, ...), and keep the model "
            "that it returns"
        )
    return result


def is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _linked(backward: Any, y: Any, inputs: list[Any], saved: list[Any]) -> Any:
    return y


_linked.defvjp(
    lambda backward, y, inputs, saved: (y, saved),
    lambda backward, saved, dy: (None, jax.core.eval_jaxpr(backward, saved, dy), None),
)
