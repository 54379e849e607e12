"""Import, fork and exit, each in a new interpreter."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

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
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(python, [code] * 3)) == ["True"] * 3
