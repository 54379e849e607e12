"""The records of the ops that take arrays of any shape."""

import numpy as np

import anydnn as dnn
from tests import samples
from tests.catalogue import far
from tests.catalogue.operands import IMAGE, ROWS
from tests.catalogue.record import Peer, Record, call, record, same


@record(
    sample=lambda a: call(a.rows),
    scaled=lambda a: {"x": a.x},
    peer=Peer([ROWS], lambda torch, x: x.softmax(-1)),
    kernels=lambda a: [call(a.array(64, 10)), call(a.array(64, 1001))],
    odd=lambda a: [call(a.x, 1)],
)
def softmax(d):
    shape = d.shape()
    return {"x": d.floats(*shape, scale=2), "axis": d.axes(len(shape))}


log_softmax = Record(
    softmax.draw,
    softmax.sample,
    softmax.scaled,
    peer=Peer([ROWS], lambda torch, x: x.log_softmax(-1)),
    odd=lambda a: [call(x) for x in a.scores()],
)


def _large_odd_images(a):
    return a.floats(35, 45, 43, 63).transpose(0, 3, 1, 2)


@record(
    sample=lambda a: call(a.x, 0.5, rng=0),
    scaled=lambda a: {"x": a.x, "p": 0.5},
    peer=Peer(
        [ROWS],
        lambda torch, x: x * dnn.dropout(torch.ones_like(x), 0.5, rng=3),
        lambda op, x: op(x, 0.5, rng=3),
    ),
    kernels=lambda a: [call(a.channels_last(32, 63, 64, 64), 0.3)],
    odd=lambda a: [call(x, 0.3, rng=1) for x in (a.x, _large_odd_images(a))],
)
def dropout(d):
    return {"x": d.floats(*d.shape(0)), "p": d.one_of(0, 0.1, 0.5, 1), "rng": d.between(0, 99)}


@record(
    sample=lambda a: call(a.rows, a.rows),
    kernels=lambda a: [
        call(a.rows, a.rows, a.array(32), activation="gelu"),
        call(a.array(3, 16), a.rows),
    ],
    scaled=lambda a: {"x": a.rows, "w": a.floats(64, 256)},
    peer=same("nn.functional.linear", ROWS, (2, 4), (2,)),
    odd=lambda a: [
        call(a.floats(67, 1032), a.floats(72, 1032), a.floats(72), activation="gelu"),
        call(a.floats(3, 45 * a.c), a.floats(35, 45 * a.c), a.floats(35)),
    ],
)
def dense(d):
    leading = [min(n, 40) for n in d.shape()[: d.between(0, 2)]]
    inputs, outputs = (d.channels() * d.one_of(1, 4) for _ in range(2))
    if d.is_far:
        inputs, outputs = far.channels(d), far.channels(d)
    w = d.floats(outputs, inputs, scale=inputs**-0.5)
    arrays = {"x": d.floats(*leading, inputs), "w": w, "bias": d.maybe(d.floats(outputs))}
    residual = d.floats(*leading, outputs) if d.chance(0.25) else None
    return arrays | d.activation() | {"residual": residual}


@record(
    sample=lambda a: call(a.heads, a.heads),
    scaled=lambda a: {"a": a.rows, "b": a.floats(a.batch, 256, 64)},
    peer=same("matmul", (2, 1, 3, 4), (2, 4, 2)),
    odd=lambda a: [call(a.floats(17, 1, 5, a.c), a.floats(19, a.c, 3))],
)
def matmul(d):
    batch = [d.batch(), d.between(1, 3)][: d.between(0, 2)]
    rows, terms, columns = (d.one_of(1, *[d.channels()] * 3, 4 * d.channels()) for _ in range(3))
    if d.is_far:
        terms, columns = far.channels(d), far.channels(d)

    def shape(*matrix):
        own = [d.one_of(n, n, n, 1) for n in batch][d.one_of(0, 0, 0, 1) :]
        return (terms,) if d.chance(0.1) else (*own, *matrix)

    a, b = shape(rows, terms), shape(terms, columns)
    return {"a": d.floats(*a), "b": d.floats(*b, scale=terms**-0.5)}


@record(
    sample=lambda a: call(a.rows, "sum", axis=1),
    scaled=lambda a: {"x": a.x, "kind": "max", "axis": 3},
    peer=Peer([ROWS], lambda torch, x: x.sum(1), lambda op, x: op(x, "sum", axis=1)),
    odd=lambda a: [call(a.x, kind, axis=(0, 2)) for kind in ("prod", "norm2", "max")],
)
def reduce(d):
    shape, kinds = d.shape(), ["sum", "mean", "prod", "norm1", "norm2"]
    kind = d.one_of(*kinds, *([] if d.is_empty else ["min", "max", "max_abs"]))
    x = d.floats(*shape)
    if kind == "prod":  # of few factors, which stays in range even if they are all the same
        x = d.floats(*(min(n, 3) for n in shape), scale=0.03, mean=1)
    return {"x": x, "kind": kind, "axis": d.maybe(d.axes(len(shape))), "keepdims": d.flag()}


@record(
    sample=lambda a: call([a.x, a.x]),
    scaled=lambda a: {"arrays": [a.x, a.x]},
    peer=Peer(
        [ROWS, (3, 2)], lambda torch, *parts: torch.cat(parts, 1), lambda op, *parts: op(parts)
    ),
    odd=lambda a: [call([a.x, a.x[:, :3]])],
)
def concat(d):
    shape = list(d.shape())
    axis, parts = d.between(-len(shape), len(shape) - 1), [d.floats(*shape)]
    for _ in range(d.between(0, 3)):
        shape[axis] = d.between(0, shape[axis] + 1)
        parts.append(d.floats(*shape))
    return {"arrays": parts, "axis": axis}


@record(
    sample=lambda a: call(a.x, order="channels_last"),
    scaled=lambda a: {"x": a.x, "order": "channels_last"},
    peer=Peer([IMAGE], lambda torch, x: 2 * x, lambda op, x: op(x, order="channels_last", alpha=2)),
    odd=lambda a: [call(a.rows.transpose(), dtype="float64", order="channels_first")],
)
def transform(d):
    order = d.one_of(None, "channels_first", "channels_last")
    dtype = d.maybe(d.one_of(*samples.DTYPES).name)
    return d.laid_out({"x": d.floats(*d.shape(0)), "dtype": dtype, "order": order})


@record(
    sample=lambda a: call(a.x, 1.0),
    scaled=lambda a: {"out": a.x, "value": 1},
    allocates=False,
)
def fill(d):
    return {"out": d.floats(*d.shape(0)), "value": d.one_of(0, -2.5, np.inf, 1 / 3)}


@record(sample=lambda a: call(a.x), scaled=lambda a: {"x": a.x})
def zeros_like(d):
    return {"x": d.floats(*d.shape(0)), "dtype": d.maybe(d.one_of(*samples.DTYPES).name)}


ones_like = Record(zeros_like.draw, zeros_like.sample, zeros_like.scaled)


@record(
    sample=lambda a: call(a.bias, (32, 16)),
    scaled=lambda a: {"x": a.floats(a.batch, 1, 256), "shape": a.rows.shape},
    peer=Peer([(3, 1)], lambda torch, x: x.expand(2, 3, 4), lambda op, x: op(x, (2, 3, 4))),
)
def broadcast_to(d):
    shape = d.shape(0)
    own = [d.one_of(n, 1) for n in shape][d.between(0, len(shape)) :]
    return {"x": d.floats(*own), "shape": shape}
