"""The records of the ops that take or give indices along an axis."""

import numpy as np

from tests.catalogue.operands import ROWS
from tests.catalogue.record import Peer, call, record


def _indexed(d):
    """An array, indices into it, and their axis."""
    shape = list(d.shape())
    axis = d.between(-len(shape), len(shape) - 1)
    size = shape[axis] = max(shape[axis], 1)
    counts = [d.batch(), d.between(1, 9)][: d.one_of(1, 1, 2, 0)]
    return d.floats(*shape), np.asarray(d.integers(2 * size, *counts) - size), axis


@record(
    sample=lambda a: call(a.rows, a.integers(8), axis=1),
    scaled=lambda a: {"x": a.floats(50, 256), "indices": a.labels, "axis": 0},
    peer=Peer([ROWS], lambda torch, x: x[:, [2, -1, 2]], lambda op, x: op(x, [2, -1, 2], axis=1)),
    odd=lambda a: [call(a.x, a.integers(a.x.shape[i], 7), axis=i) for i in (1, 2)],
)
def take(d):
    x, indices, axis = _indexed(d)
    return {"x": x, "indices": indices, "axis": axis}


@record(
    sample=lambda a: call(a.rows, a.integers(8), a.bias),
    scaled=lambda a: {"out": a.floats(50, 256), "indices": a.labels, "values": a.rows},
    odd=lambda a: [
        call(a.floats(35, a.c), a.integers(35, count), a.floats(count, a.c)) for count in (7, 4099)
    ],
    allocates=False,
)
def put(d):
    out, indices, axis = _indexed(d)
    shape = np.shape(np.take(out, indices, axis))[d.one_of(0, 0, 1) :]
    return {"out": out, "indices": indices, "values": d.floats(*shape), "axis": axis}


@record(
    sample=lambda a: call(a.rows, axis=1),
    scaled=lambda a: {"x": a.x, "axis": 3},
    kernels=lambda a: [call(a.array(2, 1 << 16), axis=1)],
    odd=lambda a: [call(a.x, axis=2), *(call(x, axis=1) for x in a.scores())],
    dtype="int64",
)
def argmax(d):
    shape = list(d.shape())
    axis = d.between(-len(shape), len(shape) - 1)
    shape[axis] = max(shape[axis], 1)
    axis = d.maybe(axis) if all(shape) else axis
    return {"x": d.floats(*shape), "axis": axis, "keepdims": d.flag()}
