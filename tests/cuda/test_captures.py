"""Stream captures: anydnn ruins none, and starts none that could make another thread fail."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import anydnn as dnn
from anydnn.cuda import driver, memory, streams
from anydnn.cuda.device import parse
from anydnn.runtime.schedule import PATIENCE
from tests.samples import assert_close, assert_equal, on, random

_COUNTS = (1, 2 * memory._MOST_UNSETTLED_BLOCKS)


@contextmanager
def _strict_capture(gpu, scope="THREAD_LOCAL"):
    """In a mode that forbids the most, to this thread or to all. Checks that its graph works."""
    api, device, mark = driver.api(), parse(gpu), on(gpu, np.zeros(1, np.uint8), dtype=np.uint8)
    with device.active():
        stream = streams.private()
    entered = device.enter()
    try:
        mode = getattr(api.CUstreamCaptureMode, f"CU_STREAM_CAPTURE_MODE_{scope}")
        driver.call("cuStreamBeginCapture", stream, mode)
        try:
            driver.call("cuMemsetD8Async", mark._pointer, 9, 1, stream)
            yield
        finally:
            status, graph = api.cuStreamEndCapture(stream)
        assert status.name == "CUDA_SUCCESS"
        driver.call("cuGraphLaunch", driver.call("cuGraphInstantiate", graph, 0), stream)
        streams.wait(stream)
    finally:
        if entered:
            device.leave()
    assert dnn.to_numpy(mark).tolist() == [9]


def drop_lent_results(count, in_a_thread, gpu):
    x, w = on(gpu, np.ones((2, 16, 8, 8), np.float32), np.ones((16, 16, 3, 3), np.float32))
    dnn.conv(x, w).__dlpack__()

    def work():
        for _ in range(count):
            dnn.conv(x, w).__dlpack__()
        return dnn.to_numpy(dnn.conv(x, w))

    scope = "GLOBAL" if in_a_thread else "THREAD_LOCAL"
    with ThreadPoolExecutor(1) as pool, _strict_capture(gpu, scope):
        y = pool.submit(work).result() if in_a_thread else work()
    assert_close(y, np.full((2, 16, 6, 6), 144))


@pytest.mark.parametrize("count", _COUNTS)
def test_lent_results_are_dropped_and_others_made_during_a_capture(count, gpu):
    drop_lent_results(count, False, gpu)


def test_lent_results_are_dropped_during_the_capture_of_another_thread(gpu, python):
    """In a new process: JAX has a thread that polls its streams, which ruins such a capture."""
    code = f"""
        import sys
        sys.path.append({str(Path(__file__).parents[2])!r})
        from tests.cuda.test_captures import drop_lent_results
        for count in {_COUNTS}:
            drop_lent_results(count, True, {gpu!r})
        print("jax" in sys.modules)
    """
    assert python(code) == "False"


def test_a_captured_function_is_dropped_during_a_capture(gpu):
    x = on(gpu, [[0, 0]])
    step = dnn.capture(dnn.softmax, x)
    assert_equal(step(x), [[0.5, 0.5]])
    with _strict_capture(gpu):
        del step


def test_results_of_our_own_go_into_a_graph_that_is_replayed_twice(gpu):
    api = driver.api()
    with parse(gpu).active():
        stream = streams.private()
        x = dnn.to_device(np.float32([-1, 2]), gpu, stream=stream)
        dnn.activation(x, "relu")
        mode = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        driver.call("cuStreamBeginCapture", stream, mode)
        y = dnn.activation(dnn.activation(x, "relu"), "relu")
        graph = driver.call("cuGraphInstantiate", driver.call("cuStreamEndCapture", stream), 0)
        for value in 3, 4:
            dnn.fill(x, value)
            driver.call("cuGraphLaunch", graph, stream)
            assert_equal(y, [value, value])


@contextmanager
def _beside_a_thread_that_waits(gpu):
    stop, statuses = threading.Event(), set()

    def wait():
        parse(gpu).enter()
        while not stop.wait(1e-4):
            statuses.add(driver.api().cuCtxSynchronize()[0].name)

    thread = threading.Thread(target=wait, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert statuses == {"CUDA_SUCCESS"}


def test_repeated_rnn_calls_beside_a_daemon_thread_that_waits_for_the_device(gpu):
    weights = dnn.RNNWeights("lstm", 8, 16, layers=2, rng=0)
    moved = weights.to(gpu)
    with _beside_a_thread_that_waits(gpu):
        for steps in range(40, 46):
            x = random((steps, 4, 8))
            expected, x = dnn.rnn(x, weights)[0], on(gpu, x)
            for _ in range(6):
                with dnn.options(engine="cudnn"):
                    assert_close(dnn.rnn(x, moved)[0], expected)


@pytest.mark.parametrize(("family", "graphs"), [("kernels", 1), ("cudnn", 0)])
def test_a_repeated_plan_beside_such_a_thread(family, graphs, gpu):
    x, w = random((2, 32, 8, 8), np.float16), random((32, 32, 3, 3), np.float16)
    expected = dnn.conv(x, w, padding=1)
    x, w, y = on(gpu, x, w, x, dtype=np.float16)
    dnn.cache.clear()
    with dnn.options(engine=family):
        run = dnn.plan(dnn.conv, x, w, padding=1, out=y)
    with _beside_a_thread_that_waits(gpu):
        for _ in range(4 * PATIENCE):
            dnn.fill(y, np.nan)
            assert_close(run(x, w, out=y), expected)
    assert len(run._program.schedule.replays.graphs) == graphs


@pytest.mark.parametrize("channels", [32, 512])
def test_a_kernel_that_starts_early_or_in_clusters_is_replayed(channels, hopper):
    x, w = random((1, 8, 8, channels), np.float16), random((64, 3, 3, channels), np.float16)
    keywords = {"padding": 1, "layout": "channels_last"}
    expected = dnn.conv(x, w, **keywords)
    x, w, y = on(hopper, x, w, expected, dtype=np.float16)
    names = dnn.plan(dnn.conv, x, w, out=y, **keywords).candidates
    with dnn.options(engine=next(name for name in names if "implicit_gemm" in name)):
        run = dnn.plan(dnn.conv, x, w, out=y, **keywords)
    for _ in range(3 * PATIENCE):
        dnn.fill(y, np.nan)
        assert_close(run(x, w, out=y), expected)
    replays = run._program.schedule.replays
    assert replays.graphs
    assert not replays._needs_capture
