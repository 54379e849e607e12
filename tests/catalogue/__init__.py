"""Seeded random calls of every op, for the property tests and for ``python -m benchmarks.soak``.

Each op has a function of its own name, which takes a `Draw` and returns valid arguments by name.
"""

import anydnn as dnn
from anydnn.planning import op
from tests.catalogue import images, sequences, tensors

OPS = tuple(name for name in dnn.__all__ if getattr(dnn, name) in op.BY_FUNCTION)
_RECIPES = vars(images) | vars(sequences) | vars(tensors)


def arguments(name, draw):
    """A valid call of the op, on packed NumPy arrays."""
    if name not in _RECIPES:
        raise LookupError(f"tests/catalogue has no function that draws a call of {name}")
    return _RECIPES[name](draw)
