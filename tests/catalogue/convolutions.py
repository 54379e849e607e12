"""The records of the convolutions and their gradients."""

import math

import numpy as np

from tests.cases import MODES, extents
from tests.catalogue import far
from tests.catalogue.operands import IMAGE
from tests.catalogue.record import Peer, call, record, same

_MOST_PRODUCTS = 10**8
_MOST_ELEMENTS = 400_000
_FILTERS, _SMALLER = (3, 4, 2, 2), (2, 3, 3, 2)
"""For the peers: filters for an `IMAGE`, and the shape of its convolution with them."""


def _general(d):
    rank, groups = d.one_of(1, 2, 2, 3), d.one_of(1, 1, 1, 2, 3)
    size = d.each(rank, 1, 2, 3, 3, 4, 5) if rank < 3 else d.each(3, 1, 2, 3)
    steps = d.one_of((1,) * rank, d.strides(rank))
    gaps = d.one_of((1,) * rank, (1,) * rank, d.each(rank, 1, 2, 3))
    return d.channels(), d.channels(), groups, size, steps, gaps


def _usual(d):
    """The layers that networks and image filters are made of, which have kernels of their own."""
    wide = [d.one_of(16, 32, 64, 128, 256) if d.is_large else d.one_of(8, 16) for _ in range(2)]
    few, planes = [d.between(1, 4), d.between(1, 4)], d.one_of(2, 2, 2, 1, 3)
    inputs, outputs, groups, size, step, rank = d.one_of(
        (*wide, 1, d.one_of(1, 3), d.one_of(1, 1, 2), 2),
        (*wide, 1, d.one_of(2, 3, 4), 2, 2),
        (1, d.one_of(1, 1, 2), d.channels(), d.one_of(3, 3, 5, 7), d.one_of(1, 2), planes),
        (d.one_of(1, 3, 3, 4), min(wide[1], 64), 1, d.one_of(3, 7), d.one_of(1, 2, 2), 2),
        (*few, 1, d.one_of(3, 5, 9), 1, 2),
        (d.one_of(1, 8), d.one_of(1, 8, 16), 1, 3, 1, 3),
    )
    return inputs, outputs, groups, (size,) * rank, (step,) * rank, (1,) * rank


def _convolution(d):
    """The shapes of x, w and y, and the keywords. The reference takes a few milliseconds."""
    if d.is_far:
        return far.convolution(d)
    while True:
        is_usual = d.flag()
        inputs, outputs, groups, size, stride, dilation = (_usual if is_usual else _general)(d)
        covered = extents(size, dilation)
        spatial = d.extent(covered, (3000, d.one_of(40, 200), 24))
        if is_usual and d.flag():
            spatial = tuple(-(-n // 8) * 8 for n in spatial)
        pairs = [(d.between(0, e), d.between(0, e)) for e in covered]
        halves = [(e // 2, e // 2) for e in covered]
        pairs = d.one_of([(0, 0)] * len(size), halves, halves, halves if is_usual else pairs)
        axes = zip(spatial, pairs, covered, stride, strict=True)
        counts = [(n + sum(pair) - e) // step + 1 for n, pair, e, step in axes]
        x, w = (d.batch(), inputs * groups, *spatial), (outputs * groups, inputs, *size)
        y = (x[0], w[0], *counts)
        if (
            math.prod(y) * math.prod(w[1:]) <= _MOST_PRODUCTS
            and max(map(math.prod, (x, w, y))) <= _MOST_ELEMENTS
        ):
            geometry = {"stride": stride, "padding": pairs, "dilation": dilation}
            return x, w, y, geometry | {"groups": groups, "flip": d.chance(0.15)}


def _plain(d):
    x, w, y, geometry = _convolution(d)
    return x, w, y, geometry | {"padding_mode": d.one_of(*MODES) if d.chance(0.15) else "zeros"}


def _transposed(d):
    """The one that undoes a convolution's change of shape."""
    y, w, x, geometry = _convolution(d)
    covered = extents(w[2:], geometry["dilation"])
    axes = zip(y[2:], geometry["padding"], covered, geometry["stride"], strict=True)
    extra = tuple((n + sum(pair) - e) % step for n, pair, e, step in axes)
    return x, w, y, geometry | {"output_padding": extra}


def _filters(d, shape):
    return d.floats(*shape, scale=math.prod(shape[1:]) ** -0.5)


def _forward(d, x, w, y, geometry):
    arrays = {"x": d.floats(*x), "w": _filters(d, w), "bias": d.maybe(d.floats(y[1]))}
    return arrays | geometry | d.activation()


def _backward_data(d, x, w, y, geometry):
    arrays = {"dy": d.floats(*y), "w": _filters(d, w), "x_shape": x}
    return d.laid_out(arrays | geometry, *arrays)


def _backward_filter(d, x, w, y, geometry):
    arrays = {"dy": d.floats(*y), "x": d.floats(*x), "w_shape": w}
    return d.laid_out(arrays | geometry, *arrays)


def _correlation(torch, dy, x):
    """The gradient of the filters, as a convolution that sums over the batch."""
    return torch.conv2d(x.transpose(0, 1), dy.transpose(0, 1)).transpose(0, 1)


@record(
    sample=lambda a: call(a.x, a.w, padding=1),
    scaled=lambda a: {"x": a.x, "w": a.w, "padding": 1},
    peer=same("conv2d", IMAGE, (2, 2, 3, 2), (2,), padding=1, groups=2),
    kernels=lambda a: [
        call(a.array(2, 3, 16, 16), a.array(32, 3, 3, 3), stride=2),
        call(a.x, a.array(16, 16, 2, 2), stride=9, padding=4),
        call(a.array(2, 8, 8, 32), a.array(32, 3, 3, 32), padding=1, layout="channels_last"),
        call(*(a.array(*shape, dtype=np.float16) for shape in (a.image, a.filters, (16,)))),
        call(*(a.array(n, 4096, 3, dtype=np.float32) for n in (100, 32))),
        call(a.array(1, 1, 400, 400), a.array(1, 1, 99, 99)),
    ],
    odd=lambda a: [
        call(a.floats(1, 2, 90, 301), a.floats(1, 2, 77, 83), padding=(5, 9)),
        call(a.x, a.w, a.v, padding=2, padding_mode="reflect", activation="gelu"),
        call(a.x, a.floats(a.c, 1, 3, 3), a.v, groups=a.c, padding=1, stride=2),
        call(
            a.floats(3, 3, 37, 19),
            a.floats(5 * a.c, 3, 3, 2),
            a.floats(5 * a.c),
            stride=2,
            padding=1,
        ),
        call(a.floats(3, 205, 9, 11), a.floats(95, 205, 3, 3), padding=1),
    ],
)
def conv(d):
    x, w, y, geometry = _plain(d)
    residual = d.floats(*y) if d.chance(0.25) else None
    return d.laid_out(_forward(d, x, w, y, geometry) | {"residual": residual}, "x", "w", "residual")


@record(
    sample=lambda a: call(a.x, a.w, a.image, padding=1),
    scaled=lambda a: {"dy": a.x, "w": a.w, "x_shape": a.x.shape, "padding": 1},
    peer=Peer(
        [_SMALLER, _FILTERS],
        lambda torch, dy, w: torch.conv_transpose2d(dy, w),
        lambda op, dy, w: op(dy, w, IMAGE),
    ),
)
def conv_backward_data(d):
    return _backward_data(d, *_plain(d))


@record(
    sample=lambda a: call(a.x, a.x, a.filters, padding=1),
    scaled=lambda a: {"dy": a.x, "x": a.x, "w_shape": a.w.shape, "padding": 1},
    peer=Peer([_SMALLER, IMAGE], _correlation, lambda op, dy, x: op(dy, x, _FILTERS)),
    odd=lambda a: [call(*[a.floats(3, a.c, 20, 24)] * 2, (a.c, a.c, 3, 3), padding=1)],
    allocates=False,
)
def conv_backward_filter(d):
    return _backward_filter(d, *_plain(d))


@record(
    sample=lambda a: call(a.x),
    scaled=lambda a: {"dy": a.x},
    peer=Peer([IMAGE], lambda torch, dy: dy.sum((0, 2, 3))),
    allocates=False,
)
def conv_backward_bias(d):
    return d.laid_out({"dy": d.image()}, "dy")


@record(
    sample=lambda a: call(a.x, a.w, padding=1),
    scaled=lambda a: {"x": a.x, "w": a.w, "padding": 1},
    peer=same("conv_transpose2d", IMAGE, (4, 1, 2, 2), (1,), stride=2),
    odd=lambda a: [call(a.x, a.w, stride=2)],
)
def conv_transpose(d):
    return d.laid_out(_forward(d, *_transposed(d)), "x", "w")


@record(
    sample=lambda a: call(a.x, a.w, a.image, padding=1),
    scaled=lambda a: {"dy": a.x, "w": a.w, "x_shape": a.x.shape, "padding": 1},
    peer=Peer(
        [IMAGE, _FILTERS],
        lambda torch, dy, w: torch.conv2d(dy, w),
        lambda op, dy, w: op(dy, w, _SMALLER),
    ),
)
def conv_transpose_backward_data(d):
    return _backward_data(d, *_transposed(d))


@record(
    sample=lambda a: call(a.x, a.x, a.filters, padding=1),
    scaled=lambda a: {"dy": a.x, "x": a.x, "w_shape": a.w.shape, "padding": 1},
    peer=Peer(
        [IMAGE, _SMALLER],
        lambda torch, dy, x: _correlation(torch, x, dy),
        lambda op, dy, x: op(dy, x, _FILTERS),
    ),
    allocates=False,
)
def conv_transpose_backward_filter(d):
    return _backward_filter(d, *_transposed(d))
