"""Checkpoint files: writing one whole or not at all, and reading one that may be anything."""

import errno
import json
import os
import stat
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np

import anydnn as dnn
from anydnn import drafts
from anydnn.errors import ArgumentError, DTypeError

FORMATS = ("1", "2")
_SPECIAL = "it is a pipe, a socket or a device; a checkpoint must be a regular file"

Tensors = dict[str, np.ndarray]
Metadata = dict[str, str]


def write(path: str | os.PathLike[str], tensors: Tensors, metadata: Metadata) -> None:
    import safetensors.numpy

    target, old = _destination(path)
    checksum = {"anydnn.crc32": _checksum(tensors, metadata)}
    content = safetensors.numpy.save(tensors, metadata | checksum)
    drafts.sweep(target.parent)
    try:
        drafts.publish(target, content, like=old or 0o666, durable=True)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from None


def read(path: Path) -> tuple[Tensors, Metadata]:
    import ml_dtypes  # noqa: F401  safetensors asks NumPy for bfloat16 by its name
    import safetensors

    if path.exists() and not (path.is_file() or path.is_dir()):
        raise ArgumentError(_SPECIAL)
    with path.open("rb") as plain:
        start = plain.read(9)
    if start[8:] != b"{" and start.startswith((b"PK\x03\x04", b"\x80")):
        raise ArgumentError(
            "it is a pickle or a zip archive, as torch.save and numpy.savez write. A pickle can "
            "run code, so only safetensors is read; open it with the library that wrote it, and "
            "pass the tensors to model.load_state_dict"
        )
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata: dict[str, str] = file.metadata() or {}
            version = metadata.get("anydnn.format", FORMATS[0])
            names = file.keys() if version in FORMATS else ()
            tensors = {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, ValueError) as error:  # NumPy refuses absurd shapes
        raise ArgumentError(f"it is not a safetensors file, or it is damaged ({error})") from None
    except (AttributeError, TypeError) as error:
        raise DTypeError(f"it has a tensor of a type that NumPy lacks ({error})") from None
    if version not in FORMATS:
        raise ArgumentError(
            f"it has format {version}, and anydnn {dnn.__version__} reads formats up to "
            f"{FORMATS[-1]}; upgrade anydnn"
        )
    if "anydnn.format" in metadata and metadata.get("anydnn.crc32") != _checksum(tensors, metadata):
        raise ArgumentError("it is damaged: its tensors do not match its checksum")
    return tensors, metadata


def _checksum(tensors: Tensors, metadata: Metadata) -> str:
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(np.uint8).data, crc)
    if metadata["anydnn.format"] != "1":
        own = sorted(item for item in metadata.items() if item[0] != "anydnn.crc32")
        crc = zlib.crc32(json.dumps([sorted(tensors), own]).encode(), crc)
    return str(crc)


def _destination(path: str | os.PathLike[str]) -> tuple[Path, os.stat_result | None]:
    """Where a save goes once links are followed, and the file that it would replace."""
    given, old = os.path.expanduser(path), None
    with suppress(FileNotFoundError):
        old = os.stat(given)
    if not os.path.basename(given) or (old and stat.S_ISDIR(old.st_mode)):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), given)
    if old and not stat.S_ISREG(old.st_mode):
        raise ArgumentError(f"save: {path}: {_SPECIAL}")
    if old and not os.access(given, os.W_OK):  # renaming would ask only the folder
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), given)
    return Path(given).resolve(), old
