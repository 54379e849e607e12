"""Large kernels and complex images, untuned, against CuPy's SciPy functions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import anydnn as dnn
from benchmarks.accuracy import SAME_FUNCTION, TOLERANCE, check
from benchmarks.row import Outcome, Row, Timing
from benchmarks.timing import after_flush, medians

Convolve = Callable[[Any, Any], Any]
"""Of an array and a kernel with odd sizes. The result has the array's shape."""

_FLUSHED = 1 << 32
"""Bytes. CuPy's functions allocate and plan as they go, so the host takes long to queue them."""


def exact(x: Tensor, w: Tensor) -> Tensor:
    shape = [n + k for n, k in zip(x.shape, w.shape, strict=True)]
    y = torch.fft.ifftn(torch.fft.fftn(x, shape) * torch.fft.fftn(w, shape))
    y = y[tuple(slice(k // 2, k // 2 + n) for n, k in zip(x.shape, w.shape, strict=True))]
    return y if x.is_complex() else y.real


def ours(x: Any, w: Any) -> Any:
    return dnn.conv(x[None, None], w[None, None], padding="same", flip=True)[0, 0]


def cupy(module: str, name: str, mode: str) -> Convolve:
    return lambda x, w: getattr(import_module(f"cupyx.scipy.{module}"), name)(x, w, mode=mode)


def once(convolve: Convolve, x: Any, w: Any, *unused: Any) -> Any:
    return convolve(x, w)


def richardson_lucy(convolve: Convolve, x: Any, w: Any, mirrored: Any, blurred: Any) -> Any:
    return x * convolve(blurred / convolve(x, w), mirrored)


@dataclass(frozen=True)
class Filtering:
    """Ours and each of the `peers` run `step` on the same CuPy arrays."""

    shape: Sequence[int]
    taps: int
    peers: Mapping[str, Convolve]
    step: Callable[..., Any] = once
    dtype: torch.dtype = torch.float32

    def tensors(self, device: str) -> list[Tensor]:
        torch.manual_seed(0)
        x, blurred = torch.rand(2, *self.shape, dtype=self.dtype, device=device)
        w = torch.rand([self.taps] * len(self.shape), dtype=self.dtype, device=device)
        w /= w.abs().sum()
        return [x, w, w.flip(list(range(w.ndim))), blurred]

    def measure(self, outcome: Outcome, compiled: bool) -> Timing:
        tensors = self.tensors("cuda")
        wide = torch.promote_types(self.dtype, torch.float64)
        expected = self.step(exact, *(tensor.to(wide) for tensor in tensors))
        arrays = list(map(import_module("cupy").asarray, tensors))
        samplers = {}

        def enter(name: str, convolve: Convolve, tolerance: float) -> float:
            work = partial(self.step, convolve, *arrays)
            y, wanted = (
                torch.view_as_real(t) if t.is_complex() else t
                for t in (torch.from_dlpack(work()), expected)
            )
            error = check(name, y, wanted, tolerance)
            samplers[name] = after_flush(work, _FLUSHED)
            return error

        error = enter("ours", ours, TOLERANCE[torch.float32])
        for name, convolve in self.peers.items():
            with outcome.attempt(name):
                enter(name, convolve, SAME_FUNCTION)
        x, w = (array[None, None] for array in arrays[:2])
        engine = dnn.plan(dnn.conv, x, w, padding="same", flip=True).engine
        times = medians(samplers, rounds=40, warm_up=10)
        return Timing(times.pop("ours"), times, error, engine)


_FFT = {"fftconvolve": cupy("signal", "fftconvolve", "same")}
WORK = {
    "psf-31": (1.3, Filtering((128, 256, 256), 31, _FFT, richardson_lucy)),
    "fir-8191": (
        1.0,
        Filtering((4_000_000,), 8191, _FFT | {"oaconvolve": cupy("signal", "oaconvolve", "same")}),
    ),
    "complex-7x7": (
        3.0,
        Filtering(
            (2048, 2048),
            7,
            _FFT | {"ndimage": cupy("ndimage", "convolve", "constant")},
            dtype=torch.complex64,
        ),
    ),
}
ROWS = [Row(id, target, work.measure) for id, (target, work) in WORK.items()]
