"""The float32 work that dominates on a CPU, through oneDNN's C interface where it is installed."""

from anydnn.engines.onednn import library
from anydnn.errors import LibraryError


def version() -> str:
    try:
        return library.load().release
    except LibraryError:
        return "missing"
