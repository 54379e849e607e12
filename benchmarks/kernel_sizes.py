"""Time `anydnn.ndimage.convolve` against CuPy's direct and FFT convolutions, over kernel sizes.

    python -m benchmarks.kernel_sizes [SIZE...]

Data is float32 with zeros beyond the edges, and the weights are on the GPU. Times are in µs.
"""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from anydnn import ndimage
from benchmarks.accuracy import TOLERANCE, check
from benchmarks.timing import after_flush, medians

SHAPES = (1 << 22,), (256, 256), (2048, 2048), (64, 64, 64), (128, 256, 256)
SIZES = 3, 4, 5, 7, 9, 11, 13, 15, 19, 23, 27, 31, 40, 47, 63
_MOST_PRODUCTS = 1 << 33
"""Beyond this, CuPy's direct sum takes several times as long as its FFT."""


def contenders(shape: tuple[int, ...], size: int) -> dict[str, Callable[[], Any]]:
    """Ours has been checked against an FFT in float64."""
    import cupy
    import cupyx.scipy.ndimage
    import cupyx.scipy.signal

    random = partial(cupy.random.default_rng(0).standard_normal, dtype=cupy.float32)
    x, w = random(shape), random((size,) * len(shape))
    keywords: dict[str, Any] = {"mode": "constant", "origin": size % 2 - 1}
    calls: dict[str, Callable[[], Any]] = {
        "ours": partial(ndimage.convolve, x, w, **keywords),
        "fft": partial(cupyx.scipy.signal.fftconvolve, x, w, "same"),
    }
    if math.prod(shape) * w.size <= _MOST_PRODUCTS:
        calls["direct"] = partial(cupyx.scipy.ndimage.convolve, x, w, **keywords)
    expected = cupyx.scipy.signal.fftconvolve(x.astype(float), w.astype(float), "same")
    found, expected = map(torch.from_dlpack, (calls["ours"](), expected))
    check(f"{shape} with {size}", found, expected, TOLERANCE[torch.float32])
    return calls


def line(shape: tuple[int, ...], size: int, times: dict[str, float]) -> str:
    ratio = min(time for name, time in times.items() if name != "ours") / times["ours"]
    cells = "".join(f"{name:>8}{time:9.1f}" for name, time in times.items())
    return f"{shape!s:17}{size:3}  ratio{ratio:6.2f}{cells}"


def main() -> None:
    for shape in SHAPES:
        for size in map(int, sys.argv[1:] or SIZES):
            samplers = {name: after_flush(call) for name, call in contenders(shape, size).items()}
            print(line(shape, size, medians(samplers, rounds=7, warm_up=2)), flush=True)


if __name__ == "__main__":
    main()
