"""Import, fork, spawn and exit, each in a new interpreter.

``ANYDNN_FULL_TESTS=1`` raises the counts of the slow tests to those in docs/testing.md.
"""

import copy
import multiprocessing
import os
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import anydnn as dnn
from anydnn import nn
from tests.cases import IS_FULL
from tests.samples import assert_equal, random

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

PRELUDE = """
import os, warnings
import numpy as np, anydnn as dnn
warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside the driver's threads

def relu(device):
    return dnn.to_numpy(dnn.activation(dnn.to_device(np.float32([1, -1]), device), "relu"))

def in_a_child(f):
    if not os.fork():
        try:
            print(f(), flush=True)
        except dnn.Error as error:
            print(error, flush=True)
        raise SystemExit
    assert os.wait()[1] == 0
"""


def test_import_and_cpu_work_load_no_cuda_and_no_other_array_library(python):
    code = """
        import sys, numpy as np, anydnn as dnn
        y, backward = dnn.vjp(dnn.conv, np.ones((1, 1, 3)), np.ones((1, 1, 2)), activation="gelu")
        backward(y)
        loaded = {name.partition(".")[0] for name in sys.modules}
        print(sorted(loaded & {"torch", "cupy", "jax", "numba", "scipy"}))
        print([name for name in sys.modules if name.startswith(("cuda.bindings", "cuda.core"))])
        if sys.platform == "linux":
            maps = open("/proc/self/maps").read()
            print([name for name in ("libcuda", "libcudnn", "libnvrtc") if name in maps])
    """
    assert python(code).split() == ["[]"] * (3 if sys.platform == "linux" else 2)


@forks
def test_a_fork_after_import_can_use_any_device(device, python):
    assert python(PRELUDE + f"relu('cpu'); in_a_child(lambda: relu({device!r}))") == "[1. 0.]"


@forks
def test_a_fork_after_gpu_work_recommends_spawn_and_spares_the_parent(gpu, python):
    code = """
x = dnn.to_device(np.float32([1, -1]), "cuda")
relu("cuda")
in_a_child(lambda: relu("cuda"))
in_a_child(lambda: dnn.activation(x, "relu"))
in_a_child(lambda: relu("cpu"))
print(dnn.to_numpy(dnn.activation(x, "relu")))
"""
    new_array, old_array, *others = python(PRELUDE + code).splitlines()
    assert "spawn" in new_array
    assert "spawn" in old_array
    assert others == ["[1. 0.]"] * 2


@forks
@pytest.mark.cpu
def test_a_fork_while_another_thread_plans_and_computes(python):
    code = """
import faulthandler, itertools, threading
x, w = np.ones((4, 16, 32, 99), np.float32), np.ones((16, 16, 3, 3), np.float32)

def conv(width):
    return dnn.dropout(dnn.conv(x[..., :width], w), 1e-9).mean().round()

def work():
    for width in itertools.cycle(range(3, 99)):
        dnn.cache.clear()
        conv(width)

conv(99)
threading.Thread(target=work, daemon=True).start()
for _ in range(5):
    in_a_child(lambda: faulthandler.dump_traceback_later(30, exit=True) or conv(99))
"""
    # OpenBLAS itself deadlocks if its threads are at work during a fork.
    assert python(PRELUDE + code, OPENBLAS_NUM_THREADS=1).split() == ["144.0"] * 5


def _predict(model, x, device):
    return dnn.to_numpy(model.to(device)(dnn.to_device(x, device)))


def test_a_spawned_worker_takes_ops_and_models_and_gives_back_errors(device):
    model, x = nn.Sequential(nn.Conv(2, 4, (3,)), nn.BatchNorm(4)), random((2, 2, 9))
    expected = _predict(pickle.loads(pickle.dumps(model)), x, device)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_equal(pool.submit(_predict, model, x, device).result(), expected)
        assert_equal(pool.submit(dnn.activation, x, "relu").result(), np.maximum(x, 0))
        with pytest.raises(dnn.ArgumentError, match="softmax: axis"):
            pool.submit(dnn.softmax, x, 3).result()


@pytest.mark.parametrize("copier", [pickle.dumps, copy.deepcopy])
def test_plans_and_backward_passes_say_that_they_cannot_travel(copier):
    x = random(3)
    for planned in dnn.plan(dnn.softmax, x), dnn.vjp(dnn.softmax, x)[1]:
        with pytest.raises(dnn.DTypeError, match="cannot be pickled or copied"):
            copier(planned)


def test_each_gpu_works_from_one_thread():
    if len(dnn.devices()) < 3:
        pytest.skip("needs two GPUs")
    ones = np.ones((1, 8, 3, 3), np.float32)
    xs = [dnn.to_device(ones, device) for device in dnn.devices()[1:]]
    for x in xs * 2:
        y = dnn.max_pool(dnn.conv(x, x), 1)
        assert (y.device, dnn.to_numpy(y).item()) == (x.device, 72)
    with pytest.raises(dnn.ArgumentError, match="w is on cuda:1 but x is on cuda:0"):
        dnn.conv(*xs[:2])


def test_exit_with_things_left_in_globals_a_cycle_and_a_daemon_thread(device, python):
    code = f"""
        import threading, numpy as np, anydnn as dnn
        x = dnn.to_device(np.ones((2, 8, 8, 8), np.float32), {device!r})
        w = dnn.to_device(np.ones((8, 8, 3, 3), np.float32), {device!r})
        run, step = dnn.plan(dnn.conv, x, w), dnn.capture(lambda x: dnn.conv(x, w), x)
        cycle = [dnn.vjp(dnn.conv, x, w), step(x), x.__dlpack__()]
        cycle.append(cycle)
        started = threading.Event()

        def work():
            while True:
                run(x, w)
                started.set()

        threading.Thread(target=work, daemon=True).start()
        print(started.wait(60))
    """
    runs = 50 if IS_FULL else 3
    with ThreadPoolExecutor(min(os.cpu_count(), 16)) as pool:
        assert list(pool.map(python, [code] * runs)) == ["True"] * runs


def test_memory_levels_off_over_many_lengths_and_then_many_threads(device, python):
    lengths, threads, capacity = (20_000, 200, 1024) if IS_FULL else (600, 40, 32)
    code = f"""
        import threading, numpy as np, anydnn as dnn
        from benchmarks.soak.memory import in_use
        from anydnn.cuda.device import parse
        dnn.cache._CAPACITY = {capacity}
        shapes = (1, 2, {lengths} + 64), (2, 2, 3)
        x, w = (dnn.to_device(np.ones(shape, np.float32), {device!r}) for shape in shapes)

        def step(length):
            part = x[..., :length]
            dnn.conv(part, w) if length % 20 == 0 else dnn.activation(part, "relu")

        def in_a_thread(length):
            thread = threading.Thread(target=step, args=(length,))
            thread.start()
            thread.join()

        lengths = np.random.default_rng(0).permutation({lengths}) + 64
        widths = np.resize(np.arange(80, 480, 20), {threads})
        runs = [(step, half) for half in np.split(lengths, 2)]
        for run, part in runs + [(in_a_thread, widths[:20]), (in_a_thread, widths)]:
            for length in part.tolist():
                run(length)
            print(*in_use(parse({device!r})))
    """
    readings = np.loadtxt(python(code).splitlines())
    print(readings / 2**20)
    host, pool = (readings[[1, 3]] - readings[[0, 2]]).max(0)
    assert host < 4 << 20
    assert pool <= 0
