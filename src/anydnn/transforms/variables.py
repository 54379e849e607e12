"""The variables through which a function reaches its arrays, which a capture watches."""

import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from operator import getitem, is_
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

_MOST_OBJECTS, _LONGEST = 20_000, 1024
"""A longer list is a dataset, which a captured function cannot walk through anyway."""
_LIBRARIES = ("anydnn", "numpy", "torch", "cupy", "jax", "builtins")
_DEFINED = (FunctionType, ModuleType, type)
_INERT = {type(None), bool, int, float, str, bytes}
_CONTAINERS = {tuple, list, dict, type, FunctionType}
_CONTENTS = ("cell_contents",)
_ABSENT = (LookupError, ValueError, AttributeError)


class Variable(NamedTuple):
    """``holder[key]``, and what it was."""

    holder: Any
    key: Any
    value: Any

    @property
    def now(self) -> Any:
        """One that has been deleted has not changed: a capture keeps its arrays alive."""
        try:
            return self.holder[self.key]
        except _ABSENT:
            return self.value


def unchanged(variables: list[Variable]) -> Callable[[], bool]:
    """A test that each still has its value. It runs before every replay."""
    holders, keys, values = zip(*variables, strict=True)

    def test() -> bool:
        try:
            return all(map(is_, map(getitem, holders, keys), values))
        except _ABSENT:
            return all(variable.now is variable.value for variable in variables)

    return test


class _Attributes(NamedTuple):
    """Of an object that has them in no dict."""

    item: object

    def __getitem__(self, key: Any) -> Any:
        return getattr(self.item, key)


Path = tuple[Variable, ...]


def is_known_array(item: object) -> bool:
    """As `is_array`, without asking the object: a proxy or a mock says yes to any attribute."""
    protocols = ("__dlpack__", "__cuda_array_interface__")
    has_one = any(inspect.getattr_static(item, name, None) is not None for name in protocols)
    return has_one and not isinstance(item, type)


def reachable(roots: Iterable[object]) -> Iterator[tuple[Any, Path]]:
    """Each array, layer or other object of anydnn's, with the variables that lead to it."""
    pending: list[tuple[Any, Path, frozenset[str]]] = [(root, (), frozenset()) for root in roots]
    seen: set[object] = set()
    for item, path, names in pending:
        if type(item) in _INERT:
            continue
        is_array = type(item) not in _CONTAINERS and is_known_array(item)
        if is_array or _package(type(item)) == "anydnn" or hasattr(type(item), "_layers"):
            yield item, path
        key = (id(item), names) if isinstance(item, ModuleType) else id(item)
        if key not in seen and len(pending) < _MOST_OBJECTS and not is_array:
            seen.add(key)
            names = _names(item.__code__) if isinstance(item, FunctionType) else names
            pending += [(part, path, names) for part in _fixed_parts(item)]
            pending += [(v.value, (*path, v), names) for v in _variables(item, names)]


def _fixed_parts(item: Any) -> list[Any]:
    if isinstance(item, MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    if isinstance(item, property):
        return [item.fget]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, tuple):
        return list(item[:_LONGEST])
    if isinstance(item, FunctionType):
        return [item.__defaults__, item.__kwdefaults__]
    if hasattr(type(item), "_layers"):  # a layer watches its own attributes
        kinds = {type(layer): None for _, layer in item._layers()}
        return [part for kind in kinds for part in (kind.forward, kind)]
    if isinstance(item, type):
        members = vars(item).values() if _package(item) not in _LIBRARIES else ()
        return [*item.__bases__, *(m for m in members if isinstance(m, FunctionType))]
    return [type(item), inspect.getattr_static(item, "__wrapped__", None)]


def _variables(item: Any, names: frozenset[str]) -> list[Variable]:
    """`names` are those in the code of the function that `item` is, or through which it came."""
    if isinstance(item, list | deque) and 0 < len(item) <= _LONGEST:
        # With -1, since the last item is another once the list has grown or shrunk.
        return _held(item, range(-1, len(item)))
    if isinstance(item, dict):
        return _held(item, list(item)) if len(item) <= _LONGEST else []
    if _package(item if isinstance(item, _DEFINED) else type(item)) in _LIBRARIES:
        return []
    if isinstance(item, FunctionType):
        cells = [v for c in item.__closure__ or () for v in _held(_Attributes(c), _CONTENTS)]
        return cells + _held(item.__globals__, names)
    if isinstance(item, ModuleType):
        return _held(vars(item), names)
    if isinstance(item, type):
        own = vars(item)
        return _held(own, [name for name in own if not isinstance(own[name], FunctionType)])
    if hasattr(type(item), "_layers"):
        return []
    kinds = [kind for kind in type(item).__mro__ if "__slots__" in vars(kind)]
    slots = [n for kind in kinds for n, m in vars(kind).items() if inspect.ismemberdescriptor(m)]
    return _variables(getattr(item, "__dict__", None), names) + _held(_Attributes(item), slots)


def _held(holder: Any, keys: Iterable[Any]) -> list[Variable]:
    """For those of the keys that it has."""
    found = []
    for key in keys:
        with suppress(*_ABSENT):
            found.append(Variable(holder, key, holder[key]))
    return found


def _names(code: CodeType) -> frozenset[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(code.co_names).union(*inner)


def _package(item: Any) -> str:
    name = "__name__" if isinstance(item, ModuleType) else "__module__"
    return str(getattr(item, name, "builtins")).partition(".")[0]
