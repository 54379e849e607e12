"""Finding and loading oneDNN."""

import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anydnn.engines.onednn import api
from anydnn.errors import Error, LibraryError, UnsupportedError

_FILE = "libdnnl.so.3"
_OVERRIDE = "ANYDNN_ONEDNN_PATH"
_INSTALL = (
    'On Linux, install it with: pip install "anydnn[onednn]" (x86-64, with the system\'s libgomp) '
    "or: conda install -c conda-forge onednn"
)


class Library:
    """Has the functions of `api` as attributes. Those that return a status raise instead."""

    def __init__(self, path: str) -> None:
        self.path, self.file = path, ctypes.CDLL(path)
        """Through `file` are also found the functions of the OpenMP that it is linked to."""
        for name, (result, parameters) in api.PLAIN.items():
            self._bind(name, result, parameters)
        found = self.version().contents
        self.release = f"{found.major}.{found.minor}.{found.patch}"
        if found.major != 3 or found.cpu_runtime != api.RUNTIME_OMP:
            raise OSError(f"is oneDNN {self.release}, but version 3 built for OpenMP is needed")
        for name, parameters in api.CHECKED.items():
            self._bind(name, ctypes.c_int, parameters).errcheck = _check
        self.engine = ctypes.c_void_p()
        self.engine_create(self.engine, api.CPU, 0)

    def _bind(self, name: str, result: Any, parameters: list[Any]) -> Any:
        function = getattr(self.file, f"dnnl_{name}")
        function.restype, function.argtypes = result, parameters
        setattr(self, name, function)
        return function

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"dnnl_{name} is not declared in {api.__name__}")


def _check(status: int, function: Any, arguments: object) -> None:
    if not status:
        return
    name = function.__name__
    if name == "dnnl_primitive_create":
        raise UnsupportedError(f"cannot compile a primitive, with status {status}")
    if "desc_create" in name:
        raise UnsupportedError(f"{name} declined, with status {status}")
    if status == api.OUT_OF_MEMORY:
        raise Error(f"oneDNN's {name} ran out of memory")
    raise Error(f"oneDNN's {name} failed with status {status}")


_found: list[Library | str] = []
"""Threads may search at once. All take the first result, as objects of two engines do not mix."""


def load() -> Library:
    if not _found:
        _found.append(_search())
    found = _found[0]
    if isinstance(found, str):
        raise LibraryError(found)
    return found


def _search() -> Library | str:
    """The library, or why there is none."""
    failures = []
    for path in _places():
        try:
            return Library(path)
        except (OSError, AttributeError) as error:
            failures.append(f"  {path}: {str(error).removeprefix(f'{path}: ')}")
    hint = f"{_OVERRIDE} is set, so nothing else was tried" if os.getenv(_OVERRIDE) else _INSTALL
    return "\n".join(["oneDNN cannot be loaded. Tried:", *failures, hint])


def _places() -> Iterator[str]:
    if override := os.getenv(_OVERRIDE):
        path = Path(override).expanduser().absolute()
        yield str(path / _FILE if path.is_dir() else path)
        return
    yield str(Path(sys.prefix, "lib", _FILE))  # where both pip and conda put it
    from importlib import metadata

    for wheel in metadata.distributions(name="onednn-cpu-gomp"):
        yield from (os.path.normpath(f.locate()) for f in wheel.files or () if f.name == _FILE)
    yield _FILE
