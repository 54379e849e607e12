"""The soak finds the faults that are planted here."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import anydnn as dnn
from benchmarks import soak
from tests import catalogue
from tests.catalogue.draw import Draw
from tests.samples import TOLERANCES, values
from tests.trials import Trial


class Spoilt(Trial):
    """One element of the result is off by ten times the tolerance."""

    def _compare(self, name, actual, dtype):
        if name == "y":
            actual = actual.copy()
            actual.flat[-1] += 10 * TOLERANCES[dtype] * np.abs(values(actual)).max()
        super()._compare(name, actual, dtype)


@pytest.mark.cpu
def test_one_wrong_element_is_found():
    names = ["conv", "dense", "softmax", "avg_pool", "attention", "batch_norm", "resize"]
    for seed, name in enumerate(names * 4):
        with pytest.raises(AssertionError, match=r"y is off by .* in 1 of"):
            Spoilt(name, Draw(seed, 0, empty=0), "call").run("cpu")


def test_an_op_that_is_not_in_the_catalogue_is_an_error():
    with pytest.raises(LookupError, match="no function that draws a call of unheard_of"):
        catalogue.arguments("unheard_of", Draw(0, 0))


def test_a_wrong_result_is_printed_with_its_number(monkeypatch, capsys):
    monkeypatch.setattr(soak, "Trial", Spoilt)
    assert soak.run_case(6, ["conv"], dnn.cuda.device.CPU, [None]) == "wrong"
    assert capsys.readouterr().out.startswith("case 6: ")


@pytest.mark.parametrize(
    ("memory", "card", "verdict"),
    [
        (lambda n: (10**9 + 2**20 * (n % 96 > 0), 0), 2**21, True),
        (lambda n: (8192 * n, 0), 0, False),
        (lambda n: (2**24 * (n > 800), 0), 0, False),
        (lambda n: (0, 16), 0, False),
        (lambda n: (0, 0), 8192 * 960, False),
    ],
    ids=["jitter", "host", "host-once", "pool", "card"],
)
def test_the_verdict_on_memory(memory, card, verdict):
    history = {n: soak.Memory(*memory(n)) for n in range(0, 961, 48)}
    assert soak.is_level([history], card) == verdict


def _soak(*options, planted=""):
    """The exit status and the output. `planted` runs in each process."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "planted.py")
        lines = "from benchmarks import soak", "import os, time", planted
        script.write_text("\n".join([*lines, "if __name__ == '__main__': exit(soak.main())"]))
        path = os.pathsep.join([str(Path(soak.__file__).parents[1]), *sys.path])
        command = [sys.executable, script, "--ops", "add", "--processes", "1", *options]
        environment = os.environ | {"PYTHONPATH": path}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.stderr == ""
    return done.returncode, done.stdout


def test_the_command(device):
    status, text = _soak("--cases", "40", "--device", device)
    assert (status, text[:12]) == (0, "40 cases in ")


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("fault", "outcome"),
    [("'wrong'", "wrong"), ("os._exit(1)", "lost process"), ("time.sleep(99)", "lost process")],
    ids=["wrong", "crash", "hang"],
)
def test_a_fault_fails_the_run_and_the_results_are_printed(fault, outcome):
    planted = f"soak.run_case = lambda n, *_: {fault} if n == 65 else 'right'; soak._GRACE = 1"
    status, text = _soak("--cases", "128", "--device", "cpu", "--seconds", "8", planted=planted)
    assert status == 1
    assert re.search(rf"cases in \d+ s, \d+ of them twice: \d+ right, 1 {outcome}\n", text)
