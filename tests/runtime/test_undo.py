"""A call that is refused leaves generators, statistics and counts as they were."""

import gc

import numpy as np
import pytest

import anydnn as dnn
from anydnn import nn
from anydnn.runtime.program import Program
from tests.nn.models import assert_same_bits, snapshot
from tests.samples import assert_close, assert_equal, on, random, values


def _fail(*_):
    raise MemoryError


@pytest.fixture(params=["results", "engine"])
def no_memory(request, monkeypatch):
    """Calling it makes the next calls run out of memory, before their launch or within it."""

    def start():
        run = Program.run

        def starved(program, *args, **keywords):
            with pytest.MonkeyPatch.context() as patch:
                if request.param == "results":
                    patch.setattr(program, "allocators", [(_fail, 1)])
                    patch.setattr(program.library, "memory_errors", (MemoryError,))
                else:
                    patch.setattr(program.schedule, "launch", _fail)
                return run(program, *args, **keywords)

        monkeypatch.setattr(Program, "run", starved)
        return pytest.raises(MemoryError)

    return start


def test_a_dropout_that_exhausts_the_address_space_draws_nothing(python):
    pytest.importorskip("resource")
    code = """
        import resource
        import numpy as np, anydnn as dnn
        rng, x = dnn.Generator(7), np.broadcast_to(np.float32(1), (1 << 28,))
        run = dnn.plan(dnn.dropout, x, 0.5, rng=rng)
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        try:
            run(x)
        except dnn.OutOfMemoryError:
            print(rng.state.tolist())
    """
    assert python(code) == "[7, 0]"


@pytest.mark.parametrize("name", ["dropout", "attention", "rnn"])
def test_a_generator_does_not_advance_without_memory(device, name, no_memory):
    rng, x = dnn.Generator(7), on(device, random((2, 2, 8, 8)))
    weights = dnn.RNNWeights("gru", 8, 8, layers=2, device=device)
    calls = {
        "dropout": lambda: dnn.dropout(x, 0.5, rng=rng),
        "attention": lambda: dnn.attention(x, x, x, dropout=0.5, rng=rng),
        "rnn": lambda: dnn.rnn(x[0], weights, dropout=0.5, rng=rng),
    }
    calls[name]()
    with no_memory():
        calls[name]()
    assert rng.state.tolist() == [7, 1]


def test_a_step_without_memory_is_not_counted(device, no_memory, monkeypatch):
    model = nn.Dense(2, 1, bias=False).to(device)
    optimizer, start = nn.Adam(model, 0.5), values(model.weight).copy()
    gradients = {"weight": on(device, [[3, -4]])}
    with no_memory():
        optimizer.step(gradients)
    monkeypatch.undo()
    optimizer.step(gradients)
    assert_close(model.weight, (start - [[0.5, -0.5]]).astype(np.float32))


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("differentiated", [False, True])
def test_a_layer_that_refuses_takes_back_what_those_before_it_did(device, momentum, differentiated):
    rng, norm = dnn.Generator(7), nn.BatchNorm(3, momentum=momentum)
    start = nn.Sequential(nn.Dropout(0.5, rng=rng), norm, nn.Dropout(0.5, rng=rng), norm)
    model, x = nn.Sequential(start, nn.Dense(4, 2)).to(device), on(device, random((5, 3)))
    start(x, training=True)
    before = snapshot(model.state_dict())
    call = (lambda *a, **k: dnn.vjp(model, *a, **k)) if differentiated else model
    with pytest.raises(dnn.ArgumentError, match="dense"):
        call(x, training=True)
    assert_same_bits(model.state_dict(), before)
    assert (rng.state.tolist(), int(norm.num_batches_tracked)) == ([7, 2], 2)


def test_a_batch_norm_that_refuses_has_not_counted_the_batch(device):
    norm = nn.BatchNorm(3).to(device)
    with pytest.raises(dnn.ArgumentError, match="batch_norm"):
        norm(on(device, random((5, 4))), training=True)
    assert norm.num_batches_tracked == 0


def test_a_refused_layer_draws_no_weights():
    rng = dnn.Generator(7)
    with pytest.raises(dnn.ArgumentError, match="dropout"):
        nn.LSTM(2, 3, dropout=2, rng=rng)
    assert rng.state.tolist() == [7, 0]


def test_a_refused_backward_pass_adds_to_no_sum(gpu):
    model, x = nn.Dense(2, 2).to(gpu), on(gpu, random((3, 2)))
    totals = {"weight": on(gpu, np.zeros((2, 2), np.float32)), "bias": np.zeros(2, np.float32)}
    with pytest.raises(dnn.ArgumentError, match="is on cpu"):
        dnn.vjp(model, x)[1](x, out=totals, beta=1)
    assert_equal(totals["weight"], np.zeros((2, 2)))


def test_a_refused_replay_draws_no_mask(device):
    rng, model = dnn.Generator(7), nn.Dense(2, 2).to(device)
    optimizer, x = nn.SGD(model, 0.1), on(device, random((2, 2)))
    step = dnn.capture(lambda x: optimizer.step({"weight": dnn.dropout(x, 0.5, rng=rng)}), x)
    model.to(dtype="float64")
    with pytest.raises(dnn.ArgumentError, match="other arrays"):
        step(x)
    assert rng.state.tolist() == [7, 0]


def test_a_call_that_succeeds_leaves_nothing_for_the_collector():
    model, x = nn.Sequential(nn.BatchNorm(4), nn.Dropout(0.5)), np.ones((2, 4), np.float32)
    model(x, training=True)
    while gc.collect():  # what other tests have left may take several rounds
        pass
    model(x, training=True)
    assert gc.collect() == 0
