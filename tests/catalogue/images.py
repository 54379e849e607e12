"""The records of the ops that resample images."""

import numpy as np

from anydnn.arrays import dtypes
from tests.catalogue.operands import IMAGE
from tests.catalogue.record import Peer, call, record, same


@record(
    sample=lambda a: call(a.x, 16, mode="linear"),
    scaled=lambda a: {"x": a.x, "size": (2 * a.length, 48), "mode": "linear"},
    peer=Peer(
        [IMAGE],
        lambda torch, x: torch.nn.functional.interpolate(x, (5, 4), mode="bilinear"),
        lambda op, x: op(x, (5, 4), mode="linear"),
    ),
    kernels=lambda a: [call(a.x, 1), call(a.x, 999, mode="cubic", antialias=True)],
    odd=lambda a: [
        call(a.x, (2, 3), mode="nearest"),
        call(a.x, (23, 41), mode="nearest"),
        call(a.floats(3, a.c, 401, 301), (9, 7), mode="nearest"),
        call(a.x, (23, 41), mode="linear"),
        call(a.x, (201, 183), mode="linear"),
        call(a.x, scale=(1.7, 0.6), mode="cubic"),
        call(a.x, (3, 5), mode="cubic", antialias=True),
        call(a.floats(2, a.c, 3, 5, 7), (7, 4, 9), mode="linear", antialias=True),
    ],
)
def resize(d):
    x, mode = d.image(), d.one_of("nearest", "nearest_exact", "linear", "linear", "cubic", "area")
    size = tuple(d.one_of(2 * n, d.between(1, 2 * n)) for n in x.shape[2:])
    scale = tuple((m + 0.3) / n for n, m in zip(x.shape[2:], size, strict=True))
    arguments = {"x": x, "mode": mode} | d.one_of({"size": size}, {"size": size}, {"scale": scale})
    if mode in ("linear", "cubic"):
        arguments |= {"align_corners": d.flag(), "antialias": d.flag()}
    return d.laid_out(arguments, "x")


@record(
    sample=lambda a: call(a.x, 3),
    scaled=lambda a: {"x": a.x, "size": (a.length // 2 + 1, 7)},
    peer=Peer(
        [IMAGE],
        lambda torch, x: torch.nn.functional.adaptive_avg_pool2d(x, (4, None)),
        lambda op, x: op(x, (4, None)),
    ),
    odd=lambda a: [call(a.x, (2, 3)), call(a.x, (11, None))],
)
def adaptive_avg_pool(d):
    x = d.image()
    size = tuple(d.one_of(None, 1, max(n // 2, 1), d.between(1, n + 2)) for n in x.shape[2:])
    return d.laid_out({"x": x, "size": d.one_of(size, size, 1)}, "x")


@record(
    sample=lambda a: call(a.array(2, 2, 3), a.image),
    scaled=lambda a: {"theta": a.floats(a.batch, 2, 3), "shape": (a.batch, 1, a.length, 128)},
    peer=Peer(
        [(2, 2, 3)],
        lambda torch, theta: torch.nn.functional.affine_grid(theta, IMAGE, align_corners=False),
        lambda op, theta: op(theta, IMAGE),
        autocast="float32",  # PyTorch rounds a grid to 16 bits, as it happens to use bmm
    ),
    odd=lambda a: [call(a.floats(3, 2, 3), a.x.shape), call(a.floats(2, 3, 4), (2, 1, 3, 5, 37))],
)
def affine_grid(d):
    dims = d.one_of(2, 2, 3)
    shape = (d.batch(), d.channels(), *d.extent((1,) * dims))
    arguments = {
        "theta": d.floats(shape[0], dims, dims + 1),
        "shape": shape,
        "align_corners": d.flag(),
    }
    return d.laid_out(arguments, "shape")


def _odd_samplings(a):
    yield call(a.x, a.floats(3, 11, 13, 2))
    yield call(a.x, a.floats(3, 1, 3, 2))
    for mode, padding in ("linear", "replicate"), ("nearest", "zeros"), ("cubic", "reflect"):
        yield call(
            a.floats(2, a.c, 3, 5, 7), a.floats(2, 3, 5, 7, 3), mode=mode, padding_mode=padding
        )


@record(
    sample=lambda a: call(a.x, a.array(2, 8, 8, 2)),
    scaled=lambda a: {"x": a.x, "grid": a.floats(a.batch, a.length, 32, 2)},
    peer=same("nn.functional.grid_sample", IMAGE, (2, 2, 3, 2), align_corners=True),
    kernels=lambda a: [
        call(a.array(*a.image, dtype=np.float32), a.array(2, 8, 8, 2, dtype=np.float32)),
        call(a.x, a.array(2, 1, 1, 2)),
    ],
    odd=_odd_samplings,
)
def grid_sample(d):
    """The points keep clear of the lines through the pixels, where the slope jumps."""
    x, aligned = d.image(ranks=(2, 2, 3), least=2), d.flag()
    dims, sizes = x.ndim - 2, np.array(x.shape[:1:-1])
    shape = (len(x), *d.extent((1,) * dims, (0, 30, 9)), dims)
    cells = d.values.integers(-2, sizes + 1, shape) + d.values.uniform(0.25, 0.75, shape)
    grid = 2 * cells / (sizes - 1) - 1 if aligned else (2 * cells + 1) / sizes - 1
    arguments = {
        "x": x,
        "grid": grid.astype(d.one_of(d.dtype, dtypes.accumulator(d.dtype))),
        "mode": d.one_of("linear", "linear", "nearest", "cubic"),
        "padding_mode": d.one_of("zeros", "replicate", "reflect"),
        "align_corners": aligned,
    }
    return d.laid_out(arguments, "x")
