"""The options that steer planning. They follow the thread or task."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral
from typing import Any, NamedTuple, TypedDict, Unpack

import numpy as np

from anydnn.errors import ArgumentError

FAMILIES = ("cudnn", "kernels", "onednn", "numpy")


class Options(NamedTuple):
    """A tuple, because every call hashes it."""

    tune: bool = False
    workspace_limit: int | None = None
    deterministic: bool = False
    tf32: bool = False
    engine: str | None = None
    fft: bool | None = None

    @property
    def family(self) -> str | None:
        """The family of the forced engine."""
        return self.engine and self.engine.partition(":")[0]


class _Changes(TypedDict, total=False):
    tune: bool
    workspace_limit: int | None
    deterministic: bool
    tf32: bool
    engine: str | None
    fft: bool | None


_defaults = Options()
_scoped: ContextVar[Options | None] = ContextVar("anydnn.options", default=None)


def current() -> Options:
    """The options in force here."""
    return _scoped.get() or _defaults


def scoped() -> Options | None:
    """Those of the innermost `options` block, if there is one."""
    return _scoped.get()


@contextmanager
def under(chosen: Options) -> Iterator[None]:
    """As `options`, with all of them given."""
    token = _scoped.set(chosen)
    try:
        yield
    finally:
        _scoped.reset(token)


@contextmanager
def options(**changes: Unpack[_Changes]) -> Iterator[None]:
    """Change options inside a ``with`` block, for this thread or task alone.

    Parameters
    ----------
    tune : bool, default False
        Time the candidates and remember the winner on disk. A remembered winner is used even
        when this is off.
    workspace_limit : int or None, default None
        The most bytes of scratch that an engine may take, while tuning too; 0 means none.
        Packed copies of operands do not count.
    deterministic : bool, default False
        The same bits on every run, per device model and library version. Ignores tuning and
        free memory.
    tf32 : bool, default False
        Let a GPU round float32 operands to TF32, for its tensor cores.
    engine : str or None, default None
        Force a family ("cudnn", "kernels", "onednn", "numpy") or a name out of a plan's
        ``candidates``. A call that it cannot run is an `UnsupportedError`.
    fft : bool or None, default None
        Whether convolutions go through an FFT: True wherever they can, False never, and None
        where that is much faster.

    Examples
    --------
    >>> with dnn.options(deterministic=True):
    ...     dnn.conv(np.ones((1, 1, 3)), np.ones((1, 1, 2)))
    array([[[2., 2.]]])
    """
    with under(_changed(current(), changes)):
        yield


def configure(**changes: Unpack[_Changes]) -> None:
    """Set the options that hold in every thread outside an `options` block.

    Examples
    --------
    >>> dnn.configure(workspace_limit=64 << 20)
    >>> dnn.configure(workspace_limit=None)
    """
    global _defaults
    _defaults = _changed(_defaults, changes)


def _changed(base: Options, changes: _Changes) -> Options:
    return base._replace(**{name: _checked(name, value) for name, value in changes.items()})


def _checked(name: str, value: object) -> Any:
    if name not in Options._fields:
        raise ArgumentError(f"options: there is no {name!r}; use {', '.join(Options._fields)}")
    if name == "engine":
        if value is None or (isinstance(value, str) and value.partition(":")[0] in FAMILIES):
            return value
        expected = f"None, one of {FAMILIES}, or a name out of a plan's candidates"
    elif name == "workspace_limit":
        if value is None:
            return None
        if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0:
            return int(value)
        expected = "None or a whole number of bytes, 0 or more"
    elif isinstance(value, Integral | np.bool_) and value in (0, 1):
        return bool(value)
    elif name == "fft":
        if value is None:
            return None
        expected = "True, False or None"
    else:
        expected = "True or False"
    raise ArgumentError(f"options: {name} must be {expected}; got {value!r}")
