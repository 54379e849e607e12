import numpy as np
import pytest

import anydnn as dnn
from anydnn.compat import cupy_cuda_cudnn as constants
from anydnn.compat import cupy_cudnn as cudnn
from tests.compat.oracle import assert_result, tensor, torch
from tests.samples import assert_close, assert_equal, random, values

INPUTS, HIDDEN, LAYERS, BATCH = 3, 4, 2, 3
CELLS = {
    "relu": (constants.CUDNN_RNN_RELU, 1, torch.nn.RNN, {"nonlinearity": "relu"}),
    "tanh": (constants.CUDNN_RNN_TANH, 1, torch.nn.RNN, {}),
    "lstm": (constants.CUDNN_LSTM, 4, torch.nn.LSTM, {}),
    "gru": (constants.CUDNN_GRU, 3, torch.nn.GRU, {}),
}
sequences = torch.nn.utils.rnn


def _flat(module, part=lambda parameter: parameter):
    """All the matrices, and then all the biases."""
    ordered = sorted(module.named_parameters(), key=lambda item: item[0].startswith("bias"))
    return torch.cat([part(parameter).ravel() for _, parameter in ordered]).detach().numpy()


def _module(cell, direction):
    torch.manual_seed(0)
    _, _, kind, keywords = CELLS[cell]
    return kind(INPUTS, HIDDEN, LAYERS, bidirectional=bool(direction), **keywords).double()


@pytest.mark.parametrize(
    ("cell", "direction", "lengths", "suffix", "dtype"),
    [
        ("lstm", 1, [5, 3, 1], "", np.float32),
        ("lstm", 0, [2, 5, 3], "_ex", np.float64),
        ("gru", 1, [3, 1, 5], "_ex", np.float32),
        ("gru", 0, [4, 4, 4], "", np.float32),
        ("tanh", 0, [5, 5, 2], "", np.float64),
        ("relu", 1, [5, 2, 2], "", np.float32),
    ],
)
def test_the_four_passes(xp, cell, direction, lengths, suffix, dtype):
    module, mode, is_lstm = _module(cell, direction), CELLS[cell][0], cell == "lstm"
    hx, cx, dhy, dcy = (random((LAYERS * (1 + direction), BATCH, HIDDEN), dtype) for _ in range(4))
    xs = random((max(lengths), BATCH, INPUTS) if suffix else (sum(lengths), INPUTS), dtype)
    inputs = [tensor(a) for a in (hx, cx, xs)]
    if suffix:
        packed = sequences.pack_padded_sequence(inputs[2], lengths, enforce_sorted=False)
    else:
        lengths = [sum(n > step for n in lengths) for step in range(max(lengths))]
        packed = sequences.PackedSequence(inputs[2], torch.tensor(lengths))
    ys, state = module(packed, tuple(inputs[:2]) if is_lstm else inputs[0])
    ys = sequences.pad_packed_sequence(ys)[0] if suffix else ys.data
    results = (*state, ys) if is_lstm else (state, None, ys)
    dys = random(ys.shape, dtype)
    pairs = zip(results, (dhy, dcy, dys), strict=True)
    sum((y * tensor(dy)).sum() for y, dy in pairs if y is not None).backward()

    def check(actual, expected):
        for a, e in zip(actual, expected, strict=True):
            assert_result(xp, a, np.empty(0) if e is None else e.detach().numpy(), dtype)

    def call(name, *arguments):
        states = cudnn.DropoutStates(None, 0)
        function = getattr(cudnn, f"rnn_{name}{suffix}")
        return function(states, direction, mode, *arguments, np.int32(lengths))

    w = xp.asarray(_flat(module).astype(dtype).reshape(-1, 1, 1))
    hx, cx, xs, dhy, dcy, dys = map(xp.asarray, (hx, cx, xs, dhy, dcy, dys))
    cx, dcy = (cx, dcy) if is_lstm else (None, None)
    check(call("forward_inference", hx, cx, w, xs), results)
    reserve, *trained = call("forward_training", hx, cx, w, xs)
    check(trained, results)
    gradients = call("backward_data", hx, cx, w, xs, trained[2], reserve, dhy, dcy, dys)
    check(gradients, [a.grad for a in inputs])
    expected = _flat(module, lambda parameter: parameter.grad).reshape(w.shape)
    for _ in range(2):
        dw = call("backward_weights", xs, hx, trained[2], w, reserve)
        assert_result(xp, dw, expected, dtype)
        dw[...] = 0


def _arguments(xp=np, **changes):
    arguments = {"states": cudnn.DropoutStates(None, 0), "direction_mode": 0, "cx": None}
    arguments |= {"rnn_mode": constants.CUDNN_GRU, "w": xp.asarray(_flat(_module("gru", 0)))}
    arguments |= {
        "hx": xp.zeros((LAYERS, BATCH, HIDDEN)),
        "xs": xp.asarray(random((5, INPUTS), float)),
    }
    return arguments | {"lengths": [3, 2]} | changes


def test_an_lstm_without_cx_starts_from_zero_and_returns_none_of_it(xp):
    w = xp.asarray(_flat(_module("lstm", 0)))
    arguments = _arguments(xp, rnn_mode=constants.CUDNN_LSTM, w=w)
    reserve, hy, cy, ys = cudnn.rnn_forward_training(**arguments)
    assert_close(ys, values(cudnn.rnn_forward_inference(**arguments | {"cx": arguments["hx"]})[2]))
    gradients = {"dhy": hy, "dcy": None, "dys": ys}
    _, dcx, _ = cudnn.rnn_backward_data(**arguments, ys=ys, reserve_space=reserve, **gradients)
    assert cy.shape == dcx.shape == (0,)
    assert_close(ys, values(cudnn.rnn_forward_inference(**arguments | {"cx": cy})[2]))


def test_only_training_drops_between_the_layers(xp):
    arguments = _arguments(xp)
    plain = values(cudnn.rnn_forward_training(**arguments)[1])
    arguments["states"].set_dropout_ratio(0.5)
    assert_close(cudnn.rnn_forward_inference(**arguments)[0], plain)
    first, second = (values(cudnn.rnn_forward_training(**arguments)[1]) for _ in range(2))
    assert_close(first[0], plain[0])
    assert min(abs(first[1] - other[1]).max() for other in (plain, second)) > 1e-3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lengths": [2, 3]}, "size of the batch at each step, so it must not rise"),
        ({"lengths": [4, 1]}, "nor pass the 3 of hx"),
        ({"lengths": [3, 3]}, "xs must have shape .* with 6 rows"),
        ({"lengths": None}, "lengths must be a sequence of integers"),
        ({"xs": np.ones((2, BATCH, INPUTS))}, r"xs must have shape \(sum\(lengths\), features\);"),
        ({"w": np.ones(7)}, "w must have 228 values"),
        ({"hx": np.ones((3, 4))}, "hx must have shape"),
        ({"rnn_mode": 4}, "rnn_mode must be one of CUDNN_RNN_RELU"),
        ({"states": None}, "states must be a DropoutStates"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(dnn.Error, match=message):
        cudnn.rnn_forward_training(**_arguments(**change))


def test_the_weights_gradient_needs_the_data_pass_first():
    arguments = _arguments()
    reserve, _, _, ys = cudnn.rnn_forward_training(**arguments)
    del arguments["cx"]
    with pytest.raises(ValueError, match="rnn_backward_data must run first"):
        cudnn.rnn_backward_weights(**arguments, ys=ys, reserve_space=reserve)


def _described(xp, cell, dtype, dropout=None, input_mode=constants.CUDNN_LINEAR_INPUT):
    """The leading arguments of the two functions that find a gate, and weights that are NaN."""
    code, inputs = cudnn.get_data_type(dtype), HIDDEN if input_mode else INPUTS
    desc = cudnn.create_rnn_descriptor(HIDDEN, LAYERS, dropout, input_mode, 1, CELLS[cell][0], code)
    x_desc = cudnn.create_tensor_nd_descriptor(xp.empty((BATCH, inputs, 1), dtype))
    size = constants.getRNNParamsSize(0, desc.value, x_desc.value, code)
    w = xp.full((size // np.dtype(dtype).itemsize, 1, 1), np.nan, dtype)
    return desc, x_desc, cudnn.create_filter_descriptor(w), w


@pytest.mark.parametrize("cell", ["tanh", "lstm", "gru"])
def test_writing_every_gate_gives_the_packed_weights(cudnn_library, xp, cell, dtype):
    module, gates = _module(cell, 1), CELLS[cell][1]
    desc, *rest = _described(xp, cell, dtype)
    for name, parameter in module.named_parameters():
        kind, side, layer, *reverse = name.split("_")
        find = getattr(cudnn, f"get_rnn_lin_layer_{kind.replace('weight', 'matrix')}_params")
        for gate, part in enumerate(parameter.detach().numpy().reshape(gates, -1, 1, 1)):
            sweep, index = 2 * int(layer[1]) + len(reverse), gate + gates * (side == "hh")
            find(None, desc, sweep, *rest, index)[...] = xp.asarray(part.astype(dtype))
    assert_equal(rest[-1].ravel(), _flat(module).astype(dtype))
    with pytest.raises(ValueError, match=rf"lin_layer_id must lie in \[0, {2 * gates}\)"):
        find(None, desc, 0, *rest, 2 * gates)


@pytest.mark.parametrize("input_mode", [constants.CUDNN_LINEAR_INPUT, constants.CUDNN_SKIP_INPUT])
def test_the_gates_lie_where_cudnn_says(cupy, dtype, input_mode):
    handle, dropout = cudnn.get_handle(), cudnn.DropoutStates(None, 0)._desc
    desc, *rest = _described(cupy, "gru", dtype, dropout, input_mode)
    w, unread = rest[-1], [dnn.cudnn.TensorDescriptor.empty() for _ in range(2)]
    assert dnn.cudnn.call("cudnnGetRNNWeightSpaceSize", handle, desc.value) == w.nbytes
    for layer, index in np.ndindex(2 * LAYERS, 6):
        theirs = dnn.cudnn.call(
            "cudnnGetRNNWeightParams",
            handle,
            desc.value,
            layer,
            w.nbytes,
            w.data.ptr,
            index,
            *unread,
        )
        finds = cudnn.get_rnn_lin_layer_matrix_params, cudnn.get_rnn_lin_layer_bias_params
        views = [find(handle, desc, layer, *rest, index) for find in finds]
        assert tuple(view.data.ptr if view.size else None for view in views) == theirs
