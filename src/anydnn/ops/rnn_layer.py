"""One recurrent layer as a recurrence between matrix products that take all steps at once."""

import math
from collections.abc import Callable

from anydnn.arrays import dtypes
from anydnn.arrays.view import Shape
from anydnn.graph.trace import Trace
from anydnn.problems.activation import IDENTITY
from anydnn.problems.conv import PRODUCT, Conv, ConvBackwardData, ConvBackwardFilter
from anydnn.problems.elementwise import Apply
from anydnn.problems.problem import Tensor
from anydnn.problems.recurrence import NOTES, Recurrence, RecurrenceBackward, Trim
from anydnn.problems.reduce import Reduce
from anydnn.problems.rnn import Gradients, Rnn

LayerRule = Callable[[Trace, Gradients], None]
"""States a backward pass."""


def kept(t: Trace, shape: Shape, dtype: dtypes.DType) -> Tensor:
    """A tensor that the backward pass, if there is one, may read."""
    return t.saved(shape, dtype) if t.wants() else Tensor.empty(shape, dtype)


def step_by_step(t: Trace, p: Rnn, whole: Rnn, index: int) -> LayerRule:
    """State `p`, which is layer `index` of `whole`. It uses the flat weights of `whole`."""
    network, dtype, wide = p.network, p.x.dtype, dtypes.accumulator(p.x.dtype)
    w = whole.network.views(whole.w, index)
    steps, batch, _ = p.x.shape
    directions, gates, hidden = network.directions, network.gates, network.hidden_size
    each = (directions, steps, batch)
    by_direction = (steps, batch, directions, network.state_size)

    def scratch() -> Tensor:
        return Tensor.empty((directions, batch, gates + 3, hidden), wide)

    if network.skip_input:
        z = p.x.unsqueeze(2).broadcast((*each, gates, hidden))
    else:
        z, x = Tensor.empty((*each, gates, hidden), dtype), _rows(t, p.x)
        for d in range(directions):
            out = _rows(t, z.select(0, d))
            t.assist(Conv(x, _matrix(w["weight_ih"], d), None, None, out, PRODUCT))
    notes = t.saved((*each, NOTES[network.cell], hidden), wide) if t.wants() else None
    previous = t.saved((*each, network.state_size), dtype) if t.wants("weights") else None
    unprojected = t.saved((*each, hidden), dtype) if previous and network.projection else None
    t.emit(
        Recurrence(
            network.cell,
            z,
            w["weight_hh"],
            w.get("weight_hr"),
            w.get("bias_ih"),
            w.get("bias_hh"),
            p.h0,
            p.c0,
            p.lengths and t.on_device(p.lengths),
            t.writing(p.y, by_direction),
            p.h,
            p.c,
            scratch(),
            notes,
            previous,
            unprojected,
        )
    )

    def adjoint(t: Trace, g: Gradients) -> None:
        assert notes
        lengths = p.lengths and t.on_device(p.lengths)
        dz = Tensor.empty((*each, gates, hidden), dtype)
        dr = dz.like() if g.dw and network.cell == "gru" else None
        dprojected = previous.like() if g.dw and previous and unprojected else None
        t.emit(
            RecurrenceBackward(
                network.cell,
                w["weight_hh"].moveaxis(1, 2),
                w["weight_hr"].moveaxis(1, 2) if network.projection else None,
                lengths,
                notes,
                t.reading(g.dy, by_direction),
                g.dh,
                g.dc,
                dz,
                g.dh0,
                g.dc0,
                scratch(),
                dr,
                dprojected,
            )
        )
        if g.dx:
            _input_gradient(t, dz, w.get("weight_ih"), g.dx)
        if g.dw:
            x = p.x
            if lengths and not index and not network.skip_input:
                t.assist(Trim(p.x, lengths, x := Tensor.empty(x.shape, dtype)))
            factors = {
                "ih": (dz, x.broadcast((directions, *x.shape))),
                "hh": (dr or dz, previous),
                "hr": (dprojected, unprojected),
            }
            for name, dw in whole.network.views(g.dw, index).items():
                _weight_gradient(t, *factors[name[-2:]], dw)

    return adjoint


def _input_gradient(t: Trace, dz: Tensor, weight_ih: Tensor | None, dx: Tensor) -> None:
    if weight_ih is None:
        t.assist(Reduce(dz, dx.unsqueeze(2).unsqueeze(0)))
        return
    directions = dz.shape[0]
    terms = [dx] if directions == 1 else [dx.staging(dx.shape, None) for _ in range(2)]
    for d, term in enumerate(terms):
        out = t.writing(term, _as_rows(term.shape))
        slopes = _rows(t, dz.select(0, d))
        t.assist(ConvBackwardData(slopes, _matrix(weight_ih, d), None, out, PRODUCT))
    if directions > 1:
        t.assist(Apply.activation(IDENTITY, tuple(terms), dx))


def _weight_gradient(t: Trace, slopes: Tensor | None, inputs: Tensor | None, dw: Tensor) -> None:
    """Of a matrix that `inputs` were multiplied by, or of a bias."""
    assert slopes
    assert inputs
    if dw.ndim == 2:
        directions, rows = slopes.shape[0], math.prod(slopes.shape[1:3])
        t.assist(Reduce(t.reading(slopes, (directions, rows, dw.shape[1])), dw.unsqueeze(1)))
        return
    for d in range(dw.shape[0]):
        left, right = (_rows(t, factor.select(0, d)) for factor in (slopes, inputs))
        t.assist(ConvBackwardFilter(left, right, _matrix(dw, d), PRODUCT))


def _as_rows(shape: Shape) -> Shape:
    return (shape[0] * shape[1], math.prod(shape[2:]), 1)


def _rows(t: Trace, tensor: Tensor) -> Tensor:
    """From (steps, batch, ...) to a row for each step of each sequence, as a product takes them."""
    return t.reading(tensor, _as_rows(tensor.shape))


def _matrix(weights: Tensor, direction: int) -> Tensor:
    return weights.select(0, direction).unsqueeze(weights.ndim - 1)
