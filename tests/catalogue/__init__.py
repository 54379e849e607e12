"""One `Record` for each op, under the op's name. The tests, the tools and the soak all read it.

It imports without PyTorch and without a GPU.
"""

import anydnn as dnn
from tests.catalogue import (
    convolutions,
    images,
    indexing,
    losses,
    norms,
    pointwise,
    pooling,
    sequences,
    tensors,
)
from tests.catalogue.record import Record

_FAMILIES = convolutions, images, indexing, losses, norms, pointwise, pooling, sequences, tensors
RECORDS = {
    name: value
    for family in _FAMILIES
    for name, value in vars(family).items()
    if isinstance(value, Record)
}
OPS = tuple(name for name in dnn.__all__ if name in RECORDS)


def arguments(name, draw):
    """A valid call of the op, on packed NumPy arrays."""
    return RECORDS[name].draw(draw)


def calls(field, operands):
    """What every record lists in `field`: the op, and its arguments by position and by name."""
    for name in OPS:
        for args, kwargs in getattr(RECORDS[name], field)(operands):
            yield getattr(dnn, name), args, kwargs
