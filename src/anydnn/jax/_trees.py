"""Layers, optimizers and averages as pytrees.

Each is flattened whole, and not layer by layer, so that an array, a layer or a generator that it
holds in several places is still one afterwards. Its leaves are its arrays and the states of its
generators. All else is its *form*: nested tuples, which `jax.jit` compares.
"""

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import combinations
from types import CellType, FunctionType, MethodType
from typing import Any

import jax
import numpy as np

from anydnn.arrays.operands import is_array
from anydnn.arrays.transfer import to_numpy
from anydnn.errors import ArgumentError
from anydnn.graph.op import current, plain
from anydnn.jax._constants import Identical, contents
from anydnn.jax._random import Keyed, words_of
from anydnn.nn.held import Follower
from anydnn.nn.state import Stateful
from anydnn.nn.watch import fields_of, is_record
from anydnn.ops.random import Generator
from anydnn.ops.rnn_weights import RNNWeights, weights_over
from anydnn.problems.update import Method

_ATOMS = frozenset([type(None), int, str])
_NUMBERS = frozenset([bool, float])
"""Their forms name the type, since 1.0 and True equal 1."""
_STATE = (Stateful, RNNWeights, Generator)
_MARK = "_holds_jax_arrays"
_is_jax: Callable[[type], bool] = cache(lambda kind: issubclass(kind, (jax.Array, jax.core.Tracer)))


class _Is:
    """The first item of a form that is no atom. Those of an `Enum` would be slow to look up."""

    ARRAY, GENERATOR, AGAIN, CONSTANT, KEYWORDS, OBJECT, DICT, LIST, TUPLE = range(9)
    WEIGHTS, METHOD, PARTIAL, CLOSURE, WEAK = range(9, 14)


@dataclass(eq=False)
class _Other:
    """What ``jax.tree.map`` has put in the place of an array, so that it is still a leaf."""

    value: Any


class Parts:
    """What `root` is made of.

    Attributes
    ----------
    held : list
        Its arrays and generators themselves, each once.
    places : dict
        Has the identity of those, and of the layers and containers on the way to them.
    ties : int
        How often one of those is reached again.
    """

    def __init__(self, root: Any) -> None:
        self.held: list[Any] = []
        self.places: dict[int, int] = {}
        self.ties = 0
        self._hidden: set[int] = set()
        """The identities of what lies inside objects that are not taken apart."""
        self.form = self._formed(root)

    @property
    def leaves(self) -> list[Any]:
        self._refuse_overlap()
        self._refuse_hidden()
        latest = getattr(current.get(), "latest", None)  # inside a call that has written some
        return list(map(leaf_of, map(latest, self.held) if latest else self.held))

    def _formed(self, value: Any) -> Any:
        kind, places = type(value), self.places
        if kind in _NUMBERS:
            return _Is.CONSTANT, value, kind
        if id(value) in places:
            self.ties += 1
            return _Is.AGAIN, places[id(value)]
        if _is_jax(kind) or issubclass(kind, Stateful):  # most are, and this runs in every call
            places[id(value)] = len(places)
            return self._leaf(value) if _is_jax(kind) else self._object(kind, vars(value).copy())
        if isinstance(value, tuple):
            return _Is.TUPLE, kind, None, self._each(value)
        if kind is MethodType and isinstance(value.__self__, Stateful):
            return _Is.METHOD, value.__func__, None, self._each([value.__self__])
        if kind is weakref.ref and id(value()) in places:
            return _Is.WEAK, None, None, self._each([value()])
        if kind is RNNWeights:
            (flat,), network = value.tree_flatten()
            return _Is.WEIGHTS, network, None, self._each([flat])
        places[id(value)] = len(places)
        if isinstance(value, Follower):
            return self._follower(value)
        if kind is _Other or _is_array(value):
            return self._leaf(value)
        if isinstance(value, Generator):
            return self._leaf(value, _Is.GENERATOR)
        if isinstance(value, dict):
            maker = (kind, value.default_factory) if isinstance(value, defaultdict) else (kind,)
            return _Is.DICT, maker, tuple(value), self._each(value.values())
        if kind is list:
            return _Is.LIST, kind, None, self._each(value)
        if is_record(value):
            return self._object(kind, dict(fields_of(value)))
        if kind is partial:
            return _Is.PARTIAL, None, None, self._each([value.func, value.args, value.keywords])
        if kind is FunctionType and _has_state(parts := _carried(value)):
            made_of = value.__code__, Identical(value.__globals__)
            return _Is.CLOSURE, made_of, None, self._each(parts)
        del places[id(value)]
        whole = value if isinstance(value, Hashable) else Identical(value)
        return _Is.CONSTANT, whole, contents(value, self._hidden)

    def _leaf(self, value: Any, tag: int = _Is.ARRAY) -> Any:
        self.held.append(value)
        return (tag,)

    def _object(self, kind: type, attributes: dict[str, Any]) -> Any:
        attributes.pop(_MARK, None)
        keywords = attributes.pop("_keywords", None)
        names, forms = tuple(attributes), self._each(attributes.values())
        if keywords is None:
            return _Is.OBJECT, kind, names, forms
        # They are an op's parameters, so even an array among them is not to be traced.
        values = [
            v if type(v) in _ATOMS or type(v) in _NUMBERS else plain(v) for v in keywords.values()
        ]
        known = _Is.KEYWORDS, tuple(keywords), tuple(values)
        return _Is.OBJECT, kind, (*names, "_keywords"), (*forms, known)

    def _follower(self, follower: Follower) -> Any:
        """Its model is a tree of its own. Its settings are many, and need no looking into."""
        attributes = follower._apart()
        forms = [
            (_Is.CONSTANT, value) if isinstance(value, tuple | Method) else self._each([value])[0]
            for value in attributes.values()
        ]
        return _Is.OBJECT, type(follower), tuple(attributes), tuple(forms)

    def _each(self, values: Iterable[Any]) -> tuple[Any, ...]:
        return tuple([value if type(value) in _ATOMS else self._formed(value) for value in values])

    def _refuse_hidden(self) -> None:
        for place, array in enumerate(self.held) if self._hidden else ():
            if id(array) in self._hidden:
                raise ArgumentError(
                    f"{names(self.form)[place]} is also held by an object that JAX cannot take "
                    "apart, where it would neither learn nor change; make that a dataclass"
                )

    def _refuse_overlap(self) -> None:
        by_base: dict[int, list[int]] = {}
        for place, array in enumerate(self.held):
            if issubclass(type(array), np.ndarray):
                base = array if array.base is None else array.base
                by_base.setdefault(id(base), []).append(place)
        for one, other in (pair for group in by_base.values() for pair in combinations(group, 2)):
            if np.shares_memory(self.held[one], self.held[other]):
                found = names(self.form)
                raise ArgumentError(
                    f"{found[one]} and {found[other]} overlap, and JAX would part them; tie them "
                    "as the same array"
                )


def flatten(root: Any) -> tuple[list[Any], Any]:
    parts = Parts(root)
    return parts.leaves, parts.form


def flatten_with_keys(root: Any) -> tuple[list[tuple[Any, Any]], Any]:
    leaves, form = flatten(root)
    return list(zip(map(jax.tree_util.GetAttrKey, names(form)), leaves, strict=True)), form


def unflatten(form: Any, leaves: Sequence[Any]) -> Any:
    return _Builder(leaves).built(form)


class _Builder:
    """It is in no cycle, which would keep each step's arrays until a collection."""

    def __init__(self, leaves: Sequence[Any]) -> None:
        self._leaves = iter(_distinct(leaves))
        self._holds_jax = any(_is_jax(type(leaf)) for leaf in leaves)
        self._made: list[Any] = []

    def built(self, form: tuple[Any, ...]) -> Any:
        kept, each = self._kept, self._each
        match form:
            case (_Is.ARRAY,):
                return kept(next(self._leaves))
            case _Is.OBJECT, kind, keys, forms:
                found = kept(kind.__new__(kind))
                for key, value in zip(keys, each(forms), strict=True):
                    object.__setattr__(found, key, value)
                if self._holds_jax and issubclass(kind, Stateful):
                    object.__setattr__(found, _MARK, True)
                return found
            case _Is.KEYWORDS, keys, values:
                return dict(zip(keys, values, strict=True))
            case _Is.TUPLE, kind, _, forms:
                return getattr(kind, "_make", kind)(each(forms))
            case _Is.DICT, (kind, *given), keys, forms:
                (found := kept(kind(*given))).update(zip(keys, each(forms), strict=True))
                return found
            case _Is.LIST, _, _, forms:
                (found := kept([])).extend(each(forms))
                return found
            case (_Is.GENERATOR,):
                return kept(Keyed.over(next(self._leaves)))
            case _Is.AGAIN, place:
                return self._made[place]
            case _Is.WEIGHTS, network, _, forms:
                return weights_over(network, *each(forms))
            case _Is.METHOD, function, _, forms:
                return MethodType(function, *each(forms))
            case _Is.PARTIAL, _, _, forms:
                found = kept(partial(print))
                found.__setstate__((*each(forms), None))
                return found
            case _Is.CLOSURE, (code, names), _, forms:
                cells = tuple(CellType() for _ in forms[2:])
                found = kept(FunctionType(code, names.value, closure=cells))
                found.__defaults__, found.__kwdefaults__, *values = each(forms)
                for cell, value in zip(cells, values, strict=True):
                    cell.cell_contents = value
                return found
            case _Is.WEAK, _, _, forms:
                return weakref.ref(*each(forms))
        return form[1].value if type(form[1]) is Identical else form[1]

    def _each(self, forms: Iterable[Any]) -> list[Any]:
        return [self.built(form) if type(form) is tuple else form for form in forms]

    def _kept(self, value: Any) -> Any:
        self._made.append(value)
        return value


@lru_cache(maxsize=16)
def names(form: Any) -> list[str]:
    """For each leaf, the attributes and indices that lead to it."""

    def below(form: Any, path: tuple[Any, ...]) -> Iterator[str]:
        match form:
            case (_Is.ARRAY | _Is.GENERATOR,):
                yield ".".join(map(str, path))
            case _Is.WEIGHTS, _, _, (flat,):
                yield from below(flat, path)
            case _, _, keys, forms:
                for key, part in zip(keys or range(len(forms)), forms, strict=True):
                    yield from below(part, (*path, key))

    return list(below(form, ()))


def _carried(function: FunctionType) -> list[Any]:
    """Its two kinds of defaults, and what it closes over."""
    cells = [None if c == CellType() else c.cell_contents for c in function.__closure__ or ()]
    return [function.__defaults__, function.__kwdefaults__, *cells]


def _has_state(value: Any, callers: tuple[Any, ...] = ()) -> bool:
    """Whether a layer, an array or a generator can be reached from it."""
    if any(value is caller for caller in callers):
        return False
    match value:
        case FunctionType():
            parts = _carried(value)
        case MethodType():
            parts = [value.__self__]
        case dict() | list() | tuple():
            parts = [*(value.values() if isinstance(value, dict) else value)]
        case _:
            return isinstance(value, _STATE) or type(value) is _Other or _is_array(value)
    return any(_has_state(part, (*callers, value)) for part in parts)


def _is_array(value: Any) -> bool:
    return _is_jax(type(value)) or isinstance(value, jax.ShapeDtypeStruct) or is_array(value)


def leaf_of(held: Any) -> Any:
    """An array that can be written is copied, since JAX may go on using its memory."""
    if _is_jax(type(held)):
        return held
    if isinstance(held, Generator):
        held = words_of(held)
    if type(held) is _Other:
        return held.value
    if _is_jax(type(held)) or not is_array(held):
        return held
    return np.array(held if isinstance(held, np.ndarray) else to_numpy(held))


def _distinct(leaves: Sequence[Any]) -> list[Any]:
    """One object in two places would tie them. And JAX's NumPy arrays are read-only."""
    found: dict[int, Any] = {}
    for leaf in leaves:
        if not _is_array(leaf):
            leaf = _Other(leaf)
        elif id(leaf) in found or (type(leaf) is np.ndarray and not leaf.flags.writeable):
            leaf = copy.copy(leaf)
        found[id(leaf)] = leaf
    return list(found.values())
