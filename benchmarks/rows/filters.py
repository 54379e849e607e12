"""`anydnn.ndimage` in float32, untuned: against CuPy on the GPU, and against SciPy on the CPU."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from anydnn import ndimage
from benchmarks.accuracy import SAME_FUNCTION, TOLERANCE, check
from benchmarks.cpu_timing import Case, mean_of
from benchmarks.op import BANDWIDTH
from benchmarks.row import Outcome, Row, Timing
from benchmarks.timing import after_flush, medians

_EIGHTH_ORDER = np.array([-205 / 24, 8 / 5, -1 / 5, 8 / 315, -1 / 560], np.float32)
"""A Laplacian in three dimensions: the weight of the centre, and then at each distance."""


@dataclass(frozen=True)
class Filter:
    """``name(image, argument, mode=mode)``. CuPy gets weights that are already on the GPU."""

    name: str
    shape: tuple[int, ...]
    argument: Any
    mode: str = "reflect"
    rivals: Mapping[str, Callable[[Any], Callable[[], Any]]] = field(default_factory=dict)

    def measure(self, outcome: Outcome, compiled: bool) -> Timing:
        import cupy
        import cupyx.scipy.ndimage

        x = cupy.random.default_rng(0).standard_normal(self.shape, cupy.float32)
        theirs = partial(getattr(cupyx.scipy.ndimage, self.name), mode=self.mode)
        argument = cupy.asarray(self.argument) if np.ndim(self.argument) else self.argument
        expected = torch.from_dlpack(theirs(x.astype(float), argument))
        calls = {"ours": partial(getattr(ndimage, self.name), x, self.argument, mode=self.mode)}
        error = check("y", torch.from_dlpack(calls["ours"]()), expected, TOLERANCE[torch.float32])
        for name, rival in {"cupy": lambda x: partial(theirs, x, argument), **self.rivals}.items():
            with outcome.attempt(name):
                call: Any = rival(x)
                check(f"{name}'s y", torch.from_dlpack(call()), expected, SAME_FUNCTION)
                calls[name] = call
        times = medians({name: after_flush(call) for name, call in calls.items()}, 20, 3)
        return Timing(times.pop("ours"), times, error, "untuned", 2 * x.nbytes / BANDWIDTH)


def star() -> np.ndarray:
    weights, line = np.zeros((9, 9, 9), np.float32), [*_EIGHTH_ORDER[:0:-1], *_EIGHTH_ORDER]
    weights[:, 4, 4] = weights[4, :, 4] = weights[4, 4, :] = line
    return weights


def handwritten_star(x: Any) -> Callable[[], Any]:
    import cupy

    n, source = len(x), Path(__file__).with_name("star.cu").read_text()
    module = cupy.RawModule(code=source, name_expressions=[name := f"star<{n}>"])
    kernel, coefficients = module.get_function(name), _EIGHTH_ORDER.view([("at", "f4", 5)])

    def call() -> Any:
        y = cupy.empty_like(x)
        kernel((n // 64, n // 4, n), (64, 4), (x, y, coefficients))
        return y

    return call


def cpu_cases() -> Iterator[Case]:
    import scipy.ndimage
    import scipy.signal

    def case(name: str, ours: "partial[Any]", theirs: Callable[..., Any]) -> Case:
        x, argument = ours.args
        found, expected = map(torch.from_numpy, (ours(), theirs(x.astype(float), argument)))
        error = check(name, found, expected, TOLERANCE[torch.float32])
        return Case(name, ours, partial(theirs, x, argument), error)

    random = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    blur = partial(ndimage.convolve, random((48, 64, 64)), random((15, 15, 15)), mode="constant")
    yield case("convolve-15", blur, partial(scipy.signal.fftconvolve, mode="same"))
    image = random((1024, 1024))
    yield case("box-31", partial(ndimage.uniform_filter, image, 31), scipy.ndimage.uniform_filter)
    yield case("max-31", partial(ndimage.maximum_filter, image, 31), scipy.ndimage.maximum_filter)


def on_cpu(outcome: Outcome, compiled: bool) -> Timing:
    return mean_of(list(cpu_cases()), "untuned", calls=5, peer="scipy")


_VOLUME, _IMAGE = (256, 256, 256), (2048, 2048)
_WEIGHTS = np.random.default_rng(0).standard_normal((5, 5), np.float32)
_STENCIL = Filter("correlate", _VOLUME, star(), "wrap", {"handwritten": handwritten_star})

ROWS = [
    Row("gaussian-3d", 8, Filter("gaussian_filter", _VOLUME, 2.0).measure),
    Row("image-5x5-edges", 5, Filter("correlate", (4096, 4096), _WEIGHTS).measure),
    Row("box-31", 5, Filter("uniform_filter", _IMAGE, 31).measure),
    Row("max-31", 4, Filter("maximum_filter", _IMAGE, 31).measure),
    Row("stencil-25", 0.9, _STENCIL.measure),
    Row("cpu-filters", 0.9, on_cpu, needs_gpu=False),
]
