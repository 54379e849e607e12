"""Ctrl-C at any point of planning, tuning or capture leaves the library usable."""

import gc
import itertools
import sys

import numpy as np
import pytest

import anydnn as dnn
from tests.samples import assert_equal, on

pytestmark = pytest.mark.usefixtures("cache_folder")


def _interrupted(work, point):
    """Python acts on a signal as a function starts. Returns how many of anydnn's did."""
    counter = itertools.count()

    def profile(frame, event, _):
        is_ours = event == "call" and frame.f_globals.get("__name__", "").startswith("anydnn.")
        if is_ours and next(counter) == point:
            raise KeyboardInterrupt

    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None  # a finalizer swallows it
    sys.setprofile(profile)
    try:
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
        sys.unraisablehook = hook
    return next(counter)


def _survives(work, points):
    """`work` checks its own result. It runs again after each interrupt, on what that left."""

    def afresh():
        dnn.cache.clear(disk=True)
        gc.collect(0)

    work()
    afresh()
    calls = _interrupted(work, None)
    assert calls > 10 * points
    for point in np.linspace(0, calls, points + 2, dtype=int)[1:-1]:
        afresh()
        _interrupted(work, point)
        assert dnn.settings.current() == dnn.settings.Options()
        work()


def test_during_tuning(device):
    x, w = on(device, np.ones((2, 8, 6, 12), np.float16), np.ones((8, 8, 3, 3), np.float16))

    def work():
        with dnn.options(tune=True):
            assert_equal(dnn.conv(x[..., ::2], w), np.full((2, 8, 4, 4), 72))

    _survives(work, 30 if device == "cpu" else 8)


def test_during_capture(device):
    x, w = on(device, np.ones((2, 8, 6, 6), np.float32), np.ones((8, 8, 1, 1), np.float32))

    def step(x):
        y, backward = dnn.vjp(dnn.conv, dnn.dropout(x, 1e-9), w, activation="relu", wrt="x")
        return backward(y)["x"]

    def work():
        assert_equal(dnn.capture(step, x)(x), np.full(x.shape, 64))

    _survives(work, 30)
