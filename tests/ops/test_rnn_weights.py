import pickle

import numpy as np
import pytest

import anydnn as dnn
from tests.samples import assert_close, assert_equal, random, values

torch = pytest.importorskip("torch")

MODULES = {
    "tanh": lambda: torch.nn.RNN(3, 5, bias=False),
    "lstm": lambda: torch.nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2),
    "gru": lambda: torch.nn.GRU(3, 5, 11),
}


@pytest.mark.parametrize("cell", MODULES)
def test_weights_go_to_a_device_and_back_to_pytorch_unchanged(device, cell):
    module = MODULES[cell]()
    theirs = module.state_dict()
    weights = dnn.RNNWeights.from_state_dict(cell, theirs).to(device).to("cpu")
    assert list(weights.state_dict()) == list(theirs)
    assert all(torch.equal(a, theirs[name]) for name, a in weights.state_dict().items())
    assert weights.flat.data_ptr() != theirs["weight_ih_l0"].data_ptr()
    x = torch.randn(4, 2, 3)
    assert_close(dnn.rnn(x, weights)[0], module.double()(x.double())[0].detach())


def test_skipping_the_input_survives_a_state_dict(device, dtype):
    weights = dnn.RNNWeights("gru", 4, 4, layers=2, skip_input=True, dtype=dtype, device=device)
    again = dnn.RNNWeights.from_state_dict("gru", weights.state_dict())
    assert "weight_ih_l0" not in weights.state_dict()
    assert repr(again) == repr(weights)
    assert_equal(again.flat, values(weights.flat))


def test_flat_holds_every_matrix_and_then_every_bias():
    weights = dnn.RNNWeights("lstm", 3, 5, layers=2, bidirectional=True, projection=2)
    parts = [weights.matrix(layer, index) for layer in range(4) for index in range(9)]
    parts += [weights.bias(layer, index) for layer in range(4) for index in range(8)]
    assert [parts[i].shape for i in (0, 4, 8, 18, 36)] == [(5, 3), (5, 2), (2, 5), (5, 4), (5,)]
    assert_equal(np.concatenate([part.ravel() for part in parts]), weights.flat)


def test_views_write_to_their_gate_and_nothing_else(device, dtype):
    weights = dnn.RNNWeights("gru", 3, 5, layers=2, bidirectional=True, dtype=dtype, device=device)
    expected = {name: values(a) for name, a in weights.state_dict().items()}
    dnn.fill(weights.matrix(3, 4), 2)
    dnn.fill(weights.bias(0, 2), 3)
    dnn.fill(weights.state_dict()["bias_hh_l1"], 4)
    expected["weight_hh_l1_reverse"][5:10] = 2
    expected["bias_ih_l0"][10:] = 3
    expected["bias_hh_l1"][:] = 4
    for name, a in weights.state_dict().items():
        assert_equal(a, expected[name])


def test_flat_may_be_an_array_of_any_library(writable_library):
    weights = dnn.RNNWeights("tanh", 2, 3)
    flat = writable_library.put(weights.flat)
    theirs = weights.with_flat(flat)
    dnn.fill(theirs.matrix(0, 1), 5)
    weights.matrix(0, 1)[...] = 5
    assert theirs.flat is flat
    assert_equal(flat, weights.flat)


def test_a_seed_gives_the_same_start_on_every_device(device):
    first = dnn.RNNWeights("lstm", 8, 16, rng=3).flat
    generator = dnn.Generator(3)
    assert_equal(dnn.RNNWeights("lstm", 8, 16, rng=generator, device=device).flat, first)
    assert not np.array_equal(dnn.RNNWeights("lstm", 8, 16, rng=generator).flat, first)
    assert -0.25 <= first.min() < -0.24 < 0.24 < first.max() <= 0.25


def test_weights_on_the_cpu_survive_pickling():
    weights, x = dnn.RNNWeights("gru", 2, 3), random((2, 2, 2))
    assert_equal(dnn.rnn(x, pickle.loads(pickle.dumps(weights)))[0], dnn.rnn(x, weights)[0])


def lstm(**changes):
    tensors = dnn.RNNWeights("lstm", 2, 3).state_dict() | changes
    return {name: a for name, a in tensors.items() if a is not None}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: w("elman", 2, 3), "cell must be one of"),
        (lambda w: w("gru", 2, 0), "hidden_size must be at least 1"),
        (lambda w: w("gru", 2, 3, projection=2), "projection is for an LSTM"),
        (lambda w: w("lstm", 2, 3, projection=3), "must be below hidden_size"),
        (lambda w: w("gru", 2, 3, skip_input=True), "skip_input needs input_size"),
        (lambda w: w("gru", 2, 3, dtype="int32"), "dtype must be float16"),
        (lambda w: w("gru", 2, 3).matrix(1, 0), r"layer must lie in \[0, 1\)"),
        (lambda w: w("gru", 2, 3).matrix(0, -1), r"index must lie in \[0, 6\)"),
        (lambda w: w("lstm", 2, 3, projection=1).bias(0, 8), r"index must lie in \[0, 8\)"),
        (lambda w: w("gru", 2, 3, bias=False).bias(0, 0), "bias=False"),
        (lambda w: w("gru", 3, 3, skip_input=True).matrix(0, 0), "skip_input=True"),
        (lambda w: w("tanh", 2, 3).with_flat(random(20)), r"flat must have shape \(21,\)"),
        (lambda w: w("tanh", 2, 3).with_flat(np.arange(21)), "flat has dtype int64"),
        (lambda w: w.from_state_dict("gru", lstm()), "weight_hh_l0 has 12 rows"),
        (lambda w: w.from_state_dict("lstm", {"rnn.weight_hh_l0": random((4, 1))}), "no prefix"),
        (lambda w: w.from_state_dict("lstm", lstm(bias_ih_l0=None)), r"lacks \['bias_ih_l0'\]"),
        (lambda w: w.from_state_dict("lstm", lstm(other=random(1))), r"not have \['other'\]"),
        (lambda w: w.from_state_dict("lstm", lstm(bias_ih_l0=random(3))), "bias_ih_l0 must have"),
        (lambda w: w.from_state_dict("lstm", lstm(bias_ih_l0=np.ones(12))), "bias_ih_l0 has dtype"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((dnn.ArgumentError, dnn.DTypeError), match=f"^RNNWeights.*{message}"):
        call(dnn.RNNWeights)
