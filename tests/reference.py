"""`check`: an op's values and gradients against PyTorch in float64, on every device and engine."""

import math
from typing import NamedTuple

import numpy as np
import pytest

import anydnn as dnn
from anydnn import engines
from anydnn.cuda.device import parse
from tests.samples import DTYPES, TOLERANCES, Placed, assert_close, random, values

torch = pytest.importorskip("torch")
torch.set_num_threads(1)

_FEW = 16


class Kinked(NamedTuple):
    """A reference's result whose slope jumps, at an intermediate value that the op has to round."""

    value: torch.Tensor
    distance: torch.Tensor
    """From each element's intermediate to the nearest jump, as a part of their scale."""


def check(op, reference, arrays, *, wrt=None, blend=None, form=None, on=None, **keywords):
    """Compare ``op(**arrays, **keywords)`` and its gradients with those of `reference`.

    Parameters
    ----------
    reference : function
        Takes the same arguments, with float64 tensors for the floating-point arrays. It returns
        a tensor or a `Kinked`, or a tuple of those and None.
    arrays : dict
        NumPy arrays, with values of about unit size. Every device gets their strides.
    wrt : names, optional
        As for `vjp`. An op without a gradient takes ``()``.
    blend : (alpha, beta), optional
        For the calls that are given `out`, forward and backward.
    form : function, optional
        One of `samples.FORMS`, for `dy` and every `out`. By default they lie as results do.
    on : (device, engine) pairs, optional
        Each has to run it. By default: each device unforced, and each family that accepts.
    """
    case = _Case(op, reference, arrays, wrt, blend, form, keywords)
    for device, engine in on or _targets():
        try:
            with dnn.options(engine=engine):
                case.run(device)
        except Exception as error:
            if on or engine is None or not isinstance(error, dnn.UnsupportedError):
                layouts = {name: (str(a.dtype), a.shape, a.strides) for name, a in arrays.items()}
                error.add_note(f"{op.__name__} on {device}, {engine=}: {layouts}, {keywords}")
                raise


def sight(q, k, causal=False, lengths=None, window=None):
    """True where a query of `attention` sees a key."""
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    seen = torch.zeros(batch, 1, queries, keys, dtype=torch.bool)
    for item, n in enumerate([keys] * batch if lengths is None else map(int, lengths)):
        valid = torch.ones(queries, n, dtype=torch.bool)
        diagonal = n - queries if causal == "end" else 0
        valid = valid.tril(diagonal) if causal else valid
        seen[item, ..., :n] = valid.triu(diagonal - window + 1) if window else valid
    return seen


def _targets():
    return [
        (device, engine)
        for device in dnn.devices()[:2]
        for engine in (*reversed(engines.families(parse(device))), None)
    ]


class _Case:
    def __init__(self, op, reference, arrays, wrt, blend, form, keywords):
        self.op, self.arrays, self.wrt, self.keywords = op, arrays, wrt, keywords
        self.blend = dict(zip(("alpha", "beta"), blend, strict=True)) if blend else {}
        self.form = form or (lambda a: a)
        floats = [name for name, a in arrays.items() if a.dtype in DTYPES]
        self.dtype = arrays[floats[0]].dtype
        tensors = {
            name: torch.tensor(values(a).copy(), requires_grad=True)
            if name in floats
            else torch.tensor(a.copy())
            for name, a in arrays.items()
        }
        results = reference(**tensors, **keywords)
        self.is_single = type(results) is not tuple
        self.ys, self.dys, loss = [], [], 0
        for result in self._listed(results):
            y, distance = result if isinstance(result, Kinked) else (result, None)
            dy = None if y is None else random(y.shape, self.dtype)
            if distance is not None:  # rounding may put these on either side
                dy[distance.detach().numpy() <= TOLERANCES[self.dtype]] = 0
            self.ys.append(None if y is None else y.detach().numpy())
            self.dys.append(dy)
            loss += 0 if y is None else (y * torch.tensor(values(dy))).sum()
        wanted = {name: tensors[name] for name in (floats if wrt is None else wrt)}
        grads = wanted and torch.autograd.grad(loss, [*wanted.values()], materialize_grads=True)
        self.grads = {name: grad.numpy() for name, grad in zip(wanted, grads, strict=True)}

    def _listed(self, results):
        return [results] if self.is_single else list(results)

    def run(self, device):
        placed = {name: Placed(a, device) for name, a in self.arrays.items()}
        arguments = {name: p.array for name, p in placed.items()} | self.keywords
        results, backward = dnn.vjp(self.op, wrt=self.wrt, **arguments)
        dys = []
        for y, expected, dy in zip(self._listed(results), self.ys, self.dys, strict=True):
            assert (y is None) == (expected is None)
            if y is not None:
                y = dnn.to_numpy(y)
                self._compare("result", y, expected, self.dtype)
                dy = placed[f"dy {len(dys)}"] = self._like(y, dy, device)
            dys.append(dy and dy.array)
        if self.is_single:
            out, expected = self._out(y, self.ys[0], device)
            assert self.op(**arguments, out=out.array, **self.blend) is out.array
            self._compare("out", out.read(), expected, self.dtype)
        if self.grads:
            self._run_backward(backward, dys[0] if self.is_single else tuple(dys), device)
        assert [name for name, p in placed.items() if not p.is_unchanged] == []

    def _run_backward(self, backward, dy, device):
        grads = {name: dnn.to_numpy(grad) for name, grad in backward(dy).items()}
        assert grads.keys() == self.grads.keys()
        for name, grad in grads.items():
            self._compare(f"gradient of {name}", grad, self.grads[name], self.arrays[name].dtype)
        outs = {name: self._out(grad, self.grads[name], device) for name, grad in grads.items()}
        given = backward(dy, out={name: out.array for name, (out, _) in outs.items()}, **self.blend)
        for name, (out, expected) in outs.items():
            assert given[name] is out.array
            self._compare(f"out[{name!r}]", out.read(), expected, self.arrays[name].dtype)

    def _like(self, result, content, device):
        a = np.empty_like(result)
        a[...] = content
        return Placed(self.form(a), device)

    def _out(self, result, expected, device):
        """An array to write into, which holds NaN unless it is read, and what it should get."""
        alpha, beta = self.blend.get("alpha", 1), self.blend.get("beta", 0)
        if not beta:
            return self._like(result, np.nan, device), alpha * expected
        old = random(result.shape, result.dtype)
        return self._like(result, old, device), alpha * expected + beta * values(old)

    def _compare(self, name, actual, expected, dtype):
        assert (name, actual.dtype) == (name, dtype)
        # A few values may all be small by chance. They are judged by the size that a sum of
        # their share of the terms usually has.
        samples = [y for y in (expected, *self.ys) if y is not None]
        is_few = min(np.unique(sample).size for sample in samples) < _FEW
        terms = max(a.size for a in (*samples, *self.arrays.values())) / max(expected.size, 1)
        least_scale = math.sqrt(terms) if is_few else 0.0
        assert_close(actual, expected, dtype=self.dtype, least_scale=least_scale, name=name)
