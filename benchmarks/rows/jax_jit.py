"""Jitted JAX programs with our ops, against the same programs in plain JAX.

A time is the wall time of a call, when several are queued with one wait at the end. JAX is
imported only when a row is measured.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

import anydnn as dnn
from benchmarks.accuracy import SAME_FUNCTION, TOLERANCE, check
from benchmarks.row import Outcome, Row, Timing
from benchmarks.timing import medians, wall_time

Function = Callable[..., Any]
_QUEUED = 10


@dataclass(frozen=True)
class Program:
    """The first of `peers`, in float64, is the reference."""

    ours: Function
    peers: dict[str, Function]
    arrays: Sequence[np.ndarray]
    dtype: str
    train: bool = True
    calls: int = 1
    """The ops in it, among which its time is shared."""


def image_filter(shape: Sequence[int], size: int) -> Program:
    from jax import lax
    from jax import numpy as jnp

    def convolved(x: Any, w: Any) -> Any:
        return lax.conv(x, w, (1, 1), "SAME", precision="highest")

    def shifted(x: Any, w: Any) -> Any:
        padded = jnp.pad(x, [(0, 0)] * 2 + [(size // 2,) * 2] * 2)
        return sum(
            w[0, 0, i, j] * padded[..., i : i + shape[2], j : j + shape[3]]
            for i, j in np.ndindex(size, size)
        )

    arrays = [_normal(shape), _normal((1, 1, size, size)) / size]
    peers = {"shifted sums": shifted, "xla": convolved}
    return Program(partial(dnn.conv, padding="SAME"), peers, arrays, "float32")


def max_pool(shape: Sequence[int]) -> Program:
    """3x3 windows at a stride of 2, on channels-last data in which no window has a tie."""
    from jax import lax

    def pooled(x: Any) -> Any:
        padding = ((0, 0), (1, 1), (1, 1), (0, 0))
        return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)

    rows, columns = np.indices(shape[1:3], np.uint8)[..., None] % 3
    x = 9 * np.random.default_rng(0).integers(0, 28, shape, np.uint8) + 3 * rows + columns
    ours = partial(dnn.max_pool, window=3, stride=2, padding=1, layout="channels_last")
    return Program(ours, {"xla": pooled}, [x], "bfloat16")


def lstm(steps: int, batch: int, size: int, layers: int) -> Program:
    from jax import lax, nn
    from jax import numpy as jnp

    weights = dnn.RNNWeights("lstm", size, size, layers=layers, rng=0)

    def step(matrix: Any, state: Any, z: Any) -> Any:
        i, f, g, o = jnp.split(z + state[0] @ matrix.T, 4, -1)
        c = nn.sigmoid(f) * state[1] + nn.sigmoid(i) * jnp.tanh(g)
        h = nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    def scanned(unroll: int, x: Any, flat: Any) -> Any:
        parts, zeros = weights.with_flat(flat).state_dict(), jnp.zeros_like(x[0])
        for n in range(layers):
            z = x @ parts[f"weight_ih_l{n}"].T + parts[f"bias_ih_l{n}"] + parts[f"bias_hh_l{n}"]
            recurrence = partial(step, parts[f"weight_hh_l{n}"])
            x = lax.scan(recurrence, (zeros, zeros), z, unroll=unroll)[1]
        return x

    def ours(x: Any, flat: Any) -> Any:
        return dnn.rnn(x, weights.with_flat(flat))[0]

    arrays = [_normal((steps, batch, size)), weights.flat]
    peers: dict[str, Function] = {"xla": partial(scanned, 1), "xla unrolled": partial(scanned, 10)}
    return Program(ours, peers, arrays, "float16")


def tiny_convolutions(count: int) -> Program:
    from jax import lax

    def chain(conv: Function, x: Any, w: Any) -> Any:
        for _ in range(count):
            x = conv(x, w)
        return x

    ours = partial(chain, partial(dnn.conv, padding="SAME"))
    theirs = partial(chain, lambda x, w: lax.conv(x, w, (1, 1), "SAME", precision="highest"))
    arrays = [_normal((1, 4, 8, 8)), _normal((4, 4, 3, 3)) / 6]
    return Program(ours, {"xla": theirs}, arrays, "float32", train=False, calls=count)


def measure(
    make: Callable[[], Program], outcome: Outcome, compiled: bool, platform: str = "cuda"
) -> Timing:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card
    import jax

    # Named, because a JAX without CUDA would quietly time the CPU.
    place, program = partial(jax.device_put, device=jax.devices(platform)[0]), make()
    arrays = [place(a).astype(program.dtype) for a in program.arrays]
    dy = place(_normal(jax.eval_shape(program.ours, *arrays).shape, 1)).astype(program.dtype)

    def jitted(f: Function) -> Function:
        def step(dy: Any, *arrays: Any) -> list[Any]:
            if not program.train:
                return [f(*arrays)]
            y, backward = jax.vjp(f, *arrays)
            return [y, *backward(dy)]

        return jax.jit(step)

    def tensors(results: Sequence[Any]) -> list[torch.Tensor]:
        return [torch.from_numpy(np.array(y, np.float64)) for y in results]

    with jax.enable_x64(True):
        wide = [a.astype("float64") for a in (dy, *arrays)]
        expected = tensors(jitted(next(iter(program.peers.values())))(*wide))

    def checked(name: str, f: Function, tolerance: float) -> tuple[Callable[[], float], float]:
        step = partial(jitted(f), dy, *arrays)
        pairs = enumerate(zip(tensors(step()), expected, strict=True))
        error = max(check(f"output {i} of {name}", *pair, tolerance) for i, pair in pairs)

        def burst() -> None:
            for _ in range(_QUEUED - 1):
                step()
            jax.block_until_ready(step())

        return lambda: wall_time(burst) / _QUEUED / program.calls, error

    samplers = {}
    tolerance = TOLERANCE[getattr(torch, program.dtype)]
    samplers["ours"], error = checked("ours", program.ours, tolerance)
    for name, peer in program.peers.items():
        with outcome.attempt(name):
            samplers[name] = checked(name, peer, SAME_FUNCTION)[0]
    times = medians(samplers, rounds=10, warm_up=3)
    return Timing(times.pop("ours"), times, error, "untuned, under jax.jit")


def _normal(shape: Sequence[int], seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


ROWS = [
    Row("jax-filter-train", 15, partial(measure, partial(image_filter, (16, 1, 1024, 1024), 9))),
    Row("jax-pool-train", 6, partial(measure, partial(max_pool, (128, 112, 112, 64)))),
    Row("jax-lstm-train", 5, partial(measure, partial(lstm, 100, 64, 512, 2))),
    Row("jax-call", 1.5, partial(measure, partial(tiny_convolutions, 50))),
]
