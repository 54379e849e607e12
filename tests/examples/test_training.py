"""The examples that train, each at a small size."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from threadpoolctl import threadpool_limits

from examples import characters, digits

WORDS = ["alpha", "bravo", "café", "delta", "echo", "foxtrot", "golf", "hotel"]


@pytest.fixture
def run(capsys):
    def run(example, *args):
        with threadpool_limits(1):  # BLAS threads spin while other test workers need the cores
            example.main([str(arg) for arg in args])
        return capsys.readouterr()

    return run


def test_digits_learns_and_draws(run, device, tmp_path):
    out, err = run(digits, "--steps", 80, "--device", device, "--picture", tmp_path / "d.png")
    assert float(re.search(r"accuracy: ([\d.]+)% of 360", out)[1]) > 95
    assert "80/80" in err
    with Image.open(tmp_path / "d.png") as picture:
        assert np.asarray(picture.convert("L")).std() > 10


def test_no_held_out_digit_is_trained_on():
    (training, _), (held_out, _) = digits.load()
    assert len(training) + len(held_out) == 1797
    assert {image.tobytes() for image in training}.isdisjoint(image.tobytes() for image in held_out)


def test_the_lstm_learns_to_spell(run, device, tmp_path):
    text = tmp_path / "words.txt"
    text.write_text(" ".join(np.random.default_rng(0).choice(WORDS, 2000)), "utf-8")
    out, err = run(characters, text, "--steps", 100, "--hidden", 32, "--device", device)
    score, sample = out.splitlines()
    # The choice of words alone costs 0.5 bits a character; letter frequencies would give 3.8.
    assert 0.45 < float(score.split()[-1]) < 0.8
    assert np.isin(sample.split()[1:-1], WORDS).mean() > 0.9
    assert "100/100" in err


@pytest.mark.cpu
@pytest.mark.skipif(os.name != "posix", reason="needs /dev/stdin")
def test_text_from_a_pipe_is_learnt_and_written_in_an_ascii_locale():
    options = ["--steps", "1", "--hidden", "4", "--length", "3", "--device", "cpu"]
    done = subprocess.run(
        [sys.executable, characters.__file__, "/dev/stdin", *options],
        input=("é" * 500).encode(),
        env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == rb"\xe9" * 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "text").write_bytes("café\r\nthé\n".encode(encoding))
    assert characters.read(tmp_path / "text") == "café\nthé\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "490 characters or more"),
        ("café ".encode("latin-1") * 200, "not text in UTF-8"),
        ("text ".encode("utf-16-le") * 200, "not text in UTF-8"),
    ],
    ids=["missing", "empty", "latin-1", "unmarked"],
)
def test_unusable_text_is_refused(run, capsys, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit):
        run(characters, tmp_path / "text")
    assert cause in capsys.readouterr().err


def test_a_picture_that_has_no_folder_is_refused_before_training(run, capsys, tmp_path):
    with pytest.raises(SystemExit):
        run(digits, "--picture", tmp_path / "missing" / "d.png")
    assert "a folder that exists" in capsys.readouterr().err
