"""The soak finds the faults that are planted here."""

import subprocess
import sys
from collections import Counter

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
    ("leak", "outcome", "passes"),
    [
        ((0, 0, 0), "right", True),
        ((0, 0, 0), "wrong", False),
        ((8192, 0, 0), "right", False),
        ((0, 16, 0), "right", False),
        ((0, 0, 8192), "right", False),
    ],
)
def test_the_verdict(leak, outcome, passes):
    """Memory may rise in the first pass."""
    first = {n: soak.Memory(n * 10**6, 0, n * 10**6) for n in range(0, 320, 32)}
    second = {n: soak.Memory(*np.multiply(leak, n)) for n in range(320, 640, 32)}
    assert soak.report([soak.Record(Counter([outcome]), [first, second])], 1.0) == passes


def test_the_command(device):
    options = "--cases", "40", "--ops", "add", "--device", device
    command = [sys.executable, "-m", "benchmarks.soak", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("40 cases in ")
