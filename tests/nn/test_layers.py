"""Each layer's values and gradients, against PyTorch's module with the same weights."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest

import anydnn as dnn
from anydnn import nn
from tests import samples
from tests.nn import models
from tests.nn.models import assert_near, assert_same_bits, snapshot
from tests.samples import random

torch = pytest.importorskip("torch")
t = torch.nn
_IMAGE, _STEPS = (3, 4, 6, 5), (5, 3, 4)
_LAST = {"layout": "channels_last"}


def _plain(module, x):
    return module(x)


def _channels_last(module, x):
    return module(x.movedim(-1, 1)).movedim(1, -1)


def _sequence(module, x):
    return module(x)[0]


def _case(name, ours, theirs, shape=_IMAGE, call=_plain):
    return pytest.param(ours, theirs, shape, call, id=name)


_CASES = [
    _case(
        "conv",
        nn.Conv(4, 6, (3, 2), stride=(2, 1), padding=1, dilation=(1, 2), groups=2),
        t.Conv2d(4, 6, (3, 2), (2, 1), 1, (1, 2), 2),
    ),
    _case(
        "conv-1d",
        nn.Conv(3, 2, [3], padding=1, padding_mode="reflect", bias=False, activation="gelu"),
        t.Conv1d(3, 2, 3, padding=1, padding_mode="reflect", bias=False),
        _STEPS,
        lambda module, x: t.functional.gelu(module(x)),
    ),
    _case("conv-last", nn.Conv(5, 2, (2, 3), **_LAST), t.Conv2d(5, 2, (2, 3)), call=_channels_last),
    _case(
        "transposed",
        nn.ConvTranspose(4, 6, (3, 2), stride=2, padding=1, output_padding=1, groups=2),
        t.ConvTranspose2d(4, 6, (3, 2), 2, 1, 1, 2),
    ),
    _case("dense", nn.Dense(5, 7), t.Linear(5, 7)),
    _case("batch", nn.BatchNorm(4, momentum=0.3, eps=0.1), t.BatchNorm2d(4, 0.1, 0.3)),
    _case("batch-flat", nn.BatchNorm(4, affine=False), t.BatchNorm1d(4, affine=False), (6, 4)),
    _case("batch-last", nn.BatchNorm(5, **_LAST), t.BatchNorm2d(5), call=_channels_last),
    _case("layer", nn.LayerNorm((6, 5)), t.LayerNorm((6, 5))),
    _case("group", nn.GroupNorm(4, groups=2), t.GroupNorm(2, 4)),
    _case("rms", nn.RMSNorm((6, 5), eps=0.1), t.RMSNorm((6, 5), 0.1)),
    _case("rms-bare", nn.RMSNorm(5, affine=False), t.RMSNorm(5, elementwise_affine=False)),
    _case("instance", nn.InstanceNorm(4), t.InstanceNorm2d(4)),
    _case(
        "instance-last",
        nn.InstanceNorm(4, eps=0.1, affine=True, activation="tanh", **_LAST),
        t.InstanceNorm1d(4, 0.1, affine=True),
        _STEPS,
        lambda module, x: _channels_last(module, x).tanh(),
    ),
    _case("max", nn.MaxPool(3, stride=2, ceil_mode=True), t.MaxPool2d(3, 2, ceil_mode=True)),
    _case(
        "average",
        nn.AvgPool(2, padding=1, count_padding=False),
        t.AvgPool2d(2, padding=1, count_include_pad=False),
    ),
    _case("global", nn.GlobalAvgPool(keepdims=True), t.AdaptiveAvgPool2d(1)),
    _case("global-last", nn.GlobalAvgPool(**_LAST), t.Identity(), call=lambda _, x: x.mean((1, 2))),
    _case("activation", nn.Activation("leaky_relu", coef=0.2), t.LeakyReLU(0.2)),
    _case("flatten", nn.Flatten(), t.Flatten()),
    _case("unflatten", nn.Unflatten((2, 3), axis=-2), t.Unflatten(2, (2, 3))),
    _case(
        "permute", nn.Permute((0, -1, 1, 2)), t.Identity(), call=lambda _, x: x.permute(0, 3, 1, 2)
    ),
    _case("identity", nn.Identity(), t.Identity()),
    _case("adaptive", nn.AdaptiveAvgPool((4, None)), t.AdaptiveAvgPool2d((4, None))),
    _case("cubic", nn.Upsample(1.7, mode="cubic"), t.Upsample(scale_factor=1.7, mode="bicubic")),
    _case("sized", nn.Upsample(size=(3, 4), mode="area"), t.Upsample((3, 4), mode="area")),
    _case("nearest", nn.Upsample((2, 3)), t.Upsample(scale_factor=(2, 3))),
    _case("linear", nn.Upsample(2, mode="linear"), t.Upsample(scale_factor=2, mode="bilinear")),
    _case("rnn", nn.RNN(4, 3, cell="relu"), t.RNN(4, 3, nonlinearity="relu"), _STEPS, _sequence),
    _case(
        "lstm",
        nn.LSTM(4, 3, projection=2, bidirectional=True, batch_first=True),
        t.LSTM(4, 3, proj_size=2, bidirectional=True, batch_first=True),
        _STEPS,
        _sequence,
    ),
    _case(
        "gru-last",
        nn.GRU(4, 3, layers=2, bias=False, output="last"),
        t.GRU(4, 3, 2, bias=False),
        _STEPS,
        lambda module, x: module(x)[1][-1],
    ),
]


@pytest.mark.parametrize(("layer", "module", "shape", "call"), _CASES)
def test_values_gradients_and_state_are_pytorchs(device, layer, module, shape, call):
    layer, module = copy.deepcopy(layer).to(device), copy.deepcopy(module).double()
    for parameter in module.parameters():
        parameter.data = torch.from_numpy(random(parameter.shape, scale=0.5)).double()
    layer.load_state_dict(module.state_dict())
    x = random(shape)
    given = dnn.to_device(samples.channels_last(x), device)
    y, backward = dnn.vjp(layer, given, training=True)
    inputs = {"x": torch.from_numpy(x).double().requires_grad_(), **dict(module.named_parameters())}
    expected, dy = call(module, inputs["x"]), random(y.shape)
    assert_near(y, expected, 1e-5)
    gradients = backward(dnn.to_device(dy, device))
    slopes = torch.autograd.grad(expected, list(inputs.values()), torch.from_numpy(dy).double())
    assert list(gradients) == list(backward.inputs) == list(inputs)
    for name, slope in zip(inputs, slopes, strict=True):
        assert_near(gradients[name], slope, 1e-5, name)
    assert_near(layer(given), call(module.eval(), inputs["x"]), 1e-5)
    for name, value in module.state_dict().items():
        assert_near(layer.state_dict()[name], value, 1e-5, name)


@pytest.mark.parametrize("form", [samples.row_major, samples.fortran])
def test_moving_axes_keeps_pytorchs_element_order(any_library, form):
    model = nn.Sequential(nn.Permute((0, 2, 3, 1)), nn.Flatten(), nn.Unflatten((4, 30)))
    x, dy = form(random(_IMAGE)), form(random((3, 4, 30)))

    def both(x, dy):
        y, backward = dnn.vjp(model, x)
        return y, backward(dy)["x"]

    run = dnn.capture(both, any_library.put(0 * x), any_library.put(0 * dy))
    for function in (both, run):
        y, dx = map(any_library.get, function(any_library.put(x), any_library.put(dy)))
        assert np.array_equal(y, x.transpose(0, 2, 3, 1).reshape(3, 4, 30))
        assert np.array_equal(dx, dy.reshape(3, 6, 5, 4).transpose(0, 3, 1, 2))


def test_flatten_gives_a_view_and_takes_an_empty_batch():
    x = random(_IMAGE)
    assert np.shares_memory(nn.Flatten()(x), x)
    assert nn.Flatten()(x[:0]).shape == (0, 120)


def test_lengths_reach_a_recurrent_layer_inside_containers(device):
    model = nn.Sequential(nn.Concat(nn.LSTM(4, 3, bidirectional=True, output="last"))).to(device)
    x, lengths = dnn.to_device(random(_STEPS), device), [2, 5, 1]
    y = dnn.to_numpy(model(x, lengths=lengths))
    for item, length in enumerate(lengths):
        assert_near(y[item : item + 1], model(x[:length, item : item + 1]), 1e-5)


def test_dropout_is_for_training_and_has_a_new_mask_each_time(device):
    layer, x = nn.Dropout(0.5, rng=3), dnn.to_device(np.ones(100, np.float32), device)
    assert layer(x) is x
    first, backward = dnn.vjp(layer, x, training=True)
    assert_near(first, dnn.dropout(x, 0.5, rng=3), 0)
    assert not np.array_equal(dnn.to_numpy(layer(x, training=True)), dnn.to_numpy(first))
    assert_near(backward(x)["x"], first, 0)


@pytest.mark.parametrize("shape", [(64,), (64, 3, 5, 2)], ids=str)
def test_drop_path_drops_whole_samples_and_scales_the_rest(device, run, shape):
    layer, twin = nn.DropPath(0.25, rng=3), dnn.Generator(3)
    x, dy = (dnn.to_device(samples.fortran(random(shape)), device) for _ in range(2))
    assert layer(x) is x

    @run
    def both(x, dy):
        y, backward = dnn.vjp(layer, x, training=True)
        return y, backward(dy)["x"]

    for _ in range(3):
        kept = dnn.dropout(np.ones(64), 0.25, rng=twin) > 0
        for found, given in zip(both(x, dy), (x, dy), strict=True):
            assert_near(found, (dnn.to_numpy(given).T * kept / 0.75).T, 1e-6)


def test_drop_path_does_not_round_its_factor_to_16_bits(device):
    x = random((32, 50), ml_dtypes.bfloat16)
    y = nn.DropPath(0.1, rng=0)(dnn.to_device(x, device), training=True)
    factors = dnn.dropout(np.ones((32, 1), np.float32), 0.1, rng=0)
    assert_near(y, (x * factors).astype(x.dtype), 0)


@pytest.mark.parametrize("kind", ["bfloat16", "float32", "float64"])
def test_rms_norm_has_pytorchs_eps_for_each_dtype(kind):
    x = torch.from_numpy(random((3, 5), scale=1e-8 if kind == "float64" else 1e-4))
    x = x.to(getattr(torch, kind))
    assert_near(nn.RMSNorm(5).to(dtype=kind)(x), t.RMSNorm(5, dtype=x.dtype)(x), 0.01)


def test_recurrent_dropout_is_for_training():
    layer, x = nn.GRU(4, 3, layers=2, dropout=0.5, rng=0), random(_STEPS)
    assert np.array_equal(layer(x), nn.GRU(4, 3, layers=2, rng=0)(x))
    assert not np.array_equal(layer(x, training=True), layer(x, training=True))


def test_a_refused_batch_is_not_counted():
    for layer in (nn.BatchNorm(4), nn.BatchNorm(4, momentum=None)):
        with pytest.raises(dnn.ArgumentError, match="more than one value"):
            layer(random((1, 4)), training=True)
        assert layer.num_batches_tracked == 0


def test_a_seed_fixes_the_first_values_and_a_generator_moves_on():
    assert_same_bits(models.resnet(1).state_dict(), models.resnet(1).state_dict())
    assert_same_bits(models.tagger(1).state_dict(), models.tagger(1).state_dict())
    block = models.resnet(1).layer1[0].body
    assert not np.array_equal(block.conv1.weight, block.conv2.weight)
    assert not np.array_equal(nn.Dense(3, 3).weight, nn.Dense(3, 3).weight)


@pytest.mark.parametrize(
    ("layer", "module"),
    [
        (nn.Conv(64, 32, (3, 3), groups=2, rng=0), t.Conv2d(64, 32, 3, groups=2)),
        (nn.ConvTranspose(64, 32, (3, 3), rng=0), t.ConvTranspose2d(64, 32, 3)),
        (nn.Dense(200, 50, rng=0), t.Linear(200, 50)),
        (nn.Embedding(200, 50, rng=0), t.Embedding(200, 50)),
    ],
    ids=["conv", "transposed", "dense", "embedding"],
)
def test_first_values_are_spread_as_pytorchs(layer, module):
    assert layer.weight.std() == pytest.approx(module.weight.std().item(), rel=0.05)


def test_to_casts_all_but_the_norms_and_keeps_the_shapes(device):
    model = models.resnet()
    before = snapshot(model.state_dict())
    assert model.to(device, dtype="bfloat16") is model
    assert isinstance(model.fc.weight, np.ndarray if device == "cpu" else dnn.Array)
    assert model.conv1.weight.dtype == model.fc.bias.dtype == ml_dtypes.bfloat16
    assert model.bn1.weight.dtype == model.bn1.running_var.dtype == np.float32
    assert model.conv1.weight.strides == ((54, 18, 6, 2) if device == "cpu" else (54, 2, 18, 6))
    for name, array in model.to("cpu", dtype=np.float64).state_dict().items():
        assert_near(array, before[name], 2**-8, name)
        assert array.flags.c_contiguous


def test_to_changes_nothing_if_a_value_would_overflow():
    model = nn.Sequential(nn.Dense(2, 2), nn.Dense(2, 2))
    model[1].bias[0] = 1e6
    with pytest.raises(dnn.ArgumentError, match=r"1\.bias has values that are too large"):
        model.to(dtype="float16")
    assert model[0].weight.dtype == np.float32


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_parameters_of_its_own(duplicate):
    model, (x, _) = models.tagger(), models.words()
    other, y = duplicate(model), model(x)
    assert np.array_equal(other(x), y)
    other.parameters()["lstm.bias_ih_l1"][:] = 1
    assert np.array_equal(model(x), y)
    assert not np.array_equal(other(x), y)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Conv(3, 8, 3), r"Conv: kernel must have a size for each .* \(3, 3\)"),
        (lambda: nn.Conv(3, 8, (3, 0)), "Conv: kernel must be at least 1"),
        (lambda: nn.ConvTranspose(3, 8, (3,), groups=2), "groups must divide 3 and 8"),
        (lambda: nn.Dense(3.5, 8), "Dense: in_features must be an integer"),
        (lambda: nn.GroupNorm(6, groups=4), "groups must divide 6"),
        (lambda: nn.Activation("ReLU"), "Activation: kind must be one of"),
        (lambda: nn.Dropout(1.5), "Dropout: p"),
        (lambda: nn.DropPath(-0.1), "DropPath: p must be a probability"),
        (lambda: nn.DropPath(0.5)(np.ones(()), training=True), "an axis of samples"),
        (lambda: nn.RMSNorm(4, affine=False)(random(_IMAGE)), r"RMSNorm: x must end in \(4,\)"),
        (lambda: nn.InstanceNorm(4)(random(_IMAGE)[0]), r"must have shape \(N, 4, \*spatial\)"),
        (lambda: nn.InstanceNorm(4)(random((3, 4))), r"InstanceNorm: .* got \(3, 4\)"),
        (lambda: nn.LSTM(2, 2, output="first"), "LSTM: output must be one of"),
        (lambda: nn.Permute((0, 2, 2)), "each once"),
        (lambda: nn.Unflatten((2, 3))(random((2, 5))), "must have size 6"),
        (lambda: nn.Upsample(2, size=8), "Upsample: pass either factor or size"),
        (lambda: nn.Flatten()([[1.0]]), "Flatten: x must be an array; got list"),
        (lambda: nn.Dense(2, 2).to(dtype="int8"), "dtype must be float16"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(dnn.Error, match=message):
        make()
