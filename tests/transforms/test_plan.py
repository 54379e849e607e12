import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import anydnn as dnn
from anydnn.runtime.schedule import PATIENCE
from tests.samples import FORMS, Placed, assert_close, assert_equal, on, random, values

X, W, Y = (2, 4, 6, 6), (3, 4, 3, 3), (2, 3, 4, 4)


def test_planning_runs_nothing_and_keeps_no_array(device):
    x, w, out = (Placed(random(shape), device) for shape in (X, W, Y))
    run = dnn.plan(dnn.conv, x.array, w.array, out=out.array, beta=1)
    assert out.is_unchanged
    watches = [weakref.ref(p.array) for p in (x, w, out)]
    del x, w, out
    assert [watch() for watch in watches] == [None] * 3
    assert run.engine in run.candidates
    assert run.engine in repr(run)


def test_a_plan_is_called_as_its_op_is(device):
    hosts = random(X), random(W), random(3)
    expected = values(dnn.conv(*hosts, activation="relu"))
    run = dnn.plan(dnn.conv, *on(device, random(X), random(W), random(3)), activation="relu")
    x, w, bias, out = on(device, *hosts, np.full(Y, np.nan, np.float32))
    dnn.cache.clear()
    assert_close(run(x, w, bias), expected)
    assert_close(run(bias=bias, w=w, x=x, activation="relu"), expected)
    assert run(x, w, bias, out=out) is out
    assert_close(out, expected)
    assert_close(run(x, w, bias, out=out, alpha=2, beta=3), 5 * expected)
    assert_close(run(x, w, bias), expected)


def test_alpha_and_beta_of_planning_are_the_defaults(device):
    x, out = on(device, [1, -1], [10, 10])
    run = dnn.plan(dnn.activation, x, "relu", out=out, alpha=2, beta=1)
    assert_equal(run(x, out=out), [12, 10])
    assert_equal(run(x, out=out, alpha=-1), [11, 10])


@pytest.mark.parametrize("form", FORMS)
def test_arrays_with_other_strides_or_alignment(form, device):
    x, w = random(X), random(W)
    run = dnn.plan(dnn.conv, *on(device, x, w))
    assert_close(run(*on(device, form(x), form(w))), dnn.conv(x, w))


def test_a_parameter_between_arrays_and_keywords(device):
    dy, w = random(Y), random(W)
    run = dnn.plan(dnn.conv_backward_data, *on(device, dy, w), X)
    for rest in [(), (X,), (list(X),)]:
        assert_close(run(*on(device, dy, w), *rest), dnn.conv_backward_data(dy, w, X))


@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        (dnn.ArgumentError, "x was planned with shape", lambda run, x, w: run(x[:1], w)),
        (dnn.DTypeError, "x was planned with dtype", lambda run, x, w: run(x.astype("f8"), w)),
        (dnn.ArgumentError, "w is missing", lambda run, x, w: run(x)),
        (dnn.ArgumentError, "bias was not planned", lambda run, x, w: run(x, w, random(3))),
        (dnn.ArgumentError, "stride is 1", lambda run, x, w: run(x, w, stride=2)),
        (dnn.ArgumentError, "out must have shape", lambda run, x, w: run(x, w, out=random(X))),
        (dnn.DTypeError, "this plan takes", lambda run, x, w: run(x, w, strides=1)),
    ],
)
def test_a_plan_refuses_other_calls(error, words, call):
    x, w = random(X), random(W)
    with pytest.raises(error, match=f"conv: {words}"):
        call(dnn.plan(dnn.conv, x, w), x, w)


def test_a_plan_refuses_another_device(gpu):
    with pytest.raises(dnn.ArgumentError, match="this plan is for cpu"):
        dnn.plan(dnn.softmax, random(3))(on(gpu, random(3)))


def test_a_plan_keeps_the_options_under_which_it_was_made():
    x = random((3, 4))
    run = dnn.plan(dnn.softmax, x)
    with dnn.options(engine="cudnn"):
        assert_close(run(x[::-1]), np.exp(x[::-1]) / np.exp(x[::-1]).sum(1)[:, None])


def test_threads_share_a_plan(device):
    w = random(W)
    run = dnn.plan(dnn.conv, *on(device, random(X), w), padding=[(1, 0), 1], activation="elu")
    inputs = [random(X) for _ in range(32)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: dnn.to_numpy(run(*on(device, x, w))), inputs))
    for x, y in zip(inputs, results, strict=True):
        assert_close(y, dnn.conv(x, w, padding=[(1, 0), 1], activation="elu"))


def test_only_an_op_is_planned():
    with pytest.raises(dnn.DTypeError, match="plan: f must be an anydnn op"):
        dnn.plan(lambda x: dnn.softmax(x), random(3))


@pytest.mark.parametrize("caller", [dnn.plan, dnn.vjp])
def test_an_op_is_taken_only_with_its_own_arguments(caller):
    with pytest.raises(dnn.DTypeError, match=r"softmax: .*'dim'"):
        caller(dnn.softmax, random(3), dim=0)
    with pytest.raises(dnn.DTypeError, match=r"conv: .*'w'"):
        caller(dnn.conv, random(X))


def test_a_call_that_repeats_on_the_same_memory_follows_new_values_and_factors(writable_library):
    put, get = writable_library.put, writable_library.get
    w = random((4, 4, 3, 3))
    x, on_device, y = put(random((1, 4, 6, 6))), put(w), put(random((1, 4, 6, 6)))
    run = dnn.plan(dnn.conv, x, on_device, padding=1)
    for count in range(5 * PATIENCE):
        new, alpha = random((1, 4, 6, 6)), 1 + count // (4 * PATIENCE) * count
        dnn.transform(put(new), out=x)
        run(x, on_device, out=y, alpha=alpha)
        assert_close(get(y), alpha * dnn.conv(new, w, padding=1))


def test_a_call_that_repeats_on_the_same_memory_becomes_a_graph(gpu):
    x, y = (dnn.to_device(random((2, 8)), gpu) for _ in range(2))
    run = dnn.plan(dnn.softmax, x, out=y)
    graphs = run._program.schedule.replays.graphs
    for _ in range(PATIENCE):
        run(x, out=y)
    assert not graphs
    for _ in range(2 * PATIENCE):
        run(x, out=y)
    assert len(graphs) == 1


def test_a_repeated_call_still_counts_its_write_and_follows_the_current_stream(gpu):
    x, y = (torch.randn(2, 8, device=gpu) for _ in range(2))
    run = dnn.plan(dnn.softmax, x, out=y)
    for _ in range(3 * PATIENCE):
        run(x, out=y)
    assert run._last.repeat
    version = y._version
    torch.testing.assert_close(run(x.normal_(), out=y), x.softmax(-1))
    assert y._version == version + 1
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 24)  # on any other stream the call would see the old values
        torch.testing.assert_close(run(x.normal_(), out=y), x.softmax(-1))
