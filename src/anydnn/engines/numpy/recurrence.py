"""The steps of a recurrent layer: one matrix product each, over the whole batch.

A cell works on (batch, gates, hidden) arrays. It writes its notes, as `NOTES` lists them.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from anydnn.engines.engine import Kernel, Target, solves
from anydnn.engines.numpy.activations import keep, sigmoid
from anydnn.engines.numpy.host import Output, kernel, widen
from anydnn.engines.numpy.products import matmul
from anydnn.problems.recurrence import NOTES, Recurrence, RecurrenceBackward, Trim

Array = np.ndarray


def _step(cell: str, z: Array, r: Array, h: Array, c: Array, notes: Array) -> tuple[Array, Array]:
    """The new state and cell, from the input's term `z` and the state's term `r`."""
    note = notes.swapaxes(0, 1)
    if cell == "gru":
        notes[:, :2] = sigmoid(z[:, :2] + r[:, :2])
        note[3], note[4] = r[:, 2], h
        new = np.tanh(z[:, 2] + note[0] * note[3], out=note[2])
        return new + note[1] * (h - new), c
    r += z
    if cell == "lstm":
        notes[:, :4], note[4] = sigmoid(r), c
        c = note[1] * c + note[0] * np.tanh(r[:, 2], out=note[2])
        return note[3] * np.tanh(c, out=note[5]), c
    note[0] = h = np.tanh(r[:, 0]) if cell == "tanh" else r[:, 0].clip(0, np.inf)
    return h, c


def _step_back(cell: str, notes: Array, dh: Array, dc: Array) -> tuple[Array, Array, Array]:
    """The gradients of `z`, of `r`, and of the old cell or, in a GRU, of the old state as kept."""
    note = notes.swapaxes(0, 1)
    if cell == "lstm":
        i, f, g, o, old, squashed = note
        dc = dc + dh * o * (1 - squashed * squashed)
        dz = (1 - notes[:, :4]) * notes[:, :4]
        dz[:, 2] = 1 - g * g
        for gate, slope in enumerate((dc * g, dc * old, dc * i, dh * squashed)):
            dz[:, gate] *= slope
        return dz, dz, dc * f
    if cell == "gru":
        r, u, n, inner, old = note
        dn = dh * (1 - u) * (1 - n * n)
        dz = np.stack([dn * inner * r * (1 - r), dh * (old - n) * u * (1 - u), dn], 1)
        dr = dz.copy()
        dr[:, 2] *= r
        return dz, dr, dh * u
    dz = dh * (1 - note[0] * note[0]) if cell == "tanh" else keep(dh, ~(note[0] <= 0))
    return dz[:, None], dz[:, None], dc


class _Rows:
    """The sequences that take part in one step."""

    def __init__(self, step: int, lengths: Array | None) -> None:
        self._mask = None if lengths is None or lengths.min() > step else lengths > step

    def take(self, new: Array, otherwise: Array | int = 0) -> Array:
        if self._mask is None:
            return new
        return np.where(self._mask.reshape(-1, *[1] * (new.ndim - 1)), new, otherwise)


def _walk(steps: int, backwards: bool, lengths: Array | None) -> Iterator[tuple[int, _Rows]]:
    return ((t, _Rows(t, lengths)) for t in range(steps)[:: -1 if backwards else 1])


@solves(Recurrence, name="steps")
def recurrence(problem: Recurrence, target: Target) -> Kernel:
    cell, wide = problem.cell, problem.scratch.dtype
    directions, steps, batch, gates, hidden = problem.z.shape

    def sweep(d: int, z: Array, weight_hh: Array, y: Output, **rest: Any) -> None:
        given = {
            name: a[d] for name, a in rest.items() if name not in (*problem.outputs, "lengths")
        }
        out = {name: a.array[d] for name, a in rest.items() if name in problem.outputs}
        given = {name: widen(a) for name, a in given.items()}
        matrix, projection = widen(weight_hh[d]).T, given.get("weight_hr")
        h, c = given.get("h0"), given.get("c0")
        h = np.zeros(out["h"].shape, wide) if h is None else h
        c = np.zeros((batch, hidden), wide) if c is None else c
        spare = np.empty((batch, NOTES[cell], hidden), wide)
        for t, rows in _walk(steps, d == 1, rest.get("lengths")):
            term, r = widen(z[d, t]), matmul(h, matrix).reshape(batch, gates, hidden)
            if problem.bias_ih:
                term = term + given["bias_ih"].reshape(gates, hidden)
                r += given["bias_hh"].reshape(gates, hidden)
            new_h, new_c = _step(cell, term, r, h, c, out["notes"][t] if problem.notes else spare)
            if problem.previous:
                out["previous"][t] = rows.take(h)
            if problem.unprojected:
                out["unprojected"][t] = rows.take(new_h)
            if projection is not None:
                new_h = matmul(new_h, projection.T)
            y[t, :, d] = rows.take(new_h)
            h, c = rows.take(new_h, h), rows.take(new_c, c)
        out["h"][...] = h
        if problem.c:
            out["c"][...] = c

    def run(**arrays: Any) -> None:
        for d in range(directions):
            sweep(d, **arrays)

    return kernel(problem, run)


@solves(RecurrenceBackward, name="steps")
def recurrence_backward(problem: RecurrenceBackward, target: Target) -> Kernel:
    cell = problem.cell
    directions, steps, batch, _, _ = problem.dz.shape

    def sweep(d: int, weight_hh: Array, notes: Array, dy: Array, **rest: Any) -> None:
        out = {name: a.array[d] for name, a in rest.items() if name in problem.outputs}
        matrix, dh = widen(weight_hh[d]).T, widen(rest["dh"][d])
        projection = widen(rest["weight_hr"][d]).T if problem.weight_hr else None
        dc = widen(rest["dc"][d]) if problem.dc else dh
        for t, rows in _walk(steps, d == 0, rest.get("lengths")):
            slope = dh + widen(dy[t, :, d])
            if problem.dprojected:
                out["dprojected"][t] = rows.take(slope)
            if projection is not None:
                slope = matmul(slope, projection)
            dz, dr, direct = _step_back(cell, notes[d, t], slope, dc)
            out["dz"][t] = rows.take(dz)
            if problem.dr:
                out["dr"][t] = rows.take(dr)
            through = matmul(dr.reshape(batch, -1), matrix)
            dh = rows.take(through + direct if cell == "gru" else through, dh)
            dc = rows.take(direct, dc)
        for name, value in ("dh0", dh), ("dc0", dc):
            if name in out:
                out[name][...] = value

    def run(**arrays: Any) -> None:
        for d in range(directions):
            sweep(d, **arrays)

    return kernel(problem, run)


@solves(Trim, name="steps")
def trim(problem: Trim, target: Target) -> Kernel:
    def run(x: Array, lengths: Array, y: Output) -> None:
        for t, rows in _walk(len(x), False, lengths):
            y[t] = rows.take(widen(x[t]))

    return kernel(problem, run)
