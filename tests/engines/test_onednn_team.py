"""NumPy's kernels on oneDNN's threads."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import anydnn as dnn
from anydnn import engines
from anydnn.engines import onednn
from anydnn.engines.numpy import attention, elementwise, host, matmul, norm, tiles
from anydnn.engines.onednn import team, threads
from tests.samples import assert_close, assert_equal, random

pytestmark = pytest.mark.skipif(onednn.version() == "missing", reason="needs oneDNN")


def test_each_tile_is_done_once_and_all_threads_take_part():
    together, done, met = threading.Barrier(3), [], set()

    def work(tile):
        if threading.get_ident() not in met:
            met.add(threading.get_ident())
            together.wait(60)
        done.append(tile)

    with threads.exactly(3):
        team.each(work, range(101))
        team.each(work, [])
    assert sorted(done) == list(range(101))
    assert len(met) == 3


def test_a_tile_may_share_out_tiles_of_its_own():
    done = []
    with threads.exactly(3):
        team.each(lambda i: team.each(lambda j: done.append((i, j)), range(5)), range(7))
    assert sorted(done) == list(np.ndindex(7, 5))


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_an_error_in_another_thread_reaches_the_caller(error):
    together, caller = threading.Barrier(2), threading.get_ident()

    def work(tile):
        together.wait(60)
        if threading.get_ident() != caller:
            raise error

    with threads.exactly(2), pytest.raises(error):
        team.each(work, range(2))


def test_a_few_tiles_leave_all_of_the_pool_alive():
    with threads.exactly(12):
        team.each(abs, range(12))
        before = set(os.listdir("/proc/self/task"))
        team.each(abs, range(2))
        time.sleep(0.1)
        team.each(abs, range(12))
        assert set(os.listdir("/proc/self/task")) <= before


def test_no_signal_is_swallowed():
    def interrupt(*_):
        seen.append(None)
        raise KeyboardInterrupt

    def send():
        time.sleep(0.001)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    def work():
        sender.start()
        while not seen:
            team.each(abs, range(2))

    before = signal.signal(signal.SIGUSR1, interrupt)
    try:
        for _ in range(30):
            seen, sender = [], threading.Thread(target=send)
            with threads.exactly(2), pytest.raises(KeyboardInterrupt):
                work()
            sender.join()
    finally:
        signal.signal(signal.SIGUSR1, before)


def _calls():
    x, vector = random((6, 5, 12, 14)), random(5)
    x[1, 2, 3, 4] = np.inf  # NumPy must stay silent in every thread
    labels = np.arange(6 * 12 * 14).reshape(6, 12, 14) % 5
    planes, tall = random((2, 40, 10, 31))[..., 1:], random(40)  # with gaps, no primitive takes it
    given = {"running_mean": tall, "running_var": tall**2}
    return [
        (dnn.dropout, [x], {"p": 0.3, "rng": 1}),
        (dnn.multiply, [x, vector[:, None, None]], {}),
        (dnn.transform, [x], {"order": "channels_last"}),
        (dnn.local_response_norm, [x], {"size": 3}),
        (dnn.cross_entropy, [x, labels], {"ignore_index": 2, "reduction": "none"}),
        (dnn.batch_norm, [planes, tall, tall], {"training": True}),
        (dnn.batch_norm, [planes, tall, tall], given),
        (dnn.rms_norm, [random((300, 14)), random(14)], {}),
        (dnn.pad, [x], {"padding": 2, "mode": "reflect"}),
        (dnn.max_pool, [x], {"window": 3, "stride": 1}),
        (dnn.avg_pool, [x], {"window": 3, "stride": 1}),
        (dnn.adaptive_max_pool, [x], {"size": (5, 9)}),
        (dnn.reduce, [x], {"kind": "sum", "axis": 1}),
        (dnn.resize, [x], {"size": (17, 9), "mode": "linear"}),
        (dnn.grid_sample, [x, random((6, 9, 11, 2))], {}),
        (dnn.softmax, [x], {"axis": 1}),
    ]


def _both_passes(op, arrays, keywords):
    y, backward = dnn.vjp(op, *arrays, **keywords)
    dy = np.sin(np.arange(y.size, dtype=np.float32)).reshape(y.shape).astype(y.dtype)
    return [y, *backward(dy).values()]


@pytest.fixture
def shared(monkeypatch, no_plans):
    """With small tiles. It collects the kinds of problem that have been shared out."""
    kinds, launched, each, launch = set(), [], team.each, host.kernel

    def watched(work, some):
        if len(some) > 1:
            kinds.add(launched[-1])
        each(work, some)

    def noted(problem, run, by_name=True):
        def noting(*arrays, **named):
            launched.append(type(problem))
            run(*arrays, **named)

        return launch(problem, noting, by_name)

    monkeypatch.setattr(team, "each", watched)
    for module in host, attention, elementwise, matmul, norm:
        monkeypatch.setattr(module, "kernel", noted)
    monkeypatch.setattr(tiles, "TILE", 32)
    return kinds


def test_every_shared_kernel_gives_the_bits_of_one_thread(shared):
    for call in _calls():
        with threadpool_limits(1, "openmp"):
            expected = _both_passes(*call)
        with dnn.options(engine="numpy"):
            for found, wanted in zip(expected, _both_passes(*call), strict=True):
                np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)
        for count in 2, 5:
            with threadpool_limits(count, "openmp"):
                for found, wanted in zip(_both_passes(*call), expected, strict=True):
                    assert_equal(found, wanted)
    assert shared == set(engines.load("onednn").tiled._SHARING)


def test_attention_and_stacks_of_products_are_shared(shared):
    q, k, v = (random((3, 4, 70, 64)) for _ in "qkv")
    calls = [(dnn.attention, [q, k, v], {"mask": random((4, 70, 70))}), (dnn.matmul, [q, k.mT], {})]
    for op, arrays, keywords in calls:
        with threadpool_limits(3, "openmp"):
            results = _both_passes(op, arrays, keywords)
        exact = {name: a.astype("f8") for name, a in keywords.items()}
        expected = _both_passes(op, [a.astype("f8") for a in arrays], exact)
        for found, wanted in zip(results, expected, strict=True):
            assert_close(found, wanted)
    assert {kind.__name__ for kind in shared} >= {"Attention", "AttentionBackward"}


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("rows", [1, 2])
def test_a_long_product_of_few_rows_does_not_drift(rows, order):
    x, w = np.full((rows, 200_000), 0.1, "f4"), np.ones((16, 200_000), "f4", order)
    np.testing.assert_allclose(dnn.dense(x, w), 20_000, rtol=2e-5)


def test_small_work_stays_with_numpy():
    assert dnn.plan(dnn.add, *[random((8, 1 << 17))] * 2).engine == "onednn:tiled"
    assert dnn.plan(dnn.add, *[random((8, 64))] * 2).engine == "numpy:tiled"
