import itertools

import numpy as np
import pytest

import anydnn as dnn
from anydnn.arrays import dtypes
from anydnn.cuda.device import Device
from tests import samples
from tests.samples import assert_close, assert_equal, on, random, values

torch = pytest.importorskip("torch")

CELLS = ("relu", "tanh", "lstm", "gru")


def module_of(weights):
    """PyTorch's module with these weights, in float64. Skipping the input is an identity matrix."""
    tensors = {name: torch.tensor(values(a)) for name, a in weights.state_dict().items()}
    sizes = (weights.input_size, weights.hidden_size, weights.layers)
    keywords = {"bidirectional": weights.bidirectional, "bias": "bias_hh_l0" in tensors}
    if weights.cell == "lstm":
        module = torch.nn.LSTM(*sizes, proj_size=weights.projection, **keywords)
    elif weights.cell == "gru":
        module = torch.nn.GRU(*sizes, **keywords)
    else:
        module = torch.nn.RNN(*sizes, nonlinearity=weights.cell, **keywords)
    gates = len(tensors["weight_hh_l0"]) // weights.hidden_size
    identity = torch.eye(weights.hidden_size).repeat(gates, 1)
    module.double().load_state_dict({n: tensors.get(n, identity) for n in module.state_dict()})
    return module


def reference(weights, x, h0, c0, lengths):
    """PyTorch on each sequence by itself, which needs no packing and allows a length of 0."""
    module, is_lstm = module_of(weights), weights.cell == "lstm"
    results = []
    for b, n in enumerate(lengths):
        state = (h0[:, b], c0[:, b]) if is_lstm else h0[:, b]
        y = torch.zeros(0, h0.shape[2] * (1 + weights.bidirectional), dtype=torch.float64)
        if n:
            y, state = module(x[:n, b], state)
        results.append(
            [torch.nn.functional.pad(y, (0, 0, 0, len(x) - n)), *(state if is_lstm else [state])]
        )
    return module, [torch.stack(parts, 1) for parts in zip(*results, strict=True)]


def compare(
    device,
    cell="lstm",
    dtype=np.float32,
    steps=5,
    batch=3,
    sizes=(6, 8),
    states=("h0", "c0"),
    lengths=None,
    place_lengths=list,
    batch_first=False,
    form=samples.row_major,
    wrt=None,
    precision=None,
    **network,
):
    """Inference, training and two backward passes against PyTorch. Padding holds NaN."""
    weights = dnn.RNNWeights(cell, *sizes, dtype=dtype, rng=1, **network)
    sweeps = weights.layers * (1 + weights.bidirectional)
    arrays = {"x": random((steps, batch, sizes[0]), dtype)}
    arrays["h0"] = random((sweeps, batch, weights.projection or sizes[1]), dtype)
    arrays["c0"] = random((sweeps, batch, sizes[1]), dtype)
    given = ["x", *(name for name in states if name == "h0" or cell == "lstm")]
    padding = np.arange(steps)[:, None] >= np.array(lengths or [steps] * batch)
    arrays["x"][padding] = np.nan
    leaves = {
        n: torch.tensor(values(a) * (n in given), requires_grad=True) for n, a in arrays.items()
    }
    module, expected = reference(weights, *leaves.values(), lengths or [steps] * batch)
    dys = [random(y.shape, dtype) for y in expected]
    leaves |= dict(module.named_parameters())
    loss = sum((y * torch.tensor(values(dy))).sum() for y, dy in zip(expected, dys, strict=True))
    slopes = torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True)
    slopes = dict(zip(leaves, slopes, strict=True))
    dys[0][padding] = np.nan

    def turned(a):
        return a.swapaxes(0, 1) if batch_first else a

    arrays["x"], dys[0], expected[0] = turned(arrays["x"]), turned(dys[0]), turned(expected[0])
    slopes["x"] = turned(slopes["x"])
    arguments = {name: on(device, form(arrays[name])) for name in given}
    arguments["weights"] = weights.with_flat(on(device, form(weights.flat)))
    arguments |= {"lengths": lengths and place_lengths(lengths), "batch_first": batch_first}
    trained, backward = dnn.vjp(dnn.rnn, wrt=wrt, **arguments)
    for results in dnn.rnn(**arguments), trained:
        assert (results[2] is None) == (cell != "lstm")
        for name, result, y in zip("yhc", results, expected, strict=False):
            assert dnn.to_numpy(result).dtype == dtype
            assert_close(result, y.detach(), dtype=precision, name=name)
    for _ in range(2):
        gradients = backward((*(on(device, form(dy)) for dy in dys), None)[:3])
        assert gradients.keys() == set(wrt or [*given, "weights"])
        if dw := gradients.pop("weights", None):
            scale = np.abs(values(dw.flat)).max()
            for name, part in dw.state_dict().items():
                assert_close(part, slopes[name], dtype=precision, least_scale=scale, name=name)
        for name, gradient in gradients.items():
            assert_close(gradient, slopes[name], dtype=precision, name=f"d{name}")


@pytest.mark.parametrize("cell", CELLS)
def test_every_cell_and_dtype_matches_pytorch(anywhere, cell, dtype):
    compare(anywhere, cell, dtype, layers=2, bidirectional=True)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias": False, "layers": 3},
        {"skip_input": True, "sizes": (8, 8), "layers": 2},
        {"skip_input": True, "sizes": (8, 8), "bidirectional": True, "batch_first": True},
        {"lengths": [2, 5, 0], "layers": 2, "bidirectional": True},
        {"lengths": [0, 3, 1], "batch_first": True, "states": ()},
        {"lengths": [0, 0, 0], "bidirectional": True},
        {"lengths": [5, 5, 5], "states": ("h0",)},
        {"lengths": [4, 0, 2], "skip_input": True, "sizes": (8, 8)},
    ],
    ids=str,
)
def test_options_match_pytorch(anywhere, cell, options):
    compare(anywhere, cell, **options)


def test_bfloat16_on_a_gpu_without_tensor_cores_for_it(gpu, monkeypatch):
    monkeypatch.setattr(Device, "multiplies_bfloat16", False)
    for family in None, "cudnn":
        with dnn.options(engine=family):
            compare(gpu, dtype=dtypes.BFLOAT16, steps=4, lengths=[4, 0, 2], batch_first=True)


@pytest.mark.parametrize("lengths", [None, [0, 5, 2]])
def test_projection_matches_pytorch(anywhere, dtype, lengths):
    compare(anywhere, dtype=dtype, projection=3, layers=2, bidirectional=True, lengths=lengths)


@pytest.mark.parametrize("sizes", [(1, 1), (5, 7), (33, 70), (16, 264)])
def test_odd_sizes(anywhere, sizes):
    compare(anywhere, sizes=sizes, steps=3, batch=2, states=("c0",))
    compare(anywhere, "gru", sizes=sizes, steps=1, batch=1)


@pytest.mark.parametrize("form", samples.FORMS[1:])
def test_any_strides(anywhere, form):
    compare(anywhere, form=form, bidirectional=True, projection=4)


@pytest.mark.parametrize("name", ["x", "weights", "h0", "c0"])
def test_one_gradient_alone(anywhere, name):
    compare(anywhere, wrt=[name], layers=2, projection=4, lengths=[1, 0, 5])


@pytest.mark.parametrize("kind", [np.int64, np.int32, np.uint8])
def test_lengths_may_be_arrays_on_the_host_or_the_device(device, kind):
    for place in (
        lambda lengths: np.array(lengths, kind),
        lambda lengths: torch.from_numpy(np.array(lengths, kind)),
        lambda lengths: on(device, samples.sliced(np.array(lengths, kind))),
    ):
        compare(device, lengths=[3, 0, 5], place_lengths=place, bidirectional=True)


def test_no_workspace_is_needed(device):
    with dnn.options(workspace_limit=0):
        compare(device, layers=2, lengths=[5, 1, 2])


def test_gradients_blend_into_given_arrays(anywhere):
    weights = dnn.RNNWeights("gru", 4, 8, layers=2, bidirectional=True, rng=0, device=anywhere)
    x, h0, dy = on(anywhere, random((5, 3, 4)), random((4, 3, 8)), random((5, 3, 16)))
    _, backward = dnn.vjp(dnn.rnn, x, weights, h0)
    plain = backward((dy, None, None))
    plain["weights"] = plain["weights"].flat
    old = {name: random(a.shape) for name, a in plain.items()}
    new = {name: on(anywhere, samples.sliced(a)) for name, a in old.items()}
    out = new | {"weights": weights.with_flat(new["weights"])}
    assert backward((dy, None, None), out=out, alpha=2, beta=-1)["weights"] is out["weights"]
    for name, gradient in plain.items():
        assert_close(new[name], 2 * values(gradient) - old[name], name=name)


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (2, 0)])
def test_nothing_to_run_passes_the_states_on(anywhere, steps, batch):
    weights = dnn.RNNWeights("lstm", 3, 4, layers=2, bidirectional=True, device=anywhere)
    x, h0, dh = on(
        anywhere, random((steps, batch, 3)), random((4, batch, 4)), random((4, batch, 4))
    )
    (y, h, c), backward = dnn.vjp(dnn.rnn, x, weights, h0, dropout=0.5)
    gradients = backward((None, dh, None))
    assert y.shape == (steps, batch, 8)
    assert_equal(h, values(h0))
    assert_equal(c, np.zeros(c.shape))
    assert_equal(gradients["h0"], values(dh))
    assert_equal(gradients["weights"].flat, np.zeros(weights.flat.shape))


def test_padding_does_not_leak(anywhere):
    weights = dnn.RNNWeights("tanh", 1, 1, bidirectional=True)
    weights.flat[:] = [1, 1, 1, 1, 0, 0, 0, 0]
    x = np.where(np.arange(3)[:, None] < [1, 3, 0], 1, 999).astype(np.float32)[..., None]
    h0 = np.array([[[0], [0], [7]]] * 2, np.float32)
    y, h, _ = dnn.rnn(on(anywhere, x), weights.to(anywhere), on(anywhere, h0), lengths=[1, 3, 0])
    run = [0.761594, 0.942681, 0.959746]
    assert_close(y[:, 1], np.transpose([run, run[::-1]]))
    assert_close(y[:, 0], [[run[0]] * 2, [0, 0], [0, 0]])
    assert_equal(y[:, 2], np.zeros((3, 2)))
    assert_close(h[..., 0], [[run[0], run[2], 7]] * 2)


def test_float32_is_not_rounded_to_tf32(anywhere):
    weights = dnn.RNNWeights("relu", 64, 64, bias=False)
    weights.matrix(0, 0)[...] = weights.matrix(0, 1)[...] = np.eye(64)
    y, _, _ = dnn.rnn(on(anywhere, np.full((2, 64, 64), 2049, np.float32)), weights.to(anywhere))
    assert_equal(y, np.broadcast_to([[[2049]], [[4098]]], y.shape))


@pytest.mark.parametrize("cell", CELLS)
def test_nan_stays_in_its_sequence(anywhere, cell):
    x = random((3, 2, 4))
    x[1, 0, 0] = np.nan
    y, _, _ = dnn.rnn(on(anywhere, x), dnn.RNNWeights(cell, 4, 8, device=anywhere))
    assert np.isnan(values(y)).mean(2).tolist() == [[0, 0], [1, 0], [1, 0]]


@pytest.mark.parametrize(("steps", "batch"), [(65_536, 1), (2, 70_000)])
def test_over_65535_steps_or_sequences(gpu, steps, batch):
    weights, x = dnn.RNNWeights("lstm", 2, 4, rng=0), random((steps, batch, 2))
    (y, _, _), backward = dnn.vjp(dnn.rnn, on(gpu, x), weights.to(gpu))
    leaf = torch.tensor(x, requires_grad=True)
    expected, _ = module_of(weights).float()(leaf)
    expected.backward(expected.detach())
    assert_close(y, expected.detach())
    assert_close(backward((y, None, None))["x"], leaf.grad)


def test_a_bad_length_on_the_gpu_spoils_only_its_sequence(gpu):
    weights, x = dnn.RNNWeights("lstm", 4, 8, device=gpu), on(gpu, random((3, 3, 4)))
    results, backward = dnn.vjp(dnn.rnn, x, weights, lengths=on(gpu, np.array([-1, 2, 2**32 + 1])))
    for result in (*results, backward((on(gpu, random((3, 3, 8))), None, None))["x"]):
        assert np.isnan(values(result)).mean((0, 2)).tolist() == [1, 0, 1]


def passing_on(layers, size, device):
    """Each layer's output is its input, if that is not negative."""
    weights = dnn.RNNWeights("relu", size, size, layers=layers, bias=False)
    for layer in range(layers):
        weights.matrix(layer, 0)[...], weights.matrix(layer, 1)[...] = np.eye(size), 0
    return weights.to(device)


def test_dropout_has_a_mask_of_its_own_between_each_two_layers(anywhere):
    x = on(anywhere, np.ones((20, 16, 32), np.float32))
    (y, h, _), backward = dnn.vjp(dnn.rnn, x, passing_on(3, 32, anywhere), dropout=0.5, rng=3)
    assert set(values(y).ravel()) == {0, 4}
    assert (values(y) > 0).mean() == pytest.approx(0.25, abs=0.02)
    assert_equal(h[0], np.ones((16, 32)))
    assert_equal(backward((x, None, None))["x"], values(y))
    assert_equal(dnn.rnn(x, passing_on(1, 32, anywhere), dropout=0.5)[0], values(x))


def test_dropout_repeats_for_a_seed_and_advances_with_a_generator(anywhere):
    x, weights = on(anywhere, np.ones((4, 4, 8), np.float32)), passing_on(2, 8, anywhere)

    def mask(rng):
        return values(dnn.rnn(x, weights, dropout=0.5, rng=rng)[0]).tobytes()

    generator = dnn.Generator(5)
    assert mask(5) == mask(5) == mask(generator)
    assert len({mask(rng) for rng in (5, 6, generator, generator, None, None)}) == 6
    step = dnn.capture(lambda x: dnn.rnn(x, weights, dropout=0.5, rng=generator)[0], x)
    twin = dnn.Generator(0)
    twin.state = generator.state
    assert [values(step(x)).tobytes() for _ in range(3)] == [mask(twin) for _ in range(3)]


@pytest.mark.parametrize("lengths", [None, [4, 0, 2]])
def test_gradients_under_dropout_are_the_slopes_of_the_result(anywhere, lengths):
    weights = dnn.RNNWeights("lstm", 3, 6, layers=3, bidirectional=True, projection=2, dtype=float)
    point = [random(shape, np.float64) for shape in ((4, 3, 3), weights.flat.shape, (6, 3, 2))]
    toward, dy = [random(a.shape, np.float64) for a in point], random((4, 3, 4), np.float64)

    def run(distance):
        x, flat, h0 = on(anywhere, *(a + distance * d for a, d in zip(point, toward, strict=True)))
        return dnn.vjp(dnn.rnn, x, weights.with_flat(flat), h0, lengths=lengths, dropout=0.3, rng=1)

    dx, dw, dh0 = run(0)[1]((on(anywhere, dy), None, None)).values()
    slope = sum((values(g) * d).sum() for g, d in zip((dx, dw.flat, dh0), toward, strict=True))
    ahead, behind = ((values(run(distance)[0][0]) * dy).sum() for distance in (1e-6, -1e-6))
    assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-6)


def test_deterministic_training_repeats_its_bits(anywhere):
    weights = dnn.RNNWeights("lstm", 32, 32, layers=2, device=anywhere)
    x, found = on(anywhere, random((6, 8, 32))), set()
    with dnn.options(deterministic=True):
        for _ in range(5):
            (y, _, _), backward = dnn.vjp(dnn.rnn, x, weights, dropout=0.2, rng=1)
            found.add(values(backward((y, None, None))["weights"].flat).tobytes())
    assert len(found) == 1


def test_one_plan_serves_all_lengths(device):
    weights, x = dnn.RNNWeights("gru", 4, 8, device=device), on(device, random((3, 2, 4)))
    run = dnn.plan(dnn.rnn, x, weights, lengths=[3, 3])
    whole, plans = values(run(x, weights)[0]), dnn.cache.info().size
    for lengths in itertools.product(range(4), repeat=2):
        expected = whole * (np.arange(3)[:, None] < lengths)[..., None]
        assert_close(run(x, weights, lengths=lengths)[0], expected)
        assert_close(dnn.rnn(x, weights, lengths=lengths)[0], expected)
    assert dnn.cache.info().size == plans


@pytest.mark.parametrize("where", ["nowhere", "host", "device"])
def test_a_captured_training_step_follows_its_arguments(device, where):
    weights = dnn.RNNWeights("lstm", 4, 8, layers=2, device=device)

    def step(x, lengths):
        lengths = {"nowhere": None, "host": [2, 0, 5], "device": lengths}[where]
        (y, h, _), backward = dnn.vjp(dnn.rnn, x, weights, lengths=lengths)
        return y, h, backward((y, h, None))["weights"].flat

    captured = dnn.capture(step, *on(device, random((5, 3, 4)), np.array([1, 1, 1])))
    for lengths in [5, 0, 3], [2, 4, 1]:
        arguments = on(device, random((5, 3, 4)), np.array(lengths))
        dnn.rnn(arguments[0], weights, lengths=lengths)
        for result, expected in zip(captured(*arguments), step(*arguments), strict=True):
            assert_close(result, values(expected))


def test_results_belong_to_the_library_of_x(any_library):
    weights, x = dnn.RNNWeights("lstm", 4, 8), random((3, 2, 4))
    theirs, flat = any_library.put(x), any_library.put(weights.flat)
    (y, _, c), backward = dnn.vjp(dnn.rnn, theirs, weights.with_flat(flat), batch_first=True)
    assert type(backward((y, None, c))["weights"].flat) is type(y) is type(dnn.softmax(theirs))
    assert_close(y, dnn.rnn(x, weights, batch_first=True)[0])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": random((3, 2, 5))}, dnn.ArgumentError, r"x must have shape \(steps, batch, 4\)"),
        ({"x": random((3, 4))}, dnn.ArgumentError, "x must have shape"),
        ({"x": random((3, 2, 4), np.float64)}, dnn.DTypeError, "weights has dtype float32"),
        ({"weights": random(9)}, dnn.DTypeError, "weights must be an anydnn.RNNWeights"),
        ({"h0": random((2, 8))}, dnn.ArgumentError, r"h0 must have shape \(1, 2, 8\)"),
        ({"c0": random((1, 3, 8))}, dnn.ArgumentError, r"c0 must have shape \(1, 2, 8\)"),
        ({"cell": "gru", "c0": random((1, 2, 8))}, dnn.ArgumentError, "c0 is for an LSTM"),
        ({"lengths": [1, 4]}, dnn.ArgumentError, "lengths must lie in .* 3 steps; got 4"),
        ({"lengths": [-1, 1]}, dnn.ArgumentError, "lengths must lie in"),
        ({"lengths": [1]}, dnn.ArgumentError, r"lengths must have shape \(2,\)"),
        ({"lengths": [1.5, 2]}, dnn.DTypeError, "lengths has dtype float64"),
        ({"lengths": 3}, dnn.DTypeError, "lengths"),
        ({"dropout": 1.5}, dnn.ArgumentError, "dropout must be a probability"),
        ({"rng": "seed"}, dnn.ArgumentError, "rng must be"),
        ({"batch_first": "yes"}, dnn.ArgumentError, "batch_first must be True or False"),
    ],
)
def test_bad_arguments_are_named(device, changes, error, message):
    arguments = {"x": random((3, 2, 4))} | changes
    weights = dnn.RNNWeights(arguments.pop("cell", "lstm"), 4, 8, device=device)
    placed = {n: on(device, a) for n, a in arguments.items() if isinstance(a, np.ndarray)}
    with pytest.raises(error, match=f"^rnn: {message}"):
        dnn.rnn(**{"weights": weights} | arguments | placed)
