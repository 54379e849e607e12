"""The records of the ops that pool and pad images."""

from tests.cases import MODES, extents
from tests.catalogue import far
from tests.catalogue.operands import IMAGE
from tests.catalogue.record import Peer, call, record


def _pool(d, gaps, **others):
    if d.is_far:
        shape, geometry = far.pool(d, is_dilated=max(gaps) > 1)
        return d.laid_out({"x": d.floats(*shape), **geometry, **others, "ceil_mode": d.flag()}, "x")
    rank = d.one_of(1, 2, 2, 3)
    window = d.one_of((d.between(2, 3),) * rank, d.each(rank, 1, 2, 3, 4))
    dilation = d.each(rank, *gaps)
    x = d.floats(d.batch(), d.channels(), *d.extent(extents(window, dilation), (1000, 30, 8)))
    arguments = {"x": x, "window": window, "stride": d.one_of(None, 2, d.strides(rank))}
    arguments |= {"padding": d.padding([k - 1 for k in window], "same", "valid")}
    arguments |= {"dilation": dilation} if max(dilation) > 1 else {}
    return d.laid_out(arguments | others | {"ceil_mode": d.chance(0.3)}, "x")


def _odd_pools(a):
    yield call(a.x, 3, stride=2, padding=1, ceil_mode=True)
    yield call(a.x, (37, 19))
    yield call(a.x, 9, stride=4)


def _odd_max_pools(a):
    yield from _odd_pools(a)
    for args, keywords in _odd_pools(a):
        yield args, keywords | {"return_indices": True}
    yield call(a.integers(9, *a.x.shape), 3, padding=1)


@record(
    sample=lambda a: call(a.x, 2),
    scaled=lambda a: {"x": a.x, "window": 3, "stride": 2},
    peer=Peer(
        [IMAGE], lambda torch, x: torch.nn.functional.max_pool2d(x, 2), lambda op, x: op(x, 2)
    ),
    kernels=lambda a: [call(a.x, 8)],
    odd=_odd_max_pools,
)
def max_pool(d):
    return _pool(d, d.one_of((1,), (1,), (1, 2)), return_indices=d.chance(0.3))


@record(
    sample=lambda a: call(a.x, 3),
    scaled=lambda a: {"x": a.x, "size": (a.length // 2 + 1, 7)},
    peer=Peer(
        [IMAGE],
        lambda torch, x: torch.nn.functional.adaptive_max_pool2d(x, (3, None)),
        lambda op, x: op(x, (3, None)),
    ),
    odd=lambda a: [call(a.x, (2, 3)), call(a.x, (41, 13), return_indices=True)],
)
def adaptive_max_pool(d):
    x = d.image()
    size = tuple(d.one_of(None, 1, max(n // 2, 1), d.between(1, n + 2)) for n in x.shape[2:])
    arguments = {"x": x, "size": d.one_of(size, size, size, 1), "return_indices": d.chance(0.3)}
    return d.laid_out(arguments, "x")


@record(
    sample=lambda a: call(a.x, 2),
    scaled=lambda a: {"x": a.x, "window": 3, "stride": 2},
    peer=Peer(
        [IMAGE], lambda torch, x: torch.nn.functional.avg_pool2d(x, 2), lambda op, x: op(x, 2)
    ),
    odd=_odd_pools,
)
def avg_pool(d):
    return _pool(d, (1,), count_padding=d.flag())


@record(
    sample=lambda a: call(a.x, 1, mode="reflect"),
    scaled=lambda a: {"x": a.x, "padding": 2, "mode": "reflect"},
    peer=Peer(
        [IMAGE],
        lambda torch, x: torch.nn.functional.pad(x, [1] * 4, mode="reflect"),
        lambda op, x: op(x, 1, mode="reflect"),
    ),
)
def pad(d):
    x = d.image()
    arguments = {"x": x, "padding": d.padding([5] * (x.ndim - 2))}
    arguments["mode"] = d.one_of(*MODES, "constant")
    if arguments["mode"] == "constant":
        arguments["value"] = d.one_of(-1.5, 2, 0.0)
    return d.laid_out(arguments, "x")
