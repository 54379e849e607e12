import gc
import threading
import tracemalloc

import numpy as np
import pytest

import anydnn as dnn
from anydnn.cuda import compiler
from anydnn.select import tuning
from tests.samples import assert_equal, channels_last, on, random, row_major

pytestmark = pytest.mark.usefixtures("no_plans")


def _relu(length):
    return dnn.activation(np.ones(length, np.float32), "relu")


def test_values_that_change_between_calls_make_no_new_plan(device):
    for step in range(2, 7):
        x, out = on(device, [step, -1], [1, 1])
        assert_equal(
            dnn.activation(x, "relu", out=out, alpha=step, beta=-step), [step * (step - 1), -step]
        )
    assert dnn.cache.info()[:3] == (4, 1, 1)


@pytest.mark.parametrize(
    "option",
    [
        {"tune": True},
        {"workspace_limit": 0},
        {"deterministic": True},
        {"tf32": True},
        {"engine": "numpy"},
    ],
    ids=str,
)
def test_each_option_has_its_own_plan(option):
    _relu(3)
    with dnn.options(**option):
        _relu(3)
    assert dnn.cache.info().misses == 2


def test_the_least_recently_used_plan_makes_room(monkeypatch):
    monkeypatch.setattr(dnn.cache, "_CAPACITY", 4)
    for length in range(2, 12):
        _relu(1)
        _relu(length)
    assert dnn.cache.info() == (9, 11, 4, 4)
    _relu(2)
    assert dnn.cache.info().misses == 12


def test_memory_levels_off_over_many_lengths_and_threads(device, monkeypatch):
    monkeypatch.setattr(dnn.cache, "_CAPACITY", 16)
    x = on(device, random((1, 1, 2000)))

    def step(length):
        y, backward = dnn.vjp(dnn.max_pool, x[..., :length], 2)
        backward(y)

    def traced_after(lengths):
        for length in lengths:
            thread = threading.Thread(target=step, args=(length,))
            thread.start()
            thread.join()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    step(1000)
    tracemalloc.start()
    try:
        before, after = traced_after(range(1001, 1050)), traced_after(range(1050, 1250))
    finally:
        tracemalloc.stop()
    assert dnn.cache.info()[1:3] == (500, 16)
    assert after - before < 200 * 500  # one plan takes over ten times these bytes


@pytest.mark.parametrize("form", [row_major, channels_last])
def test_a_new_image_size_neither_times_nor_compiles(form, gpu, monkeypatch):
    monkeypatch.setattr(tuning, "_race", lambda *_: pytest.fail("candidates were timed"))
    w, bias = on(gpu, form(random((16, 3, 3, 3), np.float16)), random(16, np.float16))
    compiled = []
    for height, width in np.random.default_rng(0).integers(400, 600, (40, 2)):
        x = dnn.to_device(form(np.zeros((1, 3, height, width), np.float16)), gpu)
        y = dnn.conv(x, w, bias, padding=1, activation="relu")
        dnn.softmax(dnn.max_pool(y, 3, stride=2, padding=1), 1)
        compiled.append(compiler.compile_kernel.cache_info().misses)
    # There are a few variants, for the alignment of a row, and a late one may still be new.
    assert compiled[-1] - compiled[19] <= 2
