"""CUDA C++ to machine code through NVRTC, which needs no GPU. The results are kept on disk."""

import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from anydnn import disk
from anydnn.cuda import driver
from anydnn.errors import CudaError, LibraryError, UnsupportedError

_PARAMETERS = Path(__file__).with_name("parameters.cuh")


class Binary(NamedTuple):
    """One compiled kernel."""

    symbol: bytes
    signature: bytes
    """The symbol of an instance of ``parameters``, in parameters.cuh."""
    image: bytes

    @property
    def parameter_sizes(self) -> list[int]:
        """In bytes. C++ spells an unsigned template argument of 8 as ``Lj8E``."""
        return [int(size) for size in re.findall(rb"Lj(\d+)E", self.signature)]


@cache
def version() -> tuple[int, int]:
    """NVRTC's major and minor version."""
    try:
        _, major, minor = _api().nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise LibraryError(f"NVRTC was not found ({error}). Run {driver.INSTALL}") from error
    return major, minor


@cache
def compile_kernel(source: Path, expression: str, capability: int, *macros: str) -> Binary:
    """Compile the kernel that `expression` names, with its template arguments and `macros`."""
    files = _read(source) | _read(_PARAMETERS)
    files[_PARAMETERS.name.encode()] += b"".join(b"#define %s\n" % name.encode() for name in macros)
    key = repr(("kernel", version(), capability, expression, files))
    entry = disk.load(key)
    if entry is None:
        entry = b"\0".join(_compile(files, expression, capability))
        disk.store(key, entry)
    return Binary(*entry.split(b"\0", 2))


@cache
def _read(source: Path) -> dict[bytes, bytes]:
    """The text of `source`, then of everything that it includes, by file name.

    A header lies beside the file that names it, or else in the ``include`` beside that folder.
    """
    text = source.read_bytes()
    files = {source.name.encode(): text}
    for name in re.findall(rb'^#include "(.+)"', text, re.MULTILINE):
        beside = source.with_name(name.decode())
        files |= _read(beside if beside.exists() else source.parents[1] / "include" / beside.name)
    return files


def _compile(files: dict[bytes, bytes], expression: str, capability: int) -> Binary:
    if capability not in _call("nvrtcGetSupportedArchs"):
        raise UnsupportedError(f"NVRTC {version()} cannot compile for sm_{capability}")
    (name, *names), (text, *texts) = files.keys(), files.values()
    program = _call("nvrtcCreateProgram", text, name, len(names), texts, names)
    try:
        wanted = [expression.encode(), f"parameters<decltype(bytes_of(&{expression}))>".encode()]
        for each in wanted:
            _call("nvrtcAddNameExpression", program, each)
        # Machine code is for one kind of GPU anyway, and the suffix allows its matrix instructions.
        architecture = b"sm_90a" if capability == 90 else b"sm_%d" % capability
        flags = [b"--gpu-architecture=" + architecture, b"--std=c++20", b"-default-device"]
        flags.append(b"--pre-include=" + _PARAMETERS.name.encode())
        if _api().nvrtcCompileProgram(program, len(flags), flags)[0]:
            log = _output("ProgramLog", program).decode()
            raise CudaError(f"NVRTC could not compile {expression}:\n{log}")
        symbol, signature = (_call("nvrtcGetLoweredName", program, each) for each in wanted)
        return Binary(symbol, signature, _output("CUBIN", program))
    finally:
        _call("nvrtcDestroyProgram", program)


def _output(kind: str, program: Any) -> bytes:
    buffer = bytearray(_call(f"nvrtcGet{kind}Size", program))
    _call(f"nvrtcGet{kind}", program, buffer)
    return bytes(buffer)


def _api() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


def _call(name: str, *arguments: object) -> Any:
    status, *results = getattr(_api(), name)(*arguments)
    if status:
        raise CudaError(f"{name} failed with {status.name}")
    return results[0] if results else None
