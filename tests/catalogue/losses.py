"""The records of the losses, but for that of sequences."""

import numpy as np

from tests.catalogue.operands import ROWS
from tests.catalogue.record import Peer, call, record, same

_REDUCTIONS = ("mean", "sum", "none")


def _weights(d, *shape):
    """A list or integers: every floating-point array of a drawn call has a gradient."""
    listed = np.resize([0.5, 1.75, 1.0], shape).tolist()
    return d.one_of(listed, np.asarray(d.values.integers(1, 4, shape)))


def _classes(x):
    return x.new_tensor([0, 3, 1]).long()


def _odd_cross_entropies(a):
    for x in (*a.scores(), a.x, a.floats(2, 1201, 18)):
        batch, classes, *sides = x.shape
        labels, weight = a.integers(classes, batch, *sides), a.integers(3, classes)
        yield call(x, labels, ignore_index=1)
        yield call(x, labels, weight=weight, label_smoothing=0.1)
        yield call(x, x, weight=weight)


@record(
    sample=lambda a: call(a.rows, a.integers(32)),
    scaled=lambda a: {"logits": a.rows, "labels": a.labels, "axis": 2},
    peer=Peer(
        [ROWS],
        lambda torch, x: torch.nn.functional.cross_entropy(x, _classes(x)),
        lambda op, x: op(x, _classes(x)),
    ),
    kernels=lambda a: [call(a.array(2, 70_000), a.integers(2), ignore_index=0)],
    odd=_odd_cross_entropies,
)
def cross_entropy(d):
    shape = d.shape(2)
    axis = d.between(1 - len(shape), -1)
    ignored = None
    if d.chance(0.3):
        labels = abs(d.floats(*shape, scale=1 / shape[axis]))
    else:
        labels = d.integers(shape[axis], *np.delete(shape, axis))
        ignored = d.one_of(None, None, 0, -100)
    if ignored is not None:
        labels[d.values.random(labels.shape) < 0.2] = ignored
    return {
        "logits": d.floats(*shape, scale=2),
        "labels": labels,
        "weight": d.maybe(_weights(d, shape[axis])),
        "axis": axis,
        "ignore_index": ignored,
        "label_smoothing": d.one_of(0.0, 0.0, 0.2),
        "reduction": d.one_of(*_REDUCTIONS),
    }


def _difference(name):
    @record(
        sample=lambda a: call(a.x, a.x),
        scaled=lambda a: {"x": a.x, "target": a.x},
        peer=same(f"nn.functional.{name}", ROWS, ROWS),
        odd=lambda a: [call(a.x, a.x)],
        allocates=False,
    )
    def draw(d):
        shape = d.shape(0)
        target = d.floats(*shape) if d.chance(0.8) else d.integers(3, *shape)
        return {"x": d.floats(*shape), "target": target, "reduction": d.one_of(*_REDUCTIONS)}

    return draw


mse_loss, l1_loss = _difference("mse_loss"), _difference("l1_loss")


@record(
    sample=lambda a: call(a.x, a.x),
    scaled=lambda a: {"logits": a.x, "target": a.x},
    peer=same("nn.functional.binary_cross_entropy_with_logits", ROWS, ROWS),
    odd=lambda a: [call(a.x, a.x, weight=a.integers(3, a.c, 1, 1), pos_weight=2)],
    allocates=False,
)
def binary_cross_entropy(d):
    shape = d.shape(0)
    kind = d.one_of(d.dtype, d.dtype, np.bool_, np.uint8, np.int32)
    target = d.values.random(shape)
    weights = {}
    for name in "weight", "pos_weight":
        own = [d.one_of(n or 1, 1) for n in shape][d.between(0, len(shape)) :]
        weights[name] = d.maybe(_weights(d, *own))
    return {
        "logits": d.floats(*shape, scale=3),
        "target": np.asarray(target if kind is d.dtype else target < 0.5).astype(kind),
        **weights,
        "reduction": d.one_of(*_REDUCTIONS),
    }
