"""Find and load cuDNN, having checked for the parts without which it would abort the process."""

import contextlib
import ctypes
import functools
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from anydnn.errors import LibraryError

_MAJOR = 9
_OVERRIDE = "ANYDNN_CUDNN_PATH"
_PARTS = (
    "graph",
    "ops",
    "cnn",
    "adv",
    "heuristic",
    "engines_precompiled",
    "engines_runtime_compiled",
)
_PARTS_OF_9_24 = ("ext", "engines_tensor_ir")
_ADVICE = (
    'Install cuDNN with `pip install "anydnn[cu13]"` (or "anydnn[cu12]" for CUDA 12), '
    f"or set {_OVERRIDE} to the folder of a complete cuDNN {_MAJOR}."
)


@dataclass(frozen=True)
class Library:
    """The cuDNN in this process.

    Attributes
    ----------
    path : str
        Its main file.
    version : int
        ``major * 10000 + minor * 100 + patch``.
    cuda_version : int
        The CUDA it was built with, as ``major * 1000 + minor * 10``.
    found_via : str
        ``"ANYDNN_CUDNN_PATH"``, or the step of ``cuda.pathfinder``'s search that found it.
    """

    path: str
    version: int
    cuda_version: int
    found_via: str


def library() -> Library:
    """Load cuDNN, once, and describe it. Needs no GPU.

    ``ANYDNN_CUDNN_PATH``, a folder or the library file, overrides the search. Otherwise a cuDNN
    that is already in the process comes first, then wheels, conda and the system.

    Raises
    ------
    LibraryError
        If cuDNN is missing, incomplete, or not version 9.
    """
    return load()[0]


def version() -> int:
    """The version of the loaded cuDNN, as ``major * 10000 + minor * 100 + patch``."""
    return library().version


def dotted(number: int) -> str:
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


@functools.cache
def load() -> tuple[Library, ctypes.CDLL]:
    override = os.environ.get(_OVERRIDE)
    path, found_via = (_overridden(override), _OVERRIDE) if override else _search()
    _require_parts(path, _PARTS)
    dll = _open(path)
    # Even the version comes from this part, and only here can a failure to load it be survived.
    _open(path.with_name(_file("cudnn_graph")))
    dll.cudnnGetVersion.restype = dll.cudnnGetCudartVersion.restype = ctypes.c_size_t
    found = Library(str(path), dll.cudnnGetVersion(), dll.cudnnGetCudartVersion(), found_via)
    _require_major(path, found.version // 10000)
    if found.version >= 92400:
        _require_parts(path, _PARTS_OF_9_24)
    _load_cublas(path, found.cuda_version // 1000)
    with contextlib.suppress(LibraryError):  # Only the engines that compile kernels need it.
        _find("nvrtc")
    return found, dll


def _file(name: str, major: int = _MAJOR) -> str:
    return f"{name}64_{major}.dll" if sys.platform == "win32" else f"lib{name}.so.{major}"


def _in_process(file: str) -> bool:
    if sys.platform == "win32":
        return bool(ctypes.WinDLL("kernel32").GetModuleHandleW(file))
    try:
        ctypes.CDLL(file, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _open(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise LibraryError(f"cannot load {path}: {error}. {_ADVICE}") from error


def _find(name: str) -> tuple[Path, str]:
    try:
        from cuda import pathfinder

        found = pathfinder.load_nvidia_dynamic_lib(name)
    except (ImportError, OSError, RuntimeError) as error:
        raise LibraryError(f"cannot load {name}: {error}") from error
    return Path(found.abs_path), found.found_via


def _search() -> tuple[Path, str]:
    try:
        return _find("cudnn")
    except LibraryError as error:
        raise LibraryError(
            f"{error}\ncuDNN is looked for in this process, site-packages, conda, the system's "
            f"library path, CUDNN_PATH and CUDA_PATH. {_ADVICE}"
        ) from error.__cause__


def _overridden(value: str) -> Path:
    given = Path(value).expanduser().absolute()
    folders = (given / child for child in ("", "lib", "lib64", "bin", "bin/x64"))
    places = [folder / _file("cudnn") for folder in folders] if given.is_dir() else [given]
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        looked = ", ".join(map(str, places))
        raise LibraryError(f"{_OVERRIDE} leads to no cuDNN {_MAJOR}: tried {looked}. {_ADVICE}")
    if named := re.match(r"(?:libcudnn\.so\.|cudnn64_)(\d+)", path.resolve().name):
        _require_major(path, int(named[1]))
    if _in_process(_file("cudnn")) and not _in_process(str(path)):
        # The parts are found by name, so a second cuDNN would run on the first one's.
        raise LibraryError(
            f"{_OVERRIDE} names {path}, but this process has already loaded another cuDNN. "
            "Unset it, or call anydnn.cudnn.library() before importing the package that loads one."
        )
    return path


def _require_major(path: Path, major: int) -> None:
    if major != _MAJOR:
        raise LibraryError(f"{path} is not cuDNN {_MAJOR} but cuDNN {major}. {_ADVICE}")


def _require_parts(path: Path, parts: Iterable[str]) -> None:
    files = (_file(f"cudnn_{part}") for part in parts)
    if missing := [file for file in files if not path.with_name(file).is_file()]:
        raise LibraryError(f"the cuDNN in {path.parent} lacks {', '.join(missing)}. {_ADVICE}")


def _load_cublas(path: Path, cuda_major: int) -> None:
    file = _file("cublasLt", cuda_major)
    if _in_process(file):
        return
    # Where cuDNN itself looks: in its folder, and in the wheels installed beside its own.
    wheels = (f"../../{wheel}/{path.parent.name}" for wheel in (f"cu{cuda_major}", "cublas"))
    places = [(path.parent / folder / file).resolve() for folder in ("", *wheels)]
    for place in (*places, file):
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(place))
            return
    with contextlib.suppress(LibraryError):
        _find("cublasLt")
    if not _in_process(file):
        raise LibraryError(
            f"{path} needs {file}: tried {', '.join(map(str, places))}, the system's library "
            f'path, site-packages and conda. Get it with `pip install "anydnn[cu{cuda_major}]"`.'
        )
