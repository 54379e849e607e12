"""The cache folder, which keeps tuning results and compiled kernels between processes.

An entry is a file named by the digest of its key. It begins with the digest of the key and the
data together, so a file that is cut short, damaged or misplaced reads as absent. The cache only
saves time: a folder that cannot be used is passed over.
"""

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from anydnn import drafts

LIMIT = 256 << 20
_SUFFIX = ".entry"
_BLOCK = 4096
_room = 0
"""The bytes that this process may store before it measures the folder again, which is slow."""


def folder() -> Path:
    """Where the entries are."""
    return _folder(os.environ.get("ANYDNN_CACHE_DIR"))


def load(key: str) -> bytes | None:
    """The data stored under `key`, if it is there and whole."""
    path = _path(key)
    with suppress(OSError):
        if path.exists() and _is_private(path.parent):
            content = path.read_bytes()
            if content[:32] == _digest(key, content[32:]):
                return content[32:]
    return None


def store(key: str, data: bytes) -> None:
    """Keep `data` under `key`. Readers see the old entry or the new one, never a part."""
    global _room
    path = _path(key)
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(path.parent):
            drafts.publish(path, _digest(key, data) + data, like=0o600)
            _room -= max(len(data), _BLOCK)
            if _room < 0:
                _room = LIMIT // 256
                _shrink(LIMIT - _room)


def clear() -> None:
    """Remove every entry."""
    with suppress(OSError):
        _shrink(0)


@cache
def _folder(root: str | None) -> Path:
    if not root:
        import platformdirs

        root = platformdirs.user_cache_dir("anydnn", False)
    return Path(root).expanduser() / "v1"


def _path(key: str) -> Path:
    return folder() / (_digest(key).hex()[:40] + _SUFFIX)


def _digest(key: str, data: bytes = b"") -> bytes:
    return hashlib.sha256(key.encode() + b"\0" + data).digest()


def _is_private(path: Path) -> bool:
    """Entries hold GPU code, so nobody else may be able to write them."""
    status = path.stat()
    return os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


def _shrink(limit: int) -> None:
    """Remove the oldest entries until the rest fit."""
    drafts.sweep(folder())
    entries, total = [], 0
    with os.scandir(folder()) as listing:
        for entry in listing:
            with suppress(FileNotFoundError):  # another process may be at the same work
                if entry.name.endswith(_SUFFIX) and entry.is_file():
                    entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    for _, size, path in sorted(entries, reverse=True):
        total += max(size, _BLOCK)
        if total > limit:
            Path(path).unlink(missing_ok=True)
