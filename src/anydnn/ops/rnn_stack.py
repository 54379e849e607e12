"""A recurrent network's two statements: as a whole, and layer by layer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from anydnn.arrays import dtypes
from anydnn.graph.trace import Trace
from anydnn.ops.rnn_layer import LayerRule, kept, step_by_step
from anydnn.problems.dropout import Dropout, Rate
from anydnn.problems.elementwise import Copy
from anydnn.problems.problem import Tensor
from anydnn.problems.rnn import Gradients, Rnn, RnnBackward

R = TypeVar("R")


def stack(t: Trace, p: Rnn, keys: Tensor | None, rate: Rate) -> LayerRule:
    """State the forward pass. With dropout, `keys` has one for each layer but the first."""
    if p.x.dtype == dtypes.BFLOAT16 and t.device.is_gpu and not t.device.multiplies_bfloat16:
        return _in_float32(t, p, keys, rate)
    by_layer = partial(_by_layer, p=p, keys=keys, rate=rate)
    return by_layer(t) if keys or not p.x.size else t.either(partial(_whole, p=p), by_layer)


def _in_float32(t: Trace, p: Rnn, keys: Tensor | None, rate: Rate) -> LayerRule:
    """On copies of all operands, for a GPU on which cuDNN and the products take no bfloat16."""
    narrow = {name: tensor for name, tensor in p.tensors.items() if name != "lengths"}
    wide = {name: kept(t, tensor.shape, dtypes.FLOAT32) for name, tensor in narrow.items()}
    inner = _between_copies(
        t, narrow, wide, p.outputs, lambda: stack(t, p.replacing(wide), keys, rate)
    )

    def adjoint(t: Trace, g: Gradients) -> None:
        narrow = {name: tensor for name, tensor in g._asdict().items() if tensor}
        wide = {name: Tensor.empty(a.shape, dtypes.FLOAT32) for name, a in narrow.items()}
        _between_copies(t, narrow, wide, RnnBackward.outputs, lambda: inner(t, g._replace(**wide)))

    return adjoint


def _between_copies(
    t: Trace,
    tensors: dict[str, Tensor],
    stand_ins: dict[str, Tensor],
    outputs: tuple[str, ...],
    state: Callable[[], R],
) -> R:
    for name in (name for name in tensors if name not in outputs):
        t.assist(Copy(tensors[name], stand_ins[name]))
    returned = state()
    for name in (name for name in tensors if name in outputs):
        t.assist(Copy(stand_ins[name], tensors[name]))
    return returned


def _whole(t: Trace, p: Rnn) -> LayerRule:
    forward, family = t.emit_forward(p, p.both_passes())
    return lambda t, gradients: t.emit(forward.backward(gradients), family)


def _by_layer(t: Trace, p: Rnn, keys: Tensor | None, rate: Rate) -> LayerRule:
    # Our own dropout between the layers spares cuDNN's generator, which is slow to seed.
    def drop(t: Trace, index: int, x: Tensor, y: Tensor) -> Tensor:
        assert keys
        t.assist(Dropout(x, t.on_device(keys.slice(0, 2 * index - 2, 2 * index)), y, rate))
        return y

    def of_layer(state: Tensor, index: int) -> Tensor:
        return state.slice(0, index * network.directions, (index + 1) * network.directions)

    network, adjoints, x = p.network, [], p.x
    for index in range(network.layers):
        if keys and index:
            x = drop(t, index, x, kept(t, x.shape, x.dtype))
        y = p.y if index == network.layers - 1 else kept(t, p.y.shape, x.dtype)
        h0, c0, c = (state and of_layer(state, index) for state in (p.h0, p.c0, p.c))
        own = network.layer(index)
        w = Tensor.empty((own.size,), x.dtype)
        layer = Rnn(own, x, w, h0, c0, p.lengths, y, of_layer(p.h, index), c)
        ways = [partial(way, p=layer, whole=p, index=index) for way in (_gathered, step_by_step)]
        adjoints.append(t.either(*ways) if keys and x.size else ways[1](t))
        x = y

    def adjoint(t: Trace, g: Gradients) -> None:
        dy = g.dy
        for index in reversed(range(network.layers)):
            dx = Tensor.empty(dy.shape, dy.dtype) if index else g.dx
            dc, dh0, dc0 = (state and of_layer(state, index) for state in (g.dc, g.dh0, g.dc0))
            adjoints[index](t, Gradients(dy, of_layer(g.dh, index), dc, dx, g.dw, dh0, dc0))
            if dx and index:
                dy = drop(t, index, dx, dx) if keys else dx

    return adjoint


def _gathered(t: Trace, p: Rnn, whole: Rnn, index: int) -> LayerRule:
    """A layer as a network of its own. Its matrices and biases lie apart, so they are copied."""

    def pairs(flat: Tensor, own: Tensor) -> list[tuple[Tensor, Tensor]]:
        parts = p.network.views(own, 0)
        return [(view, parts[name]) for name, view in whole.network.views(flat, index).items()]

    def gather(t: Trace, w: Tensor) -> None:
        for view, part in pairs(whole.w, w):
            t.assist(Copy(view, part))

    gather(t, p.w)
    forward, family = t.emit_forward(p, p.both_passes())

    def adjoint(t: Trace, g: Gradients) -> None:
        w, dw = p.w.like(), p.w.like()
        gather(t, w)
        t.emit(replace(forward, w=w).backward(g._replace(dw=g.dw and dw)), family)
        for view, part in pairs(g.dw, dw) if g.dw else ():
            t.assist(Copy(part, view))

    return adjoint
