"""Attributes that are computed or imported when first read, and advice for absent ones."""

import pkgutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any, Generic, NoReturn, TypeVar

T = TypeVar("T")


class lazy(Generic[T]):
    """As `functools.cached_property`, without the lock that it has before Python 3.12.

    That lock is one for all instances, so a child that is forked while it is held waits for ever.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        found: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return found


def absent(module: str, advice: Mapping[str, str], otherwise: str = "") -> Callable[[str], Any]:
    """A ``__getattr__`` for `module` that says what to write for a name from another library.

    A key of `advice` has names between spaces. In a value, ``{}`` stands for the name.
    """

    def refuse(name: str) -> NoReturn:
        hint = next((text for names, text in advice.items() if name in names.split()), otherwise)
        message = f"module {module!r} has no attribute {name!r}"
        raise AttributeError(f"{message}. {hint.format(name)}" if hint else message)

    return refuse


def lacks(advice: Mapping[str, str]) -> Callable[[type[T]], type[T]]:
    """As `absent`, but a decorator for a class. The names stay absent, for `hasattr` too.

    A ``__getattr__`` would slow down the reading of every attribute that is there.
    """

    def decorate(kind: type[T]) -> type[T]:
        for names, hint in advice.items():
            for name in names.split():
                setattr(kind, name, _Absent(kind, name, hint))
        return kind

    return decorate


class _Absent:
    def __init__(self, kind: type, name: str, hint: str) -> None:
        self._kind, self._name, self.__doc__ = kind, name, hint

    def __get__(self, instance: object, owner: type) -> Any:
        with suppress(AttributeError):  # a later base of the owner may have it
            return getattr(super(self._kind, owner if instance is None else instance), self._name)
        raise AttributeError(f"{owner.__name__} has no attribute {self._name!r}. {self.__doc__}")


def exports(
    scope: dict[str, Any], homes: Mapping[str, str], advice: Mapping[str, str] | None = None
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The ``__getattr__`` and ``__dir__`` of the package whose globals are `scope`.

    `homes` has each of its modules, with the names to take from it between spaces. A module's own
    name stands for the module. `advice` is as for `absent`.
    """
    package = scope["__name__"]
    by_name = {name: home for home, names in homes.items() for name in names.split()}

    def find(name: str) -> Any:
        if name not in by_name:
            return absent(package, advice or {})(name)
        module = import_module(f"{package}.{by_name[name]}")
        is_module = by_name[name].endswith(name) and not hasattr(module, name)
        return scope.setdefault(name, module if is_module else getattr(module, name))

    def listed() -> list[str]:
        modules = [name for name, value in scope.items() if isinstance(value, ModuleType)]
        return sorted({*scope["__all__"], *modules})

    return find, listed


def import_all(name: str) -> ModuleType:
    """Import a module, or a package with all that is in it, in the order of their names."""
    module = import_module(name)
    for inner in pkgutil.iter_modules(getattr(module, "__path__", []), f"{name}."):
        import_all(inner.name)
    return module
