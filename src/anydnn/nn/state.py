"""What a layer holds: finding, naming, loading and moving its arrays."""

import math
import textwrap
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from itertools import combinations
from types import MethodType
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

import anydnn as dnn
from anydnn.arrays import dtypes, tracers
from anydnn.arrays.indexing import Steps, shape_after
from anydnn.arrays.operands import is_array
from anydnn.arrays.view import Order, row_major
from anydnn.cuda.device import Device, parse
from anydnn.errors import ArgumentError, DTypeError
from anydnn.graph import trees
from anydnn.graph.lines import users_line
from anydnn.graph.op import current
from anydnn.graph.scope import refuse_in_capture
from anydnn.graph.traced import Traced, view_of
from anydnn.nn.storage import Place, conflicts, describe, mismatches, overwrite, placed, refuse
from anydnn.nn.watch import Watch, fields_of, is_record, is_state
from anydnn.ops.random import Generator
from anydnn.ops.rnn_weights import RNNWeights
from anydnn.transforms.capture import Captured

if TYPE_CHECKING:
    from anydnn.nn.layer import Layer

Form = tuple[Device, dtypes.DType, Order]

_GROUPS = (list, tuple, dict)
_PLAIN = frozenset([type(None), bool, int, float, str])
_NEVER_TRACED = _PLAIN | {MethodType, dict, tuple}
_attribute, _scope = object.__getattribute__, current.get
"""Looked up once, as every attribute of every layer goes through them."""


class Stateful(trees.Leaf):
    """The half of `Layer` that knows its attributes, and nothing of calls."""

    constants: ClassVar[tuple[str, ...]] = ()
    """The floating-point array attributes that are moved and saved, but have no gradient."""
    _keywords: Mapping[str, Any] = {}
    """What a built-in layer passes to its op."""
    _holds_jax_arrays = False
    """Whether JAX has put it together of its own arrays. Then its calls are JAX's too."""
    _is_frozen = False
    """A layer has an attribute of its own for this only once it has been frozen."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if vars(cls).get("__slots__"):
            raise DTypeError(f"{cls.__name__}: a layer cannot have slots, which hide its state")
        tracers.register_models(cls)

    def parameters(self) -> dict[str, Any]:
        """The arrays that have gradients, by name. A shared one comes under its first name.

        Those of frozen layers are left out.
        """
        return {name: _present(name, *place) for name, place in self._variables().items()}

    def freeze(self) -> Self:
        """Stop this layer and all below it from learning, and return it.

        Their parameters leave `parameters`, get no gradient and are not updated. They run as in
        inference whatever ``training`` is, so batch norms keep their statistics and dropout is
        off. Gradients still pass through them to earlier layers. Optimizers and captured
        functions that exist already follow the change.

        A tied parameter is frozen while any layer that holds it is. A layer that is put in
        later, such as a new head, is not frozen.

        Examples
        --------
        >>> from anydnn import nn
        >>> model = nn.Sequential(body=nn.Dense(4, 4), head=nn.Dense(4, 2)).freeze()
        >>> list(model.head.unfreeze().parameters()), list(model.parameters())
        (['weight', 'bias'], ['head.weight', 'head.bias'])
        """
        return self._freeze_all(True)

    def unfreeze(self) -> Self:
        """Undo `freeze` for this layer and all below it, and return it. Those above may stay so."""
        return self._freeze_all(False)

    def state_dict(self) -> dict[str, Any]:
        """The parameters and running statistics under PyTorch's names. They are not copies."""
        return {
            prefix + name: _present(name, *place)
            for prefix, layer in self._layers()
            for name, place in layer._places().items()
        }

    def load_state_dict(
        self, tensors: Mapping[str, Any], strict: bool = True
    ) -> tuple[list[str], list[str]]:
        """Write `tensors` into the arrays of `state_dict`. If that fails, nothing has changed.

        Parameters
        ----------
        tensors : dict
            Arrays of any library, device and floating-point dtype. The names of a tied parameter
            must have equal values.
        strict : bool
            Whether a missing or unexpected name is an error. ``num_batches_tracked``, which older
            checkpoints lack, may always be missing.

        Returns
        -------
        missing, unexpected : list of str
        """
        if scope := current.get():
            raise ArgumentError(
                f"load_state_dict: {scope.name} is being traced ({users_line()}). Load outside "
                "it, or write into the arrays of state_dict"
            )
        if not isinstance(tensors, Mapping):
            raise DTypeError(
                f"load_state_dict: tensors must be a dict of arrays; got {type(tensors).__name__}"
            )
        own = {
            name: array
            for name, array in self.state_dict().items()
            if name in tensors or name.rpartition(".")[2] != "num_batches_tracked"
        }
        refuse(mismatches(own, tensors, strict) or conflicts(own, tensors))
        overwrite(own, tensors)
        return [n for n in own if n not in tensors], [n for n in tensors if n not in own]

    def to(self, device: object = None, *, dtype: object = None) -> Self:
        """Give the layer new arrays on another device or of another dtype, and return it.

        Make optimizers afterwards. In a 16-bit model the norms stay float32. On a
        GPU its filters lie channels-last in memory, and so should its input, as from
        ``anydnn.transform(x, order="channels_last")``; other models are kept channels-first. An
        input in the other order gives the same values, but outside `capture` it costs a reordering
        in each convolution.

        Parameters
        ----------
        device : "cpu", "cuda" or "cuda:N", optional
        dtype : float16, bfloat16, float32 or float64, optional
        """
        place = None if device is None else parse(device)
        kind = None if dtype is None else dtypes.parse(dtype)
        if kind is not None and kind not in dtypes.FLOATS:
            raise DTypeError(f"to: dtype must be float16, bfloat16, float32 or float64; got {kind}")
        moved: dict[int, Any] = {}
        stored = list(self._allocations())
        hosted = [(path, a) for path, _, _, a in stored if isinstance(a, np.ndarray)]
        for (one, a), (other, b) in combinations(hosted, 2):
            if a is not b and np.shares_memory(a, b):
                raise ArgumentError(f"to: {one} and {other} overlap; tie them as the same array")
        for path, layer, name, array in stored:
            view, source = describe(array, path)
            asked = view.dtype if kind is None or view.dtype not in dtypes.FLOATS else kind
            target, own, order = layer._form(name, place or source, asked, view.ndim)
            is_there = (target, own) == (source, view.dtype) and view.is_packed(order)
            if not (is_there and isinstance(array, np.ndarray | dnn.Array)):
                if (scope := current.get()) and id(array) in scope.parameters:
                    raise ArgumentError(
                        f"to: a copy of {path} would have no gradient ({users_line()}); move the "
                        f"layer before {scope.name} is called"
                    )
                moved[id(array)] = placed(path, array, target, own, order)
        for _, layer, name, array in stored:
            if id(array) in moved:
                layer._store(name, moved[id(array)])
        for _, layer in self._layers():
            vars(layer).pop("_holds_jax_arrays", None)
        return self

    if not TYPE_CHECKING:  # a checker would take every name for an attribute

        def __getattribute__(self, name: str) -> Any:
            """Inside a traced function, its arrays are traced values."""
            value, scope = _attribute(self, name), _scope()
            if scope is None or name == "__dict__" or name == "__class__":
                return value
            if scope.graph.is_symbolic:
                guards = scope.graph.guards
                (guards.get(Watch) or guards.setdefault(Watch, Watch())).add(self, vars(self))
            if type(value) in _NEVER_TRACED:
                return value
            if isinstance(value, RNNWeights):
                return trees.mapped(scope.attribute, value, name)
            is_traced = not isinstance(value, Stateful) and is_array(value)
            return scope.attribute(name, value) if is_traced else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._keywords and type(self).__module__.startswith(f"{__package__}."):
            raise AttributeError(
                f"{type(self).__name__}: {name} cannot change once the layer is made. Put a new "
                "layer in its place, and load this one's state_dict into it"
            )
        old = vars(self).get(name, ())
        if isinstance(value, Traced):
            value = value._stored(f"{type(self).__name__}.{name}", old)
        tracers.register_models()  # JAX may have been imported after the class was made
        if old is not value and tracers.is_jax_array(value):
            tracers.bridge("layers").check_assignment(self, name, old, value)
        if old is not value and (is_state(value) or is_state(old)):
            Watch.changes += 1
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        Watch.changes += 1
        super().__delattr__(name)

    def __getstate__(self) -> object:
        """Copying and pickling ask for this."""
        scope = current.get()
        if scope and not scope.parameters.keys().isdisjoint(map(id, self._stored().values())):
            raise ArgumentError(
                f"a copy of {type(self).__name__} would have no gradient ({users_line()}); copy it "
                f"before {scope.name} is called"
            )
        return super().__getstate__()

    def __repr__(self) -> str:
        keywords = [f"{name}={value!r}" for name, value in self._shown().items()]
        own = self._own_parameters().items()
        shapes = [f"{name} {shape_after(tuple(a.shape), steps)}" for name, (a, steps) in own]
        line = f"{type(self).__name__}({', '.join(shapes + keywords)})"
        if total := _count(place for place, _ in self._uses()):
            frozen = total - _count(self._variables().values())
            line += f"  # {total:,} parameters" + f", {frozen:,} frozen" * bool(frozen)
        children = [f"{name or 'body'}: {child!r}" for name, child in self._children().items()]
        return "\n".join([line, *(textwrap.indent(child, "  ") for child in children)])

    def _children(self) -> dict[str, "Layer"]:
        """The layers that it holds. Those under "" give their names no prefix."""
        members = _members(vars(self)).items()
        found: dict[str, Any] = {n: value for n, value in members if isinstance(value, Stateful)}
        return found

    def _layers(self, prefix: str = "", above: tuple[int, ...] = ()) -> list[tuple[str, "Layer"]]:
        """It and all below it, each with the prefix of its names."""
        if id(self) in above:
            raise ArgumentError(
                f"{type(self).__name__}: {prefix[:-1]} is a layer that holds it, so its names "
                "would have no end. Pass that layer to forward, or keep a weakref.ref to it"
            )
        found: list[tuple[str, Any]] = [(prefix, self)]
        for name, child in self._children().items():
            found += child._layers(f"{prefix}{name}." if name else prefix, (*above, id(self)))
        return found

    def _allocations(self) -> Iterable[tuple[str, "Layer", str, Any]]:
        """Every stored array, after its whole name, its layer, and its name there."""
        for prefix, layer in self._layers():
            for name, array in layer._stored().items():
                yield prefix + name, layer, name, array

    def _stored(self) -> dict[str, Any]:
        """Its own arrays, as they are allocated."""
        found, attributes = {}, vars(self)
        for name, value in _members(attributes).items():
            if isinstance(value, Stateful):
                continue
            is_own = is_array(value)
            if isinstance(value, RNNWeights) or (is_own and name not in attributes):
                raise ArgumentError(
                    f"{type(self).__name__}: {name.partition('.')[0]} would not be trained or "
                    "saved. Give each array an attribute, and keep RNNWeights in an nn.LSTM, "
                    "nn.GRU or nn.RNN"
                )
            if is_own:
                found[name] = value
            inner = value.__wrapped__ if type(value) is Captured else None
            if isinstance(inner, Stateful) and all(own is not inner for _, own in self._layers()):
                raise ArgumentError(
                    f"{type(self).__name__}: the captured layer {name} would not be trained or "
                    "saved. Hold the layer itself, and capture the whole model"
                )
        return found

    def _store(self, name: str, array: Any) -> None:
        Stateful.__setattr__(self, name, array)  # which a frozen dataclass does not refuse

    def _form(self, name: str, device: Device, dtype: dtypes.DType, ndim: int) -> Form:
        """How a stored array is kept, in a model of this device and dtype."""
        return device, dtype, row_major(ndim)

    def _places(self) -> dict[str, Place]:
        """Its own arrays, as users know them."""
        return {name: (array, ()) for name, array in self._stored().items()}

    def _floats(self) -> dict[str, Place]:
        return {name: p for name, p in self._places().items() if _is_floating(p[0].dtype)}

    def _own_parameters(self) -> dict[str, Place]:
        return {name: p for name, p in self._floats().items() if name not in type(self).constants}

    def _aliases(
        self, own: Callable[["Layer"], dict[str, Place]]
    ) -> Iterable[tuple[Place, list[str]]]:
        """Each array that `own` finds in it or below it, with every name that the array has."""
        return _aliases(self._layers(), own)

    def _uses(self) -> Iterable[tuple[Place, list[str]]]:
        """Each parameter, frozen or not, with every name that it has."""
        return self._aliases(Stateful._own_parameters)

    def _variables(self) -> dict[str, Place]:
        """Each parameter that is not frozen, under its first name."""
        layers = self._layers()
        frozen = {id(a) for _, own in layers if own._is_frozen for a in own._stored().values()}
        uses = _aliases(layers, Stateful._own_parameters)
        return {names[0]: place for place, names in uses if id(place[0]) not in frozen}

    def _freeze_all(self, is_frozen: bool) -> Self:
        refuse_in_capture(f"whether {type(self).__name__} is frozen")
        for _, layer in self._layers():
            layer._set_frozen(is_frozen)
        return self

    def _set_frozen(self, is_frozen: bool) -> None:
        if is_frozen != self._is_frozen:
            vars(self)["_is_frozen"] = is_frozen
            Watch.changes += 1

    def _generators(self) -> dict[str, Generator]:
        return {
            prefix + name: value
            for prefix, layer in self._layers()
            for name, value in vars(layer).items()
            if isinstance(value, Generator)
        }

    def _shown(self) -> dict[str, Any]:
        """The keywords that differ from their defaults."""
        defaults = getattr(type(self).__init__, "__kwdefaults__", None) or {}
        return {
            name: value
            for name, value in self._keywords.items()
            if repr(value) != repr(defaults.get(name))
        }


def _aliases(
    layers: list[tuple[str, "Layer"]], own: Callable[["Layer"], dict[str, Place]]
) -> Iterable[tuple[Place, list[str]]]:
    found: dict[tuple[int, Steps], tuple[Place, list[str]]] = {}
    for prefix, layer in layers:
        for name, (array, steps) in own(layer).items():
            found.setdefault((id(array), steps), ((array, steps), []))[1].append(prefix + name)
    return found.values()


def _members(group: Any, prefix: str = "") -> dict[str, Any]:
    """A layer's attributes, with lists, tuples, dicts and records opened to any depth.

    Numbers, strings and None are left out.
    """
    found: dict[Any, Any] = {}
    for key, value in group.items() if isinstance(group, dict) else enumerate(group):
        if type(value) in _PLAIN:
            continue
        if is_record(value):  # its arrays are not the layer's: they may be a config's
            inner = _members(fields_of(value), f"{prefix}{key}.").items()
            found |= {name: item for name, item in inner if isinstance(item, Stateful)}
        elif not isinstance(value, _GROUPS):
            found[f"{prefix}{key}" if prefix else key] = value
        elif prefix or key != "_keywords":
            found |= _members(value, f"{prefix}{key}.")
    return found


def _count(places: Iterable[Place]) -> int:
    return sum(math.prod(shape_after(tuple(array.shape), steps)) for array, steps in places)


def _present(name: str, array: Any, steps: Steps) -> Any:
    """As an attribute would give it."""
    traced = current.get()
    array = traced.attribute(name, array) if traced else array
    return view_of(array, steps) if steps else array


@cache
def _is_floating(dtype: object) -> bool:
    return dtypes.has_gradient(dtype if isinstance(dtype, np.dtype) else dtypes.parse(dtype))
