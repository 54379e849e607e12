"""examples/finetune.py from end to end, with a small model of random weights."""

import json
import re
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from examples import finetune
from tests.nn.models import assert_same_bits

CHECKPOINT = Path("finetune.safetensors")


@pytest.fixture
def options(tiny_dinov2, tmp_path, monkeypatch):
    """Those of a short run, in a folder that has noisy photos of three colours."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for channel, name in enumerate(["red", "green", "$blue^$"]):
        Path("photos", name).mkdir(parents=True)
        for index in range(10):
            pixels = rng.integers(160, size=(20 + index, 30, 3), dtype=np.uint8)
            pixels[..., channel] += 90
            Image.fromarray(pixels).save(f"photos/{name}/{index}.png")
    small = ["--size", "21", "--steps", "4", "--blocks", "2", "--lr", "1e-3", "--device", "cpu"]
    return ["--model", str(tiny_dinov2), *small]


@pytest.fixture
def run(options, capsys):
    def run(*args, folder="photos"):
        capsys.readouterr()
        try:
            status = finetune.main([folder, *options, *map(str, args)])
        except SystemExit as error:
            status = error.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def during(monkeypatch):
    """Has something happen in the given batch of the next run."""
    crops = finetune.crops

    def during(batch, event):
        calls = count(1)

        def eventful(*args):
            if next(calls) == batch:
                event()
            return crops(*args)

        monkeypatch.setattr(finetune, "crops", eventful)

    return during


def test_it_learns_and_after_ctrl_c_ends_with_the_same_bits(run, during, device):
    status, out, err = run("--device", device, "--checkpoint", "straight.safetensors")
    assert status == 0
    assert "held-out accuracy: 100.0% of 6 photos" in out
    assert "16/16" in err
    with Image.open("finetune.png") as picture:
        assert np.asarray(picture.convert("L")).std() > 10
    drawn = Path("finetune.png").read_bytes()

    handler = signal.getsignal(signal.SIGINT)
    during(6, lambda: signal.raise_signal(signal.SIGINT))  # between two steps of the optimizer
    status, _, err = run("--device", device)
    assert status == 130
    assert f"the same command goes on from {CHECKPOINT}" in err
    assert signal.getsignal(signal.SIGINT) is handler
    status, out, _ = run("--device", device, folder=shutil.move("photos", "moved"))
    assert status == 0
    assert "after 6 batches" in out
    assert_same_bits(load_file(CHECKPOINT), load_file("straight.safetensors"))
    assert Path("finetune.png").read_bytes() == drawn


@pytest.mark.cpu
def test_a_crash_loses_only_what_came_after_the_last_save(run, during, monkeypatch):
    monkeypatch.setattr(finetune, "SECONDS_BETWEEN_SAVES", 0)
    during(3, lambda: sys.exit(9))
    assert run("--dtype", "bfloat16")[0] == 9
    during(1, lambda: sys.exit(9))
    assert "after 2 batches" in run("--dtype", "bfloat16")[1]


@pytest.mark.cpu
def test_the_checkpoint_of_another_run_is_neither_resumed_nor_overwritten(run, during, tiny_dinov2):
    during(1, lambda: signal.raise_signal(signal.SIGINT))
    assert run()[0] == 130
    content = CHECKPOINT.read_bytes()

    def refusal(*args):
        status, _, err = run(*args)
        assert (status, CHECKPOINT.read_bytes()) == (1, content)
        return re.search("differs in (.*); delete it, or name another", err)[1]

    assert refusal("--steps", 5, "--seed", 1) == "--steps, --seed"
    weights = Path(shutil.copytree(tiny_dinov2, "other"), "model.safetensors")
    save_file({name: 2 * array for name, array in load_file(weights).items()}, weights)
    assert refusal("--model", "other") == "--model"
    shutil.move("photos/red", "photos/rose")
    assert refusal() == "classes"
    shutil.move("photos/rose", "photos/red")
    shutil.copy("photos/red/0.png", "photos/red/1.png")
    assert refusal() == "photos"
    shutil.rmtree("photos/green")
    assert refusal() == "classes, photos"

    for content in weights.read_bytes(), b"notes":
        CHECKPOINT.write_bytes(content)
        status, _, err = run()
        assert (status, CHECKPOINT.read_bytes()) == (1, content)
        assert "is not a checkpoint of this example" in err


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("folder", "args", "message"),
    [
        ("absent", [], "absent: no such folder"),
        ("photos/red", [], "2 or more classes; it has none"),
        ("photos", ["--model", "./absent"], "./absent: no such folder"),
        ("photos", ["--model", "photos"], "cannot read config.json"),
        ("photos", ["--size", 20], "--size must be a multiple of 7"),
        ("photos", ["--steps", 0], "--steps must be 1 or more"),
        ("photos", ["--checkpoint", "absent/c.safetensors"], "in a folder that exists"),
        ("photos", ["--device", "tpu"], "tpu"),
        ("photos", ["--lr", 1e30], "try a lower --lr"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(run, folder, args, message):
    status, _, err = run(*args, folder=folder)
    assert status
    assert message in err
    assert list(Path().iterdir()) == [Path("photos")]


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_swiglu_ffn": True}, "its use_swiglu_ffn is True"),
        ({"num_hidden_layers": 4}, "it has no 'encoder.layer.3."),
    ],
)
def test_another_network_is_refused(run, tiny_dinov2, changes, message):
    config = Path(shutil.copytree(tiny_dinov2, "other"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    status, _, err = run("--model", "other")
    assert status == 1
    assert message in err


@pytest.mark.cpu
def test_each_class_is_trained_on_and_held_out_and_no_photo_is_both():
    labels = np.repeat([0, 1, 2], [2, 7, 100])
    training, held_out = finetune.split(labels, np.random.default_rng(0))
    assert sorted([*training, *held_out]) == list(range(109))
    assert np.bincount(labels[held_out]).tolist() == [1, 2, 20]


@pytest.mark.cpu
def test_a_small_class_that_is_never_recognised_shows(capsys):
    finetune.report(["common", "rare"], np.repeat([0, 1], [18, 2]), np.zeros(20, int))
    out = capsys.readouterr().out
    assert "rare: 0 of 2 right" in out
    assert "90.0% of 20" in out


@pytest.mark.cpu
def test_a_name_that_the_font_cannot_draw_is_shown_as_its_number():
    assert finetune.captions(["café", "猫"]) == ["café", "class 1"]


@pytest.mark.cpu
def test_the_script_has_photos_of_its_own_and_imports_no_framework(options):
    command = [sys.executable, "-X", "importtime", finetune.__file__, *options]
    done = subprocess.run(command, capture_output=True, check=True, text=True)
    assert "classes astronaut, cat, coffee" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "anydnn" in imported
    assert not imported & {"torch", "transformers", "jax"}
