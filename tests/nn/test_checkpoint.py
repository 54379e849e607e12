import json
import os
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import anydnn as dnn
from anydnn import nn
from tests.nn import models
from tests.nn.models import assert_near, assert_same_bits, snapshot, trainer
from tests.samples import random

FORMAT_1 = Path(__file__).parents[1] / "data" / "checkpoint-format-1.safetensors"
"""Written once, by `_small` after `_STEPS` steps. It is never to be written again."""
_STEPS = 3
_FILTERS = [
    0.021728515625,
    0.38671875,
    0.6484375,
    -0.09619140625,
    0.1396484375,
    -0.07080078125,
    0.56640625,
    -0.2470703125,
]


def _small(device, dtype="bfloat16"):
    model = nn.Sequential(
        conv=nn.Conv(2, 2, (1, 2)),
        norm=nn.BatchNorm(2),
        drop=nn.Dropout(0.25, rng=7),
        flatten=nn.Flatten(axis=2),
        gru=nn.GRU(2, 2, batch_first=True, output="last"),
    ).to(device, dtype=dtype)
    return model, nn.Adam(model, lr=0.125)


def _stored(path):
    with safetensors.safe_open(path, "numpy") as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in sorted(names)}, file.metadata()


def _with_shape(shape):
    header = json.dumps({"a": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}).encode()
    return len(header).to_bytes(8, "little") + header


def _trained(device, dtype="float32"):
    model, batch = models.resnet(dropout=0.5).to(device, dtype=dtype), models.images(dtype)
    optimizer = nn.SGD(model, 0.1, momentum=0.9)
    trainer(model, optimizer, device, batch, captured=False)(batch)
    return model, optimizer


def test_format_1_is_read_and_written_as_ever(device, tmp_path):
    model, optimizer = _small(device)
    optimizer.lr = 1
    nn.load(str(FORMAT_1), model, optimizer)
    assert dnn.to_numpy(model.conv.weight).ravel().tolist() == _FILTERS
    assert model.norm.num_batches_tracked == _STEPS
    assert model.drop.rng.state.tolist() == [7, _STEPS]
    assert repr(optimizer) == f"<Adam with lr=0.125 after {_STEPS} steps>"
    nn.save(tmp_path / "again", model, optimizer)
    (tensors, metadata), (expected, expected_metadata) = map(
        _stored, (tmp_path / "again", FORMAT_1)
    )
    assert_same_bits(tensors, expected)
    assert metadata == expected_metadata


def test_training_goes_on_in_another_dtype_from_the_master_weights(device, tmp_path):
    master = _stored(FORMAT_1)[0]["optimizer/master/conv.weight"]
    wide, narrow = _small(device, "float32"), _small(device)
    nn.load(FORMAT_1, *wide)
    assert_near(wide[0].conv.weight, master, 0)
    nn.save(tmp_path / "wide", *wide)
    nn.load(tmp_path / "wide", *narrow)
    nn.save(tmp_path / "narrow", *narrow)
    assert_same_bits(_stored(tmp_path / "narrow")[0], _stored(FORMAT_1)[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_checkpoint_from_any_device_opens_on_the_cpu(device, dtype, tmp_path):
    model, optimizer = _trained(device, dtype)
    nn.save(tmp_path / "model", model, optimizer)
    other = models.resnet(seed=1).to(dtype=dtype)
    other.drop = nn.Identity()
    nn.load(tmp_path / "model", other)
    assert_same_bits(other.state_dict(), model.state_dict())


def test_weights_that_pytorch_saved_load_by_their_names(device, tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_file

    twin, (x, _) = models.torch_resnet(), models.images()
    twin(torch.from_numpy(x))
    save_file(twin.bfloat16().state_dict(), tmp_path / "plain", {"format": "pt"})
    model = models.resnet().to(device)
    nn.load(tmp_path / "plain", model)
    assert_near(model(dnn.to_device(x, device)), twin.float().eval()(torch.from_numpy(x)), 1e-5)
    assert model.bn1.num_batches_tracked == 1
    assert model.load_state_dict(dict(twin.named_parameters()), strict=False)[1] == []


def test_load_state_dict_writes_in_place_from_any_library(any_library, device):
    model, source = models.resnet().to(device), models.resnet(seed=1).state_dict()
    arrays = model.state_dict()
    tensors = {name: any_library.put(array) for name, array in source.items() if array.ndim}
    assert model.load_state_dict(tensors) == ([], [])
    assert_same_bits(arrays, source)


def test_load_state_dict_may_exchange_the_models_own_arrays():
    model = nn.LayerNorm(2)
    model.load_state_dict({"weight": model.bias, "bias": model.weight})
    assert (model.weight.tolist(), model.bias.tolist()) == ([0, 0], [1, 1])


def test_a_loose_load_says_what_it_left_out():
    model = nn.Dense(2, 3)
    assert model.load_state_dict({"bias": np.ones(3), "b": 0}, strict=False) == (["weight"], ["b"])
    assert model.bias.tolist() == [1, 1, 1]


def test_a_failed_load_names_every_fault_and_changes_nothing(device):
    model = models.resnet().to(device, dtype="float16")
    before, good = snapshot(model.state_dict()), models.resnet(seed=1).state_dict()
    bad = good | {"head": random(2), "fc.bias": random(6), "bn1.bias": np.arange(8), "fc.weight": 1}
    del bad["bn1.weight"], bad["bn1.running_var"]
    with pytest.raises(dnn.ArgumentError) as error:
        model.load_state_dict(bad)
    assert str(error.value).split("\n  ")[1:] == [
        "missing: bn1.weight, bn1.running_var",
        "unexpected: head",
        "bn1.bias must hold floating-point numbers; got int64",
        "fc.weight must be an array; got int",
        "fc.bias must have shape (5,); got (6,)",
    ]
    with pytest.raises(dnn.ArgumentError, match=r"fc\.bias has values that are too large"):
        model.load_state_dict(good | {"fc.bias": np.full(5, 1e9)})
    assert_same_bits(model.state_dict(), before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda model: nn.Adam(model), "holds the state of SGD, not of Adam"),
        (lambda model: nn.SGD(model, 1), "unexpected: optimizer/momentum_buffer/bn1.bias"),
    ],
)
def test_another_optimizers_state_is_refused_with_nothing_changed(make, message, tmp_path):
    nn.save(tmp_path / "model", *_trained("cpu"))
    model = models.resnet(seed=1)
    before, generator = snapshot(model.state_dict()), model.drop.rng.state
    with pytest.raises(dnn.ArgumentError, match=message):
        nn.load(tmp_path / "model", model, make(model))
    assert_same_bits(model.state_dict(), before)
    assert np.array_equal(model.drop.rng.state, generator)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[:-5], "not a safetensors file, or it is damaged"),
        (lambda content: content[:40], "not a safetensors file, or it is damaged"),
        (lambda content: b"", "not a safetensors file"),
        (lambda content: b"<html>Not found</html>", "not a safetensors file"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "do not match its checksum"),
        (lambda content: content.replace(b'format":"1', b'format":"2'), "format 2.*upgrade"),
        (lambda content: _with_shape([0, 2**63]), "not a safetensors file, or it is damaged"),
        (lambda content: _with_shape([0] * 70), "not a safetensors file, or it is damaged"),
        (lambda content: pickle.dumps({"conv.weight": random(2)}), "it is a pickle"),
        (lambda content: b"PK\x03\x04" + bytes(100), "it is a pickle or a zip archive"),
        (lambda content: safetensors.numpy.save({"a": random(2)}), "(?s)missing.*unexpected: a"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(spoil, message, tmp_path):
    (tmp_path / "file").write_bytes(spoil(FORMAT_1.read_bytes()))
    with pytest.raises(dnn.ArgumentError, match=message) as error:
        nn.load(tmp_path / "file", _small("cpu")[0])
    assert str(error.value).startswith(f"load: {tmp_path / 'file'}: ")


def test_a_flipped_bit_anywhere_is_refused_or_harmless(tmp_path):
    content, (model, optimizer) = FORMAT_1.read_bytes(), _small("cpu")
    nn.load(FORMAT_1, model, optimizer)
    state = model.state_dict() | optimizer._arrays()
    before, refused = snapshot(state), 0
    for bit in np.random.default_rng(0).integers(0, 8 * len(content), 300):
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        (tmp_path / "file").write_bytes(damaged)
        try:
            nn.load(tmp_path / "file", model, optimizer)
        except dnn.Error:
            refused += 1
        assert_same_bits(state, before)
    assert refused > 290


def test_a_path_that_is_not_there_is_named(tmp_path):
    for function in (nn.save, nn.load):
        with pytest.raises(FileNotFoundError, match=r"absent.{1,2}model"):
            function(tmp_path / "absent" / "model", nn.Dense(2, 3))


def test_a_save_that_fails_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    nn.save(tmp_path / "model", nn.Dense(2, 3))
    content = (tmp_path / "model").read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        nn.save(tmp_path / "model", nn.Dense(2, 3))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]
