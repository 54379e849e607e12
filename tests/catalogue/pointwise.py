"""The records of the functions of each element."""

from dataclasses import replace

import numpy as np

import anydnn as dnn
from tests import samples
from tests.cases import KINDS
from tests.catalogue.operands import ROWS
from tests.catalogue.record import Peer, call, record, same


@record(
    sample=lambda a: call(a.x, "gelu"),
    scaled=lambda a: {"x": a.x, "kind": "gelu"},
    peer=Peer(
        [ROWS], lambda torch, x: torch.nn.functional.softplus(x), lambda op, x: op(x, "softplus")
    ),
)
def activation(d):
    kind = d.one_of(*KINDS)
    return {"x": d.floats(*d.shape(0)), "kind": kind, "coef": d.maybe(KINDS[kind])}


@record(
    sample=lambda a: call(a.x, a.x),
    scaled=lambda a: {"a": a.x, "b": a.x},
    peer=same("add", ROWS, (4,)),
)
def add(d):
    shape = d.shape(0)
    smaller = [d.one_of(n, n, 1) for n in shape][d.between(0, len(shape)) :]
    pair = d.floats(*shape), d.one_of(d.floats(*shape), d.floats(*smaller), 0.375)
    return dict(zip("ab", pair[:: d.one_of(1, -1)], strict=True))


subtract = replace(add, peer=same("subtract", ROWS, (4,)))
multiply = replace(
    add,
    peer=Peer([ROWS], lambda torch, x: x * 2.5, lambda op, x: op(x, 2.5)),
    odd=lambda a: [call(a.x, 2.5)],
)
minimum = replace(add, peer=same("minimum", ROWS, ROWS))
maximum = replace(
    add, peer=same("maximum", ROWS, ROWS), odd=lambda a: [call(a.x, a.v.reshape(a.c, 1, 1))]
)


def _positive(x):
    """Far enough from 0 that a quotient or a power stays of about unit size."""
    return (
        np.asarray(np.abs(samples.values(x)) / 2 + 0.5).astype(x.dtype)
        if hasattr(x, "shape")
        else x
    )


@record(
    sample=lambda a: call(a.x, a.x),
    scaled=lambda a: {"a": a.x, "b": a.x},
    peer=Peer(
        [ROWS, (4,)], lambda torch, a, b: a / (b.abs() + 1), lambda op, a, b: op(a, b.abs() + 1)
    ),
)
def divide(d):
    arguments = add.draw(d)
    return arguments | {"b": _positive(arguments["b"])}


@record(
    sample=lambda a: call(a.x, a.x),
    scaled=lambda a: {"a": a.x, "b": a.x},
    peer=Peer(
        [ROWS, (4,)],
        lambda torch, a, b: torch.pow(a.abs() + 1, b),
        lambda op, a, b: op(a.abs() + 1, b),
    ),
)
def pow(d):
    return {name: _positive(x) for name, x in add.draw(d).items()}


@record(
    sample=lambda a: call(a.x),
    scaled=lambda a: {"x": a.x},
    peer=same("negative", ROWS),
)
def negative(d):
    return {"x": d.floats(*d.shape(0))}


@record(
    sample=lambda a: call(a.x),
    scaled=lambda a: {"x": a.x},
    peer=Peer([ROWS], lambda torch, x: (x.abs() + 1).sqrt(), lambda op, x: op(x.abs() + 1)),
)
def sqrt(d):
    return {"x": _positive(d.floats(*d.shape(0)))}


abs = replace(negative, peer=same("abs", ROWS))
conj = replace(negative, peer=same("conj_physical", ROWS))
real = replace(negative, peer=Peer([ROWS], lambda torch, x: x + 0))
imag = replace(negative, peer=Peer([ROWS], lambda torch, x: x * 0))
exp = replace(negative, peer=same("exp", ROWS))
sin = replace(negative, peer=same("sin", ROWS))
cos = replace(negative, peer=same("cos", ROWS))
log = replace(sqrt, peer=replace(sqrt.peer, theirs=lambda torch, x: (x.abs() + 1).log()))


@record(
    sample=lambda a: call(a.x, 0.0, 6.0),
    scaled=lambda a: {"x": a.x, "min": 0, "max": 0.5},
    peer=same("clip", ROWS, min=-0.5, max=0.75),
    odd=lambda a: [call(a.x, a.v.reshape(a.c, 1, 1), 2.5)],
)
def clip(d):
    shape = d.shape(0)

    def bound(mean):
        return d.one_of(None, mean, d.floats(*shape[d.between(0, len(shape)) :], mean=mean))

    return {"x": d.floats(*shape), "min": bound(-0.75), "max": bound(0.75)}


@record(
    sample=lambda a: call(a.array(*a.image, dtype=bool), a.x, a.x),
    scaled=lambda a: {"condition": np.broadcast_to(True, a.x.shape), "a": a.x, "b": a.x},
    peer=Peer(
        [ROWS, (4,)], lambda torch, a, b: torch.where(a > 0, a, b), lambda op, a, b: op(a > 0, a, b)
    ),
    odd=lambda a: [
        call(dnn.to_device(np.arange(19) % 3 == 0, a.device), a.x, a.v.reshape(a.c, 1, 1))
    ],
)
def where(d):
    arguments = add.draw(d)
    shape = np.broadcast_shapes(*map(np.shape, arguments.values()))
    return {"condition": np.asarray(d.floats(*shape[d.between(0, len(shape)) :]) > 0)} | arguments
