"""Finding oneDNN, and sharing a process with its threads. Each runs in a new interpreter."""

import pytest

from anydnn.engines import onednn

needs_it = pytest.mark.skipif(onednn.version() == "missing", reason="needs oneDNN")

PRELUDE = """
import os, signal, sys, warnings
import numpy as np, anydnn as dnn
warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads
signal.alarm(100)
random = np.random.default_rng(0)
x, w = (random.standard_normal(s, np.float32) for s in [(4, 32, 16, 16), (32, 32, 3, 3)])

def passes(x, w):
    y, backward = dnn.vjp(dnn.conv, x, w)
    return y, *backward(y).values(), dnn.dense(x.reshape(16, -1), x.reshape(16, -1))

def works():
    pairs = zip(passes(x, w), passes(x.astype(float), w.astype(float)))
    is_right = all(abs(a - exact).max() < 1e-5 * abs(exact).max() for a, exact in pairs)
    return is_right and dnn.plan(dnn.conv, x, w).engine.partition(":")[0]

def in_a_child(f):
    if not os.fork():
        signal.alarm(60)
        print(f(), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0

def theirs():
    import torch
    return float(torch.ones(1 << 20).mul(2).sum()) == 1 << 21
"""


@needs_it
def test_it_is_loaded_only_when_a_call_needs_it(python):
    loaded = "\nprint('libdnnl' in open('/proc/self/maps').read())\n"
    assert python(PRELUDE + loaded + "works()" + loaded).split() == ["False", "True"]


@needs_it
def test_threads_that_load_it_at_once_share_one_engine(python):
    code = """
import threading
from concurrent.futures import ThreadPoolExecutor
from anydnn.engines.onednn import library
places, both = library._places, threading.Barrier(2)
library._places = lambda: (both.wait(), places())[1]
with ThreadPoolExecutor(2) as pool:
    one, other = pool.map(lambda _: library.load(), range(2))
print(one is other, works())
"""
    assert python(PRELUDE + code).split() == ["True", "onednn"]


@pytest.mark.parametrize("content", [None, b"not a library"])
def test_without_it_numpy_runs_and_forcing_it_says_what_to_do(content, python, tmp_path):
    if content:
        (tmp_path / "libdnnl.so.3").write_bytes(content)
    code = """
from anydnn import doctor
from anydnn.engines.onednn import library
library._places = lambda: [os.path.join(os.environ["FOLDER"], "libdnnl.so.3")]
print(works())
try:
    with dnn.options(engine="onednn"):
        dnn.conv(x, w)
except dnn.UnsupportedError as error:
    print(error)
dnn.devices = lambda: ["cpu"]
print("DOCTOR")
doctor.examine()
"""
    output = python(PRELUDE + code, FOLDER=tmp_path, ANYDNN_ONEDNN_PATH="")
    forced, report = output.split("DOCTOR")
    assert forced.startswith("numpy\n")
    for text in forced, report:
        assert str(tmp_path) in text
        assert 'pip install "anydnn[onednn]"' in text
    assert "engine failed" not in report


def test_the_environment_can_name_the_only_place_to_look(python, tmp_path):
    assert python(PRELUDE + "print(works())", ANYDNN_ONEDNN_PATH=tmp_path) == "numpy"


@needs_it
def test_the_doctor_reports_and_tests_it(python):
    report = python("from anydnn import doctor; doctor.examine()")
    assert f"oneDNN     {onednn.version()}" in report
    assert "ok: onednn:" in report


@needs_it
@pytest.mark.parametrize(
    "setting",
    [
        "OMP_THREAD_LIMIT=2",
        "OMP_DYNAMIC=true",
        "OMP_MAX_ACTIVE_LEVELS=0",
        "ONEDNN_DEFAULT_FPMATH_MODE=bf16",
    ],
)
def test_settings_in_the_environment_do_not_change_results(setting, python):
    """Given fewer threads than it asked for, oneDNN leaves a part of the result unwritten."""
    environment = dict([setting.split("=")], OMP_NUM_THREADS=64, OMP_WAIT_POLICY="passive")
    assert python(PRELUDE + "print(works())", **environment) == "onednn"


@needs_it
def test_beside_pytorch_and_in_a_fork_after_our_threads_have_run(python):
    code = "print(works(), theirs(), works(), flush=True); in_a_child(works); in_a_child(theirs)"
    output = python(PRELUDE + code + "; print(works())", OMP_NUM_THREADS=2)
    assert output.split() == ["onednn", "True", "onednn", "onednn", "True", "onednn"]


@needs_it
def test_in_a_fork_after_only_pytorchs_threads_have_run(python):
    code = "print(theirs(), flush=True); in_a_child(works); print(works(), theirs())"
    assert python(PRELUDE + code, OMP_NUM_THREADS=2).split() == ["True", "onednn", "onednn", "True"]


@needs_it
def test_forks_while_another_thread_makes_primitives(python):
    code = """
import itertools, threading

def plan_for_ever():
    for n in itertools.count(3):
        dnn.conv(np.ones((1, 32, n), np.float32), w[..., 0].copy())

works()
threading.Thread(target=plan_for_ever, daemon=True).start()
for n in range(20):
    in_a_child(lambda: dnn.conv(x[:1, :, :4], w[: n + 8]).shape[1] - n)
"""
    assert python(PRELUDE + code, OMP_NUM_THREADS=1).split() == ["8"] * 20


@needs_it
def test_an_earlier_exit_handler_may_wait_for_a_daemon_threads_work(python):
    before = """
import atexit, queue, threading
jobs = queue.Queue()
atexit.register(lambda: (jobs.put(None), jobs.join()))
"""
    code = """
def serve():
    jobs.get()
    print(works(), flush=True)
    jobs.task_done()

threading.Thread(target=serve, daemon=True).start()
"""
    assert python(before + PRELUDE + code) == "onednn"


@needs_it
def test_exit_waits_for_a_daemon_thread_to_leave(python):
    code = """
import threading, time
from anydnn.engines.onednn import threads

def linger():
    with threads.exactly(1):
        inside.set()
        time.sleep(0.5)
        print("left", flush=True)

inside = threading.Event()
threading.Thread(target=linger, daemon=True).start()
inside.wait()
"""
    assert python(PRELUDE + code) == "left"


@needs_it
@pytest.mark.parametrize("orders", [("last", "first"), ("first", "last")], ids="-".join)
def test_layouts_that_its_cache_takes_for_one_both_run(orders, python):
    """They differ only in the strides of axes of size 1."""
    code = f"""
for shapes in [(1, 1, 8, 8), (1, 1, 3, 3)], [(2, 16, 1), (24, 16, 3)], [(2, 1, 9), (8, 1, 9)]:
    x, w = (np.ones(shape, np.float32) for shape in shapes)
    padding, plans = int(x.shape[2] == 1), []
    for order in {orders}:
        with dnn.options(engine="onednn:channels_" + order):
            plans.append(dnn.plan(dnn.conv, x, w, padding=padding))
    print(*(value for run in plans for value in np.unique(run(x, w))))
"""
    assert python(PRELUDE + code).splitlines() == ["9.0 9.0", "16.0 16.0", "9.0 9.0"]


@needs_it
def test_tuning_from_a_cold_cache(python, tmp_path):
    code = """
with dnn.options(tune=True):
    print(*np.unique(dnn.conv(np.ones((1, 1, 8, 8), "f4"), np.ones((1, 1, 3, 3), "f4"))))
"""
    assert python(PRELUDE + code, ANYDNN_CACHE_DIR=tmp_path) == "9.0"


@needs_it
def test_its_cache_can_evict_primitives_that_did_not_compile(python):
    """With AVX-512, these comparisons do not. Freed memory is overwritten, to show its use."""
    code = """
import contextlib, gc
from anydnn.arrays.dtypes import FLOAT32
from anydnn.engines.onednn.api import Alg, Arg
from anydnn.engines.onednn.primitives import Binary, Layout, Primitive
from anydnn.problems.problem import Tensor

for channels in range(17, 32):
    rows, row = (Tensor.empty((n, channels), FLOAT32) for n in (8, 1))
    layouts, then = map(Layout.of, (rows, row, rows)), [Binary(Alg.BINARY_GT, row)]
    with contextlib.suppress(dnn.UnsupportedError):
        Primitive("binary", Alg.BINARY_SUB, *layouts, then=then).layout(Arg.SRC)
gc.collect()
for n in range(1, 100):
    dnn.activation(np.ones(n, np.float32), "tanh")
print(works())
"""
    output = python(PRELUDE + code, MALLOC_PERTURB_=165, ONEDNN_PRIMITIVE_CACHE_CAPACITY=32)
    assert output == "onednn"
