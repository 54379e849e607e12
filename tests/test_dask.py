"""Each result is compared with the op on the undivided array."""

import os
from itertools import product

import numpy as np
import pytest

import anydnn as dnn
from anydnn import signal
from anydnn.problems.pad import MODES
from tests.samples import assert_close, assert_equal, random

da = pytest.importorskip("dask.array")
from anydnn import dask as chunked  # noqa: E402


@pytest.fixture(params=["numpy", "cupy"])
def xp(request):
    if request.param == "cupy":
        request.getfixturevalue("gpu")
    return pytest.importorskip(request.param)


def _divided(rng, a):
    """Into uneven chunks, which may be empty or thinner than any halo."""
    cuts = [np.sort(rng.integers(0, n + 1, rng.integers(0, 1 + min(n, 3)))) for n in a.shape]
    chunks = [np.diff(c, prepend=0, append=n).tolist() for c, n in zip(cuts, a.shape, strict=True)]
    return da.from_array(a, tuple(map(tuple, chunks)), asarray=False)


def _case(rng, name):
    """The arrays, with channels first, and the keywords of a call that is valid."""
    rank = rng.choice([1, 1, 2, 2, 3])
    size, stride, dilation = (rng.integers(1, top, rank) for top in (5, 5, 4))
    if name == "avg_pool":
        dilation[:] = 1
    extent = (size - 1) * dilation + 1
    pairs = rng.integers(0, 9 if name == "conv" else extent[:, None], (rank, 2))
    padding = [pairs, pairs, "same", "valid", "full"][rng.integers(4 + (name == "conv"))]
    least = extent - pairs.sum(1) if padding is pairs else extent * (padding == "valid")
    spatial = np.maximum(least, 1) + rng.integers(0, 24 // rank, rank)
    arrays, keywords = {"x": random((2, 4, *spatial))}, {"stride": stride, "padding": padding}
    if name != "avg_pool":
        keywords["dilation"] = dilation
    if name == "conv":
        groups = rng.choice([1, 2])
        arrays |= {"w": random((2, 4 // groups, *size)), "bias": random(2)}
        return arrays, keywords | {
            "groups": groups,
            "padding_mode": rng.choice(MODES),
            "flip": rng.random() < 0.5,
        }
    if name == "avg_pool":
        keywords["count_padding"] = rng.random() < 0.5
    return arrays, keywords | {"window": size, "ceil_mode": rng.random() < 0.5}


def _compare(xp, name, seed):
    rng = np.random.default_rng(seed)
    arrays, keywords = _case(rng, name)
    if rng.random() < 0.5:
        keywords["layout"] = "channels_last"
        arrays = {n: np.moveaxis(a, 1, -1) if a.ndim > 1 else a for n, a in arrays.items()}
    expected = getattr(dnn, name)(**{n: a.astype(float) for n, a in arrays.items()}, **keywords)
    arrays = {n: xp.asarray(a) for n, a in arrays.items()}
    x = _divided(rng, arrays.pop("x"))
    y = getattr(chunked, name)(x, **arrays, **keywords).persist(scheduler="sync")
    for index in np.ndindex(y.numblocks):
        shape = tuple(sizes[i] for sizes, i in zip(y.chunks, index, strict=True))
        assert y.dask[(y.name, *index)].shape == shape
    result = y.compute(scheduler="sync")
    assert (type(result), result.dtype) == (type(y._meta), y.dtype) == (xp.ndarray, np.float32)
    assert_close(result, expected, least_scale=1, name=f"{seed=}, {x.chunks}, {keywords}")


@pytest.mark.parametrize("name", ["conv", "max_pool", "avg_pool"])
def test_any_geometry_on_any_chunks(xp, name):
    for seed in range(60 if xp is np else 2):  # a GPU plans anew for each shape of chunk
        _compare(xp, name, seed)


def test_indices_count_the_cells_of_the_whole_array(xp):
    for seed in range(30 if xp is np else 1):
        rng = np.random.default_rng(seed)
        arrays, keywords = _case(rng, "max_pool")
        x, keywords["return_indices"] = (3 * arrays["x"]).astype(np.int16), True
        if rng.random() < 0.5:
            x, keywords["layout"] = np.moveaxis(x, 1, -1), "channels_last"
        found = chunked.max_pool(_divided(rng, xp.asarray(x)), **keywords)
        for y, expected in zip(found, dnn.max_pool(x, **keywords), strict=True):
            assert y.dtype == expected.dtype
            assert_equal(y.compute(scheduler="sync"), expected)


def test_the_adjoints_with_any_geometry_on_any_chunks(xp):
    for seed in range(60 if xp is np else 1):
        rng = np.random.default_rng(seed)
        arrays, keywords = _case(rng, "conv")
        x, w, layout = arrays["x"], arrays["w"], {"layout": "channels_first"}
        if rng.random() < 0.5:
            x, w, layout["layout"] = np.moveaxis(x, 1, -1), np.moveaxis(w, 1, -1), "channels_last"
        y, backward = dnn.vjp(dnn.conv, x, w, arrays["bias"], **keywords, **layout)
        expected = backward(dy := random(y.shape))
        x, dy = (_divided(rng, xp.asarray(a)) for a in (x, dy))
        found = {
            "x": chunked.conv_backward_data(dy, xp.asarray(w), x.shape, **keywords, **layout),
            "w": chunked.conv_backward_filter(dy, x, w.shape, **keywords, **layout),
            "bias": chunked.conv_backward_bias(dy, **layout),
        }
        for name, lazy in found.items():
            assert (lazy.shape, lazy.dtype) == (expected[name].shape, np.float32)
            label = f"{name}, {seed=}, {dy.chunks}, {keywords}"
            assert_close(lazy.compute(scheduler="sync"), expected[name], least_scale=1, name=label)


@pytest.mark.parametrize("mode", MODES)
def test_padding_wider_than_the_array_on_chunks_of_one_cell(xp, mode):
    x, w = random((1, 1, 3)), random((1, 1, 9))
    keywords = {"padding": [(11, 7)], "padding_mode": mode}
    y = chunked.conv(da.from_array(xp.asarray(x), 1, asarray=False), xp.asarray(w), **keywords)
    assert_close(y.compute(), dnn.conv(x, w, **keywords))


@pytest.mark.parametrize("dtype", [">f8", ">c16"])
def test_big_endian_chunks_are_summed_in_their_own_precision(dtype):
    x = np.random.default_rng(0).random((1, 1, 40)).astype(dtype)
    pieces = da.from_array(x, 7)
    db = chunked.conv_backward_bias(pieces)
    dw = chunked.conv_backward_filter(pieces, pieces, (1, 1, 1))
    for lazy, expected in (db, x.sum((0, 2))), (dw, (x * x).sum(keepdims=True)):
        np.testing.assert_allclose(lazy.compute(scheduler="sync"), expected, 1e-13, strict=True)


def test_every_operand_may_be_a_dask_array():
    arrays = random((3, 4, 9, 8)), random((5, 4, 3, 3)), random(5), random((3, 5, 9, 8))
    *operands, residual = (_divided(np.random.default_rng(i), a) for i, a in enumerate(arrays))
    keywords = {"padding": 1, "activation": "leaky_relu", "coef": 0.2}
    y = chunked.conv(*operands, residual=residual, **keywords)
    assert_close(y.compute(), dnn.conv(*arrays[:3], residual=arrays[3], **keywords))


def test_chunks_follow_those_of_the_input():
    x = da.ones((4, 6, 20, 12), chunks=((1, 3), (2, 4), (8, 2, 10), (6, 6)))
    same = chunked.conv(x, np.ones((5, 6, 4, 7)), padding="same")
    assert same.chunks == ((1, 3), (5,), (8, 2, 10), (6, 6))
    assert chunked.max_pool(x, 2).chunks == ((1, 3), (2, 4), (4, 1, 5), (3, 3))


def test_nothing_is_read_until_asked_and_then_only_the_neighbours():
    read = []

    def load(block_id):
        read.append(block_id[2])
        return np.ones((1, 1, 10))

    x = da.map_blocks(load, chunks=((1,), (1,), (10,) * 8), meta=np.ones((0, 0, 0)))
    y = chunked.conv(x, np.ones((1, 1, 3)), padding=1, padding_mode="circular")
    assert read == []
    assert_equal(y[..., :10].compute(), np.full((1, 1, 10), 3))
    assert sorted(read) == [0, 1, 7]


def test_calls_that_differ_share_no_tasks():
    x, w = random((1, 1, 12)), random((1, 1, 3))
    calls = [(w, {}), (2 * w, {}), (w, {"flip": True}), (w, {"bias": np.ones(1, "f")})]
    lazy = [chunked.conv(da.from_array(x, 4), w, **keywords) for w, keywords in calls]
    for y, (w, keywords) in zip(da.compute(*lazy), calls, strict=True):
        assert_close(y, dnn.conv(x, w, **keywords))


@pytest.mark.parametrize(
    "calls",
    [
        [{"x_shape": (1, 1, 23)}, {"x_shape": (1, 1, 24)}],
        [{"x_shape": (1, 1, 24), "padding_mode": mode} for mode in MODES],
    ],
    ids=["size", "padding_mode"],
)
def test_gradients_that_differ_only_at_the_edges_share_no_tasks(calls):
    dy, w = random((1, 1, 12)), random((1, 1, 5))
    calls = [keywords | {"stride": 2, "padding": 2} for keywords in calls]
    lazy = [chunked.conv_backward_data(da.from_array(dy, 4), w, **keywords) for keywords in calls]
    for dx, keywords in zip(da.compute(*lazy), calls, strict=True):
        assert_close(dx, dnn.conv_backward_data(dy, w, **keywords))


@pytest.mark.parametrize("chunks", [4, 12])
def test_the_modes_of_a_signal_share_no_tasks(chunks):
    x, w = random(12), random(5)
    calls = list(product(["convolve", "correlate"], ["full", "same", "valid"]))
    lazy = [getattr(signal, name)(da.from_array(x, chunks), w, mode) for name, mode in calls]
    for y, (name, mode) in zip(da.compute(*lazy), calls, strict=True):
        assert_close(y, getattr(np, name)(x, w, mode))


def test_equal_calls_share_their_tasks():
    x, w = da.from_array(random((1, 1, 12)), 4), random((1, 1, 5))
    first, second = (chunked.conv(x, w, padding=2, padding_mode="reflect") for _ in range(2))
    assert first.name == second.name


_X, _W = da.ones((2, 3, 8), chunks=2), np.ones((4, 3, 3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.ones((2, 3, 8))}, "x must be a Dask array .*; got ndarray"),
        ({"x": _X[_X[:, 0, 0] > 0]}, "x has chunks of unknown size; call its compute_chunk_sizes"),
        ({"x": _X[0]}, r"x must have shape \(N, C, \*spatial\).*got \(3, 8\)"),
        ({"x": _X.astype(int)}, "x has dtype int64"),
        ({"w": None}, "w must be a NumPy, CuPy or Dask array; got NoneType"),
        ({"w": _W[:, :2]}, "x has 3 channels but w"),
        ({"stride": 0}, "stride must be at least 1"),
        ({"dilation": 9}, "covers"),
        ({"residual": da.ones((1, 4, 6))}, r"shape \(2, 4, 6\), .*got \(1, 4, 6\)"),
        ({"residual": da.ones((2, 4, 7))}, r"shape \(2, 4, 6\), .*got \(2, 4, 7\)"),
        ({"residual": da.ones((2, 4, 6), dtype="f")}, "residual has dtype float32"),
    ],
)
def test_bad_input_is_refused_when_the_graph_is_built(change, message):
    with pytest.raises(dnn.Error, match=f"^conv: .*{message}"):
        chunked.conv(**{"x": _X, "w": _W} | change)


@pytest.mark.parametrize(
    ("resize", "window", "stride"),
    [(lambda a: a[..., :1], 8, 8), (lambda a: a.repeat(2, axis=2), 1, 4)],
    ids=["narrower and joined", "wider and cut"],
)
def test_chunks_of_another_shape_than_dask_was_told_are_refused(resize, window, stride):
    x = da.from_array(random((1, 1, 8)), 4).map_blocks(resize)
    with pytest.raises(dnn.ArgumentError, match=r"where x\.chunks says \(1, 1, 4\)"):
        chunked.max_pool(x, window, stride=stride).compute()


_LIMIT = 256 << 20


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            memory_limit=_LIMIT,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # where its HTTP server listens
            local_directory=str(tmp_path_factory.mktemp("dask")),
        ) as processes,
        distributed.Client(processes) as client,
    ):
        yield client


def test_a_volume_larger_than_a_workers_memory(cluster):
    shape, chunks = (1, 1, 1280, 256, 256), (1, 1, 64, 128, 128)
    x = da.random.default_rng(0).random(shape, np.float32, chunks=chunks)
    assert x.nbytes > _LIMIT
    w, keywords = random((1, 1, 3, 3, 3)), {"stride": 3, "padding": 1, "padding_mode": "reflect"}
    workers = cluster.run(os.getpid)
    y = chunked.max_pool(chunked.conv(x, w, **keywords), 3, stride=2, ceil_mode=True).compute()
    assert cluster.run(os.getpid) == workers, "a worker was restarted"
    assert all(cluster.run(lambda dask_worker: dask_worker.state.executed_count).values())
    whole = dnn.conv(x.compute(scheduler="sync"), w, **keywords)
    assert_close(y, dnn.max_pool(whole, 3, stride=2, ceil_mode=True))


def test_options_reach_the_workers(cluster):
    x = da.ones((1, 1, 8), chunks=4)
    with dnn.options(engine="cudnn"):
        forced = chunked.avg_pool(x, 2)
    assert_equal(chunked.avg_pool(x, 2).compute(), np.ones((1, 1, 4)))
    with pytest.raises(dnn.UnsupportedError, match="cudnn"):
        forced.compute()
