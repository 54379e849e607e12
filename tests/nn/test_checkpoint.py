import copy
import json
import os
import pickle
import subprocess
import sys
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
FORMAT_1_TIED = FORMAT_1.with_stem("checkpoint-format-1-tied")
"""Likewise, by `_tied`, with no ``anydnn.trains`` for its optimizer over a part."""
posix = pytest.mark.skipif(os.name != "posix", reason="needs pipes, links and owners")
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


def _tied(device):
    rng = dnn.Generator(5)
    head = nn.Sequential(
        nn.Dense(2, 2), nn.Dropout(0.25, rng=rng), nn.Dense(2, 2), nn.Dropout(0.25, rng=rng)
    )
    head[2].weight = head[0].weight
    model = nn.Sequential(norm=nn.BatchNorm(2), head=head).to(device, dtype="float16")
    return model, nn.SGD(head, lr=0.125, momentum=0.5)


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


def test_format_1_loads_whole_with_ties_and_an_optimizer_over_a_part(device, tmp_path):
    model, optimizer = _tied(device)
    nn.load(FORMAT_1_TIED, model, optimizer)
    assert model.head[1].rng.state.tolist() == [5, 2 * _STEPS]
    nn.save(tmp_path / "again", model, optimizer)
    assert_same_bits(_stored(tmp_path / "again")[0], _stored(FORMAT_1_TIED)[0])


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
        (lambda content: content.replace(b'format":"1', b'format":"3'), "format 3.*upgrade"),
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
    state = model.state_dict() | optimizer._state | {"lr": optimizer._lr}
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


def _killed_in_a_save(path):
    code = f"""
import os
from anydnn import nn
os.fsync = lambda descriptor: os.kill(os.getpid(), 9)
nn.save({str(path)!r}, nn.Dense(2, 3))
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode


def test_what_a_killed_save_leaves_goes_with_the_next_one(tmp_path):
    (tmp_path / ".notes.partial").write_text("not ours")
    for step in range(2):
        _killed_in_a_save(tmp_path / f"step-{step}")
        assert len(os.listdir(tmp_path)) == 2
    nn.save(tmp_path / "last", nn.Dense(2, 3))
    assert sorted(os.listdir(tmp_path)) == [".notes.partial", "last"]


@pytest.mark.parametrize(("sees_locks", "writes"), [(True, 1), (False, 2)])
def test_a_save_outlives_another_into_the_same_folder(sees_locks, writes, tmp_path, monkeypatch):
    model, other, synced = nn.Dense(2, 3), nn.Dense(2, 3), []

    def meanwhile(descriptor):
        synced.append(descriptor)
        if len(synced) == 1:
            nn.save(tmp_path / "other", other)

    monkeypatch.setattr(os, "fsync", meanwhile)
    if not sees_locks:
        monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", lambda *_: None)
    nn.save(tmp_path / "model", model)
    assert len(synced) == 1 + writes
    assert sorted(os.listdir(tmp_path)) == ["model", "other"]
    nn.load(tmp_path / "model", other)
    assert_same_bits(other.state_dict(), model.state_dict())


@posix
@pytest.mark.parametrize("function", [nn.save, nn.load])
def test_a_pipe_is_refused_and_stays_a_pipe(function, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    for name in "pipe", "link":
        with pytest.raises(dnn.ArgumentError, match=f"{name}: it is a pipe"):
            function(tmp_path / name, nn.Dense(2, 3))
        assert (tmp_path / name).is_fifo()


def test_a_folder_is_refused_even_if_it_is_not_there_yet(tmp_path):
    for path in tmp_path, f"{tmp_path}/runs/":
        with pytest.raises(IsADirectoryError):
            nn.save(path, nn.Dense(2, 3))
    assert not os.listdir(tmp_path)


@posix
def test_saving_writes_through_a_link(tmp_path):
    (tmp_path / "latest").symlink_to("model")
    for model in nn.Dense(2, 3), nn.Dense(2, 3):
        nn.save(tmp_path / "latest", model)
        assert (tmp_path / "latest").is_symlink()
        assert_same_bits(_stored(tmp_path / "model")[0], dict(sorted(model.state_dict().items())))


@posix
def test_a_private_file_is_private_while_it_is_written_and_keeps_its_owner(tmp_path, monkeypatch):
    path, seen = tmp_path / "model", []
    path.touch(0o600)
    if os.getuid() == 0:
        os.chown(path, 1234, 5678)
    old = path.stat()
    monkeypatch.setattr(os, "fsync", lambda descriptor: seen.append(os.fstat(descriptor)))
    nn.save(path, nn.Dense(2, 3))
    for new in seen[0], path.stat():
        assert (new.st_mode, new.st_uid, new.st_gid) == (old.st_mode, old.st_uid, old.st_gid)


def test_a_read_only_file_is_not_replaced(tmp_path):
    path = tmp_path / "best"
    path.touch(0o444)
    if os.access(path, os.W_OK):
        pytest.skip("root may write any file")
    with pytest.raises(PermissionError, match="best"):
        nn.save(path, nn.Dense(2, 3))
    assert not path.read_bytes()


def _pair(device="cpu", dtype="float32", seed=0, is_tied=False):
    model = nn.Sequential(nn.Dense(3, 3, rng=seed), nn.Dense(3, 3, rng=seed + 1))
    if is_tied:
        model[1].weight = model[0].weight
    return model.to(device, dtype=dtype)


def _stepped(layer):
    optimizer = nn.Adam(layer)
    optimizer.step({name: dnn.multiply(p, 1.0) for name, p in layer.parameters().items()})
    return optimizer


@pytest.mark.parametrize("way", ["load", "load, plain", "load_state_dict"])
def test_tied_names_that_differ_are_refused_with_nothing_changed(way, device, tmp_path):
    model, source, path = _pair(device, is_tied=True), _pair(seed=2), tmp_path / "file"
    before = snapshot(model.state_dict())
    nn.save(path, source)
    if way == "load, plain":
        safetensors.numpy.save_file(source.state_dict(), path)
    with pytest.raises(dnn.ArgumentError, match=r"0\.weight and 1\.weight are tied, but got diff"):
        model.load_state_dict(source.state_dict()) if "dict" in way else nn.load(path, model)
    assert_same_bits(model.state_dict(), before)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tied_names_load_if_they_are_equal_or_only_one_is_given(device, dtype):
    model, tensors = _pair(device, dtype, is_tied=True), _pair().state_dict()
    weight = np.float32([[np.nan, np.inf, 1]] * 3)
    model.load_state_dict(tensors | {"0.weight": weight, "1.weight": np.float64(weight)})
    np.testing.assert_array_equal(np.float32(dnn.to_numpy(model[1].weight)), weight)
    model.load_state_dict({"1.weight": np.ones((3, 3))}, strict=False)
    assert (np.float32(dnn.to_numpy(model[0].weight)) == 1).all()


@pytest.mark.parametrize(
    "tie",
    [
        lambda a, b: setattr(b, "weight", a.weight.T),
        lambda a, b: setattr(b, "bias", a.weight[:, 1]),
    ],
    ids=["transposed", "column"],
)
def test_a_tie_through_a_view_is_checked_too(tie):
    model, source = _pair(), _pair(seed=2)
    tie(model[0], model[1])
    with pytest.raises(dnn.ArgumentError, match="are tied"):
        model.load_state_dict(source.state_dict())
    tie(source[0], source[1])
    model.load_state_dict(source.state_dict())
    assert_same_bits(model.state_dict(), source.state_dict())


@pytest.mark.parametrize("make", [lambda: nn.GRU(2, 2), lambda: nn.BatchNorm(2)])
def test_a_layer_that_is_used_twice_takes_one_set_of_values(make):
    layer, tensors = make(), nn.Sequential(make(), make()).state_dict()
    tensors["1.running_mean" if "1.running_mean" in tensors else "1.bias_hh_l0"] += 1
    with pytest.raises(dnn.ArgumentError, match="are tied"):
        nn.Sequential(layer, layer).load_state_dict(tensors)


def test_a_shared_generator_resumes_from_one_state_only(tmp_path):
    source, model = (
        nn.Sequential(nn.Dense(1, 1), nn.Dropout(0.5, rng=a), nn.Dropout(0.5, rng=b))
        for a, b in [(1, 2), [dnn.Generator(0)] * 2]
    )
    nn.save(tmp_path / "file", source, nn.Adam(source))
    with pytest.raises(dnn.ArgumentError, match=r"1\.rng and generator/2\.rng are tied"):
        nn.load(tmp_path / "file", model, nn.Adam(model))
    nn.load(tmp_path / "file", model)
    assert_same_bits(model.state_dict(), source.state_dict())


def test_a_tied_parameter_resumes_in_float32_from_its_master(tmp_path):
    narrow, wide = _pair(dtype="bfloat16", is_tied=True), _pair(is_tied=True)
    nn.save(tmp_path / "file", narrow, _stepped(narrow))
    nn.load(tmp_path / "file", wide, nn.Adam(wide))
    assert_near(wide[1].weight, _stored(tmp_path / "file")[0]["optimizer/master/0.weight"], 0)


def _replaced(model):
    optimizer = nn.Adam(model[1])
    model[1].weight = model[1].weight.copy()
    return optimizer


@pytest.mark.parametrize("function", [nn.save, nn.load])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda model: nn.Adam(_pair()), "made for another model: its 0.weight"),
        (lambda model: nn.Adam(copy.deepcopy(model)), "made for another model"),
        (lambda model: nn.Adam(nn.Sequential(model[0], nn.Dense(3, 3))), "its 1.weight is not"),
        (lambda model: (nn.Adam(model), model.to(dtype="float64"))[0], "has other arrays"),
        (_replaced, "has other arrays"),
    ],
    ids=["another", "copy", "same trunk", "moved", "replaced"],
)
def test_an_optimizer_that_does_not_train_the_model_is_refused(function, make, message, tmp_path):
    source, model, path = _pair(seed=2), _pair(), tmp_path / "file"
    nn.save(path, source, _stepped(source))
    optimizer = make(model)
    content, before = path.read_bytes(), snapshot(model.state_dict())
    with pytest.raises(dnn.ArgumentError, match=f"^{function.__name__}: .*{message}"):
        function(path, model, optimizer)
    assert path.read_bytes() == content
    assert_same_bits(model.state_dict(), before)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_an_optimizer_over_a_part_resumes_on_that_part_only(device, dtype, tmp_path):
    source, model = _pair(device, "bfloat16"), _pair(device, dtype, seed=2)
    trained, optimizer = _stepped(source[1]), nn.Adam(model[1])
    nn.save(tmp_path / "file", source, trained)
    with pytest.raises(dnn.ArgumentError, match=r"trained another part of the model.*1\.weight"):
        nn.load(tmp_path / "file", model, nn.Adam(model[0]))
    nn.load(tmp_path / "file", model, optimizer)
    state = {"master/weight": model[1].weight, "master/bias": model[1].bias} | optimizer._state
    for name, array in trained._state.items():
        np.testing.assert_array_equal(dnn.to_numpy(state[name]), dnn.to_numpy(array))
